//! Runs the examples. Writers have only the privileges that `migrate --writer` grants.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use outbox_bench::consumer::Consumer;
use outbox_bench::process::run_command;
use outbox_bench::stack::shared;
use outbox_bench::workload::Workload;
use outbox_bench::writers::Writers;
use url::Url;

use crate::fixture::{OutboxFixture, TIMEOUT, execute, make_unique_name, query_scalar, wait_until_sql};

#[expect(dead_code, reason = "`main` only reads the environment")]
#[path = "../../examples/consumer.rs"]
mod consumer;
#[expect(dead_code, reason = "`main` only reads the environment")]
#[path = "../../examples/writer.rs"]
mod writer;

const SCHEMA: &str = include_str!("../../examples/schema.sql");
const EXAMPLES_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
pub const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

/// Asserts that `pay_order`, which returns the event id, updates the order and delivers its event.
pub async fn assert_writer_delivers(pay_order: impl AsyncFnOnce(&Url) -> Result<String>) -> Result<()> {
    let (outbox, role) = (OutboxFixture::new(1).await?, make_unique_name("app"));
    let grant = format!("CREATE ROLE {role} LOGIN PASSWORD '{role}'; GRANT SELECT, UPDATE ON orders TO {role}");
    outbox.execute(&format!("{SCHEMA} {grant}")).await?;
    outbox.command.run(&["migrate", "--writer", &role])?;
    // All examples write to `orders`, and the broker is shared, so the event goes to the test's topic.
    let reroute = format!(
        "CREATE FUNCTION reroute() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN NEW.topic := '{}'; RETURN NEW; END $$;
         CREATE TRIGGER reroute BEFORE INSERT ON outbox.events
             FOR EACH ROW WHEN (NEW.topic = 'orders') EXECUTE FUNCTION reroute()",
        outbox.topic
    );
    outbox.execute(&reroute).await?;
    let mut url = Url::parse(&outbox.url)?;
    assert!(url.set_username(&role).and(url.set_password(Some(&role))).is_ok());
    let id = pay_order(&url).await?;

    let _relay = outbox.start_relay(&[])?;
    let consumer = Consumer::collect(&outbox.broker, &[&outbox.topic]).await?;
    let message = consumer.wait_for_messages(1, TIMEOUT).await?.remove(0);
    let headers = ["id", "type", "traceparent"].map(|name| message.get_header(name));
    assert_eq!(headers, [id.trim(), "OrderPaid", TRACEPARENT].map(Some));
    assert_eq!(message.key.as_deref(), Some(&b"42"[..]));
    let payload: serde_json::Value = serde_json::from_slice(&message.payload.unwrap_or_default())?;
    assert_eq!(payload, serde_json::json!({ "status": "paid" }));
    assert_eq!(outbox.count_rows("orders WHERE status = 'paid'").await?, 1);
    Ok(())
}

/// Installs the dependencies of the Python project `tests/fixtures/<name>`, and returns its directory.
pub fn prepare_python_fixture(name: &str) -> Result<PathBuf> {
    let source_directory = format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
    let mut prepare = Command::new(format!("{EXAMPLES_DIRECTORY}/prepare"));
    Ok(run_command(prepare.args(["python", &source_directory]))?.trim().into())
}

/// The `PYTHONPATH` that selects a Django for this server: Django 6.1 rejects PostgreSQL 14.
pub async fn get_django_python_path(database_url: &str) -> Result<String> {
    if query_scalar(database_url, "SELECT current_setting('server_version_num')::integer >= 150000").await? {
        return Ok(String::new());
    }
    let mut python = Command::new(prepare_python_fixture("django-6.0")?.join(".venv/bin/python"));
    Ok(run_command(python.args(["-c", "import site; print(site.getsitepackages()[0])"]))?.trim().into())
}

/// As [`assert_writer_delivers`], for a command line in the directory that `prepare` sets up.
pub async fn assert_program_delivers(examples_directory: &str, language: &str, command_line: &[&str]) -> Result<()> {
    let prepare = format!("{examples_directory}/prepare");
    let directory = PathBuf::from(run_command(Command::new(prepare).arg(language))?.trim());
    assert_writer_delivers(async |url| {
        let (server, user) = (&url[url::Position::BeforeHost..url::Position::AfterPath], url.username());
        let jdbc = format!("jdbc:postgresql://{server}?user={user}&password={user}");
        let environment = [("DATABASE_URL", url.as_str()), ("JDBC_URL", &jdbc), ("TRACEPARENT", TRACEPARENT)];
        run_command(Command::new("env").args(command_line).envs(environment).current_dir(&directory))
    })
    .await
}

#[tokio::test]
async fn the_rust_writer_delivers_its_event() -> Result<()> {
    assert_writer_delivers(async |url| Ok(writer::pay_order(url.as_str(), Some(TRACEPARENT)).await?.to_string())).await
}

#[tokio::test]
async fn the_psycopg_writer_delivers_its_event() -> Result<()> {
    assert_program_delivers(EXAMPLES_DIRECTORY, "python", &[".venv/bin/python", "with_psycopg.py"]).await
}

#[tokio::test]
async fn the_sqlalchemy_writer_delivers_its_event() -> Result<()> {
    assert_program_delivers(EXAMPLES_DIRECTORY, "python", &[".venv/bin/python", "with_sqlalchemy.py"]).await
}

#[tokio::test]
async fn the_django_writer_delivers_its_event() -> Result<()> {
    let python_path = format!("PYTHONPATH={}", get_django_python_path(&shared::create_database()?).await?);
    assert_program_delivers(EXAMPLES_DIRECTORY, "python", &[&python_path, ".venv/bin/python", "with_django.py"]).await
}

#[tokio::test]
async fn the_node_writer_delivers_its_event() -> Result<()> {
    assert_program_delivers(EXAMPLES_DIRECTORY, "node", &["node", "writer.mjs"]).await
}

#[tokio::test]
async fn the_go_writer_delivers_its_event() -> Result<()> {
    assert_program_delivers(EXAMPLES_DIRECTORY, "go", &["./writer"]).await
}

#[tokio::test]
async fn the_java_writer_delivers_its_event() -> Result<()> {
    assert_program_delivers(EXAMPLES_DIRECTORY, "java", &["java", "-cp", "target/dependency/*", "Writer.java"]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_consumer_is_idempotent_when_relays_are_killed() -> Result<()> {
    assert_consumer_is_idempotent(consumer::consume_events, 2).await
}

/// Asserts that `consume_events(database_url, brokers, topic)` applies each event exactly once,
/// despite the duplicates from `kill_count` killed relays and a replay.
pub async fn assert_consumer_is_idempotent(
    consume_events: impl AsyncFnOnce(&str, &str, &str) -> Result<()>,
    kill_count: usize,
) -> Result<()> {
    let (outbox, totals_url) = (OutboxFixture::new(4).await?, shared::create_database()?);
    execute(&totals_url, SCHEMA).await?;
    let brokers = outbox.broker.url().replace("kafka://", "");
    let load = async {
        let workload = Workload { rate: Some(150.0), ..Workload::adversarial(&outbox.topic) };
        let writers = Writers::start(&outbox.url, &outbox.ledger, &workload).await?;
        for _ in 0..kill_count {
            let mut relay = outbox.start_relay(&[])?;
            outbox.wait_for_delivered(outbox.ledger.get_counts().committed_count + 100).await?;
            relay.kill()?;
        }
        writers.stop().await?;
        outbox.write_events(&["1"]).await?;
        let _relay = outbox.start_relay(&[])?;
        outbox.audit().await?;
        // A kill may cause no duplicate, but a replay always does.
        outbox.command.run(&["replay", "--since", "1h", "--key", "1"])?;
        outbox.wait_for_caught_up_cursors().await?;
        // Once the last event of each key is applied, the consumer has processed every duplicate.
        let keys: Vec<_> = (1..=workload.keys).map(|key| key.to_string()).collect();
        outbox.write_events(&keys.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        let result = outbox.audit().await?;
        assert!(result.duplicate_count > 0, "{result}");
        wait_until_sql(&totals_url, &format!("SELECT count(*) = {} FROM inbox.seen", result.committed_count)).await
    };
    tokio::select! {
        result = consume_events(&totals_url, &brokers, &outbox.topic) => result?,
        result = load => result?,
    }
    let written = "SELECT jsonb_object_agg(key, n) FROM (SELECT key, count(*) n FROM outbox.log GROUP BY key) keys";
    let applied: serde_json::Value =
        query_scalar(&totals_url, "SELECT jsonb_object_agg(key, events) FROM totals").await?;
    assert_eq!(applied, query_scalar::<serde_json::Value>(&outbox.url, written).await?);
    Ok(())
}
