//! Turns facts into what an operator should know and do. `status`, `doctor` and the console share it.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;

use crate::source::postgres::diagnostics::{RetentionInfo, ServerInfo};
use crate::source::postgres::status::ShardStatus;

pub const DEFAULT_MAX_LAG: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    #[serde(rename = "fine")]
    Ok,
    Warning,
    /// Events cannot be delivered until it is repaired.
    Failure,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    /// The symptom, then its remedy.
    pub text: String,
}

impl Finding {
    pub fn ok(text: impl ToString) -> Self {
        Self { level: Level::Ok, text: text.to_string() }
    }

    pub fn warning(text: impl ToString) -> Self {
        Self { level: Level::Warning, text: text.to_string() }
    }

    pub fn failure(text: impl ToString) -> Self {
        Self { level: Level::Failure, text: text.to_string() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = match self.level {
            Level::Ok => "ok",
            Level::Warning => "WARN",
            Level::Failure => "FAIL",
        };
        write!(f, "{label:<4}  {}", self.text)
    }
}

pub fn check_status(status: &ShardStatus, max_lag: Duration) -> Vec<Finding> {
    let (stopped_count, unowned_count) = (status.sum_partitions(|p| (!p.in_step).into()), status.count_unowned());
    let parked = status.sum_partitions(|p| p.parked);
    let oldest = status.get_oldest_seconds();
    let mut findings = Vec::new();
    if stopped_count > 0 {
        findings.push(Finding::failure(format!(
            "{stopped_count} partitions are stopped, because their sequences do not match their cursors, as after \
             logical replication or a data-only restore: run `outbox-relay migrate`"
        )));
    }
    if status.state.paused {
        findings.push(Finding::warning("delivery is paused: run `outbox-relay resume`"));
    } else if unowned_count > 0 {
        findings.push(Finding::warning(format!(
            "{unowned_count} partitions have no owner: start a relay with `outbox-relay run`"
        )));
    }
    if parked > 0 {
        findings.push(Finding::warning(format!("{parked} events are parked: `outbox-relay parked list` tells why")));
    }
    if oldest > max_lag.as_secs_f64() {
        let remedy = match status.state.repartitioning {
            true => "a repartitioning is under way, and `outbox-relay repartition` tells what it waits for",
            false => "see the relays' /readyz, or add relays if they are delivering",
        };
        findings.push(Finding::warning(format!("the oldest undelivered event is {oldest:.0} s old: {remedy}")));
    }
    findings
}

pub fn check_skew(status: &ShardStatus) -> Option<Finding> {
    let total = status.sum_partitions(|p| p.written);
    let busiest = status.partitions.iter().max_by_key(|p| p.written).filter(|_| !status.state.repartitioning)?;
    let (share, even_share) = (busiest.written as f64 / total as f64, 1.0 / status.partitions.len() as f64);
    (total >= 10_000 && share > (3.0 * even_share).min(0.9) && even_share < 1.0).then(|| {
        Finding::warning(format!(
            "partition {} has had {:.0}% of all events, so a few keys are hot and more relays will not share them: \
             use a finer key, or none where order does not matter",
            busiest.partition,
            share * 100.0
        ))
    })
}

pub fn check_server(server: &ServerInfo, uses_wal: bool) -> Vec<Finding> {
    let wal_note = if uses_wal { ". The WAL reader needs a direct connection" } else { "" };
    let missing = server.missing_privileges.join(", ");
    let checks = [
        (server.is_read_only, Finding::failure("the server is read-only: point the URL at the primary")),
        (
            !missing.is_empty(),
            Finding::failure(format!(
                "the role lacks privileges on {missing}: run `outbox-relay migrate --relay ROLE`"
            )),
        ),
        (
            !server.has_fsync,
            Finding::warning("fsync is off, so a power cut can undo events that were delivered: turn it on"),
        ),
        (
            server.is_superuser,
            Finding::warning(
                "the role is a superuser, which the relay does not need: see `outbox-relay migrate --relay`",
            ),
        ),
        (
            server.is_pooled,
            Finding::ok(format!(
                "a pooler or port mapping is in between. PgBouncer must be 1.21 or later, with max_prepared_statements above 0{wal_note}"
            )),
        ),
    ];
    checks.into_iter().filter_map(|(applies, finding)| applies.then_some(finding)).collect()
}

pub fn check_retention(info: &RetentionInfo, retention: Duration) -> Vec<Finding> {
    let transactions = info.old_transactions.iter().map(|transaction| {
        let effect = match transaction.locks_outbox {
            true => "its lock on the outbox blocks retention and repartitioning",
            false => "it keeps vacuum from removing old versions of the cursors",
        };
        Finding::warning(format!(
            "{} has been open for {:.0} s, and {effect}: end it",
            transaction.description, transaction.age_seconds
        ))
    });
    // An idle outbox never switches its segment, so its age means nothing until it has some size.
    let is_overdue = info.seconds_since_switch > 1.5 * retention.as_secs_f64() + 30.0 && info.log_bytes > 16 << 20;
    let overdue = is_overdue.then(|| {
        Finding::warning(format!(
            "retention is overdue and the log takes {}: it waits for a running relay, for the backlog, or for a lock",
            ByteSize(info.log_bytes as u64)
        ))
    });
    transactions.chain(overdue).collect()
}

pub fn check_attachment(table: &str) -> Finding {
    Finding::warning(format!(
        "the trigger on the attached table {table} does not fire in every session, so a row may make no event: \
         repeat `outbox-relay attach` as the table's owner"
    ))
}
