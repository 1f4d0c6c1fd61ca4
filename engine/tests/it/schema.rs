//! Event validation, privileges and `migrate`.

use anyhow::Result;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::{Postgres, shared};
use outbox_bench::writers;

use crate::fixture::{
    BINARY, OutboxFixture, TIMEOUT, create_migrated_database, execute, get_role_url, make_unique_name, query_scalar,
    run_expecting_failure, wait_until_sql,
};

#[tokio::test]
async fn an_invalid_event_is_rejected_at_the_insert_with_its_cause() -> Result<()> {
    let (url, _) = create_migrated_database()?;
    execute(&url, "CREATE TABLE compressed AS SELECT repeat('x', 34000000) AS text").await?;
    let cases = [
        ("(topic, key) VALUES ('t', 'k')", "no payload"),
        ("(topic, payload, payload_bytes) VALUES ('t', '', 'x')", "two payloads"),
        ("(topic, payload, tombstone) VALUES ('t', 'x', true)", "two payloads"),
        ("(topic, payload) VALUES ('t', 'abc'::bytea)", "payload_bytes"),
        ("(topic, key, payload) VALUES ('t', '\\x0000002a'::bytea, 'x')", "key_bytes"),
        ("(topic, key, key_bytes, payload) VALUES ('t', 'k', 'k', 'x')", "two keys"),
        ("(topic, payload, headers) VALUES ('t', 'x', jsonb_build_object('a', repeat('x', 34000000)))", "32 MiB"),
        ("(topic, payload) VALUES ('', 'x')", "no topic"),
        ("(payload) VALUES ('x')", "no topic"),
        ("(topic, payload, headers) VALUES ('t', 'x', '[]')", "JSON object"),
        ("(topic, payload, headers) VALUES ('t', 'x', '\"a\"')", "JSON object"),
        ("(topic, payload, headers) VALUES ('t', 'x', '{\"id\": 1}')", "reserved"),
        ("(topic, payload, created_at) VALUES ('t', 'x', 'infinity')", "finite"),
        ("(topic, payload) VALUES ('t', repeat('x', 34000000))", "32 MiB"),
        ("(topic, payload) SELECT 't', text FROM compressed", "32 MiB"),
    ];
    for (values, cause) in cases {
        let error = execute(&url, &format!("BEGIN; INSERT INTO outbox.events {values}")).await.unwrap_err();
        let error = error.downcast::<sqlx::Error>()?.into_database_error().expect("an error of the server");
        assert!(error.is_check_violation() && error.message().contains(cause), "{values}: {error}");
    }
    assert_eq!(query_scalar::<i64>(&url, "SELECT count(*) FROM outbox.log").await?, 0);
    Ok(())
}

#[tokio::test]
async fn events_cannot_be_updated_or_deleted() -> Result<()> {
    let (url, _) = create_migrated_database()?;
    execute(&url, "INSERT INTO outbox.events (topic, key, payload) VALUES ('t', 'k', 'x')").await?;
    let leaf: String = query_scalar(&url, "SELECT tableoid::regclass::text FROM outbox.log").await?;
    for sql in [
        "UPDATE outbox.events SET key = 'other'",
        "DELETE FROM outbox.events",
        "DELETE FROM outbox.log",
        &format!("DELETE FROM {leaf}"),
    ] {
        assert!(execute(&url, sql).await.unwrap_err().to_string().contains("append-only"), "{sql}");
    }
    Ok(())
}

#[tokio::test]
async fn explicit_nulls_get_defaults_and_keyless_events_use_all_partitions() -> Result<()> {
    let (url, _) = create_migrated_database()?;
    let insert_nulls = "WITH new AS (
        INSERT INTO outbox.events (id, topic, key, payload, tombstone, headers, created_at)
        SELECT NULL, 't', NULL, jsonb_build_object('n', n), NULL, 'null', NULL FROM generate_series(1, 400) n
        RETURNING id, created_at)
        SELECT ARRAY[count(DISTINCT id), count(created_at)] FROM new";
    assert_eq!(query_scalar::<Vec<i64>>(&url, insert_nulls).await?, [400, 400]);
    let leaf_count = "SELECT count(DISTINCT leaf) FROM outbox.log WHERE headers IS NULL AND NOT tombstone";
    assert_eq!(query_scalar::<i64>(&url, leaf_count).await?, 4);
    Ok(())
}

#[tokio::test]
async fn the_roles_have_least_privilege() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let (writer, relay, insert_only) =
        (make_unique_name("it's \"a\" $migrate$"), make_unique_name("relay"), make_unique_name("bare"));
    for role in [&writer, &relay, &insert_only] {
        outbox.execute(&format!("CREATE ROLE \"{}\" LOGIN", role.replace('"', "\"\""))).await?;
    }
    outbox.command.run(&["migrate", "--writer", &writer, "--relay", &relay])?;
    outbox
        .execute(&format!(
            "GRANT USAGE ON SCHEMA outbox TO {insert_only}; GRANT INSERT ON outbox.events TO {insert_only}"
        ))
        .await?;
    let (writer, relay, insert_only) = (
        get_role_url(&outbox.url, &writer)?,
        get_role_url(&outbox.url, &relay)?,
        get_role_url(&outbox.url, &insert_only)?,
    );

    let command = RelayCommand::new(BINARY).database(&relay);
    let mut zero_retention_relay = command.start(&["--sink", &outbox.broker.url(), "--retention", "0s"])?;
    outbox.write_events(&["a", "b"]).await?;
    outbox.audit().await?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.log)").await?;
    zero_retention_relay.terminate(TIMEOUT)?;
    outbox.execute("SELECT setval('outbox.staging_segment', 1)").await?;
    let _relay = command.start(&["--sink", &outbox.broker.url()])?;
    command.run(&["pause"])?;
    let insert = "INSERT INTO outbox.events (topic, payload) VALUES ('missing', 'x')";
    execute(&writer, &format!("{insert} RETURNING id")).await?;
    execute(&insert_only, insert).await?;
    assert_eq!(outbox.count_rows("outbox.events WHERE segment = 1").await?, 2);
    assert_eq!(
        query_scalar::<i64>(&relay, "SELECT count(*) FROM outbox.event_status WHERE status = 'pending'").await?,
        2
    );
    command.run(&["resume"])?;
    wait_until_sql(&relay, "SELECT count(*) = 2 FROM outbox.parked").await?;
    for arguments in [&["doctor"][..], &["parked", "discard", "--topic", "missing"], &["replay", "--since", "0s"]] {
        command.run(arguments)?;
    }

    for (url, sql) in [
        (&writer, "SELECT payload FROM outbox.events"),
        (&writer, "SELECT id FROM outbox.log"),
        (&writer, "INSERT INTO outbox.log (topic, payload, leaf, position) VALUES ('t', 'x', 512, 1)"),
        (&writer, "INSERT INTO outbox.events (topic, payload, segment) VALUES ('t', 'x', 1)"),
        (&writer, "SELECT * FROM outbox.status()"),
        (&writer, "SELECT outbox.truncate_leaf(2, 0, '0s')"),
        (&writer, "SELECT setval('outbox.staging_segment', 0)"),
        (&relay, insert),
        (&relay, "TRUNCATE outbox.log"),
        (&relay, "SELECT outbox.append_events('{t}', payload => '{x}')"),
        (&relay, "SELECT outbox.start_repartition(2)"),
    ] {
        assert!(execute(url, sql).await.unwrap_err().to_string().contains("permission denied"), "{sql}");
    }
    assert!(
        run_expecting_failure(&RelayCommand::new(BINARY).database(&insert_only), &["run", "--sink", "stdout"])?
            .contains("--relay ROLE")
    );
    Ok(())
}

#[tokio::test]
async fn the_printed_sql_installs_the_outbox_and_is_idempotent() -> Result<()> {
    let url = shared::create_database()?;
    let sql = RelayCommand::new(BINARY).run(&["migrate", "--print", "--partitions", "1"])?;
    execute(&url, &sql).await?;
    execute(&url, &sql).await?;
    let command = RelayCommand::new(BINARY).database(&url);
    assert!(command.run(&["migrate"])?.contains("1 partitions"));
    assert!(run_expecting_failure(&command, &["migrate", "--partitions", "2"])?.contains("repartition 2"));
    assert!(run_expecting_failure(&command, &["migrate", "--partitions", "257"])?.contains("256"));
    Ok(())
}

#[tokio::test]
async fn run_reports_the_remedy_for_a_missing_or_newer_schema() -> Result<()> {
    let run = ["run", "--sink", "stdout"];
    let empty = RelayCommand::new(BINARY).database(&shared::create_database()?);
    assert!(run_expecting_failure(&empty, &run)?.contains("run `outbox-relay migrate`"));
    let (url, command) = create_migrated_database()?;
    execute(&url, "CREATE OR REPLACE FUNCTION outbox.schema_version() RETURNS integer LANGUAGE sql AS 'SELECT 99'")
        .await?;
    assert!(run_expecting_failure(&command, &run)?.contains("upgrade outbox-relay"));
    assert!(run_expecting_failure(&command, &["migrate"])?.contains("upgrade outbox-relay"));
    Ok(())
}

#[tokio::test]
async fn the_maximum_partition_count_fits_the_default_lock_table() -> Result<()> {
    let postgres = Postgres::new(&[
        ("max_locks_per_transaction", "64"),
        ("max_connections", "100"),
        ("max_prepared_transactions", "0"),
        ("max_wal_senders", "10"),
        ("fsync", "off"),
    ])?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 256).await?;
    let _relay = outbox.start_relay(&[])?;
    outbox.load_backlog(Default::default(), 5000).await?;
    outbox.command.run(&["repartition", "255"])?;
    outbox.load_backlog(Default::default(), 5000).await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn an_asynchronous_commit_is_flushed_before_its_event_is_visible() -> Result<()> {
    let postgres = Postgres::new(&[("synchronous_commit", "off"), ("wal_writer_delay", "10s")])?;
    let url = postgres.create_database()?;
    RelayCommand::new(BINARY).database(&url).run(&["migrate", "--partitions", "1"])?;
    postgres.run_sql("CHECKPOINT")?;
    let mut writer = writers::connect(&url).await?;
    for _ in 0..20 {
        writers::execute(&mut writer, "INSERT INTO outbox.events (topic, payload) VALUES ('t', 'x')").await?;
    }
    let setting: String = sqlx::query_scalar("SHOW synchronous_commit").fetch_one(&mut writer).await?;
    assert_eq!(setting, "off", "the writer's other transactions keep their setting");
    postgres.crash_backend()?;
    assert_eq!(query_scalar::<i64>(&url, "SELECT count(*) FROM outbox.log").await?, 20);
    Ok(())
}

#[tokio::test]
async fn text_that_cannot_be_converted_to_utf8_is_rejected() -> Result<()> {
    for encoding in ["SQL_ASCII", "WIN1252"] {
        let (server, name) = (shared::create_database()?, make_unique_name("encoded"));
        execute(&server, &format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'"))
            .await?;
        let outbox = OutboxFixture::with_servers(
            format!("{}/{name}", server.rsplit_once('/').unwrap().0),
            shared::get_kafka()?,
            1,
        )
        .await?;
        let error =
            outbox.execute(r"INSERT INTO outbox.events (topic, payload) VALUES ('t', E'\x81')").await.unwrap_err();
        assert!(error.to_string().contains("UTF8"), "{error}");
        let _relay = outbox.start_relay(&[])?;
        outbox.write_events(&["café", "thé"]).await?;
        outbox.audit().await?;
    }
    Ok(())
}
