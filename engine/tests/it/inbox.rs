//! The inbox, in a database that has no outbox.

use anyhow::Result;
use futures_util::future::try_join_all;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::shared;
use outbox_bench::writers;
use uuid::Uuid;

use crate::fixture::{BINARY, execute, make_unique_name, query_scalar, run_expecting_failure, wait_until_sql};

fn install_inbox(options: &[&str]) -> Result<(String, RelayCommand)> {
    let url = shared::create_database()?;
    let command = RelayCommand::new(BINARY).database(&url);
    command.run(&[&["inbox", "install"], options].concat())?;
    Ok((url, command))
}

fn format_first_time_query(consumer: &str, id: Uuid) -> String {
    format!("SELECT inbox.first_time('{consumer}', '{id}')")
}

/// A query that passes the same `id_count` ids to `first_time` every time, and counts the new ones.
fn format_batch_query(id_count: u32) -> String {
    format!("SELECT count(*) FROM generate_series(1, {id_count}) n WHERE inbox.first_time('a', md5(n::text)::uuid)")
}

const INSERT_EXPIRED_IDS: &str =
    "INSERT INTO inbox.seen SELECT gen_random_uuid(), now() - interval '2h', 'old' FROM generate_series(1, 1000)";

#[tokio::test]
async fn an_id_is_new_once_for_each_consumer() -> Result<()> {
    let ((url, _), id) = (install_inbox(&[])?, Uuid::new_v4());
    for (consumer, is_new) in [("a", true), ("a", false), ("b", true), ("b", false)] {
        assert_eq!(query_scalar::<bool>(&url, &format_first_time_query(consumer, id)).await?, is_new);
    }
    let error = execute(&url, "SELECT inbox.first_time('a', NULL)").await.unwrap_err();
    assert!(error.to_string().contains("header \"id\""), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_concurrent_call_blocks_and_returns_true_only_after_a_rollback() -> Result<()> {
    let (url, _) = install_inbox(&[])?;
    for (end_statement, is_new) in [("COMMIT", false), ("ROLLBACK", true)] {
        let (mut first, query) = (writers::connect(&url).await?, format_first_time_query("a", Uuid::new_v4()));
        writers::execute(&mut first, &format!("BEGIN; {query}")).await?;
        let end = async {
            let is_blocked = "SELECT count(*) > 0 FROM pg_stat_activity \
                         WHERE datname = current_database() AND wait_event = 'transactionid'";
            wait_until_sql(&url, is_blocked).await?;
            Ok(writers::execute(&mut first, end_statement).await?)
        };
        assert_eq!(tokio::try_join!(query_scalar::<bool>(&url, &query), end)?.0, is_new, "after {end_statement}");
    }
    Ok(())
}

#[tokio::test]
async fn concurrent_consumers_record_each_id_once_and_prune_only_expired_ids() -> Result<()> {
    let (url, _) = install_inbox(&["--retention", "1h"])?;
    execute(&url, INSERT_EXPIRED_IDS).await?;
    let query = format_batch_query(3000);
    let new_counts = try_join_all((0..4).map(|_| query_scalar::<i64>(&url, &query))).await?;
    assert_eq!(new_counts.iter().sum::<i64>(), 3000);
    assert_eq!(query_scalar::<i64>(&url, "SELECT count(*) FROM inbox.seen").await?, 3000);
    Ok(())
}

#[tokio::test]
async fn pruning_neither_waits_for_nor_fails_a_consumer_with_an_old_snapshot() -> Result<()> {
    let (url, _) = install_inbox(&["--retention", "1h"])?;
    execute(&url, INSERT_EXPIRED_IDS).await?;
    let (mut old, mut pruner) = (writers::connect(&url).await?, writers::connect(&url).await?);
    writers::execute(&mut old, "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = '5s'").await?;
    writers::execute(&mut pruner, "BEGIN; DELETE FROM inbox.seen").await?;
    writers::execute(&mut old, &format_batch_query(1000)).await?;
    writers::execute(&mut pruner, "COMMIT").await?;
    writers::execute(&mut old, &format!("{}; COMMIT", format_batch_query(2000))).await?;
    assert_eq!(query_scalar::<i64>(&url, "SELECT count(*) FROM inbox.seen").await?, 2000);
    Ok(())
}

#[tokio::test]
async fn installing_again_keeps_ids_and_retention_and_waits_for_no_consumer() -> Result<()> {
    let ((url, command), id) = (install_inbox(&["--retention", "30d"])?, Uuid::new_v4());
    let mut transaction = writers::connect(&url).await?;
    writers::execute(&mut transaction, &format!("BEGIN; {}", format_first_time_query("a", id))).await?;
    command.run(&["inbox", "install"])?;
    writers::execute(&mut transaction, "COMMIT").await?;
    assert!(!query_scalar::<bool>(&url, &format_first_time_query("a", id)).await?);
    assert!(run_expecting_failure(&command, &["inbox", "install", "--retention", "0s"])?.contains("from 1 second"));
    assert_eq!(query_scalar::<String>(&url, "SELECT inbox.retention()::text").await?, "30 days");
    Ok(())
}

#[tokio::test]
async fn the_printed_sql_lets_a_role_call_the_function_and_nothing_else() -> Result<()> {
    let (url, role, other_role) = (shared::create_database()?, make_unique_name("it's"), make_unique_name("other"));
    execute(&url, &format!("CREATE ROLE \"{role}\"; CREATE ROLE {other_role}")).await?;
    execute(&url, &RelayCommand::new(BINARY).run(&["inbox", "install", "--print", "--consumer", &role])?).await?;
    execute(
        &url,
        &format!("GRANT USAGE ON SCHEMA inbox TO {other_role}; SET ROLE \"{role}\"; {}", format_batch_query(500)),
    )
    .await?;
    for (role, sql) in [
        (&role, "TABLE inbox.seen"),
        (&role, "SELECT inbox.set_retention('1s')"),
        (&other_role, &format_batch_query(1)),
    ] {
        let error = execute(&url, &format!("SET ROLE \"{role}\"; {sql}")).await.unwrap_err();
        assert!(error.to_string().contains("permission denied"), "{sql}: {error}");
    }
    Ok(())
}
