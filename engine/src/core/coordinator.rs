//! Holds one relay's leases on one shard, spreads them over its pipelines, and queues their progress.
//!
//! It has at most one [`LeaseRequest`] and one list of [`Progress`] in flight. The two share no
//! transaction or timeout, so slow parking cannot make a lease expire.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::assignment::{HeldLease, OwnerId};
use super::event::{PartitionId, Position};
use super::leases::{AcquiredLease, HeartbeatResponse, LeaseRequest, LeaseResponse};
use super::messages::{
    CheckpointPrecision, Lease, PipelineCommand, PipelineReport, PipelineStatus, Progress, ProgressResponse, Renewal,
};
use super::scaling::PipelineScaler;
use super::snapshot::ServerEpoch;

/// How long after the start of a successful heartbeat pipelines may send, by the monotonic clock.
const LOCAL_LEASE_TIMEOUT: Duration = Duration::from_secs(4);

/// Also how soon a relay sees that a peer has left.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(450);

/// The next layout waits for the checkpoints of this one.
const REPARTITION_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);

/// How long a rebalance or a shutdown waits for the broker.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_TIMEOUT: Duration = DRAIN_TIMEOUT.saturating_add(Duration::from_secs(3));

/// A release that fails loses its checkpoint, which causes duplicates.
const MAX_RELEASE_ATTEMPTS: u32 = 3;

/// Bounds the locks and the duration of one acquisition.
const MAX_ACQUIRE_COUNT: usize = 32;

/// About what one pipeline delivers in the time that it takes to start another.
pub const DEFAULT_BACKLOG_THRESHOLD: Position = 5000;

#[derive(Clone, Debug)]
pub struct CoordinatorConfig {
    pub owner: OwnerId,
    pub max_pipeline_count: usize,
    /// For all its pipelines.
    pub memory_bytes: usize,
    /// A partition that is acquired with so many unread positions counts as having a backlog.
    pub backlog_threshold: Position,
}

/// Why no WAL stream should run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StreamPause {
    #[error("it owns no partition")]
    NoPartitions,
    #[error("the broker is not acknowledging")]
    Stalled,
    #[error("there is a backlog")]
    Backlog,
}

/// What this coordinator does for the whole shard. Two at once do no harm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MaintenanceRole {
    #[default]
    None,
    Retention,
    RetentionAndRepartition,
}

#[derive(Debug)]
struct Placement {
    lease: Lease,
    pipeline_index: usize,
    state: PlacementState,
    failed_release_count: u32,
}

/// A placement only advances through these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum PlacementState {
    Active,
    /// To another pipeline. It stays part of this coordinator's share.
    Moving,
    Draining,
}

#[derive(Debug)]
pub struct Coordinator {
    config: CoordinatorConfig,
    placements: BTreeMap<PartitionId, Placement>,
    last_lease_serial: u64,
    scaler: PipelineScaler,
    /// Each pipeline's last status, and when it was received or the pipeline was last idle.
    statuses: Vec<(PipelineStatus, Instant)>,
    commands: VecDeque<(usize, PipelineCommand)>,

    is_eligible: bool,
    /// The last heartbeat listed it among the eligible owners.
    is_member: bool,
    shutdown_deadline: Option<Instant>,
    is_deregistered: bool,
    request_in_flight: Option<(LeaseRequest, Instant)>,
    /// What the last heartbeat found to be due.
    next_requests: Vec<LeaseRequest>,
    next_heartbeat_at: Instant,
    next_checkpoint_at: Instant,
    last_renewal: Option<Renewal>,
    maintenance_role: MaintenanceRole,
    inconsistent_partitions: Vec<PartitionId>,

    queued_progress: Vec<Arc<Progress>>,
    progress_in_flight: Vec<Arc<Progress>>,
}

impl Coordinator {
    /// It takes no partition before [`set_eligible`](Self::set_eligible).
    pub fn new(now: Instant, config: CoordinatorConfig) -> Self {
        Self {
            placements: BTreeMap::new(),
            last_lease_serial: 0,
            scaler: PipelineScaler::new(now, config.max_pipeline_count),
            statuses: vec![(PipelineStatus::default(), now); config.max_pipeline_count],
            commands: VecDeque::new(),
            is_eligible: false,
            is_member: false,
            shutdown_deadline: None,
            is_deregistered: false,
            request_in_flight: None,
            next_requests: Vec::new(),
            next_heartbeat_at: now,
            next_checkpoint_at: now,
            last_renewal: None,
            maintenance_role: MaintenanceRole::None,
            inconsistent_partitions: Vec::new(),
            queued_progress: Vec::new(),
            progress_in_flight: Vec::new(),
            config,
        }
    }

    /// A coordinator that cannot deliver leaves its partitions to its peers.
    pub fn set_eligible(&mut self, now: Instant, is_eligible: bool) {
        if std::mem::replace(&mut self.is_eligible, is_eligible) != is_eligible {
            self.next_heartbeat_at = now;
        }
    }

    pub fn start_shutdown(&mut self, now: Instant) {
        self.shutdown_deadline.get_or_insert(now + SHUTDOWN_TIMEOUT);
        self.next_heartbeat_at = now;
        self.next_requests.clear();
        for partition in self.placements.keys().copied().collect::<Vec<_>>() {
            self.drain_lease(partition, PlacementState::Draining);
        }
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shutdown_deadline.is_some()
    }

    pub fn is_finished(&self, now: Instant) -> bool {
        self.is_deregistered || self.shutdown_deadline.is_some_and(|deadline| now >= deadline)
    }

    /// Whether its peers count it as eligible, and its leases are certain to be valid.
    pub fn has_joined(&self, now: Instant) -> bool {
        self.is_member && self.last_renewal.as_ref().is_some_and(|renewal| now < renewal.valid_until)
    }

    pub fn lease_count(&self) -> usize {
        self.placements.len()
    }

    /// How many pipelines have partitions.
    pub fn get_active_pipeline_count(&self) -> usize {
        self.get_active_statuses().count()
    }

    /// The oldest of the pipelines' last status times. One that has released all its partitions sends none.
    pub fn get_oldest_status_time(&self) -> Option<Instant> {
        let active = self.placements.values().filter(|placement| placement.state == PlacementState::Active);
        active.map(|placement| self.statuses[placement.pipeline_index].1).min()
    }

    pub fn is_stalled(&self) -> bool {
        self.get_active_statuses().any(|(status, _)| status.is_stalled)
    }

    pub fn maintenance_role(&self) -> MaintenanceRole {
        self.maintenance_role
    }

    pub fn inconsistent_partitions(&self) -> &[PartitionId] {
        &self.inconsistent_partitions
    }

    /// The server epoch to stream the WAL of, or why not to.
    pub fn get_stream_target(&self) -> Result<ServerEpoch, StreamPause> {
        let placement = self.placements.values().next().ok_or(StreamPause::NoPartitions)?;
        if self.is_stalled() {
            Err(StreamPause::Stalled)
        } else if self.get_active_statuses().any(|(status, _)| status.backlog_count > 0 || status.is_memory_full) {
            Err(StreamPause::Backlog)
        } else {
            Ok(placement.lease.server_epoch)
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let next_heartbeat_at = self.request_in_flight.is_none().then_some(self.next_heartbeat_at);
        next_heartbeat_at.into_iter().chain(self.shutdown_deadline).min()
    }

    /// The next command, and the index of its pipeline.
    pub fn poll_command(&mut self) -> Option<(usize, PipelineCommand)> {
        self.commands.pop_front()
    }

    pub fn poll_lease_request(&mut self, now: Instant) -> Option<LeaseRequest> {
        if self.request_in_flight.is_some() || self.is_deregistered {
            return None;
        }
        let request = if self.is_shutting_down() && self.placements.is_empty() {
            LeaseRequest::Leave
        } else if let Some(request) = self.next_requests.pop() {
            request
        } else if now >= self.next_heartbeat_at {
            self.next_heartbeat_at = now + HEARTBEAT_INTERVAL;
            LeaseRequest::Heartbeat { is_ineligible: !self.is_eligible || self.is_shutting_down() }
        } else {
            return None;
        };
        self.request_in_flight = Some((request.clone(), now));
        Some(request)
    }

    /// `response` is `None` if the request may or may not have taken effect. The next heartbeat tells.
    pub fn handle_lease_response(&mut self, now: Instant, response: Option<LeaseResponse>) {
        let (request, started_at) = self.request_in_flight.take().expect("a response follows a request");
        self.is_deregistered = request == LeaseRequest::Leave;
        match (response, request) {
            (Some(LeaseResponse::Heartbeat(heartbeat)), _) => self.handle_heartbeat(now, started_at, heartbeat),
            (Some(LeaseResponse::Acquired(acquired)), LeaseRequest::Acquire { server_epoch, .. })
                if !self.is_shutting_down() =>
            {
                self.start_leases(now, server_epoch, acquired);
            }
            // What is acquired during a shutdown is released by leaving.
            _ => {}
        }
    }

    pub fn handle_report(&mut self, now: Instant, pipeline_index: usize, report: PipelineReport) {
        match report {
            PipelineReport::Progress(progress) => self.queued_progress.push(progress),
            PipelineReport::Abandoned(lease) => self.end_lease(now, lease),
            PipelineReport::Status(status) => {
                self.statuses[pipeline_index] = (status, now);
                let progressing = self.get_active_statuses().filter(|(status, _)| status.delivered_count > 0);
                let backlog_count = progressing.map(|(status, _)| status.backlog_count).sum();
                if self.is_stalled() {
                    self.scaler.restart_period(now);
                } else {
                    self.scaler.record_load(now, backlog_count, status.delivered_count);
                }
            }
        }
    }

    /// What to store next. Each entry succeeds or fails by itself.
    pub fn poll_progress(&mut self) -> Option<Vec<Arc<Progress>>> {
        if !self.progress_in_flight.is_empty() {
            return None;
        }
        let queued = std::mem::take(&mut self.queued_progress);
        self.progress_in_flight =
            queued.into_iter().filter(|progress| self.find_placement(progress.lease).is_some()).collect();
        (!self.progress_in_flight.is_empty()).then(|| self.progress_in_flight.clone())
    }

    /// One response per entry, in order. `None` if it may or may not have been stored.
    pub fn handle_progress_responses(&mut self, now: Instant, responses: Vec<Option<ProgressResponse>>) {
        assert_eq!(responses.len(), self.progress_in_flight.len());
        for (progress, response) in std::mem::take(&mut self.progress_in_flight).into_iter().zip(responses) {
            let lease = progress.lease;
            let Some(placement) =
                self.placements.get_mut(&lease.partition).filter(|placement| placement.lease == lease)
            else {
                continue;
            };
            if !progress.is_release {
                self.commands.push_back((placement.pipeline_index, PipelineCommand::FinishProgress(lease, response)));
            } else if response.is_none() && placement.failed_release_count + 1 < MAX_RELEASE_ATTEMPTS {
                placement.failed_release_count += 1;
                self.queued_progress.push(progress);
            } else {
                self.end_lease(now, lease);
            }
        }
    }

    fn handle_heartbeat(&mut self, now: Instant, started_at: Instant, heartbeat: HeartbeatResponse) {
        let HeartbeatResponse { server_epoch, membership, is_repartitioning, .. } = heartbeat;
        self.revoke_leases(|placement| placement.lease.server_epoch != server_epoch);
        let to_held = |placement: &Placement| HeldLease {
            partition: placement.lease.partition,
            lease_epoch: placement.lease.lease_epoch,
            is_draining: placement.state == PlacementState::Draining,
        };
        let held: Vec<_> = self.placements.values().map(to_held).collect();
        let assignment = membership.assign_partitions(self.config.owner, &held);
        self.revoke_leases(|placement| assignment.revoke.contains(&placement.lease.partition));
        assignment.drain.into_iter().for_each(|partition| self.drain_lease(partition, PlacementState::Draining));
        self.balance_pipelines(assignment.acquire_count);
        let max_count = assignment.acquire_count.min(MAX_ACQUIRE_COUNT);
        if max_count > 0 && !self.is_shutting_down() {
            self.next_requests.push(LeaseRequest::Acquire { server_epoch, candidates: assignment.acquire, max_count });
        }
        if !assignment.release.is_empty() {
            self.next_requests.push(LeaseRequest::Release { partitions: assignment.release });
        }

        self.is_member = membership.eligible_owners.contains(&self.config.owner);
        // During a broker outage nobody is eligible, and the staging table must still be truncated.
        self.maintenance_role = match membership.eligible_owners.first() {
            Some(&first) if first != self.config.owner => MaintenanceRole::None,
            _ if is_repartitioning => MaintenanceRole::RetentionAndRepartition,
            _ => MaintenanceRole::Retention,
        };
        self.inconsistent_partitions = heartbeat.inconsistent_partitions;
        let checkpoint = if is_repartitioning && !membership.is_paused {
            self.next_heartbeat_at = self.next_heartbeat_at.min(now + REPARTITION_HEARTBEAT_INTERVAL);
            Some(CheckpointPrecision::Exact)
        } else if now >= self.next_checkpoint_at {
            self.next_checkpoint_at = now + CHECKPOINT_INTERVAL;
            Some(CheckpointPrecision::Coalesced)
        } else {
            None
        };
        self.last_renewal = Some(Renewal {
            server_epoch,
            valid_until: started_at + LOCAL_LEASE_TIMEOUT,
            memory_bytes: self.config.memory_bytes,
            checkpoint,
            retry_due_partitions: heartbeat.retry_due_partitions,
        });
        for index in 0..self.statuses.len() {
            if self.is_pipeline_active(index) {
                self.send_renewal(index);
            }
        }
    }

    fn start_leases(&mut self, now: Instant, server_epoch: ServerEpoch, acquired: Vec<AcquiredLease>) {
        let has_backlog = |lease: &&AcquiredLease| {
            lease
                .stored
                .pending
                .last()
                .is_some_and(|tail| lease.last_position - tail.start >= self.config.backlog_threshold)
        };
        self.scaler.scale_up(now, acquired.iter().filter(has_backlog).count());
        for AcquiredLease { partition, lease_epoch, stored, .. } in acquired {
            let pipeline_index =
                (0..self.scaler.count()).min_by_key(|&index| self.get_active_partitions(index).count()).unwrap_or(0);
            if !self.is_pipeline_active(pipeline_index) {
                self.statuses[pipeline_index] = (PipelineStatus::default(), now);
                self.send_renewal(pipeline_index);
            }
            self.last_lease_serial += 1;
            let lease = Lease { partition, lease_epoch, server_epoch, serial: self.last_lease_serial };
            self.placements.insert(
                partition,
                Placement { lease, pipeline_index, state: PlacementState::Active, failed_release_count: 0 },
            );
            self.commands.push_back((pipeline_index, PipelineCommand::Start(lease, stored)));
            self.next_heartbeat_at = now;
        }
    }

    /// A partition moves between pipelines as it does between relays: by a release and an acquisition.
    fn balance_pipelines(&mut self, unacquired_count: usize) {
        if self.is_stalled() {
            return;
        }
        let share = (self.placements.len() + unacquired_count).div_ceil(self.scaler.count());
        for index in 0..self.statuses.len() {
            let max_count = if index < self.scaler.count() { share } else { 0 };
            for partition in self.get_active_partitions(index).skip(max_count).collect::<Vec<_>>() {
                self.drain_lease(partition, PlacementState::Moving);
            }
        }
    }

    fn send_renewal(&mut self, pipeline_index: usize) {
        let Some(renewal) = self.last_renewal.clone() else { return };
        let memory_bytes = renewal.memory_bytes / self.scaler.count();
        self.commands.push_back((pipeline_index, PipelineCommand::Renew(Renewal { memory_bytes, ..renewal })));
    }

    /// A move has no timeout, since only a peer or a shutdown is a reason to purge events in flight.
    fn drain_lease(&mut self, partition: PartitionId, state: PlacementState) {
        if let Some(placement) = self.placements.get_mut(&partition).filter(|placement| placement.state < state) {
            placement.state = state;
            let timeout = (state == PlacementState::Draining).then_some(DRAIN_TIMEOUT);
            self.commands.push_back((placement.pipeline_index, PipelineCommand::Drain(placement.lease, timeout)));
        }
    }

    fn revoke_leases(&mut self, is_lost: impl Fn(&Placement) -> bool) {
        let lost = self.placements.extract_if(.., |_, placement| is_lost(placement));
        self.commands
            .extend(lost.map(|(_, placement)| (placement.pipeline_index, PipelineCommand::Revoke(placement.lease))));
    }

    /// Its pipeline has dropped it already.
    fn end_lease(&mut self, now: Instant, lease: Lease) {
        if self.find_placement(lease).is_some() {
            self.placements.remove(&lease.partition);
            self.next_heartbeat_at = now;
        }
    }

    fn find_placement(&self, lease: Lease) -> Option<&Placement> {
        self.placements.get(&lease.partition).filter(|placement| placement.lease == lease)
    }

    fn get_active_partitions(&self, pipeline_index: usize) -> impl Iterator<Item = PartitionId> {
        let is_active = move |placement: &&Placement| {
            placement.pipeline_index == pipeline_index && placement.state == PlacementState::Active
        };
        self.placements.values().filter(is_active).map(|placement| placement.lease.partition)
    }

    /// Whether that pipeline has partitions.
    pub fn is_pipeline_active(&self, pipeline_index: usize) -> bool {
        self.placements.values().any(|placement| placement.pipeline_index == pipeline_index)
    }

    fn get_active_statuses(&self) -> impl Iterator<Item = &(PipelineStatus, Instant)> {
        self.statuses.iter().enumerate().filter(|(index, _)| self.is_pipeline_active(*index)).map(|(_, status)| status)
    }
}
