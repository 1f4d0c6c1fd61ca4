//! Stores checkpoints, each in one transaction with the changes of parked events that belong to it.

use std::collections::HashMap;
use std::sync::Arc;

use sqlx::PgConnection;

use super::connection::{BULK_TIMEOUT, Connection, QUERY_TIMEOUT, TransactionKind};
use super::error::{Error, Result};
use super::multirange::format_multirange;
use super::{SUBSCRIPTION, parking};
use crate::core::assignment::OwnerId;
use crate::core::event::PartitionId;
use crate::core::messages::{Progress, ProgressResponse};

/// Plain checkpoints share a statement. Each other entry has a transaction of its own, so that its
/// failure is no other's.
pub async fn store_progress(
    connection: &mut Connection,
    owner: OwnerId,
    entries: &[Arc<Progress>],
) -> (Vec<Option<ProgressResponse>>, Option<Error>) {
    let (with_parking, plain): (Vec<&Progress>, Vec<_>) =
        entries.iter().map(AsRef::as_ref).partition(|entry| entry.changes_parked_events() || entry.claim.is_some());
    let (mut responses, mut last_error) = (HashMap::new(), None);
    if !plain.is_empty() {
        let store = async |database: &mut PgConnection| store_checkpoints(database, owner, &plain).await;
        match connection.run_transaction(TransactionKind::Routine, QUERY_TIMEOUT, store).await {
            Ok(stored) => {
                responses.extend(stored.into_iter().map(|(partition, _)| (partition, ProgressResponse::default())))
            }
            Err(error) => last_error = Some(error),
        }
    }
    for entry in with_parking {
        // The others would only wait out the same timeout.
        if matches!(last_error, Some(Error::Timeout(_))) {
            break;
        }
        let store = async |database: &mut PgConnection| store_with_parking(database, owner, entry).await;
        match connection.run_transaction(TransactionKind::Routine, BULK_TIMEOUT, store).await {
            Ok(response) => responses.extend(response.map(|response| (entry.lease.partition, response))),
            Err(error) => last_error = Some(error),
        }
    }
    let skipped =
        entries.iter().map(|entry| entry.lease.partition).find(|partition| !responses.contains_key(partition));
    let error = last_error.or(skipped.map(Error::CursorUnavailable));
    (entries.iter().map(|entry| responses.remove(&entry.lease.partition)).collect(), error)
}

async fn store_with_parking(
    database: &mut PgConnection,
    owner: OwnerId,
    progress: &Progress,
) -> Result<Option<ProgressResponse>> {
    let Some((partition, is_new)) = store_checkpoints(database, owner, &[progress]).await?.pop() else {
        return Ok(None);
    };
    let mut response = ProgressResponse::default();
    if let Some(request) = progress.park.as_ref().filter(|_| is_new) {
        parking::park_events(database, partition, request, progress.blocked_key_count).await?;
    }
    if let Some(outcome) = progress.retry_outcome.as_ref().filter(|_| is_new) {
        response.unblocked_hashes =
            parking::finish_retry(database, partition, outcome, progress.blocked_key_count).await?;
    }
    if let Some(budget) = progress.claim.as_ref().filter(|budget| budget.available_claim_bytes() > 0) {
        response.claimed = Some(parking::claim_events(database, partition, budget).await?);
    }
    Ok(Some(response))
}

/// Returns the partitions whose lease is valid and whose row could be locked, and for each whether
/// the entry is new. The rows stay locked until the commit.
async fn store_checkpoints(
    database: &mut PgConnection,
    owner: OwnerId,
    entries: &[&Progress],
) -> Result<Vec<(PartitionId, bool)>> {
    fn collect_column<T>(entries: &[&Progress], get_field: impl Fn(&Progress) -> T) -> Vec<T> {
        entries.iter().map(|entry| get_field(entry)).collect()
    }
    let store = sqlx::query_as(
        "WITH locked AS MATERIALIZED (
             SELECT entry.*, entry.number > c.progress_number AS is_new
             FROM unnest($3::integer[], $4::bigint[], $5::bigint[], $6::bigint[], $7::text[], $8::text[], $9::boolean[])
                  entry (partition, lease_epoch, server_epoch, number, pending, coalesced_ranges, is_release)
             JOIN outbox.cursors c USING (partition, lease_epoch)
             WHERE subscription = $1 AND owner = $2 AND server_epoch = (TABLE outbox.server_epoch)
             FOR UPDATE OF c SKIP LOCKED
         ), updated AS (
             UPDATE outbox.cursors c
             SET pending = locked.pending::int8multirange, coalesced_ranges = locked.coalesced_ranges::int8multirange,
                 progress_number = number, owner = CASE WHEN NOT is_release THEN owner END
             FROM locked WHERE subscription = $1 AND c.partition = locked.partition AND is_new)
         SELECT partition, is_new FROM locked",
    )
    .bind(SUBSCRIPTION)
    .bind(owner)
    .bind(collect_column(entries, |entry| entry.lease.partition))
    .bind(collect_column(entries, |entry| entry.lease.lease_epoch))
    .bind(collect_column(entries, |entry| entry.lease.server_epoch))
    .bind(collect_column(entries, |entry| entry.number))
    .bind(collect_column(entries, |entry| format_multirange(&entry.checkpoint.pending)))
    .bind(collect_column(entries, |entry| format_multirange(&entry.checkpoint.coalesced_ranges)))
    .bind(collect_column(entries, |entry| entry.is_release));
    Ok(store.fetch_all(database).await?)
}
