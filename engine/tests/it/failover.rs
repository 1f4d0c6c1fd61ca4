//! Database crashes, failover and connection pooling.

use anyhow::Result;
use outbox_bench::proxy::{Proxy, replace_port};
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::{PgBouncer, Postgres, shared};
use outbox_bench::workload::Workload;

use crate::fixture::{BINARY, OutboxFixture, TIMEOUT, run_expecting_failure, wait_for_metric, wait_until_sql};

pub async fn start_dedicated_server() -> Result<(Postgres, OutboxFixture)> {
    let postgres = Postgres::new(&[])?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 2).await?;
    Ok((postgres, outbox))
}

pub fn make_small_workload() -> Workload {
    Workload { keys: 10, ..Workload::default() }
}

pub fn switch_database(outbox: &mut OutboxFixture, url: String) {
    outbox.command = RelayCommand::new(BINARY).database(&url);
    outbox.url = url;
}

#[tokio::test(flavor = "multi_thread")]
async fn delivery_resumes_after_crashes_under_load() -> Result<()> {
    let (mut postgres, outbox) = start_dedicated_server().await?;
    let _relays =
        [outbox.start_relay(&["--retention", "1s"])?, outbox.start_relay(&["--retention", "1s", "--reader", "wal"])?];
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(500).await?;
    postgres.crash_backend()?;
    outbox.wait_for_more_deliveries(500).await?;
    postgres.crash();
    postgres.start()?;
    outbox.wait_for_more_deliveries(500).await?;
    writers.stop().await?;
    outbox.audit().await.map(drop)
}

/// The promoted standby allocates positions that the relay has already delivered.
#[tokio::test]
async fn cursor_state_is_discarded_when_the_server_epoch_changes() -> Result<()> {
    for reader in ["table", "wal"] {
        let (mut primary, mut outbox) = start_dedicated_server().await?;
        let mut standby = primary.start_standby()?;
        let proxy = Proxy::start(primary.port())?;
        let relay = RelayCommand::new(BINARY).database(&proxy.url(&outbox.url)?);
        let relay = relay.start(&["--sink", &outbox.broker.url(), "--reader", reader])?;
        standby.stop()?;
        outbox.load_backlog(make_small_workload(), 1000).await?;
        outbox.audit().await?;

        primary.stop()?;
        standby.start()?;
        standby.promote()?;
        let promoted = replace_port(&outbox.url, standby.port())?;
        switch_database(&mut outbox, promoted);
        outbox.load_backlog(make_small_workload(), 2000).await?;
        proxy.set_target_port(standby.port());
        outbox.audit().await?;
        wait_for_metric(&relay, "outbox_streaming", |streaming| (streaming == 1.0) == (reader == "wal")).await?;
        outbox.load_backlog(make_small_workload(), 100).await?;
        outbox.audit().await?;
    }
    Ok(())
}

#[tokio::test]
async fn connections_left_on_a_read_only_node_are_replaced() -> Result<()> {
    let (old, mut outbox) = start_dedicated_server().await?;
    let standby = old.start_standby()?;
    let proxy = Proxy::start(old.port())?;
    let _relay =
        RelayCommand::new(BINARY).database(&proxy.url(&outbox.url)?).start(&["--sink", &outbox.broker.url()])?;
    outbox.load_backlog(make_small_workload(), 100).await?;
    outbox.audit().await?;
    let promoted = replace_port(&outbox.url, standby.port())?;
    wait_until_sql(&promoted, "SELECT count(*) = 100 FROM outbox.log").await?;
    assert!(run_expecting_failure(&RelayCommand::new(BINARY).database(&promoted), &["doctor"])?.contains("read-only"));
    standby.promote()?;
    proxy.set_target_port(standby.port());
    old.run_sql("ALTER SYSTEM SET default_transaction_read_only = on")?;
    old.run_sql("SELECT pg_reload_conf()")?;
    switch_database(&mut outbox, promoted);
    outbox.load_backlog(make_small_workload(), 100).await?;
    outbox.audit().await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn three_relays_migrate_and_run_concurrently_through_pgbouncer() -> Result<()> {
    let postgres = Postgres::new(&[])?;
    let pgbouncer = PgBouncer::new(&postgres, &[("default_pool_size", "4")])?;
    let direct = postgres.create_database()?;
    let pooled = RelayCommand::new(BINARY).database(&pgbouncer.url(&direct)?);
    let broker = shared::get_kafka()?;
    let relays = std::thread::scope(|scope| {
        let start =
            || pooled.run(&["migrate"]).and_then(|_| pooled.start(&["--sink", &broker.url(), "--retention", "500ms"]));
        [(); 3].map(|()| scope.spawn(start)).map(|thread| thread.join().unwrap())
    });
    let mut relays = relays.into_iter().collect::<Result<Vec<_>>>()?;
    let outbox = OutboxFixture::with_servers(direct, broker, 4).await?;
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(1000).await?;
    pooled.run(&["repartition", "5"])?;
    assert!(pooled.run(&["doctor"])?.contains("pooler"));
    outbox.wait_for_more_deliveries(1000).await?;
    writers.stop().await?;
    outbox.audit().await?;
    for relay in &mut relays {
        assert!(relay.terminate(TIMEOUT)?.success());
    }
    let database_locks = "pg_locks WHERE pid <> pg_backend_pid() AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    outbox.wait_until(&format!("SELECT NOT EXISTS (SELECT FROM {database_locks})")).await
}
