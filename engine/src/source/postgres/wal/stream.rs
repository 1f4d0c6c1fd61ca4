//! One logical replication stream from a temporary slot, which ends with its connection.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::connection::{ReplicationConnection, ReplicationError, ReplicationMessage};
use super::pgoutput::{Change, Decoder, MalformedMessage};
use crate::core::event::{Event, OVERHEAD_BYTES};
use crate::core::pipeline::StreamedRow;
use crate::core::snapshot::ServerEpoch;
use crate::source::postgres::diagnostics::{MissingPrerequisite, get_replication_info};
use crate::source::postgres::{self, Address, Connection, PUBLICATION};

/// Creating a slot waits for open transactions, and retains WAL meanwhile.
const SLOT_TIMEOUT: Duration = Duration::from_secs(5);

/// The relay's own heartbeats write WAL, so a live stream never waits this long for a message.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(5);

/// A stream without events returns no rows this often, which lets idle pipelines join it.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

const CONFIRM_INTERVAL: Duration = Duration::from_millis(250);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The table is faster than a stream that is this far behind the commits.
const MAX_DELAY_MICROS: i64 = 1_000_000;

/// Bounds the rows of one call. An event that is larger by itself is read from the table.
const MAX_ROWS_BYTES: usize = 64 << 10;

/// Why a stream did not start, or has ended.
#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    #[error(transparent)]
    Query(#[from] postgres::Error),
    #[error(transparent)]
    Prerequisite(#[from] MissingPrerequisite),
    #[error(transparent)]
    Malformed(#[from] MalformedMessage),
    #[error("PostgreSQL did not start the stream in time")]
    StartTimeout,
    #[error("an open transaction keeps the slot from being created")]
    SlotBlocked,
    #[error("the stream cannot start (it needs a direct connection and a free slot): {0}")]
    Start(ReplicationError),
    #[error("the stream reached another server")]
    OtherServer,
    #[error("the stream failed: {0}")]
    Connection(ReplicationError),
    #[error("the stream received nothing for {RECEIVE_TIMEOUT:?}")]
    ReceiveTimeout,
    #[error("the stream is more than {} ms behind the commits", MAX_DELAY_MICROS / 1000)]
    Delayed,
    #[error("synchronous_standby_names has changed")]
    StandbysChanged,
    #[error("the slot retained more WAL than --wal-limit")]
    WalLimit,
}

pub struct WalStream {
    connection: ReplicationConnection,
    decoder: Decoder,
    /// Completes with the reason why the stream must end.
    monitor: BoxFuture<'static, StreamError>,
    received_at: Instant,
    confirmed_at: Instant,
    committed_at: i64,
    /// Events are then only announced. The table shows each once the standby has it.
    pub has_synchronous_standby: bool,
}

impl WalStream {
    pub async fn open(address: Address, server_epoch: ServerEpoch, wal_limit: u64) -> Result<Self, StreamError> {
        let slot = format!("outbox_relay_{}", uuid::Uuid::new_v4().simple());
        let mut monitor_connection = Connection::new(address.clone());
        let info = get_replication_info(&mut monitor_connection, &slot).await?;
        info.check_prerequisites()?;
        let started = timeout(2 * SLOT_TIMEOUT, start_replication(&address, &slot, server_epoch)).await;
        let (has_synchronous_standby, now) = (info.has_synchronous_standby(), Instant::now());
        Ok(Self {
            connection: started.map_err(|_| StreamError::StartTimeout)??,
            decoder: Decoder::default(),
            monitor: monitor_slot(monitor_connection, slot, has_synchronous_standby, wal_limit).boxed(),
            received_at: now,
            confirmed_at: now,
            committed_at: 0,
            has_synchronous_standby,
        })
    }

    /// The rows that have arrived, in commit order. After an error or a cancellation some may be lost.
    pub async fn read_rows(&mut self) -> Result<Vec<StreamedRow>, StreamError> {
        let (mut rows, mut size_bytes) = (Vec::new(), 0);
        let mut idle = std::pin::pin!(tokio::time::sleep(IDLE_INTERVAL));
        while size_bytes < MAX_ROWS_BYTES {
            let message = tokio::select! {
                biased;
                error = &mut self.monitor => return Err(error),
                () = &mut idle => break,
                message = self.connection.next_message() => message.map_err(StreamError::Connection)?,
                () = std::future::ready(()), if !rows.is_empty() => break,
            };
            if let Some(row) = self.handle_message(message)? {
                size_bytes += row.event.as_ref().map_or(OVERHEAD_BYTES, Event::size_bytes);
                rows.push(row);
            }
        }
        if self.received_at.elapsed() > RECEIVE_TIMEOUT { Err(StreamError::ReceiveTimeout) } else { Ok(rows) }
    }

    fn handle_message(&mut self, message: ReplicationMessage) -> Result<Option<StreamedRow>, StreamError> {
        self.received_at = Instant::now();
        match message {
            ReplicationMessage::Keepalive { lsn, is_reply_requested } => self.confirm_lsn(lsn, is_reply_requested),
            ReplicationMessage::Data { lsn, sent_at, data } => match self.decoder.decode_message(&data)? {
                Change::Begin { committed_at } => self.committed_at = committed_at,
                Change::Insert(..) if sent_at.saturating_sub(self.committed_at) > MAX_DELAY_MICROS => {
                    return Err(StreamError::Delayed);
                }
                Change::Insert(partition, columns) => {
                    let is_sendable = !self.has_synchronous_standby && data.len() <= MAX_ROWS_BYTES;
                    let event = is_sendable.then(|| Event::from_shared_buffer(&data, columns));
                    return Ok(Some(StreamedRow { partition, position: columns.position, event }));
                }
                Change::Commit => self.confirm_lsn(lsn, false),
                Change::Other => {}
            },
        }
        Ok(None)
    }

    /// The cursor records what is delivered, so the slot can advance at once. Each confirmation
    /// wakes the server, so they are spaced out unless it requests one.
    fn confirm_lsn(&mut self, lsn: u64, is_requested: bool) {
        if is_requested || self.received_at - self.confirmed_at > CONFIRM_INTERVAL {
            self.confirmed_at = self.received_at;
            self.connection.confirm_lsn(lsn);
        }
    }
}

async fn start_replication(
    address: &Address,
    slot: &str,
    server_epoch: ServerEpoch,
) -> Result<ReplicationConnection, StreamError> {
    let classify_error = |error| match error {
        ReplicationError::Server { code, .. } if code == "55P03" => StreamError::SlotBlocked,
        error => StreamError::Start(error),
    };
    let mut connection = ReplicationConnection::connect(address).await.map_err(classify_error)?;
    let reached_epoch = connection.execute("TABLE outbox.server_epoch").await.map_err(classify_error)?;
    if reached_epoch != Some(server_epoch.to_string().into()) {
        return Err(StreamError::OtherServer);
    }
    for sql in [
        format!("SET lock_timeout = {}", SLOT_TIMEOUT.as_millis()),
        format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT"),
        format!(
            "START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names '{PUBLICATION}', binary 'true')"
        ),
    ] {
        connection.execute(&sql).await.map_err(classify_error)?;
    }
    Ok(connection)
}

async fn monitor_slot(
    mut connection: Connection,
    slot: String,
    has_synchronous_standby: bool,
    wal_limit: u64,
) -> StreamError {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let info = match get_replication_info(&mut connection, &slot).await {
            Ok(info) => info,
            Err(error) => return error.into(),
        };
        if let Err(missing) = info.check_prerequisites() {
            return missing.into();
        } else if info.has_synchronous_standby() != has_synchronous_standby {
            return StreamError::StandbysChanged;
        } else if info.retained_bytes.is_none_or(|bytes| bytes > wal_limit as i64) {
            return StreamError::WalLimit;
        }
    }
}
