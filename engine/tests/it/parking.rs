//! Operator commands for parked and delivered events.

use anyhow::Result;
use outbox_bench::audit::Outcome;
use outbox_bench::consumer::Consumer;
use outbox_bench::relay::Relay;
use outbox_bench::workload::Workload;
use serde_json::Value;
use uuid::Uuid;

use crate::fixture::{OutboxFixture, TIMEOUT, make_unique_name, query_scalar, run_expecting_failure, wait_for_metric};

/// Writes three events with key `k`. The broker rejects the second, whose ledger serial is 1.
async fn create_blocked_key(arguments: &[&str]) -> Result<(OutboxFixture, Relay, Uuid)> {
    let outbox = OutboxFixture::new(2).await?;
    outbox.broker.alter_topic(&outbox.topic, &[("max.message.bytes", "10240")]).await?;
    let mut transaction = outbox.begin().await?;
    transaction.insert_events(&outbox.topic, &["k"], 32).await?;
    let id = transaction.insert_events(&outbox.topic, &["k"], 50_000).await?[0];
    transaction.insert_events(&outbox.topic, &["k", "other"], 32).await?;
    transaction.commit().await?;
    let relay = outbox.start_relay(arguments)?;
    outbox.wait_until("SELECT count(*) = 2 FROM outbox.parked").await?;
    outbox.wait_for_delivered(2).await?;
    Ok((outbox, relay, id))
}

#[tokio::test]
async fn a_key_stays_blocked_across_restarts_until_its_event_is_discarded() -> Result<()> {
    let (outbox, mut relay, id) = create_blocked_key(&[]).await?;
    relay.terminate(TIMEOUT)?;
    let relay = outbox.start_relay(&[])?;
    outbox.write_events(&["k", "other"]).await?;
    wait_for_metric(&relay, "outbox_parked_events", |parked| parked == 3.0).await?;
    outbox.wait_for_delivered(3).await?;
    assert_eq!(outbox.ledger.get_counts().delivered_count, 3);

    let list: Value = serde_json::from_str(&outbox.command.run(&["parked", "list", "--json"])?)?;
    let (entry, id) = (&list["shards"][0]["parked"][0], id.to_string());
    assert_eq!(
        (entry["id"].as_str(), entry["key"].as_str(), entry["behind"].as_i64()),
        (Some(&*id), Some("k"), Some(2))
    );
    assert!(entry["reason"].as_str().unwrap().contains("too large"));
    assert!(!outbox.command.run(&["parked", "show", &id])?.contains("\\x"));
    assert!(outbox.command.run(&["parked", "show", &id, "--payload"])?.contains("\\x"));
    assert!(run_expecting_failure(&outbox.command, &["status", "--check"])?.contains("3 events are parked"));
    assert_eq!(outbox.count_rows("outbox.event_status WHERE status = 'parked'").await?, 3);

    assert!(outbox.command.run(&["parked", "discard", &id])?.contains("released 2"));
    outbox.ledger.record_outcome(1..2, Outcome::Uncommitted);
    outbox.audit().await?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.blocked_keys)").await?;
    let status = format!("SELECT string_agg(status, ',') FROM outbox.event_status WHERE id = '{id}'");
    assert_eq!(query_scalar::<String>(&outbox.url, &status).await?, "discarded");
    assert!(run_expecting_failure(&outbox.command, &["parked", "discard", &id])?.contains("no such event"));
    assert!(outbox.command.run(&["replay", "--since", "1h"])?.contains("5 events will"));
    outbox.wait_for_caught_up_cursors().await?;
    outbox.command.run(&["status", "--check"]).map(drop)
}

#[tokio::test]
async fn the_attempt_count_saturates_and_retry_skips_the_backoff() -> Result<()> {
    let (outbox, _relay, id) = create_blocked_key(&[]).await?;
    outbox.execute("UPDATE outbox.blocked_keys SET attempts = 2147483647, reason = '', retry_at = now()").await?;
    let capped = "attempts = 2147483647 AND reason <> '' AND retry_at BETWEEN now() + '20s' AND now() + '60s'";
    outbox.wait_until(&format!("SELECT {capped} FROM outbox.blocked_keys")).await?;
    outbox.execute("UPDATE outbox.blocked_keys SET retry_at = now() + '1 day'").await?;
    outbox.broker.alter_topic(&outbox.topic, &[]).await?;
    outbox.command.run(&["parked", "retry", &id.to_string()])?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn the_retry_delay_grows_with_the_blocked_key_count() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    outbox.broker.alter_topic(&outbox.topic, &[("max.message.bytes", "1024")]).await?;
    outbox.load_backlog(Workload { payload_bytes: vec![4000], keys: 10_000_000, ..Workload::default() }, 1500).await?;
    let _relay = outbox.start_relay(&[])?;
    // With a single blocked key, the first retry delay is at most 1 second.
    let delayed_retries = "outbox.blocked_keys JOIN outbox.parked USING (partition, blocked_hash) WHERE attempts = 1 AND retry_at > parked_at + '3s'";
    outbox.wait_until(&format!("SELECT EXISTS (SELECT FROM {delayed_retries})")).await
}

#[tokio::test]
async fn dead_lettering_sends_the_event_with_its_reason_and_unblocks_the_key() -> Result<()> {
    let (broker, dead_letter_topic) = (outbox_bench::stack::shared::get_kafka()?, make_unique_name("dead"));
    broker.create_topic(&dead_letter_topic, 1).await?;
    let consumer = Consumer::collect(&broker, &[&dead_letter_topic]).await?;
    let (outbox, _relay, id) = create_blocked_key(&["--dead-letter-topic", &dead_letter_topic]).await?;
    outbox.ledger.record_outcome(1..2, Outcome::Uncommitted);
    outbox.audit().await?;
    let messages = consumer.wait_for_messages(1, TIMEOUT).await?;
    assert_eq!((messages.len(), messages[0].payload.as_ref().unwrap().len()), (1, 50_000));
    assert_eq!(
        (messages[0].get_header("id"), messages[0].get_header("outbox-topic")),
        (Some(&*id.to_string()), Some(&*outbox.topic))
    );
    assert!(messages[0].get_header("outbox-reason").unwrap().contains("too large"));
    Ok(())
}

#[tokio::test]
async fn a_blocked_key_is_not_dead_lettered_for_a_topic_error() -> Result<()> {
    let (outbox, mut relay, id) = create_blocked_key(&[]).await?;
    relay.terminate(TIMEOUT)?;
    outbox.command.run(&["parked", "discard", &id.to_string()])?;
    outbox.broker.delete_topic(&outbox.topic).await?;
    let dead_letter_topic = make_unique_name("dead");
    outbox.broker.create_topic(&dead_letter_topic, 1).await?;
    let relay = outbox.start_relay(&["--dead-letter-topic", &dead_letter_topic])?;
    let force_retry = async || {
        outbox.execute("UPDATE outbox.blocked_keys SET retry_at = now()").await?;
        Ok(relay.get_metric("outbox_refused_total")? >= 5.0)
    };
    outbox_bench::wait::wait_until("5 rejections", TIMEOUT, force_retry).await?;
    assert_eq!(outbox.count_rows("outbox.parked").await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_replay_sends_only_matching_events_and_the_latest_event_last() -> Result<()> {
    let outbox = OutboxFixture::new(2).await?;
    let topic = make_unique_name("replayed");
    outbox.broker.create_topic(&topic, 1).await?;
    let consumer = Consumer::collect(&outbox.broker, &[&topic]).await?;
    let _relay = outbox.start_relay(&[])?;
    // The last event of key `a` has a `created_at` before `--since`.
    let insert = format!(
        "INSERT INTO outbox.events (topic, key, payload, created_at)
         SELECT '{topic}', key, key || n, now() - CASE WHEN n IN (1, 4) THEN interval '1 hour' ELSE '0' END
         FROM generate_series(1, 4) n, unnest('{{a,b,c,d}}'::text[]) key ORDER BY n"
    );
    outbox.execute(&insert).await?;
    outbox.write_events(&["a"]).await?;
    outbox.wait_for_caught_up_cursors().await?;

    let replay = ["replay", "--since", "10m", "--topic", &topic, "--key", "a"];
    assert!(outbox.command.run(&[&replay[..], &["--dry-run"]].concat())?.contains("3 events would"));
    assert!(outbox.command.run(&replay)?.contains("3 events will"));
    outbox.wait_for_caught_up_cursors().await?;
    let replayed: Vec<_> = consumer.wait_for_messages(19, TIMEOUT).await?[16..]
        .iter()
        .map(|message| message.payload.clone().unwrap())
        .collect();
    assert_eq!(replayed, [b"a2", b"a3", b"a4"]);
    assert_eq!(outbox.broker.open_message_counter(&topic).await?.get_count().await?, 19);
    assert_eq!(outbox.audit().await?.duplicate_count, 0);

    assert!(outbox.command.run(&["replay", "--since", "2000-01-01T00:00:00Z"])?.contains("17 events"));
    consumer.wait_for_messages(35, TIMEOUT).await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_stops_delivery_and_causes_no_duplicates() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let _relays = [outbox.start_relay(&[])?, outbox.start_relay(&["--reader", "wal"])?];
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(500).await?;
    outbox.command.run(&["pause"])?;
    let counter = outbox.broker.open_message_counter(&outbox.topic).await?;
    let count_at_pause = counter.get_count().await?;
    outbox.wait_until("SELECT sum(backlog) > 1000 FROM outbox.status()").await?;
    assert_eq!(counter.get_count().await?, count_at_pause);
    assert!(run_expecting_failure(&outbox.command, &["status", "--check"])?.contains("paused"));
    outbox.command.run(&["resume"])?;
    writers.stop().await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    Ok(())
}
