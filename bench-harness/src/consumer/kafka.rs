use super::message::Message;
use crate::broker::{create_kafka_config, fetch_end_offsets, list_partitions};
use anyhow::{Result, ensure};
use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer};
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

const POLL_TIMEOUT: Duration = Duration::from_millis(100);

/// While reading to the end, positions are compared after at most this many messages.
const POSITION_CHECK_INTERVAL: usize = 1000;

pub fn spawn_consumer(
    bootstrap: &str,
    topics: &[&str],
    mut handle_message: impl FnMut(Message) + Send + 'static,
    mut end_requests: mpsc::UnboundedReceiver<oneshot::Sender<Result<()>>>,
    stop: &CancellationToken,
) -> Result<()> {
    let client: BaseConsumer = create_kafka_config(bootstrap)
        .set("group.id", "outbox-bench")
        .set("enable.auto.commit", "false")
        .set("auto.offset.reset", "earliest")
        .set("fetch.wait.max.ms", "100")
        .set("fetch.queue.backoff.ms", "5")
        .set("fetch.error.backoff.ms", "50")
        .set("socket.nagle.disable", "true")
        .create()?;
    client.assign(&list_partitions(&client, topics, Offset::Offset(0))?)?;
    let stop = stop.clone();
    std::thread::spawn(move || {
        while !stop.is_cancelled() {
            poll_message(&client, &mut handle_message);
            if let Ok(reply) = end_requests.try_recv() {
                let result = read_to_end(&client, &mut handle_message, || reply.is_closed());
                let _ = reply.send(result);
            }
        }
    });
    Ok(())
}

/// Returns whether there was a message. The client recovers from errors by itself.
fn poll_message(client: &BaseConsumer, handle_message: &mut impl FnMut(Message)) -> bool {
    let Some(Ok(message)) = client.poll(POLL_TIMEOUT) else { return false };
    handle_message(Message::from_kafka(&message));
    true
}

/// Compares positions and not message offsets, because a transaction marker occupies an offset too.
fn read_to_end(
    client: &BaseConsumer,
    handle_message: &mut impl FnMut(Message),
    is_cancelled: impl Fn() -> bool,
) -> Result<()> {
    let mut remaining = fetch_end_offsets(client, &client.assignment()?)?;
    loop {
        let positions = client.position()?.to_topic_map();
        remaining.retain(|partition, end_offset| match positions.get(partition) {
            Some(Offset::Offset(position)) => position < end_offset,
            _ => *end_offset > 0,
        });
        if remaining.is_empty() {
            return Ok(());
        }
        ensure!(!is_cancelled(), "end offsets not reached: {remaining:?}");
        for _ in 0..POSITION_CHECK_INTERVAL {
            if !poll_message(client, handle_message) {
                break;
            }
        }
    }
}
