use lapin::message::Delivery;
use lapin::types::AMQPValue;
use rdkafka::Message as _;
use rdkafka::message::{BorrowedMessage, Headers};

/// A message as it was received.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// The routing key on RabbitMQ.
    pub topic: String,
    /// Zero on RabbitMQ.
    pub partition: i32,
    /// The header `key` on RabbitMQ.
    pub key: Option<Vec<u8>>,
    pub payload: Option<Vec<u8>>,
    pub headers: Vec<(String, Vec<u8>)>,
    /// Milliseconds since the Unix epoch.
    pub timestamp: Option<i64>,
}

impl Message {
    /// A header's value, if it is UTF-8.
    pub fn get_header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(found, _)| found == name)?;
        str::from_utf8(value).ok()
    }

    pub(super) fn from_kafka(message: &BorrowedMessage) -> Self {
        let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
        Self {
            topic: message.topic().to_owned(),
            partition: message.partition(),
            key: message.key().map(<[u8]>::to_vec),
            payload: message.payload().map(<[u8]>::to_vec),
            headers: headers.map(|header| (header.key.to_owned(), header.value.unwrap_or_default().to_vec())).collect(),
            timestamp: message.timestamp().to_millis(),
        }
    }

    pub(super) fn from_amqp(delivery: &mut Delivery) -> Self {
        let to_bytes = |value: &AMQPValue| match value {
            AMQPValue::LongString(text) => text.as_bytes().to_vec(),
            other => format!("{other:?}").into_bytes(),
        };
        let table = delivery.properties.headers().iter().flat_map(|table| table.inner());
        let headers: Vec<_> = table.map(|(name, value)| (name.to_string(), to_bytes(value))).collect();
        Self {
            topic: delivery.routing_key.to_string(),
            partition: 0,
            key: headers.iter().find(|(name, _)| name == "key").map(|(_, key)| key.clone()),
            payload: Some(std::mem::take(&mut delivery.data)),
            headers,
            timestamp: delivery.properties.timestamp().map(|seconds| seconds as i64 * 1000),
        }
    }
}
