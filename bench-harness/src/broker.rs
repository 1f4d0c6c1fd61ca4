//! Topics on either broker. On RabbitMQ a topic is a durable queue of that name, bound to the
//! relay's exchange by that routing key.

use crate::process::SERVER_TIMEOUT;
use crate::wait::wait_until;
use anyhow::{Context, Result, anyhow, bail};
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, ExchangeKind};
use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, ConfigSource, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use std::collections::HashMap;
use std::time::Duration;

/// The exchange that the relay publishes to by default.
pub const EXCHANGE: &str = "outbox";

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Broker {
    /// Its bootstrap servers.
    Kafka(String),
    /// Its URL.
    RabbitMq(String),
}

impl std::str::FromStr for Broker {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        match url.split_once("://") {
            Some(("kafka", servers)) if !servers.is_empty() => Ok(Self::Kafka(servers.to_owned())),
            Some(("amqp" | "amqps", _)) => Ok(Self::RabbitMq(url.to_owned())),
            _ => bail!("expected kafka://HOST:PORT or amqp://USER:PASSWORD@HOST:PORT/VHOST"),
        }
    }
}

pub(crate) fn create_kafka_config(bootstrap: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", bootstrap).set("reconnect.backoff.max.ms", "500");
    config
}

fn create_admin_client(bootstrap: &str) -> Result<AdminClient<DefaultClientContext>> {
    Ok(create_kafka_config(bootstrap).create()?)
}

/// Every partition of these topics, each at `offset`.
pub(crate) fn list_partitions(client: &BaseConsumer, topics: &[&str], offset: Offset) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for topic in topics {
        let metadata = client.fetch_metadata(Some(topic), REQUEST_TIMEOUT)?;
        let found = metadata.topics().first().filter(|found| found.error().is_none());
        for partition in found.with_context(|| format!("topic does not exist: topic={topic}"))?.partitions() {
            list.add_partition_offset(topic, partition.id(), offset)?;
        }
    }
    Ok(list)
}

/// The end offset of each of `partitions`, by topic and partition.
pub(crate) fn fetch_end_offsets(
    client: &BaseConsumer,
    partitions: &TopicPartitionList,
) -> Result<HashMap<(String, i32), i64>> {
    let mut request = partitions.clone();
    request.set_all_offsets(Offset::End)?;
    let response = client.offsets_for_times(request, REQUEST_TIMEOUT)?;
    let end_offsets = response.elements().into_iter().map(|element| {
        let (topic, partition) = (element.topic(), element.partition());
        match (element.error(), element.offset()) {
            (Ok(()), Offset::Offset(offset)) => Ok(((topic.to_owned(), partition), offset)),
            (result, _) => bail!("no end offset: topic={topic}, partition={partition}, error={:?}", result.err()),
        }
    });
    end_offsets.collect()
}

/// A channel on a connection of its own, which must be kept for as long as the channel is used.
pub async fn open_amqp_channel(url: &str) -> Result<(Connection, Channel)> {
    let connection = Connection::connect(url, Default::default()).await.context("connecting to RabbitMQ")?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

impl Broker {
    /// The value for the relay's `--sink`.
    pub fn url(&self) -> String {
        match self {
            Self::Kafka(bootstrap) => format!("kafka://{bootstrap}"),
            Self::RabbitMq(url) => url.clone(),
        }
    }

    /// Creates a topic and waits until it can be used. RabbitMQ has no partitions.
    pub async fn create_topic(&self, topic: &str, partitions: i32) -> Result<()> {
        self.create_topic_with(topic, partitions, &[]).await
    }

    /// With topic settings such as `max.message.bytes`, or queue arguments such as `x-queue-type`.
    pub async fn create_topic_with(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) -> Result<()> {
        match self {
            Self::Kafka(bootstrap) => {
                let mut new = NewTopic::new(topic, partitions, TopicReplication::Fixed(-1));
                new.config = settings.to_vec();
                for result in create_admin_client(bootstrap)?.create_topics([&new], &AdminOptions::new()).await? {
                    result.map_err(|(_, code)| anyhow!("creating the topic {topic}: {code}"))?;
                }
                let has_leaders =
                    async || Ok(async { self.open_message_counter(topic).await?.get_count().await }.await.is_ok());
                wait_until("the new topic's leaders", SERVER_TIMEOUT, has_leaders).await?;
            }
            Self::RabbitMq(url) => {
                let (_connection, channel) = open_amqp_channel(url).await?;
                let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
                channel.exchange_declare(EXCHANGE.into(), ExchangeKind::Topic, durable, FieldTable::default()).await?;
                let mut arguments = FieldTable::default();
                for (name, value) in settings {
                    let value =
                        value.parse().map_or_else(|_| AMQPValue::LongString((*value).into()), AMQPValue::LongLongInt);
                    arguments.insert((*name).into(), value);
                }
                let durable = QueueDeclareOptions { durable: true, ..Default::default() };
                channel.queue_declare(topic.into(), durable, arguments).await?;
                channel
                    .queue_bind(topic.into(), EXCHANGE.into(), topic.into(), Default::default(), FieldTable::default())
                    .await?;
            }
        }
        Ok(())
    }

    /// Replaces all the settings of a Kafka topic, and waits until the broker has applied them.
    pub async fn alter_topic(&self, topic: &str, settings: &[(&str, &str)]) -> Result<()> {
        let Self::Kafka(bootstrap) = self else { bail!("a queue's arguments cannot be changed") };
        let mut change = AlterConfig::new(ResourceSpecifier::Topic(topic));
        change.entries.extend(settings.iter().copied());
        let (admin, options) = (create_admin_client(bootstrap)?, AdminOptions::new());
        for result in admin.alter_configs([&change], &options).await? {
            result.map_err(|(_, code)| anyhow!("altering the topic {topic}: {code}"))?;
        }
        let is_applied = async || {
            let described = admin
                .describe_configs([&change.specifier], &options)
                .await?
                .pop()
                .context("empty DescribeConfigs response")??;
            let overrides = described.entries.iter().filter(|entry| entry.source == ConfigSource::DynamicTopic);
            Ok(overrides.filter_map(|entry| Some((&*entry.name, entry.value.as_deref()?))).collect::<HashMap<_, _>>()
                == change.entries)
        };
        wait_until("the topic's new settings", SERVER_TIMEOUT, is_applied).await.map(drop)
    }

    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        match self {
            Self::Kafka(bootstrap) => {
                for result in create_admin_client(bootstrap)?.delete_topics(&[topic], &AdminOptions::new()).await? {
                    result.map_err(|(_, code)| anyhow!("deleting the topic {topic}: {code}"))?;
                }
            }
            Self::RabbitMq(url) => {
                let (_connection, channel) = open_amqp_channel(url).await?;
                channel.queue_delete(topic.into(), Default::default()).await?;
            }
        }
        Ok(())
    }

    /// Opens a counter of the messages in `topic`.
    pub async fn open_message_counter(&self, topic: &str) -> Result<MessageCounter> {
        Ok(MessageCounter(match self {
            Self::Kafka(bootstrap) => {
                let client = create_kafka_config(bootstrap).create()?;
                let partitions = list_partitions(&client, &[topic], Offset::End)?;
                CounterClient::Kafka(client, partitions)
            }
            Self::RabbitMq(url) => CounterClient::RabbitMq(Box::new(open_amqp_channel(url).await?), topic.to_owned()),
        }))
    }
}

/// Counts a topic's messages without consuming them: by end offsets, or by the queue's depth.
pub struct MessageCounter(CounterClient);

enum CounterClient {
    Kafka(BaseConsumer, TopicPartitionList),
    RabbitMq(Box<(Connection, Channel)>, String),
}

impl MessageCounter {
    pub async fn get_count(&self) -> Result<u64> {
        match &self.0 {
            CounterClient::Kafka(client, partitions) => {
                Ok(fetch_end_offsets(client, partitions)?.values().sum::<i64>() as u64)
            }
            CounterClient::RabbitMq(amqp, queue) => {
                let passive = QueueDeclareOptions { passive: true, ..Default::default() };
                Ok(amqp
                    .1
                    .queue_declare(queue.as_str().into(), passive, FieldTable::default())
                    .await?
                    .message_count()
                    .into())
            }
        }
    }
}
