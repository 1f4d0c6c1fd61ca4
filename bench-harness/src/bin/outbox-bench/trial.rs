//! One audited run of one scenario on one contender, in a database and a topic of its own.

use crate::contender::Contender;
use crate::environment::{Environment, STALL_TIMEOUT};
use crate::meter::{self, Meter};
use crate::report::{Measure, Run};
use crate::scenario::{Kind, Scenario};
use crate::system::RunningSystem;
use anyhow::{Context, Result, ensure};
use outbox_bench::broker::MessageCounter;
use outbox_bench::writers::{connect, execute};
use sqlx::PgConnection;
use std::time::{Duration, Instant};
use tokio::time::sleep;

/// The p99, of lag and of the writers' latency, that a sustained rate must stay under.
const MAX_P99_MS: f64 = 100.0;

/// Load that precedes every measurement of live traffic.
const WARM_UP_DURATION: Duration = Duration::from_secs(1);

pub async fn run(environment: &Environment, scenario: &Scenario, contender: Contender) -> Result<Run> {
    let fixture = environment.create_fixture(scenario.broker, scenario.topic_partitions).await?;
    let mut system = RunningSystem::start(environment, &fixture, scenario, contender).await?;
    let long_transactions = open_long_transactions(&system, scenario).await?;
    let measured = async {
        // A drain is consumed afterwards, so that the consumer takes no CPU from the contender.
        if scenario.kind != Kind::Drain {
            fixture.subscribe(&fixture.name).await?;
        }
        let mut run = match scenario.kind {
            Kind::Drain => measure_drain(&mut system, scenario.events).await?,
            Kind::Live => measure_live_load(&mut system, scenario).await?,
            Kind::Sustained => measure_sustained_rate(&mut system, scenario).await?,
            Kind::Idle => measure_idle(&mut system, scenario.duration).await?,
        };
        if scenario.kind == Kind::Drain {
            fixture.subscribe(&fixture.name).await?;
        }
        run.set_audit_result(fixture.run_audit().await?);
        anyhow::Ok(run)
    };
    let mut run = measured
        .await
        .map_err(|error| system.attach_diagnostics(error))
        .with_context(|| format!("{}, {contender}", scenario.name))?;
    drop((long_transactions, system));
    if matches!(scenario.kind, Kind::Drain | Kind::Live) {
        meter::measure_storage(&fixture.url, fixture.ledger.get_counts().committed_count, &mut run).await?;
    }
    drop(fixture);
    environment.clean_up().await?;
    Ok(run)
}

/// Opens the transactions that the scenario keeps open.
async fn open_long_transactions(system: &RunningSystem<'_>, scenario: &Scenario) -> Result<Vec<PgConnection>> {
    let snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1".to_owned();
    let writer = format!(
        "BEGIN; INSERT INTO {} ({}) VALUES (gen_random_uuid(), '{}', 'open', '{{}}')",
        system.workload.table.name, system.workload.table.columns, system.fixture.name
    );
    let mut connections = Vec::new();
    for (is_enabled, sql) in [(scenario.old_snapshot, snapshot), (scenario.open_writer, writer)] {
        if is_enabled && system.uses_database() {
            let mut connection = connect(&system.fixture.url).await?;
            execute(&mut connection, &sql).await?;
            connections.push(connection);
        }
    }
    Ok(connections)
}

/// Samples `counter` until it has increased by `event_count` from `initial_count`. The first sample is the first increase.
pub async fn sample_message_counts(
    counter: &MessageCounter,
    initial_count: u64,
    event_count: u64,
) -> Result<Vec<(Instant, u64)>> {
    let (mut samples, mut last) = (Vec::new(), (Instant::now(), 0));
    while last.1 < event_count {
        sleep(Duration::from_millis(10)).await;
        let count = counter.get_count().await?.saturating_sub(initial_count);
        if count > last.1 {
            last = (Instant::now(), count);
            samples.push(last);
        }
        ensure!(last.0.elapsed() < STALL_TIMEOUT, "delivery stalled at {count} of {event_count} events");
    }
    Ok(samples)
}

/// Events per second over time, from cumulative counts, in about 40 steps.
fn compute_timeline(samples: &[(Instant, u64)]) -> Vec<(f64, f64)> {
    let downsampled: Vec<_> = samples.iter().step_by(samples.len() / 40 + 1).collect();
    let to_point = |pair: &[&(Instant, u64)]| {
        (
            (pair[1].0 - samples[0].0).as_secs_f64(),
            (pair[1].1 - pair[0].1) as f64 / (pair[1].0 - pair[0].0).as_secs_f64(),
        )
    };
    downsampled.windows(2).map(to_point).collect()
}

/// The clock runs from the first delivery to the last, which excludes the contender's start-up time.
pub async fn measure_drain(system: &mut RunningSystem<'_>, event_count: u64) -> Result<Run> {
    system.load_backlog(event_count).await?;
    let counter = system.fixture.broker.open_message_counter(&system.fixture.name).await?;
    let initial_count = counter.get_count().await?;
    let meter = Meter::start(system).await?;
    let resumed_at = Instant::now();
    let producer_task = system.resume_delivery(event_count)?;
    let samples = sample_message_counts(&counter, initial_count, event_count).await?;
    let mut run = Run { timeline: compute_timeline(&samples), ..Run::default() };
    meter.finish(event_count, &mut run).await?;
    if let Some(task) = producer_task {
        task.await??;
    }
    // If one sample covers the whole backlog, the interval starts at `resumed_at`.
    let (first, last) = (if samples.len() > 1 { samples[0] } else { (resumed_at, 0) }, samples[samples.len() - 1]);
    run.set(Measure::Rate, (last.1 - first.1) as f64 / (last.0 - first.0).as_secs_f64());
    Ok(run)
}

/// Writes for `duration`, waits for the last event, and returns the measurements and the event count.
async fn run_load_phase(system: &mut RunningSystem<'_>, rate: f64, duration: Duration) -> Result<(Run, u64)> {
    let ledger = &system.fixture.ledger;
    let (first, initial_committed_count) = (ledger.next_serial(), ledger.get_counts().committed_count);
    let mut samples = Vec::new();
    let sampling = async {
        loop {
            samples.push((Instant::now(), ledger.get_counts().delivered_count));
            sleep(Duration::from_millis(250)).await;
        }
    };
    let latency = tokio::select! {
        latency = system.write_events(rate, duration) => latency?,
        never = sampling => never,
    };
    let event_count = system.fixture.run_audit().await?.committed_count - initial_committed_count;
    let mut run = Run { timeline: compute_timeline(&samples), ..Run::default() };
    run.set_lag(&ledger.get_lag_histogram(first..ledger.next_serial()));
    run.set(Measure::Rate, event_count as f64 / duration.as_secs_f64());
    if let Some(latency) = latency {
        run.set_quantile(Measure::WriterP50, &latency, 0.5);
        run.set_quantile(Measure::WriterP99, &latency, 0.99);
    }
    Ok((run, event_count))
}

async fn warm_up(system: &mut RunningSystem<'_>, scenario: &Scenario) -> Result<f64> {
    let rate = scenario.workload.rate.context("the scenario has no rate")?;
    run_load_phase(system, rate, WARM_UP_DURATION).await?;
    Ok(rate)
}

async fn measure_live_load(system: &mut RunningSystem<'_>, scenario: &Scenario) -> Result<Run> {
    let rate = warm_up(system, scenario).await?;
    let meter = Meter::start(system).await?;
    let (mut run, event_count) = run_load_phase(system, rate, scenario.duration).await?;
    meter.finish(event_count, &mut run).await?;
    Ok(run)
}

/// Doubles the rate until it fails, then bisects to within 10%.
async fn measure_sustained_rate(system: &mut RunningSystem<'_>, scenario: &Scenario) -> Result<Run> {
    let mut rate = warm_up(system, scenario).await?;
    let (mut best, mut passing_rate, mut failing_rate) = (Run::default(), 0.0, f64::INFINITY);
    while failing_rate > passing_rate * 1.1 && (100.0..=1e7).contains(&rate) {
        let (run, _) = run_load_phase(system, rate, scenario.duration).await?;
        let meets_latency_limit = [Measure::LagP99, Measure::WriterP99]
            .iter()
            .all(|measure| run.get(*measure).is_none_or(|ms| ms < MAX_P99_MS));
        if meets_latency_limit {
            (best, passing_rate) = (run, rate);
        } else {
            failing_rate = rate;
        }
        rate = if failing_rate.is_finite() { (passing_rate + failing_rate) / 2.0 } else { passing_rate * 2.0 };
    }
    let achieved = best.figures.remove(&Measure::Rate);
    best.set(Measure::SustainedRate, achieved.unwrap_or(0.0));
    Ok(best)
}

async fn measure_idle(system: &mut RunningSystem<'_>, duration: Duration) -> Result<Run> {
    /// Events per second. Not a divisor of any round polling interval, so that the phases vary.
    const SINGLE_EVENT_RATE: f64 = 1.013;
    sleep(WARM_UP_DURATION).await;
    let (meter, mut run) = (Meter::start(system).await?, Run::default());
    sleep(duration).await;
    meter.finish(0, &mut run).await?;
    let ledger = &system.fixture.ledger;
    let first = ledger.next_serial();
    system.workload.events_per_transaction = 1;
    run_load_phase(system, SINGLE_EVENT_RATE, duration).await?;
    let lag = ledger.get_lag_histogram(first..ledger.next_serial());
    run.set_quantile(Measure::LagP50, &lag, 0.5);
    run.set_quantile(Measure::LagMax, &lag, 1.0);
    Ok(run)
}
