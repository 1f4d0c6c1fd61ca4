//! The format of the files in `loadtest/scenarios`.

use crate::contender::Contender;
use anyhow::{Context, Result, ensure};
use outbox_bench::workload::Workload;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// How fast a backlog of `events` reaches the broker.
    Drain,
    /// Lag and load at `workload.rate` for `duration`.
    Live,
    /// The highest rate, searched from `workload.rate` in steps of `duration`, with p99 under 100 ms.
    Sustained,
    /// The cost of `duration` without events, then the lag of single events.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum BrokerKind {
    Kafka,
    Rabbitmq,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    /// The file's name.
    #[serde(skip)]
    pub name: String,
    pub description: String,
    pub kind: Kind,
    pub broker: BrokerKind,
    pub contenders: Vec<Contender>,
    /// The number of runs per contender.
    pub repeats: u32,
    pub events: u64,
    #[serde(with = "humantime_serde")]
    pub duration: Duration,
    /// The partition count of the outbox.
    pub partitions: u16,
    pub topic_partitions: u16,
    pub relays: usize,
    /// More arguments for `outbox-relay run`.
    pub relay_arguments: Vec<String>,
    /// A REPEATABLE READ transaction stays open throughout.
    pub old_snapshot: bool,
    /// A transaction that has inserted an event stays open throughout.
    pub open_writer: bool,
    pub workload: Workload,
    pub pollers: PollerSettings,
    /// Connector properties, which override the defaults for this kind of scenario.
    pub debezium: BTreeMap<String, String>,
}

/// The pollers' tuning.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct PollerSettings {
    /// Each polls a disjoint subset of the keys, which preserves per-key order.
    pub connections: u16,
    pub batch: usize,
    /// The pause after a batch that was not full.
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
}

impl Default for PollerSettings {
    fn default() -> Self {
        Self { connections: 2, batch: 5000, interval: Duration::from_millis(1) }
    }
}

impl Default for Scenario {
    fn default() -> Self {
        use Contender::*;
        Self {
            name: String::new(),
            description: String::new(),
            kind: Kind::Drain,
            broker: BrokerKind::Kafka,
            contenders: vec![Relay, Debezium, PollerDelete, PollerUpdate, BareProducer],
            repeats: 3,
            events: 1_000_000,
            duration: Duration::from_secs(10),
            partitions: 4,
            topic_partitions: 8,
            relays: 1,
            relay_arguments: Vec::new(),
            old_snapshot: false,
            open_writer: false,
            workload: Workload::default(),
            pollers: PollerSettings::default(),
            debezium: BTreeMap::new(),
        }
    }
}

impl Scenario {
    pub fn load(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        let scenario = read().with_context(|| format!("scenario {}", path.display()))?;
        Ok(Self { name: path.file_stem().unwrap_or_default().to_string_lossy().into(), ..scenario })
    }

    fn parse(text: &str) -> Result<Self> {
        let scenario: Self = toml::from_str(text.trim_start_matches('\u{feff}'))?;
        scenario.validate()?;
        Ok(scenario)
    }

    pub fn validate(&self) -> Result<()> {
        let workload = &self.workload;
        workload.validate()?;
        ensure!(!self.contenders.is_empty(), "contenders must name at least one");
        ensure!(self.repeats >= 1, "repeats must be at least 1");
        ensure!((100..=100_000_000).contains(&self.events), "events must be from 100 to 100,000,000");
        ensure!((0.1..=3600.0).contains(&self.duration.as_secs_f64()), "duration must be from 100ms to 1h");
        ensure!((1..=256).contains(&self.partitions), "partitions must be from 1 to 256");
        ensure!(self.topic_partitions >= 1, "topic_partitions must be at least 1");
        ensure!((1..=16).contains(&self.relays), "relays must be from 1 to 16");
        ensure!((1..=64).contains(&self.pollers.connections), "pollers.connections must be from 1 to 64");
        ensure!(self.pollers.batch >= 1, "pollers.batch must be at least 1");
        ensure!(
            matches!(self.kind, Kind::Live | Kind::Sustained) == workload.rate.is_some(),
            "workload.rate is needed by the kinds `live` and `sustained`, and by no other"
        );
        ensure!(
            self.kind != Kind::Drain
                || workload.rollbacks
                    + workload.slow_commits
                    + workload.savepoints
                    + workload.prepared
                    + workload.immediate_constraints
                    == 0.0
                    && !workload.insert_first,
            "a drain's backlog is loaded in bulk: rollbacks, slow_commits, savepoints, prepared, immediate_constraints and insert_first need the kind `live`"
        );
        ensure!(
            self.broker == BrokerKind::Kafka || !self.contenders.contains(&Contender::Debezium),
            "debezium runs on Kafka Connect: list the contenders for RabbitMQ without it"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shipped_scenario_loads() -> Result<()> {
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../loadtest/scenarios"))? {
            Scenario::load(&file?.path())?;
        }
        Ok(())
    }

    #[test]
    fn a_byte_order_mark_and_crlf_are_accepted() -> Result<()> {
        assert_eq!(Scenario::parse("\u{feff}events = 500\r\n[workload]\r\nkeys = 2\r\n")?.events, 500);
        Ok(())
    }

    #[test]
    fn a_validation_error_names_the_key() {
        for (text, expected) in [
            ("evnets = 5", "evnets"),
            ("[workload]\ntopic = 'x'", "topic"),
            ("partitions = 0", "partitions"),
            ("[workload]\ninsert_first = true", "insert_first"),
            ("kind = 'live'", "rate"),
            ("kind = 'live'\n[workload]\nrate = nan", "rate"),
            ("duration = 'soon'", "duration"),
            ("contenders = ['nobody']", "nobody"),
            ("broker = 'rabbitmq'", "debezium"),
            ("[workload]\npayload_bytes = []", "payload_bytes"),
        ] {
            let error = Scenario::parse(text).expect_err(text).to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
