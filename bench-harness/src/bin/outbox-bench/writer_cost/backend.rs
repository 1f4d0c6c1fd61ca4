//! Runs transactions on one connection, and reads the CPU time of its backend process.

use super::variant::{Batch, InboxQuery, Operation, WriteMethod};
use crate::meter::{find_backend_process, read_process_cpu_seconds};
use crate::poller;
use crate::system::DEBEZIUM_TABLE;
use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use outbox_bench::audit::Ledger;
use outbox_bench::generator::{EVENT_TYPE, Event, EventGenerator};
use outbox_bench::workload::{EventTable, Workload};
use outbox_bench::writers::{connect, execute};
use serde_json::Value;
use sqlx::postgres::PgArguments;
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, PgConnection, Postgres};
use std::collections::HashMap;
use std::time::Instant;
use uuid::Uuid;

pub const AGGREGATE_COUNT: i32 = 10_000;

const TOPIC: &str = "orders";

/// A sample lasts a few milliseconds. Large payloads get fewer transactions, which bounds disk use.
const MAX_TRANSACTIONS_PER_SAMPLE: usize = 20;
const MAX_PAYLOAD_BYTES_PER_SAMPLE: usize = 300_000;

/// Means per transaction.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// `None` if the backend process is not visible.
    pub cpu_micros: Option<f64>,
    pub elapsed_micros: f64,
}

pub struct Backend {
    connection: PgConnection,
    pid: Option<i32>,
    generators: HashMap<Batch, EventGenerator>,
    /// The id that the inbox recorded last.
    last_inbox_id: Uuid,
    initial_backlog: i64,
    /// Events that this connection committed to the outbox.
    written_count: i64,
}

impl Backend {
    pub async fn connect(url: &str) -> Result<Self> {
        let mut connection = connect(url).await?;
        let mut backend = Self {
            pid: find_backend_process(&mut connection).await?.map(|process| process.pid),
            initial_backlog: fetch_backlog(&mut connection).await?,
            connection,
            generators: HashMap::new(),
            last_inbox_id: Uuid::nil(),
            written_count: 0,
        };
        backend.query_inbox(InboxQuery::NewId).await?;
        Ok(backend)
    }

    /// Pins the backend and all threads of this process to one CPU. A wake-up on another CPU costs more,
    /// so the scheduler's placement of two backends would otherwise bias their ratio.
    pub fn pin_to_one_cpu(&self) -> Result<()> {
        let backend_pid = self.pid.context("the backend process is not visible")?;
        let allowed_cpus = sched_getaffinity(Pid::this())?;
        let cpu = (0..CpuSet::count()).rfind(|cpu| allowed_cpus.is_set(*cpu) == Ok(true));
        let mut cpu_set = CpuSet::new();
        cpu_set.set(cpu.context("the CPU affinity mask is empty")?)?;
        sched_setaffinity(Pid::from_raw(backend_pid), &cpu_set)?;
        for task in procfs::process::Process::myself()?.tasks()?.flatten() {
            // A thread of the blocking pool may have exited by now.
            let _ = sched_setaffinity(Pid::from_raw(task.tid), &cpu_set);
        }
        Ok(())
    }

    pub async fn measure_operation(&mut self, operation: Operation) -> Result<Sample> {
        let transaction_count = match operation {
            Operation::Write(_, batch) => (MAX_PAYLOAD_BYTES_PER_SAMPLE / (batch.event_count * batch.payload_bytes))
                .clamp(1, MAX_TRANSACTIONS_PER_SAMPLE),
            _ => MAX_TRANSACTIONS_PER_SAMPLE,
        };
        // The first transaction refills the CPU caches after the previous variant, and is not measured.
        self.run_operation(operation).await?;
        let (start_cpu, start) = (self.pid.and_then(read_process_cpu_seconds), Instant::now());
        for _ in 0..transaction_count {
            self.run_operation(operation).await?;
        }
        let (end_cpu, elapsed) = (self.pid.and_then(read_process_cpu_seconds), start.elapsed());
        let to_mean_micros = |seconds: f64| seconds * 1e6 / transaction_count as f64;
        Ok(Sample {
            cpu_micros: end_cpu.zip(start_cpu).map(|(end, start)| to_mean_micros(end - start)),
            elapsed_micros: to_mean_micros(elapsed.as_secs_f64()),
        })
    }

    /// The number of events written to the outbox, and the growth of its backlog, since `connect`.
    pub async fn get_event_counts(&mut self) -> Result<(i64, i64)> {
        Ok((self.written_count, fetch_backlog(&mut self.connection).await? - self.initial_backlog))
    }

    async fn run_operation(&mut self, operation: Operation) -> Result<()> {
        if let Operation::Inbox(query) = operation {
            return self.query_inbox(query).await;
        }
        let aggregate_id = rand::random_range(1..=AGGREGATE_COUNT);
        execute(&mut self.connection, "BEGIN").await?;
        let update = sqlx::query("UPDATE aggregates SET version = version + 1 WHERE id = $1").bind(aggregate_id);
        update.execute(&mut self.connection).await?;
        if let Operation::Write(method, batch) = operation {
            self.write_events(method, batch, &aggregate_id.to_string()).await?;
        }
        Ok(execute(&mut self.connection, "COMMIT").await?)
    }

    async fn write_events(&mut self, method: WriteMethod, batch: Batch, key: &str) -> Result<()> {
        let generator = self.generators.entry(batch).or_insert_with(|| {
            let workload = Workload { payload_bytes: vec![batch.payload_bytes], ..Workload::default() };
            EventGenerator::new(&Ledger::default(), &workload)
        });
        let (_, events) = generator.generate_events(&vec![key; batch.event_count]);
        let query = match method {
            WriteMethod::Insert => build_outbox_insert(&events),
            WriteMethod::Append => build_append_call(&events),
            WriteMethod::AttachedTable => build_table_insert(DEBEZIUM_TABLE, &events),
            WriteMethod::PlainTable => build_table_insert(poller::TABLE, &events),
        };
        query.execute(&mut self.connection).await?;
        if method != WriteMethod::PlainTable {
            self.written_count += events.len() as i64;
        }
        Ok(())
    }

    async fn query_inbox(&mut self, query: InboxQuery) -> Result<()> {
        if query == InboxQuery::NewId {
            self.last_inbox_id = Uuid::new_v4();
        }
        let sql = match query {
            InboxQuery::NewId | InboxQuery::DuplicateId => "SELECT inbox.first_time('bench', $1)",
            InboxQuery::RoundTrip => "SELECT $1 IS NULL",
        };
        let actual: bool = sqlx::query_scalar(sql).bind(self.last_inbox_id).fetch_one(&mut self.connection).await?;
        ensure!(actual == (query == InboxQuery::NewId), "unexpected inbox result: query={query:?}, actual={actual}");
        Ok(())
    }
}

async fn fetch_backlog(connection: &mut PgConnection) -> Result<i64> {
    Ok(sqlx::query_scalar("SELECT sum(backlog)::bigint FROM outbox.status()").fetch_one(connection).await?)
}

type Statement = Query<'static, Postgres, PgArguments>;

/// `($1, $2), ($3, $4)` for two rows of two columns.
fn format_placeholders(row_count: usize, column_count: usize) -> String {
    let format_row = |row| {
        let placeholders: Vec<_> =
            (1..=column_count).map(|column| format!("${}", row * column_count + column)).collect();
        format!("({})", placeholders.join(", "))
    };
    (0..row_count).map(format_row).collect::<Vec<_>>().join(", ")
}

fn build_headers_json(event: &Event) -> Value {
    event.get_headers().collect()
}

fn build_outbox_insert(events: &[Event]) -> Statement {
    let rows = format_placeholders(events.len(), 4);
    let sql = format!("INSERT INTO outbox.events (topic, key, payload, headers) VALUES {rows}");
    events.iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, event| {
        query.bind(TOPIC).bind(event.key).bind(event.payload).bind(build_headers_json(event))
    })
}

fn build_append_call(events: &[Event]) -> Statement {
    let sql = "SELECT outbox.append_events(topic => $1::text[], key => $2::text[], payload => $3::text[], \
               headers => $4::jsonb[])";
    let (keys, payloads): (Vec<_>, Vec<_>) = events.iter().map(|event| (event.key, event.payload)).unzip();
    let headers: Vec<_> = events.iter().map(build_headers_json).collect();
    sqlx::query(sql).bind(vec![TOPIC; events.len()]).bind(keys).bind(payloads).bind(headers)
}

fn build_table_insert(EventTable { name, columns, .. }: EventTable, events: &[Event]) -> Statement {
    let rows = format_placeholders(events.len(), 6);
    let sql = format!("INSERT INTO {name} ({columns}, type, traceparent) VALUES {rows}");
    events.iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, event| {
        query.bind(event.id).bind(TOPIC).bind(event.key).bind(event.payload).bind(EVENT_TYPE).bind(&event.traceparent)
    })
}
