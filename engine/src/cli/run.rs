use std::io::IsTerminal;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::admin;
use crate::config::{LogFormat, Settings};
use crate::runtime::Relay;

/// The clients' own logs repeat what the relay reports, once for every message.
const LOG_FILTER: &str = "error,outbox_relay=info,lapin=off,rdkafka=off";

pub fn run_relay(settings: &Settings) -> Result<()> {
    let (options, http) = settings.build_options()?;
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(LOG_FILTER));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    match settings.log_format {
        Some(LogFormat::Json) => log.json().flatten_event(true).with_span_list(false).init(),
        _ => log.with_ansi(std::io::stderr().is_terminal()).init(),
    }

    // Only pipelines keep a thread busy, and more threads would only wake each other.
    let thread_count =
        (options.shards.len() * options.get_max_pipeline_count()).min(std::thread::available_parallelism()?.get());
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(thread_count).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let shards = options.shards.clone();
        let server = match http {
            Some(address) => {
                Some(admin::Server::bind(address).await.with_context(|| format!("cannot listen on {address}"))?)
            }
            None => None,
        };
        let relay = Relay::new(options)?;
        if let Some(server) = server {
            tokio::spawn(server.serve(relay.health(), shards, settings.retention()));
        }
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        Ok(relay.run(stop).await?)
    });
    // A name lookup that hangs must not delay the exit.
    runtime.shutdown_background();
    outcome
}
