//! A consumer of either broker, which reads from the beginning and reconnects after restarts.

mod kafka;
mod message;
mod rabbitmq;

pub use message::Message;

use crate::broker::Broker;
use crate::wait::wait_until;
use anyhow::{Context, Result, anyhow};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Consumes on its own thread until dropped. Its topics must exist.
pub struct Consumer {
    messages: Arc<Mutex<Vec<Message>>>,
    received_count: Arc<AtomicU64>,
    /// Asks the thread to read to the end, and to reply once it has handled the last message.
    end_requests: mpsc::UnboundedSender<oneshot::Sender<Result<()>>>,
    _stop: DropGuard,
}

impl Consumer {
    /// Keeps every message, for [`get_messages`](Self::get_messages).
    pub async fn collect(broker: &Broker, topics: &[&str]) -> Result<Self> {
        Self::start(broker, topics, Some).await
    }

    /// Passes each message to `filter_message`, and keeps those that it returns.
    pub async fn start(
        broker: &Broker,
        topics: &[&str],
        mut filter_message: impl FnMut(Message) -> Option<Message> + Send + 'static,
    ) -> Result<Self> {
        let (messages, received_count) = (Arc::new(Mutex::new(Vec::new())), Arc::new(AtomicU64::new(0)));
        let handle_message = {
            let (messages, received_count) = (messages.clone(), received_count.clone());
            move |message| {
                if let Some(message) = filter_message(message) {
                    messages.lock().expect("mutex is not poisoned").push(message);
                }
                received_count.fetch_add(1, Ordering::Relaxed);
            }
        };
        let (end_requests, receiver) = mpsc::unbounded_channel();
        let stop = CancellationToken::new();
        match broker {
            Broker::Kafka(bootstrap) => kafka::spawn_consumer(bootstrap, topics, handle_message, receiver, &stop)?,
            Broker::RabbitMq(url) => rabbitmq::spawn_consumer(url, topics, handle_message, receiver, &stop)?,
        }
        Ok(Self { messages, received_count, end_requests, _stop: stop.drop_guard() })
    }

    /// The messages kept so far, in the order received.
    pub fn get_messages(&self) -> Vec<Message> {
        self.messages.lock().expect("mutex is not poisoned").clone()
    }

    /// Waits until at least `count` messages are kept, and returns all of them.
    pub async fn wait_for_messages(&self, count: usize, timeout: Duration) -> Result<Vec<Message>> {
        let has_enough = async || Ok(self.messages.lock().expect("mutex is not poisoned").len() >= count);
        wait_until(&format!("{count} messages"), timeout, has_enough).await?;
        Ok(self.get_messages())
    }

    /// Waits until every message that the broker holds now has been handled: up to the end offsets on
    /// Kafka, and until the queues are empty on RabbitMQ. Fails after `stall_timeout` without a message.
    pub async fn read_to_end(&self, stall_timeout: Duration) -> Result<()> {
        let mut last_error = None;
        let read = async {
            loop {
                let (reply, response) = oneshot::channel();
                self.end_requests.send(reply).ok().context("consumer thread has exited")?;
                match response.await.context("consumer lost its connection").flatten() {
                    Ok(()) => return Ok(()),
                    Err(error) => last_error = Some(error),
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        };
        tokio::select! {
            result = read => result,
            () = self.wait_for_stall(stall_timeout) => Err(last_error
                .unwrap_or_else(|| anyhow!("no message received"))
                .context(format!("consumer did not reach the end of its topics: stall_timeout={stall_timeout:?}"))),
        }
    }

    async fn wait_for_stall(&self, stall_timeout: Duration) {
        loop {
            let count = self.received_count.load(Ordering::Relaxed);
            tokio::time::sleep(stall_timeout).await;
            if self.received_count.load(Ordering::Relaxed) == count {
                return;
            }
        }
    }
}
