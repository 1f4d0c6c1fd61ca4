//! The crate as a dependency.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use outbox_bench::consumer::Consumer;
use outbox_bench::stack::shared;
use outbox_bench::{process, writers};
use outbox_relay::{Event, Options, Relay, SinkSettings, inbox};
use sqlx::{Connection, PgPool};
use uuid::Uuid;

use crate::fixture::{OutboxFixture, TIMEOUT, create_migrated_database, execute, make_unique_name, query_scalar};

#[tokio::test(flavor = "multi_thread")]
async fn an_embedded_relay_delivers_committed_events_and_stops_on_request() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let (topic, id) = (&outbox.topic, Uuid::new_v4());
    let consumer = Consumer::collect(&outbox.broker, &[topic]).await?;
    let shards = vec![outbox.url.parse().map_err(anyhow::Error::msg)?];
    let sink = SinkSettings::parse(&outbox.broker.url()).map_err(anyhow::Error::msg)?;
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let relay = tokio::spawn(Relay::new(Options::new(shards, sink))?.run(async { drop(stopped.await) }));

    let events = [
        Event::json(topic, &[1, 2])?.id(id).header("type", "Paid"),
        Event::text(topic, "é"),
        Event::bytes(topic, [0, 255]),
        Event::tombstone(topic),
    ]
    .map(|event| event.key("42"));
    let mut connection = writers::connect(&outbox.url).await?;
    let mut transaction = connection.begin().await?;
    outbox_relay::write_all(&mut transaction, &events).await?;
    transaction.rollback().await?;
    let mut transaction = connection.begin().await?;
    let mut ids = outbox_relay::write_all(&mut transaction, &events).await?;
    for event in &events {
        ids.push(outbox_relay::write(&mut transaction, event).await?);
    }
    transaction.commit().await?;

    let messages = consumer.wait_for_messages(8, TIMEOUT).await?;
    let payloads: [Option<&[u8]>; 4] = [Some(b"[1,2]"), Some("é".as_bytes()), Some(&[0, 255]), None];
    assert_eq!((messages.len(), ids[0], ids[4]), (8, id, id));
    for (index, message) in messages.iter().enumerate() {
        assert_eq!(message.get_header("id"), Some(&*ids[index].to_string()));
        assert_eq!((message.key.as_deref(), message.payload.as_deref()), (Some(&b"42"[..]), payloads[index % 4]));
        assert_eq!(message.get_header("type"), (index % 4 == 0).then_some("Paid"));
    }
    drop(stop);
    tokio::time::timeout(TIMEOUT, relay).await???;
    assert_eq!(outbox.count_rows("outbox.cursors WHERE owner IS NOT NULL").await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_batch_keeps_its_order_and_needs_only_writer_privileges() -> Result<()> {
    let ((url, command), role) = (create_migrated_database()?, make_unique_name("app"));
    execute(&url, &format!("CREATE ROLE {role}")).await?;
    command.run(&["migrate", "--writer", &role])?;
    let mut connection = writers::connect(&url).await?;
    writers::execute(&mut connection, &format!("SET ROLE {role}")).await?;
    let mut transaction = connection.begin().await?;
    assert!(outbox_relay::write_all(&mut transaction, &[]).await?.is_empty());
    let ids = outbox_relay::write_all(&mut transaction, &vec![Event::text("t", "same").key("k"); 20_000]).await?;
    transaction.commit().await?;
    assert_eq!(query_scalar::<Vec<Uuid>>(&url, "SELECT array_agg(DISTINCT id) FROM outbox.log").await?.len(), 20_000);
    assert!(query_scalar::<Vec<Uuid>>(&url, "SELECT array_agg(id ORDER BY position) FROM outbox.log").await? == ids);

    let reserved = Event::text("t", "x").header("id", "1");
    let error = outbox_relay::write(&mut connection.begin().await?, &reserved).await.unwrap_err();
    assert!(error.as_database_error().is_some_and(|error| error.is_check_violation()), "{error}");
    Ok(())
}

#[tokio::test]
async fn the_inbox_installs_concurrently_and_does_not_record_a_rolled_back_id() -> Result<()> {
    let (url, role, id) = (shared::create_database()?, make_unique_name("consumer"), Uuid::new_v4());
    let pool = PgPool::connect(&url).await?;
    tokio::try_join!(inbox::install(&pool), inbox::install(&pool), inbox::install(&pool))?;
    execute(&url, &format!("CREATE ROLE {role}")).await?;
    inbox::grant(&pool, &role).await?;
    inbox::set_retention(&pool, Duration::from_secs(90)).await?;
    assert_eq!(query_scalar::<String>(&url, "SELECT inbox.retention()::text").await?, "00:01:30");
    for (is_new, commit) in [(true, false), (true, true), (false, true)] {
        let mut transaction = pool.begin().await?;
        writers::execute(&mut transaction, &format!("SET LOCAL ROLE {role}")).await?;
        assert_eq!(inbox::first_time(&mut transaction, "billing", id).await?, is_new);
        if commit { transaction.commit().await? } else { transaction.rollback().await? }
    }
    Ok(())
}

#[test]
fn writing_events_does_not_depend_on_a_broker_client() -> Result<()> {
    let get_dependency_tree = |features: &str| {
        let arguments = ["tree", "--locked", "-p", "outbox-relay", "--no-default-features", "--edges", "no-dev"];
        process::run_command(Command::new(env!("CARGO")).args(arguments).args(["--features", features]))
    };
    let (writer_tree, relay_tree) = (get_dependency_tree("")?, get_dependency_tree("default")?);
    assert!(writer_tree.contains("sqlx"), "{writer_tree}");
    for client in ["rdkafka", "lapin"] {
        assert!(relay_tree.contains(client), "{client} is not a dependency of the relay");
        assert!(!writer_tree.contains(client), "{writer_tree}");
    }
    Ok(())
}
