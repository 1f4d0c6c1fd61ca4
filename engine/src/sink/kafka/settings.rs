//! The client's properties: our defaults, the user's over them, and those that a guarantee depends on.

use std::collections::BTreeMap;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;

use crate::sink::contract::SinkError;

/// Kafka's default `max.message.bytes`.
pub(super) const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;

const DEFAULTS: [(&str, &str); 10] = [
    ("client.id", "outbox-relay"),
    ("compression.type", "lz4"),
    ("batch.size", "1000000"),
    ("socket.nagle.disable", "true"),
    ("socket.keepalive.enable", "true"),
    ("socket.timeout.ms", "10000"),
    ("socket.connection.setup.timeout.ms", "10000"),
    ("reconnect.backoff.max.ms", "1000"),
    ("topic.metadata.refresh.interval.ms", "30000"),
    ("topic.metadata.propagation.max.ms", "3000"),
];

/// With the reason that the user is given.
const FIXED: [(&str, Option<&str>, &str); 14] = [
    ("acks", Some("all"), "an event counts as delivered only when all replicas have it"),
    ("enable.idempotence", Some("true"), "retries must keep their order"),
    ("enable.gapless.guarantee", Some("true"), "no event may overtake a rejected one"),
    ("retries", Some("2147483647"), "an outage must be waited out"),
    ("message.timeout.ms", Some("0"), "an outage must be waited out"),
    ("partitioner", Some("murmur2_random"), "keys go where Java's client would put them"),
    ("message.max.bytes", Some("100000000"), "the topic's own limit decides"),
    ("queue.buffering.max.messages", Some("0"), "--memory bounds the queue"),
    ("queue.buffering.max.kbytes", Some("2147483647"), "--memory bounds the queue"),
    ("delivery.report.only.error", None, "the relay needs every acknowledgement"),
    ("transactional.id", None, "the relay does not use Kafka's transactions"),
    ("queuing.strategy", None, "events must leave in order"),
    ("test.mock.num.brokers", None, "events must reach a real broker"),
    ("bootstrap.servers", None, "--sink names the brokers"),
];

/// Of two names for one property, librdkafka would take whichever came last.
const ALIASES: [(&str, &str); 6] = [
    ("request.required.acks", "acks"),
    ("message.send.max.retries", "retries"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("compression.codec", "compression.type"),
    ("queue.buffering.max.ms", "linger.ms"),
];

/// What a client is for. librdkafka has one batch size and one linger time per client.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ClientRole {
    /// A batch must stay under its topic's limit.
    Pipelined { batch_size: usize, is_backlog: bool },
    /// One event to a request, and never two of a key. So it needs no sequence numbers, and a
    /// rejection leaves it usable.
    Isolated,
}

#[derive(Clone)]
pub struct KafkaSettings {
    config: ClientConfig,
}

impl KafkaSettings {
    /// `brokers` is `HOST:PORT[,…]`, and `properties` are librdkafka's.
    pub fn new(brokers: &str, properties: BTreeMap<String, String>) -> Result<Self, SinkError> {
        let brokers = brokers.trim_end_matches('/');
        if brokers.is_empty() || brokers.contains(['@', '?', '/']) {
            return Err(SinkError::InvalidUrl("kafka://HOST:PORT[,HOST:PORT…], and give credentials with --kafka"));
        }
        let mut config = ClientConfig::new();
        config.extend(DEFAULTS.map(|(name, value)| (name.into(), value.into())));
        let mut errors = Vec::new();
        for (name, value) in properties {
            match check_property(&name, &value) {
                Ok(name) => drop(config.set(name, value)),
                Err(error) => errors.push(error.to_string()),
            }
        }
        config.extend(FIXED.iter().filter_map(|&(name, value, _)| Some((name.into(), value?.into()))));
        config.set("bootstrap.servers", brokers);
        if errors.is_empty() { Ok(Self { config }) } else { Err(SinkError::InvalidSettings(errors)) }
    }

    pub fn brokers(&self) -> &str {
        self.config.get("bootstrap.servers").unwrap_or_default()
    }

    /// The batch size is a power of two, so that few clients serve all topics, and is a sixteenth below the limit for
    /// the batch's own header.
    pub(super) fn get_pipelined_role(&self, max_message_bytes: usize, is_backlog: bool) -> ClientRole {
        let configured_size = self.config.get("batch.size").and_then(|size| size.parse().ok()).unwrap_or(usize::MAX);
        let batch_size = configured_size.min(1 << (max_message_bytes - max_message_bytes / 16).max(1).ilog2());
        ClientRole::Pipelined { batch_size, is_backlog }
    }

    pub(super) fn build_config(&self, role: ClientRole) -> ClientConfig {
        let mut config = self.config.clone();
        if config.get("linger.ms").is_none() {
            let is_backlog = matches!(role, ClientRole::Pipelined { is_backlog: true, .. });
            config.set("linger.ms", if is_backlog { "5" } else { "0" });
        }
        match role {
            ClientRole::Pipelined { batch_size, .. } => config.set("batch.size", batch_size.to_string()),
            ClientRole::Isolated => config
                .set("batch.num.messages", "1")
                // Each request keeps buffers of its own, which the memory budget does not count.
                .set("max.in.flight.requests.per.connection", "256")
                .set("enable.idempotence", "false")
                .set("enable.gapless.guarantee", "false"),
        };
        config
    }
}

/// Returns the property's canonical name.
fn check_property<'a>(name: &'a str, value: &str) -> Result<&'a str, SinkError> {
    // librdkafka also knows a topic's properties with this prefix.
    let unprefixed = name.strip_prefix("topic.").filter(|rest| !rest.starts_with("metadata.")).unwrap_or(name);
    let canonical = ALIASES.iter().find(|alias| alias.0 == unprefixed).map_or(unprefixed, |alias| alias.1);
    match FIXED.iter().find(|fixed| fixed.0 == canonical) {
        Some((_, fixed_value, reason)) if *fixed_value != Some(value) => {
            Err(SinkError::InvalidSettings(vec![format!("the Kafka property {name} cannot be set: {reason}")]))
        }
        _ => ClientConfig::new().set(name, value).create_native_config().map(|_| canonical).map_err(to_settings_error),
    }
}

/// rdkafka's own text for an invalid property quotes its value.
pub(super) fn to_settings_error(error: KafkaError) -> SinkError {
    SinkError::InvalidSettings(vec![match error {
        KafkaError::ClientConfig(_, cause, name, _) => format!("the Kafka property {name} is not valid: {cause}"),
        other => other.to_string(),
    }])
}
