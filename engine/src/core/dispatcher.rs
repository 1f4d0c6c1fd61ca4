//! Keeps each key of a partition in order, and many keys in flight.
//!
//! A broker can reject one event and accept the next, so an event normally waits until the previous
//! one of its key is acknowledged. It follows at once only on an [`OrderedStreamId`], with which a
//! producer guarantees that it cannot overtake.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::delivery::{OrderedStreamId, Rejection, SendFailure, SendMode, SendResult};
use super::event::{Event, OrderingKeyHash, Position};
use super::memory_budget::MemoryBudget;
use super::parking::{ClaimedEvent, ParkRequest, Parking, RetryOutcome};

/// How many unused queues an empty dispatcher keeps.
const MAX_SPARE_QUEUE_COUNT: usize = 64;

/// Identifies an event in flight. Each gets exactly one [`SendResult`].
#[derive(Clone, Copy, Debug)]
pub struct InFlightId {
    queue_index: usize,
    sequence: usize,
}

#[derive(Debug)]
struct Entry {
    event: Event,
    needs_isolation: bool,
    was_pipelined: bool,
    result: Option<SendResult>,
}

/// The undelivered events of one key.
#[derive(Debug, Default)]
struct KeyQueue {
    key_hash: OrderingKeyHash,
    entries: VecDeque<Entry>,
    /// How many entries have left the front.
    delivered_count: usize,
    /// How many entries at the front were given to the producer.
    sent_count: usize,
    in_flight_count: usize,
    stream: Option<OrderedStreamId>,
    /// It is in `ready` or `backing_off`.
    is_scheduled: bool,
    /// The queue of parked events that its entries were claimed from.
    claimed_from: Option<OrderingKeyHash>,
}

impl KeyQueue {
    fn push_event(&mut self, event: Event, needs_isolation: bool) {
        // Most keys have one event at a time, and a VecDeque would start with capacity for four.
        if self.entries.capacity() == 0 {
            self.entries.reserve_exact(1);
        }
        self.entries.push_back(Entry { event, needs_isolation, was_pipelined: false, result: None });
    }

    fn get_next_mode(&self) -> Option<SendMode> {
        match (self.sent_count, self.entries.get(self.sent_count)?.needs_isolation) {
            (0, false) => Some(SendMode::First),
            (0, true) => Some(SendMode::Isolated),
            (_, false) => self.stream.map(SendMode::Pipelined),
            (_, true) => None,
        }
    }

    fn schedule(&mut self, index: usize, list: &mut Vec<usize>) {
        if !self.is_scheduled && self.get_next_mode().is_some() {
            self.is_scheduled = true;
            list.push(index);
        }
    }

    /// Once all results are in and the first is a failure, marks every entry as unsent. That
    /// duplicates a later event that was delivered, and so leaves the key's latest event last.
    fn rewind_on_failure(&mut self) -> Option<SendFailure> {
        if self.in_flight_count > 0 {
            return None;
        }
        let failure = self.entries.front()?.result.clone()?.err()?;
        for entry in self.entries.range_mut(..self.sent_count) {
            entry.needs_isolation |= entry.result.take() == Some(Err(SendFailure::Isolate));
        }
        self.sent_count = 0;
        Some(failure)
    }
}

#[derive(Debug, Default)]
pub struct Dispatcher {
    /// Reused, newest first, so that an event costs no allocation and mostly finds them in the cache.
    queues: Vec<KeyQueue>,
    free_indexes: Vec<usize>,
    index_by_key: HashMap<OrderingKeyHash, usize>,
    ready: Vec<usize>,
    backing_off: Vec<usize>,
    parking: Parking,
    size_bytes: usize,
    in_flight_count: usize,
}

impl Dispatcher {
    pub fn new(blocked: impl IntoIterator<Item = OrderingKeyHash>) -> Self {
        Self { parking: Parking::new(blocked), ..Self::default() }
    }

    /// Takes the next event from the log.
    pub fn enqueue_event(&mut self, event: Event) {
        self.size_bytes += event.size_bytes();
        self.route_event(event);
    }

    /// Passes every event that may go now to `send`, which returns the stream on which others may follow it.
    pub fn dispatch_ready(&mut self, mut send: impl FnMut(&Event, SendMode, InFlightId) -> Option<OrderedStreamId>) {
        for queue_index in self.ready.drain(..) {
            let queue = &mut self.queues[queue_index];
            queue.is_scheduled = false;
            while let Some(mode) = queue.get_next_mode() {
                let id = InFlightId { queue_index, sequence: queue.delivered_count + queue.sent_count };
                let entry = &mut queue.entries[queue.sent_count];
                entry.was_pipelined = matches!(mode, SendMode::Pipelined(_));
                queue.stream = send(&entry.event, mode, id);
                queue.sent_count += 1;
                queue.in_flight_count += 1;
                self.in_flight_count += 1;
            }
        }
    }

    /// Calls `on_delivered` for each event that this result completes.
    pub fn handle_result(&mut self, id: InFlightId, result: SendResult, mut on_delivered: impl FnMut(&Event)) {
        let index = id.queue_index;
        let queue = &mut self.queues[index];
        self.in_flight_count -= 1;
        queue.in_flight_count -= 1;
        queue.stream = queue.stream.filter(|_| result.is_ok());
        queue.entries[id.sequence - queue.delivered_count].result = Some(result);
        while let Some(Entry { event, .. }) = queue.entries.pop_front_if(|entry| entry.result == Some(Ok(()))) {
            queue.delivered_count += 1;
            queue.sent_count -= 1;
            self.size_bytes -= event.size_bytes();
            if let Some(blocked_hash) = queue.claimed_from {
                self.parking.record_retry_delivery(blocked_hash, &event);
            }
            on_delivered(&event);
        }
        match queue.rewind_on_failure() {
            Some(SendFailure::Park(rejection)) => self.park_queue(index, *rejection),
            // A pipelined event may have failed only because its stream ended, so it needs no backoff.
            Some(_) if !queue.entries[0].was_pipelined => queue.schedule(index, &mut self.backing_off),
            _ if queue.entries.is_empty() => self.free_queue(index),
            _ => queue.schedule(index, &mut self.ready),
        }
    }

    /// Makes the keys that failed ready again. The caller decides how long they wait.
    pub fn end_backoff(&mut self) {
        self.ready.append(&mut self.backing_off);
    }

    pub fn is_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn is_backing_off(&self) -> bool {
        !self.backing_off.is_empty()
    }

    pub fn in_flight_count(&self) -> usize {
        self.in_flight_count
    }

    /// The size of all its events.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// The positions that were read from the log and are neither delivered nor parked.
    pub fn get_unacked_positions(&self) -> Vec<Position> {
        let from_log = self.queues.iter().filter(|queue| queue.claimed_from.is_none());
        let events = from_log.flat_map(|queue| &queue.entries).map(|entry| &entry.event);
        events.chain(&self.parking.waiting).map(|event| event.position).collect()
    }

    pub fn compact_buffers(&mut self, budget: &MemoryBudget) {
        let entries = self.queues.iter_mut().flat_map(|queue| &mut queue.entries);
        for event in entries.map(|entry| &mut entry.event).chain(&mut self.parking.waiting) {
            event.compact_buffer(|buffer| budget.charge_event(buffer));
        }
    }

    pub fn is_blocked(&self, event: &Event) -> bool {
        self.parking.find_blocked_hash(event).is_some()
    }

    pub fn blocked_key_count(&self) -> usize {
        self.parking.blocked_key_count()
    }

    pub fn is_retrying(&self) -> bool {
        self.parking.is_retrying()
    }

    /// Removes the events to be parked. No later checkpoint may be stored before this request is.
    pub fn take_park_request(&mut self) -> Option<ParkRequest> {
        let (request, size_bytes) = self.parking.take_park_request()?;
        self.size_bytes -= size_bytes;
        Some(request)
    }

    /// Starts a retry batch. The events of each queue must be in order.
    pub fn start_retry(&mut self, claimed: impl IntoIterator<Item = ClaimedEvent>) {
        let mut event_count = 0;
        for ClaimedEvent { blocked_hash, event, attempts, .. } in claimed {
            let index = self.get_or_create_queue(event.key_hash, Some(blocked_hash));
            let queue = &mut self.queues[index];
            // Two keys with one hash can meet here. The second stays parked until another batch.
            if queue.claimed_from == Some(blocked_hash) {
                event_count += 1;
                self.size_bytes += event.size_bytes();
                queue.push_event(event, attempts > 0);
                queue.schedule(index, &mut self.ready);
            }
        }
        self.parking.start_retry(event_count);
    }

    /// Ends a finished retry batch. [`unblock_keys`](Self::unblock_keys) must follow, before any park request.
    pub fn take_retry_outcome(&mut self) -> Option<RetryOutcome> {
        self.parking.take_retry_outcome()
    }

    pub fn unblock_keys(&mut self, hashes: &[OrderingKeyHash]) {
        for event in self.parking.unblock_keys(hashes) {
            self.route_event(event);
        }
    }

    fn route_event(&mut self, event: Event) {
        // A key with queued events from the log has nothing parked, even if its topic is blocked.
        let has_queue =
            || self.index_by_key.get(&event.key_hash).is_some_and(|&index| self.queues[index].claimed_from.is_none());
        if self.is_blocked(&event) && !has_queue() {
            return self.parking.waiting.push(event);
        }
        let index = self.get_or_create_queue(event.key_hash, None);
        self.queues[index].push_event(event, false);
        self.queues[index].schedule(index, &mut self.ready);
    }

    fn park_queue(&mut self, index: usize, rejection: Rejection) {
        let queue = &mut self.queues[index];
        let events: Vec<_> = queue.entries.drain(..).map(|entry| entry.event).collect();
        if let Some(blocked_hash) = queue.claimed_from {
            self.parking.record_retry_rejection(blocked_hash, &events, rejection);
            self.size_bytes -= events.iter().map(Event::size_bytes).sum::<usize>();
        } else {
            self.parking.block_key(&events[0], rejection);
            self.parking.waiting.extend(events);
        }
        self.free_queue(index);
    }

    /// `claimed_from` applies only to a queue that is new.
    fn get_or_create_queue(&mut self, key_hash: OrderingKeyHash, claimed_from: Option<OrderingKeyHash>) -> usize {
        *self.index_by_key.entry(key_hash).or_insert_with(|| {
            let index = self.free_indexes.pop().unwrap_or_else(|| {
                self.queues.push(KeyQueue::default());
                self.queues.len() - 1
            });
            (self.queues[index].key_hash, self.queues[index].claimed_from) = (key_hash, claimed_from);
            index
        })
    }

    fn free_queue(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        queue.entries.shrink_to(1);
        self.index_by_key.remove(&queue.key_hash);
        self.free_indexes.push(index);
        // The capacity that a backlog needed is not in the budget, so many dispatchers would exceed it.
        if self.index_by_key.is_empty() && self.queues.len() > MAX_SPARE_QUEUE_COUNT {
            (self.queues, self.free_indexes, self.index_by_key, self.ready, self.backing_off) = Default::default();
        }
    }
}
