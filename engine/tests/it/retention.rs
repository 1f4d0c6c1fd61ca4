//! Which events retention may truncate.

use std::time::Duration;

use anyhow::Result;
use outbox_bench::stack::shared;

use crate::fixture::{OutboxFixture, TIMEOUT, execute, run_expecting_failure};

#[tokio::test]
async fn only_delivered_and_expired_events_are_truncated() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    let mut relay = outbox.start_relay(&[])?;
    outbox.write_events(&["a"]).await?;
    outbox.wait_for_caught_up_cursors().await?;
    relay.terminate(TIMEOUT)?;
    outbox.write_events(&["b"]).await?;
    outbox.execute("SELECT outbox.switch_segment(3)").await?;
    outbox.execute("SELECT outbox.truncate_leaf(2, 0, '0s')").await?;
    assert_eq!(outbox.count_rows("outbox.log").await?, 2, "one is undelivered");

    let mut relay = outbox.start_relay(&[])?;
    outbox.wait_for_caught_up_cursors().await?;
    outbox.execute("SELECT outbox.truncate_leaf(2, 0, '1h')").await?;
    assert_eq!(
        outbox.count_rows("outbox.event_status WHERE status = 'delivered'").await?,
        2,
        "both are within the retention"
    );
    relay.terminate(TIMEOUT)?;
    let _relay = outbox.start_relay(&["--retention", "100ms"])?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.log)").await?;
    assert!(run_expecting_failure(&outbox.command, &["replay", "--since", "1h"])?.contains("no longer stored"));
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn a_late_commit_is_not_truncated_at_any_default_isolation_level() -> Result<()> {
    for isolation in ["repeatable read", "serializable"] {
        let url = shared::create_database()?;
        let database = url.rsplit('/').next().unwrap();
        execute(&url, &format!("ALTER DATABASE {database} SET default_transaction_isolation = '{isolation}'")).await?;
        let outbox = OutboxFixture::with_servers(url, shared::get_kafka()?, 1).await?;
        let error = outbox.execute("SELECT outbox.truncate_leaf(2, 0, '0s')").await.unwrap_err();
        assert!(error.to_string().contains("READ COMMITTED"));

        let _relay = outbox.start_relay(&["--retention", "0s"])?;
        for round in 0..8 {
            let mut late = outbox.begin_immediate().await?;
            late.insert_events(&outbox.topic, &["late"], 32).await?;
            outbox.write_events(&["early"]).await?;
            tokio::time::sleep(Duration::from_millis(200 + 30 * round)).await;
            late.commit().await?;
        }
        outbox.audit().await?;
        outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.log)").await?;
    }
    Ok(())
}
