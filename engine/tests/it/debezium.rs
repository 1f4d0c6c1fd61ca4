//! Comparison with a real Debezium: identical messages, and migration in both directions.

use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use outbox_bench::consumer::{Consumer, Message};
use outbox_bench::stack::{Debezium, shared};
use outbox_bench::workload::{EventTable, HeaderColumns, Workload};
use outbox_bench::writers::{self, Writers};

use crate::attach::{wait_for_commits, wait_for_empty_backlog};
use crate::fixture::{OutboxFixture, TIMEOUT, make_unique_name, query_scalar};

/// One worker for all tests. The mutex serializes connector starts, which all read the same log.
static WORKER: LazyLock<Result<tokio::sync::Mutex<Debezium>>> = LazyLock::new(|| {
    let url = shared::get_kafka()?.url();
    Ok(Debezium::new(url.trim_start_matches("kafka://"), &[])?.into())
});

async fn lock_worker() -> Result<tokio::sync::MutexGuard<'static, Debezium>> {
    Ok(WORKER.as_ref().map_err(|error| anyhow!("{error:#}"))?.lock().await)
}

const KEYS: [Option<&str>; 9] = [
    Some("42"),
    Some(""),
    Some(r#"say "hi" \ \u001f / 'there'"#),
    Some("\t\n\r\u{8}\u{c}"),
    Some("\u{1}\u{b}\u{e}\u{1a}\u{1f}\u{7f}"),
    Some("é ß 漢字 \u{2028}\u{ffff}"),
    Some("a😀\"\u{10ffff}\n"),
    Some(" padded "),
    None,
];

/// The fields that must match. The Kafka partition of a null key is unspecified.
fn get_wire_fields(message: &Message) -> impl PartialEq + std::fmt::Debug {
    let text = |bytes: &Option<Vec<u8>>| bytes.clone().map(String::from_utf8);
    let partition = message.key.is_some().then_some(message.partition);
    (message.topic.clone(), partition, text(&message.key), text(&message.payload), message.headers.clone())
}

async fn assert_messages_match(payload_type: &str, connector: &[(&str, &str)], options: &[&str]) -> Result<()> {
    let (outbox, name, aggregate) =
        (OutboxFixture::new(4).await?, make_unique_name("compare"), make_unique_name("Order"));
    let topic = format!("outbox.event.{aggregate}");
    outbox.broker.create_topic(&topic, 7).await?;
    let columns = "id uuid PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255), type varchar(255)";
    outbox.execute(&format!("CREATE TABLE legacy ({columns}, payload {payload_type})")).await?;
    outbox.command.run(&[&["attach", "legacy"], options].concat())?;
    lock_worker().await?.start_outbox_router(&name, &outbox.url, "public.legacy", connector)?;

    let payload =
        if payload_type == "text" { "p" } else { "CASE WHEN p IS NOT NULL THEN jsonb_build_object('p', p) END" };
    let insert = format!(
        "INSERT INTO legacy SELECT gen_random_uuid(), $1, k, 'Paid', {payload} FROM unnest($2) k, unnest($2) p"
    );
    let mut connection = writers::connect(&outbox.url).await?;
    writers::execute(&mut connection, "BEGIN").await?;
    sqlx::query(sqlx::AssertSqlSafe(insert)).bind(&aggregate).bind(KEYS).execute(&mut connection).await?;
    writers::execute(&mut connection, "DELETE FROM legacy; COMMIT").await?;

    let (consumer, rows) = (Consumer::collect(&outbox.broker, &[&topic]).await?, KEYS.len().pow(2));
    consumer.wait_for_messages(rows, TIMEOUT).await?;
    lock_worker().await?.call_rest_api("DELETE", &name, "")?;
    let _relay = outbox.start_relay(&[])?;
    let messages = consumer.wait_for_messages(2 * rows, TIMEOUT).await?;
    let (debezium_messages, relay_messages) = messages.split_at(rows);
    for expected in debezium_messages {
        let actual = relay_messages.iter().find(|actual| actual.get_header("id") == expected.get_header("id"));
        assert_eq!(actual.map(get_wire_fields), Some(get_wire_fields(expected)));
    }
    Ok(())
}

const JSON_CONVERTER: [(&str, &str); 4] = [
    ("key.converter", "org.apache.kafka.connect.json.JsonConverter"),
    ("key.converter.schemas.enable", "false"),
    ("value.converter", "org.apache.kafka.connect.json.JsonConverter"),
    ("value.converter.schemas.enable", "false"),
];

#[tokio::test(flavor = "multi_thread")]
async fn messages_match_debezium_with_string_converter() -> Result<()> {
    assert_messages_match("jsonb", &[], &[]).await?;
    assert_messages_match("text", &[], &[]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_match_debezium_with_json_converter() -> Result<()> {
    assert_messages_match("jsonb", &JSON_CONVERTER, &["--quote-key", "--quote-payload"]).await?;
    assert_messages_match("text", &JSON_CONVERTER, &["--quote-key", "--quote-payload"]).await
}

/// Follows docs/moving.md.
#[tokio::test(flavor = "multi_thread")]
async fn moving_from_debezium_and_back_under_load_keeps_every_event_in_order() -> Result<()> {
    let (outbox, old_connector, new) = (OutboxFixture::new(4).await?, make_unique_name("old"), make_unique_name("new"));
    let table = "CREATE TABLE legacy (id uuid PRIMARY KEY, aggregatetype text, aggregateid text, payload text)";
    outbox.execute(table).await?;
    let route = [("transforms.outbox.route.topic.replacement", "${routedByValue}")];
    lock_worker().await?.start_outbox_router(&old_connector, &outbox.url, "public.legacy", &route)?;
    let table = EventTable::new("legacy", "id, aggregatetype, aggregateid, payload", HeaderColumns::Text);
    let workload = Workload { table, headers: false, rate: Some(300.0), ..Workload::adversarial(&outbox.topic) };
    let writers = Writers::start(&outbox.url, &outbox.ledger, &workload).await?;
    outbox.wait_for_more_deliveries(200).await?;

    outbox.command.run(&["pause"])?;
    outbox.command.run(&["attach", "legacy", "--topic", "aggregatetype"])?;
    let attached: String = query_scalar(&outbox.url, "SELECT pg_current_wal_lsn()::text").await?;
    let slot = format!("FROM pg_replication_slots WHERE slot_name = '{old_connector}'");
    outbox.wait_until(&format!("SELECT confirmed_flush_lsn >= '{attached}' {slot}")).await?;
    lock_worker().await?.call_rest_api("DELETE", &old_connector, "")?;
    outbox.wait_until(&format!("SELECT NOT active {slot}")).await?;
    outbox.execute(&format!("SELECT pg_drop_replication_slot('{old_connector}')")).await?;
    outbox.command.run(&["resume"])?;
    let _relay = outbox.start_relay(&[])?;
    outbox.wait_for_delivered(outbox.ledger.get_counts().committed_count + 300).await?;

    outbox.execute(&format!("CREATE PUBLICATION {new} FOR TABLE legacy")).await?;
    outbox.execute(&format!("SELECT pg_create_logical_replication_slot('{new}', 'pgoutput')")).await?;
    outbox.command.run(&["detach", "legacy"])?;
    wait_for_empty_backlog(&outbox.command).await?;
    // These events are only in the replication slot.
    wait_for_commits(&outbox, 100).await?;
    lock_worker().await?.start_outbox_router(&new, &outbox.url, "public.legacy", &route)?;
    wait_for_commits(&outbox, 100).await?;
    writers.stop().await?;
    outbox.audit().await?;
    lock_worker().await?.call_rest_api("DELETE", &new, "")?;
    Ok(())
}
