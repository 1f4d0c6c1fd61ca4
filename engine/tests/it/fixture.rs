//! The test fixture: a dedicated, migrated database, with a topic and an audit ledger.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use outbox_bench::audit::{AuditResult, Auditor, ContentHash, Ledger, Outcome};
use outbox_bench::broker::Broker;
use outbox_bench::relay::{Relay, RelayCommand};
use outbox_bench::stack::shared;
use outbox_bench::workload::Workload;
use outbox_bench::{wait::wait_until, writers};
use sqlx::{AssertSqlSafe, PgConnection};

pub const BINARY: &str = env!("CARGO_BIN_EXE_outbox-relay");

/// The timeout of every wait. It is long enough for an overloaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub struct OutboxFixture {
    pub url: String,
    pub command: RelayCommand,
    pub broker: Broker,
    pub topic: String,
    pub ledger: Ledger,
    auditor: Auditor,
}

/// An open transaction, and the events that it has inserted.
pub struct OpenTransaction {
    pub connection: PgConnection,
    ledger: Ledger,
    serials: Vec<std::ops::Range<u64>>,
}

pub fn make_unique_name(prefix: &str) -> String {
    format!("{prefix}_{}", uuid::Uuid::new_v4().simple())
}

/// `url` with another user name.
pub fn get_role_url(url: &str, role: &str) -> Result<String> {
    let mut url = url::Url::parse(url)?;
    ensure!(url.set_username(role).is_ok(), "cannot set the user name: url={url}");
    Ok(url.into())
}

/// Creates a database with an outbox of 4 partitions, for tests that need no broker.
pub fn create_migrated_database() -> Result<(String, RelayCommand)> {
    let url = shared::create_database()?;
    let command = RelayCommand::new(BINARY).database(&url);
    command.run(&["migrate", "--partitions", "4"])?;
    Ok((url, command))
}

pub async fn execute(url: &str, sql: &str) -> Result<()> {
    Ok(writers::execute(&mut writers::connect(url).await?, sql).await?)
}

pub async fn query_scalar<T>(url: &str, sql: &str) -> Result<T>
where
    T: Send + Unpin + for<'r> sqlx::Decode<'r, sqlx::Postgres> + sqlx::Type<sqlx::Postgres>,
{
    Ok(sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&mut writers::connect(url).await?).await?)
}

/// Waits until a query's result is true.
pub async fn wait_until_sql(url: &str, sql: &str) -> Result<()> {
    let mut connection = writers::connect(url).await?;
    let is_true = async || {
        tokio::time::sleep(Duration::from_millis(40)).await;
        let value: Option<bool> = sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&mut connection).await?;
        Ok(value == Some(true))
    };
    wait_until(sql, TIMEOUT, is_true).await.map(drop)
}

/// Runs a command that must fail, and returns its stdout and stderr.
pub fn run_expecting_failure(command: &RelayCommand, arguments: &[&str]) -> Result<String> {
    let output = command.output(arguments)?;
    ensure!(!output.status.success(), "{arguments:?} succeeded");
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

/// Spawns a process with a piped stdout. Dropping the handle kills it.
pub fn spawn_child(command: std::process::Command) -> Result<tokio::process::Child> {
    Ok(tokio::process::Command::from(command)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?)
}

/// The peak resident set size of the process.
pub fn get_peak_memory_bytes(pid: i32) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak_kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(peak_kibibytes.unwrap_or_default().parse::<u64>()? * 1024)
}

pub async fn wait_for_metric(relay: &Relay, name: &str, predicate: impl Fn(f64) -> bool) -> Result<()> {
    let wait_result = wait_until(name, TIMEOUT, async || Ok(relay.get_metric(name).is_ok_and(&predicate))).await;
    wait_result.map(drop).map_err(|error| error.context(relay.read_log()))
}

/// Waits until `path` responds with `status`, and returns the response body.
pub async fn wait_for_probe(relay: &Relay, path: &str, status: u16) -> Result<String> {
    let mut body = String::new();
    let has_status = async || Ok(relay.http_get(path).is_ok_and(|page| (page.0 == status, body = page.1).0));
    wait_until(path, TIMEOUT, has_status).await.map_err(|error| error.context(relay.read_log()))?;
    Ok(body)
}

impl OutboxFixture {
    /// Uses the shared PostgreSQL and Kafka servers.
    pub async fn new(partition_count: u16) -> Result<Self> {
        Self::with_servers(shared::create_database()?, shared::get_kafka()?, partition_count).await
    }

    pub async fn with_servers(url: String, broker: Broker, partition_count: u16) -> Result<Self> {
        let command = RelayCommand::new(BINARY).database(&url);
        command.run(&["migrate", "--partitions", &partition_count.to_string(), "--publication"])?;
        let topic = make_unique_name("orders");
        let ledger = Ledger::default();
        let mut outbox = Self { url, command, broker, topic: topic.clone(), auditor: Auditor::new(&ledger), ledger };
        outbox.create_audited_topic(&topic, &[]).await?;
        Ok(outbox)
    }

    /// Creates a topic, and reports its messages to the ledger.
    pub async fn create_audited_topic(&mut self, topic: &str, settings: &[(&str, &str)]) -> Result<()> {
        self.broker.create_topic_with(topic, 3, settings).await?;
        self.auditor.subscribe(&self.broker, &[topic]).await
    }

    /// Starts a relay, and waits until it is ready.
    pub fn start_relay(&self, arguments: &[&str]) -> Result<Relay> {
        self.command.start(&[&["--sink", &self.broker.url()], arguments].concat())
    }

    pub async fn begin(&self) -> Result<OpenTransaction> {
        let mut connection = writers::connect(&self.url).await?;
        writers::execute(&mut connection, "BEGIN").await?;
        Ok(OpenTransaction { connection, ledger: self.ledger.clone(), serials: Vec::new() })
    }

    /// Begins a transaction that allocates each position at the INSERT, and so leaves a gap while it is open.
    pub async fn begin_immediate(&self) -> Result<OpenTransaction> {
        let mut transaction = self.begin().await?;
        transaction.execute("SET CONSTRAINTS ALL IMMEDIATE").await?;
        Ok(transaction)
    }

    /// Commits one small event for each key, in one transaction.
    pub async fn write_events(&self, keys: &[&str]) -> Result<()> {
        let mut transaction = self.begin().await?;
        transaction.insert_events(&self.topic, keys, 32).await?;
        transaction.commit().await
    }

    pub async fn load_backlog(&self, workload: Workload, event_count: u64) -> Result<()> {
        writers::load_backlog(&self.url, &self.ledger, &Workload { topic: self.topic.clone(), ..workload }, event_count)
            .await
    }

    /// Starts writers that run `Workload::adversarial`.
    pub async fn start_adversarial_writers(&self) -> Result<writers::Writers> {
        writers::Writers::start(&self.url, &self.ledger, &Workload::adversarial(&self.topic)).await
    }

    /// Waits until `event_count` more events have been delivered.
    pub async fn wait_for_more_deliveries(&self, event_count: u64) -> Result<()> {
        self.wait_for_delivered(self.ledger.get_counts().delivered_count + event_count).await
    }

    pub async fn wait_for_delivered(&self, event_count: u64) -> Result<()> {
        wait_until("deliveries", TIMEOUT, async || Ok(self.ledger.get_counts().delivered_count >= event_count))
            .await
            .map(drop)
    }

    /// Waits for all committed events, and fails on a lost, phantom, corrupted or out-of-order event.
    pub async fn audit(&self) -> Result<AuditResult> {
        let result = self.auditor.run_audit(TIMEOUT).await?;
        ensure!(result.committed_count > 0, "no event was committed");
        Ok(result)
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        execute(&self.url, sql).await
    }

    pub async fn count_rows(&self, from_clause: &str) -> Result<i64> {
        query_scalar(&self.url, &format!("SELECT count(*) FROM {from_clause}")).await
    }

    pub async fn wait_until(&self, sql: &str) -> Result<()> {
        wait_until_sql(&self.url, sql).await
    }

    /// Waits until the checkpointed cursors have neither a backlog nor a gap.
    pub async fn wait_for_caught_up_cursors(&self) -> Result<()> {
        let is_caught_up = "pending = int8multirange(int8range(outbox.get_last_position(partition) + 1, NULL))";
        self.wait_until(&format!("SELECT bool_and({is_caught_up}) FROM outbox.cursors")).await
    }
}

impl OpenTransaction {
    /// Inserts one event for each key, with a payload that does not compress. Returns their ids.
    pub async fn insert_events(&mut self, topic: &str, keys: &[&str], payload_bytes: usize) -> Result<Vec<uuid::Uuid>> {
        let payloads: Vec<Vec<u8>> = keys.iter().map(|_| rand::random_iter().take(payload_bytes).collect()).collect();
        let content_hashes = payloads.iter().map(|payload| ContentHash::from_payload(Some(payload)));
        let serials = self.ledger.register_events(topic, keys.iter().copied().zip(content_hashes));
        let ids: Vec<_> = serials.clone().map(|serial| self.ledger.get_event_id(serial)).collect();
        self.serials.push(serials);
        let insert = "INSERT INTO outbox.events (topic, id, key, payload_bytes) \
                      SELECT $1, * FROM unnest($2::uuid[], $3::text[], $4::bytea[])";
        sqlx::query(insert).bind(topic).bind(&ids).bind(keys).bind(payloads).execute(&mut self.connection).await?;
        Ok(ids)
    }

    pub async fn execute(&mut self, sql: &str) -> Result<()> {
        Ok(writers::execute(&mut self.connection, sql).await?)
    }

    pub async fn commit(mut self) -> Result<()> {
        self.record_outcome(Outcome::Unknown);
        self.execute("COMMIT").await?;
        self.record_outcome(Outcome::Committed);
        Ok(())
    }

    pub async fn rollback(mut self) -> Result<()> {
        self.execute("ROLLBACK").await
    }

    fn record_outcome(&self, outcome: Outcome) {
        self.serials.iter().for_each(|serials| self.ledger.record_outcome(serials.clone(), outcome));
    }
}
