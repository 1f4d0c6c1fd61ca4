//! Settings, from flags, `OUTBOX_*` variables and a TOML file, in that order of precedence.

mod file;

use std::collections::{BTreeMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroU8;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use serde::Deserialize;

use crate::runtime::{Options, Reader};
use crate::sink::{RoutingKey, SinkSettings};
use crate::source::postgres::Address;
use file::{read_text, read_toml, resolve_secret};

const MIN_MEMORY_PER_SHARD: u64 = 1 << 20;
const MAX_RETENTION: Duration = Duration::from_secs(3650 * 24 * 3600);

/// What every command takes.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Common {
    /// A shard's database: postgres://… or file:PATH. Repeat it for several shards [default: $DATABASE_URL]
    #[arg(long, global = true, value_name = "URL", env = "OUTBOX_DATABASE_URL", hide_env_values = true)]
    database_url: Vec<String>,

    /// A TOML file whose keys are the flags' names, with _ for -
    #[arg(long, global = true, value_name = "FILE", env = "OUTBOX_CONFIG")]
    config: Option<PathBuf>,
}

/// The settings of `run`, which `doctor` checks too.
#[derive(Clone, Default, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[arg(skip)]
    #[serde(deserialize_with = "file::deserialize_one_or_many")]
    database_url: Vec<String>,

    /// Where events go: kafka://HOST:PORT[,…], amqp://…, amqps://…, stdout, or file:PATH
    #[arg(long, value_name = "URL", env = "OUTBOX_SINK", hide_env_values = true)]
    sink: Option<String>,

    /// How events are read [default: table]
    #[arg(long, env = "OUTBOX_READER", ignore_case = true)]
    #[serde(deserialize_with = "file::deserialize_choice")]
    reader: Option<Reader>,

    /// How long delivered events are kept, at least [default: 1h]
    #[arg(long, value_name = "DURATION", env = "OUTBOX_RETENTION", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    retention: Option<Duration>,

    /// Memory for events that are read and not yet acknowledged, over all shards [default: 32MiB]
    #[arg(long, value_name = "SIZE", env = "OUTBOX_MEMORY")]
    memory: Option<ByteSize>,

    /// The most pipelines per shard, each with a read connection and a producer [default: the cores, up to 4]
    #[arg(long, value_name = "N", env = "OUTBOX_PIPELINES")]
    pipelines: Option<NonZeroU8>,

    /// Serve /metrics, /healthz, /readyz and the console here. A bare port means loopback
    #[arg(long, value_name = "ADDR", env = "OUTBOX_HTTP")]
    #[serde(deserialize_with = "file::deserialize_scalar")]
    http: Option<String>,

    /// Send events that the broker keeps rejecting to this topic, which unblocks their keys
    #[arg(long, value_name = "TOPIC", env = "OUTBOX_DEAD_LETTER_TOPIC")]
    dead_letter_topic: Option<String>,

    /// Drop the WAL reader's slot when it retains more than this [default: 1GiB]
    #[arg(long, value_name = "SIZE", env = "OUTBOX_WAL_LIMIT")]
    wal_limit: Option<ByteSize>,

    /// A librdkafka property; the value may be file:PATH [env: OUTBOX_KAFKA_SASL_PASSWORD and the like]
    #[arg(long, value_name = "NAME=VALUE")]
    #[serde(deserialize_with = "file::deserialize_properties")]
    kafka: Vec<String>,

    /// The RabbitMQ exchange, declared as a durable topic exchange if missing [default: outbox]
    #[arg(long, value_name = "NAME", env = "OUTBOX_AMQP_EXCHANGE")]
    amqp_exchange: Option<String>,

    /// What becomes the RabbitMQ routing key [default: topic]
    #[arg(long, value_name = "COLUMN", env = "OUTBOX_AMQP_ROUTING_KEY", ignore_case = true)]
    #[serde(deserialize_with = "file::deserialize_choice")]
    amqp_routing_key: Option<RoutingKey>,

    /// Certificates to trust for amqps://, besides the system's
    #[arg(long, value_name = "FILE", env = "OUTBOX_AMQP_CA")]
    amqp_ca: Option<PathBuf>,

    /// The form of the log on standard error [default: text]
    #[arg(long, env = "OUTBOX_LOG_FORMAT", ignore_case = true)]
    #[serde(deserialize_with = "file::deserialize_choice")]
    pub log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Settings {
    /// Lays these settings, from flags and variables, over the file's.
    pub fn merge_sources(self, common: &Common) -> Result<Self> {
        let file: Self = common.config.as_deref().map(read_toml).transpose()?.unwrap_or_default();
        let generic_urls = std::env::var("DATABASE_URL").into_iter().collect();
        // Templates leave variables set but empty.
        let is_given = |urls: &Vec<String>| urls.iter().any(|url| !url.is_empty());
        let urls = [common.database_url.clone(), file.database_url, generic_urls].into_iter().find(is_given);
        let from_environment = std::env::vars_os().filter_map(|(name, value)| {
            let name = name.to_str()?.strip_prefix("OUTBOX_KAFKA_")?.to_lowercase().replace('_', ".");
            Some(format!("{name}={}", value.to_str()?))
        });
        Ok(Self {
            database_url: urls.unwrap_or_default(),
            sink: self.sink.or(file.sink),
            reader: self.reader.or(file.reader),
            retention: self.retention.or(file.retention),
            memory: self.memory.or(file.memory),
            pipelines: self.pipelines.or(file.pipelines),
            http: self.http.or(file.http),
            dead_letter_topic: self.dead_letter_topic.or(file.dead_letter_topic),
            wal_limit: self.wal_limit.or(file.wal_limit),
            kafka: file.kafka.into_iter().chain(from_environment).chain(self.kafka).collect(),
            amqp_exchange: self.amqp_exchange.or(file.amqp_exchange),
            amqp_routing_key: self.amqp_routing_key.or(file.amqp_routing_key),
            amqp_ca: self.amqp_ca.or(file.amqp_ca),
            log_format: self.log_format.or(file.log_format),
        })
    }

    pub fn parse_shards(&self) -> Result<Vec<Address>> {
        let texts = self.database_url.iter().map(|url| resolve_secret(url)).collect::<Result<Vec<_>>>()?;
        // A variable or a file lists several shards with white space between them.
        let urls: Vec<_> = texts.iter().flat_map(|text| text.split_whitespace()).collect();
        let mut shards = urls.iter().map(|url| url.parse()).collect::<Result<Vec<Address>, _>>()?;
        ensure!(!shards.is_empty(), "no database is given: use --database-url, or set DATABASE_URL");
        let mut seen_urls = HashSet::new();
        if let Some(index) = urls.iter().position(|url| !seen_urls.insert(url)) {
            bail!("the shard {} is given twice", shards[index]);
        }
        Address::make_names_unique(&mut shards);
        Ok(shards)
    }

    pub fn parse_sink(&self) -> Result<Option<SinkSettings>> {
        let Some(url) = &self.sink else { return Ok(None) };
        let parse_property = |pair: &String| {
            // Errors quote the name, so it must not be a password that happens to hold a `=`.
            let is_name = |name: &str| name.trim().chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            let parts = pair.split_once('=').filter(|(name, _)| is_name(name));
            let (name, value) = parts.context("write a Kafka property as NAME=VALUE")?;
            Ok((name.trim().to_owned(), resolve_secret(value)?))
        };
        let properties = self.kafka.iter().map(parse_property).collect::<Result<BTreeMap<_, _>>>()?;
        let mut sink = SinkSettings::with_kafka_properties(&resolve_secret(url)?, properties)?;
        if let SinkSettings::RabbitMq(rabbitmq) = &mut sink {
            if let Some(exchange) = &self.amqp_exchange {
                rabbitmq.set_exchange(exchange)?;
            }
            rabbitmq.routing_key = self.amqp_routing_key.unwrap_or_default();
            rabbitmq.ca = self.amqp_ca.as_deref().map(read_text).transpose()?;
        }
        Ok(Some(sink))
    }

    pub fn reader(&self) -> Reader {
        self.reader.unwrap_or_default()
    }

    pub fn retention(&self) -> Duration {
        self.retention.unwrap_or(Options::DEFAULT_RETENTION)
    }

    pub fn check_memory(&self, shard_count: usize) -> Result<u64> {
        let memory = self.memory.map_or(Options::DEFAULT_MEMORY, |size| size.as_u64());
        ensure!(
            memory >= MIN_MEMORY_PER_SHARD * shard_count.max(1) as u64,
            "the memory is too small: give each shard at least 1MiB, as in --memory 64MiB"
        );
        Ok(memory)
    }

    pub fn parse_http_address(&self) -> Result<Option<SocketAddr>> {
        self.http.as_deref().map(parse_listen_address).transpose()
    }

    /// Everything that `run` needs, or all validation errors together.
    pub fn build_options(&self) -> Result<(Options, Option<SocketAddr>)> {
        let mut errors = Vec::new();
        let mut add_error = |error: anyhow::Error| errors.push(format!("{error:#}"));
        let shards = self.parse_shards().map_err(&mut add_error).unwrap_or_default();
        let sink = self
            .parse_sink()
            .and_then(|sink| sink.context("no sink is given: use --sink kafka://HOST:PORT, amqp://… or stdout"));
        let mut options = Options::new(shards, sink.map_err(&mut add_error).unwrap_or(SinkSettings::Stdout));
        let http_address = self.parse_http_address().map_err(&mut add_error).unwrap_or_default();
        options.reader = self.reader();
        options.retention = Duration::from_millis(self.retention().min(MAX_RETENTION).as_millis() as u64);
        options.memory = self.check_memory(options.shards.len()).map_err(&mut add_error).unwrap_or_default();
        options.pipelines = self.pipelines.map_or(options.pipelines, |count| count.get().into());
        options.wal_limit = self.wal_limit.map_or(options.wal_limit, |size| size.as_u64());
        options.dead_letter_topic = self.dead_letter_topic.clone().filter(|topic| !topic.is_empty());
        if errors.is_empty() { Ok((options, http_address)) } else { bail!("{}", errors.join("\n")) }
    }
}

fn parse_listen_address(text: &str) -> Result<SocketAddr> {
    if let Ok(port) = text.trim_start_matches(':').parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let resolved = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    resolved.with_context(|| format!("cannot listen on {text:?}: write --http as PORT or HOST:PORT"))
}
