//! Facts about the server, for `doctor` and the WAL reader.

use super::PUBLICATION;
use super::connection::{BULK_TIMEOUT, Connection, QUERY_TIMEOUT};
use super::error::Result;

const OLD_TRANSACTION_SECONDS: f64 = 60.0;

/// What decides whether the WAL can be streamed.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct ReplicationInfo {
    wal_level: String,
    may_replicate: bool,
    is_published: bool,
    standby_names: String,
    /// The WAL that the named slot retains.
    pub retained_bytes: Option<i64>,
}

/// Why there can be no stream, with the remedy.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum MissingPrerequisite {
    #[error("wal_level is not logical: set it and restart PostgreSQL")]
    WalLevel,
    #[error("the role may not replicate: ALTER ROLE … REPLICATION")]
    Privilege,
    #[error("the publication is missing: run `outbox-relay migrate --publication`")]
    Publication,
    #[error("synchronous_standby_names has *, which would count the relay as a standby: list the standbys by name")]
    StandbyNames,
}

impl ReplicationInfo {
    pub fn check_prerequisites(&self) -> std::result::Result<(), MissingPrerequisite> {
        if self.wal_level != "logical" {
            Err(MissingPrerequisite::WalLevel)
        } else if !self.may_replicate {
            Err(MissingPrerequisite::Privilege)
        } else if !self.is_published {
            Err(MissingPrerequisite::Publication)
        } else if self.standby_names.contains('*') {
            Err(MissingPrerequisite::StandbyNames)
        } else {
            Ok(())
        }
    }

    /// A commit reaches the stream before a synchronous standby has it.
    pub fn has_synchronous_standby(&self) -> bool {
        !self.standby_names.is_empty()
    }
}

pub async fn get_replication_info(connection: &mut Connection, slot: &str) -> Result<ReplicationInfo> {
    let info = sqlx::query_as(
        "SELECT current_setting('wal_level') AS wal_level,
                current_setting('synchronous_standby_names') AS standby_names,
                EXISTS (SELECT FROM pg_roles WHERE rolname = session_user AND (rolreplication OR rolsuper)
                        OR rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')) AS may_replicate,
                EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
                        WHERE pubname = $1 AND pubinsert AND NOT pubviaroot
                          AND prrelid = 'outbox.log'::regclass) AS is_published,
                (SELECT (pg_current_wal_lsn() - restart_lsn)::bigint FROM pg_replication_slots
                 WHERE slot_name = $2) AS retained_bytes",
    );
    connection.fetch_one(QUERY_TIMEOUT, info.bind(PUBLICATION).bind(slot)).await
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct ServerInfo {
    pub version: String,
    pub is_read_only: bool,
    pub has_fsync: bool,
    /// The server listens on another port than the one in the URL.
    pub is_pooled: bool,
    pub is_superuser: bool,
    pub missing_privileges: Vec<String>,
}

pub async fn get_server_info(connection: &mut Connection) -> Result<ServerInfo> {
    let info = sqlx::query_as(
        "SELECT current_setting('server_version') AS version,
                current_setting('transaction_read_only')::boolean AS is_read_only,
                current_setting('fsync')::boolean AS has_fsync,
                inet_server_port() IS DISTINCT FROM $1 AS is_pooled,
                current_setting('is_superuser')::boolean AS is_superuser,
                ARRAY(SELECT name FROM unnest('{outbox.cursors,outbox.relays,outbox.blocked_keys,outbox.parked}'::text[]) name
                      WHERE NOT has_table_privilege(name, 'UPDATE')
                      UNION ALL
                      SELECT 'outbox.' || proname FROM pg_proc
                      WHERE pronamespace = 'outbox'::regnamespace
                        AND proname IN ('poll', 'acquire_leases', 'park_events', 'truncate_leaf', 'get_partition_status')
                        AND NOT has_function_privilege(oid, 'EXECUTE')) AS missing_privileges",
    );
    let address = connection.address();
    let port = address.get_socket_directory().is_none().then_some(i32::from(address.options().get_port()));
    connection.fetch_one(QUERY_TIMEOUT, info.bind(port)).await
}

/// The attached tables whose trigger does not fire under every `session_replication_role`.
pub async fn find_bypassable_attachments(connection: &mut Connection) -> Result<Vec<String>> {
    let find = sqlx::query_as(
        "SELECT ARRAY(SELECT tgrelid::regclass::text FROM pg_trigger
                      WHERE tgfoid = to_regproc('outbox.forward') AND tgparentid = 0 AND tgenabled <> 'A' ORDER BY 1)",
    );
    connection.fetch_one(QUERY_TIMEOUT, find).await.map(|(tables,)| tables)
}

/// What could delay retention or vacuum.
#[derive(Clone, Debug)]
pub struct RetentionInfo {
    pub seconds_since_switch: f64,
    pub log_bytes: i64,
    pub old_transactions: Vec<OldTransaction>,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct OldTransaction {
    /// Its process, or its name if it is prepared.
    pub description: String,
    pub age_seconds: f64,
    pub locks_outbox: bool,
}

pub async fn get_retention_info(connection: &mut Connection) -> Result<RetentionInfo> {
    // Sizes come from the files, so nothing is scanned.
    let log = sqlx::query_as(
        "SELECT extract(epoch FROM now() - switched_at)::float8,
                (SELECT coalesce(sum(pg_table_size(relation)), 0)::bigint FROM outbox.leaves)
         FROM outbox.shard",
    );
    // Another role's start time is hidden without pg_read_all_stats, and then it is left out.
    let transactions = sqlx::query_as(
        "WITH holders AS MATERIALIZED (
             SELECT min(pid) AS pid, array_agg(transactionid) FILTER (WHERE transactionid IS NOT NULL) AS xids
             FROM pg_locks GROUP BY virtualtransaction
             HAVING bool_or(relation IN (SELECT oid FROM pg_class WHERE relnamespace = 'outbox'::regnamespace AND relispartition)))
         SELECT * FROM (
             SELECT format('process %s (%s)', pid, coalesce(nullif(application_name, ''), usename)) AS description,
                    extract(epoch FROM now() - xact_start)::float8 AS age_seconds,
                    EXISTS (SELECT FROM holders WHERE holders.pid = a.pid) AS locks_outbox
             FROM pg_stat_activity a WHERE datname = current_database() AND backend_type = 'client backend'
             UNION ALL
             SELECT format('prepared transaction %L', gid), extract(epoch FROM now() - prepared)::float8,
                    EXISTS (SELECT FROM holders WHERE transaction = ANY (xids))
             FROM pg_prepared_xacts WHERE database = current_database()) open
         WHERE age_seconds > $1 ORDER BY age_seconds DESC LIMIT 10",
    );
    let (seconds_since_switch, log_bytes) = connection.fetch_one(BULK_TIMEOUT, log).await?;
    let old_transactions = connection.fetch_all(QUERY_TIMEOUT, transactions.bind(OLD_TRANSACTION_SECONDS)).await?;
    Ok(RetentionInfo { seconds_since_switch, log_bytes, old_transactions })
}
