//! Where events come from, and where leases and progress are stored.
//!
//! Every call has a timeout of its own. After an error it may or may not have taken effect.

pub mod postgres;

use std::sync::Arc;

use uuid::Uuid;

use crate::core::leases::{LeaseRequest, LeaseResponse};
use crate::core::messages::{Progress, ProgressResponse};
use crate::core::read_scheduler::{GapRequest, GapResponse, PollRequest, PollResponse};
use crate::core::snapshot::ServerEpoch;

/// Equal for all addresses of one outbox. A copy keeps `outbox_id`, and differs in the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, sqlx::FromRow)]
pub struct ShardIdentity {
    pub outbox_id: Uuid,
    pub database_oid: i64,
    pub server_epoch: ServerEpoch,
}

pub trait SourceError: std::error::Error + Send + Sync + 'static {
    /// Whether waiting will not help.
    fn is_misconfiguration(&self) -> bool;
}

/// One pipeline's access to the log. A call of one kind never waits for one of the other.
pub trait LogReader: Send + Sync + 'static {
    type Error: SourceError;

    fn poll_log(&self, request: &PollRequest) -> impl Future<Output = Result<PollResponse, Self::Error>> + Send;

    fn find_gap_writers(&self, request: &GapRequest) -> impl Future<Output = Result<GapResponse, Self::Error>> + Send;

    /// Closes its connection until the next poll.
    fn disconnect(&self);
}

/// One coordinator's access to its leases. A call of one kind never waits for one of the other.
pub trait LeaseStore: Send + Sync + 'static {
    type Error: SourceError;

    /// `reader_state` says which reader is in use and why, for `status`. A heartbeat also returns
    /// the shard's identity.
    fn execute_request(
        &self,
        request: LeaseRequest,
        reader_state: String,
    ) -> impl Future<Output = Result<(LeaseResponse, Option<ShardIdentity>), Self::Error>> + Send;

    /// Returns a response per entry, in order, and one of the errors of those that have none.
    fn store_progress(
        &self,
        entries: Vec<Arc<Progress>>,
    ) -> impl Future<Output = (Vec<Option<ProgressResponse>>, Option<Self::Error>)> + Send;
}
