//! Renews, acquires and releases one coordinator's leases.

use std::sync::Arc;

use sqlx::PgConnection;
use tokio::sync::Mutex;

use super::connection::{Connection, QUERY_TIMEOUT, TransactionKind};
use super::error::{Error, Result};
use super::multirange::parse_multirange;
use super::poll::PostgresReader;
use super::{Address, SUBSCRIPTION, progress};
use crate::core::assignment::{LeaseEpoch, LeaseRecord, Membership, OwnerId};
use crate::core::cursor::END;
use crate::core::event::{OrderingKeyHash, PartitionId, Position};
use crate::core::leases::{
    AcquiredLease, HeartbeatResponse, LEASE_DURATION, LeaseRequest, LeaseResponse, RENEWAL_INTERVAL,
};
use crate::core::messages::{Progress, ProgressResponse, StoredCursor};
use crate::core::partition_reader::ReplayFilter;
use crate::core::snapshot::ServerEpoch;
use crate::source::{LeaseStore, ShardIdentity};

pub struct PostgresLeaseStore {
    address: Address,
    owner: OwnerId,
    relay_name: String,
    lease_connection: Mutex<Connection>,
    /// The readers' gap queries share it, since they are rare, and polls continue without them.
    progress_connection: Arc<Mutex<Connection>>,
}

#[derive(sqlx::FromRow)]
struct HeartbeatRow {
    #[sqlx(flatten)]
    identity: ShardIdentity,
    is_paused: bool,
    is_repartitioning: bool,
    eligible_owners: Vec<OwnerId>,
    partitions: Vec<PartitionId>,
    lease_epochs: Vec<LeaseEpoch>,
    owners: Vec<Option<OwnerId>>,
    retry_due_partitions: Vec<PartitionId>,
    inconsistent_partitions: Vec<PartitionId>,
}

#[derive(sqlx::FromRow)]
struct AcquiredRow {
    partition: PartitionId,
    lease_epoch: LeaseEpoch,
    pending: String,
    replay: String,
    replay_topic: Option<String>,
    replay_key: Option<Vec<u8>>,
    blocked_hashes: Vec<i64>,
    last_position: Position,
}

impl PostgresLeaseStore {
    pub fn new(address: Address, owner: OwnerId, relay_name: String) -> Self {
        let lease_connection = Mutex::new(Connection::new(address.clone()));
        let progress_connection = Arc::new(Mutex::new(Connection::new(address.clone())));
        Self { address, owner, relay_name, lease_connection, progress_connection }
    }

    pub fn create_reader(&self) -> PostgresReader {
        PostgresReader::new(self.address.clone(), self.progress_connection.clone())
    }

    async fn send_heartbeat(
        &self,
        database: &mut PgConnection,
        is_ineligible: bool,
        reader_state: String,
    ) -> Result<(LeaseResponse, Option<ShardIdentity>)> {
        let row: HeartbeatRow =
            sqlx::query_as("SELECT * FROM outbox.heartbeat($1, $2, $3, $4, $5, $6, $7) WHERE outbox_id IS NOT NULL")
                .bind(SUBSCRIPTION)
                .bind(self.owner)
                .bind(&self.relay_name)
                .bind(reader_state)
                .bind(is_ineligible)
                .bind(LEASE_DURATION)
                .bind(RENEWAL_INTERVAL)
                .fetch_optional(database)
                .await?
                .ok_or(Error::NotInstalled)?;
        let leases = row.partitions.into_iter().zip(row.lease_epochs).zip(row.owners);
        let leases = leases.map(|((partition, lease_epoch), owner)| LeaseRecord { partition, lease_epoch, owner });
        let response = HeartbeatResponse {
            server_epoch: row.identity.server_epoch,
            membership: Membership {
                leases: leases.collect(),
                eligible_owners: row.eligible_owners,
                is_paused: row.is_paused,
            },
            is_repartitioning: row.is_repartitioning,
            retry_due_partitions: row.retry_due_partitions,
            inconsistent_partitions: row.inconsistent_partitions,
        };
        Ok((LeaseResponse::Heartbeat(response), Some(row.identity)))
    }

    async fn acquire_leases(
        &self,
        database: &mut PgConnection,
        server_epoch: ServerEpoch,
        candidates: Vec<PartitionId>,
        max_count: usize,
    ) -> Result<LeaseResponse> {
        let rows: Vec<AcquiredRow> = sqlx::query_as("SELECT * FROM outbox.acquire_leases($1, $2, $3, $4, $5)")
            .bind(SUBSCRIPTION)
            .bind(self.owner)
            .bind(server_epoch)
            .bind(candidates)
            .bind(max_count as i32)
            .fetch_all(database)
            .await?;
        let parse_row = |row: AcquiredRow| {
            let stored = StoredCursor {
                pending: parse_multirange(&row.pending).filter(|pending| pending.contains(&(END - 1)))?,
                blocked_hashes: row.blocked_hashes.into_iter().map(OrderingKeyHash).collect(),
                replay: ReplayFilter {
                    positions: parse_multirange(&row.replay)?,
                    topic: row.replay_topic,
                    key: row.replay_key,
                },
            };
            Some(AcquiredLease {
                partition: row.partition,
                lease_epoch: row.lease_epoch,
                stored,
                last_position: row.last_position,
            })
        };
        rows.into_iter()
            .map(parse_row)
            .collect::<Option<_>>()
            .map(LeaseResponse::Acquired)
            .ok_or(Error::Decode("a cursor"))
    }

    /// Without `partitions`, it releases all and deletes the coordinator's row. Locked rows are skipped.
    async fn release_leases(
        &self,
        database: &mut PgConnection,
        partitions: Option<Vec<PartitionId>>,
    ) -> Result<LeaseResponse> {
        let release = sqlx::query(
            "WITH departed AS (
                 DELETE FROM outbox.relays WHERE $2::integer[] IS NULL
                   AND ctid = ANY (ARRAY(SELECT ctid FROM outbox.relays WHERE owner = $1 FOR UPDATE SKIP LOCKED)))
             UPDATE outbox.cursors SET owner = NULL WHERE (subscription, partition) IN (
                 SELECT subscription, partition FROM outbox.cursors
                 WHERE owner = $1 AND ($2 IS NULL OR partition = ANY ($2)) FOR UPDATE SKIP LOCKED)",
        );
        release.bind(self.owner).bind(partitions).execute(database).await?;
        Ok(LeaseResponse::Released)
    }
}

impl LeaseStore for PostgresLeaseStore {
    type Error = Error;

    async fn execute_request(
        &self,
        request: LeaseRequest,
        reader_state: String,
    ) -> Result<(LeaseResponse, Option<ShardIdentity>)> {
        let is_heartbeat = matches!(request, LeaseRequest::Heartbeat { .. });
        let kind = if is_heartbeat { TransactionKind::SingleCall } else { TransactionKind::Routine };
        let execute = async move |database: &mut PgConnection| {
            let response = match request {
                LeaseRequest::Heartbeat { is_ineligible } => {
                    return self.send_heartbeat(database, is_ineligible, reader_state).await;
                }
                LeaseRequest::Acquire { server_epoch, candidates, max_count } => {
                    self.acquire_leases(database, server_epoch, candidates, max_count).await?
                }
                LeaseRequest::Release { partitions } => self.release_leases(database, Some(partitions)).await?,
                LeaseRequest::Leave => self.release_leases(database, None).await?,
            };
            Ok((response, None))
        };
        self.lease_connection.lock().await.run_transaction(kind, QUERY_TIMEOUT, execute).await
    }

    async fn store_progress(&self, entries: Vec<Arc<Progress>>) -> (Vec<Option<ProgressResponse>>, Option<Error>) {
        progress::store_progress(&mut *self.progress_connection.lock().await, self.owner, &entries).await
    }
}
