//! Reads events from PostgreSQL's binary forms.

use bytes::{Buf, Bytes};
use sqlx::Row;
use sqlx::postgres::PgRow;
use uuid::Uuid;

use super::error::{Error, Result};
use crate::core::event::{Columns, Event, OVERHEAD_BYTES};
use crate::core::memory_budget::MemoryBudget;

/// From the Unix epoch to PostgreSQL's.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// What a packed event takes besides its text.
const FIXED_BYTES: usize = 36;

/// The binary values of position, id, created_at, topic, key, key_bytes, payload, payload_bytes and headers.
pub type Fields<'a> = [Option<&'a [u8]>; 9];

pub fn decode_columns<'a>(fields: Fields<'a>) -> Option<Columns<'a>> {
    let [position, id, created_at, topic, key, key_bytes, payload, payload_bytes, headers] = fields;
    let parse_i64 = |field: Option<&[u8]>| field?.try_into().ok().map(i64::from_be_bytes);
    Some(Columns {
        position: parse_i64(position).filter(|position| (1..i64::MAX).contains(position))?,
        id: Uuid::from_slice(id?).ok()?,
        created_at: parse_i64(created_at)?.saturating_add(EPOCH_MICROS),
        topic: str::from_utf8(topic?).ok()?,
        key: key.or(key_bytes),
        payload: payload.or(payload_bytes),
        headers,
    })
}

/// From a row that begins with the [`Fields`].
pub(super) fn decode_row(row: &PgRow, budget: &MemoryBudget) -> Result<Event> {
    let mut fields = Fields::default();
    for (index, field) in fields.iter_mut().enumerate() {
        *field = row.try_get_unchecked(index)?;
    }
    let columns = decode_columns(fields).ok_or(Error::Decode("an event's row"))?;
    Ok(Event::from_columns(columns, |buffer| budget.charge_event(buffer)))
}

/// Splits what `outbox.poll` packed, and `outbox.generate_read_statements` describes, into events that
/// share one buffer.
pub fn unpack_events(mut packed: &[u8], budget: &MemoryBudget) -> Result<Vec<Event>> {
    let count = packed.try_get_u32().map_err(|_| Error::Decode("packed events"))? as usize;
    let buffer = budget.charge_buffer(packed.to_vec(), packed.len() + count * (OVERHEAD_BYTES - FIXED_BYTES));
    split_events(&buffer, count).ok_or(Error::Decode("packed events"))
}

fn split_events(buffer: &Bytes, count: usize) -> Option<Vec<Event>> {
    let mut rest = &buffer[..];
    let [mut positions, mut ids, mut times] =
        [8, 16, 8].map(|width| rest.split_off(..width * count).unwrap_or_default());
    let (mut topics, mut keys, mut headers) =
        (take_column(&mut rest, count)?, take_column(&mut rest, count)?, take_column(&mut rest, count)?);
    let mut events = Vec::with_capacity(count.min(buffer.len()));
    for _ in 0..count {
        let (position, id, time) = (positions.split_off(..8), ids.split_off(..16), times.split_off(..8));
        let (topic, key, payload) = (take_value(&mut topics)?, take_value(&mut keys)?, take_value(&mut rest)?);
        let fields = [position, id, time, topic, key, None, payload, None, take_value(&mut headers)?];
        events.push(Event::from_shared_buffer(buffer, decode_columns(fields)?));
    }
    rest.is_empty().then_some(events)
}

fn take_column<'a>(rest: &mut &'a [u8], count: usize) -> Option<&'a [u8]> {
    let start = *rest;
    for _ in 0..count {
        (!rest.is_empty()).then(|| take_value(rest))??;
    }
    start.get(..start.len() - rest.len())
}

/// Takes the next value of a column, and the NUL after it. The very last value has none.
fn take_value<'a>(column: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let value = match column.first() {
        Some(0xff) => column.split_off_first().and(None),
        Some(0xfe) => {
            column.advance(1);
            let length = column.try_get_u32().ok()?;
            Some(column.split_off(..length as usize)?)
        }
        _ => column.split_off(..memchr::memchr(0, column).unwrap_or(column.len())),
    };
    column.split_off_first();
    Some(value)
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Text, bytes or nothing, with its packed form.
    fn generate_value(rng: &mut SmallRng, may_be_binary: bool) -> (Option<Vec<u8>>, Vec<u8>) {
        let length = rng.random_range(0..6u32);
        match rng.random_range(0..3) {
            0 => (None, vec![0xff]),
            1 if may_be_binary => {
                let bytes: Vec<u8> = (0..length).map(|_| [0, 0xfe, 0xff, b'x'][rng.random_range(0..4)]).collect();
                (Some(bytes.clone()), [&[0xfe][..], &length.to_be_bytes(), &bytes].concat())
            }
            _ => (Some("é".repeat(length as usize).into()), "é".repeat(length as usize).into()),
        }
    }

    #[test]
    fn packed_events_round_trip_and_corrupt_input_never_panics() {
        for seed in 0..5000 {
            let (mut rng, budget) = (SmallRng::seed_from_u64(seed), MemoryBudget::default());
            let count = rng.random_range(1..5u32);
            let values = [true, false, true]
                .map(|may_be_binary| (0..count).map(|_| generate_value(&mut rng, may_be_binary)).collect::<Vec<_>>());
            let mut packed = count.to_be_bytes().to_vec();
            packed.extend((1..=i64::from(count)).flat_map(i64::to_be_bytes));
            packed.extend([7].repeat(24 * count as usize));
            packed.extend(b"topic\0".repeat(count as usize));
            packed.extend(values.iter().flatten().flat_map(|(_, form)| [form, &[0][..]].concat()));
            packed.pop();

            let events = unpack_events(&packed, &budget).unwrap();
            assert_eq!(events.len(), count as usize, "seed {seed}");
            for (index, event) in events.iter().map(Event::columns).enumerate() {
                let expected = values.each_ref().map(|column| column[index].0.as_deref());
                assert_eq!((event.position, event.topic), (index as i64 + 1, "topic"), "seed {seed}");
                assert_eq!([event.key, event.headers, event.payload], expected, "seed {seed}");
            }
            let index = rng.random_range(0..packed.len());
            packed[index] = rng.random();
            let _ = unpack_events(&packed[..rng.random_range(index..=packed.len())], &budget);
        }
    }
}
