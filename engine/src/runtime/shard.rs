//! Starts the tasks of one shard, and connects their channels.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{broadcast, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::context::RelayContext;
use super::coordinator_task::{CoordinatorChannels, CoordinatorTask};
use super::maintenance::run_maintenance;
use super::metrics::ShardMetrics;
use super::options::Reader;
use super::pipeline_task::{PipelineChannels, PipelineTask};
use super::stream_task::{STREAM_CHANNEL_CAPACITY, StreamChannels, run_stream};
use super::supervisor::supervise;
use crate::core::assignment::OwnerId;
use crate::core::coordinator::{
    Coordinator, CoordinatorConfig, DEFAULT_BACKLOG_THRESHOLD, MaintenanceRole, StreamPause,
};
use crate::source::postgres::{self, Address, PostgresLeaseStore};

/// A panic of the coordinator or of a pipeline restarts them all. The owner id stays the same, so
/// the leases are acquired again at once, from their last checkpoints.
pub async fn run_shard(
    context: Arc<RelayContext>,
    address: Address,
    shutdown: CancellationToken,
) -> postgres::Result<()> {
    let owner = OwnerId::new_v4();
    let mut is_first_run = true;
    supervise("shard", || run_tasks(&context, &address, owner, &shutdown, std::mem::take(&mut is_first_run))).await
}

async fn run_tasks(
    context: &Arc<RelayContext>,
    address: &Address,
    owner: OwnerId,
    shutdown: &CancellationToken,
    is_first_run: bool,
) -> postgres::Result<()> {
    let options = &context.options;
    let store = PostgresLeaseStore::new(address.clone(), owner, context.health.relay().into());
    let metrics = ShardMetrics::new(address);
    let (reports_sender, reports) = mpsc::unbounded_channel();
    let (stream_sender, _) = broadcast::channel(STREAM_CHANNEL_CAPACITY);
    let (maintenance_role, role_receiver) = watch::channel(MaintenanceRole::None);
    let (stream_target, target_receiver) = watch::channel(Err(StreamPause::NoPartitions));
    let (state_sender, reader_state) = watch::channel(Default::default());
    let mut tasks = JoinSet::new();

    let mut commands = Vec::new();
    for index in 0..options.get_max_pipeline_count() {
        let (sender, receiver) = mpsc::unbounded_channel();
        commands.push(sender);
        let channels = PipelineChannels {
            index,
            commands: receiver,
            reports: reports_sender.clone(),
            stream: stream_sender.clone(),
        };
        tasks.spawn(
            PipelineTask::new(context.clone(), metrics.clone(), channels).run(store.create_reader()).in_current_span(),
        );
    }
    let (maintained_address, retention) = (address.clone(), options.retention);
    let start_maintenance = move || run_maintenance(maintained_address.clone(), retention, role_receiver.clone());
    tasks.spawn(supervise("maintenance", start_maintenance).in_current_span());
    if options.reader == Reader::Wal {
        let (address, wal_limit) = (address.clone(), options.wal_limit);
        let channels = StreamChannels { target: target_receiver, messages: stream_sender, state: state_sender };
        tasks.spawn(
            supervise("stream", move || run_stream(address.clone(), wal_limit, channels.clone())).in_current_span(),
        );
    }

    let config = CoordinatorConfig {
        owner,
        max_pipeline_count: commands.len(),
        memory_bytes: options.get_shard_memory() as usize,
        backlog_threshold: DEFAULT_BACKLOG_THRESHOLD,
    };
    let channels = CoordinatorChannels { commands, reports, maintenance_role, stream_target, reader_state };
    let coordinator = Coordinator::new(Instant::now(), config);
    let task = CoordinatorTask::new(context, address.to_string(), coordinator, metrics, channels, is_first_run);
    tokio::select! {
        result = task.run(&store, shutdown) => result,
        // These tasks never return, and are cancelled only when the runtime shuts down.
        Some(Err(error)) = tasks.join_next() => error.try_into_panic().map_or(Ok(()), |panic| std::panic::resume_unwind(panic)),
    }
}
