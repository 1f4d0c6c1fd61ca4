//! One librdkafka producer, and what its delivery reports mean.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Header, Message, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer as _, ProducerContext, PurgeConfig, ThreadedProducer};

use super::metadata::{ErrorContext, MetadataCache};
use super::settings::{ClientRole, KafkaSettings, to_settings_error};
use crate::core::delivery::{RejectionScope, SendFailure};
use crate::core::event::Event;
use crate::sink::ack::AckHandle;
use crate::sink::contract::SinkError;

/// How long a failed client may take to report which request was rejected. A purge would hide that.
const REPORT_TIMEOUT: Duration = Duration::from_millis(500);
const PURGE_TIMEOUT: Duration = Duration::from_secs(60);
const REPORT_INTERVAL: Duration = Duration::from_millis(2);

/// What the broker has acknowledged of one topic from one client.
pub struct AckHistory {
    /// A broker accepts any first sequence number from a producer. Until a partition has
    /// acknowledged one request, a later request can be written there without an earlier one.
    partitions: Vec<AtomicBool>,
    max_event_bytes: AtomicUsize,
}

impl AckHistory {
    pub fn new(partition_count: usize) -> Self {
        Self { partitions: (0..partition_count).map(|_| AtomicBool::new(false)).collect(), max_event_bytes: 0.into() }
    }

    /// Whether `partition` has acknowledged an event, and some partition one of `size_bytes` or more.
    pub fn covers(&self, partition: usize, size_bytes: usize) -> bool {
        self.partitions[partition].load(Relaxed) && size_bytes <= self.max_event_bytes.load(Relaxed)
    }

    fn record(&self, partition: usize, size_bytes: usize) {
        self.partitions.get(partition).inspect(|is_acked| is_acked.store(true, Relaxed));
        self.max_event_bytes.fetch_max(size_bytes, Relaxed);
    }
}

/// What travels with a message through librdkafka.
pub struct DeliveryOpaque {
    pub ack: AckHandle,
    pub index: usize,
    pub size_bytes: usize,
    /// Records the acknowledgement, if it would tell something new.
    pub history: Option<Arc<AckHistory>>,
}

pub struct Client {
    /// `None` only while it is dropped.
    producer: Option<ThreadedProducer<DeliveryContext>>,
}

struct DeliveryContext {
    role: ClientRole,
    errors: ErrorContext,
    metadata: Arc<MetadataCache>,
    is_failed: AtomicBool,
}

impl Client {
    pub fn new(settings: &KafkaSettings, role: ClientRole, metadata: Arc<MetadataCache>) -> Result<Self, SinkError> {
        let context = DeliveryContext {
            role,
            errors: ErrorContext(metadata.last_error.clone()),
            metadata,
            is_failed: false.into(),
        };
        let producer = settings.build_config(role).create_with_context(context).map_err(to_settings_error)?;
        Ok(Self { producer: Some(producer) })
    }

    /// After a failure, a key's later events could overtake the failed one. So the client takes no
    /// more events, and is replaced.
    pub fn is_failed(&self) -> bool {
        self.get_producer().context().is_failed.load(SeqCst)
    }

    pub fn purge(&self) {
        self.get_producer().purge(PurgeConfig::default().queue().inflight().non_blocking());
    }

    /// Returns whether the event was queued. Without `partition`, librdkafka chooses one.
    pub fn send_event(&self, event: &Event, partition: Option<usize>, opaque: DeliveryOpaque) -> bool {
        let headers = match build_headers(event) {
            Ok(headers) => headers,
            Err(error) => {
                let failure =
                    SendFailure::reject(RejectionScope::Event, format!("its headers are not readable: {error}"));
                opaque.ack.set_result(opaque.index, Err(failure));
                return false;
            }
        };
        let record = BaseRecord {
            topic: event.topic(),
            partition: partition.map(|partition| partition as i32),
            key: event.key(),
            payload: event.payload(),
            // Zero would mean "now".
            timestamp: Some((event.created_at / 1000).max(1)),
            headers: Some(headers),
            delivery_opaque: Box::new(opaque),
        };
        if self.is_failed() {
            return false;
        }
        let Err((error, record)) = self.get_producer().send(record) else { return true };
        self.get_producer().context().handle_failure(&error, record.topic, &record.delivery_opaque);
        false
    }

    fn get_producer(&self) -> &ThreadedProducer<DeliveryContext> {
        self.producer.as_ref().expect("it is not dropped yet")
    }
}

impl Drop for Client {
    /// Closing a producer blocks, and leaks the opaques of messages that it has not reported.
    fn drop(&mut self) {
        let Some(producer) = self.producer.take() else { return };
        std::thread::spawn(move || {
            // Counts attempts, not time, so that a suspended process cannot end a wait early.
            for timeout in [REPORT_TIMEOUT, PURGE_TIMEOUT] {
                let attempts = 0..timeout.as_millis() / REPORT_INTERVAL.as_millis();
                attempts
                    .take_while(|_| producer.in_flight_count() > 0)
                    .for_each(|_| std::thread::sleep(REPORT_INTERVAL));
                producer.purge(PurgeConfig::default().queue().inflight());
            }
        });
    }
}

/// An event's headers, led by its id.
pub fn build_headers(event: &Event) -> serde_json::Result<OwnedHeaders> {
    let (own_headers, mut id_buffer) = (event.parse_headers()?, uuid::Uuid::encode_buffer());
    let id = Header { key: "id", value: Some(&*event.id.hyphenated().encode_lower(&mut id_buffer)) };
    let headers = OwnedHeaders::new_with_capacity(1 + own_headers.len()).insert(id);
    Ok(own_headers
        .iter()
        .fold(headers, |headers, (key, value)| headers.insert(Header { key, value: value.as_deref() })))
}

/// `None` if neither the event nor its topic is at fault.
fn classify_error(code: Code) -> Option<RejectionScope> {
    match code {
        Code::MessageSizeTooLarge
        | Code::MessageBatchTooLarge
        | Code::InvalidMessageSize
        | Code::InvalidMessage
        | Code::InvalidRecord
        | Code::InvalidTimestamp
        | Code::PolicyViolation
        | Code::UnsupportedForMessageFormat => Some(RejectionScope::Event),
        Code::TopicAuthorizationFailed | Code::InvalidTopic => Some(RejectionScope::Topic),
        _ => None,
    }
}

impl DeliveryContext {
    fn handle_failure(&self, error: &KafkaError, topic: &str, opaque: &DeliveryOpaque) {
        let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
        let failure = match classify_error(code) {
            Some(scope) if self.role == ClientRole::Isolated => {
                let reason = format!("Kafka rejected it ({} bytes): {code}", opaque.size_bytes);
                return opaque.ack.set_result(opaque.index, Err(SendFailure::reject(scope, reason)));
            }
            // A rejection covers the whole request, and does not say which event caused it.
            Some(_) => SendFailure::Isolate,
            None => SendFailure::Retry,
        };
        // Before the dispatcher learns of the failure, so that nothing more is sent behind it.
        self.is_failed.store(true, SeqCst);
        if !matches!(code, Code::PurgeQueue | Code::PurgeInflight) {
            self.metadata
                .invalidate_topic(topic, matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge));
            if failure == SendFailure::Retry {
                self.errors.0.record(format_args!("topic={topic}, error={code}"));
            }
        }
        opaque.ack.set_result(opaque.index, Err(failure));
    }
}

impl ProducerContext for DeliveryContext {
    type DeliveryOpaque = Box<DeliveryOpaque>;

    fn delivery(&self, result: &DeliveryResult<'_>, opaque: Box<DeliveryOpaque>) {
        match result {
            // librdkafka presumes a request delivered when a later one is. The broker never said so.
            Ok(message) if message.offset() < 0 => {}
            Ok(message) => {
                opaque
                    .history
                    .as_ref()
                    .inspect(|history| history.record(message.partition() as usize, opaque.size_bytes));
                opaque.ack.set_result(opaque.index, Ok(()));
            }
            Err((error, message)) => self.handle_failure(error, message.topic(), &opaque),
        }
    }
}

impl ClientContext for DeliveryContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.errors.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() == Some(Code::Fatal) {
            self.is_failed.store(true, SeqCst);
        }
        self.errors.error(error, reason);
    }
}
