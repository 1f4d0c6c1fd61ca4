//! What every sink provides.

use futures_util::future::BoxFuture;

use super::ack::AckHandle;
use crate::core::batch::Batch;

/// A destination, shared by all shards. It connects in the background: a broker that is down is no error.
pub trait Sink: Send + Sync {
    fn open_producer(&self) -> Box<dyn Producer>;

    /// Does the background work that producers depend on. Ends only if the sink will never take an
    /// event again. It is called again after a panic.
    fn run(&self) -> BoxFuture<'_, SinkError> {
        Box::pin(std::future::pending())
    }

    /// The broker's latest error, if that was recent.
    fn get_last_error(&self) -> Option<String>;

    fn check_connection(&self) -> BoxFuture<'_, Result<(), SinkError>>;

    /// Connects, and describes the broker and its limits.
    fn describe(&self) -> BoxFuture<'_, Result<String, SinkError>>;
}

/// One pipeline's path to the broker. Its failures and purges fail no other pipeline's events.
pub trait Producer: Send {
    /// Starts to send, and never waits for the broker. The results go to `ack`.
    fn send_batch(&mut self, batch: Batch<'_>, ack: AckHandle);

    /// Stops trying to send what it has, as far as that can be done.
    fn purge_in_flight(&mut self);
}

/// No message here quotes a URL or a property's value, because they may hold a password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SinkError {
    #[error("the sink is not valid: use kafka://HOST:PORT, amqp://…, amqps://… or stdout")]
    UnknownScheme,
    #[error("write the sink as {0}")]
    InvalidUrl(&'static str),
    /// One line per setting.
    #[error("{}", .0.join("\n"))]
    InvalidSettings(Vec<String>),
    #[error("{cause}: {remedy}")]
    Unavailable { cause: String, remedy: &'static str },
    #[error("cannot write to stdout: {0}")]
    Stdout(String),
}
