//! Changing the partition count under load.

use anyhow::Result;
use outbox_bench::consumer::Consumer;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::{Postgres, shared};
use outbox_bench::workload::Workload;
use outbox_bench::writers::{self, Writers};

use crate::fixture::{
    BINARY, OutboxFixture, TIMEOUT, create_migrated_database, execute, make_unique_name, query_scalar,
    run_expecting_failure, spawn_child,
};

#[tokio::test(flavor = "multi_thread")]
async fn repartitioning_preserves_order_with_both_readers_and_parked_events() -> Result<()> {
    let mut outbox = OutboxFixture::new(4).await?;
    let _relays = [outbox.start_relay(&[])?, outbox.start_relay(&["--reader", "wal"])?];
    let late = Workload {
        rate: Some(200.0),
        key_prefix: "late".into(),
        seed: 2,
        ..Workload::adversarial(&make_unique_name("late"))
    };
    let writers =
        [outbox.start_adversarial_writers().await?, Writers::start(&outbox.url, &outbox.ledger, &late).await?];
    outbox.wait_until("SELECT count(*) > 50 FROM outbox.parked").await?;
    for count in ["32", "7", "1", "16"] {
        assert!(outbox.command.run(&["repartition", count])?.ends_with(&format!("{count} partitions\n")));
        assert_eq!(outbox.count_rows("outbox.cursors").await?, count.parse::<i64>()?);
        outbox.wait_for_more_deliveries(500).await?;
    }
    outbox.create_audited_topic(&late.topic, &[]).await?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.blocked_keys)").await?;
    for writers in writers {
        writers.stop().await?;
    }
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn a_key_keeps_its_order_across_the_layout_switch_and_relays_finish_the_repartition() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let _relays = [outbox.start_relay(&[])?, outbox.start_relay(&[])?];
    let keys = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let mut spanning_writer = outbox.begin().await?;
    spanning_writer.insert_events(&outbox.topic, &keys.repeat(2000), 32).await?;
    // Only the first step, as if the command had been interrupted.
    outbox.execute("SELECT outbox.start_repartition(3)").await?;
    outbox.wait_until("SELECT NOT outbox.is_repartitioning() AND count(*) = 3 FROM outbox.cursors").await?;
    spanning_writer.insert_events(&outbox.topic, &keys, 32).await?;
    outbox.write_events(&["unrelated"]).await?;
    outbox.wait_for_delivered(1).await?;
    spanning_writer.commit().await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn the_new_layout_waits_for_a_transaction_that_appended_to_the_old_one() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    outbox.execute("SELECT outbox.start_repartition(3)").await?;
    outbox.wait_until("SELECT state = 'the new layout is built' FROM outbox.advance_repartition()").await?;
    let keys = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let mut spanning_writer = outbox.begin_immediate().await?;
    spanning_writer.insert_events(&outbox.topic, &keys.repeat(200), 32).await?;
    let _relay = outbox.start_relay(&[])?;
    outbox.wait_until("SELECT state LIKE '%old layout is still open' FROM outbox.advance_repartition()").await?;
    spanning_writer.insert_events(&outbox.topic, &keys, 32).await?;
    spanning_writer.commit().await?;
    assert_eq!(outbox.count_rows("outbox.event_status WHERE partition >= 1000").await?, 8);
    outbox.audit().await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_are_not_blocked_by_an_open_transaction_or_a_dump() -> Result<()> {
    let postgres = Postgres::new(&[])?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 4).await?;
    let _relay = outbox.start_relay(&["--retention", "200ms"])?;
    // pg_dump's stdout is never read, so it blocks while it holds all its locks.
    outbox.execute("CREATE TABLE filler AS SELECT md5(n::text) FROM generate_series(1, 100000) n").await?;
    let mut dump = std::process::Command::new(postgres.get_tool_path("pg_dump"));
    dump.arg(&outbox.url);
    let mut dump = spawn_child(dump)?;
    outbox.wait_until("SELECT EXISTS (SELECT FROM pg_locks WHERE relation = 'filler'::regclass)").await?;
    let mut transaction = outbox.begin_immediate().await?;
    transaction.insert_events(&outbox.topic, &["open"], 32).await?;
    let writers = outbox.start_adversarial_writers().await?;

    let mut probe_writer = writers::connect(&outbox.url).await?;
    let insert = "BEGIN; SET LOCAL lock_timeout = '1s'; INSERT INTO outbox.events (topic, payload) VALUES ('t', 'x'); \
         SELECT outbox.append_events('{t}', payload => '{x}'); ROLLBACK";
    let mut assert_writers_progress = async || {
        for _ in 0..10 {
            writers::execute(&mut probe_writer, insert).await?;
            outbox.wait_for_more_deliveries(100).await?;
        }
        anyhow::Ok(())
    };
    outbox.command.run(&["migrate", "--publication", "--writer", "postgres"])?;
    assert!(run_expecting_failure(&outbox.command, &["repartition", "6", "--timeout", "3s"])?.contains("still open"));
    let mut repartition = spawn_child(outbox.command.build_command(&["repartition", "6"]))?;
    assert_writers_progress().await?;
    transaction.commit().await?;
    assert!(tokio::time::timeout(TIMEOUT, repartition.wait()).await??.success());
    assert_writers_progress().await?;
    assert_eq!(outbox.count_rows("outbox.leaves").await?, 2 * (4 + 6), "pg_dump keeps the old layout's tables");
    dump.kill().await?;
    outbox.wait_until("SELECT count(*) = 2 * 6 FROM outbox.leaves").await?;
    writers.stop().await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn a_superuser_can_repartition_the_outbox_of_an_ordinary_owner() -> Result<()> {
    let (url, owner) = (shared::create_database()?, make_unique_name("owner"));
    let database = url.rsplit('/').next().unwrap();
    execute(&url, &format!("CREATE ROLE {owner} LOGIN; ALTER DATABASE {database} OWNER TO {owner}")).await?;
    let outbox =
        OutboxFixture::with_servers(url.replacen("postgres@", &format!("{owner}@"), 1), shared::get_kafka()?, 2)
            .await?;
    let _relay = outbox.start_relay(&[])?;
    RelayCommand::new(BINARY).database(&url).run(&["repartition", "3", "--timeout", "60s"])?;
    outbox.write_events(&["a", "b", "c"]).await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn many_parked_events_move_in_order() -> Result<()> {
    let mut outbox = OutboxFixture::new(2).await?;
    let _relay = outbox.start_relay(&[])?;
    let late = Workload { topic: make_unique_name("late"), payload_bytes: vec![32], keys: 10, ..Workload::default() };
    writers::load_backlog(&outbox.url, &outbox.ledger, &late, 100_000).await?;
    outbox.wait_until("SELECT count(*) = 100000 FROM outbox.parked").await?;
    outbox.command.run(&["repartition", "1", "--timeout", "60s"])?;
    outbox.create_audited_topic(&late.topic, &[]).await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn moved_parked_events_join_their_keys_queue_in_the_new_layout() -> Result<()> {
    let (url, _) = create_migrated_database()?;
    // Keys 2 and 4 each have one event per layout: one in the key's queue, one in topic 1's queue.
    let park = "INSERT INTO outbox.blocked_keys (partition, blocked_hash, reason) VALUES (0, 1, ''), (0, 2, ''), (1000, 1, ''), (1000, 4, '');
        INSERT INTO outbox.parked (partition, blocked_hash, key_hash, queue_index, id, topic, created_at)
        SELECT *, 1, gen_random_uuid(), 't', now() FROM (VALUES (0, 1, 4), (0, 2, 2), (1000, 1, 2), (1000, 4, 4)) rows;
        SELECT outbox.move_parked_events('default', 0, ROW(4, 1000, 1, NULL, NULL)::outbox.segments)";
    execute(&url, park).await?;
    let rows = "SELECT string_agg((blocked_hash, queue_index, key_hash)::text, '' ORDER BY blocked_hash, queue_index) FROM outbox.parked";
    assert_eq!(query_scalar::<String>(&url, rows).await?, "(1,1,2)(1,2,2)(4,1,4)(4,2,4)");
    assert_eq!(query_scalar::<i64>(&url, "SELECT count(*) FROM outbox.blocked_keys").await?, 2);
    Ok(())
}

#[tokio::test]
async fn delivered_events_stay_replayable_in_order_for_the_retention() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let topic = make_unique_name("replayed");
    outbox.broker.create_topic(&topic, 1).await?;
    let consumer = Consumer::collect(&outbox.broker, &[&topic]).await?;
    let mut relay = outbox.start_relay(&[])?;
    for (version, partition_count) in [(1, "7"), (2, "2"), (3, "2")] {
        let insert = "INSERT INTO outbox.events (topic, key, payload)";
        outbox.execute(&format!("{insert} SELECT '{topic}', n, '{version}' FROM generate_series(1, 20) n")).await?;
        outbox.command.run(&["repartition", partition_count])?;
    }
    outbox.wait_for_caught_up_cursors().await?;
    assert_eq!(outbox.count_rows("outbox.event_status WHERE status = 'delivered'").await?, 60);

    assert!(outbox.command.run(&["replay", "--since", "10m"])?.contains("60 events will"));
    let messages = consumer.wait_for_messages(120, TIMEOUT).await?;
    let versions: Vec<_> = messages[60..].iter().map(|message| message.payload.clone().unwrap()).collect();
    assert_eq!(versions, [[b"1"; 20], [b"2"; 20], [b"3"; 20]].concat());

    relay.terminate(TIMEOUT)?;
    let _relay = outbox.start_relay(&["--retention", "100ms"])?;
    outbox.wait_until("SELECT count(*) = 2 * 2 AND NOT EXISTS (TABLE outbox.log) FROM outbox.leaves").await?;
    assert!(run_expecting_failure(&outbox.command, &["replay", "--since", "10m"])?.contains("no longer stored"));
    Ok(())
}
