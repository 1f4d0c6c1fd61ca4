//! Simulated applications that write events and record them in the ledger. They reconnect after a database crash.

use crate::audit::{Ledger, Outcome, create_histogram};
use crate::generator::{EVENT_TYPE, Event, EventGenerator};
use crate::workload::{EventTable, HeaderColumns, Workload};
use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use rand::prelude::*;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, PgConnection};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

/// The `application_name` of the harness's own connections.
pub const APPLICATION_NAME: &str = "outbox-bench";

/// How long a writer keeps trying to reach its database.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn connect(url: &str) -> Result<PgConnection> {
    let options = url.parse::<PgConnectOptions>()?.application_name(APPLICATION_NAME).extra_float_digits(None);
    options.disable_statement_logging().connect().await.context("connecting to PostgreSQL")
}

/// Runs SQL that the harness composed itself; it may hold several statements.
pub async fn execute(connection: &mut PgConnection, sql: &str) -> sqlx::Result<()> {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map(drop)
}

/// Inserts and commits the events of one workload. Shared by all its writers.
struct EventInserter {
    url: String,
    workload: Workload,
    ledger: Ledger,
    generator: EventGenerator,
    single_row_sql: Arc<str>,
    multi_row_sql: Arc<str>,
}

/// The single-row and the multi-row INSERT. Their parameters are id, topic, key, payload and, with
/// headers, the value from [`format_header_parameter`].
fn build_insert_statements(workload: &Workload) -> (String, String) {
    let EventTable { name, columns, header_columns } = workload.table;
    let (header_names, header_values) = match (workload.headers, header_columns) {
        (false, _) => ("", String::new()),
        (true, HeaderColumns::Json) => (", headers", ", $5::jsonb".to_owned()),
        (true, HeaderColumns::Text) => (", type, traceparent", format!(", '{EVENT_TYPE}', $5")),
    };
    let insert = format!("INSERT INTO {name} ({columns}{header_names})");
    let rows = match workload.headers {
        true => "unnest($1, $3, $4, $5) AS event (id, key, payload, header)",
        false => "unnest($1, $3, $4) AS event (id, key, payload)",
    };
    (
        format!("{insert} VALUES ($1, $2, $3, $4{header_values})"),
        format!("{insert} SELECT id, $2, key, payload{} FROM {rows}", header_values.replace("$5", "header")),
    )
}

fn format_header_parameter(event: &Event, header_columns: HeaderColumns) -> Option<String> {
    match header_columns {
        HeaderColumns::Json => event.format_headers_json(),
        HeaderColumns::Text => event.traceparent.clone(),
    }
}

impl EventInserter {
    fn new(url: &str, ledger: &Ledger, workload: &Workload) -> Result<Self> {
        workload.validate()?;
        let (single_row_sql, multi_row_sql) = build_insert_statements(workload);
        Ok(Self {
            url: url.to_owned(),
            workload: workload.clone(),
            ledger: ledger.clone(),
            generator: EventGenerator::new(ledger, workload),
            single_row_sql: single_row_sql.into(),
            multi_row_sql: multi_row_sql.into(),
        })
    }

    /// Inserts one event per key, and leaves them uncommitted in the ledger.
    async fn insert_events(&self, connection: &mut PgConnection, keys: &[&str]) -> sqlx::Result<Range<u64>> {
        let Workload { topic, table, headers: has_headers, .. } = &self.workload;
        let (serials, events) = self.generator.generate_events(keys);
        let headers: Vec<_> = events.iter().map(|event| format_header_parameter(event, table.header_columns)).collect();
        let query = if let [event] = &events[..] {
            let query = sqlx::query(AssertSqlSafe(self.single_row_sql.clone()));
            let query = query.bind(event.id).bind(topic).bind(event.key).bind(event.payload);
            if *has_headers { query.bind(&headers[0]) } else { query }
        } else {
            let (ids, payloads): (Vec<_>, Vec<_>) = events.iter().map(|event| (event.id, event.payload)).unzip();
            let query = sqlx::query(AssertSqlSafe(self.multi_row_sql.clone()));
            let query = query.bind(ids).bind(topic).bind(keys).bind(payloads);
            if *has_headers { query.bind(&headers) } else { query }
        };
        query.execute(connection).await?;
        Ok(serials)
    }

    async fn commit_events(
        &self,
        connection: &mut PgConnection,
        statement: &str,
        serials: Range<u64>,
    ) -> sqlx::Result<()> {
        self.ledger.record_outcome(serials.clone(), Outcome::Unknown);
        execute(connection, statement).await?;
        self.ledger.record_outcome(serials, Outcome::Committed);
        Ok(())
    }
}

/// Commits a backlog of `event_count` events as fast as possible, in large transactions and with no aggregate
/// rows. Nothing else may write the same keys meanwhile.
pub async fn load_backlog(url: &str, ledger: &Ledger, workload: &Workload, event_count: u64) -> Result<()> {
    const CONNECTION_COUNT: i32 = 2;
    let inserter = &EventInserter::new(url, ledger, workload)?;
    let batch_size = ((1 << 20) / workload.get_mean_payload_bytes()).min(2000);
    // All connections generate the same key sequence, and each inserts a disjoint subset, which preserves per-key order.
    let loaders = (0..CONNECTION_COUNT).map(|connection_index| async move {
        let mut connection = connect(url).await?;
        let mut rng = SmallRng::seed_from_u64(workload.seed);
        let mut keys = (0..event_count)
            .map(|_| workload.choose_key(&mut rng))
            .filter(|(aggregate_id, _)| aggregate_id % CONNECTION_COUNT == connection_index);
        loop {
            let owned: Vec<_> = keys.by_ref().take(batch_size).collect();
            if owned.is_empty() {
                return anyhow::Ok(());
            }
            let keys: Vec<_> = owned.iter().map(|(_, key)| key.as_str()).collect();
            execute(&mut connection, "BEGIN").await?;
            let serials = inserter.insert_events(&mut connection, &keys).await?;
            inserter.commit_events(&mut connection, "COMMIT", serials).await?;
        }
    });
    futures_util::future::try_join_all(loaders).await.map(drop)
}

/// Running writers. Dropping them abandons their transactions.
pub struct Writers {
    tasks: JoinSet<Result<Histogram<u64>>>,
    stop: CancellationToken,
}

impl Writers {
    /// Creates the business table `aggregates` if it is missing, and starts writing.
    pub async fn start(url: &str, ledger: &Ledger, workload: &Workload) -> Result<Self> {
        let inserter = Arc::new(EventInserter::new(url, ledger, workload)?);
        let schema = format!(
            "CREATE TABLE IF NOT EXISTS aggregates (id int PRIMARY KEY, version bigint NOT NULL DEFAULT 0) WITH (fillfactor = 70);
             INSERT INTO aggregates (id) SELECT generate_series((SELECT coalesce(max(id), 0) + 1 FROM aggregates), {}) ON CONFLICT DO NOTHING",
            workload.keys
        );
        execute(&mut connect(url).await?, &schema).await?;
        let mut writers = Vec::new();
        for index in 0..workload.writers {
            writers.push(Writer {
                inserter: inserter.clone(),
                connection: connect(url).await?,
                rng: SmallRng::seed_from_u64(workload.seed.wrapping_mul(1000).wrapping_add(index as u64)),
                gid: format!("outbox-bench-{:016x}", rand::random::<u64>()),
            });
        }
        let (stop, start) = (CancellationToken::new(), Instant::now());
        let tasks =
            writers.into_iter().enumerate().map(|(index, writer)| writer.run(index, start, stop.clone())).collect();
        Ok(Self { tasks, stop })
    }

    /// Lets each writer finish its transaction. Returns the transaction latencies in microseconds, measured
    /// from their scheduled start, or the first error that was not an outage.
    pub async fn stop(mut self) -> Result<Histogram<u64>> {
        self.stop.cancel();
        let mut combined = create_histogram();
        while let Some(latency) = self.tasks.join_next().await {
            combined.add(latency??)?;
        }
        Ok(combined)
    }
}

struct Writer {
    inserter: Arc<EventInserter>,
    connection: PgConnection,
    rng: SmallRng,
    /// The global id of its prepared transactions.
    gid: String,
}

fn is_outage(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Database(error) => {
            error.code().is_some_and(|code| code.starts_with("57P") || code.starts_with("08") || code == "25006")
        }
        other => matches!(other, sqlx::Error::Io(_) | sqlx::Error::Protocol(_)),
    }
}

impl Writer {
    async fn run(mut self, index: usize, start: Instant, stop: CancellationToken) -> Result<Histogram<u64>> {
        let Workload { rate, writers, events_per_transaction, .. } = self.inserter.workload;
        let mut latency = create_histogram();
        for transaction_index in (index..).step_by(writers) {
            // The schedule is fixed, which avoids coordinated omission: a stall counts for every delayed transaction.
            let offset =
                rate.map(|rate| Duration::from_secs_f64((transaction_index * events_per_transaction) as f64 / rate));
            let scheduled_at = offset.map_or_else(Instant::now, |offset| start + offset);
            if scheduled_at > Instant::now() {
                stop.run_until_cancelled(sleep_until(scheduled_at)).await;
            }
            if stop.is_cancelled() {
                break;
            }
            match self.run_transaction().await {
                Ok(()) => latency.saturating_record(scheduled_at.elapsed().as_micros() as u64),
                Err(error) if is_outage(&error) => self.reconnect_with_retries().await?,
                Err(error) => return Err(error).context("a writer's transaction failed"),
            }
        }
        Ok(latency)
    }

    async fn run_transaction(&mut self) -> sqlx::Result<()> {
        let Self { inserter, connection, rng, gid } = self;
        let workload = &inserter.workload;
        let (aggregate_id, key) = workload.choose_key(rng);
        let keys = vec![key.as_str(); workload.events_per_transaction];
        let is_slow = rng.random_bool(workload.slow_commits);
        // A slow transaction gets its transaction id well before the aggregate's lock.
        let begin = if is_slow { "BEGIN; SELECT pg_current_xact_id(), pg_sleep(0.005)" } else { "BEGIN" };
        execute(connection, begin).await?;
        let early_serials =
            if workload.insert_first { Some(inserter.insert_events(connection, &keys).await?) } else { None };
        sqlx::query("UPDATE aggregates SET version = version + 1 WHERE id = $1")
            .bind(aggregate_id)
            .execute(&mut *connection)
            .await?;
        if let Some(serials) = &early_serials {
            inserter.ledger.move_to_end_of_order(serials.clone());
        }
        // Before the lock, this would allocate positions in an order that nothing guarantees.
        if rng.random_bool(workload.immediate_constraints) {
            execute(connection, "SET CONSTRAINTS ALL IMMEDIATE").await?;
        }
        if rng.random_bool(workload.savepoints) {
            execute(connection, "SAVEPOINT attempt").await?;
            inserter.insert_events(connection, &keys[..1]).await?;
            execute(connection, "ROLLBACK TO attempt").await?;
        }
        let serials = match early_serials {
            Some(serials) => serials,
            None => inserter.insert_events(connection, &keys).await?,
        };
        let is_two_phase = rng.random_bool(workload.prepared);
        if is_two_phase {
            execute(connection, &format!("PREPARE TRANSACTION '{gid}'")).await?;
        }
        if is_slow {
            sleep(Duration::from_millis(rng.random_range(1..100))).await;
        }
        let suffix = if is_two_phase { format!(" PREPARED '{gid}'") } else { String::new() };
        if rng.random_bool(workload.rollbacks) {
            return execute(connection, &format!("ROLLBACK{suffix}")).await;
        }
        inserter.commit_events(connection, &format!("COMMIT{suffix}"), serials).await
    }

    async fn reconnect_with_retries(&mut self) -> Result<()> {
        let deadline = Instant::now() + RECONNECT_TIMEOUT;
        loop {
            sleep(Duration::from_millis(50)).await;
            match self.reconnect().await {
                Err(_) if Instant::now() < deadline => {}
                result => return result,
            }
        }
    }

    /// A prepared transaction survives a crash, and would hold its aggregate's lock indefinitely.
    async fn reconnect(&mut self) -> Result<()> {
        self.connection = connect(&self.inserter.url).await?;
        let prepared = sqlx::query("SELECT FROM pg_prepared_xacts WHERE gid = $1").bind(&self.gid);
        if prepared.fetch_optional(&mut self.connection).await?.is_some() {
            execute(&mut self.connection, &format!("ROLLBACK PREPARED '{}'", self.gid)).await?;
        }
        Ok(())
    }
}
