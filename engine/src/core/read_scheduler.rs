//! Decides when a pipeline polls the log and for what, and when it asks who can fill its gaps.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::event::{Event, OVERHEAD_BYTES, PartitionId, Position};
use super::memory_budget::MemoryBudget;
use super::messages::Lease;
use super::partition_reader::PartitionRead;
use super::retry_policy::{Backoff, DATABASE_BACKOFF};
use super::snapshot::{ServerEpoch, Snapshot, Xid};
use super::worker::{Worker, Workers, find_worker, get_window_bytes};

const MIN_POLL_INTERVAL: Duration = Duration::from_micros(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A producer may drop a buffer just after its batch's result, which nothing else announces.
const MEMORY_RECHECK_INTERVAL: Duration = Duration::from_millis(5);

/// A gap that lasts this long causes a gap query. Until then every poll reads it.
const GAP_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// So many new gaps in a backlog cause a gap query at once.
const URGENT_GAP_COUNT: usize = 256;

/// The most ranges that a poll requests of one partition, while gap queries answer within the grace period.
const MAX_RANGE_COUNT: usize = 1024;
const GAP_QUERY_GRACE_PERIOD: Duration = Duration::from_millis(250);

/// How often partitions that follow the stream are polled anyway, to close their gaps.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Packing is cheaper than rows from so many events per partition, up to this size of an event.
const MIN_PACK_COUNT: usize = 32;
const MAX_PACKED_EVENT_BYTES: usize = 2048;
const MAX_PACK_COUNT: usize = 8192;

/// One read of several partitions under one snapshot.
#[derive(Debug)]
pub struct PollRequest {
    pub server_epoch: ServerEpoch,
    /// If the snapshot is still this one, nothing has committed and nothing needs to be read.
    pub previous_snapshot: Option<Snapshot>,
    /// If one of these has ended, nothing may be read.
    pub blocking_xids: Vec<Xid>,
    pub ranges: Vec<(Lease, Vec<Range<Position>>)>,
    /// The most events of a partition to return in one buffer; zero for a buffer each.
    pub pack_count: usize,
    /// Reading stops once this is exceeded.
    pub max_bytes: usize,
    pub budget: MemoryBudget,
    /// The stream that was running when the poll began.
    stream_number: Option<u64>,
}

#[derive(Debug)]
pub struct PollResponse {
    pub snapshot: Snapshot,
    /// For a prefix of the request's `ranges`.
    pub reads: Vec<PartitionRead>,
}

/// Asks which open transactions have allocated positions.
#[derive(Debug)]
pub struct GapRequest {
    pub server_epoch: ServerEpoch,
    last_positions: Vec<(Lease, Position)>,
    started_at: Instant,
}

pub type GapResponse = HashMap<PartitionId, Vec<Xid>>;

/// At most one poll and one gap query are in flight. Neither waits for the other.
#[derive(Debug)]
pub(super) struct ReadScheduler {
    poll_started_at: Option<Instant>,
    next_poll_at: Instant,
    next_sweep_at: Instant,
    last_event_at: Instant,
    poll_backoff: Backoff,
    /// The last poll's snapshot, and a number that grows when it changes.
    snapshot: Snapshot,
    snapshot_number: u64,
    /// The partition that is read first, so that all share a backlog's reads.
    first_partition: PartitionId,
    /// Of recent reads.
    mean_event_bytes: usize,
    events_per_partition: usize,

    /// `None` while a gap query is in flight, or its response waits for the poll in flight.
    next_gap_query_at: Option<Instant>,
    next_gap_check_at: Instant,
    gap_response: Option<(GapRequest, GapResponse, Instant)>,
    /// Since when gap queries have been failing, or the one in flight has been running.
    gaps_unanswered_since: Option<Instant>,
    gap_backoff: Backoff,
}

impl ReadScheduler {
    pub fn new(now: Instant) -> Self {
        Self {
            poll_started_at: None,
            next_poll_at: now,
            next_sweep_at: now,
            last_event_at: now,
            poll_backoff: DATABASE_BACKOFF,
            snapshot: Snapshot::default(),
            snapshot_number: 0,
            first_partition: 0,
            mean_event_bytes: 2 * OVERHEAD_BYTES,
            events_per_partition: 0,
            next_gap_query_at: Some(now),
            next_gap_check_at: now,
            gap_response: None,
            gaps_unanswered_since: None,
            gap_backoff: DATABASE_BACKOFF,
        }
    }

    /// `None` if only a response or a message can make a poll due.
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        (self.poll_started_at.is_none() && self.next_poll_at > now).then_some(self.next_poll_at)
    }

    /// Shortens the poll interval, because an event is known to be coming.
    pub fn expect_event(&mut self, now: Instant) {
        self.last_event_at = now;
    }

    pub fn poll_read(
        &mut self,
        now: Instant,
        workers: &mut Workers,
        budget: &MemoryBudget,
        server_epoch: ServerEpoch,
        stream_number: Option<u64>,
    ) -> Option<PollRequest> {
        if self.poll_started_at.is_some() || now < self.next_poll_at {
            return None;
        }
        self.apply_gap_response(workers);
        let max_bytes = budget.available_read_bytes();
        if max_bytes == 0 {
            self.next_poll_at = now + MEMORY_RECHECK_INTERVAL;
            return None;
        }
        let (is_sweep, window_bytes) = (now >= self.next_sweep_at, get_window_bytes(workers, budget));
        let needs_read = |worker: &&Worker| {
            let reader = &worker.reader;
            (is_sweep || !reader.is_following_stream() || reader.has_backlog() || reader.cursor.has_gap_to_check())
                && !worker.is_draining()
                && worker.dispatcher.size_bytes() + max_bytes <= window_bytes
        };
        let round_robin_order = workers.range(self.first_partition..).chain(workers.range(..self.first_partition));
        let chosen: Vec<_> = round_robin_order.map(|(_, worker)| worker).filter(needs_read).collect();
        if chosen.is_empty() {
            return None;
        }
        if is_sweep {
            self.next_sweep_at = now + SWEEP_INTERVAL;
        }
        let is_up_to_date = chosen.iter().all(|worker| {
            worker.read_snapshot_number == Some(self.snapshot_number)
                && !worker.reader.cursor.has_gap_to_check()
                && (stream_number.is_none() || worker.reader.has_joined_stream())
        });
        let mut blocking_xids: Vec<_> =
            chosen.iter().flat_map(|worker| worker.reader.cursor.get_blocking_xids()).collect();
        blocking_xids.sort_unstable();
        blocking_xids.dedup();
        // Without gap queries, the first gaps never close, and would hide all later events.
        let is_gap_query_late = self.gaps_unanswered_since.is_some_and(|since| now - since > GAP_QUERY_GRACE_PERIOD);
        let max_range_count = if is_gap_query_late { usize::MAX } else { MAX_RANGE_COUNT };
        let get_ranges = |worker: &&Worker| (worker.lease, worker.reader.cursor.get_ranges_to_read(max_range_count));
        let should_pack =
            self.events_per_partition >= MIN_PACK_COUNT && self.mean_event_bytes <= MAX_PACKED_EVENT_BYTES;
        self.poll_started_at = Some(now);
        Some(PollRequest {
            server_epoch,
            previous_snapshot: is_up_to_date.then(|| self.snapshot.clone()),
            blocking_xids,
            ranges: chosen.iter().map(get_ranges).collect(),
            pack_count: if should_pack { (max_bytes / self.mean_event_bytes).min(MAX_PACK_COUNT) } else { 0 },
            max_bytes,
            budget: budget.clone(),
            stream_number,
        })
    }

    /// Returns the leases whose sequence has gone back. Acquiring them again finds out why.
    pub fn handle_read(
        &mut self,
        now: Instant,
        request: PollRequest,
        response: Option<PollResponse>,
        workers: &mut Workers,
        stream_number: Option<u64>,
    ) -> Vec<Lease> {
        let duration = now - self.poll_started_at.take().expect("a response follows a request");
        let Some(PollResponse { snapshot, reads }) = response else {
            self.next_poll_at = now + self.poll_backoff.next_delay();
            return Vec::new();
        };
        self.poll_backoff.reset();
        let (mut has_more, mut inconsistent_leases) = (false, Vec::new());
        if request.previous_snapshot.as_ref() != Some(&snapshot) {
            self.snapshot_number += u64::from(self.snapshot != snapshot);
            self.snapshot = snapshot;
            if let Some((lease, _)) = request.ranges.get(reads.len()) {
                (has_more, self.first_partition) = (true, lease.partition);
            }
            self.record_sizes(now, &reads);
            let is_streaming = stream_number.is_some() && stream_number == request.stream_number;
            for ((lease, ranges), read) in request.ranges.iter().zip(reads) {
                let Some(worker) = find_worker(workers, *lease).filter(|worker| !worker.is_draining()) else {
                    continue;
                };
                if read.last_position < ranges.last().map_or(0, |range| range.start - 1) {
                    inconsistent_leases.push(*lease);
                    continue;
                }
                // Reading the same gaps again at once would find nothing.
                let has_advanced = !read.events.is_empty() || worker.reader.cursor.has_gap_to_check();
                let enqueue = |event| worker.dispatcher.enqueue_event(event);
                worker.reader.handle_read(ranges, read, &self.snapshot, is_streaming, enqueue);
                has_more |= worker.reader.has_backlog() && has_advanced;
                worker.read_snapshot_number = (!worker.reader.has_backlog()).then_some(self.snapshot_number);
            }
            // A snapshot of another server epoch says nothing about a worker's transactions.
            for worker in workers.values_mut().filter(|worker| worker.lease.server_epoch == request.server_epoch) {
                worker.reader.cursor.resume_gaps(&self.snapshot);
            }
        }
        // The interval grows with the time since the last event, and with the poll's duration, so
        // that polling never keeps a backend busy.
        let interval = ((now - self.last_event_at) / 4).max(duration).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        self.next_poll_at = if has_more { now } else { now + interval };
        inconsistent_leases
    }

    pub fn poll_gap_query(
        &mut self,
        now: Instant,
        workers: &mut Workers,
        server_epoch: ServerEpoch,
    ) -> Option<GapRequest> {
        self.next_gap_query_at.filter(|&next_at| now >= next_at)?;
        let is_check_due = now >= self.next_gap_check_at;
        let mut is_needed = false;
        for worker in workers.values_mut().filter(|worker| is_check_due || worker.reader.has_backlog()) {
            is_needed |= worker.reader.cursor.get_new_gaps().nth(URGENT_GAP_COUNT).is_some();
            if is_check_due {
                let gap = worker.reader.cursor.get_new_gaps().next().map(|gap| gap.start);
                is_needed |= std::mem::replace(&mut worker.first_new_gap, gap) == gap && gap.is_some();
            }
        }
        if is_check_due {
            let is_streaming = workers.values().all(|worker| worker.reader.is_following_stream());
            self.next_gap_check_at = now + if is_streaming { SWEEP_INTERVAL } else { GAP_CHECK_INTERVAL };
        }
        self.next_gap_query_at.take_if(|_| is_needed)?;
        self.gaps_unanswered_since.get_or_insert(now);
        let last_positions =
            workers.values().map(|worker| (worker.lease, worker.reader.cursor.last_allocated_position()));
        Some(GapRequest { server_epoch, last_positions: last_positions.collect(), started_at: now })
    }

    pub fn handle_gap_query(&mut self, now: Instant, request: GapRequest, response: Option<GapResponse>) {
        match response {
            Some(response) => {
                self.gap_backoff.reset();
                self.gaps_unanswered_since = None;
                // The query reads all locks of the server. With thousands, it takes a fifth of the time at most.
                let next_query_at = now + 4 * (now - request.started_at).min(GAP_QUERY_GRACE_PERIOD);
                self.gap_response = Some((request, response, next_query_at));
            }
            None => self.next_gap_query_at = Some(now + self.gap_backoff.next_delay()),
        }
    }

    /// Only a poll that begins after the gap query can close a gap, so none may be in flight.
    fn apply_gap_response(&mut self, workers: &mut Workers) {
        let Some((request, mut response, next_query_at)) = self.gap_response.take() else { return };
        self.next_gap_query_at = Some(next_query_at);
        for (lease, last_position) in request.last_positions {
            if let Some(worker) = find_worker(workers, lease) {
                worker
                    .reader
                    .cursor
                    .set_gap_writers(last_position, response.remove(&lease.partition).unwrap_or_default());
            }
        }
    }

    fn record_sizes(&mut self, now: Instant, reads: &[PartitionRead]) {
        let events = || reads.iter().flat_map(|read| &read.events);
        let event_count = events().count();
        if let Some(mean_bytes) = events().map(Event::size_bytes).sum::<usize>().checked_div(event_count) {
            self.last_event_at = now;
            self.mean_event_bytes = self.mean_event_bytes.midpoint(mean_bytes);
            self.events_per_partition = event_count / reads.iter().filter(|read| !read.events.is_empty()).count();
        }
    }
}
