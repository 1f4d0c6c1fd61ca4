//! One contract for every sink and both readers.

use std::process::Stdio;

use anyhow::Result;
use outbox_bench::broker::Broker;
use outbox_bench::consumer::Consumer;
use outbox_bench::stack::{Postgres, shared};
use outbox_bench::workload::{Distribution, Workload};
use serde_json::{Value, json};

use crate::fixture::{
    OutboxFixture, TIMEOUT, create_migrated_database, execute, make_unique_name, query_scalar, wait_for_metric,
};

macro_rules! contract {
    ($($name:ident: $broker:expr, $reader:expr, $settings:expr;)*) => {$(
        mod $name {
            use super::*;

            #[tokio::test]
            async fn payloads_are_delivered_byte_for_byte() -> Result<()> {
                let (_postgres, outbox) = create_fixture($broker?, $settings).await?;
                super::payloads_are_delivered_byte_for_byte(outbox, $reader).await
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn adversarial_writers_and_relay_failures_lose_no_event() -> Result<()> {
                let (_postgres, outbox) = create_fixture($broker?, $settings).await?;
                super::adversarial_writers_and_relay_failures_lose_no_event(outbox, $reader).await
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn a_missing_topic_blocks_no_other_topic_and_recovers_in_order() -> Result<()> {
                let (_postgres, outbox) = create_fixture($broker?, $settings).await?;
                super::a_missing_topic_blocks_no_other_topic(outbox, $reader).await
            }
        }
    )*};
}

contract! {
    kafka: shared::get_kafka(), "table", &[];
    kafka_from_the_wal: shared::get_kafka(), "wal", &[];
    rabbitmq: shared::get_rabbitmq(), "table", &[];
    rabbitmq_quorum_from_the_wal: shared::get_rabbitmq(), "wal", &[("x-queue-type", "quorum")];
}

/// Uses a dedicated server, because any open transaction in the cluster delays slot creation.
async fn create_fixture(broker: Broker, settings: &[(&str, &str)]) -> Result<(Postgres, OutboxFixture)> {
    let postgres = Postgres::new(&[])?;
    let mut outbox = OutboxFixture::with_servers(postgres.create_database()?, broker, 4).await?;
    outbox.topic = make_unique_name("orders");
    outbox.create_audited_topic(&outbox.topic.clone(), settings).await?;
    Ok((postgres, outbox))
}

async fn payloads_are_delivered_byte_for_byte(outbox: OutboxFixture, reader: &str) -> Result<()> {
    let topic = make_unique_name("bytes");
    outbox.broker.create_topic(&topic, 1).await?;
    let consumer = Consumer::collect(&outbox.broker, &[&topic]).await?;
    let relay = outbox.start_relay(&["--reader", reader])?;
    wait_for_metric(&relay, "outbox_streaming", |streaming| (streaming == 1.0) == (reader == "wal")).await?;
    let id = uuid::Uuid::new_v4();
    let insert = format!(
        r#"INSERT INTO outbox.events (topic, key, id, payload, payload_bytes, tombstone, headers, created_at) VALUES
           ('{topic}', 'zażółć', '{id}', '{{"b":  1, "a": "☃"}}', NULL, false,
            '{{"type": "Paid", "n": 1.50, "ok": true, "q": "a\"b", "traceparent": "00-ab-cd-01"}}', '2026-01-02 03:04:05Z'),
           ('{topic}', 'zażółć', NULL, NULL, '\x00ff80', false, NULL, NULL),
           ('{topic}', 'zażółć', NULL, '', NULL, false, NULL, NULL),
           ('{topic}', 'zażółć', NULL, repeat('toast ', 100000), NULL, false, NULL, NULL),
           ('{topic}', 'zażółć', NULL, NULL, NULL, true, NULL, NULL)"#
    );
    outbox.execute(&insert).await?;
    consumer.wait_for_messages(5, TIMEOUT).await?;
    outbox.execute(&format!("INSERT INTO outbox.events (topic, payload) VALUES ('{topic}', 'keyless')")).await?;
    let messages = consumer.wait_for_messages(6, TIMEOUT).await?;

    let first = &messages[0];
    assert_eq!((first.key.as_deref(), first.timestamp), (Some("zażółć".as_bytes()), Some(1_767_323_045_000)));
    let id = id.to_string();
    for (name, value) in
        [("id", &*id), ("type", "Paid"), ("n", "1.50"), ("ok", "true"), ("q", "a\"b"), ("traceparent", "00-ab-cd-01")]
    {
        assert_eq!(first.get_header(name), Some(value));
    }
    let payloads: Vec<_> = messages.iter().map(|message| message.payload.clone().unwrap_or_default()).collect();
    let long = "toast ".repeat(100_000);
    assert!(payloads == [r#"{"b":  1, "a": "☃"}"#.as_bytes(), b"\0\xff\x80", b"", long.as_bytes(), b"", b"keyless"]);
    if matches!(outbox.broker, Broker::Kafka(_)) {
        assert!(messages[2].payload.is_some() && messages[4].payload.is_none(), "empty is not null");
    }
    assert_eq!(messages[5].key, None);
    Ok(())
}

async fn adversarial_writers_and_relay_failures_lose_no_event(outbox: OutboxFixture, reader: &str) -> Result<()> {
    let start = || outbox.start_relay(&["--reader", reader, "--retention", "500ms"]);
    let (mut killed, mut stopped) = (start()?, start()?);
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(1000).await?;
    killed.kill()?;
    let _survivor = start()?;
    outbox.wait_for_more_deliveries(1000).await?;
    assert!(stopped.terminate(TIMEOUT)?.success());
    outbox.wait_until("SELECT bool_and(owner IS NOT NULL) FROM outbox.status()").await?;
    outbox.wait_for_more_deliveries(2000).await?;
    writers.stop().await?;
    outbox.audit().await?;
    outbox.wait_for_caught_up_cursors().await?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.log)").await?;
    let log_tables = "pg_stat_user_tables WHERE relid IN (SELECT relation FROM outbox.leaves)";
    outbox.wait_until(&format!("SELECT sum(n_tup_ins) > 0 FROM {log_tables}")).await?;
    let modified_tables = &format!("{log_tables} AND n_tup_upd + n_tup_del > 0");
    assert_eq!((outbox.count_rows(modified_tables).await?, outbox.count_rows("outbox.parked").await?), (0, 0));
    Ok(())
}

async fn a_missing_topic_blocks_no_other_topic(mut outbox: OutboxFixture, reader: &str) -> Result<()> {
    // Several times the relay's memory budget.
    const EVENTS: u64 = 10_000;
    let _relay = outbox.start_relay(&["--reader", reader, "--memory", "2MiB", "--retention", "200ms"])?;
    let late = Workload { topic: make_unique_name("late"), keys: 500, ..Workload::default() };
    outbox_bench::writers::load_backlog(&outbox.url, &outbox.ledger, &late, EVENTS).await?;
    outbox.load_backlog(Workload { distribution: Distribution::Zipf, ..Workload::default() }, 1000).await?;
    outbox.wait_for_delivered(1000).await?;
    outbox
        .wait_until(&format!("SELECT count(*) = {EVENTS} AND NOT EXISTS (TABLE outbox.log) FROM outbox.parked"))
        .await?;

    let writers = outbox_bench::writers::Writers::start(
        &outbox.url,
        &outbox.ledger,
        &Workload { rate: Some(100.0), ..Workload::adversarial(&late.topic) },
    )
    .await?;
    outbox.create_audited_topic(&late.topic, &[]).await?;
    // The topic must be unblocked although new events keep arriving for it.
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.blocked_keys)").await?;
    writers.stop().await?;
    outbox.audit().await.map(drop)
}

/// The first events are read as rows and most later ones packed, except those near the large event.
#[tokio::test]
async fn stdout_prints_a_backlog_as_stored_in_json_lines() -> Result<()> {
    const ROUNDS: usize = 5000;
    let (url, command) = create_migrated_database()?;
    let insert = format!(
        r#"INSERT INTO outbox.events (topic, key, payload, payload_bytes, tombstone, headers)
           SELECT 't', 'ķ', CASE WHEN (n, kind) = (2500, 0) THEN repeat('x', 900000) ELSE payload END, bytes::bytea, tombstone, headers::jsonb
           FROM generate_series(0, {ROUNDS} - 1) n, (VALUES
               (0, E'a\n☃', NULL, false, '{{"n": 1}}'), (1, NULL, '\xff00fe', false, NULL),
               (2, NULL, NULL, true, NULL), (3, '', NULL, false, '{{}}')) kinds (kind, payload, bytes, tombstone, headers)
           ORDER BY n, kind"#
    );
    execute(&url, &insert).await?;
    let relay = command.start(&["--sink", "stdout"])?;
    wait_for_metric(&relay, "outbox_delivered_total", |delivered| delivered >= 4.0 * ROUNDS as f64).await?;
    let lines: Vec<Value> = relay.read_log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert_eq!(lines.len(), 4 * ROUNDS);
    for (n, round) in lines.chunks(4).enumerate() {
        let text = if n == 2500 { "x".repeat(900_000) } else { "a\n☃".into() };
        assert!(round[0]["payload"] == text && round[0]["headers"] == json!({"n": "1"}), "round {n}");
        assert!(round[1]["payload_base64"] == "/wD+" && round[2].get("payload") == Some(&Value::Null), "round {n}");
        assert!(round[3]["payload"] == "" && round.iter().all(|line| line["key"] == "ķ"), "round {n}");
    }
    Ok(())
}

#[tokio::test]
async fn a_closed_stdout_terminates_the_relay_and_leaves_the_event_pending() -> Result<()> {
    let (url, command) = create_migrated_database()?;
    execute(&url, "INSERT INTO outbox.events (topic, payload) VALUES ('t', 'x')").await?;
    let (_, closed) = std::io::pipe()?;
    let mut relay = tokio::process::Command::from(command.build_command(&["run", "--sink", "stdout"]));
    let relay = relay.stdout(closed).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let output = tokio::time::timeout(TIMEOUT, relay.wait_with_output()).await??;
    assert!(!output.status.success() && String::from_utf8(output.stderr)?.contains("cannot write to stdout"));
    assert_eq!(query_scalar::<String>(&url, "SELECT status FROM outbox.event_status").await?, "pending");
    Ok(())
}
