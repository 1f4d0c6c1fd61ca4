//! JSON lines, for a first look without a broker.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::sync::mpsc;

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::DateTime;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::ack::AckHandle;
use super::contract::{Producer, Sink, SinkError};
use crate::core::batch::Batch;
use crate::core::delivery::OrderedStreamId;
use crate::core::event::Event;

/// Bounded by the memory budget, which its events are charged to.
type Queue = mpsc::Sender<(Vec<Event>, AckHandle)>;

pub struct StdoutSink {
    queue: Queue,
    /// Closed when the printing thread ends.
    error: watch::Receiver<Option<String>>,
}

struct StdoutProducer(Queue);

impl StdoutSink {
    pub fn open() -> Self {
        let ((queue, batches), (error_sender, error)) = (mpsc::channel(), watch::channel(None));
        // After an error the queue is closed, so nothing can overtake the event that failed.
        std::thread::spawn(move || {
            error_sender.send_replace(print_batches(&batches).err().map(|error| error.to_string()))
        });
        Self { queue, error }
    }
}

impl Sink for StdoutSink {
    fn open_producer(&self) -> Box<dyn Producer> {
        Box::new(StdoutProducer(self.queue.clone()))
    }

    fn run(&self) -> BoxFuture<'_, SinkError> {
        Box::pin(async {
            let _ = self.error.clone().wait_for(Option::is_some).await;
            SinkError::Stdout(self.get_last_error().unwrap_or("its thread panicked".into()))
        })
    }

    fn get_last_error(&self) -> Option<String> {
        self.error.borrow().clone()
    }

    fn check_connection(&self) -> BoxFuture<'_, Result<(), SinkError>> {
        Box::pin(async { Ok(()) })
    }

    fn describe(&self) -> BoxFuture<'_, Result<String, SinkError>> {
        Box::pin(async { Ok("events are printed as JSON lines".into()) })
    }
}

impl Producer for StdoutProducer {
    fn send_batch(&mut self, batch: Batch<'_>, ack: AckHandle) {
        let mut events = Vec::new();
        batch.send_events(|_, event, _| {
            events.push(event.clone());
            Some(OrderedStreamId(0))
        });
        let _ = self.0.send((events, ack));
    }

    fn purge_in_flight(&mut self) {}
}

fn print_batches(batches: &mpsc::Receiver<(Vec<Event>, AckHandle)>) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(1 << 16, io::stdout());
    for (events, ack) in batches {
        for event in &events {
            serde_json::to_writer(&mut output, &format_event(event)?)?;
            output.write_all(b"\n")?;
        }
        output.flush()?;
        (0..events.len()).for_each(|index| ack.set_result(index, Ok(())));
    }
    Ok(())
}

fn format_event(event: &Event) -> serde_json::Result<Value> {
    let mut line = json!({
        "id": event.id,
        "topic": event.topic(),
        "headers": event.parse_headers()?.into_iter().collect::<BTreeMap<_, _>>(),
        "created_at": DateTime::from_timestamp_micros(event.created_at),
    });
    for (name, bytes) in [("key", event.key()), ("payload", event.payload())] {
        match bytes.map(str::from_utf8).transpose() {
            Ok(text) => line[name] = json!(text),
            Err(_) => line[format!("{name}_base64")] = json!(bytes.map(|bytes| BASE64_STANDARD.encode(bytes))),
        }
    }
    Ok(line)
}
