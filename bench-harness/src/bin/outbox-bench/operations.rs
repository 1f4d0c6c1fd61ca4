//! How long an operator's actions take, and how rejections on one topic affect the others.

use crate::contender::Contender;
use crate::environment::{Environment, STALL_TIMEOUT, TrialFixture};
use crate::report::{Measure, Report, Run, Section};
use crate::scenario::Scenario;
use crate::system::RunningSystem;
use crate::trial::{measure_drain, sample_message_counts};
use anyhow::{Context, Result};
use outbox_bench::relay::RelayCommand;
use outbox_bench::wait::wait_until;
use outbox_bench::workload::Workload;
use outbox_bench::writers::{Writers, connect, load_backlog};
use std::time::{Duration, Instant, SystemTime};
use tokio::time::sleep;

/// A Kafka topic with this setting accepts the default payloads, and rejects [`OVERSIZED_PAYLOAD_BYTES`] ones.
pub const SMALL_MESSAGE_LIMIT: &[(&str, &str)] = &[("max.message.bytes", "1024")];
pub const OVERSIZED_PAYLOAD_BYTES: usize = 4000;

const STATUS_TIMEOUT: Duration = Duration::from_secs(900);

struct OperationsTrial<'a> {
    environment: &'a Environment,
    fixture: &'a TrialFixture,
    system: RunningSystem<'a>,
    relay: RelayCommand,
    backlog_size: u64,
    section: Section,
}

pub async fn run(environment: &Environment, backlog_sizes: &[u64], report: &mut Report) -> Result<()> {
    let (relay, scenario) = (environment.build_relay_command()?, Scenario::default());
    environment.progress.set_length(backlog_sizes.len() as u64);
    for &backlog_size in backlog_sizes {
        let fixture = &environment.create_fixture(scenario.broker, scenario.topic_partitions).await?;
        let system = RunningSystem::start(environment, fixture, &scenario, Contender::Relay).await?;
        let section = Section::new(&format!("operations on {backlog_size} events"), "");
        let mut trial = OperationsTrial {
            environment,
            fixture,
            system,
            relay: relay.clone().database(&fixture.url),
            backlog_size,
            section,
        };
        let outcome =
            trial.run_operations(scenario.partitions).await.map_err(|error| trial.system.attach_diagnostics(error));
        report.add(trial.section)?;
        outcome?;
        drop(trial.system);
        environment.clean_up().await?;
        environment.progress.inc(1);
    }
    Ok(())
}

impl OperationsTrial<'_> {
    async fn run_operations(&mut self, partitions: u16) -> Result<()> {
        self.environment.report_progress(format!("operations on {} events", self.backlog_size));
        self.measure_replay().await?;
        self.measure_drain("drain, nothing parked").await?;
        let topics = [self.measure_rejected_keys().await?, self.measure_missing_topic(partitions).await?];
        for topic in [&self.fixture.name, &topics[0], &topics[1]] {
            self.fixture.subscribe(topic).await?;
        }
        self.fixture.run_audit().await?;
        self.measure_under_load(partitions).await?;
        self.section.notes.push(format!("Audit passed: {}.", self.fixture.run_audit().await?));
        Ok(())
    }

    fn record_run(&mut self, name: &str, run: Run) {
        self.environment.report_progress(format!("done: {name}"));
        self.section.push(name, run);
    }

    fn record_elapsed(&mut self, name: &str, start: Instant) {
        self.record_run(name, Run::from_value(Measure::Seconds, start.elapsed().as_secs_f64()));
    }

    /// Three times, because a broker that has rejected events is slower until its JIT has recompiled.
    async fn measure_drain(&mut self, name: &str) -> Result<()> {
        for _ in 0..3 {
            let mut run = measure_drain(&mut self.system, self.backlog_size).await?;
            run.figures.retain(|measure, _| [Measure::Rate, Measure::PeakMemory].contains(measure));
            run.timeline.clear();
            self.record_run(name, run);
        }
        Ok(())
    }

    /// Runs a command, and waits until `topic` has `event_count` more messages than `initial_count`.
    async fn run_and_wait_for_delivery(
        &self,
        arguments: &[&str],
        topic: &str,
        initial_count: u64,
        event_count: u64,
    ) -> Result<()> {
        self.relay.run(arguments)?;
        sample_message_counts(&self.fixture.broker.open_message_counter(topic).await?, initial_count, event_count)
            .await
            .map(drop)
    }

    async fn measure_replay(&mut self) -> Result<()> {
        let since = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        self.system.load_backlog(self.backlog_size).await?;
        let counter = self.fixture.broker.open_message_counter(&self.fixture.name).await?;
        self.run_and_wait_for_delivery(&["resume"], &self.fixture.name, counter.get_count().await?, self.backlog_size)
            .await?;
        self.wait_for_status("backlog = 0").await?;
        let (initial_count, start) = (counter.get_count().await?, Instant::now());
        self.run_and_wait_for_delivery(
            &["replay", "--since", &since],
            &self.fixture.name,
            initial_count,
            self.backlog_size,
        )
        .await?;
        self.record_elapsed("replay all", start);
        self.wait_for_status("backlog = 0").await
    }

    async fn wait_for_status(&self, condition: &str) -> Result<()> {
        let mut connection = connect(&self.fixture.url).await?;
        let sql = format!(
            "SELECT {condition} FROM (SELECT sum(backlog) AS backlog, sum(parked) AS parked FROM outbox.status()) AS total"
        );
        let is_satisfied = async || {
            sleep(Duration::from_millis(40)).await;
            Ok(sqlx::query_scalar(sqlx::AssertSqlSafe(sql.as_str())).fetch_one(&mut connection).await?)
        };
        wait_until(condition, STATUS_TIMEOUT, is_satisfied).await.map(drop)
    }

    /// Commits events that the broker will reject, and times their parking and a drain while they are parked.
    async fn measure_parking(&mut self, description: &str, workload: &Workload, event_count: u64) -> Result<()> {
        self.relay.run(&["pause"])?;
        load_backlog(&self.fixture.url, &self.fixture.ledger, workload, event_count).await?;
        let start = Instant::now();
        self.relay.run(&["resume"])?;
        self.wait_for_status(&format!("parked >= {event_count}")).await?;
        self.record_elapsed(&format!("park {event_count} {description}"), start);
        self.measure_drain(&format!("drain beside {event_count} {description}")).await
    }

    async fn measure_release(&mut self, description: &str, topic: &str, event_count: u64) -> Result<()> {
        let start = Instant::now();
        // The relay's own retry may have emptied the topic's queue already, which the command may report.
        self.relay.output(&["parked", "retry", "--topic", topic])?;
        sample_message_counts(&self.fixture.broker.open_message_counter(topic).await?, 0, event_count).await?;
        self.record_elapsed(&format!("release {event_count} {description}"), start);
        self.wait_for_status("parked = 0").await
    }

    async fn measure_rejected_keys(&mut self) -> Result<String> {
        let (topic, keys) = (format!("{}_small", self.fixture.name), self.backlog_size / 100);
        self.environment.create_topic(&self.fixture.broker, &topic, 1, SMALL_MESSAGE_LIMIT).await?;
        let workload = Workload {
            topic: topic.clone(),
            payload_bytes: vec![OVERSIZED_PAYLOAD_BYTES],
            keys: 10_000_000,
            ..Workload::default()
        };
        self.measure_parking("rejected keys", &workload, keys).await?;
        self.fixture.broker.alter_topic(&topic, &[]).await?;
        self.measure_release("rejected keys", &topic, keys).await?;
        Ok(topic)
    }

    async fn measure_missing_topic(&mut self, partitions: u16) -> Result<String> {
        let topic = format!("{}_missing", self.fixture.name);
        self.measure_parking(
            "events of a missing topic",
            &Workload { topic: topic.clone(), ..Workload::default() },
            self.backlog_size,
        )
        .await?;
        for count in [partitions * 2, partitions] {
            let start = Instant::now();
            self.relay.run(&["repartition", &count.to_string()])?;
            self.record_elapsed(&format!("repartition beside {} parked events", self.backlog_size), start);
        }
        self.environment.create_topic(&self.fixture.broker, &topic, 8, &[]).await?;
        self.measure_release("events of a missing topic", &topic, self.backlog_size).await?;
        Ok(topic)
    }

    async fn measure_under_load(&mut self, partitions: u16) -> Result<()> {
        for (name, is_graceful) in [("rebalance after SIGTERM", true), ("failover after SIGKILL", false)] {
            let fleet = self.system.fleet_mut().context("no relays")?;
            fleet.scale_to(2, partitions).await?;
            let mut stopping_relay = fleet.relays.remove(0);
            self.measure_disruption(name, || {
                if is_graceful { stopping_relay.terminate(STALL_TIMEOUT).map(drop) } else { stopping_relay.kill() }
            })
            .await?;
        }
        for count in [partitions * 2, partitions / 2] {
            let relay = self.relay.clone();
            self.measure_disruption(&format!("repartition to {count}"), || {
                relay.run(&["repartition", &count.to_string()]).map(drop)
            })
            .await?;
        }
        Ok(())
    }

    /// Runs `action` under a load of 1,000 events per second. The maximum lag is the length of the delivery pause.
    async fn measure_disruption(&mut self, name: &str, action: impl FnOnce() -> Result<()>) -> Result<()> {
        const MARGIN: Duration = Duration::from_secs(1);
        let ledger = &self.fixture.ledger;
        let workload = Workload { rate: Some(1000.0), keys: 1000, ..self.system.workload.clone() };
        let writers = Writers::start(&self.fixture.url, ledger, &workload).await?;
        sleep(MARGIN).await;
        let (first, initial_duplicate_count, start) =
            (ledger.next_serial(), ledger.get_counts().duplicate_count, Instant::now());
        action()?;
        let mut run = Run::from_value(Measure::Seconds, start.elapsed().as_secs_f64());
        sleep(MARGIN).await;
        run.set_quantile(Measure::WriterMax, &writers.stop().await?, 1.0);
        run.set(
            Measure::Duplicates,
            (self.fixture.run_audit().await?.duplicate_count - initial_duplicate_count) as f64,
        );
        run.set_quantile(Measure::LagMax, &ledger.get_lag_histogram(first..ledger.next_serial()), 1.0);
        self.record_run(name, run);
        Ok(())
    }
}
