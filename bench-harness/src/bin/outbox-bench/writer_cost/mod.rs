//! The backend CPU that the outbox adds to a writer's transaction, and the cost of the inbox.
//!
//! A machine's speed drifts by more than the differences to be measured. So a run consists of many
//! short rounds, each of which executes every variant, and values are only compared within a round.

mod backend;
mod statistics;
mod variant;

use crate::environment::Environment;
use crate::poller;
use crate::report::{Measure, Report, Section};
use crate::system::{DEBEZIUM_SCHEMA, create_peer_table};
use anyhow::{Context, Result, ensure};
use backend::{AGGREGATE_COUNT, Backend};
use outbox_bench::relay::RelayCommand;
use outbox_bench::writers::{connect, execute};
use statistics::{Round, summarize_variant};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use variant::{Database, Operation, Variant, build_variants};

/// Lets PostgreSQL fill its caches and choose generic plans on new connections.
const WARM_UP_ROUNDS: usize = 2;

#[derive(clap::Args)]
pub struct Options {
    /// A released outbox-relay. It migrates a second database, and the report gives ratios to that
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// The number of runs. Each uses new connections and yields the median of its rounds
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// The length of each run
    #[arg(long, default_value = "8s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub async fn run(environment: &Environment, options: &Options, report: &mut Report) -> Result<()> {
    let urls = create_databases(environment, options).await?;
    let url = &urls[Database::Current as usize];
    let schema_version: i32 =
        sqlx::query_scalar("SELECT outbox.schema_version()::int").fetch_one(&mut connect(url).await?).await?;
    let variants = build_variants(schema_version >= 2, options.baseline.is_some());

    // The wait for the disk is the same for all variants, and would limit the number of rounds.
    // The outbox overrides `synchronous_commit = off`, so `fsync` is turned off instead.
    if environment.owns_postgres() {
        for sql in ["ALTER SYSTEM SET fsync = off", "SELECT pg_reload_conf()"] {
            execute(&mut connect(url).await?, sql).await?;
        }
    }
    let fsync = if environment.owns_postgres() { "fsync off" } else { "the server's fsync setting" };
    let setup = format!("on one connection with prepared statements and {fsync}");
    let mut writer_section = Section::new(
        "writer cost",
        &format!(
            "One UPDATE and one statement with the events per transaction, {setup}. Events have one key, two headers \
             and 256 bytes unless stated. Added CPU is the difference to the UPDATE alone."
        ),
    );
    let mut inbox_section = Section::new("inbox cost", &format!("One statement per transaction, {setup}."));

    environment.progress.set_length(options.repeats.into());
    let (mut round_count, mut pin_error) = (0, None);
    for run_number in 1..=options.repeats {
        environment.report_progress(format!("writer cost: run {run_number} of {}", options.repeats));
        let mut backends = futures_util::future::try_join_all(urls.iter().map(|url| Backend::connect(url))).await?;
        pin_error = backends.iter().try_for_each(Backend::pin_to_one_cpu).err().or(pin_error);
        let rounds = run_rounds(&mut backends, &variants, options.duration).await?;
        round_count += rounds.len();
        for (index, variant) in variants.iter().enumerate() {
            let is_inbox = matches!(variant.operation, Operation::Inbox(_));
            let section = if is_inbox { &mut inbox_section } else { &mut writer_section };
            section.push(&variant.label, summarize_variant(&variants, index, &rounds));
        }
        environment.progress.inc(1);
    }
    writer_section.notes.push(format!("Each run is the median of its rounds; there were {round_count} in total."));
    writer_section.notes.push(match pin_error {
        None => "The client and the backends were pinned to one CPU.".into(),
        Some(error) => format!("Ratios vary more, because the backends could not be pinned to a CPU: {error}."),
    });
    if writer_section.rows.iter().all(|row| row.get_summary(Measure::BackendCpu).is_none()) {
        writer_section.notes.push("Backend CPU cannot be read: the server's processes are not visible.".into());
    }
    report.add(writer_section)?;
    report.add(inbox_section)
}

/// Returns the URLs, indexed by [`Database`].
async fn create_databases(environment: &Environment, options: &Options) -> Result<Vec<String>> {
    let mut commands = vec![environment.build_relay_command()?];
    if let Some(path) = &options.baseline {
        let binary = which::which(path).with_context(|| format!("--baseline: no executable at {}", path.display()))?;
        commands.push(RelayCommand::new(binary));
    }
    let aggregates = format!(
        "CREATE TABLE aggregates (id int PRIMARY KEY, version bigint NOT NULL DEFAULT 0) WITH (fillfactor = 70);
         INSERT INTO aggregates (id) SELECT generate_series(1, {AGGREGATE_COUNT}); ANALYZE aggregates"
    );
    let mut urls = Vec::new();
    for command in commands {
        let (_, url) = environment.create_database().await?;
        let command = command.database(&url);
        execute(&mut connect(&url).await?, &aggregates).await?;
        create_peer_table(&url, &poller::build_schema_sql(false, 1), "polled").await?;
        create_peer_table(&url, DEBEZIUM_SCHEMA, "routed").await?;
        let headers = "jsonb_build_object('type', type, 'traceparent', traceparent)";
        for arguments in [&["migrate"][..], &["attach", "routed", "--headers", headers], &["inbox", "install"]] {
            command.run(arguments)?;
        }
        urls.push(url);
    }
    Ok(urls)
}

/// Runs rounds for `duration`, and at least one.
async fn run_rounds(backends: &mut [Backend], variants: &[Variant], duration: Duration) -> Result<Vec<Round>> {
    let (start, mut rounds) = (Instant::now(), Vec::new());
    while rounds.len() <= WARM_UP_ROUNDS || start.elapsed() < duration {
        let mut round = vec![Default::default(); variants.len()];
        // The order rotates and alternates its direction, so that no variant has a fixed predecessor.
        let mut indexes: Vec<_> = (0..variants.len()).collect();
        indexes.rotate_left(rounds.len() % variants.len());
        if rounds.len() % 2 == 1 {
            indexes.reverse();
        }
        for index in indexes {
            let variant = &variants[index];
            let measured = backends[variant.database as usize].measure_operation(variant.operation).await;
            round[index] = measured.with_context(|| variant.label.clone())?;
        }
        rounds.push(round);
    }
    for backend in backends {
        let (written_count, backlog_growth) = backend.get_event_counts().await?;
        ensure!(
            backlog_growth == written_count,
            "the outbox does not hold the written events: written_count={written_count}, backlog_growth={backlog_growth}"
        );
    }
    Ok(rounds.split_off(WARM_UP_ROUNDS))
}
