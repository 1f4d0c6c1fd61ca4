//! Upgrades a database that release 0.1.0 wrote. See `tests/fixtures/0.1.0`.

mod dump;
mod writer;

use std::process::Command;

use anyhow::Result;
use outbox_bench::broker::Broker;
use outbox_bench::consumer::Consumer;
use outbox_bench::process::{TempDirectory, run_command};
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::Kafka;
use outbox_bench::writers;
use serde::Deserialize;
use serde_json::Value;

use self::dump::{Event, RestoredDatabase, State, assert_same_order_per_key, load_events};
use self::writer::{WRITE_PATHS, Writer, wait_for_commits};
use crate::attach::wait_for_empty_backlog;
use crate::fixture::{BINARY, TIMEOUT, execute, query_scalar, run_expecting_failure, wait_for_metric, wait_until_sql};
use crate::orm::build_script_command;

/// Longer than the dump's age, so that its delivered events are not truncated.
const RETENTION: &str = "--retention=20000d";

/// Kafka must accept and keep the dump's `created_at` values, whatever the current time is.
const TOPIC_SETTINGS: [(&str, &str); 2] =
    [("retention.ms", "-1"), ("message.timestamp.after.max.ms", "9223372036854775807")];

/// The dump's topics, except `invoices`, which is blocked because it does not exist.
const EXISTING_TOPICS: [&str; 5] = ["orders", "payments", "messages", "outbox.event.Order", "documents"];

/// Reads `topics` from the beginning to their current end offsets.
async fn consume_topics(broker: &Broker, topics: &[&str]) -> Result<Vec<Event>> {
    let mut message_count = 0;
    for topic in topics {
        message_count += broker.open_message_counter(topic).await?.get_count().await? as usize;
    }
    let messages = Consumer::collect(broker, topics).await?.wait_for_messages(message_count, TIMEOUT).await?;
    Ok(messages.iter().map(Event::from_message).collect())
}

#[tokio::test(flavor = "multi_thread")]
async fn migrate_under_load_preserves_all_state_and_fails_no_writer() -> Result<()> {
    // A dedicated broker, because the dump's topic names are fixed.
    let (database, kafka) = (RestoredDatabase::restore()?, Kafka::new()?);
    let (broker, relay_url) = (kafka.broker(), database.get_url("shop_relay")?);
    for topic in EXISTING_TOPICS {
        let max_bytes = if topic == "documents" { "1024" } else { "1000000" };
        let settings = [&TOPIC_SETTINGS[..], &[("max.message.bytes", max_bytes)]].concat();
        broker.create_topic_with(topic, 3, &settings).await?;
    }
    let mut writers = Vec::new();
    for path in &WRITE_PATHS {
        writers.push(Writer::start(database.get_url(path.role)?, path));
    }
    wait_for_commits(&writers).await?;
    database.build_command("shop_owner")?.run(&["migrate"])?;
    wait_for_commits(&writers).await?;
    database.assert_state_is_preserved().await?;

    let command = database.build_command("shop_relay")?;
    let wal_relay = command.start(&["--sink", &broker.url(), RETENTION, "--reader", "wal"])?;
    wait_for_metric(&wal_relay, "outbox_streaming", |streaming| streaming == 1.0).await?;
    let table_relay = command.start(&["--sink", &broker.url(), RETENTION])?;
    wait_for_metric(&table_relay, "outbox_leases", |lease_count| lease_count == 2.0).await?;
    wait_for_commits(&writers).await?;
    let mut new_events = Vec::new();
    for writer in writers {
        new_events.extend(writer.stop().await?);
    }

    // The backlog of a blocked key or topic is parked behind the events that 0.1.0 parked.
    let undelivered = [load_events(&[State::Replay, State::Parked, State::Backlog])?, new_events.clone()].concat();
    let (blocked, unblocked): (Vec<_>, Vec<_>) = undelivered.iter().cloned().partition(Event::is_blocked);
    wait_for_empty_backlog(&command).await?;
    assert_same_order_per_key(&consume_topics(&broker, &EXISTING_TOPICS).await?, &unblocked);
    database.assert_ids_with_status("parked", &blocked).await?;

    broker.alter_topic("documents", &TOPIC_SETTINGS).await?;
    broker.create_topic_with("invoices", 3, &TOPIC_SETTINGS).await?;
    for topic in ["documents", "invoices"] {
        // Fails if a scheduled retry has already delivered the topic's events.
        command.output(&["parked", "retry", "--topic", topic])?;
    }
    wait_until_sql(&relay_url, "SELECT sum(parked) = 0 FROM outbox.status()").await?;
    let all_topics = [&EXISTING_TOPICS[..], &["invoices"]].concat();
    assert_same_order_per_key(&consume_topics(&broker, &all_topics).await?, &undelivered);

    // A new replay covers both segments of the 0.1.0 history, and skips the discarded event.
    let stored = [load_events(&[State::Delivered, State::Replay, State::Parked, State::Backlog])?, new_events].concat();
    database.assert_ids_with_status("delivered", &stored).await?;
    database.assert_ids_with_status("discarded", &load_events(&[State::Discarded])?).await?;
    command.run(&["replay", "--since", "2000-01-01T00:00:00Z"])?;
    wait_for_empty_backlog(&command).await?;
    assert_same_order_per_key(&consume_topics(&broker, &all_topics).await?, &[undelivered, stored].concat());

    for table in ["outbox_events", r#"shop."Messages""#] {
        database.build_command("shop_owner")?.run(&["detach", table])?;
        execute(&database.get_url("shop_owner")?, &format!("DROP TABLE {table}")).await?;
    }
    Ok(())
}

/// `build_command` returns a command that applies the given SQL files in one transaction.
async fn assert_printed_sql_upgrades(
    build_command: impl AsyncFn(&RestoredDatabase, &[&str]) -> Result<Command>,
) -> Result<()> {
    let (database, directory) = (RestoredDatabase::restore()?, TempDirectory::new("migration")?);
    let upgrade_path = directory.write("upgrade.sql", RelayCommand::new(BINARY).run(&["migrate", "--print"])?)?;
    let failure_path = directory.write("failure.sql", "SELECT 1 / 0;")?;
    let paths = [&*upgrade_path.to_string_lossy(), &*failure_path.to_string_lossy()];

    let original_dump = database.dump_outbox()?;
    let error = run_command(&mut build_command(&database, &paths).await?).expect_err("failure.sql succeeded");
    assert!(format!("{error:#}").contains("division by zero"), "{error:#}");
    assert!(database.dump_outbox()? == original_dump, "the failed migration was not rolled back");

    run_command(&mut build_command(&database, &paths[..1]).await?)?;
    assert!(database.dump_outbox()? != original_dump, "the migration changed nothing");
    database.assert_state_is_preserved().await?;
    let mut expected = load_events(&[State::Replay, State::Parked, State::Backlog])?;
    for path in &WRITE_PATHS {
        let writer = Writer::start(database.get_url(path.role)?, path);
        wait_for_commits(std::slice::from_ref(&writer)).await?;
        expected.extend(writer.stop().await?);
    }

    // stdout rejects nothing, so the parked events are delivered too.
    let command = database.build_command("shop_relay")?;
    for topic in ["documents", "invoices"] {
        command.run(&["parked", "retry", "--topic", topic])?;
    }
    let relay = command.start(&["--sink", "stdout", RETENTION])?;
    wait_until_sql(&database.get_url("shop_relay")?, "SELECT sum(backlog + parked) = 0 FROM outbox.status()").await?;
    let log = relay.read_log();
    let records = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let actual = records.map(|mut record| {
        record["type"] = record["headers"]["type"].clone();
        Event::deserialize(record)
    });
    assert_same_order_per_key(&actual.collect::<Result<Vec<_>, _>>()?, &expected);
    Ok(())
}

#[tokio::test]
async fn printed_sql_upgrades_atomically_with_psql() -> Result<()> {
    assert_printed_sql_upgrades(async |database, paths| {
        let mut psql = Command::new(database.postgres.get_tool_path("psql"));
        psql.args(["-X", "--single-transaction", "-v", "ON_ERROR_STOP=1", "-d", &database.get_url("shop_owner")?]);
        psql.args(paths.iter().flat_map(|path| ["-f", path]));
        Ok(psql)
    })
    .await
}

async fn assert_script_upgrades(script: &str) -> Result<()> {
    assert_printed_sql_upgrades(async |database, paths| {
        let mut command = build_script_command(script, &database.get_url("shop_owner")?).await?;
        command.args(paths);
        Ok(command)
    })
    .await
}

#[tokio::test]
async fn printed_sql_upgrades_atomically_in_a_django_migration() -> Result<()> {
    assert_script_upgrades("django_migration.py").await
}

#[tokio::test]
async fn printed_sql_upgrades_atomically_in_an_alembic_migration() -> Result<()> {
    assert_script_upgrades("alembic_migration.py").await
}

#[tokio::test]
async fn migrate_refuses_to_drop_custom_objects_silently() -> Result<()> {
    let database = RestoredDatabase::restore()?;
    let (url, command) = (database.get_url("shop_owner")?, database.build_command("shop_owner")?);
    execute(&url, "CREATE VIEW shop.topic_counts AS SELECT topic, count(*) FROM outbox.events GROUP BY 1").await?;
    for (create, drop) in [
        ("CREATE POLICY custom ON outbox.events WITH CHECK (topic <> 'x')", "DROP POLICY custom ON outbox.events"),
        ("CREATE VIEW shop.custom AS SELECT topic, payload FROM outbox.events", "DROP VIEW shop.custom"),
        ("ALTER TABLE outbox.events ADD custom int", "ALTER TABLE outbox.events DROP custom"),
    ] {
        execute(&url, create).await?;
        let error = run_expecting_failure(&command, &["migrate"])?;
        assert!(error.contains("cannot carry over") && error.contains("custom"), "{create}: {error}");
        execute(&url, drop).await?;
    }
    command.run(&["migrate"])?;
    assert!(query_scalar::<bool>(&url, "SELECT count(*) > 1 FROM shop.topic_counts").await?);
    database.assert_state_is_preserved().await
}

#[tokio::test(flavor = "multi_thread")]
async fn migrate_does_not_deadlock_with_a_polling_relay() -> Result<()> {
    let database = RestoredDatabase::restore()?;
    let mut connection = writers::connect(&database.get_url("shop_relay")?).await?;
    // The first statement of a 0.1.0 poll.
    let poller = tokio::spawn(async move {
        loop {
            if let Err(error) =
                sqlx::query("SELECT FROM outbox.shard, outbox.incarnation").execute(&mut connection).await
            {
                break error;
            }
        }
    });
    database.build_command("shop_owner")?.run(&["migrate"])?;
    let error = tokio::time::timeout(TIMEOUT, poller).await??;
    assert!(error.to_string().contains("does not exist"), "{error}");
    Ok(())
}
