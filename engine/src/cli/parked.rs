use anyhow::{Result, ensure};
use chrono::SecondsFormat;
use uuid::Uuid;

use super::output::{escape_control, format_table, print_line};
use super::shards::{print_results, retry_on_lock_timeout, run_on_shards};
use crate::source::postgres::Address;
use crate::source::postgres::parked::{
    ParkedDetail, ParkedEvent, Selection, discard_parked, find_parked, list_parked, retry_parked,
};

#[derive(clap::Subcommand)]
pub enum Parked {
    /// Show each rejected event, and how many wait behind it
    List {
        /// Only this topic's events
        #[arg(long)]
        topic: Option<String>,
        /// The most rows per shard
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: u32,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show one parked event
    Show {
        /// The event's id
        id: Uuid,
        /// Also print its headers and payload
        #[arg(long)]
        payload: bool,
    },
    /// Try again now, without waiting for the backoff
    Retry(Selector),
    /// Discard events. They move to outbox.discarded, and those behind them are released
    Discard(Selector),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Selector {
    /// The event's id
    id: Option<Uuid>,
    /// All parked events of this topic
    #[arg(long)]
    topic: Option<String>,
}

impl Selector {
    fn to_selection(&self) -> Selection {
        Selection { id: self.id, topic: self.topic.clone() }
    }
}

impl Parked {
    pub async fn execute(&self, shards: &[Address]) -> Result<()> {
        let mut is_found = false;
        let mut print_outcome = |shard: &Address, event_count: i64, outcome: String| {
            if event_count > 0 {
                is_found = true;
                print_line(format!("{shard}: {outcome}"));
            }
        };
        match self {
            Self::List { topic, limit, json } => return print_list(shards, topic.as_deref(), *limit, *json).await,
            Self::Show { id, payload } => {
                let details = run_on_shards(shards, async |connection| Ok(find_parked(connection, *id).await?)).await;
                print_results(shards, details, |shard, details| {
                    details.iter().for_each(|detail| print_outcome(shard, 1, format_detail(detail, *payload)))
                })?;
            }
            Self::Retry(selector) => {
                let selection = selector.to_selection();
                let counts = run_on_shards(shards, async |connection| {
                    Ok(retry_on_lock_timeout(async || retry_parked(connection, &selection).await).await?)
                });
                print_results(shards, counts.await, |shard, events| {
                    print_outcome(shard, events, format!("{events} events will be retried now"))
                })?;
            }
            Self::Discard(selector) => {
                let selection = selector.to_selection();
                let counts = run_on_shards(shards, async |connection| {
                    Ok(retry_on_lock_timeout(async || discard_parked(connection, &selection).await).await?)
                });
                print_results(shards, counts.await, |shard, (events, released)| {
                    print_outcome(
                        shard,
                        events,
                        format!("discarded {events} events into outbox.discarded, and released {released} behind them"),
                    );
                })?;
            }
        }
        ensure!(is_found, "no such event is parked: see `outbox-relay parked list`");
        Ok(())
    }
}

async fn print_list(shards: &[Address], topic: Option<&str>, limit: u32, json: bool) -> Result<()> {
    let lists = run_on_shards(shards, async |connection| Ok(list_parked(connection, topic, limit).await?)).await;
    let mut documents = Vec::new();
    let outcome = print_results(shards, lists, |shard, events| {
        let format_row = |event: &ParkedEvent| {
            let ParkedEvent { id, topic, key, reason, attempts, behind, .. } = event.clone();
            [id.to_string(), topic, key.unwrap_or_default(), attempts.to_string(), behind.to_string(), reason]
        };
        let limit_note = if events.len() == limit as usize { " (the first ones: raise --limit for more)" } else { "" };
        match () {
            () if json => documents.push(serde_json::json!({ "shard": shard.to_string(), "parked": events })),
            () if events.is_empty() => print_line(format!("{shard}: nothing is parked")),
            () => print_line(format!(
                "{shard}{limit_note}\n{}",
                format_table(["ID", "TOPIC", "KEY", "ATTEMPTS", "BEHIND", "REASON"], events.iter().map(format_row))
            )),
        }
    });
    if json {
        print_line(serde_json::to_string_pretty(&serde_json::json!({ "shards": documents }))?);
    }
    outcome
}

fn format_detail(detail: &ParkedDetail, with_payload: bool) -> String {
    let ParkedDetail { event, ahead, headers, payload } = detail;
    let mut fields = vec![
        ("topic", event.topic.clone()),
        ("key", event.key.clone().unwrap_or_default()),
        ("reason", event.reason.clone()),
        ("blocks", if event.whole_topic { "its topic" } else { "its key" }.into()),
        ("attempts", event.attempts.to_string()),
        ("ahead", ahead.to_string()),
        ("behind", event.behind.to_string()),
        ("parked at", event.parked_at.to_rfc3339_opts(SecondsFormat::Secs, true)),
        ("retry at", event.retry_at.to_rfc3339_opts(SecondsFormat::Secs, true)),
    ];
    if with_payload {
        fields.push(("headers", headers.clone().unwrap_or_default()));
        fields.push(("payload", payload.clone().unwrap_or("(tombstone)".into())));
    }
    fields
        .iter()
        .fold(event.id.to_string(), |text, (name, value)| format!("{text}\n  {name:<10} {}", escape_control(value)))
}
