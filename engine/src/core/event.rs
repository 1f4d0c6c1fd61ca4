//! An event as it travels through the relay.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use uuid::Uuid;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// An event's index in its partition's log, or a parked event's index in its queue.
pub type Position = i64;

pub type PartitionId = i32;

/// The hash of one key of a topic (even) or of a whole topic (odd).
///
/// These hashes are stored, so the function must never change. A collision only makes two keys
/// wait for each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OrderingKeyHash(pub i64);

impl OrderingKeyHash {
    pub fn is_topic(self) -> bool {
        self.0 & 1 == 1
    }
}

/// What an event costs beyond its columns. `outbox.get_event_size` uses the same value.
pub const OVERHEAD_BYTES: usize = 256;

/// An event's columns, borrowed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Columns<'a> {
    pub position: Position,
    pub id: Uuid,
    /// Microseconds since the Unix epoch.
    pub created_at: i64,
    pub topic: &'a str,
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub payload: Option<&'a [u8]>,
    /// A JSON object.
    pub headers: Option<&'a [u8]>,
}

/// An event whose columns lie in a buffer that it may share with the other events of one read.
#[derive(Clone, Debug)]
pub struct Event {
    pub position: Position,
    pub id: Uuid,
    /// Microseconds since the Unix epoch.
    pub created_at: i64,
    pub key_hash: OrderingKeyHash,
    buffer: Bytes,
    topic: Range<u32>,
    key: Option<Range<u32>>,
    payload: Option<Range<u32>>,
    headers: Option<Range<u32>>,
}

pub type Header<'a> = (Cow<'a, str>, Option<Cow<'a, str>>);

impl Event {
    /// The slices in `columns` must be parts of `buffer`.
    pub fn from_shared_buffer(buffer: &Bytes, columns: Columns<'_>) -> Self {
        let get_span = |part: &[u8]| {
            let start = part.as_ptr().addr() - buffer.as_ptr().addr();
            start as u32..(start + part.len()) as u32
        };
        // An event without a key has no order, so its id serves as a key of its own.
        let key = columns.key.unwrap_or(columns.id.as_bytes());
        let hash = xxh3_64_with_seed(key, xxh3_64(columns.topic.as_bytes()));
        Self {
            position: columns.position,
            id: columns.id,
            created_at: columns.created_at,
            key_hash: OrderingKeyHash(hash as i64 & !1),
            buffer: buffer.clone(),
            topic: get_span(columns.topic.as_bytes()),
            key: columns.key.map(get_span),
            payload: columns.payload.map(get_span),
            headers: columns.headers.map(get_span),
        }
    }

    /// Copies `columns` into a new buffer, which `wrap_buffer` may charge to a budget.
    pub fn from_columns(columns: Columns<'_>, wrap_buffer: impl FnOnce(Vec<u8>) -> Bytes) -> Self {
        let parts = [Some(columns.topic.as_bytes()), columns.key, columns.payload, columns.headers];
        let buffer = wrap_buffer(parts.map(Option::unwrap_or_default).concat());
        let mut rest = &buffer[..];
        let [topic, key, payload, headers] = parts.map(|part| rest.split_off(..part?.len()));
        let topic = topic.and_then(|topic| str::from_utf8(topic).ok()).expect("a copy of a str");
        Self::from_shared_buffer(&buffer, Columns { topic, key, payload, headers, ..columns })
    }

    /// Moves the columns to a buffer of their own, so that the shared one can be freed.
    pub fn compact_buffer(&mut self, wrap_buffer: impl FnOnce(Vec<u8>) -> Bytes) {
        *self = Self { key_hash: self.key_hash, ..Self::from_columns(self.columns(), wrap_buffer) };
    }

    pub fn columns(&self) -> Columns<'_> {
        Columns {
            position: self.position,
            id: self.id,
            created_at: self.created_at,
            topic: self.topic(),
            key: self.key(),
            payload: self.payload(),
            headers: self.get_optional(&self.headers),
        }
    }

    pub fn topic(&self) -> &str {
        str::from_utf8(self.get_slice(&self.topic)).expect("made from a str")
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.get_optional(&self.key)
    }

    pub fn payload(&self) -> Option<&[u8]> {
        self.get_optional(&self.payload)
    }

    /// A string goes without its quotes, null as no value, and any other value as its JSON text.
    pub fn parse_headers(&self) -> serde_json::Result<Vec<Header<'_>>> {
        let Some(json) = self.get_optional(&self.headers) else { return Ok(Vec::new()) };
        serde_json::Deserializer::from_slice(json).deserialize_map(HeaderVisitor)
    }

    pub fn topic_hash(&self) -> OrderingKeyHash {
        OrderingKeyHash(xxh3_64(self.get_slice(&self.topic)) as i64 | 1)
    }

    /// The length of the columns, plus [`OVERHEAD_BYTES`].
    pub fn size_bytes(&self) -> usize {
        let optional = [&self.key, &self.payload, &self.headers].into_iter().flatten();
        OVERHEAD_BYTES + self.topic.len() + optional.map(ExactSizeIterator::len).sum::<usize>()
    }

    /// This event, addressed to a dead-letter topic. It keeps its order among its key's events.
    pub fn to_dead_letter(&self, topic: &str, reason: &str, wrap_buffer: impl FnOnce(Vec<u8>) -> Bytes) -> Self {
        let mut headers: BTreeMap<_, _> = self.parse_headers().unwrap_or_default().into_iter().collect();
        headers.insert("outbox-topic".into(), Some(self.topic().into()));
        headers.insert("outbox-reason".into(), Some(reason.into()));
        let headers = serde_json::to_vec(&headers).expect("a map of strings");
        let columns = Columns { topic, headers: Some(&headers), ..self.columns() };
        Self { key_hash: self.key_hash, ..Self::from_columns(columns, wrap_buffer) }
    }

    fn get_optional(&self, span: &Option<Range<u32>>) -> Option<&[u8]> {
        span.as_ref().map(|span| self.get_slice(span))
    }

    fn get_slice(&self, span: &Range<u32>) -> &[u8] {
        &self.buffer[span.start as usize..span.end as usize]
    }
}

/// Borrowed unless it has escapes.
#[derive(Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

struct HeaderVisitor;

impl<'a> Visitor<'a> for HeaderVisitor {
    type Value = Vec<Header<'a>>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut headers = Vec::new();
        while let Some((JsonString(name), value)) = object.next_entry::<_, &RawValue>()? {
            let value = match value.get() {
                "null" => None,
                json if json.starts_with('"') => {
                    Some(serde_json::from_str::<JsonString>(json).map_err(A::Error::custom)?.0)
                }
                json => Some(json.into()),
            };
            headers.push((name, value));
        }
        Ok(headers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_values_are_sent_as_their_text() {
        let json = br#"{"s\n": "a\"b", "n": 1.50, "b": true, "z": null, "o": {"x": [1]}}"#;
        let event = Event::from_columns(Columns { headers: Some(json), ..Columns::default() }, Bytes::from);
        let headers = event.parse_headers().unwrap();
        let headers: Vec<_> = headers.iter().map(|(name, value)| (&**name, value.as_deref())).collect();
        let expected = [
            ("s\n", Some("a\"b")),
            ("n", Some("1.50")),
            ("b", Some("true")),
            ("z", None),
            ("o", Some(r#"{"x": [1]}"#)),
        ];
        assert_eq!(headers, expected);
    }

    #[test]
    fn stored_hashes_keep_their_values() {
        let columns = Columns { topic: "orders", key: Some(b"42"), ..Columns::default() };
        let event = Event::from_columns(columns, Bytes::from);
        assert_eq!((event.key_hash.0, event.topic_hash().0), (4916078241903770304, -6301435511226927877));
    }
}
