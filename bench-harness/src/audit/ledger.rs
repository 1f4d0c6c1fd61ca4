//! The record of every written event and of its deliveries.
//!
//! Each event has a serial number, which is the lower half of its id, and an order index. Per topic and
//! key, first deliveries must ascend by order index. A writer obtains the index while it holds the
//! aggregate's row lock, and keeps that lock until its transaction ends. The indexes therefore follow
//! commit order, whether the outbox allocates positions at INSERT under the lock, at PREPARE or at COMMIT.

use super::result::AuditResult;
use crate::consumer::Message;
use hdrhistogram::Histogram;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;
use uuid::Uuid;

/// The state of an event's transaction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The event must not be delivered: COMMIT has not been sent, or the event was rolled back.
    Uncommitted,
    /// The event may be delivered: COMMIT was sent and has no response yet. Its lag starts here.
    Unknown,
    /// The event must be delivered.
    Committed,
}

/// A hash of a payload and its headers, independent of the order of the headers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ContentHash(u32);

impl ContentHash {
    /// `None` is a tombstone.
    pub fn from_payload(payload: Option<&[u8]>) -> Self {
        Self(compute_hash(payload) as u32)
    }

    pub fn with_header(self, name: &str, value: &[u8]) -> Self {
        Self(self.0.wrapping_add(compute_hash((name, value)) as u32))
    }

    /// Leaves out the header `id`, which identifies the event.
    fn from_message(message: &Message) -> Self {
        let headers = message.headers.iter().filter(|(name, _)| name != "id");
        headers
            .fold(Self::from_payload(message.payload.as_deref()), |hash, (name, value)| hash.with_header(name, value))
    }
}

fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn hash_ordering_key(topic: &str, key: Option<&[u8]>) -> u64 {
    compute_hash((topic, key))
}

struct Entry {
    ordering_key_hash: u64,
    order_index: u64,
    content_hash: ContentHash,
    outcome: Outcome,
    /// Both times are microseconds since the ledger was created.
    committed_at: u64,
    delivered_at: Option<NonZeroU64>,
}

// A chaos run keeps millions of entries.
const _: () = assert!(size_of::<Entry>() <= 40);

#[derive(Default)]
struct State {
    /// Indexed by serial.
    entries: Vec<Entry>,
    next_order_index: u64,
    /// The highest delivered order index, by ordering key hash.
    max_order_indexes: HashMap<u64, u64>,
    counts: AuditResult,
}

/// Shared by writers and consumers; clones are handles to the same record.
#[derive(Clone)]
pub struct Ledger {
    state: Arc<Mutex<State>>,
    /// The upper half of every event id.
    id_prefix: u64,
    created_at: Instant,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { state: Arc::default(), id_prefix: rand::random(), created_at: Instant::now() }
    }
}

impl Ledger {
    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("mutex is not poisoned")
    }

    fn get_elapsed_micros(&self) -> u64 {
        self.created_at.elapsed().as_micros() as u64
    }

    /// Registers uncommitted events by key and content, and returns their serials. They are expected
    /// after all events that were registered before.
    pub fn register_events<'a>(
        &self,
        topic: &str,
        events: impl IntoIterator<Item = (&'a str, ContentHash)>,
    ) -> Range<u64> {
        let State { entries, next_order_index, .. } = &mut *self.lock_state();
        let first_serial = entries.len() as u64;
        for (key, content_hash) in events {
            entries.push(Entry {
                ordering_key_hash: hash_ordering_key(topic, Some(key.as_bytes())),
                order_index: *next_order_index,
                content_hash,
                outcome: Outcome::Uncommitted,
                committed_at: 0,
                delivered_at: None,
            });
            *next_order_index += 1;
        }
        first_serial..entries.len() as u64
    }

    /// Expects `serials` after all events registered so far. For a transaction that is serialized
    /// after its INSERT: call this once it holds its lock, or just before its COMMIT.
    pub fn move_to_end_of_order(&self, serials: Range<u64>) {
        let State { entries, next_order_index, .. } = &mut *self.lock_state();
        for entry in &mut entries[serials.start as usize..serials.end as usize] {
            entry.order_index = *next_order_index;
            *next_order_index += 1;
        }
    }

    /// The id to insert for `serial`.
    pub fn get_event_id(&self, serial: u64) -> Uuid {
        Uuid::from_u64_pair(self.id_prefix, serial)
    }

    /// The serial that the next event will get.
    pub fn next_serial(&self) -> u64 {
        self.lock_state().entries.len() as u64
    }

    /// Record [`Outcome::Unknown`] before sending COMMIT, and [`Outcome::Committed`] after its response.
    pub fn record_outcome(&self, serials: Range<u64>, outcome: Outcome) {
        let now = self.get_elapsed_micros();
        let State { entries, counts, .. } = &mut *self.lock_state();
        for entry in &mut entries[serials.start as usize..serials.end as usize] {
            let get_delta = |counted| i64::from(outcome == counted) - i64::from(entry.outcome == counted);
            counts.committed_count = counts.committed_count.saturating_add_signed(get_delta(Outcome::Committed));
            counts.unknown_count = counts.unknown_count.saturating_add_signed(get_delta(Outcome::Unknown));
            if entry.delivered_at.is_none() {
                counts.lost_count = counts.lost_count.saturating_add_signed(get_delta(Outcome::Committed));
            } else if outcome == Outcome::Uncommitted {
                counts.phantom_count += 1;
            }
            if entry.outcome == Outcome::Uncommitted {
                entry.committed_at = now;
            }
            entry.outcome = outcome;
        }
    }

    /// Compares a received message with the event that its header `id` names.
    pub fn record_delivery(&self, message: &Message) {
        let now = self.get_elapsed_micros();
        let ordering_key_hash = hash_ordering_key(&message.topic, message.key.as_deref());
        let content_hash = ContentHash::from_message(message);
        let id = message.get_header("id");
        let serial = id.and_then(|id| self.parse_serial(id));
        let describe = |violation: &str| {
            let key = message.key.as_deref().map(String::from_utf8_lossy);
            format!("{violation}: id={}, topic={}, key={key:?}", id.unwrap_or("none"), message.topic)
        };

        let State { entries, max_order_indexes, counts, .. } = &mut *self.lock_state();
        let entry = serial.and_then(|serial| entries.get_mut(serial as usize));
        let Some(entry) = entry.filter(|entry| entry.outcome != Outcome::Uncommitted) else {
            counts.phantom_count += 1;
            return counts.add_example(|| describe("phantom"));
        };
        if entry.ordering_key_hash != ordering_key_hash {
            counts.corrupted_count += 1;
            counts.add_example(|| describe("topic or key differs"));
        } else if entry.content_hash != content_hash {
            counts.corrupted_count += 1;
            counts.add_example(|| describe("payload or headers differ"));
        }
        if entry.delivered_at.is_some() {
            counts.duplicate_count += 1;
            return;
        }
        entry.delivered_at = NonZeroU64::new(now.max(1));
        counts.delivered_count += 1;
        counts.lost_count -= u64::from(entry.outcome == Outcome::Committed);
        let max_order_index = max_order_indexes.entry(entry.ordering_key_hash).or_default();
        if entry.order_index < *max_order_index {
            counts.out_of_order_count += 1;
            counts.add_example(|| describe("out of order"));
        }
        *max_order_index = entry.order_index.max(*max_order_index);
    }

    fn parse_serial(&self, id: &str) -> Option<u64> {
        let (prefix, serial) = Uuid::try_parse(id).ok()?.as_u64_pair();
        (prefix == self.id_prefix).then_some(serial)
    }

    /// The counts so far, for watching progress: `lost_count` is the backlog, and `duplicate_count` omits
    /// what consumers have yet to read. `Auditor::run_audit` gives the final counts.
    pub fn get_counts(&self) -> AuditResult {
        self.lock_state().counts.clone()
    }

    /// The first committed event among `serials` that has not been delivered.
    pub fn find_first_missing(&self, mut serials: Range<u64>) -> Option<u64> {
        let state = self.lock_state();
        serials.find(|serial| {
            let entry = &state.entries[*serial as usize];
            entry.outcome == Outcome::Committed && entry.delivered_at.is_none()
        })
    }

    /// Microseconds from sending COMMIT to the first delivery, for the delivered events among `serials`.
    pub fn get_lag_histogram(&self, serials: Range<u64>) -> Histogram<u64> {
        let mut histogram = create_histogram();
        for entry in &self.lock_state().entries[serials.start as usize..serials.end as usize] {
            if let Some(delivered_at) = entry.delivered_at {
                histogram.saturating_record(delivered_at.get().saturating_sub(entry.committed_at));
            }
        }
        histogram
    }
}

/// A histogram of microseconds, up to one hour.
pub(crate) fn create_histogram() -> Histogram<u64> {
    Histogram::new_with_max(3_600_000_000, 3).expect("histogram bounds are valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREE_COMMITTED: &[Outcome] = &[Outcome::Committed; 3];

    fn register_event(ledger: &Ledger, key: &str, outcome: Outcome) -> Range<u64> {
        let content_hash =
            ContentHash::from_payload(Some(b"{}")).with_header("type", b"Paid").with_header("tenant", b"7");
        let serials = ledger.register_events("orders", [(key, content_hash)]);
        ledger.record_outcome(serials.clone(), outcome);
        serials
    }

    fn build_message(ledger: &Ledger, serial: u64, key: &str) -> Message {
        let id = ledger.get_event_id(serial).to_string();
        let headers = [("tenant", "7"), ("id", &id), ("type", "Paid")];
        Message {
            topic: "orders".into(),
            key: Some(key.into()),
            payload: Some("{}".into()),
            headers: headers.map(|(name, value)| (name.into(), value.into())).into(),
            ..Message::default()
        }
    }

    /// The lost, phantom, corrupted, out-of-order and duplicate counts.
    fn get_violation_counts(ledger: &Ledger) -> [u64; 5] {
        let result = ledger.get_counts();
        let AuditResult { lost_count, phantom_count, corrupted_count, out_of_order_count, duplicate_count, .. } =
            result;
        let counts = [lost_count, phantom_count, corrupted_count, out_of_order_count, duplicate_count];
        assert_eq!(result.ensure_passed().is_ok(), counts[..4] == [0; 4]);
        counts
    }

    /// Registers one event of the same key per outcome, and delivers `serials`.
    fn audit_deliveries(outcomes: &[Outcome], serials: &[u64]) -> [u64; 5] {
        let ledger = Ledger::default();
        for outcome in outcomes {
            register_event(&ledger, "a", *outcome);
        }
        for serial in serials {
            ledger.record_delivery(&build_message(&ledger, *serial, "a"));
        }
        get_violation_counts(&ledger)
    }

    fn audit_modified_message(modify: impl FnOnce(&mut Message)) -> [u64; 5] {
        let ledger = Ledger::default();
        register_event(&ledger, "a", Outcome::Committed);
        let mut message = build_message(&ledger, 0, "a");
        modify(&mut message);
        ledger.record_delivery(&message);
        get_violation_counts(&ledger)
    }

    #[test]
    fn duplicates_are_counted_and_allowed() {
        assert_eq!(audit_deliveries(THREE_COMMITTED, &[0, 1, 0, 2, 1]), [0, 0, 0, 0, 2]);
    }

    #[test]
    fn a_missing_event_is_lost() {
        assert_eq!(audit_deliveries(THREE_COMMITTED, &[0, 2]), [1, 0, 0, 0, 0]);
    }

    #[test]
    fn events_after_a_later_one_are_out_of_order() {
        assert_eq!(audit_deliveries(THREE_COMMITTED, &[2, 0, 1]), [0, 0, 0, 2, 0]);
    }

    #[test]
    fn rolled_back_and_unwritten_events_are_phantoms() {
        assert_eq!(audit_deliveries(&[Outcome::Uncommitted], &[0, 7]), [0, 2, 0, 0, 0]);
    }

    #[test]
    fn an_event_of_unknown_outcome_is_optional() {
        assert_eq!(audit_deliveries(&[Outcome::Unknown; 2], &[1]), [0; 5]);
    }

    #[test]
    fn a_missing_or_foreign_id_is_a_phantom() {
        let foreign_id = Ledger::default().get_event_id(0).to_string();
        assert_eq!(audit_modified_message(|message| message.headers[1].1 = foreign_id.into()), [1, 1, 0, 0, 0]);
        assert_eq!(audit_modified_message(|message| message.headers.clear()), [1, 1, 0, 0, 0]);
    }

    #[test]
    fn a_changed_topic_key_payload_or_header_is_corruption() {
        let modifications: [fn(&mut Message); _] = [
            |message| message.topic = "invoices".into(),
            |message| message.key = Some("b".into()),
            |message| message.key = None,
            |message| message.payload = Some("{ }".into()),
            |message| message.payload = None,
            |message| message.headers[0].1 = "8".into(),
            |message| message.headers[0].0 = "region".into(),
            |message| message.headers.truncate(2),
            |message| message.headers.push(("type".into(), "Paid".into())),
        ];
        for (index, modify) in modifications.into_iter().enumerate() {
            assert_eq!(audit_modified_message(modify), [0, 0, 1, 0, 0], "modification {index}");
        }
        assert_eq!(audit_modified_message(|message| message.headers.reverse()), [0; 5]);
    }

    #[test]
    fn the_content_of_a_duplicate_is_compared_too() {
        let ledger = Ledger::default();
        register_event(&ledger, "a", Outcome::Committed);
        ledger.record_delivery(&build_message(&ledger, 0, "a"));
        ledger.record_delivery(&Message { payload: None, ..build_message(&ledger, 0, "a") });
        assert_eq!(get_violation_counts(&ledger), [0, 0, 1, 0, 1]);
    }

    #[test]
    fn an_event_moved_to_the_end_is_expected_last() {
        for (serials, out_of_order_count) in [([1, 0], 0), ([0, 1], 1)] {
            let ledger = Ledger::default();
            let [first, _] = [(); 2].map(|()| register_event(&ledger, "a", Outcome::Committed));
            ledger.move_to_end_of_order(first);
            for serial in serials {
                ledger.record_delivery(&build_message(&ledger, serial, "a"));
            }
            assert_eq!(get_violation_counts(&ledger), [0, 0, 0, out_of_order_count, 0]);
        }
    }

    #[test]
    fn keys_are_independent_and_delivery_may_precede_the_commit_response() {
        let ledger = Ledger::default();
        register_event(&ledger, "a", Outcome::Unknown);
        register_event(&ledger, "b", Outcome::Unknown);
        ledger.record_delivery(&build_message(&ledger, 1, "b"));
        ledger.record_delivery(&build_message(&ledger, 0, "a"));
        ledger.record_outcome(0..2, Outcome::Committed);
        assert_eq!(get_violation_counts(&ledger), [0; 5]);
        assert_eq!((ledger.get_counts().committed_count, ledger.get_counts().unknown_count), (2, 0));
    }
}
