//! Seeded faults on real processes under adversarial writers, then the audit.

mod cluster;
mod options;

pub use options::Options;

use crate::environment::Environment;
use crate::report::{Measure, Report, Run, Section};
use anyhow::{Context, Result};
use cluster::{Cluster, FAULTS, Fault, RECOVERY_TIMEOUT};
use outbox_bench::audit::Ledger;
use outbox_bench::wait::wait_until;
use rand::prelude::*;
use std::time::{Duration, Instant};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

/// Every kind once, so that a short run covers them all, and then by weight.
fn build_fault_schedule(count: u32, rng: &mut SmallRng) -> Vec<(Fault, &'static str)> {
    let mut all_faults = FAULTS.to_vec();
    all_faults.shuffle(rng);
    let weighted_faults = std::iter::repeat_with(|| {
        *FAULTS.choose_weighted(rng, |(.., weight)| *weight).expect("the weights are positive")
    });
    all_faults.into_iter().chain(weighted_faults).take(count as usize).map(|(fault, name, _)| (fault, name)).collect()
}

/// The time until every event committed within `GRACE_PERIOD` from now has been delivered.
async fn measure_recovery(ledger: Ledger) -> Duration {
    const GRACE_PERIOD: Duration = Duration::from_millis(50);
    let start = Instant::now();
    sleep(GRACE_PERIOD).await;
    let (mut next, end) = (0, ledger.next_serial());
    while let Some(missing) = ledger.find_first_missing(next..end) {
        next = missing;
        sleep(Duration::from_millis(20)).await;
    }
    start.elapsed()
}

pub async fn run(environment: &Environment, options: &Options, report: &mut Report) -> Result<()> {
    let seed = options.seed.unwrap_or_else(|| rand::random::<u32>().into());
    environment.progress.set_length(options.faults.into());
    environment.report_progress(format!("chaos with seed {seed}: starting the servers"));
    let mut cluster = Cluster::start(environment, options, seed).await?;
    let outcome = run_with_faults(environment, options, seed, &mut cluster).await;
    report.add(
        outcome
            .map_err(|error| cluster.attach_diagnostics(error))
            .with_context(|| format!("chaos with --seed {seed}"))?,
    )
}

async fn run_with_faults(
    environment: &Environment,
    options: &Options,
    seed: u64,
    cluster: &mut Cluster,
) -> Result<Section> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let ledger = cluster.ledger.clone();
    let start = Instant::now();
    let mut recoveries = Vec::new();
    for (fault_number, (fault, name)) in (1..).zip(build_fault_schedule(options.faults, &mut rng)) {
        sleep(options.interval.saturating_mul(fault_number).saturating_sub(start.elapsed()).max(options.interval / 5))
            .await;
        let result = ledger.get_counts();
        environment.report_progress(format!(
            "fault {fault_number}: {name} ({} committed, {} undelivered)",
            result.committed_count, result.lost_count
        ));
        cluster.inject_fault(fault, &mut rng).await.context(name)?;
        let recovery_task = AbortOnDropHandle::new(tokio::spawn(measure_recovery(ledger.clone())));
        if options.isolate {
            wait_until("the recovery", RECOVERY_TIMEOUT, async || Ok(recovery_task.is_finished()))
                .await
                .context(name)?;
        }
        recoveries.push((name, recovery_task));
        environment.progress.inc(1);
    }
    environment.report_progress("all faults injected; waiting for the backlog".into());
    let has_committed_all = async || Ok(ledger.get_counts().committed_count >= options.events);
    let reached =
        wait_until("the writers to commit all events", start.elapsed() + RECOVERY_TIMEOUT, has_committed_all).await;
    let repartition_note = cluster.stop_load().await?;
    reached?;
    let result = cluster.auditor.run_audit(RECOVERY_TIMEOUT).await?;

    let Options { faults, relays, shards, reader, broker, .. } = options;
    let seconds = start.elapsed().as_secs();
    let description = format!(
        "{faults} faults in {seconds} s; seed {seed}, {relays} relays, {shards} shards, {reader} reader, {broker:?}."
    );
    let mut section = Section::new("chaos", &description);
    for (name, recovery_task) in recoveries {
        section.push(name, Run::from_value(Measure::Recovery, recovery_task.await?.as_secs_f64()));
    }
    section.rows.sort_by(|a, b| a.name.cmp(&b.name));
    let overlap = if options.isolate { "" } else { ", so it includes later faults in that interval" };
    section.notes = vec![
        format!("Recovery runs from the end of a fault until every event committed by then is delivered{overlap}."),
        repartition_note,
        format!("Audit passed: {result}; {} more had an unknown outcome.", result.unknown_count),
    ];
    Ok(section)
}
