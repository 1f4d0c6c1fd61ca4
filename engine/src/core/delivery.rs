//! How one event is sent, and its result: the types that a dispatcher and a producer share.

const MAX_REASON_CHARS: usize = 1000;

/// A path to the broker on which no event arrives unless all earlier ones did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OrderedStreamId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// No event of its key is in flight.
    First,
    /// No event of its key is in flight, and it needs a request of its own, so that a rejection is
    /// known to be its own.
    Isolated,
    /// Its key's previous event is in flight on this stream. It is sent there, or not at all.
    Pipelined(OrderedStreamId),
}

pub type SendResult = Result<(), SendFailure>;

/// Why an event was not delivered, named for what happens next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SendFailure {
    /// The event is not at fault: send it again.
    Retry,
    /// A request with several events was rejected: send it in [`SendMode::Isolated`].
    Isolate,
    /// The broker rejected this very event.
    Park(Box<Rejection>),
}

impl SendFailure {
    /// Takes any bytes as the reason, and makes them fit a `text` column.
    pub fn reject(scope: RejectionScope, reason: impl AsRef<[u8]>) -> Self {
        let text = String::from_utf8_lossy(reason.as_ref());
        let printable = text.chars().map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c });
        Self::Park(Box::new(Rejection { scope, reason: printable.take(MAX_REASON_CHARS).collect() }))
    }
}

/// What the broker rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RejectionScope {
    Event,
    Topic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub scope: RejectionScope,
    reason: Box<str>,
}

impl Rejection {
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_make_a_reason_that_fits_a_text_column() {
        let reason = [&b"nul \0 and \xff\xfe "[..], &[b'x'; 5000]].concat();
        let SendFailure::Park(rejection) = SendFailure::reject(RejectionScope::Event, reason) else { unreachable!() };
        assert!(rejection.reason().starts_with("nul \u{fffd} and \u{fffd}\u{fffd} x"));
        assert_eq!(rejection.reason().chars().count(), 1000);
    }
}
