//! Failure modes of the WAL reader. The contract that it shares with the table reader is in `sinks`.

use std::time::Duration;

use anyhow::Result;
use outbox_bench::audit::{ContentHash, Outcome};
use outbox_bench::proxy::Proxy;
use outbox_bench::relay::{Relay, RelayCommand};
use outbox_bench::stack::{Postgres, shared};
use outbox_bench::workload::Workload;
use outbox_bench::{
    wait::{wait_until, wait_until_blocking},
    writers,
};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::fixture::{
    BINARY, OutboxFixture, TIMEOUT, execute, make_unique_name, query_scalar, run_expecting_failure, spawn_child,
    wait_for_metric,
};

const IS_STREAMING: &str = "SELECT bool_or(reader = 'wal') FROM outbox.relays";

fn start_dedicated_server(settings: &[(&str, &str)]) -> Result<(Postgres, String, RelayCommand)> {
    let postgres = Postgres::new(settings)?;
    let url = postgres.create_database()?;
    let command = RelayCommand::new(BINARY).database(&url);
    command.run(&["migrate"])?;
    Ok((postgres, url, command))
}

async fn start_streaming_relay(
    settings: &[(&str, &str)],
    arguments: &[&str],
) -> Result<(Postgres, OutboxFixture, Relay)> {
    let postgres = Postgres::new(settings)?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 4).await?;
    let relay = outbox.start_relay(&[&["--reader", "wal"], arguments].concat())?;
    outbox.wait_until(IS_STREAMING).await?;
    Ok((postgres, outbox, relay))
}

async fn wait_for_streaming(relay: &Relay) -> Result<()> {
    wait_for_metric(relay, "outbox_streaming", |streaming| streaming == 1.0).await
}

fn set_synchronous_standby_names(primary: &Postgres, names: &str) -> Result<()> {
    primary.run_sql(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"))?;
    primary.run_sql("SELECT pg_reload_conf()").map(drop)
}

async fn wait_for_reader_status(outbox: &OutboxFixture, reason: &str) -> Result<()> {
    outbox.wait_until(&format!("SELECT bool_or(reader LIKE '%{reason}%') FROM outbox.relays")).await
}

#[tokio::test]
async fn events_come_from_the_stream_and_no_slot_outlives_the_relay() -> Result<()> {
    let (_postgres, outbox, mut relay) = start_streaming_relay(&[], &[]).await?;
    outbox.write_events(&["a"]).await?;
    outbox.audit().await?;
    assert!(outbox.command.run(&["status"])?.contains("reads: wal"));
    // Without its function, the table reader cannot return events.
    outbox.execute("ALTER FUNCTION outbox.poll RENAME TO hidden_poll").await?;
    outbox.write_events(&["a", "b", "c", "d", "e"]).await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    assert_eq!(outbox.count_rows("pg_replication_slots WHERE temporary").await?, 1);
    relay.kill()?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE pg_replication_slots)").await
}

#[tokio::test]
async fn retained_wal_is_bounded_with_an_idle_outbox_or_an_open_transaction() -> Result<()> {
    let (postgres, outbox, relay) = start_streaming_relay(&[("fsync", "off")], &["--wal-limit", "64MiB"]).await?;
    let other = postgres.create_database()?;
    let write = |megabytes| {
        format!(
            "SELECT pg_logical_emit_message(false, 'filler', repeat('x', 1 << 20)) FROM generate_series(1, {megabytes})"
        )
    };
    execute(&other, &write(1024)).await?;
    wait_for_streaming(&relay).await?;
    let is_wal_bounded =
        "SELECT coalesce(max(pg_current_wal_lsn() - restart_lsn), 0) < 64 << 20 FROM pg_replication_slots";
    outbox.wait_until(is_wal_bounded).await?;

    wait_for_streaming(&relay).await?;
    let mut transaction = outbox.begin().await?;
    transaction.insert_events(&outbox.topic, &["open"], 32).await?;
    execute(&other, &write(100)).await?;
    wait_for_reader_status(&outbox, "open transaction").await?;
    outbox.wait_until(is_wal_bounded).await?;
    outbox.write_events(&["a"]).await?;
    outbox.wait_for_delivered(1).await?;
    transaction.commit().await?;
    wait_for_streaming(&relay).await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn the_slot_is_dropped_while_the_broker_is_down() -> Result<()> {
    let (_postgres, url, command) = start_dedicated_server(&[])?;
    command.run(&["migrate", "--publication"])?;
    let broker = shared::get_rabbitmq()?.url();
    let proxy = Proxy::start(url::Url::parse(&broker)?.port().unwrap())?;
    let relay = command.start(&["--sink", &proxy.url(&broker)?, "--reader", "wal"])?;
    wait_for_streaming(&relay).await?;
    proxy.black_hole();
    execute(&url, "INSERT INTO outbox.events (topic, payload) VALUES ('t', 'x')").await?;
    let dropped = "SELECT NOT EXISTS (TABLE pg_replication_slots)";
    crate::fixture::wait_until_sql(&url, dropped).await
}

#[tokio::test]
async fn a_large_transaction_is_delivered_despite_a_short_sender_timeout_and_backpressure() -> Result<()> {
    const EVENTS: u64 = 500_000;
    let (_postgres, url, command) = start_dedicated_server(&[("wal_sender_timeout", "5s"), ("fsync", "off")])?;
    command.run(&["migrate", "--publication"])?;
    // An unread pipe applies backpressure, like a stalled broker.
    let mut relay = spawn_child(command.build_command(&["run", "--sink", "stdout", "--reader", "wal"]))?;
    crate::fixture::wait_until_sql(&url, IS_STREAMING).await?;
    execute(&url, &format!("INSERT INTO outbox.events (topic, key, payload) SELECT 't', n % 100, n FROM generate_series(0, {EVENTS} - 1) n")).await?;
    tokio::time::sleep(Duration::from_secs(7)).await;

    let mut next: Vec<u64> = (0..100).collect();
    let mut lines = BufReader::new(relay.stdout.take().unwrap()).lines();
    for _ in 0..EVENTS {
        let line = tokio::time::timeout(TIMEOUT, lines.next_line()).await??.unwrap();
        let n: u64 = line.split("\"payload\":\"").nth(1).and_then(|rest| rest.split('"').next()?.parse().ok()).unwrap();
        assert_eq!(std::mem::replace(&mut next[n as usize % 100], n + 100), n);
    }
    let peak = crate::fixture::get_peak_memory_bytes(relay.id().unwrap() as i32)?;
    assert!(next.iter().all(|&n| n >= EVENTS) && peak < 256 << 20, "{peak} bytes");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fast_shutdown_does_not_wait_for_the_stream() -> Result<()> {
    // With `wal_sender_timeout = 0`, shutdown completes only if the relay sends status updates.
    let (mut postgres, outbox, relay) = start_streaming_relay(&[("wal_sender_timeout", "0")], &[]).await?;
    for backlog in [0, 50_000] {
        outbox.load_backlog(Workload::default(), backlog).await?;
        postgres.stop()?;
        postgres.start()?;
        outbox.write_events(&["a"]).await?;
        outbox.audit().await?;
        wait_for_streaming(&relay).await?;
    }
    Ok(())
}

#[tokio::test]
async fn no_event_is_sent_before_the_synchronous_standby_has_it() -> Result<()> {
    let (primary, outbox, relay) = start_streaming_relay(&[], &[]).await?;
    let mut standby = primary.start_standby()?;
    set_synchronous_standby_names(&primary, "*")?;
    wait_for_reader_status(&outbox, "list the standbys by name").await?;
    set_synchronous_standby_names(&primary, "standby")?;
    wait_for_reader_status(&outbox, "synchronous)").await?;
    wait_for_streaming(&relay).await?;
    standby.stop()?;

    let mut transaction = outbox.begin().await?;
    transaction.insert_events(&outbox.topic, &["a"], 32).await?;
    let commit = tokio::spawn(transaction.commit());
    outbox.wait_until("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')").await?;
    let sent: String = query_scalar(&outbox.url, "SELECT pg_current_wal_lsn()::text").await?;
    outbox.wait_until(&format!("SELECT bool_or(flush_lsn >= '{sent}') FROM pg_stat_replication")).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(outbox.broker.open_message_counter(&outbox.topic).await?.get_count().await?, 0);
    standby.start()?;
    commit.await??;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn an_event_that_is_streamed_before_it_is_visible_is_not_lost_to_parking() -> Result<()> {
    let (primary, mut outbox, _relay) = start_streaming_relay(&[], &[]).await?;
    let late = make_unique_name("late");
    // The topic is not yet blocked in the first iteration, and is blocked in the second.
    for parked in 1..=2 {
        let mut transaction = outbox.begin().await?;
        transaction.insert_events(&late, &["k"], 32).await?;
        // Until the relay detects the change, it streams a commit that is waiting for this standby.
        set_synchronous_standby_names(&primary, "absent")?;
        let commit = tokio::spawn(transaction.commit());
        wait_for_reader_status(&outbox, "table (").await?;
        tokio::time::sleep(Duration::from_secs(2)).await;
        set_synchronous_standby_names(&primary, "")?;
        commit.await??;
        outbox.wait_until(&format!("SELECT count(*) = {parked} FROM outbox.parked")).await?;
        outbox.wait_until(IS_STREAMING).await?;
    }
    outbox.create_audited_topic(&late, &[]).await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn all_rows_of_a_copy_are_delivered_when_the_relay_is_killed_midway() -> Result<()> {
    let (_postgres, outbox, mut relay) = start_streaming_relay(&[], &["--kafka", "batch.num.messages=1"]).await?;
    let serials = outbox.ledger.register_events(&outbox.topic, [("k", ContentHash::from_payload(Some(b"x"))); 1000]);
    let rows: String = serials
        .clone()
        .map(|serial| format!("{}\t{}\tk\tx\n", outbox.ledger.get_event_id(serial), outbox.topic))
        .collect();
    outbox.ledger.record_outcome(serials, Outcome::Committed);
    let mut connection = writers::connect(&outbox.url).await?;
    let mut copy = connection.copy_in_raw("COPY outbox.events (id, topic, key, payload) FROM STDIN").await?;
    copy.send(rows.as_bytes()).await?;
    copy.finish().await?;
    outbox.wait_for_delivered(3).await?;
    relay.kill()?;
    let _relay = outbox.start_relay(&["--reader", "wal"])?;
    outbox.audit().await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repeatedly_terminated_or_black_holed_stream_loses_no_event() -> Result<()> {
    let postgres = Postgres::new(&[])?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 4).await?;
    let proxy = Proxy::start(postgres.port())?;
    let relay = RelayCommand::new(BINARY).database(&proxy.url(&outbox.url)?).start(&[
        "--sink",
        &outbox.broker.url(),
        "--reader",
        "wal",
    ])?;
    let writers = outbox.start_adversarial_writers().await?;
    let count_streams = || relay.read_log().matches("streaming the WAL").count();
    for round in 1..=6 {
        wait_until("another stream", TIMEOUT, async || Ok(count_streams() >= round)).await?;
        outbox.wait_for_more_deliveries(300).await?;
        match round {
            1 => proxy.black_hole_existing(),
            _ => drop(postgres.run_sql("SELECT pg_terminate_backend(pid) FROM pg_stat_replication")?),
        }
    }
    writers.stop().await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn a_missing_prerequisite_is_reported_and_the_reader_falls_back_to_the_table() -> Result<()> {
    let postgres = Postgres::new(&[("wal_level", "replica")])?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 1).await?;
    let relay = outbox.start_relay(&["--reader", "wal"])?;
    outbox.write_events(&["a"]).await?;
    outbox.audit().await?;
    wait_for_reader_status(&outbox, "wal_level").await?;
    assert!(relay.read_log().contains("wal_level is not logical"));

    let ((_postgres, url, command), role) = (start_dedicated_server(&[])?, "relay");
    assert!(run_expecting_failure(&command, &["doctor", "--reader", "wal"])?.contains("migrate --publication"));
    execute(&url, &format!("CREATE ROLE {role} LOGIN")).await?;
    command.run(&["migrate", "--publication", "--relay", role])?;
    let relay_role_command = RelayCommand::new(BINARY).database(&url.replacen("postgres@", &format!("{role}@"), 1));
    assert!(run_expecting_failure(&relay_role_command, &["doctor", "--reader", "wal"])?.contains("REPLICATION"));
    execute(&url, &format!("ALTER ROLE {role} REPLICATION")).await?;
    let secret = "private-key-material";
    let key = format!("-----BEGIN PRIVATE KEY-----\n{secret}\n-----END PRIVATE KEY-----");
    let inline = relay_role_command.clone().env("PGSSLKEY", &key);
    let relay = inline.start(&["--sink", "stdout", "--reader", "wal"])?;
    wait_until_blocking("the reason", TIMEOUT, || Ok(relay.read_log().contains("sslkey as a file's path")))?;
    assert!(!relay.read_log().contains(secret));
    drop(relay);
    wait_for_streaming(&relay_role_command.start(&["--sink", "stdout", "--reader", "wal"])?).await
}
