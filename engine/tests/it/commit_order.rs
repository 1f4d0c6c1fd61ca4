//! Events are ordered at commit, so an ORM may insert the event before it updates the aggregate.

use std::collections::BTreeMap;

use anyhow::Result;
use outbox_bench::consumer::Consumer;
use outbox_bench::process::run_command;
use outbox_bench::stack::{Postgres, shared};
use sqlx::types::Json;

use crate::fixture::{OutboxFixture, TIMEOUT, get_role_url, make_unique_name, query_scalar, wait_for_metric};
use crate::orm::build_script_command;

const ORDER_COUNT: usize = 150;
const WRITER_COUNT: usize = 4;

/// Rejects an UPDATE that precedes the transaction's event, which would make the test vacuous.
/// A transaction has no id until its first write, and a statement trigger runs before the UPDATE's.
const SCHEMA: &str = "
    CREATE TABLE orders (id integer PRIMARY KEY, status text NOT NULL);
    CREATE FUNCTION require_prior_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        ASSERT pg_current_xact_id_if_assigned() IS NOT NULL, 'the UPDATE ran before the INSERT of the event';
        RETURN NULL;
    END $$;
    CREATE TRIGGER require_prior_write BEFORE UPDATE ON orders EXECUTE FUNCTION require_prior_write();
    CREATE ROLE app LOGIN;
    GRANT SELECT, UPDATE ON orders TO app;";

enum ReadMode {
    /// A relay with this `--reader` runs concurrently with the writers.
    Live(&'static str),
    /// The relay starts after the writers have exited.
    Backlog,
}

async fn assert_last_messages_match_rows(script: &str, mode: ReadMode) -> Result<()> {
    // A dedicated server, because any open transaction in the cluster delays slot creation.
    let postgres = Postgres::new(&[])?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 4).await?;
    outbox.execute(&format!("{SCHEMA} INSERT INTO orders SELECT generate_series(1, {ORDER_COUNT}), 'placed'")).await?;
    outbox.command.run(&["migrate", "--writer", "app"])?;
    let topic = make_unique_name("statuses");
    outbox.broker.create_topic(&topic, 3).await?;

    let mut writers = build_script_command(script, &get_role_url(&outbox.url, "app")?).await?;
    writers.args([topic.clone(), ORDER_COUNT.to_string(), WRITER_COUNT.to_string()]);
    let _relay = match mode {
        ReadMode::Live(reader) => {
            let relay = outbox.start_relay(&["--reader", reader])?;
            wait_for_metric(&relay, "outbox_streaming", |streaming| streaming == f64::from(reader == "wal")).await?;
            run_command(&mut writers)?;
            relay
        }
        ReadMode::Backlog => {
            run_command(&mut writers)?;
            outbox.start_relay(&[])?
        }
    };

    let consumer = Consumer::collect(&outbox.broker, &[&topic]).await?;
    let mut last_payloads = BTreeMap::new();
    for message in consumer.wait_for_messages(ORDER_COUNT * WRITER_COUNT, TIMEOUT).await? {
        last_payloads.insert(message.key.unwrap_or_default(), message.payload.unwrap_or_default());
    }
    let Json(mut statuses): Json<BTreeMap<String, String>> =
        query_scalar(&outbox.url, "SELECT jsonb_object_agg(id, status) FROM orders").await?;
    assert_eq!((statuses.len(), last_payloads.len()), (ORDER_COUNT, ORDER_COUNT));
    statuses.retain(|key, status| last_payloads[key.as_bytes()] != status.as_bytes());
    assert!(statuses.is_empty(), "{} of {ORDER_COUNT} keys end on a stale event: {statuses:?}", statuses.len());
    Ok(())
}

#[tokio::test]
async fn django_events_are_in_commit_order_with_the_table_reader() -> Result<()> {
    assert_last_messages_match_rows("django_writers.py", ReadMode::Live("table")).await
}

#[tokio::test]
async fn django_events_are_in_commit_order_with_the_wal_reader() -> Result<()> {
    assert_last_messages_match_rows("django_writers.py", ReadMode::Live("wal")).await
}

#[tokio::test]
async fn django_events_are_in_commit_order_from_a_backlog() -> Result<()> {
    assert_last_messages_match_rows("django_writers.py", ReadMode::Backlog).await
}

#[tokio::test]
async fn sqlalchemy_events_are_in_commit_order_with_the_table_reader() -> Result<()> {
    assert_last_messages_match_rows("sqlalchemy_writers.py", ReadMode::Live("table")).await
}

#[tokio::test]
async fn sqlalchemy_events_are_in_commit_order_with_the_wal_reader() -> Result<()> {
    assert_last_messages_match_rows("sqlalchemy_writers.py", ReadMode::Live("wal")).await
}

#[tokio::test]
async fn sqlalchemy_events_are_in_commit_order_from_a_backlog() -> Result<()> {
    assert_last_messages_match_rows("sqlalchemy_writers.py", ReadMode::Backlog).await
}
