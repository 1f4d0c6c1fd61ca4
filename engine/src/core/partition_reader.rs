//! Merges the table's and the WAL stream's events of one partition into one ordered sequence.

use std::ops::Range;

use super::cursor::{Cursor, END, Positions};
use super::event::{Event, Position};
use super::snapshot::Snapshot;

const MAX_CATCH_UP_RANGE_COUNT: usize = 1024;

/// Positions that were delivered once, and the filter for those to be sent again.
#[derive(Clone, Debug, Default)]
pub struct ReplayFilter {
    pub positions: Positions,
    pub topic: Option<String>,
    pub key: Option<Vec<u8>>,
}

impl ReplayFilter {
    pub fn excludes(&self, event: &Event) -> bool {
        self.positions.contains(&event.position)
            && (self.topic.as_ref().is_some_and(|topic| topic != event.topic())
                || self.key.as_deref().is_some_and(|key| Some(key) != event.key()))
    }
}

/// What one snapshot showed of the requested ranges.
#[derive(Debug)]
pub struct PartitionRead {
    /// In order of position.
    pub events: Vec<Event>,
    /// The sequence's last value, read after the snapshot was taken.
    pub last_position: Position,
    /// No limit cut `events` short.
    pub is_complete: bool,
}

#[derive(Debug)]
pub struct PartitionReader {
    pub cursor: Cursor,
    replay: ReplayFilter,
    /// The positions that the running stream will not deliver. Its events are in order only when
    /// none of these is unread, so until then they are left to the table as well.
    catch_up_ranges: Positions,
    /// `catch_up_ranges` has had all positions allocated before the stream began.
    has_joined_stream: bool,
    /// The last read left events out.
    has_backlog: bool,
}

impl PartitionReader {
    pub fn new(pending: Positions, replay: ReplayFilter) -> Self {
        let cursor = Cursor::new(pending);
        Self { cursor, replay, catch_up_ranges: Positions::new(), has_joined_stream: false, has_backlog: false }
    }

    /// Passes the new events of a read of `ranges` to `emit`. `is_streaming` says that the present
    /// stream was running before the read began.
    pub fn handle_read(
        &mut self,
        ranges: &[Range<Position>],
        read: PartitionRead,
        snapshot: &Snapshot,
        is_streaming: bool,
        mut emit: impl FnMut(Event),
    ) {
        let requested_end = ranges.last().map_or(END, |range| range.end);
        let end = match read.events.last() {
            Some(event) if !read.is_complete => event.position + 1,
            _ => requested_end.min(read.last_position + 1),
        };
        self.has_backlog = !read.is_complete || requested_end != END;
        // Most reads are one run of consecutive positions, which is marked at once.
        let is_consecutive = read.events.is_sorted_by(|a, b| a.position + 1 == b.position);
        let run = read.events.first().map(|first| first.position..first.position + read.events.len() as Position);
        let is_marked = is_consecutive && run.is_some_and(|run| self.cursor.mark_read(run));
        for event in read.events {
            if (is_marked || self.cursor.mark_read(event.position..event.position + 1)) && !self.replay.excludes(&event)
            {
                emit(event);
            }
        }
        self.cursor.finish_read(end, snapshot);
        if is_streaming && !self.has_joined_stream {
            self.has_joined_stream = true;
            self.catch_up_ranges.extend((read.last_position > 0).then_some(1..read.last_position + 1));
        }
        while let Some(range) = self.catch_up_ranges.first().filter(|range| !self.cursor.unread().overlaps(range)) {
            self.catch_up_ranges.remove(range.clone());
        }
    }

    /// Returns `event` if it is the next to be sent. Without `event`, `position` is left to the table.
    pub fn handle_streamed<'a>(&mut self, position: Position, event: Option<&'a Event>) -> Option<&'a Event> {
        if let Some(event) = event.filter(|_| self.is_following_stream()) {
            return (self.cursor.mark_read(position..position + 1) && !self.replay.excludes(event)).then_some(event);
        }
        if self.cursor.unread().contains(&position) {
            // Collapsing the ranges to 1..=position only extends polling.
            let start = if self.catch_up_ranges.len() < MAX_CATCH_UP_RANGE_COUNT { position } else { 1 };
            self.catch_up_ranges.insert(start..position + 1);
        }
        None
    }

    pub fn leave_stream(&mut self) {
        self.has_joined_stream = false;
        self.catch_up_ranges.clear();
    }

    pub fn has_joined_stream(&self) -> bool {
        self.has_joined_stream
    }

    pub fn is_following_stream(&self) -> bool {
        self.has_joined_stream && self.catch_up_ranges.is_empty()
    }

    pub fn has_backlog(&self) -> bool {
        self.has_backlog
    }
}
