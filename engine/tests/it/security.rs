//! TLS and authentication on every connection, and password redaction.

use std::net::TcpListener;

use anyhow::Result;
use outbox_bench::process::TempDirectory;
use outbox_bench::relay::{Relay, RelayCommand};
use outbox_bench::stack::{
    Certificates, Kafka, KafkaOptions, Postgres, PostgresOptions, RabbitMq, RabbitMqOptions, build_settings, shared,
};
use outbox_bench::wait::wait_until;

use crate::fixture::{
    BINARY, OutboxFixture, TIMEOUT, create_migrated_database, execute, query_scalar, run_expecting_failure,
    wait_for_metric,
};

/// A substring of every password in this file, valid or not, and of `Kafka::PASSWORD`.
const SECRET_MARKER: &str = "secret";

#[track_caller]
fn assert_no_secret(text: &str) {
    assert!(!text.contains(SECRET_MARKER), "a password appears in:\n{text}");
}

#[track_caller]
fn assert_contains_without_secret(text: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "expected {phrases:?} in:\n{text}");
    assert_no_secret(text);
}

fn assert_no_secret_in_endpoints_or_log(relay: &Relay) -> Result<()> {
    for path in ["/metrics", "/api/state", "/readyz", "/healthz"] {
        let (status, body) = relay.http_get(path)?;
        assert!([200, 503].contains(&status), "GET {path}: status={status}");
        assert_no_secret(&body);
    }
    let log = relay.read_log();
    assert!(!log.is_empty(), "the relay logged nothing");
    assert_no_secret(&log);
    Ok(())
}

/// Asserts that `doctor` accepts the configuration, and that a relay delivers with it.
async fn assert_delivers(outbox: &OutboxFixture, command: &RelayCommand, arguments: &[&str]) -> Result<()> {
    assert_no_secret(&command.run(&[&["doctor"], arguments].concat())?);
    let mut relay = command.start(arguments)?;
    if arguments.contains(&"wal") {
        wait_for_metric(&relay, "outbox_streaming", |streaming| streaming == 1.0).await?;
        let encrypted = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_replication USING (pid)";
        assert!(query_scalar::<bool>(&outbox.url, encrypted).await?);
    }
    outbox.write_events(&["a", "b", "a"]).await?;
    outbox.audit().await?;
    assert_no_secret_in_endpoints_or_log(&relay)?;
    let status = relay.terminate(TIMEOUT)?;
    assert!(status.success(), "{status}: {}", relay.read_log());
    Ok(())
}

/// Asserts that `doctor` fails, and that a relay stays live but not ready and reports `phrase`.
async fn assert_broker_rejects(command: &RelayCommand, arguments: &[&str], phrase: &str) -> Result<()> {
    let (url, _) = create_migrated_database()?;
    execute(&url, "INSERT INTO outbox.events (topic, payload) VALUES ('orders', '{}')").await?;
    let command = &command.clone().database(&url);
    let relay = command.spawn(arguments)?;
    assert_contains_without_secret(
        &run_expecting_failure(command, &[&["doctor"], arguments].concat())?,
        &["FAIL", phrase],
    );
    let is_reported = async || {
        Ok(relay.http_get("/readyz").is_ok_and(|(status, why)| status == 503 && why.contains(phrase))
            && relay.read_log().contains(phrase))
    };
    wait_until(phrase, TIMEOUT, is_reported).await.map_err(|error| error.context(relay.process.read_log_tail()))?;
    assert_eq!(relay.http_get("/healthz")?.0, 200);
    assert_no_secret_in_endpoints_or_log(&relay)
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_with_verified_tls_and_scram() -> Result<()> {
    let (trusted, untrusted, directory) =
        (Certificates::generate()?, Certificates::generate()?, TempDirectory::new("files")?);
    let server = Postgres::with(PostgresOptions {
        tls: Some(&trusted),
        password: Some("pg-secret /?#@:+%é"),
        ..Default::default()
    })?;
    let outbox = OutboxFixture::with_servers(server.create_database()?, shared::get_kafka()?, 2).await?;
    let with_ca = |ca: &Certificates| {
        let url = outbox.url.replace("127.0.0.1", "localhost");
        format!("{url}?sslmode=verify-full&sslrootcert={}", ca.ca_path().display())
    };
    let (base_command, sink) = (RelayCommand::new(BINARY), outbox.broker.url());

    let from_environment = base_command.clone().env("OUTBOX_DATABASE_URL", &with_ca(&trusted));
    assert_delivers(&outbox, &from_environment, &["--sink", &sink, "--reader", "table"]).await?;
    let file = format!("file:{}", directory.write("url", with_ca(&trusted) + "\n")?.display());
    assert_delivers(&outbox, &base_command.clone().database(&file), &["--sink", &sink, "--reader", "wal"]).await?;

    for (url, phrases) in [
        (with_ca(&untrusted), ["certificate", "sslrootcert"]),
        (with_ca(&trusted).replace("ca.pem", "missing.pem"), ["No such file", "sslrootcert"]),
        (with_ca(&trusted).replace("pg-secret", "wrong-secret"), ["password authentication failed", "check the user"]),
    ] {
        let command = base_command.clone().database(&url);
        assert_contains_without_secret(&run_expecting_failure(&command, &["doctor"])?, &phrases);
        let mut relay = command.spawn(&["--sink", "stdout"])?;
        assert_eq!(relay.process.wait_for_exit(TIMEOUT)?.code(), Some(1));
        assert_contains_without_secret(&relay.read_log(), &phrases);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_with_tls_and_sasl() -> Result<()> {
    assert!(Kafka::PASSWORD.contains(SECRET_MARKER));
    let (trusted, untrusted, directory) =
        (Certificates::generate()?, Certificates::generate()?, TempDirectory::new("files")?);
    let kafka = Kafka::with(KafkaOptions { tls: Some(&trusted), ..Default::default() })?;
    let outbox = OutboxFixture::with_servers(shared::create_database()?, kafka.broker(), 2).await?;
    let with_ca = |ca: &Certificates| {
        RelayCommand::new(BINARY)
            .env("OUTBOX_DATABASE_URL", &outbox.url)
            .env("OUTBOX_SINK", &format!("kafka://127.0.0.1:{}", kafka.secure_port))
            .env("OUTBOX_KAFKA_SECURITY_PROTOCOL", "SASL_SSL")
            .env("OUTBOX_KAFKA_SSL_CA_LOCATION", &ca.ca_path().to_string_lossy())
            .env("OUTBOX_KAFKA_SASL_MECHANISM", "PLAIN")
            .env("OUTBOX_KAFKA_SASL_USERNAME", Kafka::USER)
            .env("OUTBOX_KAFKA_SASL_PASSWORD", Kafka::PASSWORD)
    };
    assert_delivers(&outbox, &with_ca(&trusted), &[]).await?;

    let wrong_password = with_ca(&trusted).env("OUTBOX_KAFKA_SASL_PASSWORD", "wrong-secret");
    let file =
        format!("sasl.password=file:{}", directory.write("password", format!("{}\r\n", Kafka::PASSWORD))?.display());
    for mechanism in ["sasl.mechanism=SCRAM-SHA-256", "sasl.mechanism=SCRAM-SHA-512"] {
        assert_delivers(&outbox, &wrong_password, &["--kafka", mechanism, "--kafka", &file]).await?;
    }

    assert_broker_rejects(&wrong_password, &[], "Authentication failed").await?;
    assert_broker_rejects(&wrong_password, &["--kafka", "sasl.mechanism=SCRAM-SHA-512"], "Authentication failed")
        .await?;
    assert_broker_rejects(&with_ca(&untrusted), &[], "certificate verify failed").await
}

#[tokio::test(flavor = "multi_thread")]
async fn rabbitmq_with_tls_and_a_password() -> Result<()> {
    let (trusted, untrusted, directory) =
        (Certificates::generate()?, Certificates::generate()?, TempDirectory::new("files")?);
    let settings = build_settings(&[("default_user", "outbox"), ("default_pass", "amqp-secret")]);
    let server = RabbitMq::with(RabbitMqOptions { tls: Some(&trusted), settings })?;
    let broker = server.url().replace("guest:guest", "outbox:amqp-secret").parse()?;
    let outbox = OutboxFixture::with_servers(shared::create_database()?, broker, 2).await?;
    let url = format!("amqps://outbox:amqp-secret@localhost:{}", server.secure_port);
    let with_ca = |ca: &Certificates| RelayCommand::new(BINARY).env("OUTBOX_AMQP_CA", &ca.ca_path().to_string_lossy());

    let file = format!("file:{}", directory.write("url", &url)?.display());
    assert_delivers(&outbox, &outbox.command, &["--sink", &file, "--amqp-ca", &trusted.ca_path().to_string_lossy()])
        .await?;

    assert_broker_rejects(
        &with_ca(&trusted),
        &["--sink", &url.replace("amqp-secret", "wrong-secret")],
        "ACCESS_REFUSED",
    )
    .await?;
    assert_broker_rejects(&with_ca(&untrusted), &["--sink", &url], "certificate").await
}

#[test]
fn validation_errors_never_contain_a_password() -> Result<()> {
    // If an invalid URL were accepted, the connection would go to this listener.
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (host, base_command) = (listener.local_addr()?.to_string(), RelayCommand::new(BINARY));
    let assert_rejected = |arguments: &[&str], phrase: &str| {
        for command in ["doctor", "run"] {
            assert_contains_without_secret(
                &run_expecting_failure(&base_command, &[&[command], arguments].concat())?,
                &[phrase],
            );
        }
        anyhow::Ok(())
    };
    for url in [
        "postgres://me:secret/1@HOST/shop",
        "postgres://me:1/secret@HOST/shop",
        "postgres://me:1#secret@HOST/shop",
        "postgres://me:1?secret@HOST/shop",
        "postgres://me:secret secret@HOST/shop",
        "postgres://me:secret@HOST:port/shop",
        "postgres:/me:secret@HOST/shop",
        "mysql://me:secret@HOST/shop",
        "me:secret@HOST/shop",
        "user=me password=secret",
        "postgres://HOST/shop?pasword=secret",
        "postgres://HOST/shop&password=secret",
        "postgres://HOST/shop?sslmode=require?password=secret",
        "postgres://HOST/shop?user=me;password=secret",
    ] {
        assert_rejected(&["--database-url", &url.replace("HOST", &host)], "database URL")?;
    }
    for url in ["amqp://me:1/secret@HOST", "amqp://me:secret#@HOST", "kafka://me:secret@HOST", "mq://me:secret@HOST"] {
        assert_rejected(&["--sink", &url.replace("HOST", &host)], "the sink")?;
    }
    let sink = format!("kafka://{host}");
    assert_rejected(&["--sink", &sink, "--kafka", "sasl.pasword=secret"], "sasl.pasword")?;
    assert_rejected(&["--sink", &sink, "--kafka", "sasl.password:secret"], "NAME=VALUE")?;
    assert_rejected(&["--sink", &sink, "--kafka", "sasl.password:secret=="], "NAME=VALUE")?;
    for argument in ["postgres://me:secret@HOST/shop", "amqp://me:secret secret@HOST", "sasl.password=secret secret"] {
        assert_rejected(&[&argument.replace("HOST", &host)], "unexpected argument")?;
    }

    let directory = TempDirectory::new("files")?;
    for text in [
        "database_url = postgres://me:secret@HOST/shop",
        "database_url = \"postgres://me:secret@HOST/shop",
        "databse_url = \"postgres://me:secret@HOST/shop\"",
        "reader = \"postgres://me:secret@HOST/shop\"",
        "kafka = \"sasl.password=secret\"",
        "kafka.sasl.password = secret",
        "kafka.sasl.password = \"\\secret\"",
    ] {
        assert_rejected(
            &["--config", &directory.write("relay.toml", text.replace("HOST", &host))?.to_string_lossy()],
            "line 1",
        )?;
    }
    assert_rejected(&["--config", &format!("postgres://me:secret@{host}/shop")], "cannot read")
}

#[test]
fn help_hides_the_values_of_variables() -> Result<()> {
    let names = ["DATABASE_URL", "OUTBOX_DATABASE_URL", "OUTBOX_SINK", "OUTBOX_KAFKA_SASL_PASSWORD"];
    let command = names.iter().fold(RelayCommand::new(BINARY), |command, name| command.env(name, SECRET_MARKER));
    for arguments in [&["--help"][..], &["run", "--help"], &["doctor", "-h"], &["help", "status"]] {
        assert_contains_without_secret(&command.run(arguments)?, &["OUTBOX_DATABASE_URL"]);
    }
    Ok(())
}
