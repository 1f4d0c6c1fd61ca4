use super::install;
use super::settings::{build_settings, format_properties};
use crate::http;
use crate::process::{Process, SERVER_TIMEOUT, Signal, TempDirectory, find_free_port};
use crate::wait::wait_until_blocking;
use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

/// Kafka Connect in standalone mode, with Debezium's PostgreSQL connector on its class path.
pub struct Debezium {
    pub process: Process,
    _directory: TempDirectory,
    port: u16,
}

impl Debezium {
    /// Starts a worker with extra properties. Keys and values go through StringConverter by default.
    pub fn new(bootstrap: &str, worker: &[(&str, &str)]) -> Result<Self> {
        let (directory, port) = (TempDirectory::new("debezium")?, find_free_port()?);
        let configuration = format!(
            "{}bootstrap.servers={bootstrap}\nlisteners=http://127.0.0.1:{port}\noffset.storage.file.filename={}\n{}",
            include_str!("../../../loadtest/stack/connect.properties"),
            directory.join("offsets").display(),
            format_properties(&build_settings(worker))
        );
        let mut command =
            install::build_java_command("debezium", include_str!("../../../loadtest/stack/debezium.xml"))?;
        command.args(["-Xms256m", "-Xmx2g", "-XX:+UseParallelGC", "org.apache.kafka.connect.cli.ConnectStandalone"]);
        command.arg(directory.write("worker.properties", configuration)?);
        let mut process = Process::spawn(&mut command, directory.join("log"), Signal::SIGKILL)?;
        process.wait_for_readiness("Kafka Connect", || {
            matches!(http::send_request(port, "GET", "/health", ""), Ok((200, _)))
        })?;
        Ok(Self { process, _directory: directory, port })
    }

    /// Starts an outbox router on `table` (with its schema) and waits until it streams. `name` also
    /// names its slot and publication. `extra` overrides the connector's properties.
    pub fn start_outbox_router(
        &self,
        name: &str,
        database_url: &str,
        table: &str,
        extra: &[(&str, &str)],
    ) -> Result<()> {
        let url = url::Url::parse(database_url)?;
        let port = url.port().unwrap_or(5432).to_string();
        let password: String = url::form_urlencoded::parse(
            url.password().unwrap_or_default().replace('+', "%2B").replace('&', "%26").as_bytes(),
        )
        .map(|(decoded, _)| decoded.into_owned())
        .collect();
        let base = [
            ("connector.class", "io.debezium.connector.postgresql.PostgresConnector"),
            ("database.hostname", url.host_str().context("the database URL has no host")?),
            ("database.port", &port),
            ("database.user", url.username()),
            ("database.password", &password),
            ("database.dbname", url.path().trim_start_matches('/')),
            ("topic.prefix", name),
            ("slot.name", name),
            ("publication.name", name),
            ("publication.autocreate.mode", "filtered"),
            ("plugin.name", "pgoutput"),
            ("snapshot.mode", "no_data"),
            ("table.include.list", table),
            ("extended.headers.enabled", "false"),
            ("transforms", "outbox"),
            ("transforms.outbox.type", "io.debezium.transforms.outbox.EventRouter"),
        ];
        let configuration: Map<_, _> =
            base.iter().chain(extra).map(|(name, value)| (name.to_string(), Value::from(*value))).collect();
        let count_streams = || self.process.read_log().matches("Processing messages").count();
        let initial_count = count_streams();
        self.call_rest_api("PUT", &format!("{name}/config"), &Value::from(configuration).to_string())?;
        wait_until_blocking("Debezium to stream", SERVER_TIMEOUT, || {
            let status = self.call_rest_api("GET", &format!("{name}/status"), "").unwrap_or_default();
            ensure!(!status.contains("FAILED"), "the connector failed: {status}");
            Ok(count_streams() > initial_count)
        })
        .map(drop)
    }

    /// Calls `/connectors/{path}`, as in `call_rest_api("PUT", "orders/stop", "")`, and returns the response body.
    pub fn call_rest_api(&self, method: &str, path: &str, body: &str) -> Result<String> {
        let (status, response) = http::send_request(self.port, method, &format!("/connectors/{path}"), body)?;
        ensure!(status < 300, "Kafka Connect request failed: {method} {path}, status={status}, body={response}");
        Ok(response)
    }
}
