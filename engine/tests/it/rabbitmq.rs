//! RabbitMQ failure modes.

use anyhow::Result;
use lapin::ExchangeKind;
use lapin::options::{BasicGetOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use outbox_bench::broker::{EXCHANGE, open_amqp_channel};
use outbox_bench::stack::{RabbitMq, RabbitMqOptions, build_settings, shared};

use crate::fixture::{
    OutboxFixture, create_migrated_database, execute, make_unique_name, run_expecting_failure, wait_for_metric,
    wait_for_probe,
};

/// These cases share one dedicated broker, because starting one is slow.
#[tokio::test(flavor = "multi_thread")]
async fn invalid_events_are_parked_individually_and_outages_lose_no_event() -> Result<()> {
    let mut rabbitmq =
        RabbitMq::with(RabbitMqOptions { settings: build_settings(&[("max_message_size", "300000")]), tls: None })?;
    let outbox = OutboxFixture::with_servers(shared::create_database()?, rabbitmq.broker(), 2).await?;
    let topic = &outbox.topic;
    let mut transaction = outbox.begin().await?;
    transaction.insert_events(topic, &["a", "b", "c"], 32).await?;
    let insert_invalid = format!(
        "INSERT INTO outbox.events (topic, key, payload, headers) VALUES ('unbound', 'k', 'x', NULL), (repeat('r', 300), 'k', 'x', NULL),
         ('{topic}', 'header', 'x', jsonb_build_object('h', repeat('h', 200000))), ('{topic}', 'body', repeat('b', 400000), NULL),
         ('{topic}', 'cc', 'x', '{{\"CC\": \"elsewhere\"}}')"
    );
    transaction.execute(&insert_invalid).await?;
    transaction.insert_events(topic, &["d", "e", "a"], 32).await?;
    transaction.commit().await?;
    let relay = outbox.start_relay(&[])?;
    outbox.audit().await?;
    outbox.wait_until("SELECT sum(parked) = 5 AND sum(backlog) = 0 FROM outbox.status()").await?;
    let list = outbox.command.run(&["parked", "list"])?;
    for reason in ["no queue is bound", "routing key has 300 bytes", "frame_max", "message size", "header CC"] {
        assert!(list.contains(reason), "{reason}: {list}");
    }
    outbox.command.run(&["parked", "discard", "--topic", topic])?;

    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(300).await?;
    rabbitmq.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0"])?;
    wait_for_probe(&relay, "/readyz", 503).await?;
    rabbitmq.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"])?;
    outbox.wait_for_more_deliveries(300).await?;
    rabbitmq.stop()?;
    rabbitmq.start()?;
    outbox.wait_for_more_deliveries(300).await?;
    assert_eq!(outbox.count_rows("outbox.parked").await?, 2, "an outage parks nothing");

    // The relay declares the exchange again. Its bindings are gone, so events wait for a new one.
    let (_connection, channel) = open_amqp_channel(&rabbitmq.url()).await?;
    channel.exchange_delete(EXCHANGE.into(), Default::default()).await?;
    outbox.wait_until("SELECT count(*) > 2 FROM outbox.parked").await?;
    writers.stop().await?;
    outbox.broker.create_topic(topic, 1).await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn the_key_can_be_the_routing_key_of_an_existing_exchange() -> Result<()> {
    let (broker, name) = (shared::get_rabbitmq()?, make_unique_name("direct"));
    let (_connection, channel) = open_amqp_channel(&broker.url()).await?;
    let (name, no_arguments) = (name.as_str(), lapin::types::FieldTable::default);
    channel
        .exchange_declare(name.into(), ExchangeKind::Direct, ExchangeDeclareOptions::default(), no_arguments())
        .await?;
    channel
        .queue_declare(name.into(), QueueDeclareOptions { durable: true, ..Default::default() }, no_arguments())
        .await?;
    channel.queue_bind(name.into(), name.into(), "42".into(), Default::default(), no_arguments()).await?;
    let (url, command) = create_migrated_database()?;
    let id = uuid::Uuid::new_v4();
    execute(&url, &format!("INSERT INTO outbox.events (id, topic, key, payload) VALUES (NULL, 'orders', '43', 'x'), ('{id}', 'orders', '42', 'x')")).await?;
    let by_key = ["--sink", &broker.url(), "--amqp-exchange", name, "--amqp-routing-key", "key"];
    assert!(
        run_expecting_failure(&command, &[&["run", "--dead-letter-topic", "dead"], &by_key[..]].concat())?
            .contains("routed by key")
    );
    let relay = command.start(&by_key)?;
    wait_for_metric(&relay, "outbox_delivered_total", |delivered| delivered == 1.0).await?;
    wait_for_metric(&relay, "outbox_parked_events", |parked| parked == 1.0).await?;
    let message = channel.basic_get(name.into(), BasicGetOptions { no_ack: true }).await?.unwrap();
    let properties = &message.properties;
    assert_eq!(
        (properties.message_id().as_ref().unwrap().to_string(), *properties.delivery_mode()),
        (id.to_string(), Some(2))
    );
    assert!(properties.headers().as_ref().unwrap().contains_key("topic"));
    Ok(())
}

#[tokio::test]
async fn events_for_a_full_queue_do_not_exhaust_the_memory_budget() -> Result<()> {
    let outbox = OutboxFixture::with_servers(shared::create_database()?, shared::get_rabbitmq()?, 1).await?;
    let full_queue = make_unique_name("full");
    outbox.broker.create_topic_with(&full_queue, 1, &[("x-max-length", "0"), ("x-overflow", "reject-publish")]).await?;
    let keys: Vec<_> = (0..50).map(|key| key.to_string()).collect();
    let mut transaction = outbox.begin().await?;
    for _ in 0..60 {
        transaction
            .execute(&format!("INSERT INTO outbox.events (topic, key, payload) VALUES ('{full_queue}', 'k', 'x')"))
            .await?;
        transaction.insert_events(&outbox.topic, &keys.iter().map(String::as_str).collect::<Vec<_>>(), 500).await?;
    }
    transaction.commit().await?;
    let _relay = outbox.start_relay(&["--memory", "1MiB"])?;
    outbox.audit().await.map(drop)
}
