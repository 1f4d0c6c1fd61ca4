//! How events get from `outbox.events` and `outbox.append_events` into the log.

use anyhow::Result;
use outbox_bench::consumer::Consumer;
use outbox_bench::stack::{Postgres, shared};
use outbox_bench::workload::Workload;
use outbox_bench::writers;
use outbox_relay::Event;
use sqlx::Connection;

use crate::fixture::{
    OutboxFixture, TIMEOUT, create_migrated_database, execute, get_role_url, make_unique_name, query_scalar,
    wait_for_metric,
};

const INSERT: &str = "INSERT INTO outbox.events (topic, key, payload)";

/// For events of one key.
async fn get_payloads_in_order(url: &str) -> Result<String> {
    query_scalar(url, "SELECT coalesce(string_agg(payload, ' ' ORDER BY position), '') FROM outbox.log").await
}

#[tokio::test]
async fn positions_follow_the_commits_and_rollbacks_leave_no_gap() -> Result<()> {
    let (url, _) = create_migrated_database()?;
    let mut slow = writers::connect(&url).await?;
    let statements = format!(
        "BEGIN; {INSERT} VALUES ('t', 'k', 'third'); SAVEPOINT s; {INSERT} VALUES ('t', 'k', 'undone'); ROLLBACK TO s;
         INSERT INTO outbox.events (id, topic, key, payload) VALUES (NULL, 't', 'k', 'fourth'); {INSERT} VALUES ('t', 'k', 'fifth')"
    );
    writers::execute(&mut slow, &statements).await?;
    execute(&url, &format!("BEGIN; {INSERT} VALUES ('t', 'k', 'undone'); ROLLBACK")).await?;
    execute(&url, &format!("{INSERT} VALUES ('t', 'k', 'first'), ('t', 'k', 'second')")).await?;
    writers::execute(&mut slow, "COMMIT").await?;
    assert_eq!(get_payloads_in_order(&url).await?, "first second third fourth fifth");
    assert_eq!(query_scalar::<i64>(&url, "SELECT max(position) FROM outbox.log").await?, 5);
    Ok(())
}

#[tokio::test]
async fn copy_keeps_its_order_across_staging_leaves() -> Result<()> {
    let (url, _) = create_migrated_database()?;
    // A null id takes a row through the validating leaf.
    let format_row = |n| {
        format!("{}\tt\tk\t{n}\t2027-01-01\n", if n % 3 == 0 { r"\N".into() } else { uuid::Uuid::new_v4().to_string() })
    };
    let mut connection = writers::connect(&url).await?;
    let mut copy =
        connection.copy_in_raw("COPY outbox.events (id, topic, key, payload, created_at) FROM STDIN").await?;
    copy.send((0..3000).map(format_row).collect::<String>().as_bytes()).await?;
    copy.finish().await?;
    assert_eq!(get_payloads_in_order(&url).await?, (0..3000).map(|n| n.to_string()).collect::<Vec<_>>().join(" "));
    Ok(())
}

#[tokio::test]
async fn a_copy_of_a_stored_row_is_an_ordinary_event() -> Result<()> {
    let outbox = OutboxFixture::new(1).await?;
    outbox.write_events(&["a"]).await?;
    outbox.execute("INSERT INTO outbox.events SELECT * FROM outbox.events LIMIT 1").await?;
    let _relay = outbox.start_relay(&[])?;
    outbox.write_events(&["a"]).await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 1, "the copy has the same id");
    outbox.wait_for_caught_up_cursors().await?;
    outbox.command.run(&["status", "--check"]).map(drop)
}

#[tokio::test]
async fn a_session_in_the_replica_role_still_writes_and_validates_events() -> Result<()> {
    let (url, command) = create_migrated_database()?;
    execute(&url, "CREATE TABLE legacy (id uuid, aggregatetype text, aggregateid text, payload text)").await?;
    command.run(&["attach", "legacy"])?;
    let as_replica = "SET session_replication_role = replica;";
    execute(&url, &format!("{as_replica} INSERT INTO legacy VALUES (gen_random_uuid(), 'Order', 'k', 'attached')"))
        .await?;
    execute(&url, &format!("{as_replica} {INSERT} VALUES ('t', 'k', 'staged')")).await?;
    assert_eq!(get_payloads_in_order(&url).await?, "attached staged");
    let error = execute(&url, &format!("{as_replica} BEGIN; {INSERT} VALUES ('', 'k', 'x')")).await.unwrap_err();
    assert!(error.to_string().contains("no topic"), "{error}");
    Ok(())
}

#[tokio::test]
async fn binary_keys_arrive_as_stored_from_both_readers_a_backlog_and_parking() -> Result<()> {
    const KEYS: [&[u8]; 4] = [b"\0\0\0\x2a", b"\xff\xfe\0", b"", "é".as_bytes()];
    let postgres = Postgres::new(&[])?;
    let outbox = OutboxFixture::with_servers(postgres.create_database()?, shared::get_kafka()?, 4).await?;
    let (topic, missing_topic) = (make_unique_name("binary"), make_unique_name("missing"));
    outbox.broker.create_topic(&topic, 1).await?;
    let mut connection = writers::connect(&outbox.url).await?;
    let mut write_events = async |topic: &str, round_count| {
        let events = KEYS.repeat(round_count).into_iter().map(|key| Event::bytes(topic, key).key_bytes(key));
        let mut transaction = connection.begin().await?;
        outbox_relay::write_all(&mut transaction, &events.collect::<Vec<_>>()).await?;
        transaction.commit().await
    };
    // Enough for reads to pack them.
    write_events(&topic, 3000).await?;
    write_events(&missing_topic, 1).await?;
    let relay = outbox.start_relay(&["--reader", "wal"])?;
    outbox.wait_for_caught_up_cursors().await?;
    wait_for_metric(&relay, "outbox_streaming", |streaming| streaming == 1.0).await?;
    write_events(&topic, 1).await?;
    outbox.wait_for_caught_up_cursors().await?;
    assert!(
        outbox
            .command
            .run(&["replay", "--since", "1h", "--topic", &topic, "--key", r"\xfffe00"])?
            .contains("3001 events")
    );

    outbox.broker.create_topic(&missing_topic, 1).await?;
    let consumer = Consumer::collect(&outbox.broker, &[&topic, &missing_topic]).await?;
    let messages = consumer.wait_for_messages(4 * 3002 + 3001, TIMEOUT).await?;
    assert!(messages.iter().all(|message| message.key.is_some() && message.key == message.payload));
    Ok(())
}

#[tokio::test]
async fn a_text_key_and_its_bytes_share_a_partition() -> Result<()> {
    let (url, _) = create_migrated_database()?;
    let insert = format!(
        "{INSERT} SELECT 't', 'é' || n, n FROM generate_series(1, 50) n;
         INSERT INTO outbox.events (topic, key_bytes, payload) SELECT 't', convert_to('é' || n, 'UTF8'), n FROM generate_series(1, 50) n;
         SELECT outbox.append_events('{{t}}', ARRAY['é' || n], ARRAY[n::text]) FROM generate_series(1, 50) n"
    );
    execute(&url, &insert).await?;
    let counts = "SELECT ARRAY[count(*), count(DISTINCT (payload, leaf)), count(DISTINCT leaf)] FROM outbox.log";
    assert_eq!(query_scalar::<Vec<i64>>(&url, counts).await?, [150, 50, 4]);
    Ok(())
}

#[tokio::test]
async fn append_events_keeps_array_order_validates_and_needs_only_the_writers_privileges() -> Result<()> {
    let ((url, command), role) = (create_migrated_database()?, make_unique_name("app"));
    execute(&url, &format!("CREATE ROLE {role} LOGIN")).await?;
    command.run(&["migrate", "--writer", &role])?;
    let writer_url = get_role_url(&url, &role)?;
    let append = "SELECT outbox.append_events(topic => '{t,t,t}', key => '{k,k,k}', payload => '{a,NULL,c}', \
                  tombstone => '{NULL,t,f}', headers => ARRAY['{\"n\": 1}', 'null', NULL]::jsonb[])";
    execute(&writer_url, &format!("{append}; SELECT outbox.append_events('{{}}')")).await?;
    let rows = "SELECT string_agg((payload, tombstone, headers ->> 'n', headers IS NULL)::text, '' ORDER BY position) FROM outbox.log";
    assert_eq!(query_scalar::<String>(&url, rows).await?, "(a,f,1,f)(,t,,t)(c,f,,t)");

    for (arguments, cause) in [
        ("'{t,t}', payload => '{a}'", "differ in length"),
        ("'{t,\"\"}', payload => '{a,b}'", "no topic"),
        ("NULL, payload => '{a}'", "no topic"),
        ("'{t}'", "no payload"),
        ("'{t}', ARRAY['\\x00'], '{a}'", "key_bytes"),
    ] {
        let error = execute(&writer_url, &format!("SELECT outbox.append_events({arguments})")).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{arguments}: {error}");
    }
    assert_eq!(query_scalar::<i64>(&url, "SELECT count(*) FROM outbox.log").await?, 3);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn staging_is_truncated_beside_an_open_transaction_and_keeps_its_rows() -> Result<()> {
    let outbox = OutboxFixture::new(2).await?;
    let mut open = outbox.begin().await?;
    open.insert_events(&outbox.topic, &["open"], 32).await?;
    let _relay = outbox.start_relay(&["--retention", "100ms"])?;
    let workload = Workload { insert_first: true, ..Workload::adversarial(&outbox.topic) };
    let writers = writers::Writers::start(&outbox.url, &outbox.ledger, &workload).await?;
    for _ in 0..3 {
        let file_node: i64 =
            query_scalar(&outbox.url, "SELECT pg_relation_filenode('outbox.staging_1')::bigint").await?;
        outbox.wait_until(&format!("SELECT pg_relation_filenode('outbox.staging_1') <> {file_node}")).await?;
    }
    open.commit().await?;
    writers.stop().await?;
    outbox.audit().await?;
    outbox.wait_until("SELECT NOT EXISTS (TABLE outbox.events)").await
}
