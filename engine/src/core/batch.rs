//! The unit in which events go to a producer, and their results come back.

use super::delivery::{OrderedStreamId, SendMode, SendResult};
use super::dispatcher::{Dispatcher, InFlightId};
use super::event::Event;
use super::messages::Lease;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchId(pub u64);

/// The events in flight of one batch, by lease, in the order in which they were sent.
pub(super) type BatchEntries = Vec<(Lease, Vec<InFlightId>)>;

/// All events of a pipeline that may be sent now. They are borrowed, so a batch copies nothing.
pub struct Batch<'a> {
    pub id: BatchId,
    /// The events come from a backlog, so large requests matter more than the next millisecond.
    pub is_backlog: bool,
    pub(super) dispatchers: Vec<(Lease, &'a mut Dispatcher)>,
    pub(super) entries: &'a mut BatchEntries,
}

impl Batch<'_> {
    /// Passes each event to `send`, with its index in the batch. `send` returns a stream if the
    /// event is sure to be accepted there, and only then does the batch include its key's next event.
    pub fn send_events(self, mut send: impl FnMut(usize, &Event, SendMode) -> Option<OrderedStreamId>) {
        let mut index = 0;
        for (lease, dispatcher) in self.dispatchers {
            let mut ids = Vec::new();
            dispatcher.dispatch_ready(|event, mode, id| {
                ids.push(id);
                index += 1;
                send(index - 1, event, mode)
            });
            self.entries.push((lease, ids));
        }
    }
}

/// Every batch gets exactly one.
#[derive(Debug)]
pub struct BatchResult {
    pub id: BatchId,
    /// By index. An event past the end counts as [`Retry`](super::delivery::SendFailure::Retry).
    pub results: Vec<SendResult>,
}
