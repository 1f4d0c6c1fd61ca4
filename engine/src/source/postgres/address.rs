//! A shard's URL. No message here quotes it, because it may hold a password.

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;
use url::Url;

/// sqlx would ignore any other, and log it with its value.
const PARAMETERS: [&str; 12] = [
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
];

const FILE_PARAMETERS: [&str; 3] = ["sslrootcert", "sslcert", "sslkey"];

const URL_FORMAT: &str = "write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE, with one host, \
                          and percent-encode / ? # and @ in the password";

/// Why a database URL was not accepted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    #[error("the database URL is not valid ({0}): {URL_FORMAT}")]
    Syntax(url::ParseError),
    #[error("the database URL is not valid: {URL_FORMAT}")]
    Format,
    #[error("parameter {0} of the database URL is unknown: the known ones are {known}", known = PARAMETERS.join(", "))]
    UnknownParameter(usize),
    #[error("cannot read the file that the database URL's {parameter} names: {cause}")]
    File { parameter: String, cause: std::io::Error },
    #[error("the database URL is not valid: {0}")]
    Value(sqlx::Error),
}

/// Where a shard is. It displays as the shard's name, `host:port/database`.
#[derive(Clone)]
pub struct Address {
    options: Arc<PgConnectOptions>,
    name: Arc<str>,
}

impl Address {
    pub(crate) fn options(&self) -> &PgConnectOptions {
        &self.options
    }

    /// The directory of the server's Unix socket, if it is not reached over TCP.
    pub(crate) fn get_socket_directory(&self) -> Option<&Path> {
        let host = self.options.get_host();
        self.options.get_socket().map(AsRef::as_ref).or_else(|| host.starts_with('/').then(|| Path::new(host)))
    }

    /// Behind a pooler, two databases can differ by the user alone. Equal names get the user as a
    /// prefix, and then a number as a suffix.
    pub(crate) fn make_names_unique(addresses: &mut [Self]) {
        let get_prefixed: fn(usize, &Self) -> String =
            |_, address| format!("{}@{address}", address.options.get_username());
        let get_numbered: fn(usize, &Self) -> String = |index, address| format!("{address}#{}", index + 1);
        for get_longer_name in [get_prefixed, get_numbered] {
            let names: Vec<_> = addresses.iter().map(|address| address.name.clone()).collect();
            for (index, address) in addresses.iter_mut().enumerate() {
                if names.iter().filter(|name| **name == address.name).count() > 1 {
                    address.name = get_longer_name(index, address).into();
                }
            }
        }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let url = Url::parse(text).map_err(AddressError::Syntax)?;
        // After a wrong separator, a password would become part of a name, and be shown with it.
        let has_misplaced_password = url.path().contains(['@', '='])
            || url.query_pairs().any(|(name, value)| name != "password" && value.contains("password="));
        if !matches!(url.scheme(), "postgres" | "postgresql") || has_misplaced_password || url.fragment().is_some() {
            return Err(AddressError::Format);
        }
        if let Some(index) = url.query_pairs().position(|(name, _)| !PARAMETERS.contains(&&*name)) {
            return Err(AddressError::UnknownParameter(index + 1));
        }
        // sqlx would report a missing file as an unreachable server, which a relay waits for.
        for (name, path) in url.query_pairs().filter(|(name, _)| FILE_PARAMETERS.contains(&&**name)) {
            File::open(&*path).map_err(|cause| AddressError::File { parameter: name.into(), cause })?;
        }
        let mut options = PgConnectOptions::from_url(&url)
            .map_err(AddressError::Value)?
            // PgBouncer refuses this start-up parameter.
            .extra_float_digits(None)
            .disable_statement_logging();
        if options.get_application_name().is_none() {
            options = options.application_name("outbox-relay");
        }
        let host = options.get_socket().map_or(options.get_host().into(), |socket| socket.to_string_lossy());
        let database = options.get_database().unwrap_or(options.get_username());
        let name = format!("{host}:{}/{database}", options.get_port()).into();
        Ok(Self { options: Arc::new(options), name })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
