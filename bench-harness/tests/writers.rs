//! The ledger describes what the writers committed. A plain table takes the place of outbox and broker.

use anyhow::Result;
use outbox_bench::audit::{AuditResult, Ledger};
use outbox_bench::consumer::Message;
use outbox_bench::stack::{PgBouncer, Postgres, shared};
use outbox_bench::wait::wait_until;
use outbox_bench::workload::{EventTable, HeaderColumns, Workload};
use outbox_bench::writers::{Writers, connect, execute};
use sqlx::AssertSqlSafe;
use std::time::Duration;

/// Gives each event one position at INSERT, and another from a deferred trigger.
const SCHEMA: &str = "
    CREATE TABLE events (insert_position serial, id uuid, topic text, key text, payload text, headers jsonb);
    CREATE TABLE commits (commit_position serial, id uuid);
    CREATE FUNCTION record_commit() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO commits (id) VALUES (NEW.id); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER record_commit AFTER INSERT ON events INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION record_commit()";

async fn start_writers(url: &str, workload: Workload) -> Result<(Ledger, Writers)> {
    execute(&mut connect(url).await?, SCHEMA).await?;
    let table = EventTable::new("events", "id, topic, key, payload", HeaderColumns::Json);
    let ledger = Ledger::default();
    let writers = Writers::start(url, &ledger, &Workload { table, ..workload }).await?;
    Ok((ledger, writers))
}

async fn wait_for_commits(ledger: &Ledger) -> Result<()> {
    let target_count = ledger.get_counts().committed_count + 300;
    let has_committed = async || Ok(ledger.get_counts().committed_count > target_count);
    wait_until("commits", Duration::from_secs(60), has_committed).await.map(drop)
}

async fn deliver_rows(url: &str, ledger: &Ledger, order_column: &str) -> Result<AuditResult> {
    let sql = format!(
        "SELECT id::text, topic, key, payload, headers->>'type', headers->>'traceparent'
         FROM events JOIN commits USING (id) ORDER BY {order_column}"
    );
    let rows: Vec<(String, String, String, String, String, String)> =
        sqlx::query_as(AssertSqlSafe(sql)).fetch_all(&mut connect(url).await?).await?;
    for (id, topic, key, payload, event_type, traceparent) in rows {
        let headers = [("id", id), ("type", event_type), ("traceparent", traceparent)];
        ledger.record_delivery(&Message {
            topic,
            key: Some(key.into()),
            payload: Some(payload.into()),
            headers: headers.map(|(name, value)| (name.into(), value.into())).into(),
            ..Message::default()
        });
    }
    Ok(ledger.get_counts())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_ledger_matches_the_table_after_crashes() -> Result<()> {
    let mut postgres = Postgres::new(&[])?;
    let url = postgres.create_database()?;
    let (ledger, writers) = start_writers(&url, Workload::adversarial("orders")).await?;
    wait_for_commits(&ledger).await?;
    postgres.crash_backend()?;
    wait_for_commits(&ledger).await?;
    postgres.crash();
    postgres.start()?;
    wait_for_commits(&ledger).await?;
    writers.stop().await?;

    let pooler = PgBouncer::new(&postgres, &[])?;
    deliver_rows(&pooler.url(&url)?, &ledger, "insert_position").await?.ensure_passed()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_audit_expects_lock_order_wherever_the_insert_is() -> Result<()> {
    for (insert_first, order_column, is_ordered) in
        [(false, "commit_position", true), (true, "commit_position", true), (true, "insert_position", false)]
    {
        let url = shared::create_database()?;
        // Unthrottled writers on one key queue for its lock, and PostgreSQL does not grant row locks in FIFO order.
        let workload = Workload { insert_first, keys: 1, rate: None, ..Workload::adversarial("orders") };
        let (ledger, writers) = start_writers(&url, workload).await?;
        wait_for_commits(&ledger).await?;
        writers.stop().await?;
        let result = deliver_rows(&url, &ledger, order_column).await?;
        let context = format!("insert_first={insert_first}, order_column={order_column}: {result}");
        assert_eq!(result.out_of_order_count == 0, is_ordered, "{context}");
        assert_eq!(result.lost_count + result.phantom_count + result.corrupted_count, 0, "{context}");
    }
    Ok(())
}
