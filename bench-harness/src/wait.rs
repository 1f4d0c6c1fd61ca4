//! Waiting on a condition, with a timeout.

use anyhow::{Result, ensure};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Waits until `condition` holds and returns the elapsed time. An error from `condition` ends the wait.
pub async fn wait_until(
    description: &str,
    timeout: Duration,
    mut condition: impl AsyncFnMut() -> Result<bool>,
) -> Result<Duration> {
    let start = Instant::now();
    while !condition().await? {
        ensure!(start.elapsed() < timeout, "timed out after {timeout:?} waiting for {description}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(start.elapsed())
}

/// As [`wait_until`], but blocks the thread.
pub fn wait_until_blocking(
    description: &str,
    timeout: Duration,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<Duration> {
    let start = Instant::now();
    while !condition()? {
        ensure!(start.elapsed() < timeout, "timed out after {timeout:?} waiting for {description}");
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(start.elapsed())
}
