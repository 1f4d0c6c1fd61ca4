//! Where events go. A sink only sends and classifies errors: order, retries and parking are in `core`.

mod ack;
mod contract;
mod kafka;
mod last_error;
mod rabbitmq;
mod settings;
mod stdout;

pub use ack::AckHandle;
pub use contract::{Producer, Sink, SinkError};
pub use kafka::{KafkaSettings, build_headers as build_kafka_headers};
pub use rabbitmq::{RabbitMqSettings, RoutingKey};
pub use settings::SinkSettings;
