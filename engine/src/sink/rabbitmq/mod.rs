//! The RabbitMQ sink: persistent, mandatory and confirmed.
//!
//! A nack does not stop later messages, so there is no ordered stream: a key has one event in
//! flight, and throughput comes from many keys.

mod connection;
mod message;
mod publisher;
mod settings;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;

use super::ack::AckHandle;
use super::contract::{Producer, Sink, SinkError};
use crate::core::batch::Batch;
use crate::core::delivery::SendMode;
use connection::SharedConnection;
use publisher::{Publisher, QueuedEvent};

pub use settings::{RabbitMqSettings, RoutingKey};

/// Each channel waits for the confirms of one group of messages, so several keep the broker busy.
const CHANNEL_COUNT: usize = 4;
const MAX_GROUP_SIZE: usize = 512;

pub struct RabbitMqSink(Arc<SharedConnection>);

/// The queues are bounded by the memory budget, which their events are charged to.
struct RabbitMqProducer {
    connection: Arc<SharedConnection>,
    grouped_queue: mpsc::UnboundedSender<QueuedEvent>,
    isolated_queue: mpsc::UnboundedSender<QueuedEvent>,
    publishers: JoinSet<()>,
}

impl RabbitMqSink {
    pub fn open(settings: &RabbitMqSettings) -> Self {
        Self(Arc::new(SharedConnection::new(settings.clone())))
    }
}

impl Sink for RabbitMqSink {
    fn open_producer(&self) -> Box<dyn Producer> {
        Box::new(RabbitMqProducer::start(self.0.clone()))
    }

    fn get_last_error(&self) -> Option<String> {
        self.0.last_error.get()
    }

    fn check_connection(&self) -> BoxFuture<'_, Result<(), SinkError>> {
        Box::pin(async { self.0.get_connection().await.map(drop) })
    }

    fn describe(&self) -> BoxFuture<'_, Result<String, SinkError>> {
        Box::pin(self.0.describe())
    }
}

impl RabbitMqProducer {
    fn start(connection: Arc<SharedConnection>) -> Self {
        let mut publishers = JoinSet::new();
        let [grouped_queue, isolated_queue] = [MAX_GROUP_SIZE, 1].map(|max_group_size| {
            let (sender, receiver) = mpsc::unbounded_channel();
            let receiver = Arc::new(Mutex::new(receiver));
            for _ in 0..CHANNEL_COUNT {
                publishers.spawn(Publisher::new(connection.clone()).run(receiver.clone(), max_group_size));
            }
            sender
        });
        Self { connection, grouped_queue, isolated_queue, publishers }
    }
}

impl Producer for RabbitMqProducer {
    fn send_batch(&mut self, batch: Batch<'_>, ack: AckHandle) {
        // A publisher ends only by a panic, which the pipeline's supervisor handles.
        if let Some(Err(error)) = self.publishers.try_join_next() {
            panic!("a RabbitMQ publisher failed: {error}");
        }
        batch.send_events(|index, event, mode| {
            let queue = if mode == SendMode::Isolated { &self.isolated_queue } else { &self.grouped_queue };
            let _ = queue.send(QueuedEvent { event: event.clone(), index, ack: ack.clone() });
            None
        });
    }

    fn purge_in_flight(&mut self) {
        *self = Self::start(self.connection.clone());
    }
}
