//! The commands that change a whole shard.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use chrono::{DateTime, Utc};

use super::output::print_line;
use super::shards::{retry_on_lock_timeout, run_and_print};
use crate::source::postgres::maintenance::{advance_repartition, start_repartition};
use crate::source::postgres::status::{get_server_time, get_shard_state, replay_events, set_paused};
use crate::source::postgres::{Address, Connection};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);
const PAUSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Relays drain and release their partitions, so a pause causes no duplicates.
pub async fn pause_delivery(shards: &[Address]) -> Result<()> {
    run_and_print(shards, async |connection| {
        set_paused(connection, true).await?;
        let deadline = Instant::now() + PAUSE_TIMEOUT;
        while get_shard_state(connection).await?.leased > 0 {
            if Instant::now() > deadline {
                bail!("paused, but a relay still holds partitions: see `outbox-relay status`");
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
        Ok("paused".into())
    })
    .await
}

pub async fn resume_delivery(shards: &[Address]) -> Result<()> {
    run_and_print(shards, async |connection| Ok(set_paused(connection, false).await.map(|()| "resumed".into())?)).await
}

#[derive(clap::Args)]
pub struct Replay {
    /// A time such as 2027-01-02T15:04:05Z, or an age such as 10m
    #[arg(long, value_name = "TIME", value_parser = Since::parse)]
    since: Since,

    /// Only this topic's events
    #[arg(long)]
    topic: Option<String>,

    /// Only this key's events. A binary key is written as \x and its hex digits
    #[arg(long)]
    key: Option<String>,

    /// Count the events and send nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy)]
enum Since {
    Time(DateTime<Utc>),
    Age(Duration),
}

impl Since {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let age = humantime::parse_duration(text).ok().filter(|age| age.as_secs() < 1 << 32);
        let since = text.parse().ok().map(Self::Time).or(age.map(Self::Age));
        since.ok_or("write a time with its zone, such as 2027-01-02T15:04:05Z, or an age, such as 10m")
    }
}

impl Replay {
    pub async fn execute(&self, shards: &[Address]) -> Result<()> {
        run_and_print(shards, async |connection| {
            let since = match self.since {
                Since::Time(time) => time,
                Since::Age(age) => get_server_time(connection).await? - age,
            };
            let (topic, key) = (self.topic.as_deref(), self.key.as_deref());
            let event_count =
                retry_on_lock_timeout(async || replay_events(connection, since, topic, key, self.dry_run).await)
                    .await?;
            Ok(format!("{event_count} events {} be sent again", if self.dry_run { "would" } else { "will" }))
        })
        .await
    }
}

#[derive(clap::Args)]
pub struct Repartition {
    /// The new number of partitions, from 1 to 256
    #[arg(value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    count: u16,

    /// Stop waiting after this long. Running the command again continues
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Repartition {
    pub async fn execute(&self, shards: &[Address]) -> Result<()> {
        run_and_print(shards, async |connection| {
            match tokio::time::timeout(self.timeout, self.run_steps(connection)).await {
                Ok(outcome) => outcome.map(|()| format!("{} partitions", self.count)),
                Err(_) => bail!("not done in time: remove what it waits for, and run the command again"),
            }
        })
        .await
    }

    async fn run_steps(&self, connection: &mut Connection) -> Result<()> {
        let mut printed_state = String::new();
        loop {
            let Some(step) = retry_on_lock_timeout(async || advance_repartition(connection).await).await? else {
                if get_shard_state(connection).await?.partition_count == i32::from(self.count) {
                    return Ok(());
                }
                start_repartition(connection, self.count).await?;
                continue;
            };
            if step.state != printed_state {
                print_line(format!("{}: {}", connection.address(), step.state));
                printed_state = step.state;
            }
            if step.is_waiting {
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        }
    }
}
