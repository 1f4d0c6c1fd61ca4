//! When the relay tries again, and when it dead-letters an event. The delay between the attempts of a
//! parked event is stored with it, so `outbox.get_retry_delay` computes that.

use std::time::Duration;

use super::event::OrderingKeyHash;

/// After the broker has failed to take an event for no fault of the event's.
pub const SEND_BACKOFF: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(250));

/// After a failed read, gap query or checkpoint.
pub const DATABASE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

/// After the WAL stream has failed, or a task has panicked.
pub const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));

/// An event is rejected this often before it goes to the dead-letter topic.
pub const DEAD_LETTER_ATTEMPTS: i32 = 3;

/// True for every other attempt, so that the event can still be delivered if the dead-letter topic
/// rejects it too. Events that wait for a whole topic are never dead-lettered.
pub fn should_dead_letter(blocked_hash: OrderingKeyHash, attempts: i32) -> bool {
    !blocked_hash.is_topic() && attempts >= DEAD_LETTER_ATTEMPTS && attempts % 2 == 1
}

/// Doubles from `initial_delay` up to `max_delay`.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    delay: Duration,
}

impl Backoff {
    const fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self { initial_delay, max_delay, delay: initial_delay }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.delay;
        self.delay = (delay * 2).min(self.max_delay);
        delay
    }

    /// For a task that ended after `run_duration`. One that ran for long starts from `initial_delay`.
    pub fn next_restart_delay(&mut self, run_duration: Duration) -> Duration {
        if run_duration > 2 * self.max_delay {
            self.reset();
        }
        self.next_delay()
    }

    pub fn reset(&mut self) {
        self.delay = self.initial_delay;
    }
}
