//! What a coordinator and its pipelines send each other. Each direction keeps its order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::assignment::LeaseEpoch;
use super::cursor::{Checkpoint, Positions};
use super::event::{OrderingKeyHash, PartitionId};
use super::memory_budget::MemoryBudget;
use super::parking::{ClaimedEvent, ParkRequest, RetryOutcome};
use super::partition_reader::ReplayFilter;
use super::snapshot::ServerEpoch;

/// One acquisition of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub partition: PartitionId,
    pub lease_epoch: LeaseEpoch,
    pub server_epoch: ServerEpoch,
    /// Unique within the coordinator.
    pub serial: u64,
}

/// What the database stores of a partition.
#[derive(Clone, Debug, Default)]
pub struct StoredCursor {
    pub pending: Positions,
    pub blocked_hashes: Vec<OrderingKeyHash>,
    pub replay: ReplayFilter,
}

#[derive(Debug)]
pub enum PipelineCommand {
    Renew(Renewal),
    Start(Lease, StoredCursor),
    /// Stop reading, finish what is in flight, and release the lease, at the latest after the timeout.
    Drain(Lease, Option<Duration>),
    /// The lease is lost: stop at once.
    Revoke(Lease),
    /// `None` if the [`Progress`] may or may not have been stored.
    FinishProgress(Lease, Option<ProgressResponse>),
}

/// Follows every successful heartbeat.
#[derive(Clone, Debug)]
pub struct Renewal {
    pub server_epoch: ServerEpoch,
    /// The leases do not expire before this time.
    pub valid_until: Instant,
    pub memory_bytes: usize,
    pub checkpoint: Option<CheckpointPrecision>,
    /// Partitions with a parked event that is due for a retry.
    pub retry_due_partitions: Vec<PartitionId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckpointPrecision {
    /// Small enough to be stored in its row.
    Coalesced,
    Exact,
}

#[derive(Debug)]
pub enum PipelineReport {
    /// At most one is unanswered per lease.
    Progress(Arc<Progress>),
    /// The pipeline has given the lease up without a checkpoint.
    Abandoned(Lease),
    Status(PipelineStatus),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PipelineStatus {
    /// How many partitions have more events than a read returns.
    pub backlog_count: usize,
    pub is_memory_full: bool,
    /// A partition has events, and the broker has taken none of them for a long time.
    pub is_stalled: bool,
    /// Since the previous status.
    pub delivered_count: usize,
}

/// One atomic write to a partition's cursor and parked events.
///
/// It takes effect only under its lease, and only if `number` is higher than that of the last one
/// that did. So it can be sent again after a failure, and a late one changes nothing.
#[derive(Debug)]
pub struct Progress {
    pub lease: Lease,
    pub number: i64,
    pub checkpoint: Checkpoint,
    /// The last one under this lease.
    pub is_release: bool,
    pub park: Option<ParkRequest>,
    pub retry_outcome: Option<RetryOutcome>,
    /// Requests the parked events that are due, as far as they fit this budget.
    pub claim: Option<MemoryBudget>,
    /// Of the whole pipeline. It lengthens the retry delay.
    pub blocked_key_count: usize,
}

impl Progress {
    /// Whether the worker cannot go on until it knows that this is stored.
    pub fn changes_parked_events(&self) -> bool {
        self.park.is_some() || self.retry_outcome.is_some()
    }
}

#[derive(Debug, Default)]
pub struct ProgressResponse {
    /// After a `retry_outcome`: keys and topics that have no parked event left. It may omit some.
    pub unblocked_hashes: Vec<OrderingKeyHash>,
    /// After a `claim`, unless the budget was full. A queue whose first event has failed gives only that.
    pub claimed: Option<Vec<ClaimedEvent>>,
}
