use anyhow::{Result, ensure};
use serde::Serialize;

const MAX_EXAMPLES: usize = 10;

/// The counts of an audit.
#[derive(Clone, Debug, Default, Serialize)]
pub struct AuditResult {
    pub committed_count: u64,
    /// Events whose connection failed during COMMIT.
    pub unknown_count: u64,
    /// First deliveries.
    pub delivered_count: u64,
    /// Events that are committed and not yet received.
    pub lost_count: u64,
    /// Messages with an id that was never committed.
    pub phantom_count: u64,
    /// Messages, duplicates included, whose topic, key, payload or headers differ from the event's.
    pub corrupted_count: u64,
    /// First deliveries that followed a later event of the same topic and key.
    pub out_of_order_count: u64,
    pub duplicate_count: u64,
    /// Descriptions of the first violations.
    pub examples: Vec<String>,
}

impl AuditResult {
    /// Fails on a lost, phantom, corrupted or out-of-order event. At-least-once delivery allows duplicates.
    pub fn ensure_passed(&self) -> Result<()> {
        ensure!(
            self.lost_count + self.phantom_count + self.corrupted_count + self.out_of_order_count == 0,
            "audit failed: {self}\n{}",
            self.examples.join("\n")
        );
        Ok(())
    }

    pub(super) fn add_example(&mut self, describe: impl FnOnce() -> String) {
        if self.examples.len() < MAX_EXAMPLES {
            self.examples.push(describe());
        }
    }
}

impl std::fmt::Display for AuditResult {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "{} committed, {} lost, {} phantom, {} corrupted, {} out of order, {} duplicates",
            self.committed_count,
            self.lost_count,
            self.phantom_count,
            self.corrupted_count,
            self.out_of_order_count,
            self.duplicate_count
        )
    }
}
