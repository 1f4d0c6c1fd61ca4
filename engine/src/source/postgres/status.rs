//! What an operator sees of a shard, and does to it as a whole.

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::SUBSCRIPTION;
use super::connection::{BULK_TIMEOUT, COMMAND_TIMEOUT, Connection, QUERY_TIMEOUT};
use super::error::Result;
use crate::core::event::PartitionId;

/// Each partition takes five locks until the end of the transaction.
const PARTITIONS_PER_QUERY: usize = 32;

#[derive(Clone, Debug, Serialize, sqlx::FromRow)]
pub struct PartitionStatus {
    pub partition: PartitionId,
    pub owner: Option<String>,
    /// Positions allocated so far, those of failed commits included.
    pub written: i64,
    pub backlog: i64,
    pub oldest_seconds: Option<f64>,
    pub parked: i64,
    /// False while it waits for `migrate` to repair it.
    pub in_step: bool,
}

#[derive(Clone, Debug, Serialize, sqlx::FromRow)]
pub struct RelayStatus {
    pub name: String,
    pub reader: String,
}

#[derive(Clone, Copy, Debug, Serialize, sqlx::FromRow)]
pub struct ShardState {
    pub paused: bool,
    pub repartitioning: bool,
    /// Of the newest layout.
    pub partition_count: i32,
    pub leased: i64,
}

#[derive(Clone, Debug, Serialize)]
pub struct ShardStatus {
    #[serde(flatten)]
    pub state: ShardState,
    pub relays: Vec<RelayStatus>,
    pub partitions: Vec<PartitionStatus>,
}

impl ShardStatus {
    /// The age of the oldest undelivered event; zero if there is none.
    pub fn get_oldest_seconds(&self) -> f64 {
        self.partitions.iter().filter_map(|partition| partition.oldest_seconds).fold(0.0, f64::max)
    }

    pub fn sum_partitions(&self, get_field: impl Fn(&PartitionStatus) -> i64) -> i64 {
        self.partitions.iter().map(get_field).sum()
    }

    /// Leaves out those that cannot have an owner: stopped ones, and those of a layout that waits
    /// for an earlier one.
    pub fn count_unowned(&self) -> i64 {
        let current_layout = self.partitions.first().map(|first| first.partition / 1000);
        self.sum_partitions(|p| (p.owner.is_none() && p.in_step && Some(p.partition / 1000) == current_layout).into())
    }
}

pub async fn get_shard_state(connection: &mut Connection) -> Result<ShardState> {
    let state = sqlx::query_as(
        "SELECT paused, outbox.is_repartitioning() AS repartitioning,
                (SELECT partition_count FROM outbox.segments ORDER BY first_partition DESC LIMIT 1),
                (SELECT count(*) FROM outbox.cursors JOIN outbox.live_relays USING (subscription, owner)
                 WHERE subscription = $1) AS leased
         FROM outbox.subscriptions WHERE subscription = $1",
    );
    connection.fetch_one(QUERY_TIMEOUT, state.bind(SUBSCRIPTION)).await
}

pub async fn collect_status(connection: &mut Connection) -> Result<ShardStatus> {
    let state = get_shard_state(connection).await?;
    let relays = sqlx::query_as(
        "SELECT name, reader FROM outbox.live_relays
         WHERE subscription = $1 AND (NOT is_ineligible OR owner IN (SELECT owner FROM outbox.cursors)) ORDER BY name",
    );
    let relays = connection.fetch_all(QUERY_TIMEOUT, relays.bind(SUBSCRIPTION)).await?;
    let ids = sqlx::query_as("SELECT ARRAY(SELECT partition FROM outbox.cursors WHERE subscription = $1 ORDER BY 1)");
    let (ids,): (Vec<PartitionId>,) = connection.fetch_one(QUERY_TIMEOUT, ids.bind(SUBSCRIPTION)).await?;
    let mut partitions = Vec::new();
    for chunk in ids.chunks(PARTITIONS_PER_QUERY) {
        let status = sqlx::query_as("SELECT * FROM outbox.get_partition_status($1, $2)").bind(SUBSCRIPTION).bind(chunk);
        partitions.extend(connection.fetch_all(BULK_TIMEOUT, status).await?);
    }
    Ok(ShardStatus { state, relays, partitions })
}

pub async fn set_paused(connection: &mut Connection, is_paused: bool) -> Result<()> {
    let update = sqlx::query_as("UPDATE outbox.subscriptions SET paused = $2 WHERE subscription = $1 RETURNING 1");
    connection.fetch_one(BULK_TIMEOUT, update.bind(SUBSCRIPTION).bind(is_paused)).await
}

pub async fn get_server_time(connection: &mut Connection) -> Result<DateTime<Utc>> {
    connection.fetch_one(QUERY_TIMEOUT, sqlx::query_as("SELECT now()")).await.map(|(now,)| now)
}

/// Returns how many events will be sent again.
pub async fn replay_events(
    connection: &mut Connection,
    since: DateTime<Utc>,
    topic: Option<&str>,
    key: Option<&str>,
    is_dry_run: bool,
) -> Result<i64> {
    let replay = sqlx::query_as("SELECT outbox.replay($1, $2, $3, $4, $5)").bind(SUBSCRIPTION).bind(since);
    connection.fetch_one(COMMAND_TIMEOUT, replay.bind(topic).bind(key).bind(is_dry_run)).await.map(|(count,)| count)
}
