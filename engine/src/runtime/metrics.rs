//! What the relay counts, and how it logs errors that recur.

use std::time::{Duration, Instant};

use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};

use super::health::{Health, LagHistogram, create_lag_histogram};
use crate::core::batch::BatchResult;
use crate::core::coordinator::Coordinator;
use crate::core::delivery::SendFailure;
use crate::core::pipeline::Pipeline;
use crate::source::postgres::Address;

/// Twice the longest backoff of a database call.
const RECURRENCE_WINDOW: Duration = Duration::from_secs(2);

pub fn describe_metrics() {
    describe_counter!("outbox_delivered_total", "Events that the broker acknowledged, duplicates included");
    describe_counter!("outbox_refused_total", "Times that the broker rejected an event");
    describe_counter!("outbox_errors_total", "Failures, by source: database, sink, wal or panic");
    describe_histogram!("outbox_lag_seconds", Unit::Seconds, "From created_at to the broker's acknowledgement");
    describe_gauge!("outbox_leases", "Partitions that this relay owns");
    describe_gauge!("outbox_pipelines", "Pipelines that have partitions");
    describe_gauge!("outbox_streaming", "1 while the WAL stream is in use");
    describe_gauge!("outbox_ready", "1 while this relay can deliver the shard's events");
    for source in ["database", "sink", "wal", "panic"] {
        counter!("outbox_errors_total", "source" => source).increment(0);
    }
}

pub fn count_error(source: &'static str) {
    counter!("outbox_errors_total", "source" => source).increment(1);
}

/// Counts the failures of one kind of database call, and logs each when it differs from the last.
pub struct ErrorLog {
    operation: &'static str,
    last_error: Option<String>,
    /// When a call last failed directly after another.
    recurred_at: Option<Instant>,
}

impl ErrorLog {
    pub fn new(operation: &'static str) -> Self {
        Self { operation, last_error: None, recurred_at: None }
    }

    pub fn record_result<T>(&mut self, result: Result<T, impl std::error::Error>) -> Option<T> {
        let error = result.as_ref().err().map(ToString::to_string);
        error.as_ref().inspect(|_| count_error("database"));
        match &error {
            _ if error == self.last_error => {}
            Some(error) => tracing::warn!(error, "{} failed", self.operation),
            None => tracing::info!("{} succeeds again", self.operation),
        }
        self.recurred_at = (error.is_some() && self.last_error.is_some()).then(Instant::now);
        self.last_error = error;
        result.ok()
    }

    /// The error of the last call, if it failed.
    pub fn last_error(&self) -> Option<String> {
        self.last_error.clone()
    }

    /// For calls that are made only on demand, so that the last one may be long ago.
    pub fn get_recurring_error(&self) -> Option<String> {
        self.last_error().filter(|_| self.recurred_at.is_some_and(|at| at.elapsed() < RECURRENCE_WINDOW))
    }

    pub fn clear(&mut self) {
        self.last_error = None;
    }
}

#[derive(Clone)]
pub struct ShardMetrics {
    delivered: Counter,
    rejected: Counter,
    lag: Histogram,
    leases: Gauge,
    pipelines: Gauge,
    streaming: Gauge,
    ready: Gauge,
}

impl ShardMetrics {
    pub fn new(shard: &Address) -> Self {
        let labels = [("shard", shard.to_string())];
        Self {
            delivered: counter!("outbox_delivered_total", &labels),
            rejected: counter!("outbox_refused_total", &labels),
            lag: histogram!("outbox_lag_seconds", &labels),
            leases: gauge!("outbox_leases", &labels),
            pipelines: gauge!("outbox_pipelines", &labels),
            streaming: gauge!("outbox_streaming", &labels),
            ready: gauge!("outbox_ready", &labels),
        }
    }

    pub fn publish_state(&self, coordinator: &Coordinator, is_streaming: bool, is_ready: bool) {
        self.leases.set(coordinator.lease_count() as f64);
        self.pipelines.set(coordinator.get_active_pipeline_count() as f64);
        self.streaming.set(u8::from(is_streaming));
        self.ready.set(u8::from(is_ready));
    }
}

/// Measures one pipeline's deliveries.
pub struct DeliveryRecorder {
    metrics: ShardMetrics,
    /// Since the last [`flush_lags`](Self::flush_lags).
    recent_lags: LagHistogram,
}

impl DeliveryRecorder {
    pub fn new(metrics: ShardMetrics) -> Self {
        Self { metrics, recent_lags: create_lag_histogram() }
    }

    /// Passes `result` to `pipeline`, and reads the clock once for all its events.
    pub fn record_batch(&mut self, pipeline: &mut Pipeline, result: BatchResult) {
        let rejected_count = result.results.iter().filter(|result| matches!(result, Err(SendFailure::Park(_)))).count();
        let (now_micros, mut delivered_count) = (chrono::Utc::now().timestamp_micros(), 0);
        pipeline.handle_batch_result(Instant::now(), result, |event| {
            let lag_micros = now_micros.saturating_sub(event.created_at).max(0);
            self.metrics.lag.record(lag_micros as f64 / 1e6);
            self.recent_lags.saturating_record(lag_micros as u64);
            delivered_count += 1;
        });
        self.metrics.rejected.increment(rejected_count as u64);
        self.metrics.delivered.increment(delivered_count);
    }

    pub fn flush_lags(&mut self, health: &Health) {
        health.record_lags(&self.recent_lags);
        self.recent_lags.reset();
    }
}
