//! The `outbox-relay` command.

mod attach;
mod doctor;
mod inbox;
mod migrate;
mod operate;
mod output;
mod parked;
mod run;
mod shards;
mod status;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{Common, Settings};
use crate::source::postgres::Address;
use output::redact_passwords;

const EXAMPLES: &str = "\
Examples:
  outbox-relay migrate --database-url postgres://localhost/shop
  outbox-relay run --database-url postgres://localhost/shop --sink kafka://localhost:9092

Exit status: 0 for success, 1 for a failure or a failed check, 2 for a usage error.";

/// Delivers events from a PostgreSQL outbox to Kafka or RabbitMQ: at least once, in commit order per key
#[derive(Parser)]
#[command(name = "outbox-relay", version, after_help = EXAMPLES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Install or upgrade the outbox, and repair it after a restore. Safe to repeat
    Migrate(migrate::Migrate),
    /// Deliver events until SIGTERM or Ctrl-C
    Run(Settings),
    /// Show each partition's owner, backlog and oldest undelivered event
    Status(status::Status),
    /// Check the set-up, and give the remedy for each finding
    Doctor(Settings),
    /// List, retry or discard events that the broker rejected
    #[command(subcommand)]
    Parked(parked::Parked),
    /// Send delivered events again, from what retention still holds
    Replay(operate::Replay),
    /// Stop delivery. Writers carry on, and their events wait
    Pause,
    /// Start delivery again
    Resume,
    /// Change the number of partitions while writers and relays run
    Repartition(operate::Repartition),
    /// Feed an existing outbox table into the outbox, with no change to the application. Safe to repeat
    Attach(attach::Attach),
    /// Stop feeding a table into the outbox. Events that it has fed are still delivered
    Detach(attach::Target),
    /// Set up the inbox, with which a consumer skips duplicates
    #[command(subcommand)]
    Inbox(inbox::Inbox),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        let message = error.render().to_string();
        if !error.use_stderr() || redact_passwords(&message) == message {
            error.exit();
        }
        eprint!("{}", redact_passwords(&message));
        std::process::exit(error.exit_code());
    });
    match cli.execute() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", redact_passwords(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

impl Cli {
    fn execute(self) -> Result<()> {
        let Self { command, common } = self;
        let get_shards = || -> Result<Vec<Address>> { Settings::default().merge_sources(&common)?.parse_shards() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        match command {
            Command::Run(settings) => run::run_relay(&settings.merge_sources(&common)?),
            Command::Migrate(migrate) if migrate.print => {
                Ok(std::io::stdout().write_all(migrate.render_sql().as_bytes())?)
            }
            Command::Migrate(migrate) => runtime.block_on(migrate.execute(&get_shards()?)),
            Command::Status(status) => runtime.block_on(status.execute(&get_shards()?)),
            Command::Doctor(settings) => runtime.block_on(doctor::run_checks(&settings.merge_sources(&common)?)),
            Command::Parked(parked) => runtime.block_on(parked.execute(&get_shards()?)),
            Command::Replay(replay) => runtime.block_on(replay.execute(&get_shards()?)),
            Command::Pause => runtime.block_on(operate::pause_delivery(&get_shards()?)),
            Command::Resume => runtime.block_on(operate::resume_delivery(&get_shards()?)),
            Command::Repartition(repartition) => runtime.block_on(repartition.execute(&get_shards()?)),
            Command::Attach(attach) => runtime.block_on(attach.execute(get_shards)),
            Command::Detach(target) => runtime.block_on(target.detach(get_shards)),
            Command::Inbox(inbox::Inbox::Install(install)) => runtime.block_on(install.execute(get_shards)),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "outbox-relay", &mut script);
                // For bash, clap_complete spells the hyphen in our name in two ways that do not match.
                let script = String::from_utf8(script)?.replace("outbox__subcmd__relay", "outbox__relay");
                Ok(std::io::stdout().write_all(script.as_bytes())?)
            }
        }
    }
}
