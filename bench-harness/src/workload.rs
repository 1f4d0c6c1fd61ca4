//! What writers write: keys, payloads and the mix of transactions.

use anyhow::{Result, ensure};
use rand::prelude::*;
use rand_distr::Zipf;
use serde::{Deserialize, Serialize};

/// A table that writers insert events into.
#[derive(Clone, Copy, Debug)]
pub struct EventTable {
    pub name: &'static str,
    /// The columns for id, topic, key and payload, separated by commas.
    pub columns: &'static str,
    pub header_columns: HeaderColumns,
}

/// Where a table stores the headers. The columns need to exist only if [`Workload::headers`] is set.
#[derive(Clone, Copy, Debug)]
pub enum HeaderColumns {
    /// The jsonb column `headers`.
    Json,
    /// The text columns `type` and `traceparent`.
    Text,
}

impl EventTable {
    pub const OUTBOX: Self = Self::new("outbox.events", "id, topic, key, payload", HeaderColumns::Json);

    pub const fn new(name: &'static str, columns: &'static str, header_columns: HeaderColumns) -> Self {
        Self { name, columns, header_columns }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Distribution {
    Uniform,
    Zipf,
    /// Every event has the same key.
    Hot,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    #[serde(skip)]
    pub topic: String,
    #[serde(skip)]
    pub table: EventTable,
    /// Distinguishes the keys of workloads that share a topic but not a database.
    #[serde(skip)]
    pub key_prefix: String,
    pub seed: u64,
    /// The number of connections.
    pub writers: usize,
    /// Events per second over all writers, on a fixed schedule. `None` is unthrottled.
    pub rate: Option<f64>,
    /// A transaction updates one aggregate and writes this many events for it.
    pub events_per_transaction: usize,
    /// Each payload has one of these sizes.
    pub payload_bytes: Vec<usize>,
    pub keys: u32,
    pub distribution: Distribution,
    /// Gives every event the headers `type` and `traceparent`.
    pub headers: bool,
    /// Inserts the events before the UPDATE that locks the aggregate, as an ORM may. The audit still
    /// expects lock order, which only an outbox that orders events at commit delivers.
    pub insert_first: bool,
    /// The fraction of transactions that roll back.
    pub rollbacks: f64,
    /// The fraction that stay open for up to 100 ms after their last statement.
    pub slow_commits: f64,
    /// The fraction that insert one more event and roll it back to a savepoint.
    pub savepoints: f64,
    /// The fraction that use two-phase commit.
    pub prepared: f64,
    /// The fraction that run `SET CONSTRAINTS ALL IMMEDIATE` once they hold the aggregate's lock. That fires
    /// deferred triggers early, so a slow commit or a rollback leaves a gap in the positions.
    pub immediate_constraints: f64,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            topic: "orders".into(),
            table: EventTable::OUTBOX,
            key_prefix: String::new(),
            seed: 1,
            writers: 8,
            rate: None,
            events_per_transaction: 1,
            payload_bytes: vec![256],
            keys: 100_000,
            distribution: Distribution::Uniform,
            headers: true,
            insert_first: false,
            rollbacks: 0.0,
            slow_commits: 0.0,
            savepoints: 0.0,
            prepared: 0.0,
            immediate_constraints: 0.0,
        }
    }
}

impl Workload {
    /// Eight writers that contend for 50 keys at 1,000 events per second, with every kind of transaction.
    pub fn adversarial(topic: &str) -> Self {
        Self {
            topic: topic.into(),
            rate: Some(1000.0),
            events_per_transaction: 3,
            keys: 50,
            rollbacks: 0.1,
            slow_commits: 0.05,
            savepoints: 0.1,
            prepared: 0.05,
            immediate_constraints: 0.3,
            ..Self::default()
        }
    }

    pub fn validate(&self) -> Result<()> {
        ensure!((1..=256).contains(&self.writers), "writers must be from 1 to 256");
        ensure!(self.rate.is_none_or(|rate| (1.0..=1e7).contains(&rate)), "rate must be from 1 to 10,000,000");
        ensure!(
            (1..=100_000).contains(&self.events_per_transaction),
            "events_per_transaction must be from 1 to 100,000"
        );
        ensure!((1..=10_000_000).contains(&self.keys), "keys must be from 1 to 10,000,000");
        let sizes = &self.payload_bytes;
        ensure!(
            !sizes.is_empty() && sizes.iter().all(|size| (32..=900_000).contains(size)),
            "payload_bytes must list sizes from 32 to 900,000"
        );
        ensure!((0.0..1.0).contains(&self.rollbacks), "rollbacks must be at least 0 and below 1");
        for (name, fraction) in [
            ("slow_commits", self.slow_commits),
            ("savepoints", self.savepoints),
            ("prepared", self.prepared),
            ("immediate_constraints", self.immediate_constraints),
        ] {
            ensure!((0.0..=1.0).contains(&fraction), "{name} must be from 0 to 1");
        }
        Ok(())
    }

    pub fn get_mean_payload_bytes(&self) -> usize {
        self.payload_bytes.iter().sum::<usize>() / self.payload_bytes.len()
    }

    /// Chooses an aggregate, and returns its id and its key.
    pub fn choose_key(&self, rng: &mut SmallRng) -> (i32, String) {
        let aggregate_id = match self.distribution {
            Distribution::Uniform => rng.random_range(1..=self.keys) as i32,
            Distribution::Zipf => Zipf::new(f64::from(self.keys), 1.0).map_or(1, |zipf| rng.sample(zipf) as i32),
            Distribution::Hot => 1,
        };
        (aggregate_id, format!("{}{aggregate_id}", self.key_prefix))
    }
}
