//! Retention and repartitioning. Each step is a transaction of its own, so that no writer meets a
//! lock that an earlier step still holds, and no step fills the server's lock table.

use std::time::Duration;

use super::connection::{BULK_TIMEOUT, COMMAND_TIMEOUT, Connection, QUERY_TIMEOUT};
use super::error::Result;

#[derive(Debug, sqlx::FromRow)]
pub struct RepartitionStep {
    /// What the step did, or waits for.
    pub state: String,
    pub is_waiting: bool,
}

pub async fn rotate_staging(connection: &mut Connection, retention: Duration) -> Result<()> {
    connection.fetch_one(BULK_TIMEOUT, sqlx::query_as("SELECT outbox.rotate_staging($1)").bind(retention)).await
}

/// Truncates what is delivered and older than `retention`, and switches the segment when it is due.
pub async fn enforce_retention(connection: &mut Connection, retention: Duration) -> Result<()> {
    let find_expired = sqlx::query_as(
        "WITH departed AS (DELETE FROM outbox.relays WHERE ctid = ANY (ARRAY(
             SELECT ctid FROM outbox.relays WHERE expires_at < now() - interval '1 minute' FOR UPDATE SKIP LOCKED)))
         SELECT * FROM outbox.get_expired_leaves($1)",
    );
    for (segment, partition) in connection.fetch_all::<(i32, i32)>(QUERY_TIMEOUT, find_expired.bind(retention)).await? {
        let truncate = sqlx::query_as("SELECT outbox.truncate_leaf($1, $2, $3)").bind(segment).bind(partition);
        connection.fetch_one::<()>(BULK_TIMEOUT, truncate.bind(retention)).await?;
    }
    while connection
        .fetch_one::<(bool,)>(BULK_TIMEOUT, sqlx::query_as("SELECT outbox.drop_retired_partitions()"))
        .await?
        .0
    {}
    connection.fetch_one(BULK_TIMEOUT, sqlx::query_as("SELECT outbox.rotate_log($1)").bind(retention)).await
}

/// Does nothing if another repartitioning is under way.
pub async fn start_repartition(connection: &mut Connection, partition_count: u16) -> Result<()> {
    let start = sqlx::query_as("SELECT outbox.start_repartition($1)").bind(i32::from(partition_count));
    connection.fetch_one(BULK_TIMEOUT, start).await
}

/// Makes one step. `None` if no repartitioning is under way.
pub async fn advance_repartition(connection: &mut Connection) -> Result<Option<RepartitionStep>> {
    let advance = sqlx::query_as("SELECT * FROM outbox.advance_repartition() WHERE state IS NOT NULL");
    Ok(connection.fetch_all(COMMAND_TIMEOUT, advance).await?.pop())
}

/// Makes all steps that need no waiting.
pub async fn advance_repartition_fully(connection: &mut Connection) -> Result<()> {
    while advance_repartition(connection).await?.is_some_and(|step| !step.is_waiting) {}
    Ok(())
}
