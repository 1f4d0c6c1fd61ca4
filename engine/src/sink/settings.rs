use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::contract::{Sink, SinkError};
use super::kafka::{KafkaSettings, KafkaSink};
use super::rabbitmq::{RabbitMqSettings, RabbitMqSink};
use super::stdout::StdoutSink;

/// Which sink to use. It displays without secrets.
#[derive(Clone)]
pub enum SinkSettings {
    Kafka(KafkaSettings),
    RabbitMq(RabbitMqSettings),
    Stdout,
}

impl SinkSettings {
    /// From `kafka://…`, `amqp://…`, `amqps://…` or `stdout`, with all else at its default.
    pub fn parse(url: &str) -> Result<Self, SinkError> {
        Self::with_kafka_properties(url, BTreeMap::new())
    }

    pub fn with_kafka_properties(url: &str, properties: BTreeMap<String, String>) -> Result<Self, SinkError> {
        let (scheme, rest) = url.split_once("://").unwrap_or((url, ""));
        match scheme.to_ascii_lowercase().as_str() {
            "kafka" => KafkaSettings::new(rest, properties).map(Self::Kafka),
            "amqp" | "amqps" => RabbitMqSettings::new(url).map(Self::RabbitMq),
            "stdout" => Ok(Self::Stdout),
            _ => Err(SinkError::UnknownScheme),
        }
    }

    #[doc(hidden)]
    pub fn open_sink(&self) -> Result<Arc<dyn Sink>, SinkError> {
        Ok(match self {
            Self::Kafka(settings) => Arc::new(KafkaSink::open(settings)?),
            Self::RabbitMq(settings) => Arc::new(RabbitMqSink::open(settings)),
            Self::Stdout => Arc::new(StdoutSink::open()),
        })
    }
}

impl fmt::Display for SinkSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kafka(settings) => write!(f, "kafka://{}", settings.brokers()),
            Self::RabbitMq(settings) => f.write_str(&settings.location()),
            Self::Stdout => f.write_str("stdout"),
        }
    }
}
