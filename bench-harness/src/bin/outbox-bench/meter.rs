//! The resources that the database and the contender use during a measurement.

use crate::report::{Measure, Run};
use crate::system::RunningSystem;
use anyhow::Result;
use nix::unistd::Pid;
use outbox_bench::writers::{APPLICATION_NAME, connect, execute};
use procfs::process::Process;
use sqlx::PgConnection;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// CPU seconds of all threads of a process, exited ones included, with nanosecond resolution.
pub fn read_process_cpu_seconds(pid: i32) -> Option<f64> {
    Some(Duration::from(nix::time::clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()?).as_secs_f64())
}

/// The backend process of `connection`, if the server runs on this machine and the process is visible.
pub async fn find_backend_process(connection: &mut PgConnection) -> Result<Option<Process>> {
    let (pid, database): (i32, String) =
        sqlx::query_as("SELECT pg_backend_pid(), current_database()::text").fetch_one(connection).await?;
    // The pid of a remote backend may belong to an unrelated local process.
    let is_backend = |process: &Process| process.cmdline().is_ok_and(|title| title.concat().contains(&database));
    Ok(Process::new(pid).ok().filter(is_backend))
}

/// CPU seconds of each process of a cluster. Exited processes count towards the postmaster.
fn read_cluster_cpu_seconds(postmaster: i32) -> HashMap<i32, f64> {
    let processes =
        procfs::process::all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
    processes
        .filter(|stat| stat.pid == postmaster || stat.ppid == postmaster)
        .filter_map(|stat| {
            Some((
                stat.pid,
                read_process_cpu_seconds(stat.pid)?
                    + (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64,
            ))
        })
        .collect()
}

struct Reading {
    at: Instant,
    cluster: HashMap<i32, f64>,
    contender: Option<f64>,
    wal: f64,
    /// Statements and buffers, where pg_stat_statements is loaded.
    statements: Option<(f64, f64)>,
}

pub struct Meter {
    connection: PgConnection,
    postmaster: Option<i32>,
    pids: Vec<i32>,
    start: Reading,
    stop: CancellationToken,
    lock_waits: AbortOnDropHandle<Result<f64>>,
}

async fn take_reading(connection: &mut PgConnection, postmaster: Option<i32>, pids: &[i32]) -> Result<Reading> {
    let wal =
        sqlx::query_scalar("SELECT (pg_current_wal_insert_lsn() - '0/0')::float8").fetch_one(&mut *connection).await?;
    let statements = sqlx::query_as(
        "SELECT coalesce(sum(calls), 0)::float8, coalesce(sum(shared_blks_hit + shared_blks_read), 0)::float8
         FROM pg_stat_statements(false) JOIN pg_database ON oid = dbid WHERE datname = current_database()",
    );
    Ok(Reading {
        statements: statements.fetch_one(connection).await.ok(),
        cluster: postmaster.map(read_cluster_cpu_seconds).unwrap_or_default(),
        contender: pids.iter().map(|pid| read_process_cpu_seconds(*pid)).sum(),
        wal,
        at: Instant::now(),
    })
}

/// The mean number of backends that wait for a lock, sampled twice a second.
async fn sample_lock_waits(mut connection: PgConnection, stop: CancellationToken) -> Result<f64> {
    let (mut waiting, mut samples) = (0, 0);
    while stop.run_until_cancelled(tokio::time::sleep(Duration::from_millis(500))).await.is_some() {
        let query = sqlx::query_scalar::<_, i64>(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        );
        waiting += query.fetch_one(&mut connection).await?;
        samples += 1;
    }
    Ok(waiting as f64 / f64::from(samples))
}

impl Meter {
    pub async fn start(system: &RunningSystem<'_>) -> Result<Self> {
        let mut connection = connect(&system.fixture.url).await?;
        // Without the privilege or the library, statements and buffers are not reported.
        let _ = execute(&mut connection, "CREATE EXTENSION IF NOT EXISTS pg_stat_statements").await;
        let postmaster =
            find_backend_process(&mut connection).await?.and_then(|backend| Some(backend.stat().ok()?.ppid));
        let pids: Vec<_> = system.get_processes().iter().map(|process| process.pid()).collect();
        for pid in &pids {
            // Resets the peak of resident memory to the current size.
            std::fs::write(format!("/proc/{pid}/clear_refs"), "5").ok();
        }
        let stop = CancellationToken::new();
        let lock_waits =
            AbortOnDropHandle::new(tokio::spawn(sample_lock_waits(connect(&system.fixture.url).await?, stop.clone())));
        let start = take_reading(&mut connection, postmaster, &pids).await?;
        Ok(Self { connection, postmaster, pids, start, stop, lock_waits })
    }

    /// Records the costs per event or, if `event_count` is 0, as percentages of a core.
    pub async fn finish(mut self, event_count: u64, run: &mut Run) -> Result<()> {
        let (start, end) = (&self.start, take_reading(&mut self.connection, self.postmaster, &self.pids).await?);
        self.stop.cancel();
        if self.pids.is_empty() {
            return Ok(());
        }
        let backends = sqlx::query_scalar(
            "SELECT pid FROM pg_stat_activity
             WHERE datname = current_database() AND application_name <> $1 AND backend_type IN ('client backend', 'walsender')",
        );
        let backends: Vec<i32> = backends.bind(APPLICATION_NAME).fetch_all(&mut self.connection).await?;
        let get_cpu_delta = |pid| Some(end.cluster.get(pid)? - start.cluster.get(pid).unwrap_or(&0.0));
        let delivery_cpu = self.postmaster.map(|_| backends.iter().filter_map(get_cpu_delta).sum::<f64>());
        let total_cpu =
            self.postmaster.map(|_| end.cluster.values().sum::<f64>() - start.cluster.values().sum::<f64>());
        let process_cpu = end.contender.zip(start.contender).map(|(end, start)| end - start);
        let (measures, scale) = match event_count {
            0 => (
                [Measure::IdleDatabaseCpu, Measure::IdleDatabaseCpuTotal, Measure::IdleProcessCpu],
                100.0 / (end.at - start.at).as_secs_f64(),
            ),
            _ => ([Measure::DatabaseCpu, Measure::DatabaseCpuTotal, Measure::ProcessCpu], 1e6 / event_count as f64),
        };
        for (measure, seconds) in measures.into_iter().zip([delivery_cpu, total_cpu, process_cpu]) {
            run.set(measure, seconds.map_or(f64::NAN, |seconds| seconds * scale));
        }
        let peaks = self.pids.iter().filter_map(|pid| Process::new(*pid).ok()?.status().ok()?.vmhwm);
        run.set(Measure::PeakMemory, peaks.sum::<u64>() as f64 * 1024.0 / 1e6);
        let event_count = event_count as f64;
        run.set(Measure::WalBytes, (end.wal - start.wal) / event_count);
        if let Some((end, start)) = end.statements.zip(start.statements) {
            run.set(Measure::Statements, (end.0 - start.0) * 1000.0 / event_count);
            run.set(Measure::Buffers, (end.1 - start.1) / event_count);
        }
        run.set(Measure::LockWaits, self.lock_waits.await??);
        Ok(())
    }
}

/// Records the dead tuples and the size of the outbox's tables. Call it after the contender has stopped,
/// because a backend reports its counts late, at the latest when it exits.
pub async fn measure_storage(url: &str, event_count: u64, run: &mut Run) -> Result<()> {
    tokio::time::sleep(Duration::from_millis(600)).await;
    let query = sqlx::query_as(
        "SELECT coalesce(sum(n_tup_upd + n_tup_del), 0)::float8, coalesce(sum(pg_total_relation_size(relid)), 0)::float8
         FROM pg_stat_user_tables WHERE relname <> 'aggregates'",
    );
    let (dead_tuples, bytes): (f64, f64) = query.fetch_one(&mut connect(url).await?).await?;
    if bytes > 0.0 {
        run.set(Measure::DeadTuples, dead_tuples / event_count as f64);
        run.set(Measure::DiskBytes, bytes / event_count as f64);
    }
    Ok(())
}
