//! One interface to start, pause and resume the relay or another contender.

use crate::contender::Contender;
use crate::environment::{Environment, STALL_TIMEOUT, TrialFixture};
use crate::poller::{self, Poller};
use crate::publisher::Publisher;
use crate::scenario::{Kind, Scenario};
use anyhow::Result;
use hdrhistogram::Histogram;
use outbox_bench::generator::EventGenerator;
use outbox_bench::process::{Process, Signal, TempDirectory};
use outbox_bench::relay::{Relay, RelayCommand};
use outbox_bench::stack::Debezium;
use outbox_bench::wait::wait_until;
use outbox_bench::workload::{EventTable, HeaderColumns, Workload};
use outbox_bench::writers::{Writers, connect, execute, load_backlog};
use std::time::Duration;
use tokio_util::task::AbortOnDropHandle;

/// Debezium's table, without the usual primary key, which would only slow its writers.
pub const DEBEZIUM_SCHEMA: &str =
    "CREATE TABLE routed (id uuid NOT NULL, aggregatetype text NOT NULL, aggregateid text NOT NULL,
                                 type text NOT NULL DEFAULT 'OrderChanged', payload text, traceparent text)";
pub const DEBEZIUM_TABLE: EventTable =
    EventTable::new("routed", "id, aggregatetype, aggregateid, payload", HeaderColumns::Text);

/// Creates another contender's table, and stores its payloads as the relay's schema does.
pub async fn create_peer_table(url: &str, schema: &str, table: &str) -> Result<()> {
    let storage = format!(
        "ALTER TABLE {table} SET (toast_tuple_target = 8160);
         DO $$ BEGIN ALTER TABLE {table} ALTER payload SET COMPRESSION lz4; EXCEPTION WHEN feature_not_supported THEN END $$"
    );
    Ok(execute(&mut connect(url).await?, &format!("{schema}; {storage}")).await?)
}

/// Relays on one shard.
pub struct Fleet {
    pub command: RelayCommand,
    pub relays: Vec<Relay>,
    arguments: Vec<String>,
}

impl Fleet {
    /// Migrates, starts the scenario's relays, and waits until they share the partitions.
    pub async fn start(
        environment: &Environment,
        fixture: &TrialFixture,
        scenario: &Scenario,
        uses_wal: bool,
    ) -> Result<Self> {
        let command = environment.build_relay_command()?.database(&fixture.url);
        let partitions = scenario.partitions.to_string();
        let mut migrate = vec!["migrate", "--partitions", &partitions];
        migrate.extend(uses_wal.then_some("--publication"));
        command.run(&migrate)?;
        let mut arguments = vec!["--sink".into(), fixture.broker.url()];
        arguments
            .extend(uses_wal.then(|| "--reader=wal".to_owned()).into_iter().chain(scenario.relay_arguments.clone()));
        let mut fleet = Self { command, relays: Vec::new(), arguments };
        fleet.scale_to(scenario.relays, scenario.partitions).await?;
        if uses_wal {
            wait_until("the WAL stream", STALL_TIMEOUT, async || {
                Ok(fleet.get_metric_per_relay("outbox_streaming")?.iter().sum::<f64>() > 0.0)
            })
            .await?;
        }
        Ok(fleet)
    }

    /// Starts relays until there are `count`, and waits until each has its share.
    pub async fn scale_to(&mut self, count: usize, partitions: u16) -> Result<()> {
        let arguments: Vec<_> = self.arguments.iter().map(String::as_str).collect();
        while self.relays.len() < count {
            self.relays.push(self.command.start(&arguments)?);
        }
        let min_lease_count = (usize::from(partitions) / count) as f64;
        let is_balanced = async || {
            let leases = self.get_metric_per_relay("outbox_leases")?;
            Ok(leases.iter().sum::<f64>() == f64::from(partitions)
                && leases.iter().all(|count| *count >= min_lease_count))
        };
        wait_until("the relays to share the partitions", STALL_TIMEOUT, is_balanced).await.map(drop)
    }

    fn get_metric_per_relay(&self, name: &str) -> Result<Vec<f64>> {
        self.relays.iter().map(|relay| relay.get_metric(name)).collect()
    }
}

/// A connector on the shared worker.
struct Connector<'a> {
    worker: &'a Debezium,
    name: String,
}

impl<'a> Connector<'a> {
    fn start(worker: &'a Debezium, fixture: &TrialFixture, scenario: &Scenario) -> Result<Self> {
        let (poll, linger) = match scenario.kind {
            Kind::Drain => ("10", "20"),
            Kind::Sustained => ("5", "5"),
            Kind::Live | Kind::Idle => ("1", "0"),
        };
        let mut properties = vec![
            ("transforms.outbox.route.topic.replacement", "${routedByValue}"),
            ("max.batch.size", "16384"),
            ("max.queue.size", "131072"),
            ("max.queue.size.in.bytes", "268435456"),
            ("poll.interval.ms", poll),
            ("producer.override.linger.ms", linger),
            ("producer.override.batch.size", "524288"),
            ("producer.override.buffer.memory", "67108864"),
        ];
        if scenario.workload.headers {
            properties.push(("transforms.outbox.table.fields.additional.placement", "type:header,traceparent:header"));
        }
        properties.extend(scenario.debezium.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let connector = Self { worker, name: fixture.name.clone() };
        worker.start_outbox_router(&fixture.name, &fixture.url, "public.routed", &properties)?;
        Ok(connector)
    }

    /// A paused connector would keep reading into its queue, so it is stopped.
    async fn stop(&self, url: &str) -> Result<()> {
        self.worker.call_rest_api("PUT", &format!("{}/stop", self.name), "")?;
        let mut connection = connect(url).await?;
        let is_stopped = async || {
            let active =
                sqlx::query("SELECT FROM pg_replication_slots WHERE slot_name = $1 AND active").bind(&self.name);
            Ok(active.fetch_optional(&mut connection).await?.is_none())
        };
        wait_until("Debezium to stop", STALL_TIMEOUT, is_stopped).await.map(drop)
    }
}

impl Drop for Connector<'_> {
    fn drop(&mut self) {
        let _ = self.worker.call_rest_api("DELETE", &self.name, "");
    }
}

enum Driver<'a> {
    Relay(Fleet),
    Debezium(Connector<'a>),
    Poller(Process, TempDirectory),
    /// `None` once the task that produces a backlog has taken the publisher.
    BareProducer(Option<(Publisher, EventGenerator)>),
}

/// A contender that runs on a fixture.
pub struct RunningSystem<'a> {
    environment: &'a Environment,
    pub fixture: &'a TrialFixture,
    pub workload: Workload,
    driver: Driver<'a>,
}

impl<'a> RunningSystem<'a> {
    pub async fn start(
        environment: &'a Environment,
        fixture: &'a TrialFixture,
        scenario: &Scenario,
        contender: Contender,
    ) -> Result<Self> {
        let is_bulk = scenario.kind == Kind::Drain;
        let workload = Workload { topic: fixture.name.clone(), ..scenario.workload.clone() };
        let (table, driver) = match contender {
            Contender::Relay | Contender::RelayWal => (
                EventTable::OUTBOX,
                Driver::Relay(Fleet::start(environment, fixture, scenario, contender == Contender::RelayWal).await?),
            ),
            Contender::Debezium => {
                create_peer_table(&fixture.url, DEBEZIUM_SCHEMA, "routed").await?;
                (DEBEZIUM_TABLE, Driver::Debezium(Connector::start(environment.get_debezium()?, fixture, scenario)?))
            }
            Contender::PollerDelete | Contender::PollerUpdate => {
                let (deletes_rows, settings) = (contender == Contender::PollerDelete, scenario.pollers.clone());
                create_peer_table(
                    &fixture.url,
                    &poller::build_schema_sql(deletes_rows, settings.connections),
                    "polled",
                )
                .await?;
                let poller = Poller {
                    database_url: fixture.url.clone(),
                    broker_url: fixture.broker.url(),
                    topic: fixture.name.clone(),
                    deletes_rows,
                    is_bulk,
                    settings,
                };
                let directory = TempDirectory::new("poller")?;
                (poller::TABLE, Driver::Poller(poller.spawn(&directory)?, directory))
            }
            Contender::BareProducer => {
                let publisher = Publisher::connect(&fixture.broker, &fixture.name, is_bulk).await?;
                (
                    workload.table,
                    Driver::BareProducer(Some((publisher, EventGenerator::new(&fixture.ledger, &workload)))),
                )
            }
        };
        let workload = Workload { table, ..workload };
        let mut system = Self { environment, fixture, workload, driver };
        system.send_initial_events().await?;
        Ok(system)
    }

    /// Delivers a few events end to end, so that connections are open and metadata is cached.
    async fn send_initial_events(&mut self) -> Result<()> {
        const EVENT_COUNT: u64 = 100;
        let TrialFixture { url, ledger, broker, name, .. } = self.fixture;
        match &mut self.driver {
            Driver::BareProducer(Some((publisher, generator))) => {
                publisher.produce(ledger, &self.workload, generator, EVENT_COUNT).await?
            }
            _ => load_backlog(url, ledger, &self.workload, EVENT_COUNT).await?,
        }
        let counter = broker.open_message_counter(name).await?;
        wait_until("the first events", STALL_TIMEOUT, async || Ok(counter.get_count().await? >= EVENT_COUNT))
            .await
            .map_err(|error| self.attach_diagnostics(error))?;
        Ok(())
    }

    /// Stops delivery and commits a backlog.
    pub async fn load_backlog(&mut self, event_count: u64) -> Result<()> {
        match &mut self.driver {
            Driver::Relay(fleet) => drop(fleet.command.run(&["pause"])?),
            Driver::Debezium(connector) => connector.stop(&self.fixture.url).await?,
            Driver::Poller(process, _) => {
                // Lets it commit its last batch first.
                tokio::time::sleep(Duration::from_millis(200)).await;
                process.send_signal(Signal::SIGSTOP)?;
            }
            Driver::BareProducer(_) => return Ok(()),
        }
        load_backlog(&self.fixture.url, &self.fixture.ledger, &self.workload, event_count).await?;
        self.environment.vacuum_and_checkpoint(&self.fixture.url).await
    }

    /// Starts delivery of the backlog. The bare producer has none, and generates `event_count` events in the returned task.
    pub fn resume_delivery(&mut self, event_count: u64) -> Result<Option<AbortOnDropHandle<Result<()>>>> {
        match &mut self.driver {
            Driver::Relay(fleet) => drop(fleet.command.run(&["resume"])?),
            Driver::Debezium(connector) => {
                drop(connector.worker.call_rest_api("PUT", &format!("{}/resume", connector.name), "")?)
            }
            Driver::Poller(process, _) => process.send_signal(Signal::SIGCONT)?,
            Driver::BareProducer(parts) => {
                let (ledger, workload) = (self.fixture.ledger.clone(), self.workload.clone());
                return Ok(parts.take().map(|(mut publisher, generator)| {
                    AbortOnDropHandle::new(tokio::spawn(async move {
                        publisher.produce(&ledger, &workload, &generator, event_count).await
                    }))
                }));
            }
        }
        Ok(None)
    }

    /// Writes at `rate` for `duration`, and returns the writers' latency if there were writers.
    pub async fn write_events(&mut self, rate: f64, duration: Duration) -> Result<Option<Histogram<u64>>> {
        let workload = Workload {
            rate: Some(rate),
            seed: self.workload.seed ^ self.fixture.ledger.next_serial(),
            ..self.workload.clone()
        };
        if let Driver::BareProducer(Some((publisher, generator))) = &mut self.driver {
            publisher
                .produce(&self.fixture.ledger, &workload, generator, (rate * duration.as_secs_f64()) as u64)
                .await?;
            return Ok(None);
        }
        let writers = Writers::start(&self.fixture.url, &self.fixture.ledger, &workload).await?;
        tokio::time::sleep(duration).await;
        writers.stop().await.map(Some)
    }

    pub fn uses_database(&self) -> bool {
        !matches!(self.driver, Driver::BareProducer(_))
    }

    pub fn fleet_mut(&mut self) -> Option<&mut Fleet> {
        if let Driver::Relay(fleet) = &mut self.driver { Some(fleet) } else { None }
    }

    /// The bare producer runs inside the harness and has no process.
    pub fn get_processes(&self) -> Vec<&Process> {
        match &self.driver {
            Driver::Relay(fleet) => fleet.relays.iter().map(|relay| &relay.process).collect(),
            Driver::Debezium(connector) => vec![&connector.worker.process],
            Driver::Poller(process, _directory) => vec![process],
            Driver::BareProducer(_) => Vec::new(),
        }
    }

    /// Adds the end of the contender's logs to an error.
    pub fn attach_diagnostics(&self, error: anyhow::Error) -> anyhow::Error {
        let logs: Vec<_> = self.get_processes().iter().map(|process| process.read_log_tail()).collect();
        anyhow::anyhow!("{error:#}\nEnd of the contender's log:\n{}", logs.join("\n"))
    }
}
