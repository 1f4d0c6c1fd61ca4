//! The database is dumped and restored, upgraded with pg_upgrade, or moved by logical replication.

use std::process::Command;

use anyhow::Result;
use outbox_bench::process::{TempDirectory, run_command};
use outbox_bench::proxy::replace_port;
use outbox_bench::stack::{Postgres, shared};

use crate::failover::{make_small_workload, start_dedicated_server, switch_database};
use crate::fixture::{
    OutboxFixture, TIMEOUT, execute, query_scalar, run_expecting_failure, wait_for_metric, wait_for_probe,
    wait_until_sql,
};

/// Leaves 300 delivered events, a rolled-back transaction, and 100 undelivered events.
async fn create_outbox_with_history() -> Result<(Postgres, OutboxFixture)> {
    let (postgres, outbox) = start_dedicated_server().await?;
    let mut relay = outbox.start_relay(&[])?;
    outbox
        .execute(
            "BEGIN; SET CONSTRAINTS ALL IMMEDIATE;
             INSERT INTO outbox.events (topic, payload) SELECT 't', n FROM generate_series(1, 500) n; ROLLBACK",
        )
        .await?;
    outbox.load_backlog(make_small_workload(), 300).await?;
    outbox.wait_for_caught_up_cursors().await?;
    relay.terminate(TIMEOUT)?;
    outbox.load_backlog(make_small_workload(), 100).await?;
    Ok((postgres, outbox))
}

fn dump_and_restore(postgres: &Postgres, from: &str, to: &str, dump_options: &[&str]) -> Result<()> {
    let directory = TempDirectory::new("dump")?;
    let file = directory.write(
        "dump.sql",
        run_command(Command::new(postgres.get_tool_path("pg_dump")).arg(from).args(dump_options))?,
    )?;
    run_command(Command::new(postgres.get_tool_path("psql")).args([to, "-X", "-v", "ON_ERROR_STOP=1", "-f"]).arg(file))
        .map(drop)
}

async fn assert_stopped_until_migrate(outbox: &OutboxFixture) -> Result<()> {
    let before = outbox.count_rows("outbox.log").await?;
    let relay = outbox.command.spawn(&["--sink", &outbox.broker.url(), "--retention", "0s"])?;
    wait_for_metric(&relay, "outbox_out_of_step_partitions", |partitions| partitions == 2.0).await?;
    outbox.wait_until("SELECT bool_and(sequence_generation IS NULL) FROM outbox.partitions").await?;
    assert!(wait_for_probe(&relay, "/readyz", 503).await?.contains("migrate"));
    assert!(run_expecting_failure(&outbox.command, &["status", "--check"])?.contains("do not match"));
    let is_truncatable = "SELECT bool_or(outbox.lock_if_delivered(segment, partition)) FROM outbox.leaves";
    assert!(!query_scalar::<bool>(&outbox.url, is_truncatable).await?);
    assert_eq!(outbox.count_rows("outbox.log").await?, before, "nothing is truncated");
    outbox.command.run(&["migrate"])?;
    outbox.load_backlog(make_small_workload(), 100).await?;
    outbox.audit().await?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.log)").await
}

#[tokio::test]
async fn a_full_restore_and_pg_upgrade_need_no_repair() -> Result<()> {
    let (mut old, mut outbox) = create_outbox_with_history().await?;
    let copy = old.create_database()?;
    dump_and_restore(&old, &outbox.url, &copy, &[])?;
    let mut new = Postgres::new(&[])?;
    old.stop()?;
    new.stop()?;
    let mut upgrade = new.build_command("pg_upgrade")?;
    let binaries = old.get_tool_path("postgres").parent().unwrap().to_owned();
    upgrade.args(["-U", "postgres", "-b"]).arg(&binaries).arg("-B").arg(&binaries);
    run_command(upgrade.arg("-d").arg(old.data_directory()).arg("-D").arg(new.data_directory()))?;
    new.start()?;
    switch_database(&mut outbox, replace_port(&copy, new.port())?);
    let _relay = outbox.start_relay(&[])?;
    outbox.load_backlog(make_small_workload(), 100).await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    Ok(())
}

#[tokio::test]
async fn a_schema_only_restore_accepts_events_before_migrate() -> Result<()> {
    let (postgres, mut outbox) = start_dedicated_server().await?;
    let copy = postgres.create_database()?;
    dump_and_restore(&postgres, &outbox.url, &copy, &["--schema-only"])?;
    switch_database(&mut outbox, copy);
    outbox.write_events(&["a", "b", "c"]).await?;
    assert!(run_expecting_failure(&outbox.command, &["run", "--sink", "stdout"])?.contains("migrate"));
    outbox.command.run(&["migrate"])?;
    let _relay = outbox.start_relay(&[])?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn a_data_only_restore_does_not_append_staged_rows_again() -> Result<()> {
    for options in [&[][..], &["--load-via-partition-root"], &["--inserts"], &["--disable-triggers"]] {
        let (postgres, mut outbox) = create_outbox_with_history().await?;
        assert!(outbox.count_rows("outbox.events").await? >= 100, "the dump has staged rows");
        let copy = postgres.create_database()?;
        dump_and_restore(&postgres, &outbox.url, &copy, &["--schema-only"])?;
        dump_and_restore(&postgres, &outbox.url, &copy, &[&["--data-only"], options].concat())?;
        switch_database(&mut outbox, copy);
        assert_eq!(outbox.count_rows("outbox.log").await?, 400, "{options:?}");
        let _relay = outbox.start_relay(&[])?;
        outbox.load_backlog(make_small_workload(), 100).await?;
        assert_eq!(outbox.audit().await?.duplicate_count, 0);
    }
    Ok(())
}

#[tokio::test]
async fn events_written_between_the_schema_and_the_data_of_a_restore_are_not_lost() -> Result<()> {
    let (postgres, mut outbox) = create_outbox_with_history().await?;
    let (source, copy) = (outbox.url.clone(), postgres.create_database()?);
    dump_and_restore(&postgres, &source, &copy, &["--schema-only"])?;
    switch_database(&mut outbox, copy);
    outbox.write_events(&["a", "b", "c"]).await?;
    dump_and_restore(&postgres, &source, &outbox.url, &["--data-only"])?;
    assert_stopped_until_migrate(&outbox).await
}

#[tokio::test]
async fn a_move_by_logical_replication_is_detected_even_when_the_sequences_catch_up() -> Result<()> {
    for new_event_count in [0, 50, 3000] {
        let (source, mut outbox) = create_outbox_with_history().await?;
        let target = shared::create_database()?;
        dump_and_restore(&source, &outbox.url, &target, &["--schema-only", "--no-publications"])?;
        outbox.execute("CREATE PUBLICATION everything FOR ALL TABLES").await?;
        execute(&target, &format!("CREATE SUBSCRIPTION move CONNECTION '{}' PUBLICATION everything", outbox.url))
            .await?;
        wait_until_sql(&target, "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel").await?;
        execute(&target, "DROP SUBSCRIPTION move").await?;
        assert_eq!(query_scalar::<i64>(&target, "SELECT count(*) FROM outbox.log").await?, 400);
        switch_database(&mut outbox, target);
        outbox.load_backlog(make_small_workload(), new_event_count).await?;
        assert_stopped_until_migrate(&outbox).await?;
    }
    Ok(())
}

#[tokio::test]
async fn logical_replication_of_an_attached_table_makes_each_event_once() -> Result<()> {
    for tables in ["TABLE legacy", "ALL TABLES", "ALL TABLES WITH (publish_via_partition_root = true)"] {
        let (source, outbox) = start_dedicated_server().await?;
        outbox.execute("CREATE TABLE legacy (id uuid, aggregatetype text, aggregateid text, payload text)").await?;
        outbox.command.run(&["attach", "legacy"])?;
        let insert = "INSERT INTO legacy VALUES (gen_random_uuid(), 'Order', '42', 'x')";
        outbox.execute(insert).await?;
        let staged_count = i64::from(tables != "TABLE legacy");
        outbox.write_events(&vec!["staged"; staged_count as usize]).await?;
        let target = shared::create_database()?;
        dump_and_restore(&source, &outbox.url, &target, &["--schema-only", "--no-publications"])?;
        outbox.execute(&format!("CREATE PUBLICATION copied FOR {tables}")).await?;
        execute(&target, &format!("CREATE SUBSCRIPTION move CONNECTION '{}' PUBLICATION copied", outbox.url)).await?;
        wait_until_sql(&target, "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel").await?;
        outbox.execute(insert).await?;
        wait_until_sql(&target, "SELECT count(*) = 2 FROM legacy").await?;
        execute(&target, "DROP SUBSCRIPTION move").await?;
        assert_eq!(
            query_scalar::<i64>(&target, "SELECT count(*) FROM outbox.log").await?,
            2 + staged_count,
            "{tables}"
        );
    }
    Ok(())
}
