//! The connection that all publishers share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use lapin::options::{ConfirmSelectOptions, ExchangeDeclareOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::FieldTable;
use lapin::{Channel, Connection, ConnectionProperties, ErrorKind, ExchangeKind};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::settings::RabbitMqSettings;
use crate::sink::contract::SinkError;
use crate::sink::last_error::LastError;

pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
const RECONNECT_DELAY: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum AmqpError {
    #[error("RabbitMQ: {0}")]
    Protocol(#[from] lapin::Error),
    /// No event can be the cause of this one.
    #[error("RabbitMQ: {0}")]
    ChannelSetup(lapin::Error),
    #[error("RabbitMQ did not answer within {RESPONSE_TIMEOUT:?}")]
    Timeout,
    #[error(transparent)]
    Unavailable(#[from] SinkError),
}

/// The reason for which the broker closed the channel, if it did.
pub fn get_close_reason(error: &lapin::Error) -> Option<&AMQPSoftError> {
    let ErrorKind::ProtocolError(error) = error.kind() else { return None };
    let AMQPErrorKind::Soft(reason) = error.kind() else { return None };
    Some(reason)
}

pub fn check_not_blocked(connection: &Connection) -> Result<(), SinkError> {
    let blocked = || SinkError::Unavailable {
        cause: "RabbitMQ blocks publishers".into(),
        remedy: "clear its memory or disk alarm",
    };
    if connection.status().blocked() { Err(blocked()) } else { Ok(()) }
}

enum State {
    Disconnected,
    Connected(Arc<Connection>),
    Failed { cause: String, retry_at: Instant },
}

pub struct SharedConnection {
    pub settings: RabbitMqSettings,
    pub last_error: LastError,
    state: Mutex<State>,
}

impl SharedConnection {
    pub fn new(settings: RabbitMqSettings) -> Self {
        Self { settings, last_error: LastError::default(), state: Mutex::new(State::Disconnected) }
    }

    pub async fn describe(&self) -> Result<String, SinkError> {
        let connection = self.get_connection().await?;
        check_not_blocked(&connection)?;
        Ok(format!("exchange {}, frame_max={}", self.settings.exchange, connection.configuration().frame_max()))
    }

    pub async fn get_connection(&self) -> Result<Arc<Connection>, SinkError> {
        let mut state = self.state.lock().await;
        let cause = match &*state {
            State::Connected(connection) if connection.status().connected() => return Ok(connection.clone()),
            State::Failed { cause, retry_at } if Instant::now() < *retry_at => cause.clone(),
            _ => match timeout(RESPONSE_TIMEOUT, self.connect()).await.unwrap_or(Err(AmqpError::Timeout)) {
                Ok(connection) => {
                    let connection = Arc::new(connection);
                    *state = State::Connected(connection.clone());
                    return Ok(connection);
                }
                Err(error) => {
                    *state = State::Failed { cause: error.to_string(), retry_at: Instant::now() + RECONNECT_DELAY };
                    error.to_string()
                }
            },
        };
        Err(SinkError::Unavailable { cause, remedy: "check the URL, its password and --amqp-ca" })
    }

    /// An exchange that exists is used as it is, whatever its type.
    pub async fn open_channel(&self, connection: &Connection) -> Result<Channel, AmqpError> {
        let open_declaring = async |passive| {
            let channel = connection.create_channel().await?;
            let options = ExchangeDeclareOptions { passive, durable: true, ..Default::default() };
            if !self.settings.exchange.as_str().is_empty() {
                let exchange = self.settings.exchange.clone();
                channel.exchange_declare(exchange, ExchangeKind::Topic, options, FieldTable::default()).await?;
            }
            channel.confirm_select(ConfirmSelectOptions::default()).await?;
            Ok(channel)
        };
        match open_declaring(true).await {
            Err(error) if get_close_reason(&error) == Some(&AMQPSoftError::NOTFOUND) => open_declaring(false).await,
            opened => opened,
        }
        .map_err(AmqpError::ChannelSetup)
    }

    async fn connect(&self) -> Result<Connection, AmqpError> {
        let properties = ConnectionProperties::default().with_connection_name("outbox-relay".into());
        let tls = OwnedTLSConfig { identity: None, cert_chain: self.settings.ca.clone() };
        let runtime = lapin::runtime::default_runtime()?;
        Ok(Connection::connect_uri_with_config(self.settings.uri.clone(), properties, tls, runtime).await?)
    }
}
