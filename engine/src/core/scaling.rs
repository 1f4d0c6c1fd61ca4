//! How many pipelines a shard uses. Each polls by itself, so under a light load one costs the
//! database the least. A backlog gets one per partition that has it, up to the limit.

use std::time::{Duration, Instant};

/// A backlog must last this long, because moving a partition stops it for a few round trips.
const SCALE_UP_DELAY: Duration = Duration::from_secs(1);

/// A pipeline is removed after this long without a backlog, if the others can take its events.
const SCALE_DOWN_DELAY: Duration = Duration::from_secs(10);

/// A rate that one pipeline sustains with most of a core to spare.
const SCALE_DOWN_EVENTS_PER_SECOND: f64 = 30_000.0;

#[derive(Debug)]
pub(super) struct PipelineScaler {
    max_count: usize,
    count: usize,
    /// Since when more partitions have had a backlog than there are pipelines.
    overloaded_since: Option<Instant>,
    /// Since when none has had one, and how many events were delivered in that time.
    backlog_free_since: Instant,
    delivered_count: usize,
}

impl PipelineScaler {
    pub fn new(now: Instant, max_count: usize) -> Self {
        Self { max_count, count: 1, overloaded_since: None, backlog_free_since: now, delivered_count: 0 }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn scale_up(&mut self, now: Instant, backlog_count: usize) {
        if backlog_count > self.count {
            self.count = backlog_count.min(self.max_count);
            self.restart_period(now);
        }
    }

    /// `backlog_count` is the number of partitions that have a backlog and make progress.
    pub fn record_load(&mut self, now: Instant, backlog_count: usize, delivered_count: usize) {
        self.delivered_count += delivered_count;
        self.overloaded_since = (backlog_count > self.count).then(|| self.overloaded_since.unwrap_or(now));
        if self.overloaded_since.is_some_and(|since| now - since >= SCALE_UP_DELAY) {
            self.scale_up(now, backlog_count);
        }
        let backlog_free_duration = now - self.backlog_free_since;
        if backlog_count > 0 {
            self.restart_period(now);
        } else if backlog_free_duration >= SCALE_DOWN_DELAY {
            let needed_count =
                self.delivered_count as f64 / backlog_free_duration.as_secs_f64() / SCALE_DOWN_EVENTS_PER_SECOND;
            self.count = self.count.min(needed_count as usize + 1);
            self.restart_period(now);
        }
    }

    /// What was delivered until now says nothing about the load.
    pub fn restart_period(&mut self, now: Instant) {
        (self.backlog_free_since, self.delivered_count) = (now, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_backlog_adds_pipelines_and_only_a_light_load_removes_them() {
        let mut now = Instant::now();
        let mut scaler = PipelineScaler::new(now, 4);
        let mut run_load = |seconds: u32, backlog_count, events_per_second: usize| {
            for _ in 0..4 * seconds {
                now += Duration::from_millis(250);
                scaler.record_load(now, backlog_count, events_per_second / 4);
            }
            scaler.count()
        };
        assert_eq!([run_load(1, 16, 0), run_load(1, 0, 0), run_load(5, 1, 0)], [1, 1, 1]);
        assert_eq!([run_load(2, 2, 0), run_load(2, 16, 0)], [2, 4]);
        assert_eq!([run_load(30, 0, 200_000), run_load(30, 0, 50_000), run_load(30, 0, 1000)], [4, 2, 1]);
    }
}
