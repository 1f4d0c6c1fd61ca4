use super::message::Message;
use crate::broker::open_amqp_channel;
use anyhow::{Context, Result};
use futures_util::StreamExt;
use lapin::Channel;
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

const PREFETCH_COUNT: u16 = 2000;
const ACK_BATCH_SIZE: usize = 500;
const RECONNECT_DELAY: Duration = Duration::from_millis(100);

pub fn spawn_consumer(
    url: &str,
    queues: &[&str],
    handle_message: impl FnMut(Message) + Send + 'static,
    end_requests: mpsc::UnboundedReceiver<oneshot::Sender<Result<()>>>,
    stop: &CancellationToken,
) -> Result<()> {
    let queues = queues.iter().map(|queue| queue.to_string()).collect();
    let mut consumer = QueueConsumer { url: url.to_owned(), queues, handle_message, end_requests };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let task = stop.clone().run_until_cancelled_owned(async move {
        loop {
            // If the error persists, the audit reports the unread events as lost.
            let _ = consumer.consume_queues().await;
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
    });
    std::thread::spawn(move || runtime.block_on(task));
    Ok(())
}

struct QueueConsumer<F> {
    url: String,
    queues: Vec<String>,
    handle_message: F,
    end_requests: mpsc::UnboundedReceiver<oneshot::Sender<Result<()>>>,
}

impl<F: FnMut(Message)> QueueConsumer<F> {
    async fn consume_queues(&mut self) -> Result<()> {
        let (_connection, channel) = open_amqp_channel(&self.url).await?;
        channel.basic_qos(PREFETCH_COUNT, Default::default()).await?;
        loop {
            let reply = self.consume_until_end_request(&channel).await?;
            let _ = reply.send(self.get_remaining_messages(&channel).await);
        }
    }

    /// A queue's depth omits prefetched messages, so the subscriptions are cancelled and drained
    /// before a queue can count as empty.
    async fn consume_until_end_request(&mut self, channel: &Channel) -> Result<oneshot::Sender<Result<()>>> {
        let mut subscriptions = Vec::new();
        for queue in &self.queues {
            let queue = queue.as_str().into();
            subscriptions.push(channel.basic_consume(queue, "".into(), Default::default(), Default::default()).await?);
        }
        let tags: Vec<_> = subscriptions.iter().map(lapin::Consumer::tag).collect();
        let mut batches = futures_util::stream::select_all(subscriptions).ready_chunks(ACK_BATCH_SIZE);
        let reply = loop {
            tokio::select! {
                batch = batches.next() => self.handle_batch(channel, batch.context("subscription ended")?).await?,
                Some(reply) = self.end_requests.recv() => break reply,
            }
        };
        for tag in tags {
            channel.basic_cancel(tag, Default::default()).await?;
        }
        while let Some(batch) = batches.next().await {
            self.handle_batch(channel, batch).await?;
        }
        Ok(reply)
    }

    async fn get_remaining_messages(&mut self, channel: &Channel) -> Result<()> {
        for queue in self.queues.clone() {
            while let Some(message) = channel.basic_get(queue.as_str().into(), Default::default()).await? {
                self.handle_batch(channel, vec![Ok(message.delivery)]).await?;
            }
        }
        Ok(())
    }

    async fn handle_batch(&mut self, channel: &Channel, batch: Vec<lapin::Result<Delivery>>) -> Result<()> {
        // A multiple acknowledgement covers all lower tags, which may belong to unread messages of another queue.
        let multiple = self.queues.len() == 1;
        let last_index = batch.len() - 1;
        for (index, delivery) in batch.into_iter().enumerate() {
            let mut delivery = delivery?;
            (self.handle_message)(Message::from_amqp(&mut delivery));
            if !multiple || index == last_index {
                channel.basic_ack(delivery.delivery_tag, BasicAckOptions { multiple }).await?;
            }
        }
        Ok(())
    }
}
