//! Keeps a WAL stream open while the coordinator asks for one. Dropping a stream loses nothing,
//! since the table has all its events.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{broadcast, watch};

use super::metrics::count_error;
use crate::core::coordinator::StreamPause;
use crate::core::pipeline::StreamedRow;
use crate::core::retry_policy::RESTART_BACKOFF;
use crate::core::snapshot::ServerEpoch;
use crate::source::postgres::Address;
use crate::source::postgres::wal::{StreamError, WalStream};

/// A pipeline that falls further behind misses messages, and reads the table instead.
pub const STREAM_CHANNEL_CAPACITY: usize = 64;

/// Every pipeline gets all rows and keeps its own, so none is lost when a partition moves.
#[derive(Clone)]
pub enum StreamMessage {
    Rows(ServerEpoch, Arc<[StreamedRow]>),
    Interrupted,
}

/// Which reader is in use, and why.
#[derive(Clone, Default, PartialEq, Eq)]
pub enum ReaderState {
    #[default]
    Table,
    Fallback {
        reason: String,
    },
    Streaming {
        has_synchronous_standby: bool,
    },
}

impl ReaderState {
    pub fn is_streaming(&self) -> bool {
        matches!(self, Self::Streaming { .. })
    }
}

impl fmt::Display for ReaderState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Table => f.write_str("table"),
            Self::Fallback { reason } => write!(f, "table ({reason})"),
            Self::Streaming { has_synchronous_standby: false } => f.write_str("wal"),
            Self::Streaming { .. } => f.write_str("wal, confirmed by the table (a standby is synchronous)"),
        }
    }
}

#[derive(Clone)]
pub struct StreamChannels {
    pub target: watch::Receiver<Result<ServerEpoch, StreamPause>>,
    pub messages: broadcast::Sender<StreamMessage>,
    pub state: watch::Sender<ReaderState>,
}

impl StreamChannels {
    /// Returns whether the reason is new.
    fn fall_back(&self, reason: impl ToString) -> bool {
        let reason = reason.to_string();
        // No pipeline may be subscribed.
        let _ = self.messages.send(StreamMessage::Interrupted);
        if self.state.borrow().is_streaming() {
            tracing::info!(reason, "back to reading the table");
        }
        let state = ReaderState::Fallback { reason };
        self.state.send_replace(state.clone()) != state
    }
}

/// After a panic, pipelines must not wait for the restart.
impl Drop for StreamChannels {
    fn drop(&mut self) {
        self.fall_back("the stream is stopped");
    }
}

pub async fn run_stream(address: Address, wal_limit: u64, channels: StreamChannels) -> Infallible {
    let (mut targets, mut backoff) = (channels.target.clone(), RESTART_BACKOFF);
    channels.fall_back("the stream is starting");
    loop {
        let target = *targets.borrow_and_update();
        let follow_target = async {
            let server_epoch = match target {
                Ok(server_epoch) => server_epoch,
                Err(pause) => {
                    channels.fall_back(pause);
                    return std::future::pending().await;
                }
            };
            let started_at = Instant::now();
            let Err(error) = forward_rows(&address, server_epoch, wal_limit, &channels).await;
            count_error("wal");
            if channels.fall_back(&error) {
                tracing::warn!(reason = %error, "the WAL cannot be streamed, so the table is read");
            }
            tokio::time::sleep(backoff.next_restart_delay(started_at.elapsed())).await;
        };
        tokio::select! {
            () = follow_target => {}
            Ok(()) = targets.changed() => {
                let reason = targets.borrow().map_or_else(|pause| pause.to_string(), |_| "the stream is starting".into());
                channels.fall_back(reason);
            }
        }
    }
}

async fn forward_rows(
    address: &Address,
    server_epoch: ServerEpoch,
    wal_limit: u64,
    channels: &StreamChannels,
) -> Result<Infallible, StreamError> {
    let mut stream = WalStream::open(address.clone(), server_epoch, wal_limit).await?;
    tracing::info!("streaming the WAL");
    channels.state.send_replace(ReaderState::Streaming { has_synchronous_standby: stream.has_synchronous_standby });
    let mut rows = Vec::new();
    loop {
        let _ = channels.messages.send(StreamMessage::Rows(server_epoch, rows.into()));
        rows = stream.read_rows().await?;
    }
}
