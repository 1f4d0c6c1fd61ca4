//! Other sessions hold many locks or the relay's own rows, and the server has tight limits.

use anyhow::Result;
use futures_util::future::try_join_all;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::{Postgres, shared};
use outbox_bench::workload::Workload;
use outbox_bench::writers::{self, Writers};

use crate::fixture::{BINARY, OutboxFixture, get_role_url, make_unique_name, wait_for_metric};

/// The lock table of a server with default settings, or of a smaller one.
fn start_server(max_connections: &str) -> Result<Postgres> {
    Postgres::new(&[
        ("max_connections", max_connections),
        ("max_locks_per_transaction", "64"),
        ("max_prepared_transactions", "0"),
        ("max_wal_senders", "10"),
        ("fsync", "off"),
    ])
}

async fn write_gap_then_events(outbox: &OutboxFixture, keys: &[&str]) -> Result<()> {
    let mut aborted = outbox.begin_immediate().await?;
    aborted.insert_events(&outbox.topic, keys, 32).await?;
    aborted.rollback().await?;
    outbox.write_events(keys).await
}

#[tokio::test]
async fn gaps_close_while_another_session_holds_thousands_of_locks() -> Result<()> {
    let postgres = Postgres::new(&[("max_locks_per_transaction", "1024")])?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 2).await?;
    let mut holder = outbox.begin().await?;
    holder.execute("SELECT pg_advisory_xact_lock(n) FROM generate_series(1, 20000) n").await?;
    let relay = outbox.start_relay(&[])?;
    for _ in 0..5 {
        write_gap_then_events(&outbox, &["a", "b", "c"]).await?;
        outbox.audit().await?;
        outbox.wait_for_caught_up_cursors().await?;
    }
    assert_eq!(relay.get_metric("outbox_errors_total")?, 0.0, "{}", relay.read_log());
    Ok(())
}

#[tokio::test]
async fn events_flow_behind_any_number_of_gaps_while_the_gap_query_fails() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    outbox.execute("ALTER FUNCTION outbox.get_sequence_holders RENAME TO hidden_function").await?;
    let relay = outbox.start_relay(&[])?;
    let mut writer = outbox.begin_immediate().await?;
    for _ in 0..1500 {
        writer
            .execute(
                "SAVEPOINT s; INSERT INTO outbox.events (topic, payload) VALUES ('t', 'x'); ROLLBACK TO s; RELEASE s",
            )
            .await?;
        writer.insert_events(&outbox.topic, &["k"], 32).await?;
    }
    writer.commit().await?;
    outbox.audit().await?;
    write_gap_then_events(&outbox, &["k"]).await?;
    outbox.audit().await?;
    assert!(relay.read_log().contains("gap query failed"));
    outbox.execute("ALTER FUNCTION outbox.hidden_function RENAME TO get_sequence_holders").await?;
    outbox.wait_for_caught_up_cursors().await
}

#[tokio::test(flavor = "multi_thread")]
async fn repartitioning_the_most_partitions_fits_a_small_lock_table() -> Result<()> {
    let postgres = start_server("25")?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 256).await?;
    let relay = outbox.start_relay(&["--retention", "100ms"])?;
    outbox.load_backlog(Workload::default(), 5000).await?;
    let workload = Workload { topic: outbox.topic.clone(), rate: Some(200.0), ..Workload::default() };
    let writers = Writers::start(&outbox.url, &outbox.ledger, &workload).await?;
    for partition_count in [16, 256] {
        outbox.command.run(&["repartition", &partition_count.to_string()])?;
        outbox.wait_until(&format!("SELECT count(*) = 2 * {partition_count} FROM outbox.leaves")).await?;
    }
    writers.stop().await?;
    outbox.audit().await?;
    // A poll that is in flight while a retired partition's sequence is dropped fails, and is repeated.
    let log = postgres.read_log().replace("ERROR:  could not open relation with OID", "");
    assert!(!log.contains("ERROR"), "{log}{}", relay.read_log());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn many_large_transactions_on_the_most_partitions_fit_the_default_lock_table() -> Result<()> {
    let postgres = start_server("100")?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 256).await?;
    let _relay = outbox.start_relay(&["--retention", "100ms"])?;
    let mut transactions = Vec::new();
    for writer in 0..90 {
        let keys: Vec<_> = (0..1000).map(|key| format!("{writer}-{key}")).collect();
        let mut transaction = outbox.begin().await?;
        transaction.insert_events(&outbox.topic, &keys.iter().map(String::as_str).collect::<Vec<_>>(), 8).await?;
        transactions.push(transaction);
    }
    outbox.write_events(&["a", "b", "c"]).await?;
    outbox.audit().await?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.log)").await?;

    try_join_all(transactions.into_iter().map(|transaction| transaction.commit())).await?;
    assert_eq!(outbox.audit().await?.delivered_count, 90_003);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_another_session_has_locked_stop_no_other_partition() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let mut holder = outbox.begin().await?;
    holder.execute("SELECT FROM outbox.cursors WHERE partition = 0 FOR UPDATE").await?;
    let relay = outbox.start_relay(&[])?;
    wait_for_metric(&relay, "outbox_leases", |leases| leases == 3.0).await?;
    holder.rollback().await?;
    wait_for_metric(&relay, "outbox_leases", |leases| leases == 4.0).await?;

    let mut holder = outbox.begin().await?;
    holder.execute("SELECT FROM outbox.cursors, outbox.relays, outbox.shard WHERE partition = 0 FOR UPDATE").await?;
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_until("SELECT min(expires_at) < now() FROM outbox.relays").await?;
    outbox.wait_for_more_deliveries(500).await?;
    writers.stop().await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    outbox.wait_until("SELECT sum(backlog) = 0 FROM outbox.status() WHERE partition > 0").await?;
    assert!(relay.read_log().contains("locked by another session"));
    holder.rollback().await?;
    outbox.wait_for_caught_up_cursors().await
}

#[tokio::test]
async fn the_relay_sets_its_own_timeouts() -> Result<()> {
    let (outbox, role) = (OutboxFixture::new(1).await?, make_unique_name("relay"));
    outbox.execute(&format!("CREATE ROLE {role} LOGIN; ALTER ROLE {role} SET statement_timeout = '20ms'")).await?;
    outbox.command.run(&["migrate", "--relay", &role])?;
    // Each read and each heartbeat now takes longer than the role allows.
    let slow_down =
        "CREATE OR REPLACE VIEW outbox.server_epoch AS SELECT length(pg_sleep(0.03)::text)::bigint AS server_epoch";
    outbox.execute(slow_down).await?;
    let command = RelayCommand::new(BINARY).database(&get_role_url(&outbox.url, &role)?);
    let _relay = command.start(&["--sink", &outbox.broker.url()])?;
    writers::load_backlog(
        &outbox.url,
        &outbox.ledger,
        &Workload { topic: outbox.topic.clone(), ..Workload::default() },
        10_000,
    )
    .await?;
    outbox.audit().await?;
    outbox.wait_for_caught_up_cursors().await
}
