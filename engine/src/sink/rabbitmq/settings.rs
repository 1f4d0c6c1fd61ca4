use lapin::types::ShortString;
use lapin::uri::{AMQPScheme, AMQPUri};

use crate::sink::contract::SinkError;

/// What becomes a message's routing key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum RoutingKey {
    #[default]
    Topic,
    /// For hash exchanges. An event without a key goes by its id.
    Key,
}

#[derive(Clone)]
pub struct RabbitMqSettings {
    pub(super) uri: AMQPUri,
    pub(super) exchange: ShortString,
    pub routing_key: RoutingKey,
    /// Certificates to trust besides the system's, as PEM.
    pub ca: Option<String>,
}

impl RabbitMqSettings {
    pub fn new(url: &str) -> Result<Self, SinkError> {
        // The parser's own message would quote the URL.
        let invalid_url = || {
            SinkError::InvalidUrl(
                "amqp://USER:PASSWORD@HOST:PORT/VHOST, and percent-encode / ? # and @ in the password",
            )
        };
        let parsed = url::Url::parse(url).map_err(|_| invalid_url())?;
        if parsed[url::Position::BeforePath..].contains('@') {
            return Err(invalid_url());
        }
        let mut uri: AMQPUri = parsed.as_str().parse().map_err(|_| invalid_url())?;
        // `amqp://host/` names the empty virtual host, which cannot exist.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        uri.query.heartbeat.get_or_insert(5);
        Ok(Self { uri, exchange: "outbox".into(), routing_key: RoutingKey::Topic, ca: None })
    }

    pub fn set_exchange(&mut self, name: &str) -> Result<(), SinkError> {
        self.exchange = ShortString::try_new(name)
            .map_err(|_| SinkError::InvalidSettings(vec!["the exchange's name is longer than 255 bytes".into()]))?;
        Ok(())
    }

    pub fn location(&self) -> String {
        let scheme = if self.uri.scheme == AMQPScheme::AMQPS { "amqps" } else { "amqp" };
        format!("{scheme}://{}:{}", self.uri.authority.host, self.uri.authority.port)
    }
}
