//! The audit reads everything that a broker holds before it reports.

use anyhow::Result;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use outbox_bench::audit::{Auditor, ContentHash, Ledger, Outcome};
use outbox_bench::broker::{Broker, EXCHANGE, open_amqp_channel};
use outbox_bench::stack::shared;
use rdkafka::ClientConfig;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);

/// More than RabbitMQ's consumer prefetches.
const DUPLICATE_COUNT: usize = 3000;

/// Publishes `count` copies of a message with the key `a`, and waits for their acknowledgements.
async fn publish_copies(broker: &Broker, topic: &str, id: &str, payload: &str, count: usize) -> Result<()> {
    match broker {
        Broker::Kafka(bootstrap) => {
            let producer: FutureProducer =
                ClientConfig::new().set("bootstrap.servers", bootstrap).set("enable.idempotence", "true").create()?;
            let sends = (0..count).map(|_| {
                let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(id) });
                producer.send(FutureRecord::to(topic).key("a").payload(payload).headers(headers), TIMEOUT)
            });
            futures_util::future::try_join_all(sends).await.map_err(|(error, _)| error)?;
        }
        Broker::RabbitMq(url) => {
            let (_connection, channel) = open_amqp_channel(url).await?;
            channel.confirm_select(Default::default()).await?;
            let mut headers = FieldTable::default();
            headers.insert("id".into(), AMQPValue::LongString(id.into()));
            headers.insert("key".into(), AMQPValue::LongString("a".into()));
            let publishes = (0..count).map(async |_| {
                let properties = BasicProperties::default().with_headers(headers.clone());
                channel
                    .basic_publish(EXCHANGE.into(), topic.into(), Default::default(), payload.as_bytes(), properties)
                    .await?
                    .await
            });
            futures_util::future::try_join_all(publishes).await?;
        }
    }
    Ok(())
}

async fn assert_late_messages_are_audited(broker: &Broker, settings: &[(&str, &str)]) -> Result<()> {
    let topic = format!("audit_{}", uuid::Uuid::new_v4().simple());
    broker.create_topic_with(&topic, 2, settings).await?;
    let ledger = Ledger::default();
    let serials = ledger.register_events(&topic, [("a", ContentHash::from_payload(Some(b"original")))]);
    ledger.record_outcome(serials, Outcome::Committed);
    let id = ledger.get_event_id(0).to_string();

    // The first message leaves no event to wait for, while all its duplicates are still unread.
    publish_copies(broker, &topic, &id, "original", 1 + DUPLICATE_COUNT).await?;
    let mut auditor = Auditor::new(&ledger);
    auditor.subscribe(broker, &[&topic]).await?;
    assert_eq!(auditor.run_audit(TIMEOUT).await?.duplicate_count, DUPLICATE_COUNT as u64);

    publish_copies(broker, &topic, &id, "original", 1).await?;
    assert_eq!(auditor.run_audit(TIMEOUT).await?.duplicate_count, DUPLICATE_COUNT as u64 + 1);

    publish_copies(broker, &topic, &id, "modified", 1).await?;
    let error = auditor.run_audit(TIMEOUT).await.unwrap_err().to_string();
    assert!(error.contains("1 corrupted") && error.contains(&id), "{error}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_is_read_to_its_end_offsets() -> Result<()> {
    assert_late_messages_are_audited(&shared::get_kafka()?, &[]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn rabbitmq_is_read_until_the_queue_is_empty() -> Result<()> {
    for queue_type in ["classic", "quorum"] {
        assert_late_messages_are_audited(&shared::get_rabbitmq()?, &[("x-queue-type", queue_type)]).await?;
    }
    Ok(())
}
