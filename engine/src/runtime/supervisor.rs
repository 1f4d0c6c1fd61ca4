use std::panic::AssertUnwindSafe;
use std::time::Instant;

use futures_util::FutureExt;

use crate::core::retry_policy::RESTART_BACKOFF;

/// Runs the future from `start_task` to its end, and starts another after each panic.
pub async fn supervise<F: Future>(task: &'static str, mut start_task: impl FnMut() -> F) -> F::Output {
    let mut backoff = RESTART_BACKOFF;
    loop {
        let started_at = Instant::now();
        // The panic hook has printed the message.
        if let Ok(output) = AssertUnwindSafe(async { start_task().await }).catch_unwind().await {
            return output;
        }
        let delay = backoff.next_restart_delay(started_at.elapsed());
        super::metrics::count_error("panic");
        tracing::error!(task, ?delay, "a task panicked, and will be restarted: please report this");
        tokio::time::sleep(delay).await;
    }
}
