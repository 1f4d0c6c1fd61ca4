//! What is known of the cluster and its topics. All producers share it, and none waits for a look-up.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dashmap::{DashMap, DashSet};
use futures_util::StreamExt;
use rdkafka::ClientContext;
use rdkafka::admin::{AdminClient, AdminOptions, ConfigResource, ResourceSpecifier};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::DeliveryResult;
use rdkafka::metadata::Metadata;
use rdkafka::producer::{Producer as _, ProducerContext, ThreadedProducer};
use tokio::sync::Notify;

use super::settings::{ClientRole, DEFAULT_MAX_MESSAGE_BYTES, KafkaSettings, to_settings_error};
use crate::sink::contract::SinkError;
use crate::sink::last_error::LastError;

const METADATA_TIMEOUT: Duration = Duration::from_secs(5);

/// A topic in use is looked up again after this long, and its partition count counts as stale
/// after twice as long.
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);

/// A topic must stay missing this long before its events are parked: it may be being created.
const MISSING_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Some services that speak Kafka's protocol never answer DescribeConfigs.
const CONFIG_RETRY_INTERVAL: Duration = Duration::from_secs(300);

const MAX_CONCURRENT_LOOKUPS: usize = 16;

/// Past this many topics, those not used lately are evicted.
pub const MAX_TOPIC_COUNT: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicInfo {
    pub partition_count: usize,
    /// `max.message.bytes`, or an estimate of it.
    pub max_message_bytes: usize,
    /// False if the relay lacks the permission to ask.
    pub is_limit_known: bool,
    pub is_compacted: bool,
}

#[derive(Clone, Debug)]
pub enum TopicState {
    /// A look-up is under way.
    Unknown,
    Rejected(Arc<str>),
    /// Unless it `is_fresh`, the partition count may have changed.
    Available {
        info: TopicInfo,
        is_fresh: bool,
    },
}

struct CachedTopic {
    state: TopicState,
    checked_at: Instant,
    /// Since when `state` has been of its present kind.
    changed_at: Instant,
    /// For a broker that does not tell its limit. It shrinks with each request that is too large.
    estimated_limit: usize,
}

/// Records librdkafka's errors.
pub struct ErrorContext(pub LastError);

impl ClientContext for ErrorContext {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        // That one follows the error that says why.
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            self.0.record(reason);
        }
    }
}

impl ProducerContext for ErrorContext {
    type DeliveryOpaque = ();

    fn delivery(&self, _: &DeliveryResult<'_>, (): ()) {}
}

pub struct MetadataCache {
    pub last_error: LastError,
    /// It sends no event. Unlike `admin`, it reports why a connection has failed.
    client: Arc<ThreadedProducer<ErrorContext>>,
    admin: AdminClient<ErrorContext>,
    topics: DashMap<String, CachedTopic, foldhash::fast::RandomState>,
    requested_topics: DashSet<String>,
    lookup_requested: Notify,
    config_failed_at: Mutex<Option<Instant>>,
}

impl MetadataCache {
    pub fn new(settings: &KafkaSettings) -> Result<Self, SinkError> {
        let last_error = LastError::default();
        // The strictest configuration, so that a contradiction among the properties shows now.
        let config = settings.build_config(settings.get_pipelined_role(DEFAULT_MAX_MESSAGE_BYTES, false));
        let client = config.create_with_context(ErrorContext(last_error.clone())).map_err(to_settings_error)?;
        let admin = settings.build_config(ClientRole::Isolated).create_with_context(ErrorContext(last_error.clone()));
        Ok(Self {
            client: Arc::new(client),
            admin: admin.map_err(to_settings_error)?,
            last_error,
            topics: DashMap::default(),
            requested_topics: DashSet::new(),
            lookup_requested: Notify::new(),
            config_failed_at: Mutex::default(),
        })
    }

    /// Requests a look-up if what it knows is missing or old.
    pub fn get_topic_state(&self, name: &str) -> TopicState {
        let (state, needs_lookup) = self.topics.get(name).map_or((TopicState::Unknown, true), |topic| {
            let age = topic.checked_at.elapsed();
            match topic.state {
                TopicState::Available { info, .. } => {
                    (TopicState::Available { info, is_fresh: age < 2 * REFRESH_INTERVAL }, age > REFRESH_INTERVAL)
                }
                TopicState::Rejected(_)
                    if age < MISSING_GRACE_PERIOD && topic.checked_at >= topic.changed_at + MISSING_GRACE_PERIOD =>
                {
                    (topic.state.clone(), false)
                }
                _ => (TopicState::Unknown, true),
            }
        });
        if needs_lookup && self.requested_topics.insert(name.into()) {
            self.lookup_requested.notify_one();
        }
        state
    }

    /// A request for this topic has failed, so its events wait for a new look-up.
    pub fn invalidate_topic(&self, name: &str, was_too_large: bool) {
        if let Some(mut topic) = self.topics.get_mut(name)
            && matches!(topic.state, TopicState::Available { .. })
        {
            topic.state = TopicState::Unknown;
            topic.estimated_limit /= if was_too_large { 4 } else { 1 };
        }
    }

    pub async fn refresh_topics(&self) -> Infallible {
        loop {
            let names: Vec<_> = self.requested_topics.iter().map(|name| name.clone()).collect();
            futures_util::stream::iter(names)
                .for_each_concurrent(MAX_CONCURRENT_LOOKUPS, |name| self.refresh_topic(name))
                .await;
            if self.topics.len() > MAX_TOPIC_COUNT {
                self.topics.retain(|_, topic| topic.checked_at.elapsed() < REFRESH_INTERVAL);
            }
            self.lookup_requested.notified().await;
        }
    }

    pub async fn fetch_broker_ids(&self) -> Result<Vec<i32>, SinkError> {
        let metadata = self.fetch_metadata(None).await?;
        Ok(metadata.brokers().iter().map(|broker| broker.id()).collect())
    }

    pub async fn describe_cluster(&self) -> Result<String, SinkError> {
        let broker_ids = self.fetch_broker_ids().await?;
        let config =
            self.fetch_config(ResourceSpecifier::Broker(broker_ids.first().copied().unwrap_or_default())).await;
        let settings = ["message.max.bytes", "min.insync.replicas", "auto.create.topics.enable"]
            .map(|name| format!("{name}={}", get_config_value(config.as_ref(), name).unwrap_or("unknown")));
        Ok(format!("{} brokers, {}", broker_ids.len(), settings.join(", ")))
    }

    async fn refresh_topic(&self, name: String) {
        match self.fetch_topic_state(&name).await {
            Ok(state) => {
                let now = Instant::now();
                let mut topic = self.topics.entry(name.clone()).or_insert(CachedTopic {
                    state: TopicState::Unknown,
                    checked_at: now,
                    changed_at: now,
                    estimated_limit: DEFAULT_MAX_MESSAGE_BYTES,
                });
                if std::mem::discriminant(&topic.state) != std::mem::discriminant(&state) {
                    topic.changed_at = now;
                }
                (topic.state, topic.checked_at) = (state, now);
            }
            Err(SinkError::Unavailable { cause, .. }) => self.last_error.record(cause),
            Err(error) => self.last_error.record(error),
        }
        self.requested_topics.remove(&name);
    }

    async fn fetch_topic_state(&self, name: &str) -> Result<TopicState, SinkError> {
        let reject = |reason: &str| Ok(TopicState::Rejected(reason.into()));
        if name.len() > 249 || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
            return reject("a Kafka topic's name has at most 249 letters, digits, '.', '_' and '-'");
        }
        let found = self.fetch_metadata(Some(name.into())).await?;
        let found = found.topics().first().map(|topic| (topic.error().map(Code::from), topic.partitions().len()));
        let partition_count = match found.unwrap_or_default() {
            (None, partition_count @ 1..) => partition_count,
            (Some(Code::UnknownTopicOrPartition), _) => return reject("the topic does not exist in Kafka: create it"),
            (Some(code @ (Code::TopicAuthorizationFailed | Code::InvalidTopic)), _) => {
                return reject(&format!("Kafka rejected the topic: {code}"));
            }
            (code, _) => {
                let cause = format!("topic {name} is not ready: {}", code.unwrap_or(Code::LeaderNotAvailable));
                return Err(SinkError::Unavailable { cause, remedy: "check its partitions' leaders" });
            }
        };
        let config = self.fetch_config(ResourceSpecifier::Topic(name)).await;
        let limit = get_config_value(config.as_ref(), "max.message.bytes").and_then(|bytes| bytes.parse().ok());
        let estimated_limit = self.topics.get(name).map_or(DEFAULT_MAX_MESSAGE_BYTES, |topic| topic.estimated_limit);
        let info = TopicInfo {
            partition_count,
            max_message_bytes: limit.unwrap_or(estimated_limit),
            is_limit_known: limit.is_some(),
            is_compacted: get_config_value(config.as_ref(), "cleanup.policy")
                .is_some_and(|policy| policy.contains("compact")),
        };
        Ok(TopicState::Available { info, is_fresh: true })
    }

    async fn fetch_metadata(&self, topic: Option<String>) -> Result<Metadata, SinkError> {
        let client = self.client.clone();
        let fetch =
            tokio::task::spawn_blocking(move || client.client().fetch_metadata(topic.as_deref(), METADATA_TIMEOUT));
        let to_error = |cause: String| SinkError::Unavailable {
            cause: self.last_error.get().unwrap_or(cause),
            remedy: "check the address, and the security.*, ssl.* and sasl.* properties",
        };
        fetch.await.map_err(|error| to_error(error.to_string()))?.map_err(|error| to_error(error.to_string()))
    }

    async fn fetch_config(&self, resource: ResourceSpecifier<'_>) -> Option<ConfigResource> {
        let lock_failed_at = || self.config_failed_at.lock().expect("no panic under this lock");
        if lock_failed_at().is_some_and(|failed_at| failed_at.elapsed() < CONFIG_RETRY_INTERVAL) {
            return None;
        }
        let options = AdminOptions::new().request_timeout(Some(METADATA_TIMEOUT));
        let described = self.admin.describe_configs(&[resource], &options).await;
        *lock_failed_at() = described.is_err().then(Instant::now);
        described.ok()?.pop()?.ok()
    }
}

fn get_config_value<'a>(config: Option<&'a ConfigResource>, name: &str) -> Option<&'a str> {
    config?.get(name)?.value.as_deref()
}
