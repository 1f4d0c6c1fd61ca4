use std::time::Duration;

use super::SCHEMA_VERSION;
use crate::core::event::PartitionId;
use crate::source::SourceError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("PostgreSQL did not answer within {0:?}: check the server and the network")]
    Timeout(Duration),
    #[error("the outbox is not installed in this database: run `outbox-relay migrate`")]
    NotInstalled,
    #[error("the schema is version {0} and this relay needs version {SCHEMA_VERSION}: {remedy}",
        remedy = if *.0 < SCHEMA_VERSION { "run `outbox-relay migrate`" } else { "upgrade outbox-relay" })]
    SchemaVersion(i32),
    #[error("PostgreSQL has restarted or failed over")]
    ServerEpochChanged,
    #[error("the cursor is locked by another session, or its lease is lost: partition={0}")]
    CursorUnavailable(PartitionId),
    #[error("cannot decode {0} from PostgreSQL")]
    Decode(&'static str),
    #[error("{}", format_sql_error(.0))]
    Sql(sqlx::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl SourceError for Error {
    fn is_misconfiguration(&self) -> bool {
        match self {
            Self::NotInstalled | Self::SchemaVersion(_) => true,
            Self::Sql(error) => find_remedy(error).is_some(),
            _ => false,
        }
    }
}

impl Error {
    /// PostgreSQL's message, if a privilege was missing.
    pub fn get_permission_message(&self) -> Option<&str> {
        let Self::Sql(sqlx::Error::Database(error)) = self else { return None };
        (error.code()? == "42501").then(|| error.message())
    }

    /// Whether the statement met another session's lock, and can simply be run again.
    pub fn is_lock_conflict(&self) -> bool {
        matches!(self, Self::Sql(error) if matches!(get_sqlstate(error).as_deref(), Some("55P03" | "40P01")))
    }
}

pub(super) fn get_sqlstate(error: &sqlx::Error) -> Option<String> {
    Some(error.as_database_error()?.code()?.into_owned())
}

fn find_remedy(error: &sqlx::Error) -> Option<&'static str> {
    const TLS: &str = "check sslmode and sslrootcert in the database URL";
    match error {
        sqlx::Error::Tls(_) => Some(TLS),
        sqlx::Error::Io(io) if io.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()) => Some(TLS),
        _ => match get_sqlstate(error)?.as_str() {
            "28000" | "28P01" => Some("check the user and password in the database URL, and pg_hba.conf"),
            "3D000" => Some("check the database's name in the URL"),
            "42501" => Some(
                "use the outbox's owner or, except to change the schema, a role named in `outbox-relay migrate --relay ROLE`",
            ),
            _ => None,
        },
    }
}

fn format_sql_error(error: &sqlx::Error) -> String {
    let cause = match error {
        sqlx::Error::Database(error) => error.message().trim_start_matches("outbox: ").to_owned(),
        sqlx::Error::Io(error) => format!("cannot reach PostgreSQL: {error}"),
        other => other.to_string(),
    };
    match find_remedy(error) {
        Some(remedy) => format!("{cause}: {remedy}"),
        None => cause,
    }
}
