//! The cursor against a naive set of positions.

use std::collections::BTreeSet;

use outbox_relay::core::cursor::{Cursor, END, Positions};
use outbox_relay::core::snapshot::Snapshot;
use rand::RngExt;

const POSITION_LIMIT: i64 = 120;

fn get_positions_below_limit(set: &Positions) -> BTreeSet<i64> {
    set.iter().flat_map(|range| range.start..range.end.min(POSITION_LIMIT)).collect()
}

fn create_cursor() -> Cursor {
    Cursor::new(Positions::from_iter(Some(1..END)))
}

#[test]
fn the_cursor_agrees_with_a_naive_set() {
    crate::run_seeds(300, |mut rng| {
        let (mut cursor, mut naive, mut unacked) =
            (create_cursor(), (1..POSITION_LIMIT).collect::<BTreeSet<_>>(), Vec::new());
        for _ in 0..100 {
            let position = rng.random_range(1..POSITION_LIMIT);
            let is_new = cursor.mark_read(position..position + 1);
            assert_eq!(is_new, naive.remove(&position));
            unacked.extend((is_new && rng.random_bool(0.3)).then_some(position));
            if rng.random_bool(0.05) {
                let (last_position, end) =
                    (cursor.last_allocated_position(), rng.random_range(1..=cursor.last_allocated_position() + 1));
                cursor.set_gap_writers(last_position, Vec::new());
                cursor.finish_read(end, &Snapshot::default());
                naive.retain(|&position| position >= end);
            }
            assert_eq!(get_positions_below_limit(cursor.unread()), naive);
            assert_eq!(get_positions_below_limit(&cursor.get_ranges_to_read(usize::MAX).into_iter().collect()), naive);

            let pending: BTreeSet<_> = naive.iter().chain(&unacked).copied().collect();
            assert_eq!(get_positions_below_limit(&cursor.get_checkpoint(unacked.clone(), usize::MAX).pending), pending);
            let max_count = 2 * rng.random_range(1..6);
            let capped = cursor.get_checkpoint(unacked.clone(), max_count);
            let (stored, coalesced) =
                (get_positions_below_limit(&capped.pending), get_positions_below_limit(&capped.coalesced_ranges));
            assert!(capped.pending.len() <= max_count + 1 && capped.pending.contains(&(END - 1)));
            assert!(stored.is_superset(&pending) && (&stored - &pending).is_subset(&coalesced));
        }
    });
}

#[test]
fn gaps_behind_a_long_transaction_are_skipped_bounded_and_never_closed_early() {
    let mut cursor = create_cursor();
    let running = Snapshot { xmin: 7, xmax: 100, running_xids: vec![7] };
    for batch in 0..100 {
        (0..1000)
            .map(|n| 2 * (batch * 1000 + n + 1))
            .for_each(|position| assert!(cursor.mark_read(position..position + 1)));
        cursor.set_gap_writers(cursor.last_allocated_position(), vec![7, 8 + batch as u64 % 50]);
        cursor.finish_read(cursor.last_allocated_position() + 1, &running);
        cursor.resume_gaps(&running);
        assert_eq!(
            cursor.get_ranges_to_read(usize::MAX),
            Vec::from_iter(Some(cursor.last_allocated_position() + 1..END))
        );
        assert_eq!(cursor.get_blocking_xids().collect::<Vec<_>>(), [7]);
    }
    assert!(cursor.unread().len() < 70_000);
    assert!((0..100_000).all(|n| cursor.unread().contains(&(2 * n + 1))));
    cursor.resume_gaps(&Snapshot { xmin: 100, xmax: 100, running_xids: Vec::new() });
    assert_eq!(cursor.get_ranges_to_read(usize::MAX)[0].start, 1);
}
