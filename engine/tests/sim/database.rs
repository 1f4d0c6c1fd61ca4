//! A model of PostgreSQL: transactions, sequences, snapshots, crashes, and the relay's tables.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;
use outbox_relay::core::assignment::{LeaseEpoch, LeaseRecord, Membership, OwnerId};
use outbox_relay::core::cursor::{END, Positions};
use outbox_relay::core::event::{Columns, Event, OrderingKeyHash, PartitionId, Position};
use outbox_relay::core::leases::{AcquiredLease, HeartbeatResponse, LEASE_DURATION, LeaseRequest, LeaseResponse};
use outbox_relay::core::memory_budget::MemoryBudget;
use outbox_relay::core::messages::{Progress, ProgressResponse, StoredCursor};
use outbox_relay::core::parking::{ClaimedEvent, ParkRequest, RetryOutcome};
use outbox_relay::core::partition_reader::{PartitionRead, ReplayFilter};
use outbox_relay::core::read_scheduler::{GapRequest, GapResponse, PollRequest, PollResponse};
use outbox_relay::core::snapshot::{ServerEpoch, Snapshot, Xid};
use uuid::Uuid;

pub const PARTITION_COUNT: usize = 4;
pub const KEY_COUNT: usize = 10;

/// Events are numbered as they are appended. That is each key's commit order, since its writers hold its lock.
pub type Serial = usize;

pub fn get_serial(event: &Event) -> Serial {
    event.id.as_u128() as Serial
}

pub struct Row {
    pub key: usize,
    pub event: Event,
    pub is_committed: bool,
}

#[derive(Default)]
pub struct Transaction {
    pub serials: Vec<Serial>,
    /// Its locks outlast a rollback to a savepoint.
    pub locked_keys: BTreeSet<usize>,
    /// Its commit is in the WAL, and not visible yet.
    pub is_flushed: bool,
}

/// What relays write of a partition, with asynchronous commits, and its sequence.
#[derive(Clone, Default)]
pub struct PartitionState {
    last_position: Position,
    lease_epoch: LeaseEpoch,
    owner: Option<OwnerId>,
    progress_number: i64,
    pending: Positions,
    replay: ReplayFilter,
    attempts: BTreeMap<OrderingKeyHash, i32>,
    parked: BTreeMap<(OrderingKeyHash, Position), Serial>,
}

#[derive(Default)]
pub struct Database {
    pub server_epoch: ServerEpoch,
    pub rows: Vec<Row>,
    visible: [BTreeMap<Position, Serial>; PARTITION_COUNT],
    partitions: [PartitionState; PARTITION_COUNT],
    /// What a crash restores.
    durable_partitions: [PartitionState; PARTITION_COUNT],
    pub open: BTreeMap<Xid, Transaction>,
    next_xid: Xid,
    /// One above the highest that has ended, so a running transaction can lie above it.
    xmax: Xid,
    /// In commit order.
    pub wal: Vec<Serial>,
    /// Each coordinator's expiry, and whether it is eligible.
    relays: BTreeMap<OwnerId, (Instant, bool)>,
    /// A cursor row that another session has locked.
    pub locked_partition: Option<PartitionId>,
    pub parked_count: usize,
}

impl Database {
    pub fn new() -> Self {
        let mut database = Self::default();
        database.partitions.iter_mut().for_each(|partition| partition.pending.insert(1..END));
        database.durable_partitions = database.partitions.clone();
        database
    }

    pub fn begin_transaction(&mut self) {
        self.open.insert(self.next_xid, Transaction::default());
        self.next_xid += 1;
    }

    pub fn append_event(&mut self, xid: Xid, key: usize) {
        if self.open.iter().any(|(&other, transaction)| other != xid && transaction.locked_keys.contains(&key)) {
            return;
        }
        let (partition, transaction) = (&mut self.partitions[key % PARTITION_COUNT], self.open.get_mut(&xid).unwrap());
        partition.last_position += 1;
        transaction.locked_keys.insert(key);
        transaction.serials.push(self.rows.len());
        let (id, topic) = (Uuid::from_u128(self.rows.len() as u128), if key < 7 { "a" } else { "b" });
        let columns =
            Columns { position: partition.last_position, id, topic, key: Some(&[key as u8]), ..Columns::default() };
        self.rows.push(Row { key, event: Event::from_columns(columns, Bytes::from), is_committed: false });
    }

    pub fn flush_commit(&mut self, xid: Xid) {
        let transaction = self.open.get_mut(&xid).unwrap();
        transaction.is_flushed = true;
        transaction.serials.iter().for_each(|&serial| self.rows[serial].is_committed = true);
        self.wal.extend(&transaction.serials);
        self.durable_partitions = self.partitions.clone();
    }

    /// It rolls back unless it was flushed.
    pub fn end_transaction(&mut self, xid: Xid) {
        self.xmax = self.xmax.max(xid + 1);
        let Transaction { serials, is_flushed, .. } = self.open.remove(&xid).unwrap();
        for serial in serials.into_iter().filter(|_| is_flushed) {
            let row = &self.rows[serial];
            self.visible[row.key % PARTITION_COUNT].insert(row.event.position, serial);
        }
    }

    pub fn end_all_transactions(&mut self) {
        while let Some(&xid) = self.open.keys().next() {
            self.end_transaction(xid);
        }
    }

    /// Loses the asynchronous commits since the last flush, and allocates their positions again.
    pub fn crash(&mut self) {
        self.end_all_transactions();
        self.partitions = self.durable_partitions.clone();
        self.server_epoch += 1;
    }

    /// Makes the events of topic `a` from `first` on pending again, and returns those that were not.
    pub fn replay_events(&mut self, index: usize, first: Position) -> Vec<Serial> {
        let state = &mut self.partitions[index];
        let added: Positions = state.pending.gaps(&(first..END)).collect();
        state.replay.positions =
            state.replay.positions.intersection(&state.pending).chain(added.iter().cloned()).collect();
        state.replay.topic = Some("a".into());
        state.pending.insert(first..END);
        state.lease_epoch += 1;
        self.durable_partitions = self.partitions.clone();
        let serials =
            added.iter().flat_map(|range| self.visible[index].range(range.clone())).map(|(_, &serial)| serial);
        serials.filter(|&serial| self.rows[serial].event.topic() == "a").collect()
    }

    pub fn poll_log(&self, request: &PollRequest) -> Option<PollResponse> {
        (request.server_epoch == self.server_epoch).then_some(())?;
        let running_xids = self.open.keys().copied().filter(|&xid| xid < self.xmax).collect();
        let snapshot = Snapshot { xmin: 0, xmax: self.xmax, running_xids };
        let is_void = request.previous_snapshot.as_ref() == Some(&snapshot)
            || request.blocking_xids.iter().any(|&xid| snapshot.has_ended(xid));
        let (mut reads, mut read_bytes) = (Vec::new(), 0);
        for (lease, ranges) in &request.ranges {
            if is_void || read_bytes >= request.max_bytes {
                break;
            }
            let (index, mut events) = (lease.partition as usize, Vec::new());
            for (&position, &serial) in ranges.iter().flat_map(|range| self.visible[index].range(range.clone())) {
                events.push(self.read_event(serial, position, &request.budget));
                read_bytes += self.rows[serial].event.size_bytes();
                if read_bytes >= request.max_bytes {
                    break;
                }
            }
            let (last_position, is_complete) = (self.partitions[index].last_position, read_bytes < request.max_bytes);
            reads.push(PartitionRead { events, last_position, is_complete });
        }
        Some(PollResponse { snapshot, reads })
    }

    pub fn find_gap_writers(&self, request: &GapRequest) -> Option<GapResponse> {
        let mut response = GapResponse::new();
        for (&xid, transaction) in &self.open {
            for key in &transaction.locked_keys {
                response.entry((key % PARTITION_COUNT) as PartitionId).or_default().push(xid);
            }
        }
        (request.server_epoch == self.server_epoch).then_some(response)
    }

    pub fn execute_lease_request(&mut self, now: Instant, owner: OwnerId, request: &LeaseRequest) -> LeaseResponse {
        self.relays.retain(|_, (expires_at, _)| *expires_at > now);
        match request {
            LeaseRequest::Heartbeat { is_ineligible } => {
                self.relays.insert(owner, (now + LEASE_DURATION, !is_ineligible));
                return LeaseResponse::Heartbeat(self.describe_shard());
            }
            LeaseRequest::Acquire { server_epoch, candidates, max_count } => {
                let is_current = *server_epoch == self.server_epoch;
                let acquired = candidates
                    .iter()
                    .filter(|_| is_current)
                    .filter_map(|&partition| self.acquire_lease(owner, partition));
                return LeaseResponse::Acquired(acquired.take(*max_count).collect());
            }
            LeaseRequest::Release { partitions } => partitions.iter().for_each(|&partition| {
                self.partitions[partition as usize]
                    .owner
                    .take_if(|other| *other == owner && self.locked_partition != Some(partition));
            }),
            LeaseRequest::Leave => drop(self.relays.remove(&owner)),
        }
        LeaseResponse::Released
    }

    pub fn store_progress(&mut self, owner: OwnerId, progress: &Progress) -> Option<ProgressResponse> {
        let (lease, index) = (progress.lease, progress.lease.partition as usize);
        let state = &mut self.partitions[index];
        if (state.owner, state.lease_epoch, self.server_epoch) != (Some(owner), lease.lease_epoch, lease.server_epoch)
            || self.locked_partition == Some(lease.partition)
        {
            return None;
        }
        let mut response = ProgressResponse::default();
        if progress.number > state.progress_number {
            if let Some(request) = &progress.park {
                state.park_events(request, &self.visible[index])?;
                self.parked_count += request.events.len();
            }
            if let Some(outcome) = &progress.retry_outcome {
                response.unblocked_hashes = state.finish_retry(outcome, &self.rows);
            }
            (state.pending, state.progress_number) = (progress.checkpoint.pending.clone(), progress.number);
            state.owner = state.owner.filter(|_| !progress.is_release);
        }
        let budget = progress.claim.as_ref().filter(|budget| budget.available_claim_bytes() > 0);
        response.claimed = budget.map(|budget| self.claim_events(index, budget));
        Some(response)
    }

    /// Whether a relay that started now, or after a crash, would send the event.
    pub fn is_stored_as_undelivered(&self, serial: Serial) -> bool {
        let Row { key, event, .. } = &self.rows[serial];
        [&self.partitions, &self.durable_partitions].map(|partitions| &partitions[key % PARTITION_COUNT]).iter().all(
            |state| {
                state.pending.contains(&event.position) && !state.replay.excludes(event)
                    || state.parked.values().any(|&parked| parked == serial)
            },
        )
    }

    /// No event is parked or pending, and no gap is left.
    pub fn is_drained(&self) -> bool {
        self.partitions.iter().all(|state| {
            state.attempts.is_empty() && state.pending == Positions::from_iter(Some(state.last_position + 1..END))
        })
    }

    fn describe_shard(&self) -> HeartbeatResponse {
        let partitions = || (0..).zip(&self.partitions);
        let to_record = |(partition, state): (PartitionId, &PartitionState)| LeaseRecord {
            partition,
            lease_epoch: state.lease_epoch,
            owner: state.owner.filter(|owner| self.relays.contains_key(owner)),
        };
        let eligible_owners = self.relays.iter().filter(|(_, relay)| relay.1).map(|(&owner, _)| owner).collect();
        HeartbeatResponse {
            server_epoch: self.server_epoch,
            membership: Membership { leases: partitions().map(to_record).collect(), eligible_owners, is_paused: false },
            retry_due_partitions: partitions()
                .filter(|(_, state)| !state.attempts.is_empty())
                .map(|(id, _)| id)
                .collect(),
            ..HeartbeatResponse::default()
        }
    }

    fn acquire_lease(&mut self, owner: OwnerId, partition: PartitionId) -> Option<AcquiredLease> {
        let state = &mut self.partitions[partition as usize];
        if state.owner.is_some_and(|other| other != owner && self.relays.contains_key(&other))
            || self.locked_partition == Some(partition)
        {
            return None;
        }
        (state.owner, state.lease_epoch, state.progress_number) = (Some(owner), state.lease_epoch + 1, 0);
        let stored = StoredCursor {
            pending: state.pending.clone(),
            blocked_hashes: state.attempts.keys().copied().collect(),
            replay: state.replay.clone(),
        };
        Some(AcquiredLease { partition, lease_epoch: state.lease_epoch, stored, last_position: state.last_position })
    }

    fn claim_events(&self, index: usize, budget: &MemoryBudget) -> Vec<ClaimedEvent> {
        let (state, max_count) = (&self.partitions[index], budget.available_claim_bytes() / 256 + 1);
        // Like `retry_at`, this lets every queue go first in turn.
        let mut queues: Vec<_> = state.attempts.iter().collect();
        queues.sort_by_key(|(_, attempts)| **attempts);
        let claimed = queues.into_iter().flat_map(|(&blocked_hash, &attempts)| {
            state.get_queue(blocked_hash).take(if attempts > 0 { 1 } else { max_count }).map(
                move |(queue_index, serial)| ClaimedEvent {
                    blocked_hash,
                    attempts,
                    reason: "rejected".into(),
                    event: self.read_event(serial, queue_index, budget),
                },
            )
        });
        claimed.take(max_count).collect()
    }

    fn read_event(&self, serial: Serial, position: Position, budget: &MemoryBudget) -> Event {
        Event::from_columns(Columns { position, ..self.rows[serial].event.columns() }, |buffer| {
            budget.charge_event(buffer)
        })
    }
}

impl PartitionState {
    fn get_queue(&self, hash: OrderingKeyHash) -> impl DoubleEndedIterator<Item = (Position, Serial)> {
        self.parked.range((hash, 0)..(hash, END)).map(|(&(_, queue_index), &serial)| (queue_index, serial))
    }

    /// Changes nothing if an event is not visible yet.
    fn park_events(&mut self, request: &ParkRequest, visible: &BTreeMap<Position, Serial>) -> Option<()> {
        let serials: Vec<_> = request.events.iter().map(|event| visible.get(&event.position)).collect::<Option<_>>()?;
        request.rejections.keys().for_each(|&hash| *self.attempts.entry(hash).or_default() += 1);
        for (event, &serial) in request.events.iter().zip(serials) {
            self.attempts.entry(event.blocked_hash).or_default();
            let tail = self.get_queue(event.blocked_hash).next_back().map_or(0, |(queue_index, _)| queue_index);
            self.parked.insert((event.blocked_hash, tail + 1), serial);
        }
        Some(())
    }

    fn finish_retry(&mut self, outcome: &RetryOutcome, rows: &[Row]) -> Vec<OrderingKeyHash> {
        for delivered in &outcome.delivered {
            self.parked.remove(delivered).expect("it was claimed from its queue");
            self.attempts.insert(delivered.0, 0);
        }
        for &(topic, key) in &outcome.separated_keys {
            let moved =
                self.parked.extract_if(.., |(hash, _), serial| *hash == topic && rows[*serial].event.key_hash == key);
            let moved: Vec<_> = moved.map(|((_, queue_index), serial)| ((key, queue_index), serial)).collect();
            self.parked.extend(moved);
        }
        outcome.rejections.keys().for_each(|&hash| *self.attempts.entry(hash).or_default() += 1);
        let empty: Vec<_> =
            self.attempts.keys().copied().filter(|&hash| self.get_queue(hash).next().is_none()).collect();
        self.attempts.retain(|hash, _| !empty.contains(hash));
        empty
    }
}
