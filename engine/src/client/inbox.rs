//! Lets a consumer apply each event once, though it may receive duplicates.
//!
//! ```no_run
//! use outbox_relay::inbox;
//!
//! # async fn example(pool: sqlx::PgPool, id: uuid::Uuid) -> sqlx::Result<()> {
//! inbox::install(&pool).await?;
//!
//! // For each message, with the id from its header `id`:
//! let mut transaction = pool.begin().await?;
//! if inbox::first_time(&mut transaction, "billing", id).await? {
//!     sqlx::query("UPDATE totals SET orders = orders + 1").execute(&mut *transaction).await?;
//! }
//! transaction.commit().await?;
//! # Ok(()) }
//! ```

use std::time::Duration;

use sqlx::{PgExecutor, PgTransaction};
use uuid::Uuid;

/// The SQL that [`install`] runs, for a migration tool of your own.
pub const SCHEMA: &str = include_str!("../../migrations/inbox.sql");

/// Creates the schema `inbox`, which needs no outbox. Safe to repeat while consumers run.
pub async fn install(database: impl PgExecutor<'_>) -> sqlx::Result<()> {
    database.execute(sqlx::raw_sql(SCHEMA)).await.map(drop)
}

/// Lets a role other than the inbox's owner call [`first_time`].
pub async fn grant(database: impl PgExecutor<'_>, role: &str) -> sqlx::Result<()> {
    sqlx::query("SELECT inbox.grant_consumer($1)").bind(role).execute(database).await.map(drop)
}

/// Sets how long an id is remembered, at least. A new inbox has seven days.
pub async fn set_retention(database: impl PgExecutor<'_>, retention: Duration) -> sqlx::Result<()> {
    let set = sqlx::query("SELECT inbox.set_retention(make_interval(secs => $1))");
    set.bind(retention.as_secs_f64()).execute(database).await.map(drop)
}

/// Whether `consumer` has yet to apply this event. The id is remembered only if `transaction`
/// commits, so apply the event in that same transaction.
///
/// If another transaction is applying the event, this waits for its outcome. Above READ COMMITTED
/// it may then fail with a serialization failure, to be retried like any other.
pub async fn first_time(transaction: &mut PgTransaction<'_>, consumer: &str, id: Uuid) -> sqlx::Result<bool> {
    sqlx::query_scalar("SELECT inbox.first_time($1, $2)").bind(consumer).bind(id).fetch_one(&mut **transaction).await
}
