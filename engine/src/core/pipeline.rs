//! Moves the events of some partitions from one read connection to one producer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::batch::{Batch, BatchEntries, BatchId, BatchResult};
use super::delivery::SendFailure;
use super::event::{Event, PartitionId, Position};
use super::memory_budget::MemoryBudget;
use super::messages::{Lease, PipelineCommand, PipelineReport, PipelineStatus, Renewal};
use super::read_scheduler::{GapRequest, GapResponse, PollRequest, PollResponse, ReadScheduler};
use super::retry_policy::{Backoff, SEND_BACKOFF};
use super::snapshot::ServerEpoch;
use super::worker::{Worker, Workers, find_worker, get_window_bytes};

const STATUS_INTERVAL: Duration = Duration::from_millis(250);

/// A partition that has events, and has delivered none for this long, is stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

/// A committed event, as the WAL stream has it.
#[derive(Debug)]
pub struct StreamedRow {
    pub partition: PartitionId,
    pub position: Position,
    /// `None` if it must be read from the table.
    pub event: Option<Event>,
}

#[derive(Debug)]
pub struct Pipeline {
    dead_letter_topic: Option<String>,
    budget: MemoryBudget,
    workers: Workers,
    reads: ReadScheduler,
    /// Of the last renewal, until it expires.
    validity: Option<(ServerEpoch, Instant)>,
    /// Set while every row of the WAL stream arrives. Each interruption gives another number.
    stream_number: Option<u64>,
    stream_count: u64,
    batches: HashMap<BatchId, BatchEntries>,
    batch_count: u64,
    /// When the keys that failed are sent again.
    resend_at: Option<Instant>,
    send_backoff: Backoff,
    needs_purge: bool,
    reports: VecDeque<PipelineReport>,
    next_status_at: Instant,
    delivered_count: usize,
}

impl Pipeline {
    pub fn new(now: Instant, dead_letter_topic: Option<String>) -> Self {
        Self {
            dead_letter_topic,
            budget: MemoryBudget::default(),
            workers: Workers::new(),
            reads: ReadScheduler::new(now),
            validity: None,
            stream_number: None,
            stream_count: 0,
            batches: HashMap::default(),
            batch_count: 0,
            resend_at: None,
            send_backoff: SEND_BACKOFF,
            needs_purge: false,
            reports: VecDeque::new(),
            next_status_at: now,
            delivered_count: 0,
        }
    }

    pub fn budget(&self) -> &MemoryBudget {
        &self.budget
    }

    /// Whether it has no partition, and so needs no connection and no producer.
    pub fn is_idle(&self) -> bool {
        self.workers.is_empty()
    }

    pub fn handle_command(&mut self, now: Instant, command: PipelineCommand) {
        match command {
            PipelineCommand::Renew(renewal) => self.handle_renewal(renewal),
            PipelineCommand::Start(lease, stored) => {
                self.workers.insert(lease.partition, Worker::new(now, lease, stored));
                self.reads.expect_event(now);
            }
            PipelineCommand::Drain(lease, timeout) => {
                if let Some(worker) = find_worker(&mut self.workers, lease) {
                    worker.start_drain(timeout.map(|timeout| now + timeout));
                }
            }
            PipelineCommand::Revoke(lease) => self.remove_worker(lease),
            PipelineCommand::FinishProgress(lease, response) => {
                if let Some(worker) = find_worker(&mut self.workers, lease) {
                    worker.handle_progress_response(now, response, &self.budget, self.dead_letter_topic.as_deref());
                }
            }
        }
    }

    /// Runs the timers, and queues the reports that are due. Call it before the `poll_*` methods.
    pub fn advance(&mut self, now: Instant) {
        if self.validity.take_if(|(_, valid_until)| now >= *valid_until).is_some() {
            self.needs_purge |= !self.batches.is_empty();
        }
        if self.resend_at.take_if(|resend_at| now >= *resend_at).is_some() {
            self.workers.values_mut().for_each(|worker| worker.dispatcher.end_backoff());
        }
        if now >= self.next_status_at && !self.is_idle() {
            self.next_status_at = now + STATUS_INTERVAL;
            self.report_status(now);
        }
        let blocked_key_count = self.workers.values().map(|worker| worker.dispatcher.blocked_key_count()).sum();
        let mut ended_leases = Vec::new();
        for worker in self.workers.values_mut() {
            if worker.must_abandon(now) {
                ended_leases.push(worker.lease);
                self.reports.push_back(PipelineReport::Abandoned(worker.lease));
            } else if let Some(progress) = worker.poll_progress(now, &self.budget, blocked_key_count) {
                ended_leases.extend(progress.is_release.then_some(worker.lease));
                self.reports.push_back(PipelineReport::Progress(progress));
            }
        }
        ended_leases.into_iter().for_each(|lease| self.remove_worker(lease));
    }

    /// When to call [`advance`](Self::advance) again.
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        if self.is_idle() {
            return None;
        }
        let valid_until = self.validity.map(|(_, valid_until)| valid_until);
        let timeouts = [Some(self.next_status_at), valid_until, self.resend_at, self.reads.poll_timeout(now)];
        timeouts.into_iter().chain(self.workers.values().map(Worker::poll_timeout)).flatten().min()
    }

    /// Whether the producer must stop trying to send what it has. Those events could arrive behind
    /// the newer ones of the partition's next owner.
    pub fn poll_purge(&mut self) -> bool {
        std::mem::take(&mut self.needs_purge)
    }

    pub fn poll_report(&mut self) -> Option<PipelineReport> {
        self.reports.pop_front()
    }

    pub fn poll_read(&mut self, now: Instant) -> Option<PollRequest> {
        let server_epoch = self.get_valid_epoch(now)?;
        self.reads.poll_read(now, &mut self.workers, &self.budget, server_epoch, self.stream_number)
    }

    /// `response` is `None` if the poll failed, or reached another server epoch.
    pub fn handle_read(&mut self, now: Instant, request: PollRequest, response: Option<PollResponse>) {
        for lease in self.reads.handle_read(now, request, response, &mut self.workers, self.stream_number) {
            self.remove_worker(lease);
            self.reports.push_back(PipelineReport::Abandoned(lease));
        }
    }

    pub fn poll_gap_query(&mut self, now: Instant) -> Option<GapRequest> {
        let server_epoch = self.get_valid_epoch(now)?;
        self.reads.poll_gap_query(now, &mut self.workers, server_epoch)
    }

    /// `response` is `None` if the query failed, or reached another server epoch.
    pub fn handle_gap_query(&mut self, now: Instant, request: GapRequest, response: Option<GapResponse>) {
        self.reads.handle_gap_query(now, request, response);
    }

    /// Takes the next rows of the WAL stream. Any that were missed since the last call must be
    /// announced by [`handle_stream_interruption`](Self::handle_stream_interruption).
    pub fn handle_streamed(&mut self, now: Instant, server_epoch: ServerEpoch, rows: &[StreamedRow]) {
        if self.get_valid_epoch(now) != Some(server_epoch) {
            return self.handle_stream_interruption();
        }
        if self.stream_number.is_none() {
            self.stream_count += 1;
            self.stream_number = Some(self.stream_count);
        }
        let window_bytes = get_window_bytes(&self.workers, &self.budget);
        for row in rows {
            let Some(worker) = self.workers.get_mut(&row.partition) else { continue };
            worker.handle_streamed(row.position, row.event.as_ref(), &self.budget, window_bytes);
            if !worker.reader.is_following_stream() {
                self.reads.expect_event(now);
            }
        }
    }

    pub fn handle_stream_interruption(&mut self) {
        self.stream_number = None;
        self.workers.values_mut().for_each(|worker| worker.reader.leave_stream());
    }

    /// Whether [`poll_batch`](Self::poll_batch) would return one.
    pub fn has_batch(&self, now: Instant) -> bool {
        self.get_valid_epoch(now).is_some() && self.workers.values().any(|worker| worker.dispatcher.is_ready())
    }

    pub fn poll_batch(&mut self, now: Instant) -> Option<Batch<'_>> {
        if !self.has_batch(now) {
            return None;
        }
        self.batch_count += 1;
        let id = BatchId(self.batch_count);
        let is_backlog =
            self.workers.values().any(|worker| worker.dispatcher.is_ready() && worker.reader.has_backlog());
        let ready = self.workers.values_mut().filter(|worker| worker.dispatcher.is_ready());
        let dispatchers = ready.map(|worker| (worker.lease, &mut worker.dispatcher)).collect();
        Some(Batch { id, is_backlog, dispatchers, entries: self.batches.entry(id).or_default() })
    }

    /// Calls `on_delivered` for each event that is now delivered, and all before it of its key.
    pub fn handle_batch_result(&mut self, now: Instant, batch: BatchResult, mut on_delivered: impl FnMut(&Event)) {
        let mut results = batch.results.into_iter().chain(std::iter::repeat(Err(SendFailure::Retry)));
        for (lease, ids) in self.batches.remove(&batch.id).expect("a result follows a batch") {
            let mut worker = find_worker(&mut self.workers, lease);
            for (id, result) in ids.into_iter().zip(&mut results) {
                let Some(worker) = &mut worker else { continue };
                if matches!(result, Ok(()) | Err(SendFailure::Park(_))) {
                    worker.progressed_at = now;
                }
                self.delivered_count += usize::from(result.is_ok());
                worker.dispatcher.handle_result(id, result, &mut on_delivered);
            }
            if worker.is_some_and(|worker| worker.dispatcher.is_backing_off()) && self.resend_at.is_none() {
                self.resend_at = Some(now + self.send_backoff.next_delay());
            }
        }
    }

    fn get_valid_epoch(&self, now: Instant) -> Option<ServerEpoch> {
        self.validity.filter(|&(_, valid_until)| now < valid_until).map(|(server_epoch, _)| server_epoch)
    }

    fn handle_renewal(&mut self, renewal: Renewal) {
        if self.validity.replace((renewal.server_epoch, renewal.valid_until)).map(|old| old.0)
            != Some(renewal.server_epoch)
        {
            self.handle_stream_interruption();
        }
        self.budget.set_memory(renewal.memory_bytes);
        if renewal.checkpoint.is_some() {
            for (partition, worker) in &mut self.workers {
                worker.requested_checkpoint = renewal.checkpoint;
                worker.is_retry_due |= renewal.retry_due_partitions.contains(partition);
            }
        }
    }

    fn remove_worker(&mut self, lease: Lease) {
        if let Some(worker) = find_worker(&mut self.workers, lease) {
            self.needs_purge |= worker.dispatcher.in_flight_count() > 0;
            self.workers.remove(&lease.partition);
        }
    }

    fn report_status(&mut self, now: Instant) {
        for worker in self.workers.values_mut().filter(|worker| worker.dispatcher.size_bytes() == 0) {
            worker.progressed_at = now;
        }
        let longest_wait = self.workers.values().map(|worker| now - worker.progressed_at).max().unwrap_or_default();
        if self.resend_at.is_none() && longest_wait < STATUS_INTERVAL {
            self.send_backoff.reset();
        }
        if self.budget.needs_compaction(self.workers.values().map(|worker| worker.dispatcher.size_bytes()).sum()) {
            self.workers.values_mut().for_each(|worker| worker.dispatcher.compact_buffers(&self.budget));
        }
        self.reports.push_back(PipelineReport::Status(PipelineStatus {
            backlog_count: self.workers.values().filter(|worker| worker.reader.has_backlog()).count(),
            is_memory_full: self.budget.available_read_bytes() == 0,
            is_stalled: longest_wait > STALL_TIMEOUT,
            delivered_count: std::mem::take(&mut self.delivered_count),
        }));
    }
}
