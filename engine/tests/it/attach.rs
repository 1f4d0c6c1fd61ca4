//! Existing outbox tables, and the move from a poller.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use outbox_bench::consumer::Message;
use outbox_bench::process::{TempDirectory, run_command};
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::{Postgres, shared};
use outbox_bench::wait::wait_until;
use outbox_bench::workload::{EventTable, HeaderColumns, Workload};
use outbox_bench::writers::{self, Writers};
use serde_json::{Value, json};

use crate::fixture::{
    BINARY, OutboxFixture, TIMEOUT, create_migrated_database, execute, make_unique_name, query_scalar,
    run_expecting_failure, wait_until_sql,
};

/// Debezium's columns.
const COLUMNS: &str = "(id uuid DEFAULT gen_random_uuid(), aggregatetype varchar(255) DEFAULT 'Order', \
                       aggregateid varchar(255) DEFAULT '42', type varchar(255), payload jsonb)";

async fn create_database_with_table() -> Result<(String, RelayCommand)> {
    let (url, command) = create_migrated_database()?;
    execute(&url, &format!("CREATE TABLE legacy {COLUMNS}")).await?;
    Ok((url, command))
}

/// Returns `columns` of each event, ordered by key and position.
async fn get_events(url: &str, columns: &str) -> Result<Value> {
    let rows = format!("jsonb_agg(jsonb_build_array({columns}) ORDER BY key, position)");
    query_scalar(url, &format!("SELECT coalesce({rows}, '[]') FROM outbox.log")).await
}

/// Waits until `status` shows no backlog.
pub async fn wait_for_empty_backlog(command: &RelayCommand) -> Result<()> {
    let is_drained = async || {
        let status: Value = serde_json::from_str(&command.run(&["status", "--json"])?)?;
        let partitions = status["shards"][0]["partitions"].as_array().filter(|partitions| !partitions.is_empty());
        Ok(partitions.is_some_and(|partitions| partitions.iter().all(|partition| partition["backlog"] == 0)))
    };
    wait_until("an empty backlog", TIMEOUT, is_drained).await.map(drop)
}

/// Waits until the writers have committed `event_count` more events.
pub async fn wait_for_commits(outbox: &OutboxFixture, event_count: u64) -> Result<()> {
    let target_count = outbox.ledger.get_counts().committed_count + event_count;
    wait_until("commits", TIMEOUT, async || Ok(outbox.ledger.get_counts().committed_count >= target_count))
        .await
        .map(drop)
}

#[tokio::test]
async fn debezium_columns_need_no_option_or_grant_even_if_the_row_is_deleted() -> Result<()> {
    let (url, command) = create_database_with_table().await?;
    let role = make_unique_name("app");
    execute(&url, &format!("CREATE ROLE {role}; GRANT INSERT, DELETE ON legacy TO {role}")).await?;
    command.run(&["attach", "legacy"])?;
    let id = uuid::Uuid::new_v4();
    let write = format!(
        "SET ROLE {role}; SET search_path = ''; BEGIN;
         INSERT INTO public.legacy (id, payload) VALUES ('{id}', '{{\"a\":1}}'), ('{id}', NULL);
         INSERT INTO public.legacy (id, payload)
             SELECT '{id}', to_jsonb(string_agg(md5(n::text), '')) FROM generate_series(1, 1000) n;
         SAVEPOINT s; INSERT INTO public.legacy DEFAULT VALUES; ROLLBACK TO s;
         DELETE FROM public.legacy; COMMIT"
    );
    execute(&url, &write).await?;
    let event = |length: Value, tombstone| json!([id, "outbox.event.Order", "42", length, tombstone, null]);
    let expected = json!([event(json!(8), false), event(Value::Null, true), event(json!(32002), false)]);
    assert_eq!(get_events(&url, "id, topic, key, length(payload), tombstone, headers").await?, expected);
    Ok(())
}

#[tokio::test]
async fn rows_are_ordered_at_commit() -> Result<()> {
    let (url, command) = create_database_with_table().await?;
    command.run(&["attach", "legacy"])?;
    let mut slow_writer = writers::connect(&url).await?;
    writers::execute(&mut slow_writer, "BEGIN; INSERT INTO legacy (payload) VALUES ('2'), ('3')").await?;
    execute(&url, "INSERT INTO legacy (payload) VALUES ('1')").await?;
    writers::execute(&mut slow_writer, "COMMIT").await?;
    assert_eq!(get_events(&url, "payload").await?, json!([["1"], ["2"], ["3"]]));
    Ok(())
}

#[tokio::test]
async fn each_table_has_its_own_mapping_and_identifiers_are_quoted() -> Result<()> {
    let (url, command) = create_database_with_table().await?;
    let quoted_name = r#""My shop"."it's $attach$ %s \ ""; DROP TABLE legacy; --""#;
    execute(&url, &format!(r#"CREATE SCHEMA "My shop"; CREATE TABLE {quoted_name} (n int, "Kind" text, body bytea)"#))
        .await?;
    command.run(&["attach", "legacy"])?;
    let mapping = ["--id", "gen_random_uuid()", "--topic", "'100%' -- all", "--key", "n", "--payload-bytes", "body"];
    command
        .run(&[&["attach", quoted_name, "--headers", r#"json_build_object('type', "Kind")"#], &mapping[..]].concat())?;
    let write =
        format!(r"INSERT INTO {quoted_name} VALUES (1, 'Paid', '\x00ff'); INSERT INTO legacy (payload) VALUES ('7')");
    execute(&url, &write).await?;
    assert!(command.run(&["detach", quoted_name])?.contains("detached"));
    assert!(command.run(&["detach", quoted_name])?.contains("was not attached"));
    execute(&url, &format!("{write}; DROP TABLE {quoted_name}")).await?;
    let legacy = json!(["outbox.event.Order", "42", "7", null, null]);
    let expected = json!([["100%", "1", null, r"\x00ff", { "type": "Paid" }], legacy, legacy]);
    assert_eq!(get_events(&url, "topic, key, payload, payload_bytes, headers").await?, expected);
    Ok(())
}

#[tokio::test]
async fn an_invalid_mapping_is_rejected_with_its_remedy() -> Result<()> {
    let (url, command) = create_database_with_table().await?;
    let setup = "ALTER TABLE legacy ADD body bytea, ADD n bigint; CREATE VIEW seen AS TABLE legacy;
                 CREATE TABLE used (LIKE legacy INCLUDING ALL); INSERT INTO used (aggregatetype) VALUES (NULL)";
    execute(&url, setup).await?;
    let cases: [(&[&str], &str); 19] = [
        (&["missing"], "there is no table missing"),
        (&["legacy; DROP TABLE legacy"], "there is no table"),
        (&["outbox.events"], "the outbox itself"),
        (&["outbox.log_2_0"], "the outbox itself"),
        (&["seen"], "is not a table"),
        (&["used"], "the event has no topic"),
        (&["legacy", "--key", "order_id"], "over the columns id, aggregatetype"),
        (&["legacy", "--key", "max(n)"], "aggregate functions"),
        (&["legacy", "--key", "body"], "convert_from"),
        (&["legacy", "--id", "n"], "gen_random_uuid()"),
        (&["legacy", "--payload", "body"], "use --payload-bytes"),
        (&["legacy", "--payload-bytes", "payload"], "use --payload for"),
        (&["legacy", "--topic", "NULL"], "null or empty"),
        (&["legacy", "--topic", "''"], "null or empty"),
        (&["legacy", "--headers", "n"], "jsonb_build_object"),
        (&["legacy", "--headers", "jsonb_build_array(type)"], "must be a JSON object"),
        (&["legacy", "--headers", "jsonb_build_object('id', n)"], "without the header \"id\""),
        (&["legacy", "--backfill", "sent", "--order-by", "n"], "check --backfill"),
        (&["legacy", "--backfill", "true"], "--order-by"),
    ];
    for (arguments, remedy) in cases {
        let message = run_expecting_failure(&command, &[&["attach"], arguments].concat())?;
        assert!(message.contains(remedy), "{arguments:?}: {message}");
    }
    execute(&url, "INSERT INTO legacy DEFAULT VALUES").await?;
    assert_eq!(get_events(&url, "id").await?, json!([]));
    let unmigrated = RelayCommand::new(BINARY).database(&shared::create_database()?);
    assert!(run_expecting_failure(&unmigrated, &["attach", "legacy"])?.contains("outbox-relay migrate"));
    Ok(())
}

#[tokio::test]
async fn altering_the_table_cannot_break_the_next_commit() -> Result<()> {
    let (url, command) = create_database_with_table().await?;
    command.run(&["attach", "legacy"])?;
    execute(&url, "ALTER TABLE legacy RENAME payload TO body; ALTER TABLE legacy DROP type, ADD extra int").await?;
    execute(&url, "ALTER TABLE legacy RENAME TO renamed; INSERT INTO renamed (body) VALUES ('1')").await?;
    assert_eq!(get_events(&url, "payload").await?, json!([["1"]]));
    let error = execute(&url, "ALTER TABLE renamed DROP body").await.unwrap_err();
    assert!(error.to_string().contains("depend on it"), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_non_superuser_owner_can_attach_and_the_attachment_survives_a_restore() -> Result<()> {
    let server = Postgres::new(&[])?;
    server.run_sql("CREATE ROLE shop LOGIN; CREATE ROLE other LOGIN")?;
    server.run_sql("CREATE DATABASE shop OWNER shop")?;
    let url = |role: &str| format!("postgres://{role}@127.0.0.1:{}/shop", server.port());
    let command = RelayCommand::new(BINARY).database(&url("shop"));
    command.run(&["migrate", "--partitions", "1", "--relay", "other"])?;
    execute(&url("shop"), &format!("CREATE TABLE legacy {COLUMNS}")).await?;
    let non_owner = RelayCommand::new(BINARY).database(&url("other"));
    assert!(run_expecting_failure(&non_owner, &["attach", "legacy"])?.contains("owns both the outbox and the table"));
    command.run(&["attach", "legacy", "--quote-key", "--payload", "outbox.quoted(payload::text)"])?;
    execute(&url("shop"), "ALTER TABLE legacy DROP type, ADD extra int").await?;

    let (directory, copy) = (TempDirectory::new("dump")?, server.create_database()?);
    let dump = directory.join("dump");
    run_command(Command::new(server.get_tool_path("pg_dump")).args(["-Fc", &url("shop"), "-f"]).arg(&dump))?;
    run_command(Command::new(server.get_tool_path("pg_restore")).args(["--exit-on-error", "-d", &copy]).arg(&dump))?;
    execute(&copy, "INSERT INTO legacy (payload) VALUES ('1'), (NULL)").await?;
    let expected = json!([["\"42\"", "\"1\"", false], ["\"42\"", null, true]]);
    assert_eq!(get_events(&copy, "key, payload, tombstone").await?, expected);
    Ok(())
}

#[tokio::test]
async fn the_owner_of_a_partitioned_table_can_still_add_partitions() -> Result<()> {
    let (url, command) = create_migrated_database()?;
    let role = make_unique_name("app");
    let create = format!(
        "CREATE ROLE {role}; GRANT CREATE ON SCHEMA public TO {role}; SET ROLE {role};
         CREATE TABLE legacy {COLUMNS} PARTITION BY LIST (aggregatetype)"
    );
    execute(&url, &create).await?;
    command.run(&["attach", "legacy"])?;
    let write = format!(
        "SET ROLE {role}; CREATE TABLE part PARTITION OF legacy DEFAULT; INSERT INTO legacy (payload) VALUES ('1')"
    );
    execute(&url, &write).await?;
    assert_eq!(get_events(&url, "payload").await?, json!([["1"]]));
    assert!(run_expecting_failure(&command, &["attach", "part"])?.contains("partition of an attached table"));
    Ok(())
}

#[tokio::test]
async fn attaching_again_finishes_the_other_shards_and_backfills_nothing_twice() -> Result<()> {
    let ((first, command), (second, _)) = (create_database_with_table().await?, create_migrated_database()?);
    let command = command.database(&second);
    let rows = "INSERT INTO legacy (type, payload) VALUES ('new', '9'), ('sent', '0'), ('new', '10')";
    let attach = ["attach", "legacy", "--backfill", "type = 'new'", "--order-by", "payload DESC"];
    execute(&first, rows).await?;
    assert!(run_expecting_failure(&command, &attach)?.contains("2 rows backfilled"));
    execute(&second, &format!("CREATE TABLE legacy {COLUMNS}; {rows}")).await?;
    assert!(command.run(&[&attach[..], &["--topic", "'other'"]].concat())?.contains("attached already"));
    for url in [&first, &second] {
        execute(url, "INSERT INTO legacy (payload) VALUES ('11')").await?;
        assert_eq!(get_events(url, "payload").await?, json!([["10"], ["9"], ["11"]]));
        assert_eq!(get_events(url, "topic").await?[2], json!(["other"]));
    }
    Ok(())
}

#[tokio::test]
async fn a_dry_run_prints_equivalent_sql() -> Result<()> {
    let (url, _) = create_database_with_table().await?;
    for action in ["attach", "detach"] {
        execute(&url, &RelayCommand::new(BINARY).run(&[action, "legacy", "--dry-run"])?).await?;
        execute(&url, "INSERT INTO legacy (payload) VALUES ('1')").await?;
        assert_eq!(get_events(&url, "payload").await?, json!([["1"]]));
    }
    Ok(())
}

#[tokio::test]
async fn writers_are_not_blocked_while_attach_waits_for_an_open_transaction() -> Result<()> {
    let (url, command) = create_database_with_table().await?;
    let mut transaction = writers::connect(&url).await?;
    writers::execute(&mut transaction, "BEGIN; INSERT INTO legacy (payload) VALUES ('1')").await?;
    let attach = move || command.run(&["attach", "legacy", "--backfill", "true", "--order-by", "payload"]);
    let attach_task = tokio::task::spawn_blocking(attach);
    wait_until_sql(&url, "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'legacy'::regclass AND NOT granted")
        .await?;
    execute(&url, "SET lock_timeout = '5s'; INSERT INTO legacy (payload) VALUES ('2')").await?;
    writers::execute(&mut transaction, "COMMIT").await?;
    attach_task.await??;
    assert_eq!(get_events(&url, "payload").await?, json!([["1"], ["2"]]));
    Ok(())
}

/// Runs one iteration of a custom poller that delivers to the ledger. Returns the row count.
async fn run_poller_once(outbox: &OutboxFixture) -> Result<usize> {
    let claim_rows = "WITH taken AS (UPDATE jobs SET sent_at = now() WHERE sent_at IS NULL RETURNING *) \
                SELECT id::text, key, body FROM taken ORDER BY serial";
    let rows: Vec<(String, String, String)> =
        sqlx::query_as(claim_rows).fetch_all(&mut writers::connect(&outbox.url).await?).await?;
    for (id, key, body) in rows.iter().cloned() {
        outbox.ledger.record_delivery(&Message {
            topic: outbox.topic.clone(),
            key: Some(key.into()),
            payload: Some(body.into()),
            headers: vec![("id".into(), id.into())],
            ..Message::default()
        });
    }
    Ok(rows.len())
}

/// Follows docs/moving.md.
#[tokio::test(flavor = "multi_thread")]
async fn moving_from_a_poller_and_back_under_load_keeps_every_event_in_order() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let table = "CREATE TABLE jobs (serial bigserial, id uuid, topic text, key text, body text, sent_at timestamptz)";
    outbox.execute(table).await?;
    let table = EventTable::new("jobs", "id, topic, key, body", HeaderColumns::Json);
    let workload = Workload { table, headers: false, ..Workload::adversarial(&outbox.topic) };
    let writers = Writers::start(&outbox.url, &outbox.ledger, &workload).await?;
    wait_for_commits(&outbox, 300).await?;
    assert!(run_poller_once(&outbox).await? > 0);

    wait_for_commits(&outbox, 300).await?;
    let mapping = ["attach", "jobs", "--topic", "topic", "--key", "key", "--payload", "body"];
    outbox.command.run(&[&mapping[..], &["--backfill", "sent_at IS NULL", "--order-by", "serial"]].concat())?;
    let mut relay = outbox.start_relay(&[])?;
    outbox.wait_for_delivered(outbox.ledger.get_counts().committed_count + 500).await?;

    let stop_forwarding = "BEGIN; DROP TRIGGER outbox_relay ON jobs; \
                     UPDATE jobs SET sent_at = now() WHERE sent_at IS NULL; COMMIT";
    outbox.execute(stop_forwarding).await?;
    outbox.command.run(&["detach", "jobs"])?;
    wait_for_empty_backlog(&outbox.command).await?;
    relay.terminate(Duration::from_secs(30))?;
    // This poller bypasses Kafka, so it must not overtake the consumer.
    outbox.wait_for_delivered(outbox.count_rows("jobs WHERE sent_at IS NOT NULL").await? as u64).await?;
    wait_for_commits(&outbox, 100).await?;
    writers.stop().await?;
    assert!(run_poller_once(&outbox).await? > 0);
    outbox.audit().await.map(drop)
}
