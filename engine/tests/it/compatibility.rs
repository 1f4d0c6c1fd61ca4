//! Runs the examples, commands, SQL and Rust API usage that release 0.1.0 documented.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use outbox_bench::consumer::Consumer;
use outbox_bench::process::{Process, Signal, TempDirectory, find_free_port, run_command};
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::shared;
use outbox_bench::{http, wait};
use outbox_relay::{Event, Options, Reader, Relay, SinkSettings, inbox};
use serde_json::{Value, json};
use sqlx::PgPool;
use uuid::Uuid;

use crate::attach::wait_for_empty_backlog;
use crate::examples::{TRACEPARENT, assert_consumer_is_idempotent, assert_program_delivers, assert_writer_delivers};
use crate::fixture::{
    BINARY, OutboxFixture, TIMEOUT, execute, get_role_url, make_unique_name, query_scalar, wait_until_sql,
};

#[expect(dead_code, reason = "`main` only reads the environment")]
#[path = "../fixtures/0.1.0/examples/consumer.rs"]
mod consumer;
#[expect(dead_code, reason = "`main` only reads the environment")]
#[path = "../fixtures/0.1.0/examples/writer.rs"]
mod writer;

const EXAMPLES_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0/examples");
const SCHEMA: &str = include_str!("../fixtures/0.1.0/examples/schema.sql");

#[tokio::test]
async fn writer_examples_deliver_their_events() -> Result<()> {
    assert_writer_delivers(async |url| Ok(writer::pay(url.as_str(), Some(TRACEPARENT)).await?.to_string())).await?;
    for (language, command_line) in [
        ("python", &[".venv/bin/python", "with_psycopg.py"][..]),
        ("python", &[".venv/bin/python", "with_sqlalchemy.py"]),
        ("node", &["node", "writer.mjs"]),
        ("go", &["./writer"]),
        ("java", &["java", "-cp", "target/dependency/*", "Writer.java"]),
    ] {
        assert_program_delivers(EXAMPLES_DIRECTORY, language, command_line).await.context(language)?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn consumer_example_skips_duplicates() -> Result<()> {
    assert_consumer_is_idempotent(consumer::consume, 0).await
}

fn read_page(name: &str) -> Result<String> {
    Ok(std::fs::read_to_string(format!("{}/tests/fixtures/0.1.0/docs/{name}.md", env!("CARGO_MANIFEST_DIR")))?)
}

/// The page's SQL and TOML blocks, and its `outbox-relay` command lines in blocks and inline code.
fn extract_snippets(page: &str) -> Vec<String> {
    let is_command = |text: &&str| text.starts_with("outbox-relay ") || text.contains("<(outbox-relay ");
    let mut snippets = Vec::new();
    for (index, text) in page.replace("\\\n", "").split("```").enumerate() {
        match text.split_once('\n') {
            Some(("sql" | "toml", block)) if index % 2 == 1 => snippets.push(block.trim().to_owned()),
            _ if index % 2 == 1 => {
                let lines = text.lines().filter_map(|line| line.split(" #").next()).map(str::trim);
                snippets.extend(lines.filter(is_command).map(String::from));
            }
            _ => snippets.extend(text.split('`').skip(1).step_by(2).filter(is_command).map(String::from)),
        }
    }
    snippets
}

/// Runs the snippets of documentation pages in a new database. Only addresses, names that are
/// global to a shared server, and placeholders such as `ID` are substituted.
struct SnippetRunner {
    /// Each snippet, and whether it has run.
    snippets: BTreeMap<String, bool>,
    substitutions: Vec<(&'static str, String)>,
    url: String,
    /// Replaces the topic `orders`. It does not exist in Kafka at first.
    topic: String,
    http_port: u16,
    directory: TempDirectory,
}

impl SnippetRunner {
    async fn new(page_names: &[&str]) -> Result<Self> {
        let mut snippets = BTreeMap::new();
        for name in page_names {
            snippets.extend(extract_snippets(&read_page(name)?).into_iter().map(|snippet| (snippet, false)));
        }
        let (url, topic, http_port) = (shared::create_database()?, make_unique_name("orders"), find_free_port()?);
        execute(&url, SCHEMA).await?;
        let substitutions = vec![
            ("postgres://localhost/billing", url.clone()),
            ("kafka://localhost:9092", shared::get_kafka()?.url()),
            ("--sink …", format!("--sink {}", shared::get_kafka()?.url())),
            ("--http 9090", format!("--http {http_port}")),
            ("'orders'", format!("'{topic}'")),
            ("--topic orders", format!("--topic {topic}")),
        ];
        Ok(Self { snippets, substitutions, url, topic, http_port, directory: TempDirectory::new("snippets")? })
    }

    fn set_substitution(&mut self, placeholder: &'static str, value: impl Into<String>) {
        self.substitutions.retain(|(existing, _)| *existing != placeholder);
        self.substitutions.push((placeholder, value.into()));
    }

    /// Returns the first snippet in sort order that starts with `prefix`, and marks it as run.
    fn take_snippet(&mut self, prefix: &str) -> Result<String> {
        let found = self.snippets.iter_mut().find(|(snippet, _)| snippet.starts_with(prefix));
        let (snippet, has_run) = found.with_context(|| format!("no snippet starts with {prefix:?}"))?;
        *has_run = true;
        Ok(self.substitutions.iter().fold(snippet.clone(), |text, (from, to)| text.replace(from, to)))
    }

    fn build_shell(&self, script: &str) -> Result<Command> {
        let binary_directory = Path::new(BINARY).parent().context("BINARY has no parent directory")?;
        let path = format!("{}:{}", binary_directory.display(), std::env::var("PATH")?);
        let shell = RelayCommand::new("bash").env("PATH", &path).env("DATABASE_URL", &self.url);
        Ok(shell.env("OUTBOX_SINK", "stdout").build_command(&["-ec", script]))
    }

    fn run_command(&mut self, prefix: &str) -> Result<String> {
        let script = self.take_snippet(prefix)?;
        run_command(&mut self.build_shell(&script)?)
    }

    fn spawn_command(&mut self, prefix: &str) -> Result<Process> {
        let script = format!("exec {}", self.take_snippet(prefix)?);
        Process::spawn(&mut self.build_shell(&script)?, self.directory.join(&make_unique_name("log")), Signal::SIGKILL)
    }

    async fn execute_sql(&mut self, prefix: &str) -> Result<()> {
        let sql = self.take_snippet(prefix)?;
        execute(&self.url, &sql).await
    }

    async fn wait_for_empty_backlog(&self) -> Result<()> {
        wait_for_empty_backlog(&RelayCommand::new(BINARY).database(&self.url)).await
    }

    #[track_caller]
    fn assert_all_snippets_ran(&self) {
        let skipped: Vec<_> = self.snippets.iter().filter(|(_, has_run)| !**has_run).map(|(text, _)| text).collect();
        assert!(skipped.is_empty(), "these snippets did not run: {skipped:#?}");
    }
}

/// Waits until a relay with `--sink stdout` has printed `event_count` events, and returns them.
fn wait_for_printed_events(relay: &Process, event_count: usize) -> Result<Vec<Value>> {
    let parse_events =
        || relay.read_log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<_>>();
    let has_enough = || Ok(parse_events().len() >= event_count);
    wait::wait_until_blocking(&format!("{event_count} events"), TIMEOUT, has_enough)
        .with_context(|| relay.read_log())?;
    Ok(parse_events())
}

#[tokio::test]
async fn getting_started_snippets_deliver_to_stdout_and_kafka() -> Result<()> {
    let mut runner = SnippetRunner::new(&["README", "getting-started", "writing-events"]).await?;
    runner.run_command("outbox-relay migrate")?;
    let mut relay = runner.spawn_command("outbox-relay run --sink stdout")?;
    runner.execute_sql("BEGIN;\n-- UPDATE").await?;
    let event = wait_for_printed_events(&relay, 1)?.remove(0);
    let fields = json!([event["topic"], event["key"], event["payload"], event["headers"]["type"]]);
    assert_eq!(fields, json!([runner.topic, "42", r#"{"status": "paid"}"#, "OrderPaid"]));
    runner.wait_for_empty_backlog().await?;
    runner.run_command("outbox-relay replay")?;
    assert_eq!(wait_for_printed_events(&relay, 2)?[1], event);
    assert!(relay.stop_with_signal(Signal::SIGTERM)?.success());

    let (broker, role) = (shared::get_kafka()?, make_unique_name("app"));
    broker.create_topic(&runner.topic, 1).await?;
    execute(&runner.url, &format!("CREATE ROLE {role} LOGIN; GRANT SELECT, UPDATE ON orders TO {role}")).await?;
    runner.set_substitution("ROLE", &role);
    runner.run_command("outbox-relay migrate --writer")?;
    runner.run_command("outbox-relay doctor")?;
    let _relay = runner.spawn_command("outbox-relay run --sink kafka")?;
    for prefix in ["INSERT", "BEGIN;\nUPDATE"] {
        execute(&get_role_url(&runner.url, &role)?, &runner.take_snippet(prefix)?).await?;
    }
    for message in Consumer::collect(&broker, &[&runner.topic]).await?.wait_for_messages(2, TIMEOUT).await? {
        assert_eq!((message.key.as_deref(), message.get_header("type")), (Some(&b"42"[..]), Some("OrderPaid")));
    }
    assert_eq!(http::send_request(runner.http_port, "GET", "/", "")?.0, 200);
    runner.run_command("outbox-relay status")?;
    runner.assert_all_snippets_ran();
    Ok(())
}

#[tokio::test]
async fn consuming_snippets_record_an_id_in_the_inbox() -> Result<()> {
    let (mut runner, role, id) = (SnippetRunner::new(&["consuming"]).await?, make_unique_name("app"), Uuid::new_v4());
    execute(&runner.url, &format!("CREATE ROLE {role} LOGIN")).await?;
    runner.set_substitution("billing_app", &role);
    runner.set_substitution("$1", format!("'{id}'"));
    runner.run_command("outbox-relay inbox install")?;
    let consumer_url = get_role_url(&runner.url, &role)?;
    execute(&consumer_url, &runner.take_snippet("BEGIN")?).await?;
    assert!(!query_scalar::<bool>(&consumer_url, &format!("SELECT inbox.first_time('billing', '{id}')")).await?);
    execute(&runner.url, &format!("SELECT inbox.grant_consumer('{role}'), inbox.set_retention('1 day')")).await?;
    runner.assert_all_snippets_ran();
    Ok(())
}

#[tokio::test]
async fn moving_snippets_attach_backfill_and_detach() -> Result<()> {
    let mut runner = SnippetRunner::new(&["moving"]).await?;
    let tables = r#"
        CREATE TABLE outbox_events (id uuid, aggregatetype text, aggregateid text, payload jsonb);
        CREATE TABLE legacy (LIKE outbox_events);
        CREATE SCHEMA shop;
        CREATE TABLE shop."Messages" (order_id integer, kind text, body text);
        CREATE TABLE jobs (serial bigserial, id uuid DEFAULT gen_random_uuid(), topic text DEFAULT 'jobs',
                           key text DEFAULT 'k', body text, sent_at timestamptz);
        INSERT INTO jobs (body, sent_at) VALUES ('sent', now()), ('backfilled', NULL)"#;
    let inserts = r#"
        INSERT INTO outbox_events VALUES (gen_random_uuid(), 'Order', 'k', '1');
        INSERT INTO legacy VALUES (gen_random_uuid(), 'Legacy', 'k', '2');
        INSERT INTO shop."Messages" VALUES (42, 'Paid', 'message');
        INSERT INTO jobs (body) VALUES ('forwarded')"#;
    execute(&runner.url, tables).await?;
    runner.set_substitution("TABLE", "legacy");
    for arguments in ["migrate", "pause", "attach outbox_events", "attach 'shop", "attach TABLE", "attach jobs"] {
        runner.run_command(&format!("outbox-relay {arguments}"))?;
    }
    execute(&runner.url, inserts).await?;
    runner.run_command("outbox-relay resume")?;
    let relay = runner.spawn_command("outbox-relay run")?;
    runner.execute_sql("BEGIN").await?;
    for arguments in ["detach outbox_events", "detach TABLE", "detach jobs", "status"] {
        runner.run_command(&format!("outbox-relay {arguments}"))?;
    }
    // Only shop."Messages" is still attached.
    execute(&runner.url, inserts).await?;
    runner.wait_for_empty_backlog().await?;

    let mut payloads = BTreeMap::<_, Vec<_>>::new();
    for event in wait_for_printed_events(&relay, 6)? {
        payloads.entry(event["topic"].as_str().unwrap().to_owned()).or_default().push(event["payload"].clone());
    }
    let expected = json!({
        "outbox.event.Order": ["1"],
        "outbox.event.Legacy": ["2"],
        "jobs": ["backfilled", "forwarded"],
        &runner.topic: ["message", "message"],
    });
    assert_eq!(json!(payloads), expected);
    runner.assert_all_snippets_ran();
    Ok(())
}

#[tokio::test]
async fn runbook_snippets_operate_on_parked_and_delivered_events() -> Result<()> {
    let (mut runner, broker, id) = (SnippetRunner::new(&["runbook"]).await?, shared::get_kafka()?, Uuid::new_v4());
    runner.set_substitution(" ID", format!(" {id}"));
    // Keeps the replay's start time before the event, whatever the current date is.
    runner.set_substitution("2027-01-02", "2020-01-02");
    for arguments in ["migrate", "resume", "doctor"] {
        runner.run_command(&format!("outbox-relay {arguments}"))?;
    }
    let insert = format!(
        "INSERT INTO outbox.events (id, topic, key, payload)
         VALUES ('{id}', '{0}', '42', 'first payload'), (DEFAULT, '{0}', '42', 'second payload')",
        runner.topic
    );
    execute(&runner.url, &insert).await?;
    runner.execute_sql("SELECT").await?;
    let command = RelayCommand::new(BINARY).database(&runner.url);
    let mut relay = command.start(&["--sink", &broker.url()])?;
    wait_until_sql(&runner.url, "SELECT count(*) = 2 FROM outbox.event_status WHERE status = 'parked'").await?;
    relay.terminate(TIMEOUT)?;
    assert!(runner.run_command("outbox-relay parked list")?.contains(&id.to_string()));
    assert!(runner.run_command("outbox-relay parked show")?.contains("first payload"));
    runner.run_command("outbox-relay parked retry")?;
    runner.run_command("outbox-relay parked discard")?;
    assert_eq!(query_scalar::<Uuid>(&runner.url, "SELECT id FROM outbox.discarded").await?, id);

    broker.create_topic(&runner.topic, 1).await?;
    let _relay = command.start(&["--sink", &broker.url()])?;
    wait_until_sql(&runner.url, "SELECT count(*) = 1 FROM outbox.event_status WHERE status = 'delivered'").await?;
    for (prefix, message_count) in [("outbox-relay replay --since 30m", 1), ("outbox-relay replay --since 2027", 2)] {
        runner.run_command(prefix)?;
        runner.wait_for_empty_backlog().await?;
        assert_eq!(broker.open_message_counter(&runner.topic).await?.get_count().await?, message_count, "{prefix}");
    }
    runner.assert_all_snippets_ran();
    Ok(())
}

#[tokio::test]
async fn reference_snippets_load_the_configuration_and_completions() -> Result<()> {
    let mut runner = SnippetRunner::new(&["commands", "configuration"]).await?;
    let script = runner.take_snippet("source")? + "; complete -p outbox-relay";
    assert!(run_command(&mut runner.build_shell(&script)?)?.contains("-F"));

    runner.directory.write("database-url", &runner.url)?;
    runner.directory.write("kafka-password", "password")?;
    runner.set_substitution("/run/secrets", runner.directory.path().display().to_string());
    runner.set_substitution("kafka://kafka-1:9093,kafka-2:9093", shared::get_kafka()?.url());
    runner.set_substitution("0.0.0.0:9464", format!("127.0.0.1:{}", runner.http_port));
    let config = runner.take_snippet("database_url")?;
    let config_path = runner.directory.write("relay.toml", config)?;
    let command = RelayCommand::new(BINARY).env("OUTBOX_CONFIG", &config_path.to_string_lossy());
    command.run(&["migrate"])?;
    // The shared broker has neither TLS nor SASL.
    command.env("OUTBOX_KAFKA_SECURITY_PROTOCOL", "PLAINTEXT").run(&["doctor"])?;
    runner.run_command("outbox-relay doctor")?;
    runner.assert_all_snippets_ran();
    Ok(())
}

#[test]
fn documented_commands_flags_and_variables_exist() -> Result<()> {
    let (commands_page, configuration_page) = (read_page("commands")?, read_page("configuration")?);
    let sections = commands_page.split("\n## `").skip(1).filter_map(|section| section.split_once('`'));
    let mut checked_count = 0;
    for (heading, text) in sections.chain([("run", &*configuration_page), ("doctor", &*configuration_page)]) {
        // Positional arguments are in uppercase.
        let subcommand = heading.split(' ').filter(|word| word.starts_with(char::is_lowercase));
        let help = RelayCommand::new(BINARY).run(&subcommand.chain(["--help"]).collect::<Vec<_>>())?;
        let words: Vec<_> = help.split(|c: char| !c.is_alphanumeric() && c != '-' && c != '_').collect();
        for row in text.lines().filter(|line| line.starts_with("| `--")) {
            let mut names = row.split('`').skip(1).step_by(2).filter_map(|code| code.split(' ').next());
            let flag = names.next();
            let variable = names.next().filter(|name| name.starts_with("OUTBOX_") && !name.ends_with('*'));
            for name in flag.into_iter().chain(variable) {
                assert!(words.contains(&name), "`{heading} --help` does not list {name}:\n{help}");
                checked_count += 1;
            }
        }
    }
    assert!(checked_count > 80, "only {checked_count} names were extracted");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn documented_rust_api_writes_and_relays_events() -> Result<(), Box<dyn Error>> {
    let outbox = OutboxFixture::new(1).await?;
    outbox.execute(SCHEMA).await?;
    let (pool, topic, order) = (PgPool::connect(&outbox.url).await?, &outbox.topic, json!({ "status": "paid" }));

    let mut transaction = pool.begin().await?;
    sqlx::query("UPDATE orders SET status = 'paid' WHERE id = 42").execute(&mut *transaction).await?;
    let event = Event::json(topic, &order)?.key("42").header("type", "OrderPaid");
    let id = outbox_relay::write(&mut transaction, &event).await?;
    let events = [Event::text(topic, "text").id(Uuid::new_v4()), Event::bytes(topic, [0]), Event::tombstone(topic)];
    let ids =
        [vec![id], outbox_relay::write_all(&mut transaction, &events.map(|event| event.key("42"))).await?].concat();
    transaction.commit().await?;

    let mut options = Options::new(vec![outbox.url.parse()?], SinkSettings::parse(&outbox.broker.url())?);
    (options.reader, options.retention, options.dead_letter_topic) = (Reader::Table, Duration::from_secs(60), None);
    (options.memory, options.wal_limit) = (8_u64 << 20, 1_u64 << 30);
    let consumer = Consumer::collect(&outbox.broker, &[topic]).await?;
    Relay::new(options)?.run(async { drop(consumer.wait_for_messages(ids.len(), TIMEOUT).await) }).await?;
    let delivered_ids = consumer.get_messages().into_iter().map(|message| message.get_header("id").unwrap().parse());
    assert_eq!(delivered_ids.collect::<Result<Vec<Uuid>, _>>()?, ids);

    inbox::install(&pool).await?;
    inbox::grant(&pool, "postgres").await?;
    inbox::set_retention(&pool, Duration::from_secs(60)).await?;
    let mut transaction = pool.begin().await?;
    assert!(inbox::first_time(&mut transaction, "billing", id).await?);
    assert!(!inbox::first_time(&mut transaction, "billing", id).await?);
    Ok(())
}
