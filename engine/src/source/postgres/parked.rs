//! What an operator sees of parked events, and does to them. Sending is left to the owning relay.

use chrono::{DateTime, Utc};
use serde::Serialize;
use uuid::Uuid;

use super::SUBSCRIPTION;
use super::connection::{BULK_TIMEOUT, COMMAND_TIMEOUT, Connection};
use super::error::Result;

#[derive(Clone, Debug, Serialize, sqlx::FromRow)]
pub struct ParkedEvent {
    pub id: Uuid,
    pub topic: String,
    /// Bytes come in PostgreSQL's hex form.
    pub key: Option<String>,
    pub reason: String,
    pub attempts: i32,
    /// How many events wait behind this one.
    pub behind: i64,
    pub whole_topic: bool,
    pub parked_at: DateTime<Utc>,
    pub retry_at: DateTime<Utc>,
}

#[derive(Debug, sqlx::FromRow)]
pub struct ParkedDetail {
    #[sqlx(flatten)]
    pub event: ParkedEvent,
    pub ahead: i64,
    pub headers: Option<String>,
    /// Bytes come in PostgreSQL's hex form.
    pub payload: Option<String>,
}

/// Which parked events a command is about. One of the two is set.
#[derive(Clone, Debug)]
pub struct Selection {
    pub id: Option<Uuid>,
    pub topic: Option<String>,
}

/// The first event of each queue: whole topics first, then the longest parked.
pub async fn list_parked(connection: &mut Connection, topic: Option<&str>, limit: u32) -> Result<Vec<ParkedEvent>> {
    let list = sqlx::query_as(
        "SELECT *, (SELECT count(*) - 1 FROM outbox.parked p
                    WHERE (p.subscription, p.partition, p.blocked_hash) = ($1, first.partition, first.blocked_hash)) AS behind
         FROM (SELECT * FROM outbox.blocked_keys b, LATERAL (
                   SELECT id, topic, coalesce(key, key_bytes::text) AS key, parked_at FROM outbox.parked p
                   WHERE (p.subscription, p.partition, p.blocked_hash) = ($1, b.partition, b.blocked_hash)
                   ORDER BY queue_index LIMIT 1) p
               WHERE subscription = $1 AND ($2::text IS NULL OR topic = $2)
               ORDER BY whole_topic DESC, parked_at, id LIMIT $3) first",
    );
    connection.fetch_all(BULK_TIMEOUT, list.bind(SUBSCRIPTION).bind(topic).bind(i64::from(limit))).await
}

pub async fn find_parked(connection: &mut Connection, id: Uuid) -> Result<Vec<ParkedDetail>> {
    let find = sqlx::query_as(
        "SELECT id, topic, coalesce(key, key_bytes::text) AS key, reason, attempts, whole_topic, parked_at, retry_at,
                queue.*, headers::text, coalesce(payload, payload_bytes::text) AS payload
         FROM outbox.parked e JOIN outbox.blocked_keys USING (subscription, partition, blocked_hash), LATERAL (
             SELECT count(*) FILTER (WHERE p.queue_index < e.queue_index) AS ahead,
                    count(*) FILTER (WHERE p.queue_index > e.queue_index) AS behind
             FROM outbox.parked p WHERE (p.subscription, p.partition, p.blocked_hash) = ($1, e.partition, e.blocked_hash)) queue
         WHERE subscription = $1 AND id = $2",
    );
    connection.fetch_all(COMMAND_TIMEOUT, find.bind(SUBSCRIPTION).bind(id)).await
}

/// Makes the selected events' queues due now, and returns how many events they have.
pub async fn retry_parked(connection: &mut Connection, selection: &Selection) -> Result<i64> {
    let retry = sqlx::query_as(
        "WITH due AS (
             UPDATE outbox.blocked_keys SET retry_at = now()
             WHERE (subscription, partition, blocked_hash) IN (
                 SELECT subscription, partition, blocked_hash FROM outbox.parked WHERE subscription = $1 AND (id = $2 OR topic = $3))
             RETURNING subscription, partition, blocked_hash)
         SELECT count(*) FROM outbox.parked JOIN due USING (subscription, partition, blocked_hash)",
    );
    let retry = retry.bind(SUBSCRIPTION).bind(selection.id).bind(&selection.topic);
    connection.fetch_one(COMMAND_TIMEOUT, retry).await.map(|(count,)| count)
}

/// Moves the selected events to `outbox.discarded`. Returns how many, and how many that releases.
pub async fn discard_parked(connection: &mut Connection, selection: &Selection) -> Result<(i64, i64)> {
    let discard = sqlx::query_as(
        "WITH deleted AS (DELETE FROM outbox.parked WHERE subscription = $1 AND (id = $2 OR topic = $3) RETURNING *),
         recorded AS (
             INSERT INTO outbox.discarded (subscription, id, topic, key, key_bytes, payload, payload_bytes, headers, created_at, reason)
             SELECT subscription, id, topic, key, key_bytes, payload, payload_bytes, headers, created_at, coalesce(reason, '')
             -- A relay may have moved the event to a queue that this snapshot lacks.
             FROM deleted LEFT JOIN outbox.blocked_keys USING (subscription, partition, blocked_hash)),
         queues AS (
             SELECT partition, blocked_hash, count(*) AS deleted_count, min(queue_index) AS first_index FROM deleted GROUP BY 1, 2),
         released AS (
             UPDATE outbox.blocked_keys b SET retry_at = now(), attempts = 0
             FROM queues q, LATERAL (
                 SELECT min(queue_index) AS first_index, count(*) AS event_count FROM outbox.parked p
                 WHERE (p.subscription, p.partition, p.blocked_hash) = ($1, q.partition, q.blocked_hash)) stored
             WHERE (b.subscription, b.partition, b.blocked_hash) = ($1, q.partition, q.blocked_hash)
               AND q.first_index = stored.first_index
             RETURNING event_count - deleted_count AS released_count)
         SELECT (SELECT count(*) FROM deleted), (SELECT coalesce(sum(released_count), 0)::bigint FROM released)",
    );
    connection.fetch_one(COMMAND_TIMEOUT, discard.bind(SUBSCRIPTION).bind(selection.id).bind(&selection.topic)).await
}
