//! The duration of read-only commands and pages, on an empty outbox and on a large one.

use crate::contender::Contender;
use crate::environment::Environment;
use crate::report::{Measure, Report, Run, Section};
use crate::scenario::Scenario;
use crate::system::RunningSystem;
use anyhow::{Context, Result, ensure};
use std::time::{Duration, Instant};

const COMMANDS: [&str; 5] = ["status", "doctor", "parked list", "migrate", "replay --since 1h --dry-run"];
const PAGES: [&str; 2] = ["/api/state", "/metrics"];

/// Longer than the relay caches the status of its shards.
const STATUS_CACHE_EXPIRY: Duration = Duration::from_millis(1100);

pub async fn run(environment: &Environment, event_count: u64, partitions: u16, report: &mut Report) -> Result<()> {
    let scenario = Scenario { partitions, ..Scenario::default() };
    let fixture = environment.create_fixture(scenario.broker, scenario.topic_partitions).await?;
    let mut system = RunningSystem::start(environment, &fixture, &scenario, Contender::Relay).await?;
    environment.progress.set_length(3);
    report.add(
        time_read_only_commands(environment, &mut system, &format!("{partitions} partitions, nearly empty")).await?,
    )?;
    system.load_backlog(event_count).await?;
    report
        .add(time_read_only_commands(environment, &mut system, &format!("{event_count} events, undelivered")).await?)?;
    system.resume_delivery(event_count)?;
    fixture.subscribe(&fixture.name).await?;
    let result = fixture.run_audit().await?;
    let mut delivered =
        time_read_only_commands(environment, &mut system, &format!("{event_count} events, delivered")).await?;
    delivered.notes.push(format!("Audit passed: {result}."));
    report.add(delivered)
}

async fn time_read_only_commands(
    environment: &Environment,
    system: &mut RunningSystem<'_>,
    title: &str,
) -> Result<Section> {
    environment.report_progress(title.to_owned());
    let (fleet, mut section) = (system.fleet_mut().context("no relays")?, Section::new(title, ""));
    let measure_since = |start: Instant| Run::from_value(Measure::Seconds, start.elapsed().as_secs_f64());
    for _ in 0..3 {
        for command in COMMANDS {
            let start = Instant::now();
            fleet.command.run(&command.split(' ').collect::<Vec<_>>())?;
            section.push(command, measure_since(start));
        }
        for page in PAGES {
            tokio::time::sleep(STATUS_CACHE_EXPIRY).await;
            let start = Instant::now();
            ensure!(fleet.relays[0].http_get(page)?.0 == 200, "{page} failed");
            section.push(page, measure_since(start));
        }
    }
    environment.progress.inc(1);
    Ok(section)
}
