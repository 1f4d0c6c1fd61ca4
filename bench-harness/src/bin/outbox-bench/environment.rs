//! The servers for trials, temporary or supplied by the user, and a database and topics for each trial.

use crate::scenario::BrokerKind;
use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use outbox_bench::audit::{AuditResult, Auditor, Ledger};
use outbox_bench::broker::Broker;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::{Debezium, Kafka, Postgres, RabbitMq, shared};
use outbox_bench::wait::wait_until;
use outbox_bench::writers::{connect, execute};
use std::cell::{OnceCell, RefCell};
use std::path::PathBuf;
use std::time::Duration;

/// How long deliveries may make no progress before the remaining events count as lost.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// A server sized for load. Durability stays at its defaults.
pub const POSTGRES_SETTINGS: &[(&str, &str)] = &[
    ("shared_buffers", "1GB"),
    ("max_wal_size", "8GB"),
    ("checkpoint_timeout", "30min"),
    ("shared_preload_libraries", "pg_stat_statements"),
];

#[derive(clap::Args)]
pub struct EnvironmentOptions {
    /// The relay to measure [default: outbox-relay beside this program]
    #[arg(long, global = true, value_name = "PATH")]
    relay_binary: Option<PathBuf>,
    /// Use this PostgreSQL, in databases that the harness creates and drops
    #[arg(long, global = true, value_name = "URL", env = shared::POSTGRES_VARIABLE, hide_env_values = true)]
    postgres: Option<String>,
    /// Use this Kafka (kafka://HOST:PORT), in topics that the harness creates and deletes
    #[arg(long, global = true, value_name = "URL", env = shared::KAFKA_VARIABLE, hide_env_values = true)]
    kafka: Option<String>,
    /// Use this RabbitMQ. Events pass through the exchange `outbox`, so name a virtual host of their own
    #[arg(long, global = true, value_name = "URL", env = shared::RABBITMQ_VARIABLE, hide_env_values = true)]
    rabbitmq: Option<String>,
}

/// Servers start at first use.
pub struct Environment {
    options: EnvironmentOptions,
    pub progress: ProgressBar,
    debezium: OnceCell<Debezium>,
    postgres: OnceCell<Postgres>,
    kafka: OnceCell<Kafka>,
    rabbitmq: OnceCell<RabbitMq>,
    databases: RefCell<Vec<String>>,
    topics: RefCell<Vec<(Broker, String)>>,
}

/// One run's database, topic and ledger.
pub struct TrialFixture {
    /// The name of both the database and the topic.
    pub name: String,
    pub url: String,
    pub broker: Broker,
    pub ledger: Ledger,
    auditor: tokio::sync::Mutex<Auditor>,
}

impl TrialFixture {
    /// Starts to consume `topic` into the ledger.
    pub async fn subscribe(&self, topic: &str) -> Result<()> {
        self.auditor.lock().await.subscribe(&self.broker, &[topic]).await
    }

    /// Reads the subscribed topics to their end, and fails unless the audit passes.
    pub async fn run_audit(&self) -> Result<AuditResult> {
        self.auditor.lock().await.run_audit(STALL_TIMEOUT).await
    }
}

impl Environment {
    pub fn new(options: EnvironmentOptions) -> Result<Self> {
        if let Some(url) = &options.postgres {
            let scheme = url::Url::parse(url).map(|url| url.scheme().to_owned());
            ensure!(
                matches!(scheme.as_deref(), Ok("postgres" | "postgresql")),
                "--postgres: expected postgres://USER@HOST:PORT/DATABASE"
            );
        }
        ensure!(
            options.kafka.iter().all(|url| matches!(url.parse(), Ok(Broker::Kafka(_)))),
            "--kafka: expected kafka://HOST:PORT"
        );
        ensure!(
            options.rabbitmq.iter().all(|url| matches!(url.parse(), Ok(Broker::RabbitMq(_)))),
            "--rabbitmq: expected amqp://USER:PASSWORD@HOST:PORT/VHOST"
        );
        let style = ProgressStyle::with_template("{elapsed_precise} {bar:24} {pos}/{len} {wide_msg}")?;
        Ok(Self {
            options,
            progress: ProgressBar::new(0).with_style(style),
            debezium: OnceCell::new(),
            postgres: OnceCell::new(),
            kafka: OnceCell::new(),
            rabbitmq: OnceCell::new(),
            databases: RefCell::default(),
            topics: RefCell::default(),
        })
    }

    /// Shows the current step: on the progress bar, or line by line without a terminal.
    pub fn report_progress(&self, text: String) {
        if self.progress.is_hidden() {
            eprintln!("[{:4}s] {text}", self.progress.elapsed().as_secs());
        }
        self.progress.enable_steady_tick(Duration::from_secs(1));
        self.progress.set_message(text);
    }

    fn get_or_start<'a, T>(
        &self,
        cell: &'a OnceCell<T>,
        name: &str,
        start: impl FnOnce() -> Result<T>,
    ) -> Result<&'a T> {
        if let Some(server) = cell.get() {
            return Ok(server);
        }
        self.report_progress(format!("starting {name}"));
        let server = start()?;
        Ok(cell.get_or_init(|| server))
    }

    pub fn get_postgres_url(&self) -> Result<String> {
        match &self.options.postgres {
            Some(url) => Ok(url.clone()),
            None => Ok(self
                .get_or_start(&self.postgres, "PostgreSQL", || Postgres::new(POSTGRES_SETTINGS))?
                .url("postgres")),
        }
    }

    pub fn owns_postgres(&self) -> bool {
        self.options.postgres.is_none()
    }

    pub fn get_broker(&self, kind: BrokerKind) -> Result<Broker> {
        match (kind, &self.options.kafka, &self.options.rabbitmq) {
            (BrokerKind::Kafka, Some(url), _) | (BrokerKind::Rabbitmq, _, Some(url)) => url.parse(),
            (BrokerKind::Kafka, ..) => Ok(self.get_or_start(&self.kafka, "Kafka", Kafka::new)?.broker()),
            (BrokerKind::Rabbitmq, ..) => Ok(self.get_or_start(&self.rabbitmq, "RabbitMQ", RabbitMq::new)?.broker()),
        }
    }

    /// One worker serves all runs, so that its JIT stays warm.
    pub fn get_debezium(&self) -> Result<&Debezium> {
        let sink = self.get_broker(BrokerKind::Kafka)?.url();
        self.get_or_start(&self.debezium, "Kafka Connect", || Debezium::new(sink.trim_start_matches("kafka://"), &[]))
    }

    /// A command for the relay's binary, without a database.
    pub fn build_relay_command(&self) -> Result<RelayCommand> {
        let default_path = std::env::current_exe()?.with_file_name("outbox-relay");
        let binary = which::which(self.options.relay_binary.as_ref().unwrap_or(&default_path));
        Ok(RelayCommand::new(binary.context("no outbox-relay binary: build it, or name it with --relay-binary")?))
    }

    /// Creates a database and returns its name and URL.
    pub async fn create_database(&self) -> Result<(String, String)> {
        let name = format!("outbox_bench_{:08x}", rand::random::<u32>());
        let mut url = url::Url::parse(&self.get_postgres_url()?)?;
        execute(&mut connect(url.as_str()).await?, &format!("CREATE DATABASE {name}")).await?;
        self.databases.borrow_mut().push(name.clone());
        url.set_path(&name);
        Ok((name, url.into()))
    }

    pub async fn create_topic(
        &self,
        broker: &Broker,
        name: &str,
        partitions: u16,
        settings: &[(&str, &str)],
    ) -> Result<()> {
        broker.create_topic_with(name, partitions.into(), settings).await?;
        self.topics.borrow_mut().push((broker.clone(), name.to_owned()));
        Ok(())
    }

    pub async fn create_fixture(&self, kind: BrokerKind, topic_partitions: u16) -> Result<TrialFixture> {
        let (name, url) = self.create_database().await?;
        let broker = self.get_broker(kind)?;
        self.create_topic(&broker, &name, topic_partitions, &[]).await?;
        let ledger = Ledger::default();
        Ok(TrialFixture { name, url, broker, auditor: Auditor::new(&ledger).into(), ledger })
    }

    /// Completes the maintenance that a bulk load triggers. Skips the checkpoint on a server supplied by the user.
    pub async fn vacuum_and_checkpoint(&self, url: &str) -> Result<()> {
        let mut connection = connect(url).await?;
        execute(&mut connection, "VACUUM (ANALYZE, SKIP_LOCKED)").await?;
        if self.options.postgres.is_none() {
            execute(&mut connection, "CHECKPOINT").await?;
        }
        Ok(())
    }

    /// Drops the databases and topics that were created since the last call.
    pub async fn clean_up(&self) -> Result<()> {
        for name in self.databases.take() {
            let mut connection = connect(&self.get_postgres_url()?).await?;
            // FORCE does not cover a replication slot that is still in use.
            let has_no_active_slot = async || {
                let terminate = sqlx::query(
                    "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = $1 AND active",
                );
                Ok(terminate.bind(&name).fetch_all(&mut connection).await?.is_empty())
            };
            wait_until("replication to stop", STALL_TIMEOUT, has_no_active_slot).await?;
            execute(&mut connection, &format!("DROP DATABASE {name} WITH (FORCE)"))
                .await
                .with_context(|| format!("dropping {name}"))?;
        }
        for (broker, topic) in self.topics.take() {
            broker.delete_topic(&topic).await?;
        }
        Ok(())
    }
}
