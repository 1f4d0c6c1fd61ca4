//! How coordinators share a shard's partitions with no leader: each computes its own share from the
//! same list of live coordinators, releases what is above it, and acquires what is free.

use uuid::Uuid;

use super::event::PartitionId;

/// Grows whenever a partition is acquired, or its cursor is changed by anyone but its owner.
pub type LeaseEpoch = i64;

/// Identifies a coordinator.
pub type OwnerId = Uuid;

/// A lease as the database stores it.
#[derive(Clone, Copy, Debug)]
pub struct LeaseRecord {
    pub partition: PartitionId,
    pub lease_epoch: LeaseEpoch,
    /// `None` if it has none, or its lease has expired.
    pub owner: Option<OwnerId>,
}

/// A shard's leases in one snapshot.
#[derive(Clone, Debug, Default)]
pub struct Membership {
    pub leases: Vec<LeaseRecord>,
    /// The live coordinators that can take partitions, in the same order for all.
    pub eligible_owners: Vec<OwnerId>,
    pub is_paused: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    /// Held, but no longer under this coordinator's lease epoch: stop at once.
    pub revoke: Vec<PartitionId>,
    /// Held, and above the share: finish what is in flight, then release.
    pub drain: Vec<PartitionId>,
    /// Leased but not held, and above the share: release at once.
    pub release: Vec<PartitionId>,
    /// Any `acquire_count` of these. Some may turn out to be locked.
    pub acquire: Vec<PartitionId>,
    pub acquire_count: usize,
}

/// A lease that a pipeline works under.
#[derive(Clone, Copy, Debug)]
pub struct HeldLease {
    pub partition: PartitionId,
    pub lease_epoch: LeaseEpoch,
    pub is_draining: bool,
}

impl Membership {
    pub fn assign_partitions(&self, owner: OwnerId, held: &[HeldLease]) -> Assignment {
        let rank = self.eligible_owners.iter().position(|&other| other == owner).filter(|_| !self.is_paused);
        let (total, owner_count) = (self.leases.len(), self.eligible_owners.len());
        let share = rank.map_or(0, |rank| total / owner_count + usize::from(rank < total % owner_count));
        let mut revoke: Vec<_> = held.iter().map(|lease| lease.partition).collect();
        let (mut kept, mut unheld) = (Vec::new(), Vec::new());
        for record in self.leases.iter().filter(|record| record.owner == Some(owner)) {
            match held
                .iter()
                .find(|lease| (lease.partition, lease.lease_epoch) == (record.partition, record.lease_epoch))
            {
                Some(lease) => {
                    revoke.retain(|&partition| partition != lease.partition);
                    kept.extend((!lease.is_draining).then_some(lease.partition));
                }
                None => unheld.push(record.partition),
            }
        }
        let drain = kept.split_off(share.min(kept.len()));
        let missing_count = share - kept.len();
        let release = unheld.split_off(missing_count.min(unheld.len()));
        let free = self.leases.iter().filter(|record| record.owner.is_none()).map(|record| record.partition);
        let acquire: Vec<_> = unheld.into_iter().chain(free).collect();
        Assignment { revoke, drain, release, acquire_count: missing_count.min(acquire.len()), acquire }
    }
}
