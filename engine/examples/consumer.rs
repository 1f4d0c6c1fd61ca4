//! Counts each key's events exactly once, as an idempotent consumer that skips duplicates.
//!
//! `DATABASE_URL=postgres://… KAFKA_BROKERS=localhost:9092 cargo run --example consumer`

use std::env;

use anyhow::{Context, Result};
use outbox_relay::inbox;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message};
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

#[tokio::main]
async fn main() -> Result<()> {
    let url = env::var("DATABASE_URL").context("set DATABASE_URL")?;
    let brokers = env::var("KAFKA_BROKERS").context("set KAFKA_BROKERS")?;
    consume_events(&url, &brokers, "orders").await
}

pub async fn consume_events(url: &str, brokers: &str, topic: &str) -> Result<()> {
    let consumer_name = format!("totals-{topic}");
    let mut connection = PgConnection::connect(url).await?;
    inbox::install(&mut connection).await?;
    let consumer: StreamConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", &consumer_name)
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.offset.store", "false")
        .create()?;
    consumer.subscribe(&[topic])?;
    loop {
        let message = match consumer.recv().await {
            Ok(message) => message,
            Err(error) => {
                eprintln!("cannot receive from topic {topic}, retrying: {error}");
                continue;
            }
        };
        let id = message.headers().and_then(|headers| headers.iter().find(|header| header.key == "id")?.value);
        let id = Uuid::try_parse_ascii(id.context("the message has no header `id`")?)?;

        let mut transaction = connection.begin().await?;
        if inbox::first_time(&mut transaction, &consumer_name, id).await? {
            sqlx::query("INSERT INTO totals VALUES ($1, 1) ON CONFLICT (key) DO UPDATE SET events = totals.events + 1")
                .bind(String::from_utf8_lossy(message.key().unwrap_or_default()))
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await?;
        // Only after the commit. A crash before this line causes a duplicate, which the inbox skips.
        if let Err(error) = consumer.store_offset_from_message(&message) {
            eprintln!("cannot store the offset, so the message may be redelivered: {error}");
        }
    }
}
