//! Which keys of a partition are blocked, and what the database must be told about their events.
//!
//! Parking and retrying alternate. A retry batch is claimed, sent and finished, and new events of a
//! blocked key wait in memory meanwhile. If the batch empties their queue they are sent directly,
//! so a busy key does leave the parked state.

use foldhash::{HashMap, HashSet};

use super::delivery::{Rejection, RejectionScope};
use super::event::{Event, OrderingKeyHash, Position};

/// Past this many blocked keys in a partition, a rejection blocks its whole topic, which bounds memory.
const MAX_BLOCKED_KEY_COUNT: usize = 100_000;

/// Events to copy from the log, in one transaction with the checkpoint that no longer has them.
#[derive(Debug, Default)]
pub struct ParkRequest {
    /// The keys and topics that become blocked.
    pub rejections: HashMap<OrderingKeyHash, Rejection>,
    pub events: Vec<EventToPark>,
}

#[derive(Clone, Copy, Debug)]
pub struct EventToPark {
    pub position: Position,
    pub blocked_hash: OrderingKeyHash,
    pub key_hash: OrderingKeyHash,
}

/// A parked event that is due for a retry. Its position is its index in the queue of `blocked_hash`.
#[derive(Debug)]
pub struct ClaimedEvent {
    pub blocked_hash: OrderingKeyHash,
    /// How often in a row the queue's first event was rejected.
    pub attempts: i32,
    pub reason: String,
    pub event: Event,
}

/// What became of a retry batch.
#[derive(Debug, Default)]
pub struct RetryOutcome {
    pub delivered: Vec<(OrderingKeyHash, Position)>,
    pub rejections: HashMap<OrderingKeyHash, Rejection>,
    /// Keys that leave a topic's queue for one of their own, as (topic, key).
    pub separated_keys: Vec<(OrderingKeyHash, OrderingKeyHash)>,
}

impl RetryOutcome {
    /// Whether some queue has a new first event, which need not wait.
    pub fn has_advanced(&self) -> bool {
        !self.delivered.is_empty() || !self.separated_keys.is_empty()
    }
}

#[derive(Debug, Default)]
struct RetryBatch {
    unfinished_count: usize,
    outcome: RetryOutcome,
}

#[derive(Debug, Default)]
pub(super) struct Parking {
    blocked: HashSet<OrderingKeyHash>,
    new_rejections: HashMap<OrderingKeyHash, Rejection>,
    /// Events from the log whose key or topic is blocked.
    pub waiting: Vec<Event>,
    retry_batch: Option<RetryBatch>,
}

impl Parking {
    pub fn new(blocked: impl IntoIterator<Item = OrderingKeyHash>) -> Self {
        Self { blocked: blocked.into_iter().collect(), ..Self::default() }
    }

    pub fn find_blocked_hash(&self, event: &Event) -> Option<OrderingKeyHash> {
        if self.blocked.is_empty() {
            return None;
        }
        [event.key_hash, event.topic_hash()].into_iter().find(|hash| self.blocked.contains(hash))
    }

    pub fn blocked_key_count(&self) -> usize {
        self.blocked.len()
    }

    /// Blocks the key or topic of a rejected event from the log.
    pub fn block_key(&mut self, event: &Event, rejection: Rejection) {
        let hash = self.choose_blocked_hash(event, &rejection);
        if self.blocked.insert(hash) {
            self.new_rejections.insert(hash, rejection);
        }
    }

    pub fn is_retrying(&self) -> bool {
        self.retry_batch.is_some()
    }

    /// Takes all waiting events, and returns their total size too. Nothing is parked during a retry batch.
    pub fn take_park_request(&mut self) -> Option<(ParkRequest, usize)> {
        if self.is_retrying() || self.waiting.is_empty() {
            return None;
        }
        let waiting = std::mem::take(&mut self.waiting);
        let to_park = |event: &Event| EventToPark {
            position: event.position,
            blocked_hash: self.find_blocked_hash(event).expect("only blocked events wait"),
            key_hash: event.key_hash,
        };
        let events = waiting.iter().map(to_park).collect();
        let request = ParkRequest { rejections: std::mem::take(&mut self.new_rejections), events };
        Some((request, waiting.iter().map(Event::size_bytes).sum()))
    }

    pub fn start_retry(&mut self, event_count: usize) {
        self.retry_batch = Some(RetryBatch { unfinished_count: event_count, ..RetryBatch::default() });
    }

    pub fn record_retry_delivery(&mut self, blocked_hash: OrderingKeyHash, event: &Event) {
        let batch = self.retry_batch.as_mut().expect("a claimed event belongs to a retry batch");
        batch.unfinished_count -= 1;
        batch.outcome.delivered.push((blocked_hash, event.position));
    }

    /// The first of `events`, all of one key, was rejected again. They all stay parked.
    pub fn record_retry_rejection(&mut self, blocked_hash: OrderingKeyHash, events: &[Event], rejection: Rejection) {
        let is_separated = blocked_hash.is_topic() && !self.choose_blocked_hash(&events[0], &rejection).is_topic();
        let new_hash = if is_separated { events[0].key_hash } else { blocked_hash };
        self.blocked.insert(new_hash);
        let batch = self.retry_batch.as_mut().expect("a claimed event belongs to a retry batch");
        batch.unfinished_count -= events.len();
        batch.outcome.rejections.insert(new_hash, rejection);
        batch.outcome.separated_keys.extend(is_separated.then_some((blocked_hash, new_hash)));
    }

    pub fn take_retry_outcome(&mut self) -> Option<RetryOutcome> {
        self.retry_batch.take_if(|batch| batch.unfinished_count == 0).map(|batch| batch.outcome)
    }

    /// Forgets the keys whose queues are empty now, and returns all events that waited in memory.
    pub fn unblock_keys(&mut self, hashes: &[OrderingKeyHash]) -> Vec<Event> {
        for hash in hashes {
            self.blocked.remove(hash);
        }
        std::mem::take(&mut self.waiting)
    }

    fn choose_blocked_hash(&self, event: &Event, rejection: &Rejection) -> OrderingKeyHash {
        match rejection.scope {
            RejectionScope::Event if self.blocked.len() < MAX_BLOCKED_KEY_COUNT => event.key_hash,
            _ => event.topic_hash(),
        }
    }
}
