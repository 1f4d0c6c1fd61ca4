//! Position gaps, ordering, and read cost.

use anyhow::Result;
use outbox_bench::relay::Relay;
use outbox_bench::workload::Workload;
use outbox_bench::{stack::shared, writers};

use crate::fixture::{OutboxFixture, TIMEOUT, query_scalar, wait_for_metric};

#[tokio::test]
async fn a_slow_transaction_delays_only_its_own_event_even_across_a_restart() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    let mut relay = outbox.start_relay(&[])?;
    let mut slow = outbox.begin_immediate().await?;
    slow.insert_events(&outbox.topic, &["a"], 32).await?;
    outbox.write_events(&["b"]).await?;
    outbox.wait_for_delivered(1).await?;
    outbox.wait_until("SELECT pending = '{[1,2),[3,)}' FROM outbox.cursors").await?;
    relay.terminate(TIMEOUT)?;
    let _relay = outbox.start_relay(&[])?;
    outbox.write_events(&["b"]).await?;
    outbox.wait_for_delivered(2).await?;
    outbox.wait_until("SELECT pending = '{[1,2),[4,)}' FROM outbox.cursors").await?;
    slow.commit().await?;
    outbox.write_events(&["a"]).await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    Ok(())
}

#[tokio::test]
async fn a_prepared_transaction_keeps_its_gap_open() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    let _relay = outbox.start_relay(&[])?;
    let mut prepared = outbox.begin().await?;
    prepared.insert_events(&outbox.topic, &["a"], 32).await?;
    prepared.execute(&format!("PREPARE TRANSACTION '{}'", outbox.topic)).await?;
    outbox.write_events(&["b"]).await?;
    outbox.wait_until("SELECT pending = '{[1,2),[3,)}' FROM outbox.cursors").await?;
    outbox.ledger.record_outcome(0..1, outbox_bench::audit::Outcome::Committed);
    outbox.execute(&format!("COMMIT PREPARED '{}'", outbox.topic)).await?;
    assert_eq!(outbox.audit().await?.delivered_count, 2);
    Ok(())
}

#[tokio::test]
async fn a_rollback_gap_closes_while_other_transactions_stay_open() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    let _relay = outbox.start_relay(&[])?;
    let mut unrelated_writers = Vec::new();
    for url in [shared::create_database()?, outbox.url.clone()] {
        unrelated_writers.push(writers::connect(&url).await?);
        writers::execute(unrelated_writers.last_mut().unwrap(), "BEGIN; CREATE TABLE unrelated ()").await?;
    }
    let mut aborted = outbox.begin_immediate().await?;
    aborted.insert_events(&outbox.topic, &["a"], 32).await?;
    outbox.write_events(&["b"]).await?;
    aborted.rollback().await?;
    outbox.audit().await?;
    outbox.wait_for_caught_up_cursors().await
}

#[tokio::test]
async fn order_follows_the_lock_and_not_the_transaction_id() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    let mut early = outbox.begin().await?;
    early.execute("SELECT pg_current_xact_id()").await?;
    outbox.write_events(&["k"]).await?;
    early.insert_events(&outbox.topic, &["k"], 32).await?;
    early.commit().await?;
    let _relay = outbox.start_relay(&[])?;
    assert_eq!(outbox.audit().await?.delivered_count, 2);
    Ok(())
}

/// Index scans, tuples fetched and sequential tuples of the log, once every backend has reported.
async fn stop_relay_and_get_read_stats(outbox: &OutboxFixture, relay: &mut Relay) -> Result<Vec<i64>> {
    let backends = "pg_stat_activity WHERE datname = current_database() AND application_name = 'outbox-relay'";
    assert!(outbox.count_rows(backends).await? > 0, "no backend has the relay's application_name");
    relay.terminate(TIMEOUT)?;
    outbox.wait_until(&format!("SELECT count(*) = 0 FROM {backends}")).await?;
    // Before PostgreSQL 15, statistics pass through a collector.
    tokio::time::sleep(std::time::Duration::from_millis(700)).await;
    let sums = "SELECT ARRAY[sum(idx_scan), sum(idx_tup_fetch), sum(seq_tup_read)]::bigint[] \
                FROM pg_stat_user_tables WHERE relid IN (SELECT relation FROM outbox.leaves)";
    query_scalar(&outbox.url, sums).await
}

#[tokio::test]
async fn gaps_behind_a_long_transaction_keep_reads_and_checkpoints_bounded() -> Result<()> {
    const ROUNDS: i64 = 300;
    let outbox = OutboxFixture::new(1).await?;
    let mut relay = outbox.start_relay(&[])?;
    let mut snapshot = outbox.begin().await?;
    snapshot.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1").await?;
    let mut long = outbox.begin_immediate().await?;
    long.insert_events(&outbox.topic, &["long"], 32).await?;
    let create_gap = "SAVEPOINT s; INSERT INTO outbox.events (topic, payload) VALUES ('t', 'x'); ROLLBACK TO s";
    let mut busy_writer = outbox.begin_immediate().await?;
    for _ in 0..3000 {
        busy_writer.execute(create_gap).await?;
        busy_writer.insert_events(&outbox.topic, &["k"], 32).await?;
    }
    busy_writer.commit().await?;
    outbox.audit().await?;
    for _ in 0..ROUNDS {
        outbox.write_events(&["k"]).await?;
    }
    outbox.audit().await?;
    outbox.wait_until("SELECT sum(backlog) = 0 FROM outbox.status()").await?;
    assert!(outbox.count_rows("outbox.cursors, unnest(pending)").await? <= 65);
    let scans = stop_relay_and_get_read_stats(&outbox, &mut relay).await?[0];
    assert!((1..3000 * ROUNDS / 10).contains(&scans), "{scans} index scans: the gaps were read repeatedly");

    let _relay = outbox.start_relay(&[])?;
    long.commit().await?;
    outbox.write_events(&["long"]).await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    outbox.wait_for_caught_up_cursors().await
}

#[tokio::test]
async fn a_large_transaction_that_commits_late_is_read_in_large_batches() -> Result<()> {
    const EVENTS: usize = 50_000;
    let outbox = OutboxFixture::new(1).await?;
    let mut late = outbox.begin_immediate().await?;
    late.insert_events(&outbox.topic, &vec!["a"; EVENTS], 32).await?;
    outbox.write_events(&["b"]).await?;
    let mut relay = outbox.start_relay(&[])?;
    outbox.wait_for_delivered(1).await?;
    late.commit().await?;
    outbox.audit().await?;
    let scans = stop_relay_and_get_read_stats(&outbox, &mut relay).await?[0];
    assert!((1..EVENTS as i64 / 20).contains(&scans), "{scans} index scans");
    Ok(())
}

#[tokio::test]
async fn a_plan_made_on_empty_leaves_still_reads_each_row_once() -> Result<()> {
    const EVENTS: u64 = 200_000;
    let outbox = OutboxFixture::new(1).await?;
    outbox.execute("VACUUM ANALYZE outbox.log").await?;
    let mut relay = outbox.start_relay(&[])?;
    for _ in 0..10 {
        outbox.write_events(&["warm"]).await?;
        outbox.audit().await?;
    }
    outbox.load_backlog(Workload { payload_bytes: vec![32], ..Workload::default() }, EVENTS).await?;
    outbox.audit().await?;
    let reads = stop_relay_and_get_read_stats(&outbox, &mut relay).await?;
    assert!((EVENTS..EVENTS * 2).contains(&(reads[1] as u64)) && reads[2] == 0, "{reads:?}");
    Ok(())
}

#[tokio::test]
async fn two_gigabytes_of_mixed_sizes_drain_in_bounded_memory() -> Result<()> {
    let outbox = OutboxFixture::new(16).await?;
    let topic = crate::fixture::make_unique_name("large");
    outbox.broker.create_topic(&topic, 3).await?;
    // Alternating runs of small and large events defeat size estimates from earlier events. The
    // payloads compress on disk, but not in the relay's memory.
    let insert = format!(
        "INSERT INTO outbox.events (topic, key, payload) SELECT '{topic}', (n % 1000)::text,
             repeat('x', CASE WHEN n % 20000 < 19000 THEN 100 WHEN n % 2 = 0 THEN 800000 ELSE 60000 END)
         FROM generate_series(1, 100000) n"
    );
    outbox.execute(&insert).await?;
    assert!(
        query_scalar::<i64>(&outbox.url, "SELECT sum(octet_length(payload)) FROM outbox.log").await? > 2_000_000_000
    );
    let relay = outbox.start_relay(&[])?;
    for target_count in [25_000.0, 50_000.0, 75_000.0, 100_000.0] {
        wait_for_metric(&relay, "outbox_delivered_total", |delivered| delivered >= target_count).await?;
    }
    assert_eq!(outbox.broker.open_message_counter(&topic).await?.get_count().await?, 100_000);
    let peak = crate::fixture::get_peak_memory_bytes(relay.pid())?;
    assert!(peak < 256_000_000, "{peak} bytes");
    Ok(())
}
