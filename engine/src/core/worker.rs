//! One leased partition, and when its progress is stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::cursor::Checkpoint;
use super::dispatcher::Dispatcher;
use super::event::{Event, PartitionId, Position};
use super::memory_budget::MemoryBudget;
use super::messages::{CheckpointPrecision, Lease, Progress, ProgressResponse, StoredCursor};
use super::parking::ClaimedEvent;
use super::partition_reader::PartitionReader;
use super::retry_policy::{Backoff, DATABASE_BACKOFF, should_dead_letter};

const COALESCED_RANGE_COUNT: usize = 64;

pub type Workers = BTreeMap<PartitionId, Worker>;

/// `None` if that lease has ended, even if a later one has the partition.
pub fn find_worker(workers: &mut Workers, lease: Lease) -> Option<&mut Worker> {
    workers.get_mut(&lease.partition).filter(|worker| worker.lease == lease)
}

/// How much one of `workers` may hold.
pub fn get_window_bytes(workers: &Workers, budget: &MemoryBudget) -> usize {
    let busy_count = workers.values().filter(|worker| worker.dispatcher.size_bytes() > 0).count();
    budget.get_window_bytes(busy_count, workers.len())
}

#[derive(Debug)]
enum ProgressState {
    Idle,
    InFlight(Arc<Progress>),
    Failed { progress: Arc<Progress>, retry_at: Instant },
}

#[derive(Debug)]
pub struct Worker {
    pub lease: Lease,
    pub reader: PartitionReader,
    pub dispatcher: Dispatcher,
    pub is_retry_due: bool,
    pub requested_checkpoint: Option<CheckpointPrecision>,
    /// When the broker last accepted or rejected an event, or the dispatcher was empty.
    pub progressed_at: Instant,
    /// The number of the snapshot under which all its events were read.
    pub read_snapshot_number: Option<u64>,
    /// The start of its first new gap at the last check.
    pub first_new_gap: Option<Position>,
    is_draining: bool,
    drain_deadline: Option<Instant>,
    progress_state: ProgressState,
    progress_number: i64,
    stored_checkpoint: Option<Checkpoint>,
    backoff: Backoff,
}

impl Worker {
    pub fn new(now: Instant, lease: Lease, stored: StoredCursor) -> Self {
        Self {
            lease,
            reader: PartitionReader::new(stored.pending, stored.replay),
            dispatcher: Dispatcher::new(stored.blocked_hashes),
            is_retry_due: false,
            requested_checkpoint: None,
            progressed_at: now,
            read_snapshot_number: None,
            first_new_gap: None,
            is_draining: false,
            drain_deadline: None,
            progress_state: ProgressState::Idle,
            progress_number: 0,
            stored_checkpoint: None,
            backoff: DATABASE_BACKOFF,
        }
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn start_drain(&mut self, deadline: Option<Instant>) {
        (self.is_draining, self.drain_deadline) = (true, deadline);
    }

    /// Whether the drain has timed out while a change of parked events keeps failing. No checkpoint
    /// may be stored without that change.
    pub fn must_abandon(&self, now: Instant) -> bool {
        matches!(&self.progress_state, ProgressState::Failed { progress, .. } if progress.changes_parked_events())
            && self.has_drain_timed_out(now)
    }

    /// When [`poll_progress`](Self::poll_progress) will next have something, unless a message comes first.
    pub fn poll_timeout(&self) -> Option<Instant> {
        match self.progress_state {
            ProgressState::Idle => self.drain_deadline,
            ProgressState::InFlight(_) => None,
            ProgressState::Failed { retry_at, .. } => Some(retry_at),
        }
    }

    pub fn poll_progress(
        &mut self,
        now: Instant,
        budget: &MemoryBudget,
        blocked_key_count: usize,
    ) -> Option<Arc<Progress>> {
        let progress = match &self.progress_state {
            ProgressState::InFlight(_) => return None,
            ProgressState::Failed { retry_at, .. } if now < *retry_at => return None,
            ProgressState::Failed { progress, .. } if progress.changes_parked_events() => progress.clone(),
            ProgressState::Failed { .. } | ProgressState::Idle => {
                self.progress_state = ProgressState::Idle;
                Arc::new(self.create_progress(now, budget, blocked_key_count)?)
            }
        };
        self.progress_state = ProgressState::InFlight(progress.clone());
        Some(progress)
    }

    pub fn handle_progress_response(
        &mut self,
        now: Instant,
        response: Option<ProgressResponse>,
        budget: &MemoryBudget,
        dead_letter_topic: Option<&str>,
    ) {
        let ProgressState::InFlight(progress) = std::mem::replace(&mut self.progress_state, ProgressState::Idle) else {
            unreachable!("a response follows a request");
        };
        let Some(response) = response else {
            self.stored_checkpoint = None;
            self.progress_state = ProgressState::Failed { progress, retry_at: now + self.backoff.next_delay() };
            return;
        };
        self.backoff.reset();
        self.stored_checkpoint = Some(progress.checkpoint.clone());
        if let Some(outcome) = &progress.retry_outcome {
            self.dispatcher.unblock_keys(&response.unblocked_hashes);
            // Otherwise retries wait for a renewal, because many small batches cost more than a large one.
            self.is_retry_due = outcome.has_advanced() && self.dispatcher.blocked_key_count() > 0;
        }
        if let Some(claimed) = response.claimed {
            let address_event = |mut claimed: ClaimedEvent| {
                if let Some(topic) = dead_letter_topic
                    && should_dead_letter(claimed.blocked_hash, claimed.attempts)
                {
                    claimed.event =
                        claimed.event.to_dead_letter(topic, &claimed.reason, |buffer| budget.charge_event(buffer));
                }
                claimed
            };
            self.dispatcher.start_retry(claimed.into_iter().map(address_event));
        }
    }

    /// `event` is `None` if the stream only announces it.
    pub fn handle_streamed(
        &mut self,
        position: Position,
        event: Option<&Event>,
        budget: &MemoryBudget,
        window_bytes: usize,
    ) {
        let has_capacity =
            !self.is_draining() && self.dispatcher.size_bytes() < window_bytes && budget.available_read_bytes() > 0;
        // Parking copies from the table, which may not show the event yet.
        let event = event.filter(|event| has_capacity && !self.dispatcher.is_blocked(event));
        if let Some(event) = self.reader.handle_streamed(position, event) {
            self.dispatcher.enqueue_event(Event::from_columns(event.columns(), |buffer| budget.charge_event(buffer)));
        }
    }

    fn create_progress(&mut self, now: Instant, budget: &MemoryBudget, blocked_key_count: usize) -> Option<Progress> {
        let retry_outcome = self.dispatcher.take_retry_outcome();
        let park = if retry_outcome.is_none() { self.dispatcher.take_park_request() } else { None };
        let changes_parked_events = retry_outcome.is_some() || park.is_some();
        // A release is repeated only a few times, so other changes go first while there is time.
        let is_release = self.is_draining() && !changes_parked_events && self.dispatcher.size_bytes() == 0
            || self.has_drain_timed_out(now);
        let is_claim = self.is_retry_due
            && !self.is_draining()
            && retry_outcome.is_none()
            && !self.dispatcher.is_retrying()
            && budget.available_claim_bytes() > 0;
        let is_required = changes_parked_events || is_release || is_claim;
        let precision = self.requested_checkpoint.take();
        if !is_required && precision.is_none() {
            return None;
        }
        let is_exact = is_release || precision == Some(CheckpointPrecision::Exact);
        let max_range_count = if is_exact { usize::MAX } else { COALESCED_RANGE_COUNT };
        let checkpoint = self.reader.cursor.get_checkpoint(self.dispatcher.get_unacked_positions(), max_range_count);
        if !is_required && self.stored_checkpoint.as_ref() == Some(&checkpoint) {
            return None;
        }
        self.progress_number += 1;
        Some(Progress {
            lease: self.lease,
            number: self.progress_number,
            checkpoint,
            is_release,
            park,
            retry_outcome,
            claim: is_claim.then(|| budget.clone()),
            blocked_key_count,
        })
    }

    fn has_drain_timed_out(&self, now: Instant) -> bool {
        self.drain_deadline.is_some_and(|deadline| now >= deadline)
    }
}
