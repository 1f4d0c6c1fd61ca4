//! The findings of `doctor` and `status`.

use anyhow::Result;
use outbox_bench::process::find_free_port;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::shared;
use outbox_bench::workload::{Distribution, Workload};
use serde_json::Value;

use crate::fixture::{BINARY, OutboxFixture, run_expecting_failure};

#[tokio::test]
async fn all_findings_are_reported_together_with_remedies() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    outbox
        .load_backlog(
            Workload { distribution: Distribution::Hot, payload_bytes: vec![2000], ..Workload::default() },
            10_000,
        )
        .await?;
    outbox.execute("UPDATE outbox.shard SET switched_at = now() - interval '3 hours'").await?;
    let report = outbox.command.run(&["doctor", "--sink", &outbox.broker.url()])?;
    for finding in
        ["4 partitions have no owner", "100% of all events", "retention is overdue", "message.max.bytes=1048588"]
    {
        assert!(report.contains(finding), "{finding}: {report}");
    }

    let (unreachable_database, unreachable_broker) = (
        format!("postgres://postgres@127.0.0.1:{}/db", find_free_port()?),
        format!("kafka://127.0.0.1:{}", find_free_port()?),
    );
    let shards = RelayCommand::new(BINARY)
        .database(&unreachable_database)
        .database(&shared::create_database()?)
        .database(&outbox.url);
    let report = run_expecting_failure(&shards, &["doctor", "--sink", &unreachable_broker])?;
    for finding in
        ["cannot reach PostgreSQL", "outbox-relay migrate", "no owner", "check the address", "3 of the checks failed"]
    {
        assert!(report.contains(finding), "{finding}: {report}");
    }
    Ok(())
}

#[tokio::test]
async fn status_shows_the_backlog_and_its_age_with_no_relay_running() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    let insert = "INSERT INTO outbox.events (topic, payload, created_at) SELECT 't', n, now() - interval '5 min' FROM generate_series(1, 7) n";
    outbox.execute(insert).await?;
    let status: Value = serde_json::from_str(&outbox.command.run(&["status", "--json"])?)?;
    let partition = &status["shards"][0]["partitions"][0];
    assert_eq!((partition["backlog"].as_i64(), partition.get("owner")), (Some(7), Some(&Value::Null)));
    assert!(partition["oldest_seconds"].as_f64().unwrap() >= 300.0);
    assert!(run_expecting_failure(&outbox.command, &["status", "--check"])?.contains("oldest undelivered event"));
    assert_eq!(outbox.count_rows("outbox.event_status WHERE status = 'pending'").await?, 7);
    Ok(())
}
