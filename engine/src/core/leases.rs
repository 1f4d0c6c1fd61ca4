//! What a coordinator asks of the database that stores its leases.

use std::time::Duration;

use super::assignment::{LeaseEpoch, Membership};
use super::event::{PartitionId, Position};
use super::messages::StoredCursor;
use super::snapshot::ServerEpoch;

/// How long after a renewal the leases expire, by the database's clock.
pub const LEASE_DURATION: Duration = Duration::from_secs(6);

/// How old a renewal may be before a heartbeat writes another.
pub const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeaseRequest {
    /// Renews all leases. An ineligible coordinator has no share of the partitions.
    Heartbeat {
        is_ineligible: bool,
    },
    /// Leases up to `max_count` of `candidates`, if the server epoch is still this one.
    Acquire {
        server_epoch: ServerEpoch,
        candidates: Vec<PartitionId>,
        max_count: usize,
    },
    Release {
        partitions: Vec<PartitionId>,
    },
    /// Releases all leases, and removes the coordinator from the membership.
    Leave,
}

#[derive(Debug)]
pub enum LeaseResponse {
    Heartbeat(HeartbeatResponse),
    Acquired(Vec<AcquiredLease>),
    Released,
}

#[derive(Debug, Default)]
pub struct HeartbeatResponse {
    pub server_epoch: ServerEpoch,
    pub membership: Membership,
    pub is_repartitioning: bool,
    pub retry_due_partitions: Vec<PartitionId>,
    /// Partitions that cannot be leased until `migrate` has repaired them.
    pub inconsistent_partitions: Vec<PartitionId>,
}

#[derive(Debug)]
pub struct AcquiredLease {
    pub partition: PartitionId,
    pub lease_epoch: LeaseEpoch,
    pub stored: StoredCursor,
    pub last_position: Position,
}
