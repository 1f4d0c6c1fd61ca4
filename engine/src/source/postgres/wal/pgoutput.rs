//! Reads inserted events from `pgoutput` messages (protocol 1, binary values).

use std::collections::HashMap;
use std::ffi::CStr;

use bytes::Buf;

use crate::core::event::{Columns, PartitionId};
use crate::source::postgres::decode::{Fields, decode_columns};

/// In the order of [`Fields`].
const COLUMN_NAMES: [&str; 9] =
    ["position", "id", "created_at", "topic", "key", "key_bytes", "payload", "payload_bytes", "headers"];

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("the WAL stream has a malformed message")]
pub struct MalformedMessage;

#[derive(Debug, PartialEq, Eq)]
pub enum Change<'a> {
    /// `committed_at` is in microseconds since PostgreSQL's epoch.
    Begin {
        committed_at: i64,
    },
    Insert(PartitionId, Columns<'a>),
    Commit,
    Other,
}

#[derive(Debug)]
struct Leaf {
    partition: PartitionId,
    /// For each of the table's columns, its index in [`Fields`].
    field_indexes: Vec<Option<usize>>,
}

#[derive(Debug, Default)]
pub struct Decoder {
    /// `None` for a table that is not a leaf of the log.
    relations: HashMap<u32, Option<Leaf>>,
}

impl Decoder {
    pub fn decode_message<'a>(&mut self, message: &'a [u8]) -> Result<Change<'a>, MalformedMessage> {
        match message.split_first().ok_or(MalformedMessage)? {
            (b'B', body) => body
                .get(8..)
                .and_then(|mut time| time.try_get_i64().ok())
                .map(|committed_at| Change::Begin { committed_at }),
            (b'C', _) => Some(Change::Commit),
            (b'R', body) => self.decode_relation(body).map(|()| Change::Other),
            (b'I', body) => self.decode_insert(body),
            _ => Some(Change::Other),
        }
        .ok_or(MalformedMessage)
    }

    fn decode_relation(&mut self, mut body: &[u8]) -> Option<()> {
        let oid = body.try_get_u32().ok()?;
        let (schema, table) = (take_string(&mut body)?, take_string(&mut body)?);
        let _replica_identity = body.try_get_u8().ok()?;
        let mut field_indexes = Vec::new();
        for _ in 0..body.try_get_u16().ok()? {
            let _flags = body.try_get_u8().ok()?;
            let name = take_string(&mut body)?;
            let _type_and_modifier = body.try_get_u64().ok()?;
            field_indexes.push(COLUMN_NAMES.iter().position(|column| *column == name));
        }
        // A leaf is named log_<segment>_<partition>.
        let name = table.strip_prefix("log_").filter(|_| schema == "outbox");
        let partition = name.and_then(|name| name.split_once('_')?.1.parse().ok());
        self.relations.insert(oid, partition.map(|partition| Leaf { partition, field_indexes }));
        Some(())
    }

    fn decode_insert<'a>(&self, mut body: &'a [u8]) -> Option<Change<'a>> {
        let Some(leaf) = self.relations.get(&body.try_get_u32().ok()?)? else { return Some(Change::Other) };
        if body.try_get_u8().ok()? != b'N' || usize::from(body.try_get_u16().ok()?) != leaf.field_indexes.len() {
            return None;
        }
        let mut fields = Fields::default();
        for index in &leaf.field_indexes {
            let value = match body.try_get_u8().ok()? {
                b'n' => None,
                b'b' => {
                    let length = body.try_get_u32().ok()?;
                    Some(body.split_off(..length as usize)?)
                }
                _ => return None,
            };
            if let Some(index) = *index {
                fields[index] = value;
            }
        }
        let mut columns = decode_columns(fields)?;
        // Binary jsonb is a version byte and then its text.
        if let Some(headers) = &mut columns.headers {
            *headers = headers.strip_prefix(&[1])?;
        }
        Some(Change::Insert(leaf.partition, columns))
    }
}

fn take_string<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    let text = CStr::from_bytes_until_nul(rest).ok()?.to_str().ok()?;
    rest.advance(text.len() + 1);
    Some(text)
}
