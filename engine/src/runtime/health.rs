//! What the shards tell the probes and the console.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use serde::Serialize;

use crate::source::postgres::Address;

/// A shard's tasks report several times a second, whatever its database and the broker do.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);

const HISTORY_SECONDS: usize = 900;

/// In microseconds.
pub(super) type LagHistogram = hdrhistogram::Histogram<u64>;

pub(super) fn create_lag_histogram() -> LagHistogram {
    LagHistogram::new_with_max(7 * 24 * 3600 * 1_000_000, 2).expect("valid bounds")
}

/// A relay's state, for probes.
pub struct Health {
    relay: String,
    shards: DashMap<String, ShardHealth>,
    history: Mutex<History>,
}

struct ShardHealth {
    /// When all of its tasks were last known to run.
    reported_at: Instant,
    problem: Option<String>,
}

/// One second of this relay's work.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    /// Seconds since the Unix epoch.
    pub at: i64,
    pub events_per_second: f64,
    pub lag_p50_ms: Option<f64>,
    pub lag_p99_ms: Option<f64>,
}

struct History {
    sample_started_at: Instant,
    lags: LagHistogram,
    samples: VecDeque<Sample>,
}

impl Health {
    pub(super) fn new(relay: String, shards: &[Address]) -> Self {
        let now = Instant::now();
        let history = History { sample_started_at: now, lags: create_lag_histogram(), samples: VecDeque::new() };
        let health = Self { relay, shards: DashMap::new(), history: Mutex::new(history) };
        shards.iter().for_each(|shard| health.set_shard_state(&shard.to_string(), now, Some("starting".into())));
        health
    }

    /// The name under which this relay holds leases.
    pub fn relay(&self) -> &str {
        &self.relay
    }

    /// A line for each shard whose tasks have stopped running. Only a restart helps those.
    pub fn get_stalled_shards(&self) -> Vec<String> {
        let stalled = self.shards.iter().filter(|shard| shard.reported_at.elapsed() > STALL_TIMEOUT);
        stalled.map(|shard| format!("{}: its tasks have stopped", shard.key())).collect()
    }

    /// What keeps events from being delivered; empty when the relay is ready.
    pub fn problems(&self) -> Vec<String> {
        let problems =
            self.shards.iter().filter_map(|shard| Some(format!("{}: {}", shard.key(), shard.problem.as_ref()?)));
        self.get_stalled_shards().into_iter().chain(problems).collect()
    }

    /// Throughput and lag over the last quarter of an hour.
    pub fn history(&self) -> Vec<Sample> {
        self.lock_history().samples.iter().copied().collect()
    }

    pub(super) fn set_shard_state(&self, shard: &str, reported_at: Instant, problem: Option<String>) {
        self.shards.insert(shard.into(), ShardHealth { reported_at, problem });
        self.lock_history().finish_sample();
    }

    pub(super) fn record_lags(&self, lags: &LagHistogram) {
        self.lock_history().lags.add(lags).expect("the same bounds");
    }

    fn lock_history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl History {
    /// Does nothing until the sample covers a second.
    fn finish_sample(&mut self) {
        let seconds = self.sample_started_at.elapsed().as_secs_f64();
        if seconds < 1.0 {
            return;
        }
        let get_lag_ms = |quantile| (!self.lags.is_empty()).then(|| self.lags.value_at_quantile(quantile) as f64 / 1e3);
        let sample = Sample {
            at: chrono::Utc::now().timestamp(),
            events_per_second: self.lags.len() as f64 / seconds,
            lag_p50_ms: get_lag_ms(0.5),
            lag_p99_ms: get_lag_ms(0.99),
        };
        if self.samples.len() == HISTORY_SECONDS {
            self.samples.pop_front();
        }
        self.samples.push_back(sample);
        self.lags.reset();
        self.sample_started_at = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shard_that_stopped_reporting_is_stalled() {
        let health = Health::new("relay".into(), &[]);
        health.set_shard_state("shop", Instant::now(), Some("the broker is down".into()));
        assert_eq!((health.get_stalled_shards().len(), health.problems().len()), (0, 1));
        health.set_shard_state("shop", Instant::now() - 2 * STALL_TIMEOUT, None);
        assert_eq!((health.get_stalled_shards().len(), health.problems().len()), (1, 1));
    }
}
