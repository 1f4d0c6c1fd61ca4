//! Publishes groups of events on one channel, and classifies RabbitMQ's responses.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::try_join_all;
use lapin::options::BasicPublishOptions;
use lapin::protocol::AMQPSoftError;
use lapin::{Channel, Connection};
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;

use super::connection::{AmqpError, RESPONSE_TIMEOUT, SharedConnection, check_not_blocked, get_close_reason};
use super::message::Message;
use super::settings::{RabbitMqSettings, RoutingKey};
use crate::core::delivery::{RejectionScope, SendFailure, SendResult};
use crate::core::event::Event;
use crate::sink::ack::AckHandle;

pub struct QueuedEvent {
    pub event: Event,
    /// In the batch of `ack`.
    pub index: usize,
    pub ack: AckHandle,
}

pub struct Publisher {
    shared: Arc<SharedConnection>,
    channel: Option<Channel>,
}

impl Publisher {
    pub fn new(shared: Arc<SharedConnection>) -> Self {
        Self { shared, channel: None }
    }

    pub async fn run(mut self, queue: Arc<Mutex<mpsc::UnboundedReceiver<QueuedEvent>>>, max_group_size: usize) {
        let mut group = Vec::new();
        while queue.lock().await.recv_many(&mut group, max_group_size).await > 0 {
            let results = self.publish_with_timeout(&group).await.unwrap_or_else(|error| {
                self.channel = None;
                self.shared.last_error.record(&error);
                vec![Err(classify_error(&error, group.len())); group.len()]
            });
            group.drain(..).zip(results).for_each(|(queued, result)| queued.ack.set_result(queued.index, result));
        }
    }

    async fn publish_with_timeout(&mut self, group: &[QueuedEvent]) -> Result<Vec<SendResult>, AmqpError> {
        let shared = self.shared.clone();
        let connection = shared.get_connection().await?;
        let mut publishing = pin!(self.publish_group(&connection, group));
        loop {
            if let Ok(results) = timeout(RESPONSE_TIMEOUT / 3, &mut publishing).await {
                return results;
            }
            // Sending again during an alarm would only add duplicates. Heartbeats still detect a dead connection.
            let Err(blocked) = check_not_blocked(&connection) else { break };
            shared.last_error.record(blocked);
        }
        timeout(RESPONSE_TIMEOUT * 2 / 3, publishing).await.unwrap_or(Err(AmqpError::Timeout))
    }

    /// lapin may attach a returned message to another message's confirm. So returns are matched by
    /// id, once the whole group is confirmed and all of them have arrived.
    async fn publish_group(
        &mut self,
        connection: &Connection,
        group: &[QueuedEvent],
    ) -> Result<Vec<SendResult>, AmqpError> {
        let channel = match self.channel.take().filter(|channel| channel.status().connected()) {
            Some(channel) => channel,
            None => self.shared.open_channel(connection).await?,
        };
        let RabbitMqSettings { exchange, routing_key, .. } = &self.shared.settings;
        let frame_max = connection.configuration().frame_max() as usize;
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let publish_event = async |event: &Event| match Message::new(event, *routing_key, frame_max) {
            Ok(Message { routing_key, properties }) => {
                let body = event.payload().unwrap_or_default();
                let confirm = channel.basic_publish(exchange.clone(), routing_key, options, body, properties).await?;
                Ok::<_, AmqpError>(Ok(confirm.await?))
            }
            Err(error) => Ok(Err(SendFailure::reject(RejectionScope::Event, error.to_string()))),
        };
        let mut publishes = Vec::with_capacity(group.len());
        for queued in group {
            publishes.push(publish_event(&queued.event));
        }

        let (mut results, mut returned) = (Vec::with_capacity(group.len()), Vec::new());
        for confirm in try_join_all(publishes).await? {
            results.push(confirm.and_then(|confirm| {
                let result = if confirm.is_ack() { Ok(()) } else { Err(SendFailure::Retry) };
                returned.extend(confirm.take_message());
                result
            }));
        }
        if results.contains(&Err(SendFailure::Retry)) {
            self.shared
                .last_error
                .record("RabbitMQ did not accept a message: a queue may be full, or without a leader");
        }
        returned.extend(channel.wait_for_confirms().await?);
        let returned_ids: HashSet<uuid::Uuid> = returned
            .iter()
            .filter_map(|message| message.properties.message_id().as_ref()?.as_str().parse().ok())
            .collect();
        let scope = if *routing_key == RoutingKey::Topic { RejectionScope::Topic } else { RejectionScope::Event };
        for (result, _) in results.iter_mut().zip(group).filter(|(_, queued)| returned_ids.contains(&queued.event.id)) {
            *result = Err(SendFailure::reject(
                scope,
                format!("no queue is bound to the exchange {exchange} for it: bind one"),
            ));
        }
        self.channel = Some(channel);
        Ok(results)
    }
}

/// A closed channel fails its whole group, so only an event that was sent by itself can be the known cause.
fn classify_error(error: &AmqpError, group_size: usize) -> SendFailure {
    let AmqpError::Protocol(cause) = error else { return SendFailure::Retry };
    let scope = match get_close_reason(cause) {
        Some(AMQPSoftError::PRECONDITIONFAILED | AMQPSoftError::CONTENTTOOLARGE) => RejectionScope::Event,
        Some(AMQPSoftError::ACCESSREFUSED) => RejectionScope::Topic,
        _ => return SendFailure::Retry,
    };
    if group_size == 1 { SendFailure::reject(scope, error.to_string()) } else { SendFailure::Isolate }
}
