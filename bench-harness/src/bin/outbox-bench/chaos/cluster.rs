//! The processes of a chaos run, and their faults. Relays reach every server through a
//! proxy; writers, the consumer and admin commands connect directly.

use super::options::Options;
use crate::environment::Environment;
use crate::operations::{OVERSIZED_PAYLOAD_BYTES, SMALL_MESSAGE_LIMIT};
use crate::scenario::BrokerKind;
use anyhow::{Result, bail};
use outbox_bench::audit::{Auditor, Ledger};
use outbox_bench::broker::{Broker, EXCHANGE, open_amqp_channel};
use outbox_bench::process::{Process, Signal, TempDirectory};
use outbox_bench::proxy::Proxy;
use outbox_bench::relay::{Relay, RelayCommand};
use outbox_bench::stack::{Kafka, KafkaOptions, Postgres, RabbitMq};
use outbox_bench::workload::Workload;
use outbox_bench::writers::Writers;
use rand::prelude::*;
use std::time::Duration;
use tokio::time::sleep;

/// How long the system may take to catch up after the last fault.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(180);

const TOPIC: &str = "orders";
/// The topic that rejects events during `Fault::Park`.
const REJECTING_TOPIC: &str = "invoices";

#[derive(Clone, Copy)]
pub enum Fault {
    KillRelay,
    StopRelay,
    SuspendRelay,
    SuspendPastLease,
    DisconnectDatabase,
    BlackHoleDatabase,
    DisconnectBroker,
    BlackHoleBroker,
    CrashBackend,
    CrashDatabase,
    KillBroker,
    Repartition,
    Park,
}

/// Each with its name and weight. Slow faults have low weights.
pub const FAULTS: &[(Fault, &str, u32)] = &[
    (Fault::KillRelay, "kill a relay", 12),
    (Fault::StopRelay, "stop a relay", 14),
    (Fault::SuspendRelay, "suspend a relay", 10),
    (Fault::SuspendPastLease, "suspend a relay past its leases", 3),
    (Fault::DisconnectDatabase, "close database connections", 14),
    (Fault::BlackHoleDatabase, "black-hole database connections", 5),
    (Fault::DisconnectBroker, "close broker connections", 14),
    (Fault::BlackHoleBroker, "black-hole broker connections", 4),
    (Fault::CrashBackend, "kill a PostgreSQL process", 4),
    (Fault::CrashDatabase, "crash PostgreSQL", 4),
    (Fault::KillBroker, "kill the broker", 1),
    (Fault::Repartition, "repartition", 7),
    (Fault::Park, "park and release", 8),
];

enum BrokerServer {
    Kafka(Kafka),
    RabbitMq(RabbitMq),
}

impl BrokerServer {
    /// Returns the server, its direct address, its proxy, and the sink URL through that proxy.
    fn start(kind: BrokerKind) -> Result<(Self, Broker, Proxy, String)> {
        let proxy = Proxy::start(0)?;
        let (broker, port, server) = match kind {
            BrokerKind::Kafka => {
                let kafka = Kafka::with(KafkaOptions { advertised_port: Some(proxy.port()), ..Default::default() })?;
                (kafka.broker(), kafka.proxied_port, Self::Kafka(kafka))
            }
            BrokerKind::Rabbitmq => {
                let rabbitmq = RabbitMq::new()?;
                (rabbitmq.broker(), rabbitmq.port, Self::RabbitMq(rabbitmq))
            }
        };
        proxy.set_target_port(port);
        let sink = proxy.url(&broker.url())?;
        Ok((server, broker, proxy, sink))
    }

    fn kill_and_restart(&mut self) -> Result<()> {
        match self {
            Self::Kafka(kafka) => {
                kafka.kill();
                kafka.start()
            }
            Self::RabbitMq(rabbitmq) => {
                rabbitmq.kill();
                rabbitmq.start()
            }
        }
    }
}

struct Shard {
    /// A `repartition` continues in the background, during the faults that follow.
    repartition: Option<Process>,
    admin_command: RelayCommand,
    proxy: Proxy,
    postgres: Postgres,
}

pub struct Cluster {
    pub ledger: Ledger,
    writers: Vec<Writers>,
    pub auditor: Auditor,
    relays: Vec<Relay>,
    command: RelayCommand,
    arguments: [String; 3],
    shards: Vec<Shard>,
    broker: Broker,
    broker_proxy: Proxy,
    server: BrokerServer,
    logs: TempDirectory,
    repartitions_started: u32,
    repartitions_succeeded: u32,
}

impl Cluster {
    pub async fn start(environment: &Environment, options: &Options, seed: u64) -> Result<Self> {
        let command = environment.build_relay_command()?;
        let (server, broker, broker_proxy, sink) = BrokerServer::start(options.broker)?;
        // A classic queue confirms before it has written, and would lose events when killed.
        let settings: &[_] = if options.broker == BrokerKind::Rabbitmq { &[("x-queue-type", "quorum")] } else { &[] };
        for topic in [TOPIC, REJECTING_TOPIC] {
            broker.create_topic_with(topic, 4, settings).await?;
        }
        let ledger = Ledger::default();
        let mut auditor = Auditor::new(&ledger);
        auditor.subscribe(&broker, &[TOPIC, REJECTING_TOPIC]).await?;
        let mut cluster = Self {
            auditor,
            ledger,
            writers: Vec::new(),
            relays: Vec::new(),
            command,
            arguments: [format!("--sink={sink}"), format!("--reader={}", options.reader), "--retention=10s".into()],
            shards: Vec::new(),
            broker,
            broker_proxy,
            server,
            logs: TempDirectory::new("chaos")?,
            repartitions_started: 0,
            repartitions_succeeded: 0,
        };
        for shard_index in 0..options.shards {
            cluster.add_shard(environment, options, seed.wrapping_add(shard_index.into())).await?;
        }
        for _ in 0..options.relays {
            cluster.relays.push(cluster.command.start(&cluster.arguments.each_ref().map(String::as_str))?);
        }
        Ok(cluster)
    }

    async fn add_shard(&mut self, environment: &Environment, options: &Options, seed: u64) -> Result<()> {
        // Frequent checkpoints keep crash recovery short.
        let postgres = Postgres::new(&[("max_wal_size", "256MB"), ("checkpoint_timeout", "30s")])?;
        let (url, proxy) = (postgres.create_database()?, Proxy::start(postgres.port())?);
        let admin_command = environment.build_relay_command()?.database(&url);
        admin_command.run(if options.reader == "wal" { &["migrate", "--publication"] } else { &["migrate"] })?;
        self.command = self.command.clone().database(&proxy.url(&url)?);

        let adversarial = Workload {
            key_prefix: format!("{}-", self.shards.len()),
            seed,
            keys: 2000,
            ..Workload::adversarial(TOPIC)
        };
        let seconds = (options.interval.as_secs_f64() * f64::from(options.faults)).max(1.0);
        let rate = options.events as f64 / seconds / f64::from(options.shards) / (1.0 - adversarial.rollbacks);
        let main_workload = Workload {
            rate: Some(rate.max(1.0)),
            events_per_transaction: (rate as usize / 150).max(3),
            ..adversarial.clone()
        };
        let rejected_workload = Workload {
            topic: REJECTING_TOPIC.into(),
            rate: Some(30.0),
            writers: 2,
            keys: 20,
            payload_bytes: vec![100, 100, 100, OVERSIZED_PAYLOAD_BYTES],
            ..adversarial
        };
        for workload in [main_workload, rejected_workload] {
            self.writers.push(Writers::start(&url, &self.ledger, &workload).await?);
        }
        self.shards.push(Shard { repartition: None, admin_command, proxy, postgres });
        Ok(())
    }

    /// Injects `fault` and then removes its cause.
    pub async fn inject_fault(&mut self, fault: Fault, rng: &mut SmallRng) -> Result<()> {
        self.ensure_relays_running()?;
        let (relay_index, shard_index) =
            (rng.random_range(0..self.relays.len()), rng.random_range(0..self.shards.len()));
        let duration = Duration::from_millis(rng.random_range(200..2000));
        match fault {
            Fault::KillRelay => self.restart_relay(relay_index, Signal::SIGKILL)?,
            Fault::StopRelay => self.restart_relay(relay_index, Signal::SIGTERM)?,
            Fault::SuspendRelay => self.suspend_relay(relay_index, duration).await?,
            Fault::SuspendPastLease => self.suspend_relay(relay_index, duration + Duration::from_secs(7)).await?,
            Fault::DisconnectDatabase => self.shards[shard_index].proxy.close_connections(),
            Fault::BlackHoleDatabase => black_hole_connections(&self.shards[shard_index].proxy, duration).await,
            Fault::DisconnectBroker => self.broker_proxy.close_connections(),
            Fault::BlackHoleBroker => black_hole_connections(&self.broker_proxy, duration).await,
            Fault::CrashBackend => self.shards[shard_index].postgres.crash_backend()?,
            Fault::CrashDatabase => {
                self.shards[shard_index].postgres.crash();
                self.shards[shard_index].postgres.start()?;
            }
            Fault::KillBroker => self.server.kill_and_restart()?,
            Fault::Repartition => self.start_repartition(shard_index, rng.random_range(2..=32))?,
            Fault::Park => self.park_and_release(duration).await?,
        }
        Ok(())
    }

    fn ensure_relays_running(&mut self) -> Result<()> {
        for relay in &mut self.relays {
            if let Some(status) = relay.process.try_wait()? {
                bail!("a relay exited unexpectedly with {status}");
            }
        }
        Ok(())
    }

    fn restart_relay(&mut self, relay_index: usize, signal: Signal) -> Result<()> {
        self.relays[relay_index].process.stop_with_signal(signal)?;
        self.relays[relay_index] = self.command.spawn(&self.arguments.each_ref().map(String::as_str))?;
        Ok(())
    }

    async fn suspend_relay(&mut self, relay_index: usize, duration: Duration) -> Result<()> {
        self.relays[relay_index].suspend_process()?;
        sleep(duration).await;
        self.relays[relay_index].resume_process()
    }

    /// Kills a `repartition` that is still running, which the outbox must tolerate too.
    fn start_repartition(&mut self, shard_index: usize, count: u16) -> Result<()> {
        let shard = &mut self.shards[shard_index];
        if let Some(mut previous) = shard.repartition.take() {
            self.repartitions_succeeded += u32::from(previous.stop_with_signal(Signal::SIGKILL)?.success());
        }
        let mut command = shard.admin_command.build_command(&["repartition", &count.to_string()]);
        shard.repartition = Some(Process::spawn(&mut command, self.logs.join("repartition"), Signal::SIGKILL)?);
        self.repartitions_started += 1;
        Ok(())
    }

    async fn park_and_release(&self, duration: Duration) -> Result<()> {
        if let Broker::RabbitMq(url) = &self.broker {
            let (_connection, channel) = open_amqp_channel(url).await?;
            channel
                .queue_unbind(REJECTING_TOPIC.into(), EXCHANGE.into(), REJECTING_TOPIC.into(), Default::default())
                .await?;
            sleep(duration).await;
            channel
                .queue_bind(
                    REJECTING_TOPIC.into(),
                    EXCHANGE.into(),
                    REJECTING_TOPIC.into(),
                    Default::default(),
                    Default::default(),
                )
                .await?;
        } else {
            self.broker.alter_topic(REJECTING_TOPIC, SMALL_MESSAGE_LIMIT).await?;
            sleep(duration).await;
            self.broker.alter_topic(REJECTING_TOPIC, &[]).await?;
        }
        for shard in &self.shards {
            // Nothing may have been parked, and the relay retries by itself in any case.
            shard.admin_command.output(&["parked", "retry", "--topic", REJECTING_TOPIC])?;
        }
        Ok(())
    }

    /// Stops the writers, waits for running repartitions, and returns a summary of them.
    pub async fn stop_load(&mut self) -> Result<String> {
        for writers in self.writers.drain(..) {
            writers.stop().await?;
        }
        for mut process in self.shards.iter_mut().filter_map(|shard| shard.repartition.take()) {
            self.repartitions_succeeded += u32::from(process.wait_for_exit(RECOVERY_TIMEOUT)?.success());
        }
        self.ensure_relays_running()?;
        Ok(format!(
            "{} of {} repartition commands succeeded; faults or the next command may interrupt one.",
            self.repartitions_succeeded, self.repartitions_started
        ))
    }

    /// Adds the state of the shards and the end of the relays' logs to an error.
    pub fn attach_diagnostics(&self, error: anyhow::Error) -> anyhow::Error {
        let states = self
            .shards
            .iter()
            .map(|shard| shard.admin_command.run(&["status"]).unwrap_or_else(|error| format!("{error:#}")));
        let logs = self.relays.iter().map(|relay| format!("End of a relay's log:\n{}", relay.process.read_log_tail()));
        anyhow::anyhow!("{error:#}\n{}", states.chain(logs).collect::<Vec<_>>().join("\n"))
    }
}

/// The black-holed connections stay open, so only a timeout in the relay closes them.
async fn black_hole_connections(proxy: &Proxy, duration: Duration) {
    proxy.black_hole();
    sleep(duration).await;
    proxy.restore_forwarding();
}
