//! Temporary servers on free loopback ports, downloaded if missing. They need neither root nor Docker,
//! and are stopped and deleted when the process that started them exits.

mod certificates;
mod debezium;
pub mod install;
mod kafka;
mod pgbouncer;
mod postgres;
mod privileges;
mod rabbitmq;
mod settings;
pub mod shared;

pub use certificates::Certificates;
pub use debezium::Debezium;
pub use kafka::{Kafka, KafkaOptions};
pub use pgbouncer::PgBouncer;
pub use postgres::{Postgres, PostgresOptions};
pub use rabbitmq::{RabbitMq, RabbitMqOptions};
pub use settings::{Settings, build_settings};
