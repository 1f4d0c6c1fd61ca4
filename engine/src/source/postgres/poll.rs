//! The hot path: reading the log, and finding who can still fill its gaps.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use sqlx::{PgConnection, Row};
use tokio::sync::Mutex;

use super::Address;
use super::connection::{Connection, QUERY_TIMEOUT, TransactionKind};
use super::decode::{decode_row, unpack_events};
use super::error::{Error, Result};
use crate::core::event::{PartitionId, Position};
use crate::core::messages::Lease;
use crate::core::partition_reader::PartitionRead;
use crate::core::read_scheduler::{GapRequest, GapResponse, PollRequest, PollResponse};
use crate::core::snapshot::{ServerEpoch, Snapshot, Xid};
use crate::source::LogReader;

/// Long enough for the largest event on a slow link.
const POLL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct PostgresReader {
    poll_connection: Mutex<Connection>,
    gap_connection: Arc<Mutex<Connection>>,
}

impl PostgresReader {
    pub(super) fn new(address: Address, gap_connection: Arc<Mutex<Connection>>) -> Self {
        Self { poll_connection: Mutex::new(Connection::new(address)), gap_connection }
    }
}

impl LogReader for PostgresReader {
    type Error = Error;

    async fn poll_log(&self, request: &PollRequest) -> Result<PollResponse> {
        let mut connection = self.poll_connection.lock().await;
        let is_new_session = !connection.is_connected();
        let poll = async |database: &mut PgConnection| {
            if is_new_session {
                // glibc returns memory to the kernel until it has freed one large block. Faulting it in
                // again for every read would more than double the backend's CPU.
                sqlx::raw_sql("SELECT pg_catalog.octet_length(pg_catalog.repeat('x', 8000000))")
                    .execute(&mut *database)
                    .await?;
            }
            read_log(database, request).await
        };
        connection.run_transaction(TransactionKind::SingleCall, POLL_TIMEOUT, poll).await
    }

    async fn find_gap_writers(&self, request: &GapRequest) -> Result<GapResponse> {
        let find_writers = async |database: &mut PgConnection| {
            let writers = sqlx::query_as(
                "SELECT coalesce(array_agg(substr(sequence_name, 10)::integer ORDER BY xid), '{}'),
                        coalesce(array_agg(xid ORDER BY xid), '{}'), (TABLE outbox.server_epoch)
                 FROM outbox.get_sequence_holders() WHERE starts_with(sequence_name, 'position_')",
            );
            let (partitions, xids, server_epoch): (Vec<PartitionId>, Vec<i64>, Option<ServerEpoch>) =
                writers.fetch_one(database).await?;
            let mut response = GapResponse::new();
            for (partition, xid) in partitions.into_iter().zip(xids) {
                response.entry(partition).or_default().push(xid as Xid);
            }
            if server_epoch == Some(request.server_epoch) { Ok(response) } else { Err(Error::ServerEpochChanged) }
        };
        self.gap_connection.lock().await.run_transaction(TransactionKind::Routine, QUERY_TIMEOUT, find_writers).await
    }

    fn disconnect(&self) {
        if let Ok(mut connection) = self.poll_connection.try_lock() {
            connection.disconnect();
        }
    }
}

/// `outbox.define_poll` explains the arguments and the rows.
async fn read_log(database: &mut PgConnection, request: &PollRequest) -> Result<PollResponse> {
    let all_ranges = || request.ranges.iter().flat_map(|(_, ranges)| ranges);
    let range_ends = request.ranges.iter().scan(0, |end, (_, ranges)| {
        *end += ranges.len() as i32;
        Some(*end)
    });
    let mut rows = sqlx::query(
        "SELECT * FROM outbox.poll($1, $2, $3, $4, $5, $6, $7, $8)
         WHERE pg_catalog.pg_current_snapshot()::pg_catalog.text OPERATOR(pg_catalog.<>) $9",
    )
    .bind(request.server_epoch)
    .bind(request.blocking_xids.iter().map(Xid::to_string).collect::<Vec<_>>())
    .bind(request.ranges.iter().map(|(lease, _)| lease.partition).collect::<Vec<_>>())
    .bind(range_ends.collect::<Vec<_>>())
    .bind(all_ranges().map(|range| range.start).collect::<Vec<_>>())
    .bind(all_ranges().map(|range| range.end).collect::<Vec<_>>())
    .bind(request.pack_count as i32)
    .bind(request.max_bytes as i64)
    .bind(request.previous_snapshot.as_ref().map(Snapshot::to_string).unwrap_or_default())
    .fetch(database);

    // A partition without new events gets no row.
    let to_empty_read = |(_, ranges): &(Lease, Vec<Range<Position>>)| PartitionRead {
        events: Vec::new(),
        last_position: ranges[0].start - 1,
        is_complete: true,
    };
    let (mut events, mut reads, mut snapshot) = (Vec::new(), Vec::new(), request.previous_snapshot.clone());
    while let Some(row) = rows.try_next().await? {
        let unanswered = request.ranges.iter().skip(reads.len());
        if let Some(partition) = row.try_get::<Option<PartitionId>, _>("partition")? {
            reads.extend(unanswered.take_while(|(lease, _)| lease.partition != partition).map(to_empty_read));
            let events = match row.try_get("packed")? {
                Some(packed) => unpack_events(packed, &request.budget)?,
                None => std::mem::take(&mut events),
            };
            if !events.is_sorted_by_key(|event| event.position) {
                return Err(Error::Decode("events that are out of order"));
            }
            reads.push(PartitionRead {
                events,
                last_position: row.try_get("last_position")?,
                is_complete: row.try_get("is_complete")?,
            });
        } else if let Some(visited_count) = row.try_get::<Option<i32>, _>("visited_count")? {
            reads.extend(unanswered.take(visited_count as usize - reads.len()).map(to_empty_read));
            snapshot = Snapshot::parse(row.try_get::<Option<&str>, _>("snapshot")?.ok_or(Error::ServerEpochChanged)?);
        } else {
            events.push(decode_row(&row, &request.budget)?);
        }
    }
    Ok(PollResponse { snapshot: snapshot.ok_or(Error::Decode("a snapshot"))?, reads })
}
