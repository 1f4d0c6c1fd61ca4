//! The transactions to compare.

/// Whose `migrate` created the schema.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Database {
    Current,
    Baseline,
}

/// The events of one transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Batch {
    pub event_count: usize,
    pub payload_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteMethod {
    /// `INSERT INTO outbox.events`.
    Insert,
    /// `outbox.append_events`.
    Append,
    /// An INSERT into a table that is attached to the outbox.
    AttachedTable,
    /// An INSERT into the indexed table of a poller that updates a status column.
    PlainTable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InboxQuery {
    NewId,
    DuplicateId,
    /// A statement with the same parameter that does nothing.
    RoundTrip,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    UpdateOnly,
    Write(WriteMethod, Batch),
    Inbox(InboxQuery),
}

pub struct Variant {
    pub label: String,
    pub database: Database,
    pub operation: Operation,
}

const ONE_EVENT: Batch = Batch { event_count: 1, payload_bytes: 256 };

const BATCHES: [(&str, Batch); 3] = [
    ("1 event", ONE_EVENT),
    ("10 events", Batch { event_count: 10, ..ONE_EVENT }),
    ("1 event of 100 KB", Batch { payload_bytes: 100_000, ..ONE_EVENT }),
];

/// Variants that are compared with each other are adjacent, so that they run close together in time.
pub fn build_variants(has_append_events: bool, has_baseline: bool) -> Vec<Variant> {
    let mut variants = Vec::new();
    let mut add_variant = |label: &str, operation, is_in_baseline| {
        if is_in_baseline && has_baseline {
            variants.push(Variant { label: format!("{label} (baseline)"), database: Database::Baseline, operation });
        }
        variants.push(Variant { label: label.to_owned(), database: Database::Current, operation });
    };
    add_variant("UPDATE only", Operation::UpdateOnly, true);
    for (name, batch) in BATCHES {
        add_variant(&format!("{name}, INSERT"), Operation::Write(WriteMethod::Insert, batch), true);
        if has_append_events {
            add_variant(&format!("{name}, append_events"), Operation::Write(WriteMethod::Append, batch), false);
        }
    }
    add_variant("1 event, attached table", Operation::Write(WriteMethod::AttachedTable, ONE_EVENT), true);
    add_variant("1 event, plain table", Operation::Write(WriteMethod::PlainTable, ONE_EVENT), false);
    add_variant("new id", Operation::Inbox(InboxQuery::NewId), false);
    add_variant("duplicate id", Operation::Inbox(InboxQuery::DuplicateId), false);
    add_variant("empty round trip", Operation::Inbox(InboxQuery::RoundTrip), false);
    variants
}
