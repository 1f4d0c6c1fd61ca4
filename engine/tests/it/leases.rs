//! Lease rebalancing, fencing, clock skew and multiple shards.

use std::process::Command;

use anyhow::{Context, Result};
use outbox_bench::process::{TempDirectory, find_free_port, run_command};
use outbox_bench::proxy::Proxy;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::shared;
use outbox_bench::workload::Workload;
use outbox_bench::{wait::wait_until_blocking, writers};

use crate::fixture::{
    BINARY, OutboxFixture, TIMEOUT, query_scalar, run_expecting_failure, wait_for_metric, wait_for_probe,
};

async fn wait_for_lease_counts(outbox: &OutboxFixture, lease_counts: &str) -> Result<()> {
    let counts = "SELECT count(owner) AS n FROM outbox.status() GROUP BY owner";
    outbox.wait_until(&format!("SELECT array_agg(n ORDER BY n) = '{lease_counts}' FROM ({counts}) counts")).await
}

#[tokio::test(flavor = "multi_thread")]
async fn leases_are_balanced_and_a_graceful_rebalance_causes_no_duplicates() -> Result<()> {
    let outbox = OutboxFixture::new(8).await?;
    let writers = outbox.start_adversarial_writers().await?;
    let mut relays = Vec::new();
    for lease_counts in ["{8}", "{4,4}", "{2,3,3}"] {
        relays.push(outbox.start_relay(&[])?);
        wait_for_lease_counts(&outbox, lease_counts).await?;
        outbox.wait_for_more_deliveries(300).await?;
    }
    for lease_counts in ["{4,4}", "{8}"] {
        assert!(relays.remove(0).terminate(TIMEOUT)?.success());
        assert_eq!(outbox.count_rows("outbox.relays").await?, relays.len() as i64, "no peer has to wait for an expiry");
        wait_for_lease_counts(&outbox, lease_counts).await?;
    }
    writers.stop().await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    Ok(())
}

#[tokio::test]
async fn a_resumed_relay_is_fenced_by_its_stale_lease_epoch() -> Result<()> {
    let outbox = OutboxFixture::new(2).await?;
    outbox.load_backlog(Workload { keys: 100, ..Workload::default() }, 60_000).await?;
    let mut suspended = outbox.start_relay(&["--memory", "2MiB"])?;
    outbox.wait_for_delivered(1).await?;
    suspended.suspend_process()?;
    let mut successor = outbox.start_relay(&[])?;
    outbox.audit().await?;
    outbox.wait_for_caught_up_cursors().await?;
    successor.terminate(TIMEOUT)?;
    // The suspended relay's cursors are stale, so a checkpoint from it would widen `pending`.
    let create_trigger = "CREATE TABLE widened (); CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
                 'BEGIN INSERT INTO public.widened DEFAULT VALUES; RETURN NULL; END';
                 CREATE TRIGGER watch AFTER UPDATE ON outbox.cursors FOR EACH ROW
                 WHEN (NOT NEW.pending <@ OLD.pending) EXECUTE FUNCTION note()";
    outbox.execute(create_trigger).await?;
    suspended.resume_process()?;
    wait_for_lease_counts(&outbox, "{2}").await?;
    outbox.write_events(&["a", "b", "c"]).await?;
    outbox.audit().await?;
    outbox.wait_for_caught_up_cursors().await?;
    assert_eq!(outbox.count_rows("widened").await?, 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn clock_skew_neither_expires_valid_leases_nor_delays_failover() -> Result<()> {
    // libfaketime deadlocks with jemalloc, so a preloaded library offsets CLOCK_REALTIME instead.
    const CLOCK_OFFSET_SOURCE: &str = "int clock_gettime(clockid_t clock, struct timespec *now) {
        int failed = syscall(SYS_clock_gettime, clock, now);
        if (clock == CLOCK_REALTIME) now->tv_sec += SECONDS;
        return failed;
    }";
    let directory = TempDirectory::new("clock")?;
    let source = directory.write(
        "shift.c",
        format!("#include <sys/syscall.h>\n#include <time.h>\n#include <unistd.h>\n{CLOCK_OFFSET_SOURCE}"),
    )?;
    // The offset would break librdkafka's timed waits, so the sink is RabbitMQ.
    let outbox = OutboxFixture::with_servers(shared::create_database()?, shared::get_rabbitmq()?, 4).await?;
    let start = |seconds: i32| {
        let library = directory.join(&format!("{seconds}.so"));
        run_command(
            Command::new("cc")
                .args(["-shared", "-fPIC", &format!("-DSECONDS={seconds}"), "-o"])
                .args([&library, &source]),
        )?;
        let command = outbox.command.clone().env("LD_PRELOAD", library.to_str().context("a path")?);
        command.start(&["--sink", &outbox.broker.url()])
    };
    let (mut ahead, behind) = (start(300)?, start(-300)?);
    let parse_log_time = |log: String| {
        log.split_whitespace().next().context("a log")?.parse::<chrono::DateTime<chrono::Utc>>().context("a time")
    };
    assert!((parse_log_time(ahead.read_log())? - parse_log_time(behind.read_log())?).num_minutes() >= 9);
    wait_for_lease_counts(&outbox, "{2,2}").await?;
    let epoch_sum_query = "SELECT sum(lease_epoch)::bigint FROM outbox.cursors";
    let before: i64 = query_scalar(&outbox.url, epoch_sum_query).await?;
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(3000).await?;
    assert_eq!(query_scalar::<i64>(&outbox.url, epoch_sum_query).await?, before);
    ahead.kill()?;
    wait_for_metric(&behind, "outbox_leases", |leases| leases == 4.0).await?;
    writers.stop().await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn an_unresponsive_shard_blocks_no_other_and_its_connections_are_replaced() -> Result<()> {
    let outbox = OutboxFixture::new(2).await?;
    let direct = shared::create_database()?;
    let proxy = Proxy::start(url::Url::parse(&direct)?.port().context("a port")?)?;
    let both_shards = RelayCommand::new(BINARY).database(&outbox.url).database(&proxy.url(&direct)?);
    both_shards.run(&["migrate"])?;
    let relay = both_shards.start(&["--sink", &outbox.broker.url(), "--retention", "500ms"])?;
    wait_for_metric(&relay, "outbox_leases", |leases| leases == 6.0).await?;
    let remote_workload = Workload { topic: outbox.topic.clone(), key_prefix: "remote".into(), ..Workload::default() };
    writers::load_backlog(&direct, &outbox.ledger, &remote_workload, 100).await?;
    outbox.audit().await?;

    proxy.black_hole();
    let reason = wait_for_probe(&relay, "/readyz", 503).await?;
    assert!(reason.contains(&proxy.port().to_string()) && reason.lines().count() == 1, "{reason}");
    assert_eq!(relay.http_get("/healthz")?.0, 200);
    writers::load_backlog(&direct, &outbox.ledger, &remote_workload, 100).await?;
    outbox.write_events(&["local"]).await?;
    outbox.wait_for_delivered(101).await?;
    assert!(
        run_expecting_failure(&both_shards, &["status"])?.contains("PARTITION"),
        "the responsive shard is still shown"
    );
    assert_eq!(outbox.ledger.get_counts().delivered_count, 101);

    proxy.restore_forwarding();
    outbox.audit().await?;
    wait_for_probe(&relay, "/readyz", 200).await?;
    wait_for_metric(&relay, "outbox_shard_up", |shards| shards == 2.0).await?;
    crate::fixture::wait_until_sql(&direct, "SELECT NOT EXISTS (TABLE outbox.log)").await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_that_cannot_reach_the_broker_leaves_the_partitions_to_its_peers() -> Result<()> {
    let outbox = OutboxFixture::with_servers(shared::create_database()?, shared::get_rabbitmq()?, 4).await?;
    let direct = outbox.broker.url();
    let (proxy, port) = (Proxy::start(find_free_port()?)?, url::Url::parse(&direct)?.port().context("a port")?);
    let (healthy, disconnected) = (outbox.start_relay(&[])?, outbox.command.spawn(&["--sink", &proxy.url(&direct)?])?);
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(1000).await?;
    assert!(wait_for_probe(&disconnected, "/readyz", 503).await?.contains("RabbitMQ"));
    assert_eq!(healthy.get_metric("outbox_leases")?, 4.0);

    proxy.set_target_port(port);
    wait_for_lease_counts(&outbox, "{2,2}").await?;
    proxy.set_target_port(find_free_port()?);
    proxy.close_connections();
    wait_for_metric(&healthy, "outbox_leases", |leases| leases == 4.0).await?;
    writers.stop().await?;
    outbox.audit().await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn each_black_holed_connection_is_replaced() -> Result<()> {
    let outbox = OutboxFixture::with_servers(shared::create_database()?, shared::get_rabbitmq()?, 2).await?;
    let proxy = |url: &str| Proxy::start(url::Url::parse(url)?.port().context("a port")?);
    let (database, broker) = (proxy(&outbox.url)?, proxy(&outbox.broker.url())?);
    let command = RelayCommand::new(BINARY).database(&database.url(&outbox.url)?);
    let relay = command.start(&["--sink", &broker.url(&outbox.broker.url())?, "--retention", "200ms"])?;
    // The connections for leases, reads and maintenance, in any order. Truncation needs all three.
    for proxy in [None, Some(&database), Some(&database), Some(&database), Some(&broker)] {
        proxy.inspect(|proxy| proxy.black_hole_oldest());
        outbox.write_events(&["a", "b"]).await?;
        outbox.audit().await?;
        outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.log)").await?;
    }
    let log = relay.read_log();
    let expected_lines = ["heartbeat failed", "read failed", "maintenance failed", "broker request failed"];
    assert!(expected_lines.iter().all(|line| log.contains(line)), "{log}");
    Ok(())
}

#[tokio::test]
async fn a_shard_that_starts_without_an_outbox_does_not_terminate_the_relay() -> Result<()> {
    let (outbox, empty) = (OutboxFixture::new(1).await?, shared::create_database()?);
    let proxy = Proxy::start(find_free_port()?)?;
    let both_shards = outbox.command.clone().database(&proxy.url(&empty)?);
    let relay = both_shards.spawn(&["--sink", &outbox.broker.url()])?;
    let wait_for_log = |line| wait_until_blocking(line, TIMEOUT, || Ok(relay.read_log().contains(line)));
    wait_for_log("heartbeat failed")?;
    proxy.set_target_port(url::Url::parse(&empty)?.port().context("a port")?);
    wait_for_log("outbox-relay migrate")?;
    both_shards.run(&["migrate"])?;
    wait_for_probe(&relay, "/readyz", 200).await?;
    outbox.write_events(&["a"]).await?;
    outbox.audit().await.map(drop)
}
