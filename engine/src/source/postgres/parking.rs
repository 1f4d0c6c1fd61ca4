//! Parks, claims and removes events. Only a partition's owner does so, under its cursor's row lock.

use foldhash::HashMap;
use sqlx::postgres::PgRow;
use sqlx::{PgConnection, Row};

use super::SUBSCRIPTION;
use super::decode::decode_row;
use super::error::Result;
use crate::core::delivery::{Rejection, RejectionScope};
use crate::core::event::{OVERHEAD_BYTES, OrderingKeyHash, PartitionId};
use crate::core::memory_budget::MemoryBudget;
use crate::core::parking::{ClaimedEvent, ParkRequest, RetryOutcome};
use crate::core::retry_policy::DEAD_LETTER_ATTEMPTS;

pub async fn park_events(
    database: &mut PgConnection,
    partition: PartitionId,
    request: &ParkRequest,
    blocked_key_count: usize,
) -> Result<()> {
    record_rejections(database, partition, &request.rejections, blocked_key_count).await?;
    sqlx::query("SELECT outbox.park_events($1, $2, $3, $4, $5)")
        .bind(SUBSCRIPTION)
        .bind(partition)
        .bind(request.events.iter().map(|event| event.position).collect::<Vec<_>>())
        .bind(request.events.iter().map(|event| event.blocked_hash.0).collect::<Vec<_>>())
        .bind(request.events.iter().map(|event| event.key_hash.0).collect::<Vec<_>>())
        .execute(database)
        .await?;
    Ok(())
}

/// A queue whose first event has failed gives only that, and the rest once it is delivered.
pub async fn claim_events(
    database: &mut PgConnection,
    partition: PartitionId,
    budget: &MemoryBudget,
) -> Result<Vec<ClaimedEvent>> {
    let max_bytes = budget.available_claim_bytes().max(1);
    let claim = sqlx::query(
        "SELECT queue_index, id, created_at, topic, key, key_bytes, payload, payload_bytes, headers, blocked_hash, attempts, reason
         FROM (
             SELECT *, sum(outbox.get_event_size(topic, key, key_bytes, payload, payload_bytes, headers))
                 OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS preceding_bytes
             FROM (
                 SELECT b.blocked_hash, attempts, CASE WHEN attempts > 0 THEN reason ELSE '' END AS reason, e.*
                 FROM (SELECT * FROM outbox.blocked_keys
                       WHERE (subscription, partition) = ($1, $2) AND retry_at <= now() ORDER BY retry_at) b,
                 LATERAL (SELECT queue_index, id, created_at, topic, key, key_bytes, payload, payload_bytes, headers::text
                          FROM outbox.parked p WHERE (p.subscription, p.partition, p.blocked_hash) = ($1, $2, b.blocked_hash)
                          ORDER BY queue_index LIMIT CASE WHEN attempts > 0 THEN 1 ELSE $3 END) e
                 LIMIT $3) due) sized
         WHERE coalesce(preceding_bytes, 0) < $4
         ORDER BY blocked_hash, queue_index",
    )
    .bind(SUBSCRIPTION)
    .bind(partition)
    .bind((max_bytes / OVERHEAD_BYTES + 1) as i32)
    .bind(max_bytes as i64);
    let parse_row = |row: PgRow| {
        let (event, blocked_hash) = (decode_row(&row, budget)?, OrderingKeyHash(row.try_get(9)?));
        Ok(ClaimedEvent { event, blocked_hash, attempts: row.try_get(10)?, reason: row.try_get(11)? })
    };
    claim.fetch_all(database).await?.into_iter().map(parse_row).collect()
}

/// Returns the keys and topics that have no parked event left, and are no longer blocked.
pub async fn finish_retry(
    database: &mut PgConnection,
    partition: PartitionId,
    outcome: &RetryOutcome,
    blocked_key_count: usize,
) -> Result<Vec<OrderingKeyHash>> {
    let (hashes, indexes): (Vec<_>, Vec<_>) = outcome.delivered.iter().map(|&(hash, index)| (hash.0, index)).unzip();
    let delete_delivered = sqlx::query(
        "WITH deleted AS (
             DELETE FROM outbox.parked WHERE ctid = ANY (ARRAY(
                 SELECT (SELECT ctid FROM outbox.parked p
                         WHERE (subscription, partition, p.blocked_hash, p.queue_index) = ($1, $2, d.blocked_hash, d.queue_index))
                 FROM unnest($3::bigint[], $4::bigint[]) d (blocked_hash, queue_index))))
         UPDATE outbox.blocked_keys SET attempts = 0
         WHERE (subscription, partition) = ($1, $2) AND blocked_hash = ANY ($3) AND attempts > 0",
    );
    delete_delivered.bind(SUBSCRIPTION).bind(partition).bind(hashes).bind(indexes).execute(&mut *database).await?;
    if !outcome.separated_keys.is_empty() {
        let (topics, keys): (Vec<_>, Vec<_>) =
            outcome.separated_keys.iter().map(|(topic, key)| (topic.0, key.0)).unzip();
        let separate_keys = sqlx::query(
            "UPDATE outbox.parked SET blocked_hash = key_hash
             WHERE (subscription, partition) = ($1, $2) AND blocked_hash = ANY ($3) AND key_hash = ANY ($4)",
        );
        separate_keys.bind(SUBSCRIPTION).bind(partition).bind(topics).bind(keys).execute(&mut *database).await?;
    }
    record_rejections(database, partition, &outcome.rejections, blocked_key_count).await?;
    let unblock = sqlx::query_scalar(
        "DELETE FROM outbox.blocked_keys b WHERE (subscription, partition) = ($1, $2) AND retry_at <= now()
           AND (SELECT min(queue_index) FROM outbox.parked p
                WHERE (p.subscription, p.partition, p.blocked_hash) = ($1, $2, b.blocked_hash)) IS NULL
         RETURNING blocked_hash",
    );
    Ok(unblock.bind(SUBSCRIPTION).bind(partition).fetch_all(database).await?.into_iter().map(OrderingKeyHash).collect())
}

async fn record_rejections(
    database: &mut PgConnection,
    partition: PartitionId,
    rejections: &HashMap<OrderingKeyHash, Rejection>,
    blocked_key_count: usize,
) -> Result<()> {
    if rejections.is_empty() {
        return Ok(());
    }
    let (hashes, reasons): (Vec<_>, Vec<_>) =
        rejections.iter().map(|(hash, rejection)| (hash.0, rejection.reason())).unzip();
    // A rejection of its topic must not bring a key's event to the dead-letter topic.
    let capped =
        rejections.iter().filter(|(hash, rejection)| !hash.is_topic() && rejection.scope == RejectionScope::Topic);
    let capped_hashes: Vec<_> = capped.map(|(hash, _)| hash.0).collect();
    sqlx::query(
        "INSERT INTO outbox.blocked_keys AS b (subscription, partition, blocked_hash, reason, retry_at)
         SELECT $1, $2, *, now() + outbox.get_retry_delay(blocked_hash, 0, $5)
         FROM unnest($3::bigint[], $4::text[]) r (blocked_hash, reason)
         ON CONFLICT (subscription, partition, blocked_hash) DO UPDATE
         SET reason = excluded.reason,
             attempts = least(b.attempts + 1::bigint, CASE WHEN b.blocked_hash = ANY ($6) THEN $7 - 1 ELSE 2147483647 END),
             retry_at = now() + outbox.get_retry_delay(b.blocked_hash, b.attempts, $5)",
    )
    .bind(SUBSCRIPTION)
    .bind(partition)
    .bind(hashes)
    .bind(reasons)
    .bind(blocked_key_count as i64)
    .bind(capped_hashes)
    .bind(DEAD_LETTER_ATTEMPTS)
    .execute(database)
    .await?;
    Ok(())
}
