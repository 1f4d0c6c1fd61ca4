use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::output::{escape_control, format_table, print_line};
use super::shards::{print_results, run_on_shards};
use crate::admin::findings::{DEFAULT_MAX_LAG, check_status};
use crate::source::postgres::Address;
use crate::source::postgres::status::{PartitionStatus, ShardStatus, collect_status};

#[derive(clap::Args)]
pub struct Status {
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Exit with 1 if a shard is paused, or has a partition without an owner, parked events or too much lag
    #[arg(long)]
    check: bool,

    /// The age at which an undelivered event is too much lag [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    max_lag: Option<Duration>,
}

impl Status {
    pub async fn execute(&self, shards: &[Address]) -> Result<()> {
        let statuses = run_on_shards(shards, async |connection| Ok(collect_status(connection).await?)).await;
        let get_findings = |status: &ShardStatus| check_status(status, self.max_lag.unwrap_or(DEFAULT_MAX_LAG));
        if self.json {
            let to_json = |(shard, status): (&Address, &Result<ShardStatus>)| {
                let mut document = match status {
                    Ok(status) => json!(status),
                    Err(error) => json!({ "error": error.to_string() }),
                };
                document["shard"] = json!(shard.to_string());
                document["findings"] = json!(status.as_ref().map(get_findings).unwrap_or_default());
                document
            };
            print_line(serde_json::to_string_pretty(
                &json!({ "shards": shards.iter().zip(&statuses).map(to_json).collect::<Vec<_>>() }),
            )?);
        }
        let mut is_healthy = true;
        print_results(shards, statuses, |shard, status| {
            let findings = get_findings(&status);
            is_healthy &= findings.is_empty();
            if !self.json {
                print_status(shard, &status);
                findings.iter().for_each(|finding| print_line(escape_control(&finding.to_string())));
            }
        })?;
        ensure!(is_healthy || !self.check, "the check failed");
        Ok(())
    }
}

fn print_status(shard: &Address, status: &ShardStatus) {
    let (backlog, parked) = (status.sum_partitions(|p| p.backlog), status.sum_partitions(|p| p.parked));
    let note = if status.state.repartitioning { " (repartitioning)" } else { "" };
    let count = status.state.partition_count;
    print_line(format!("{shard}: {count} partitions{note}, backlog {backlog}, parked {parked}"));
    for relay in &status.relays {
        print_line(escape_control(&format!("relay {} reads: {}", relay.name, relay.reader)));
    }
    let format_row = |p: &PartitionStatus| {
        let oldest = p.oldest_seconds.map_or("-".into(), |seconds| format!("{seconds:.1}s"));
        [
            p.partition.to_string(),
            p.owner.clone().unwrap_or("-".into()),
            p.backlog.to_string(),
            oldest,
            p.parked.to_string(),
        ]
    };
    print_line(format_table(
        ["PARTITION", "OWNER", "BACKLOG", "OLDEST", "PARKED"],
        status.partitions.iter().map(format_row),
    ));
}
