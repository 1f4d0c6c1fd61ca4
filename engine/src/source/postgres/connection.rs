//! A connection that is opened on demand, and the settings and timeouts of its transactions.

use std::time::Duration;

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::{AssertSqlSafe, Connection as _, FromRow, PgConnection, Postgres, Row};

use super::error::{Error, Result, get_sqlstate};
use super::{Address, SCHEMA_VERSION};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// For a step of the running relay. Shorter than a lease, so that a dead connection is replaced
/// before the lease expires.
pub(super) const QUERY_TIMEOUT: Duration = Duration::from_secs(3);

/// For a step that moves many events or changes many tables.
pub(super) const BULK_TIMEOUT: Duration = Duration::from_secs(30);

/// For an operator's command that may have to search the log.
pub(super) const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);

type Query<'q, T> = sqlx::query::QueryAs<'q, Postgres, T, PgArguments>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TransactionKind {
    Durable,
    /// Its commit does not wait for the disk, since a crash that loses it only causes duplicates.
    /// Its statements are planned once, in a way that still suits a table that was empty then.
    Routine,
    /// One call of a function that has its own settings, with every other name qualified. Where the
    /// role's defaults allow, it runs without BEGIN and COMMIT, which would triple its round trips.
    SingleCall,
}

/// One connection to a shard.
///
/// A call takes the session out and puts it back only on success. So after an error or a timeout,
/// when it may be half-open or on a server that is no longer the primary, it is closed.
pub struct Connection {
    address: Address,
    session: Option<Session>,
}

struct Session {
    connection: PgConnection,
    /// READ COMMITTED, and no timeout shorter than ours.
    has_suitable_defaults: bool,
    /// From PostgreSQL 17.
    has_transaction_timeout: bool,
}

impl Connection {
    pub fn new(address: Address) -> Self {
        Self { address, session: None }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn is_connected(&self) -> bool {
        self.session.is_some()
    }

    pub fn disconnect(&mut self) {
        self.session = None;
    }

    /// Runs `work` in a transaction, on a database that has this relay's schema version.
    pub(super) async fn run_transaction<T>(
        &mut self,
        kind: TransactionKind,
        timeout: Duration,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T>,
    ) -> Result<T> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => {
                let mut session = Session::open(&self.address).await?;
                session.run_transaction(TransactionKind::Durable, CONNECT_TIMEOUT, check_schema_version).await?;
                session
            }
        };
        let value = session.run_transaction(kind, timeout, work).await?;
        self.session = Some(session);
        Ok(value)
    }

    /// Runs one statement in a transaction of its own.
    pub(super) async fn fetch_all<T>(&mut self, timeout: Duration, query: Query<'_, T>) -> Result<Vec<T>>
    where
        T: Send + Unpin + for<'r> FromRow<'r, PgRow>,
    {
        self.run_transaction(TransactionKind::Durable, timeout, async |database| Ok(query.fetch_all(database).await?))
            .await
    }

    /// For a query that returns no row only when the outbox's tables are empty, as after a schema-only restore.
    pub(super) async fn fetch_one<T>(&mut self, timeout: Duration, query: Query<'_, T>) -> Result<T>
    where
        T: Send + Unpin + for<'r> FromRow<'r, PgRow>,
    {
        self.fetch_all(timeout, query).await?.pop().ok_or(Error::NotInstalled)
    }

    /// Runs a script that pins its own `search_path`, in one transaction of a new session. It needs no
    /// installed outbox. Returns the first column of its last row.
    pub async fn run_script(&self, sql: &str) -> Result<Option<String>> {
        let mut session = Session::open(&self.address).await?;
        let sql = format!("SET LOCAL search_path TO DEFAULT;\n{sql}");
        let run_script =
            async |database: &mut PgConnection| Ok(sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(database).await?);
        let rows = session.run_transaction(TransactionKind::Durable, COMMAND_TIMEOUT, run_script).await?;
        Ok(rows.last().and_then(|row| row.try_get(0).ok()))
    }
}

impl Session {
    async fn open(address: &Address) -> Result<Self> {
        with_timeout(CONNECT_TIMEOUT, async {
            let mut connection = PgConnection::connect_with(address.options()).await?;
            // reset_val is the role's default, whatever this transaction has set.
            let defaults = sqlx::raw_sql(
                "SET LOCAL statement_timeout = '10s'; SET LOCAL search_path = pg_catalog, pg_temp;
                 SELECT bool_and(CASE WHEN name = 'default_transaction_isolation' THEN reset_val = 'read committed'
                                      ELSE reset_val::integer NOT BETWEEN 1 AND 9999 END),
                        bool_or(name = 'transaction_timeout')
                 FROM pg_settings WHERE name IN ('default_transaction_isolation', 'statement_timeout', 'transaction_timeout')",
            );
            let row = defaults.fetch_one(&mut connection).await?;
            Ok(Self { connection, has_suitable_defaults: row.try_get(0)?, has_transaction_timeout: row.try_get(1)? })
        })
        .await
    }

    async fn run_transaction<T>(
        &mut self,
        kind: TransactionKind,
        timeout: Duration,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T>,
    ) -> Result<T> {
        with_timeout(timeout, async {
            if kind == TransactionKind::SingleCall && self.has_suitable_defaults {
                return work(&mut self.connection).await;
            }
            sqlx::raw_sql(AssertSqlSafe(self.build_begin(kind, timeout))).execute(&mut self.connection).await?;
            let value = work(&mut self.connection).await?;
            sqlx::raw_sql("COMMIT").execute(&mut self.connection).await?;
            Ok(value)
        })
        .await
    }

    /// The server has the timeouts too, so a relay that is suspended in a transaction leaves no lock behind.
    fn build_begin(&self, kind: TransactionKind, timeout: Duration) -> String {
        let mut sql = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = {}; SET LOCAL lock_timeout = 0; \
             SET LOCAL idle_in_transaction_session_timeout = {}; SET LOCAL search_path = pg_catalog, pg_temp; \
             SET LOCAL jit = off;",
            timeout.as_millis(),
            QUERY_TIMEOUT.as_millis(),
        );
        if self.has_transaction_timeout {
            sql += "SET LOCAL transaction_timeout = 0;";
        }
        if kind == TransactionKind::Routine {
            sql += "SET LOCAL synchronous_commit = off; SET LOCAL plan_cache_mode = force_generic_plan; \
                    SET LOCAL enable_seqscan = off;";
        }
        sql
    }
}

async fn check_schema_version(database: &mut PgConnection) -> Result<()> {
    match sqlx::query_scalar("SELECT outbox.schema_version()").fetch_one(database).await {
        Ok(SCHEMA_VERSION) => Ok(()),
        Ok(other) => Err(Error::SchemaVersion(other)),
        Err(error) if matches!(get_sqlstate(&error).as_deref(), Some("3F000" | "42883")) => Err(Error::NotInstalled),
        Err(error) => Err(error.into()),
    }
}

/// sqlx has no timeouts, and would wait on a half-open socket for ever.
async fn with_timeout<T>(timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(timeout, work).await.unwrap_or(Err(Error::Timeout(timeout)))
}
