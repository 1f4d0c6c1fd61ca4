use std::time::Duration;

use crate::sink::SinkSettings;
use crate::source::postgres::Address;

/// A pipeline with less would read in portions too small to be efficient.
const MIN_PIPELINE_MEMORY: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Reader {
    /// Poll the table. Needs no privilege and works through poolers.
    #[default]
    Table,
    /// Also stream the WAL from a temporary slot, for less lag and less polling.
    Wal,
}

/// How a relay runs. Start from [`Options::new`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The databases to serve, each with an outbox of its own.
    pub shards: Vec<Address>,
    pub sink: SinkSettings,
    pub reader: Reader,
    /// How long delivered events stay in the log, at least.
    pub retention: Duration,
    /// Bytes for events that are read and not yet acknowledged, over all shards.
    pub memory: u64,
    /// Bytes of WAL that the stream's slot may retain.
    pub wal_limit: u64,
    /// Takes events that the broker keeps rejecting, which unblocks their keys.
    pub dead_letter_topic: Option<String>,
    /// The most pipelines per shard. Each has a read connection and a producer, and can use a core.
    pub pipelines: usize,
}

impl Options {
    pub(crate) const DEFAULT_RETENTION: Duration = Duration::from_secs(3600);
    pub(crate) const DEFAULT_MEMORY: u64 = 32 << 20;

    /// The defaults of `outbox-relay run`.
    pub fn new(shards: Vec<Address>, sink: SinkSettings) -> Self {
        Self {
            shards,
            sink,
            reader: Reader::Table,
            retention: Self::DEFAULT_RETENTION,
            memory: Self::DEFAULT_MEMORY,
            wal_limit: 1 << 30,
            dead_letter_topic: None,
            pipelines: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)),
        }
    }

    /// Equal parts, so that a slow shard cannot take another's memory.
    pub(crate) fn get_shard_memory(&self) -> u64 {
        self.memory / self.shards.len().max(1) as u64
    }

    pub(crate) fn get_max_pipeline_count(&self) -> usize {
        self.pipelines.min((self.get_shard_memory() / MIN_PIPELINE_MEMORY) as usize).max(1)
    }
}
