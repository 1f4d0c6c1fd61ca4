//! A model of a broker that reorders, rejects and loses acknowledgements as much as a sink may.

use std::collections::{BTreeMap, BTreeSet};

use outbox_relay::core::batch::{Batch, BatchId, BatchResult};
use outbox_relay::core::delivery::{OrderedStreamId, RejectionScope, SendFailure, SendMode, SendResult};
use rand::RngExt;
use rand::rngs::SmallRng;

use crate::database::{Database, Serial, get_serial};

pub const DEAD_LETTER_TOPIC: &str = "dead";

pub type ProducerId = u64;

struct Message {
    producer: ProducerId,
    batch: BatchId,
    index: usize,
    serial: Serial,
    is_isolated: bool,
    is_dead_letter: bool,
    /// On a stream only the first message may be written, and its failure fails all behind it.
    stream: Option<OrderedStreamId>,
}

#[derive(Default)]
pub struct Broker {
    pub is_healthy: bool,
    pub has_topic_b: bool,
    pub delivered: BTreeSet<Serial>,
    /// Events that a replay has requested, and that have not arrived since.
    pub awaited_replays: BTreeSet<Serial>,
    pub duplicate_count: usize,
    pub dead_letter_count: usize,
    in_flight: Vec<Message>,
    streams: BTreeMap<ProducerId, OrderedStreamId>,
    results: BTreeMap<(ProducerId, u64), Vec<SendResult>>,
}

impl Broker {
    pub fn send_batch(&mut self, rng: &mut SmallRng, producer: ProducerId, batch: Batch<'_>) {
        let open_stream = *self.streams.entry(producer).or_insert(OrderedStreamId(rng.random()));
        let (id, results) = (batch.id, self.results.entry((producer, batch.id.0)).or_default());
        batch.send_events(|index, event, mode| {
            results.push(Err(SendFailure::Retry));
            let stream = (mode != SendMode::Isolated && rng.random_bool(0.8)).then_some(open_stream);
            if matches!(mode, SendMode::Pipelined(previous) if Some(previous) != stream) {
                return None;
            }
            let (is_isolated, is_dead_letter) = (mode == SendMode::Isolated, event.topic() == DEAD_LETTER_TOPIC);
            self.in_flight.push(Message {
                producer,
                batch: id,
                index,
                serial: get_serial(event),
                is_isolated,
                is_dead_letter,
                stream,
            });
            stream
        });
    }

    /// A purge cannot recall the messages that have left already.
    pub fn purge_producer(&mut self, rng: &mut SmallRng, producer: ProducerId) {
        self.streams.remove(&producer);
        let mut sent_count = rng.random_range(0..3_u32);
        self.in_flight.retain(|message| {
            message.producer != producer || sent_count.checked_sub(1).map(|rest| sent_count = rest).is_some()
        });
    }

    /// The result of a batch that has no message in flight.
    pub fn take_result(&mut self, producer: ProducerId) -> Option<BatchResult> {
        let is_finished = |&(_, id): &(ProducerId, u64), _: &mut _| {
            !self.in_flight.iter().any(|message| (message.producer, message.batch.0) == (producer, id))
        };
        let ((_, id), results) = self.results.extract_if((producer, 0)..(producer, u64::MAX), is_finished).next()?;
        Some(BatchResult { id: BatchId(id), results })
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn process_message(&mut self, rng: &mut SmallRng, database: &Database) {
        if self.is_idle() {
            return;
        }
        let chosen = rng.random_range(0..self.in_flight.len());
        let stream = self.in_flight[chosen].stream;
        let first = self.in_flight.iter().position(|message| stream.is_some() && message.stream == stream);
        let message = self.in_flight.remove(first.unwrap_or(chosen));
        let (is_written, result) = self.choose_outcome(rng, &message, database);
        if is_written {
            self.write_message(&message, database);
        } else if stream.is_some() {
            self.streams.retain(|_, open_stream| Some(*open_stream) != stream);
            self.in_flight.retain(|other| other.stream != stream);
        }
        self.results.get_mut(&(message.producer, message.batch.0)).unwrap()[message.index] = result;
    }

    fn choose_outcome(&self, rng: &mut SmallRng, message: &Message, database: &Database) -> (bool, SendResult) {
        let scope = match message.serial {
            _ if self.is_healthy || message.is_dead_letter => None,
            serial if database.rows[serial].event.topic() == "b" && !self.has_topic_b => Some(RejectionScope::Topic),
            serial => (serial % 23 == 3 && rng.random_bool(0.9)).then_some(RejectionScope::Event),
        };
        let mut has_fault = || !self.is_healthy && rng.random_bool(0.04);
        match scope {
            Some(scope) if message.is_isolated || scope == RejectionScope::Topic => {
                (false, Err(SendFailure::reject(scope, "no")))
            }
            Some(_) => (false, Err(SendFailure::Isolate)),
            None if !message.is_isolated && has_fault() => (false, Err(SendFailure::Isolate)),
            None if has_fault() => (false, Err(SendFailure::Retry)),
            None if has_fault() => (true, Err(SendFailure::Retry)),
            None => (true, Ok(())),
        }
    }

    fn write_message(&mut self, &Message { serial, is_dead_letter, .. }: &Message, database: &Database) {
        let row = &database.rows[serial];
        assert!(row.is_committed, "event {serial} is a phantom");
        for (earlier, other) in database.rows[..serial].iter().enumerate() {
            let is_overtaken = other.key == row.key && other.is_committed && !self.delivered.contains(&earlier);
            assert!(!is_overtaken, "event {serial} overtook event {earlier}");
        }
        self.duplicate_count += usize::from(!self.delivered.insert(serial));
        self.dead_letter_count += usize::from(is_dead_letter);
        self.awaited_replays.remove(&serial);
    }
}
