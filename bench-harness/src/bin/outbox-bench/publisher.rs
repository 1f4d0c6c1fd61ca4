//! How the pollers and the bare producer publish: pipelined, and as durably as the relay.

use anyhow::{Result, ensure};
use lapin::options::BasicPublishOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection, PublisherConfirm};
use outbox_bench::audit::{Ledger, Outcome};
use outbox_bench::broker::{Broker, EXCHANGE, open_amqp_channel};
use outbox_bench::generator::EventGenerator;
use outbox_bench::workload::Workload;
use rand::prelude::*;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

/// Unconfirmed messages on a RabbitMQ channel.
const MAX_UNCONFIRMED: usize = 4096;

#[derive(Default)]
pub struct DeliveryTracker {
    in_flight_count: AtomicU64,
    failed_count: AtomicU64,
    drained: Notify,
}

impl ClientContext for DeliveryTracker {}

impl ProducerContext for DeliveryTracker {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult, _: ()) {
        if result.is_err() {
            self.failed_count.fetch_add(1, SeqCst);
        }
        if self.in_flight_count.fetch_sub(1, SeqCst) == 1 {
            self.drained.notify_one();
        }
    }
}

pub enum Publisher {
    Kafka(ThreadedProducer<DeliveryTracker>),
    RabbitMq(Box<AmqpPublisher>),
}

pub struct AmqpPublisher {
    _connection: Connection,
    channel: Channel,
    unsent: Vec<(String, Vec<u8>, BasicProperties)>,
    unconfirmed: VecDeque<PublisherConfirm>,
}

impl AmqpPublisher {
    /// Publishes the buffered messages, and waits until at most `max_unconfirmed` messages are unconfirmed.
    /// Each publish waits for its own write to the socket, so they are started together, in order.
    async fn publish_buffered(&mut self, max_unconfirmed: usize) -> Result<()> {
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let channel = &self.channel;
        let publishes = self.unsent.drain(..).map(|(topic, payload, properties)| async move {
            channel.basic_publish(EXCHANGE.into(), topic.into(), options, &payload, properties).await
        });
        self.unconfirmed.extend(futures_util::future::try_join_all(publishes).await?);
        for confirmation in self.unconfirmed.drain(..self.unconfirmed.len().saturating_sub(max_unconfirmed)) {
            ensure!(matches!(confirmation.await?, Confirmation::Ack(None)), "RabbitMQ rejected a message");
        }
        Ok(())
    }
}

impl Publisher {
    /// `is_bulk` favours throughput over lag.
    pub async fn connect(broker: &Broker, topic: &str, is_bulk: bool) -> Result<Self> {
        match broker {
            Broker::Kafka(bootstrap) => {
                let producer: ThreadedProducer<_> = ClientConfig::new()
                    .set("bootstrap.servers", bootstrap)
                    .set("acks", "all")
                    .set("enable.idempotence", "true")
                    .set("compression.type", "lz4")
                    .set("partitioner", "murmur2_random")
                    .set("socket.nagle.disable", "true")
                    .set("queue.buffering.max.kbytes", "65536")
                    .set("linger.ms", if is_bulk { "5" } else { "0" })
                    .create_with_context(DeliveryTracker::default())?;
                producer.client().fetch_metadata(Some(topic), Duration::from_secs(30))?;
                Ok(Self::Kafka(producer))
            }
            Broker::RabbitMq(url) => {
                let (_connection, channel) = open_amqp_channel(url).await?;
                channel.confirm_select(Default::default()).await?;
                Ok(Self::RabbitMq(Box::new(AmqpPublisher {
                    _connection,
                    channel,
                    unsent: Vec::new(),
                    unconfirmed: VecDeque::new(),
                })))
            }
        }
    }

    pub async fn send<'a>(
        &mut self,
        id: Uuid,
        topic: &str,
        key: &str,
        payload: &[u8],
        event_headers: impl Iterator<Item = (&'static str, &'a str)>,
    ) -> Result<()> {
        let mut buffer = Uuid::encode_buffer();
        let id = &*id.hyphenated().encode_lower(&mut buffer);
        match self {
            Self::Kafka(producer) => {
                let headers = OwnedHeaders::new_with_capacity(3).insert(Header { key: "id", value: Some(id) });
                let headers = event_headers
                    .fold(headers, |headers, (key, value)| headers.insert(Header { key, value: Some(value) }));
                let mut record = BaseRecord::to(topic).key(key).payload(payload).headers(headers);
                producer.context().in_flight_count.fetch_add(1, SeqCst);
                while let Err((error, returned)) = producer.send(record) {
                    ensure!(error == KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), error);
                    record = returned;
                    sleep(Duration::from_millis(1)).await;
                }
            }
            Self::RabbitMq(amqp) => {
                let mut headers = FieldTable::default();
                headers.insert("id".into(), AMQPValue::LongString(id.into()));
                headers.insert("key".into(), AMQPValue::LongString(key.into()));
                for (name, value) in event_headers {
                    headers.insert(name.into(), AMQPValue::LongString(value.into()));
                }
                let properties =
                    BasicProperties::default().with_delivery_mode(2).with_message_id(id.into()).with_headers(headers);
                amqp.unsent.push((topic.to_owned(), payload.to_vec(), properties));
                if amqp.unsent.len() >= MAX_UNCONFIRMED / 8 {
                    amqp.publish_buffered(MAX_UNCONFIRMED).await?;
                }
            }
        }
        Ok(())
    }

    /// Waits until the broker has acknowledged every message. The client's own flush would sleep for 100 ms.
    pub async fn flush(&mut self) -> Result<()> {
        match self {
            Self::Kafka(producer) => {
                let tracker = producer.context();
                while tracker.in_flight_count.load(SeqCst) > 0 {
                    tracker.drained.notified().await;
                }
                ensure!(tracker.failed_count.load(SeqCst) == 0, "Kafka rejected a message");
                Ok(())
            }
            Self::RabbitMq(amqp) => amqp.publish_buffered(0).await,
        }
    }

    /// The bare producer: publishes `event_count` of the workload with no database in between.
    pub async fn produce(
        &mut self,
        ledger: &Ledger,
        workload: &Workload,
        generator: &EventGenerator,
        event_count: u64,
    ) -> Result<()> {
        let mut rng = SmallRng::seed_from_u64(workload.seed);
        let batch_size = if workload.rate.is_some() { workload.events_per_transaction } else { 1000 };
        let start = Instant::now();
        for sent_count in (0..event_count).step_by(batch_size) {
            if let Some(rate) = workload.rate {
                sleep_until(start + Duration::from_secs_f64(sent_count as f64 / rate)).await;
            }
            let keys: Vec<_> =
                (sent_count..event_count).take(batch_size).map(|_| workload.choose_key(&mut rng).1).collect();
            let keys: Vec<_> = keys.iter().map(String::as_str).collect();
            let (serials, batch) = generator.generate_events(&keys);
            ledger.record_outcome(serials, Outcome::Committed);
            for event in &batch {
                self.send(event.id, &workload.topic, event.key, event.payload.as_bytes(), event.get_headers()).await?;
            }
            if let Self::RabbitMq(amqp) = self {
                amqp.publish_buffered(MAX_UNCONFIRMED).await?;
            }
        }
        self.flush().await
    }
}
