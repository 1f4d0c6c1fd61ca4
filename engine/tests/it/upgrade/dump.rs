//! The database that release 0.1.0 wrote, and the events that it holds.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use outbox_bench::consumer::Message;
use outbox_bench::process::run_command;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::Postgres;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::fixture::{BINARY, execute, get_role_url, query_scalar};

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0");

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Delivered,
    /// Delivered, and pending again because of an unfinished replay.
    Replay,
    Backlog,
    Parked,
    Discarded,
}

/// The fields that a consumer receives.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Event {
    pub id: String,
    pub topic: String,
    pub key: Option<String>,
    pub payload: Option<String>,
    #[serde(rename = "type")]
    pub type_header: Option<String>,
}

impl Event {
    pub fn from_message(message: &Message) -> Self {
        let decode = |bytes: &Option<Vec<u8>>| bytes.as_deref().map(|bytes| String::from_utf8_lossy(bytes).into());
        Self {
            id: message.get_header("id").unwrap_or_default().into(),
            topic: message.topic.clone(),
            key: decode(&message.key),
            payload: decode(&message.payload),
            type_header: message.get_header("type").map(String::from),
        }
    }

    pub fn is_blocked(&self) -> bool {
        self.topic == "invoices" || self.key.as_deref() == Some("blocked")
    }
}

/// The dump's events that are in one of `states`, in commit order.
pub fn load_events(states: &[State]) -> Result<Vec<Event>> {
    let mut events = Vec::new();
    for line in include_str!("../../fixtures/0.1.0/events.jsonl").lines() {
        let record: Value = serde_json::from_str(line)?;
        if states.contains(&State::deserialize(&record["state"])?) {
            events.push(Event::deserialize(record)?);
        }
    }
    ensure!(!events.is_empty(), "events.jsonl has no event in the states {states:?}");
    Ok(events)
}

/// Asserts that each topic and key has the same events in the same order, without duplicates.
#[track_caller]
pub fn assert_same_order_per_key(actual: &[Event], expected: &[Event]) {
    let [actual, expected] = [actual, expected].map(|events| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        events.iter().for_each(|event| groups.entry((&event.topic, &event.key)).or_default().push(event));
        groups
    });
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()));
    for (topic_and_key, events) in &expected {
        assert_eq!(&actual[topic_and_key], events, "{topic_and_key:?}");
    }
}

/// The restored dump, on a dedicated server because its role names are fixed.
pub struct RestoredDatabase {
    pub postgres: Postgres,
}

impl RestoredDatabase {
    pub fn restore() -> Result<Self> {
        let postgres = Postgres::new(&[])?;
        for (database, file) in [("postgres", "roles.sql"), ("shop", "dump.sql")] {
            let mut psql = Command::new(postgres.get_tool_path("psql"));
            psql.args(["-X", "-v", "ON_ERROR_STOP=1", "-f", &format!("{FIXTURE_DIRECTORY}/{file}")]);
            run_command(psql.arg(postgres.url(database)))?;
        }
        Ok(Self { postgres })
    }

    pub fn get_url(&self, role: &str) -> Result<String> {
        get_role_url(&self.postgres.url("shop"), role)
    }

    pub fn build_command(&self, role: &str) -> Result<RelayCommand> {
        Ok(RelayCommand::new(BINARY).database(&self.get_url(role)?))
    }

    /// The definitions and data of the outbox, without the random `\restrict` lines.
    pub fn dump_outbox(&self) -> Result<String> {
        let mut pg_dump = Command::new(self.postgres.get_tool_path("pg_dump"));
        let dump = run_command(pg_dump.args(["--schema=outbox", &self.postgres.url("shop")]))?;
        Ok(dump.lines().filter(|line| !line.contains("restrict ")).collect::<Vec<_>>().join("\n"))
    }

    async fn get_ids_with_status(&self, status: &str) -> Result<Vec<String>> {
        let query = format!("SELECT ARRAY(SELECT id::text FROM outbox.event_status WHERE status = '{status}')");
        query_scalar(&self.get_url("shop_relay")?, &query).await
    }

    pub async fn assert_ids_with_status(&self, status: &str, expected: &[Event]) -> Result<()> {
        let mut actual_ids = self.get_ids_with_status(status).await?;
        let mut expected_ids: Vec<_> = expected.iter().map(|event| event.id.clone()).collect();
        actual_ids.sort();
        expected_ids.sort();
        assert_eq!(actual_ids, expected_ids, "status={status}");
        Ok(())
    }

    /// Checks the statuses, privileges and inbox. No relay may have run since the restore.
    pub async fn assert_state_is_preserved(&self) -> Result<()> {
        let parked = load_events(&[State::Parked])?;
        self.assert_ids_with_status("parked", &parked).await?;
        self.assert_ids_with_status("discarded", &load_events(&[State::Discarded])?).await?;
        let pending_ids = self.get_ids_with_status("pending").await?;
        for event in load_events(&[State::Replay, State::Backlog])? {
            assert!(pending_ids.contains(&event.id), "not pending: {event:?}");
        }

        let list: Value = serde_json::from_str(&self.build_command("shop_relay")?.run(&["parked", "list", "--json"])?)?;
        let entries = list["shards"][0]["parked"].as_array().context("no field `parked`")?;
        let listed_count: i64 = entries.iter().filter_map(|entry| Some(1 + entry["behind"].as_i64()?)).sum();
        assert_eq!(listed_count, parked.len() as i64, "{list}");
        for (topic, whole_topic, reason) in [("documents", false, "too large"), ("invoices", true, "does not exist")] {
            let first = parked.iter().find(|event| event.topic == topic).context(topic)?;
            let entry = entries.iter().find(|entry| entry["id"] == first.id).with_context(|| list.to_string())?;
            assert_eq!((&entry["key"], &entry["whole_topic"]), (&json!(first.key), &json!(whole_topic)));
            assert!(entry["reason"].as_str().is_some_and(|text| text.contains(reason)), "{entry}");
        }

        for (role, sql) in [
            ("shop_writer", "SELECT payload FROM outbox.events"),
            ("shop_writer", "SELECT * FROM outbox.status()"),
            ("shop_importer", "SELECT * FROM outbox.event_status"),
            ("shop_relay", "INSERT INTO outbox.events (topic, payload) VALUES ('orders', 'x')"),
        ] {
            let error = execute(&self.get_url(role)?, sql).await.expect_err(sql);
            assert!(error.to_string().contains("permission denied"), "role={role}, sql={sql}: {error}");
        }

        let seen_id = load_events(&[State::Delivered])?.remove(0).id;
        for (id, is_new) in [(seen_id, false), (Uuid::new_v4().to_string(), true)] {
            let query = format!("SELECT inbox.first_time('billing', '{id}')");
            assert_eq!(query_scalar::<bool>(&self.get_url("shop_consumer")?, &query).await?, is_new, "id={id}");
        }
        Ok(())
    }
}
