//! Turns an event into an AMQP message, or says why it cannot be one.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use super::settings::RoutingKey;
use crate::core::event::Event;

const PERSISTENT: u8 = 2;

#[derive(Debug, thiserror::Error)]
pub enum MessageError {
    #[error("its headers are not readable: {0}")]
    Headers(#[from] serde_json::Error),
    #[error("RabbitMQ routes by the header {0}: rename it")]
    RoutingHeader(String),
    #[error("{field} has {length} bytes, and AMQP allows 255")]
    TooLong { field: &'static str, length: usize },
    #[error("its headers take {size_bytes} bytes, and RabbitMQ's frame_max is {frame_max}")]
    FrameSize { size_bytes: usize, frame_max: usize },
}

pub struct Message {
    pub routing_key: ShortString,
    pub properties: BasicProperties,
}

impl Message {
    /// A message's properties must fit one frame: larger ones would close the whole connection.
    pub fn new(event: &Event, routing: RoutingKey, frame_max: usize) -> Result<Self, MessageError> {
        let id = event.id.to_string();
        let routing_key: Cow<str> = match (routing, event.key()) {
            (RoutingKey::Topic, _) => event.topic().into(),
            (RoutingKey::Key, Some(key)) => {
                str::from_utf8(key).map_or_else(|_| BASE64_STANDARD.encode(key).into(), Cow::from)
            }
            (RoutingKey::Key, None) => id.as_str().into(),
        };
        let routing_key = to_short_string("its routing key", &routing_key)?;

        let own_headers = event.parse_headers()?;
        let topic = (routing == RoutingKey::Key).then_some(event.topic().as_bytes());
        let added_headers = [("id", Some(id.as_bytes())), ("key", event.key()), ("topic", topic)];
        let headers = own_headers.iter().map(|(name, value)| (&**name, value.as_deref().map(str::as_bytes)));
        let (mut table, mut size_bytes) = (FieldTable::default(), 128);
        for (name, value) in headers.chain(added_headers.into_iter().filter(|(_, value)| value.is_some())) {
            if name == "CC" || name == "BCC" {
                return Err(MessageError::RoutingHeader(name.into()));
            }
            size_bytes += 6 + name.len() + value.map_or(0, <[u8]>::len);
            let value = value.map_or(AMQPValue::Void, |bytes| AMQPValue::LongString(bytes.into()));
            table.insert(to_short_string("a header's name", name)?, value);
        }
        if size_bytes > frame_max {
            return Err(MessageError::FrameSize { size_bytes, frame_max });
        }

        let properties = BasicProperties::default()
            .with_delivery_mode(PERSISTENT)
            .with_message_id(id.into())
            .with_timestamp((event.created_at / 1_000_000).max(0) as u64)
            .with_headers(table);
        Ok(Self { routing_key, properties })
    }
}

fn to_short_string(field: &'static str, text: &str) -> Result<ShortString, MessageError> {
    ShortString::try_new(text).map_err(|_| MessageError::TooLong { field, length: text.len() })
}
