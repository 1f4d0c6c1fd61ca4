//! Which positions of a partition are still to be read.
//!
//! "Everything above the last one seen" would skip a lower position that commits later, so the
//! cursor is a set. A position that was allocated but is not visible stays in it as a gap. A gap is
//! closed by proof, never by a timer: once every transaction that could fill it has ended, the
//! next read is final.

use std::ops::Range;

use rangemap::RangeSet;

use super::event::Position;
use super::snapshot::{Snapshot, Xid};

pub type Positions = RangeSet<Position>;

/// The end of an unbounded range.
pub const END: Position = Position::MAX;

/// Past this many gaps, deferred ones are merged. The events between them are then sent again.
const MAX_GAP_COUNT: usize = 65_536;

/// Only `blocking_xids` can fill the gaps in `span`.
#[derive(Debug)]
struct PendingGap {
    span: Range<Position>,
    blocking_xids: Vec<Xid>,
    /// `span` was read while all `blocking_xids` were running. Reads skip it until one ends.
    is_deferred: bool,
}

#[derive(Debug)]
pub struct Cursor {
    unread: Positions,
    /// All positions below this were allocated. Unread ones among them are gaps.
    high_watermark: Position,
    /// In order of position.
    pending_gaps: Vec<PendingGap>,
}

/// A cursor as the database stores it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub pending: Positions,
    /// The span over which ranges were merged. That is always safe: it only causes duplicates.
    pub coalesced_ranges: Positions,
}

impl Cursor {
    pub fn new(pending: Positions) -> Self {
        let high_watermark = pending.last().map_or(1, |tail| tail.start);
        Self { unread: pending, high_watermark, pending_gaps: Vec::new() }
    }

    pub fn unread(&self) -> &Positions {
        &self.unread
    }

    pub fn last_allocated_position(&self) -> Position {
        self.high_watermark - 1
    }

    /// The ranges that a read must cover, in order. It may cover any prefix of them.
    pub fn get_ranges_to_read(&self, max_count: usize) -> Vec<Range<Position>> {
        let deferred: Positions = self.get_deferred_gaps().map(|gap| gap.span.clone()).collect();
        deferred.gaps(&(1..END)).flat_map(|span| self.get_unread_in(span)).take(max_count).collect()
    }

    /// A read is void if one of these has ended in its snapshot, since it skipped their gaps.
    pub fn get_blocking_xids(&self) -> impl Iterator<Item = Xid> {
        self.get_deferred_gaps().flat_map(|gap| gap.blocking_xids.iter().copied())
    }

    /// Makes reads cover the deferred gaps of transactions that have ended.
    pub fn resume_gaps(&mut self, snapshot: &Snapshot) {
        for gap in &mut self.pending_gaps {
            gap.is_deferred &= !gap.blocking_xids.iter().any(|&xid| snapshot.has_ended(xid));
        }
    }

    /// Whether the next read will close or defer a gap.
    pub fn has_gap_to_check(&self) -> bool {
        self.pending_gaps.iter().any(|gap| !gap.is_deferred)
    }

    /// Removes `run` if all its positions are unread, and returns whether they were.
    pub fn mark_read(&mut self, run: Range<Position>) -> bool {
        let is_unread = self.unread.get(&run.start).is_some_and(|unread| run.end <= unread.end);
        if is_unread {
            self.high_watermark = self.high_watermark.max(run.end);
            self.unread.remove(run);
        }
        is_unread
    }

    /// The gaps whose writers are not known yet.
    pub fn get_new_gaps(&self) -> impl Iterator<Item = Range<Position>> {
        self.get_unread_in(self.get_pending_gaps_end()..self.high_watermark)
    }

    /// Records who can fill the new gaps up to `last_position`. `blocking_xids` held the partition's
    /// sequence at some time after `last_position` was allocated. No read may be under way.
    pub fn set_gap_writers(&mut self, last_position: Position, blocking_xids: Vec<Xid>) {
        let span = self.get_pending_gaps_end()..last_position + 1;
        self.push_gap(PendingGap { span, blocking_xids, is_deferred: false });
    }

    /// Records that a read under `snapshot` returned every requested event below `end`, and that all
    /// positions below `end` were allocated.
    pub fn finish_read(&mut self, end: Position, snapshot: &Snapshot) {
        self.high_watermark = self.high_watermark.max(end);
        for mut gap in std::mem::take(&mut self.pending_gaps) {
            if !gap.is_deferred && gap.span.start < end {
                let span = gap.span.start..gap.span.end.min(end);
                gap.span.start = span.end;
                let blocking_xids: Vec<_> =
                    gap.blocking_xids.iter().copied().filter(|&xid| !snapshot.has_ended(xid)).collect();
                if blocking_xids.is_empty() {
                    self.unread.remove(span);
                } else {
                    self.push_gap(PendingGap { span, blocking_xids, is_deferred: true });
                }
            }
            self.push_gap(gap);
        }
        if self.unread.len() > MAX_GAP_COUNT {
            self.merge_deferred_gaps();
        }
    }

    /// `unacked_positions` were read but are not delivered yet. The cost follows `max_range_count`,
    /// however many gaps there are.
    pub fn get_checkpoint(&self, mut unacked_positions: Vec<Position>, max_range_count: usize) -> Checkpoint {
        let half = max_range_count.div_ceil(2);
        let outer_ranges = self.unread.iter().take(half).chain(self.unread.iter().rev().take(half));
        let mut pending: Positions = outer_ranges.cloned().collect();
        let mut coalesced_ranges: Positions = get_inner_span(&self.unread, half).into_iter().collect();
        pending.extend(coalesced_ranges.iter().cloned());
        unacked_positions.sort_unstable();
        pending.extend(unacked_positions.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1));
        if let Some(span) = get_inner_span(&pending, half) {
            pending.insert(span.clone());
            coalesced_ranges.insert(span);
        }
        Checkpoint { pending, coalesced_ranges }
    }

    fn get_deferred_gaps(&self) -> impl Iterator<Item = &PendingGap> {
        self.pending_gaps.iter().filter(|gap| gap.is_deferred)
    }

    fn get_pending_gaps_end(&self) -> Position {
        self.pending_gaps.last().map_or(1, |gap| gap.span.end)
    }

    fn get_unread_in(&self, span: Range<Position>) -> impl Iterator<Item = Range<Position>> + use<'_> {
        let ranges = (!span.is_empty()).then(|| self.unread.overlapping(span.clone()));
        ranges.into_iter().flatten().map(move |range| range.start.max(span.start)..range.end.min(span.end))
    }

    /// Appends `gap` if it has unread positions. Deferred neighbours with the same writers become one.
    fn push_gap(&mut self, gap: PendingGap) {
        if self.get_unread_in(gap.span.clone()).next().is_none() {
            return;
        }
        match self.pending_gaps.last_mut() {
            Some(last) if last.is_deferred && gap.is_deferred && last.blocking_xids == gap.blocking_xids => {
                last.span.end = gap.span.end;
            }
            _ => self.pending_gaps.push(gap),
        }
    }

    fn merge_deferred_gaps(&mut self) {
        for gap in self.pending_gaps.iter().filter(|gap| gap.is_deferred) {
            let first = self.get_unread_in(gap.span.clone()).next();
            self.unread.extend(first.map(|range| range.start..gap.span.end));
        }
    }
}

/// The span of all ranges but the first and the last `outer_count`.
fn get_inner_span(set: &Positions, outer_count: usize) -> Option<Range<Position>> {
    let (first, last) = (set.iter().nth(outer_count)?, set.iter().nth_back(outer_count)?);
    (first.start < last.end).then_some(first.start..last.end)
}
