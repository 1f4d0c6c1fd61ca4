//! A logical replication connection, which sqlx does not offer.

use std::io;
use std::pin::Pin;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode};
use percent_encoding::percent_decode_str;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::frontend;
use sqlx::ConnectOptions;
use sqlx::postgres::PgSslMode;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_openssl::SslStream;
use url::Url;

use crate::source::postgres::Address;

/// Bounds the read buffer. A larger event ends the stream, and is read from the table.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
const READ_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum ReplicationError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("TLS failed: {0}")]
    TlsSetup(#[from] openssl::error::ErrorStack),
    #[error("TLS handshake failed: {0}")]
    TlsHandshake(#[from] openssl::ssl::Error),
    #[error("the server does not support TLS, which sslmode requires")]
    TlsUnsupported,
    #[error("the stream needs {0} as a file's path")]
    InlineCertificate(&'static str),
    #[error("{message} (SQLSTATE {code})")]
    Server { code: String, message: String },
    #[error("the server requests an unsupported authentication method: type={0}")]
    Authentication(u32),
    #[error("a message exceeds {MAX_MESSAGE_BYTES} bytes")]
    MessageTooLarge,
    #[error("the server sent a malformed message")]
    Malformed,
}

impl From<bytes::TryGetError> for ReplicationError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Malformed
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum ReplicationMessage {
    /// One `pgoutput` message. `sent_at` is in microseconds since PostgreSQL's epoch.
    Data {
        lsn: u64,
        sent_at: i64,
        data: Bytes,
    },
    Keepalive {
        lsn: u64,
        is_reply_requested: bool,
    },
}

impl ReplicationMessage {
    /// Parses the body of a CopyData message.
    pub fn parse(mut body: Bytes) -> Result<Self, ReplicationError> {
        match body.try_get_u8()? {
            b'w' => {
                let (lsn, _wal_end, sent_at) = (body.try_get_u64()?, body.try_get_u64()?, body.try_get_i64()?);
                Ok(Self::Data { lsn, sent_at, data: body })
            }
            b'k' => {
                let (lsn, _sent_at) = (body.try_get_u64()?, body.try_get_i64()?);
                Ok(Self::Keepalive { lsn, is_reply_requested: body.try_get_u8()? != 0 })
            }
            _ => Err(ReplicationError::Malformed),
        }
    }
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// No method has a timeout: the caller sets one.
pub struct ReplicationConnection {
    socket: Box<dyn Socket>,
    input: BytesMut,
    /// Sent by the next `receive`.
    output: BytesMut,
}

impl ReplicationConnection {
    pub async fn connect(address: &Address) -> Result<Self, ReplicationError> {
        let options = address.options();
        // sqlx exposes the password and the certificate paths only as a URL, and panics on a host that is a path.
        let url = options.clone().host("localhost").to_url_lossy();
        let socket = open_socket(address, &url).await?;
        let mut connection = Self { socket, input: BytesMut::new(), output: BytesMut::new() };
        let user = options.get_username();
        let parameters = [
            ("user", user),
            ("database", options.get_database().unwrap_or(user)),
            ("replication", "database"),
            ("client_encoding", "UTF8"),
            ("application_name", "outbox-relay stream"),
            ("statement_timeout", "0"),
        ];
        let parameters = parameters.into_iter().chain(options.get_options().map(|options| ("options", options)));
        frontend::startup_message(parameters, &mut connection.output)?;
        let password: Vec<_> = percent_decode_str(url.password().unwrap_or_default()).collect();
        connection.authenticate(user, &password).await?;
        while connection.receive().await?.0 != b'Z' {}
        Ok(connection)
    }

    /// Runs a command up to its end or the start of streaming. Returns the text of a single-column result.
    pub async fn execute(&mut self, sql: &str) -> Result<Option<Bytes>, ReplicationError> {
        frontend::query(sql, &mut self.output)?;
        let mut value = None;
        loop {
            match self.receive().await? {
                (b'Z' | b'W', _) => return Ok(value),
                // The column count and the value's length take 6 bytes.
                (b'D', row) => value = row.get(6..).map(Bytes::copy_from_slice),
                _ => {}
            }
        }
    }

    /// Cancel-safe.
    pub async fn next_message(&mut self) -> Result<ReplicationMessage, ReplicationError> {
        loop {
            match self.receive().await? {
                (b'd', body) => return ReplicationMessage::parse(body),
                (b'c' | b'C', _) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                _ => {}
            }
        }
    }

    /// Queues a standby status update that reports `lsn` as written, flushed and applied.
    pub fn confirm_lsn(&mut self, lsn: u64) {
        let mut update = vec![b'r'];
        [lsn, lsn, lsn, 0].into_iter().for_each(|field| update.put_u64(field));
        update.put_u8(0);
        frontend::CopyData::new(&update[..]).expect("34 bytes fit a message").write(&mut self.output);
    }

    async fn authenticate(&mut self, user: &str, password: &[u8]) -> Result<(), ReplicationError> {
        let mut scram = None;
        loop {
            let (b'R', mut request) = self.receive().await? else { continue };
            match (request.try_get_u32()?, &mut scram) {
                (0, None) => return Ok(()),
                (3, None) => frontend::password_message(password, &mut self.output)?,
                (5, None) => {
                    let hash = md5_hash(user.as_bytes(), password, request.try_get_u32()?.to_be_bytes());
                    frontend::password_message(hash.as_bytes(), &mut self.output)?;
                }
                (10, None) => {
                    let exchange = scram.insert(sasl::ScramSha256::new(password, sasl::ChannelBinding::unsupported()));
                    frontend::sasl_initial_response(sasl::SCRAM_SHA_256, exchange.message(), &mut self.output)?;
                }
                (11, Some(exchange)) => {
                    exchange.update(&request)?;
                    frontend::sasl_response(exchange.message(), &mut self.output)?;
                }
                (12, Some(exchange)) => {
                    exchange.finish(&request)?;
                    scram = None;
                }
                (method, _) => return Err(ReplicationError::Authentication(method)),
            }
        }
    }

    /// Returns the next message's tag and body. Cancel-safe.
    async fn receive(&mut self) -> Result<(u8, Bytes), ReplicationError> {
        self.socket.write_all_buf(&mut self.output).await?;
        loop {
            match split_message(&mut self.input)? {
                Some((b'E', fields)) => return Err(parse_error(&fields)),
                Some(message) => return Ok(message),
                None => self.input.reserve(READ_BYTES),
            }
            if self.socket.read_buf(&mut self.input).await? == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
        }
    }
}

/// Takes the first message's tag and body from `input`, if it is complete.
pub fn split_message(input: &mut BytesMut) -> Result<Option<(u8, Bytes)>, ReplicationError> {
    let Some(&[tag, ref length @ ..]) = input.first_chunk::<5>() else { return Ok(None) };
    match u32::from_be_bytes(*length) as usize {
        ..4 => Err(ReplicationError::Malformed),
        length if length > MAX_MESSAGE_BYTES => Err(ReplicationError::MessageTooLarge),
        length if input.len() <= length => Ok(None),
        length => Ok(Some((tag, input.split_to(1 + length).freeze().slice(5..)))),
    }
}

fn parse_error(fields: &[u8]) -> ReplicationError {
    let get_field = |tag: &[u8]| {
        let value = fields.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(tag));
        String::from_utf8_lossy(value.unwrap_or_default()).into_owned()
    };
    ReplicationError::Server { code: get_field(b"C"), message: get_field(b"M") }
}

async fn open_socket(address: &Address, url: &Url) -> Result<Box<dyn Socket>, ReplicationError> {
    let options = address.options();
    let (host, port) = (options.get_host().trim_matches(['[', ']']), options.get_port());
    if let Some(directory) = address.get_socket_directory() {
        return Ok(Box::new(UnixStream::connect(directory.join(format!(".s.PGSQL.{port}"))).await?));
    }
    let get_parameter = |name| url.query_pairs().find(|pair| pair.0 == name).map(|pair| pair.1);
    let get_path = |name| {
        let parse = |value: &str| {
            value.strip_prefix("file: ").map(str::to_owned).ok_or(ReplicationError::InlineCertificate(name))
        };
        get_parameter(name).as_deref().map(parse).transpose()
    };
    let (root_path, certificate_path, key_path) = (get_path("sslrootcert")?, get_path("sslcert")?, get_path("sslkey")?);
    let mut tcp = TcpStream::connect((get_parameter("hostaddr").as_deref().unwrap_or(host), port)).await?;
    tcp.set_nodelay(true)?;
    let mode = options.get_ssl_mode();
    if matches!(mode, PgSslMode::Disable | PgSslMode::Allow) {
        return Ok(Box::new(tcp));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    tcp.write_all(&request).await?;
    if tcp.read_u8().await? != b'S' {
        return if matches!(mode, PgSslMode::Prefer) {
            Ok(Box::new(tcp))
        } else {
            Err(ReplicationError::TlsUnsupported)
        };
    }

    let mut tls = SslConnector::builder(SslMethod::tls_client())?;
    if !matches!(mode, PgSslMode::VerifyCa | PgSslMode::VerifyFull) {
        tls.set_verify(SslVerifyMode::NONE);
    } else if let Some(path) = root_path {
        tls.set_ca_file(path)?;
    }
    if let (Some(certificate), Some(key)) = (certificate_path, key_path) {
        tls.set_certificate_chain_file(certificate)?;
        tls.set_private_key_file(key, SslFiletype::PEM)?;
    }
    let ssl = tls.build().configure()?.verify_hostname(matches!(mode, PgSslMode::VerifyFull)).into_ssl(host)?;
    let mut stream = SslStream::new(ssl, tcp)?;
    Pin::new(&mut stream).connect().await?;
    Ok(Box::new(stream))
}
