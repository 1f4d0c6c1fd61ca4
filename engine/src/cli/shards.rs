//! Runs a command on every shard.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::future::join_all;

use super::output::print_line;
use crate::source::postgres::{self, Address, Connection};

const LOCK_RETRY_DELAY: Duration = Duration::from_millis(250);
const LOCK_RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs `command` on all shards at once, so that one that is down delays no other.
pub async fn run_on_shards<T>(
    shards: &[Address],
    command: impl AsyncFn(&mut Connection) -> Result<T>,
) -> Vec<Result<T>> {
    join_all(shards.iter().map(async |shard| command(&mut Connection::new(shard.clone())).await)).await
}

/// Passes each success to `print`, and fails if any shard did.
pub fn print_results<T>(shards: &[Address], results: Vec<Result<T>>, mut print: impl FnMut(&Address, T)) -> Result<()> {
    let mut failures = Vec::new();
    for (shard, result) in shards.iter().zip(results) {
        match result {
            Ok(value) => print(shard, value),
            Err(error) => failures.push(format!("{shard}: {error:#}")),
        }
    }
    if failures.is_empty() { Ok(()) } else { bail!("{}", failures.join("\n")) }
}

/// Runs `command` on all shards, and prints its outcome for each.
pub async fn run_and_print(shards: &[Address], command: impl AsyncFn(&mut Connection) -> Result<String>) -> Result<()> {
    print_results(shards, run_on_shards(shards, command).await, |shard, outcome| {
        print_line(format!("{shard}: {outcome}"))
    })
}

/// Runs `step` again while it fails on another session's lock.
pub async fn retry_on_lock_timeout<T>(mut step: impl AsyncFnMut() -> postgres::Result<T>) -> postgres::Result<T> {
    let deadline = Instant::now() + LOCK_RETRY_TIMEOUT;
    loop {
        match step().await {
            Err(error) if error.is_lock_conflict() && Instant::now() < deadline => {
                tokio::time::sleep(LOCK_RETRY_DELAY).await
            }
            outcome => return outcome,
        }
    }
}
