//! Generates the payloads and headers of a workload's events, and registers them in the ledger.

use crate::audit::{ContentHash, Ledger};
use crate::workload::Workload;
use rand::prelude::*;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use uuid::Uuid;

/// The value of the header `type`.
pub const EVENT_TYPE: &str = "OrderChanged";

/// Payloads are reused only after this many bytes, which exceeds a compressor's window.
const PAYLOAD_POOL_BYTES: usize = 2 << 20;

pub struct Event<'a> {
    pub id: Uuid,
    pub key: &'a str,
    pub payload: &'a str,
    /// A W3C trace context. `None` if the workload has no headers.
    pub traceparent: Option<String>,
    content_hash: ContentHash,
}

impl Event<'_> {
    /// Names and values, without `id`.
    pub fn get_headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.traceparent.iter().flat_map(|traceparent| [("type", EVENT_TYPE), ("traceparent", traceparent.as_str())])
    }

    /// The value for the column `outbox.events.headers`.
    pub fn format_headers_json(&self) -> Option<String> {
        self.traceparent
            .as_ref()
            .map(|traceparent| format!(r#"{{"type":"{EVENT_TYPE}","traceparent":"{traceparent}"}}"#))
    }
}

pub struct EventGenerator {
    ledger: Ledger,
    topic: String,
    has_headers: bool,
    /// Generated and hashed in advance, so that neither counts towards a measurement.
    payloads: Vec<(String, ContentHash)>,
    next_payload_index: AtomicUsize,
}

impl EventGenerator {
    pub fn new(ledger: &Ledger, workload: &Workload) -> Self {
        let mut rng = SmallRng::seed_from_u64(workload.seed);
        let payloads_per_size = (PAYLOAD_POOL_BYTES / workload.payload_bytes.iter().sum::<usize>()).max(16);
        let payloads = (0..payloads_per_size).flat_map(|_| &workload.payload_bytes).map(|size| {
            let payload = generate_order_json(*size, &mut rng);
            let content_hash = ContentHash::from_payload(Some(payload.as_bytes()));
            (payload, content_hash)
        });
        Self {
            ledger: ledger.clone(),
            topic: workload.topic.clone(),
            has_headers: workload.headers,
            payloads: payloads.collect(),
            next_payload_index: AtomicUsize::new(0),
        }
    }

    /// Generates one event per key and registers it as uncommitted. Returns the serials and the events.
    pub fn generate_events<'a>(&'a self, keys: &[&'a str]) -> (Range<u64>, Vec<Event<'a>>) {
        let first_index = self.next_payload_index.fetch_add(keys.len(), Ordering::Relaxed);
        let mut events: Vec<_> =
            (first_index..).zip(keys).map(|(index, key)| self.generate_event(index, key)).collect();
        let serials =
            self.ledger.register_events(&self.topic, events.iter().map(|event| (event.key, event.content_hash)));
        for (event, serial) in events.iter_mut().zip(serials.clone()) {
            event.id = self.ledger.get_event_id(serial);
        }
        (serials, events)
    }

    fn generate_event<'a>(&'a self, payload_index: usize, key: &'a str) -> Event<'a> {
        let (payload, payload_hash) = &self.payloads[payload_index % self.payloads.len()];
        let traceparent =
            self.has_headers.then(|| format!("00-{:032x}-{:016x}-01", rand::random::<u128>(), rand::random::<u64>()));
        let event = Event { id: Uuid::nil(), key, payload, traceparent, content_hash: *payload_hash };
        let content_hash =
            event.get_headers().fold(*payload_hash, |hash, (name, value)| hash.with_header(name, value.as_bytes()));
        Event { content_hash, ..event }
    }
}

/// An order of exactly `size` bytes.
fn generate_order_json(size: usize, rng: &mut SmallRng) -> String {
    const SUFFIX: &str = r#"],"ref":""#;
    let mut json = String::from(r#"{"items":["#);
    loop {
        let item = format!(
            r#"{}{{"sku":"{:012x}","status":"{}","quantity":{},"price":{:.2}}}"#,
            if json.ends_with('}') { "," } else { "" },
            rng.random::<u64>() >> 16,
            ["paid", "packed", "shipped", "returned"][rng.random_range(0..4)],
            rng.random_range(1..20),
            rng.random_range(1.0..500.0),
        );
        if json.len() + item.len() + SUFFIX.len() + 2 > size {
            break;
        }
        json += &item;
    }
    json += SUFFIX;
    let padding_bytes = size.saturating_sub(json.len() + 2);
    json.extend((0..padding_bytes).map(|_| char::from(rng.sample(rand::distr::Alphanumeric))));
    json + "\"}"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_are_json_of_the_requested_size() {
        for size in (32..400).chain([100_000]) {
            let json = generate_order_json(size, &mut SmallRng::seed_from_u64(1));
            assert_eq!(json.len(), size);
            assert!(serde_json::from_str::<serde_json::Value>(&json).is_ok(), "{json}");
        }
    }
}
