//! Writes events in the application's own transaction.

use std::collections::BTreeMap;

use serde::Serialize;
use sqlx::PgTransaction;
use sqlx::types::Json;
use uuid::Uuid;

/// An event to write. Each constructor gives it exactly one payload.
///
/// ```
/// use outbox_relay::Event;
///
/// let paid = Event::json("orders", &serde_json::json!({ "status": "paid" }))?.key("42");
/// assert_eq!(paid, Event::text("orders", r#"{"status":"paid"}"#).key("42"));
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "an event does nothing until it is written"]
pub struct Event {
    id: Option<Uuid>,
    topic: String,
    key: Option<String>,
    key_bytes: Option<Vec<u8>>,
    text: Option<String>,
    bytes: Option<Vec<u8>>,
    headers: BTreeMap<String, String>,
}

impl Event {
    /// An event whose payload is text, sent as it is.
    pub fn text(topic: impl Into<String>, payload: impl Into<String>) -> Self {
        Self { text: Some(payload.into()), ..Self::tombstone(topic) }
    }

    /// An event whose payload is `payload` as JSON.
    pub fn json(topic: impl Into<String>, payload: &impl Serialize) -> serde_json::Result<Self> {
        Ok(Self::text(topic, serde_json::to_string(payload)?))
    }

    /// An event whose payload is binary, such as Avro or Protobuf.
    pub fn bytes(topic: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self { bytes: Some(payload.into()), ..Self::tombstone(topic) }
    }

    /// An event with a null value, which deletes its key from a compacted topic.
    pub fn tombstone(topic: impl Into<String>) -> Self {
        Self {
            id: None,
            topic: topic.into(),
            key: None,
            key_bytes: None,
            text: None,
            bytes: None,
            headers: BTreeMap::new(),
        }
    }

    /// Sets the key. Events of one topic and key are delivered in commit order, and those without a key in any order.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), key_bytes: None, ..self }
    }

    /// Sets a binary key, instead of a text one.
    pub fn key_bytes(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: None, key_bytes: Some(key.into()), ..self }
    }

    /// Sets the id. Otherwise each write generates a random one.
    pub fn id(self, id: Uuid) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Sets a header, such as `traceparent`. The name `id` is reserved, and fails the write.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    fn get_or_generate_id(&self) -> Uuid {
        self.id.unwrap_or_else(Uuid::new_v4)
    }

    fn is_tombstone(&self) -> bool {
        self.text.is_none() && self.bytes.is_none()
    }

    fn get_headers_json(&self) -> Option<Json<&BTreeMap<String, String>>> {
        (!self.headers.is_empty()).then_some(Json(&self.headers))
    }
}

/// Writes an event, which is delivered if `transaction` commits, and returns its id.
///
/// It is ordered at the commit, so it may be written before or after the aggregate's update.
///
/// ```no_run
/// use outbox_relay::Event;
///
/// # async fn example(pool: sqlx::PgPool) -> sqlx::Result<()> {
/// let mut transaction = pool.begin().await?;
/// sqlx::query("UPDATE orders SET status = 'paid' WHERE id = 42").execute(&mut *transaction).await?;
/// let event = Event::text("orders", r#"{"status": "paid"}"#).key("42").header("type", "OrderPaid");
/// outbox_relay::write(&mut transaction, &event).await?;
/// transaction.commit().await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// The outbox refuses an invalid event, such as one with an empty topic, with a check violation.
pub async fn write(transaction: &mut PgTransaction<'_>, event: &Event) -> sqlx::Result<Uuid> {
    const INSERT: &str = "INSERT INTO outbox.events (id, topic, key, payload, payload_bytes, tombstone, headers, key_bytes) \
                          VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
    let id = event.get_or_generate_id();
    sqlx::query(INSERT)
        .bind(id)
        .bind(&event.topic)
        .bind(&event.key)
        .bind(&event.text)
        .bind(&event.bytes)
        .bind(event.is_tombstone())
        .bind(event.get_headers_json())
        .bind(&event.key_bytes)
        .execute(&mut **transaction)
        .await?;
    Ok(id)
}

/// As [`write()`], for many events in one statement. They keep their order, and so do the returned ids.
///
/// ```no_run
/// use outbox_relay::Event;
///
/// # async fn example(mut transaction: sqlx::PgTransaction<'_>) -> sqlx::Result<()> {
/// let events = ["placed", "paid", "shipped"].map(|status| Event::text("orders", status).key("42"));
/// let ids = outbox_relay::write_all(&mut transaction, &events).await?;
/// assert_eq!(ids.len(), 3);
/// # Ok(()) }
/// ```
pub async fn write_all(transaction: &mut PgTransaction<'_>, events: &[Event]) -> sqlx::Result<Vec<Uuid>> {
    const INSERT: &str = "INSERT INTO outbox.events (id, topic, key, payload, payload_bytes, tombstone, headers, key_bytes) \
                          SELECT id, topic, key, payload, bytes, tombstone, headers, key_bytes \
                          FROM unnest($1, $2, $3, $4, $5, $6, $7, $8) WITH ORDINALITY \
                              AS event (id, topic, key, payload, bytes, tombstone, headers, key_bytes, ordinal) \
                          ORDER BY ordinal";
    fn collect_column<'a, T>(events: &'a [Event], get_field: impl Fn(&'a Event) -> T) -> Vec<T> {
        events.iter().map(get_field).collect()
    }
    let ids = collect_column(events, Event::get_or_generate_id);
    sqlx::query(INSERT)
        .bind(&ids)
        .bind(collect_column(events, |event| event.topic.as_str()))
        .bind(collect_column(events, |event| event.key.as_deref()))
        .bind(collect_column(events, |event| event.text.as_deref()))
        .bind(collect_column(events, |event| event.bytes.as_deref()))
        .bind(collect_column(events, Event::is_tombstone))
        .bind(collect_column(events, Event::get_headers_json))
        .bind(collect_column(events, |event| event.key_bytes.as_deref()))
        .execute(&mut **transaction)
        .await?;
    Ok(ids)
}
