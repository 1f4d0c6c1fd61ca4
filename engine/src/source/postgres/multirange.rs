//! sqlx has no multirange type, so positions travel as text.

use crate::core::cursor::{END, Positions};

pub fn format_multirange(positions: &Positions) -> String {
    let ranges = positions.iter().map(|range| match range.end {
        END => format!("[{},)", range.start),
        end => format!("[{},{end})", range.start),
    });
    format!("{{{}}}", ranges.collect::<Vec<_>>().join(","))
}

pub fn parse_multirange(multirange: &str) -> Option<Positions> {
    let parse_range = |text: &str| {
        let (start, end) = text.split_once(')')?.0.split_once(',')?;
        let range = start.parse().ok()?..if end.is_empty() { END } else { end.parse().ok()? };
        (!range.is_empty()).then_some(range)
    };
    multirange.split('[').skip(1).map(parse_range).collect()
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn positions_round_trip_and_corrupt_text_never_panics() {
        for seed in 0..5000 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let starts: Vec<i64> = (0..rng.random_range(0..5)).map(|_| rng.random_range(1..99)).collect();
            let positions = starts.iter().map(|&start| start..if start > 90 { END } else { start + 3 }).collect();
            let mut text = format_multirange(&positions).into_bytes();
            assert_eq!(parse_multirange(str::from_utf8(&text).unwrap()), Some(positions), "seed {seed}");
            let index = rng.random_range(0..text.len());
            text[index] = b"[](),-09"[rng.random_range(0..8)];
            parse_multirange(str::from_utf8(&text).unwrap());
        }
    }
}
