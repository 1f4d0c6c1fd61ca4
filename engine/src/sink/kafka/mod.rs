//! The Kafka sink.
//!
//! Most events go through idempotent, gapless clients, on which a key's events can follow each other
//! without waiting: one for live events, and one that lingers for backlogs. A rejection is fatal to
//! such a client and does not name the event at fault, so a third client sends the events of
//! that request one by one.

mod client;
mod metadata;
mod producer;
mod settings;

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::contract::{Producer, Sink, SinkError};
use metadata::MetadataCache;
use producer::KafkaProducer;

pub use client::build_headers;
pub use settings::KafkaSettings;

pub struct KafkaSink {
    settings: KafkaSettings,
    metadata: Arc<MetadataCache>,
}

impl KafkaSink {
    pub fn open(settings: &KafkaSettings) -> Result<Self, SinkError> {
        // Left to librdkafka, OpenSSL frees its state at exit, and threads that still use it crash.
        openssl::init();
        Ok(Self { settings: settings.clone(), metadata: Arc::new(MetadataCache::new(settings)?) })
    }
}

impl Sink for KafkaSink {
    fn open_producer(&self) -> Box<dyn Producer> {
        Box::new(KafkaProducer::new(self.settings.clone(), self.metadata.clone()))
    }

    fn run(&self) -> BoxFuture<'_, SinkError> {
        Box::pin(async { match self.metadata.refresh_topics().await {} })
    }

    fn get_last_error(&self) -> Option<String> {
        self.metadata.last_error.get()
    }

    fn check_connection(&self) -> BoxFuture<'_, Result<(), SinkError>> {
        Box::pin(async { self.metadata.fetch_broker_ids().await.map(drop) })
    }

    fn describe(&self) -> BoxFuture<'_, Result<String, SinkError>> {
        Box::pin(self.metadata.describe_cluster())
    }
}
