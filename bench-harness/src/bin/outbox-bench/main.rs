//! The load harness of `outbox-relay`.

mod chaos;
mod compare;
mod contender;
mod demo;
mod environment;
mod inspection;
mod meter;
mod operations;
mod poller;
mod publisher;
mod report;
mod scenario;
mod system;
mod trial;
mod writer_cost;

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};
use compare::{Comparison, Overrides};
use contender::Contender;
use environment::{Environment, EnvironmentOptions};
use outbox_bench::workload::{Distribution, Workload};
use report::Report;
use scenario::Scenario;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};

/// The pollers and the bare producer use the same allocator as the relay.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Measures outbox-relay and its alternatives on real servers, and audits every run.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Servers")]
    environment: EnvironmentOptions,
    /// Write report.html, report.json, report.md and each plot as SVG into this directory
    #[arg(long, global = true, value_name = "DIRECTORY")]
    out: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Start PostgreSQL, Kafka and RabbitMQ, print their URLs, and keep them until Ctrl-C
    Stack,
    /// Write orders, relay them, show throughput and lag live, and end with the audit
    Demo {
        #[arg(long, default_value = "15s", value_parser = humantime::parse_duration)]
        duration: Duration,
        /// Events per second
        #[arg(long, default_value_t = 5000.0)]
        rate: f64,
    },
    /// Drain one backlog with the relay and with a SKIP LOCKED poller
    Drain {
        #[arg(long, default_value_t = 1_000_000)]
        events: u64,
        #[arg(long, default_value_t = 256)]
        payload_bytes: usize,
        #[arg(long, default_value_t = 100_000)]
        keys: u32,
        #[arg(long, value_enum, default_value = "uniform")]
        distribution: Distribution,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Run scenarios on each contender in turn: warmed up, interleaved and repeated
    Compare {
        #[arg(required = true, value_name = "SCENARIO.toml")]
        scenarios: Vec<PathBuf>,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Run a scenario over partition counts and recommend one
    Sweep {
        #[arg(value_name = "SCENARIO.toml")]
        scenario: PathBuf,
        #[arg(long, value_delimiter = ',', default_value = "1,4,16,64,256", value_parser = clap::value_parser!(u16).range(1..=256))]
        partitions: Vec<u16>,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Inject faults into relays, servers and connections under load, then audit
    Chaos(chaos::Options),
    /// Time parking, release, replay, repartitioning, rebalance and failover
    Operations {
        /// Events in the outbox; a hundredth as many keys get parked
        #[arg(long, value_delimiter = ',', default_value = "10000,1000000", value_parser = clap::value_parser!(u64).range(1000..))]
        sizes: Vec<u64>,
    },
    /// Time status, doctor, the console and other read-only commands, on an empty outbox and on a large one
    Inspection {
        #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(1..))]
        events: u64,
        #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=256))]
        partitions: u16,
    },
    /// Measure the backend CPU that the outbox adds to a writer's transaction, and the cost of the inbox
    WriterCost(writer_cost::Options),
    /// A poller, in a process of its own so that its CPU and memory can be read
    #[command(hide = true)]
    Poller,
}

async fn run_subcommand(command: Command, environment: &Environment, report: &mut Report) -> Result<()> {
    match command {
        Command::Stack => demo::run_stack(environment).await,
        Command::Demo { duration, rate } => demo::run(environment, duration, rate).await,
        Command::Drain { events, payload_bytes, keys, distribution, overrides } => {
            let scenario = Scenario {
                name: "drain".into(),
                events,
                repeats: 1,
                contenders: vec![Contender::Relay, Contender::PollerDelete],
                workload: Workload { payload_bytes: vec![payload_bytes], keys, distribution, ..Workload::default() },
                ..Scenario::default()
            };
            Comparison::new(environment).compare_contenders(&[overrides.apply(scenario)?], report).await
        }
        Command::Compare { scenarios, overrides } => {
            let scenarios: Vec<_> =
                scenarios.iter().map(|path| overrides.apply(Scenario::load(path)?)).collect::<Result<_>>()?;
            Comparison::new(environment).compare_contenders(&scenarios, report).await
        }
        Command::Sweep { scenario, partitions, overrides } => {
            Comparison::new(environment)
                .sweep_partition_counts(&overrides.apply(Scenario::load(&scenario)?)?, &partitions, report)
                .await
        }
        Command::Chaos(options) => chaos::run(environment, &options, report).await,
        Command::Operations { sizes } => operations::run(environment, &sizes, report).await,
        Command::Inspection { events, partitions } => inspection::run(environment, events, partitions, report).await,
        Command::WriterCost(options) => writer_cost::run(environment, &options, report).await,
        Command::Poller => poller::run().await,
    }
}

async fn run(arguments: Arguments) -> Result<()> {
    let environment = Environment::new(arguments.environment)?;
    let mut report = Report::new(arguments.out, environment.progress.clone())?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let ends_by_signal = matches!(arguments.command, Command::Stack | Command::Demo { .. });
    let outcome = tokio::select! {
        biased;
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
        result = run_subcommand(arguments.command, &environment, &mut report) => Some(result),
    };
    environment.progress.finish_and_clear();
    let cleanup_result = environment.clean_up().await;
    match outcome {
        Some(result) => result.and(cleanup_result),
        None if ends_by_signal => cleanup_result,
        None => bail!("interrupted"),
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
