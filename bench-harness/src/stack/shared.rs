//! One server of each kind for a whole process, started at first use. If the variables that
//! `make stack` prints are set, those running servers are used instead.

use super::kafka::Kafka;
use super::postgres::{self, Postgres};
use super::rabbitmq::RabbitMq;
use crate::broker::Broker;
use anyhow::{Result, anyhow};
use std::sync::LazyLock;

pub const POSTGRES_VARIABLE: &str = "BENCH_POSTGRES_URL";
pub const KAFKA_VARIABLE: &str = "BENCH_KAFKA_URL";
pub const RABBITMQ_VARIABLE: &str = "BENCH_RABBITMQ_URL";

static POSTGRES: LazyLock<Result<Postgres>> = LazyLock::new(|| Postgres::new(&[]));
static KAFKA: LazyLock<Result<Kafka>> = LazyLock::new(Kafka::new);
static RABBITMQ: LazyLock<Result<RabbitMq>> = LazyLock::new(RabbitMq::new);

fn get_server<T>(server: &'static Result<T>) -> Result<&'static T> {
    server.as_ref().map_err(|error| anyhow!("{error:#}"))
}

/// The URL of a new, empty database.
pub fn create_database() -> Result<String> {
    match std::env::var(POSTGRES_VARIABLE) {
        Ok(url) => postgres::create_database(&postgres::find_binaries()?, &url),
        Err(_) => get_server(&POSTGRES)?.create_database(),
    }
}

pub fn get_kafka() -> Result<Broker> {
    std::env::var(KAFKA_VARIABLE).map_or_else(|_| Ok(get_server(&KAFKA)?.broker()), |url| url.parse())
}

pub fn get_rabbitmq() -> Result<Broker> {
    std::env::var(RABBITMQ_VARIABLE).map_or_else(|_| Ok(get_server(&RABBITMQ)?.broker()), |url| url.parse())
}
