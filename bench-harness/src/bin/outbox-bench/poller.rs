//! A typical polling relay, optimized: batches, SKIP LOCKED, rows found again by `ctid`,
//! index scans only, no wait for its own commits, and one round trip when there is nothing to do.

use crate::publisher::Publisher;
use crate::scenario::PollerSettings;
use anyhow::{Context, Result};
use outbox_bench::process::{Process, Signal, TempDirectory};
use outbox_bench::workload::{EventTable, HeaderColumns};
use outbox_bench::writers::execute;
use serde::{Deserialize, Serialize};
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Row};
use std::process::Command;
use std::sync::Arc;

/// Passes the [`Poller`] to its process. Arguments would show its passwords to every user.
const CONFIG_VARIABLE: &str = "BENCH_POLLER";

pub const TABLE: EventTable = EventTable::new("polled", "id, topic, key, payload", HeaderColumns::Text);

#[derive(Clone, Deserialize, Serialize)]
pub struct Poller {
    pub database_url: String,
    pub broker_url: String,
    pub topic: String,
    /// Deletes rows, rather than updating their status.
    pub deletes_rows: bool,
    pub is_bulk: bool,
    pub settings: PollerSettings,
}

/// The expression that assigns a row to one of several connections.
fn build_connection_index_sql(connections: u16) -> Option<String> {
    (connections > 1).then(|| format!("((hashtext(key) & 2147483647) % {connections})"))
}

pub fn build_schema_sql(deletes_rows: bool, connections: u16) -> String {
    let order =
        build_connection_index_sql(connections).map_or("position".into(), |index_sql| format!("{index_sql}, position"));
    let (status, pending) = match deletes_rows {
        true => ("", ""),
        false => (", status text NOT NULL DEFAULT 'pending', PRIMARY KEY (position)", "WHERE status = 'pending'"),
    };
    format!(
        "CREATE TABLE polled (position bigserial, id uuid NOT NULL, topic text NOT NULL, key text, payload text,
                              type text, traceparent text, created_at timestamptz NOT NULL DEFAULT now(){status});
         CREATE INDEX ON polled ({order}) {pending}"
    )
}

impl Poller {
    pub fn spawn(&self, directory: &TempDirectory) -> Result<Process> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("poller").env(CONFIG_VARIABLE, serde_json::to_string(self)?);
        Process::spawn(&mut command, directory.join("log"), Signal::SIGKILL)
    }

    fn build_claim_sql(&self, connection_index: u16) -> String {
        let key_filter = build_connection_index_sql(self.settings.connections)
            .map_or("true".into(), |index_sql| format!("{index_sql} = {connection_index}"));
        let (change, pending) = match self.deletes_rows {
            true => ("DELETE FROM polled", "true"),
            false => ("UPDATE polled SET status = 'sent'", "status = 'pending'"),
        };
        format!(
            "{change} WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM polled WHERE {pending} AND {key_filter} ORDER BY position LIMIT {} FOR UPDATE SKIP LOCKED))
             RETURNING position, id, topic, key, payload, type, traceparent",
            self.settings.batch
        )
    }

    async fn poll_table(self, connection_index: u16) -> Result<()> {
        let mut connection =
            self.database_url.parse::<PgConnectOptions>()?.application_name("poller").connect().await?;
        let mut publisher = Publisher::connect(&self.broker_url.parse()?, &self.topic, self.is_bulk).await?;
        let claim_sql: Arc<str> = self.build_claim_sql(connection_index).into();
        let settings =
            "SET synchronous_commit = off; SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off";
        execute(&mut connection, settings).await?;
        execute(&mut connection, "BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        loop {
            let mut rows = sqlx::query(AssertSqlSafe(claim_sql.clone())).fetch_all(&mut connection).await?;
            rows.sort_by_cached_key(|row| row.get::<i64, _>(0));
            for row in &rows {
                let headers = [("type", 5), ("traceparent", 6)]
                    .into_iter()
                    .filter_map(|(name, column)| Some((name, row.get::<Option<&str>, _>(column)?)));
                publisher.send(row.get(1), row.get(2), row.get(3), row.get_unchecked(4), headers).await?;
            }
            if !rows.is_empty() {
                publisher.flush().await?;
                execute(&mut connection, "COMMIT AND CHAIN").await?;
            }
            if rows.len() < self.settings.batch {
                tokio::time::sleep(self.settings.interval).await;
            }
        }
    }
}

pub async fn run() -> Result<()> {
    let poller: Poller = serde_json::from_str(
        &std::env::var(CONFIG_VARIABLE).context("BENCH_POLLER is not set: only the harness starts a poller")?,
    )?;
    let mut tasks: tokio::task::JoinSet<_> =
        (0..poller.settings.connections).map(|connection_index| poller.clone().poll_table(connection_index)).collect();
    tasks.join_next().await.context("a poller needs a connection")??
}
