use crate::scenario::BrokerKind;
use std::time::Duration;

/// Chaos always starts servers of its own, since it crashes them.
#[derive(clap::Args)]
pub struct Options {
    /// The same seed gives the same faults in the same order [default: random]
    #[arg(long)]
    pub seed: Option<u64>,
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub faults: u32,
    /// Commit at least this many, spread over the run
    #[arg(long, default_value_t = 5_000_000, value_parser = clap::value_parser!(u64).range(1000..=100_000_000))]
    pub events: u64,
    /// The mean time from one fault to the next
    #[arg(long, default_value = "2700ms", value_parser = humantime::parse_duration)]
    pub interval: Duration,
    /// Wait for each recovery, so that its time belongs to one fault alone
    #[arg(long)]
    pub isolate: bool,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=16))]
    pub relays: u8,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=8))]
    pub shards: u8,
    #[arg(long, default_value = "table", value_parser = ["table", "wal"])]
    pub reader: String,
    #[arg(long, value_enum, default_value = "kafka")]
    pub broker: BrokerKind,
}
