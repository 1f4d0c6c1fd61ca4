//! Drives a [`Coordinator`], and publishes its state to the probes, the metrics and the other tasks.

use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::context::RelayContext;
use super::metrics::{ErrorLog, ShardMetrics};
use super::pipeline_task::PipelineMessage;
use super::stream_task::ReaderState;
use crate::core::coordinator::{Coordinator, MaintenanceRole, StreamPause};
use crate::core::leases::{LeaseRequest, LeaseResponse};
use crate::core::messages::{PipelineCommand, ProgressResponse};
use crate::core::snapshot::ServerEpoch;
use crate::source::{LeaseStore, ShardIdentity, SourceError};

/// The probes must see a lease expire while a call is in flight.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);

/// The unbounded channels carry one message per heartbeat, status or [`Progress`](crate::core::messages::Progress).
pub struct CoordinatorChannels {
    /// By pipeline index.
    pub commands: Vec<mpsc::UnboundedSender<PipelineCommand>>,
    pub reports: mpsc::UnboundedReceiver<PipelineMessage>,
    pub maintenance_role: watch::Sender<MaintenanceRole>,
    pub stream_target: watch::Sender<Result<ServerEpoch, StreamPause>>,
    pub reader_state: watch::Receiver<ReaderState>,
}

enum Completion<E> {
    Lease { is_heartbeat: bool, result: Result<(LeaseResponse, Option<ShardIdentity>), E> },
    Progress(Vec<Option<ProgressResponse>>, Option<E>),
}

pub struct CoordinatorTask<'a> {
    context: &'a RelayContext,
    shard: String,
    coordinator: Coordinator,
    metrics: ShardMetrics,
    channels: CoordinatorChannels,
    /// A misconfiguration that the very first heartbeat meets ends the relay. A shard that shows
    /// one later must not end delivery for the others.
    is_first_heartbeat: bool,
    /// Whether a heartbeat has shown that no other shard of this relay serves the same outbox.
    serves_outbox: Option<bool>,
    heartbeat_errors: ErrorLog,
    lease_errors: ErrorLog,
    progress_errors: ErrorLog,
    /// By pipeline index.
    read_errors: Vec<Option<String>>,
    logged_lease_count: usize,
    logged_inconsistency: Option<String>,
}

impl<'a> CoordinatorTask<'a> {
    pub fn new(
        context: &'a RelayContext,
        shard: String,
        coordinator: Coordinator,
        metrics: ShardMetrics,
        channels: CoordinatorChannels,
        is_first_heartbeat: bool,
    ) -> Self {
        Self {
            read_errors: vec![None; channels.commands.len()],
            context,
            shard,
            coordinator,
            metrics,
            channels,
            is_first_heartbeat,
            serves_outbox: None,
            heartbeat_errors: ErrorLog::new("heartbeat"),
            lease_errors: ErrorLog::new("lease change"),
            progress_errors: ErrorLog::new("checkpoint"),
            logged_lease_count: 0,
            logged_inconsistency: None,
        }
    }

    pub async fn run<S: LeaseStore>(mut self, store: &S, shutdown: &CancellationToken) -> Result<(), S::Error> {
        let mut calls = FuturesUnordered::new();
        let mut sink_errors = self.context.sink_monitor.subscribe();
        while !self.coordinator.is_finished(Instant::now()) {
            let now = Instant::now();
            self.coordinator
                .set_eligible(now, self.serves_outbox == Some(true) && sink_errors.borrow_and_update().is_none());
            while let Some((index, command)) = self.coordinator.poll_command() {
                // A pipeline that has panicked restarts the whole shard.
                let _ = self.channels.commands[index].send(command);
            }
            if let Some(request) = self.coordinator.poll_lease_request(now) {
                let is_heartbeat = matches!(request, LeaseRequest::Heartbeat { .. });
                let call = store.execute_request(request, self.channels.reader_state.borrow().to_string());
                calls.push(call.map(move |result| Completion::Lease { is_heartbeat, result }).boxed());
            }
            if let Some(entries) = self.coordinator.poll_progress() {
                calls.push(
                    store
                        .store_progress(entries)
                        .map(|(responses, error)| Completion::Progress(responses, error))
                        .boxed(),
                );
            }
            self.publish_state(now);
            let wake_at = self.coordinator.poll_timeout().into_iter().fold(now + PUBLISH_INTERVAL, Instant::min);
            tokio::select! {
                () = shutdown.cancelled(), if !self.coordinator.is_shutting_down() => self.coordinator.start_shutdown(Instant::now()),
                Some(completion) = calls.next() => self.handle_completion(completion)?,
                Some(message) = self.channels.reports.recv() => {
                    // All that are queued, so that their checkpoints share a transaction.
                    let queued: Vec<_> = std::iter::from_fn(|| self.channels.reports.try_recv().ok()).collect();
                    std::iter::once(message).chain(queued).for_each(|message| self.handle_message(message));
                }
                _ = sink_errors.changed() => {}
                () = tokio::time::sleep_until(wake_at.into()) => {}
            }
        }
        Ok(())
    }

    fn handle_message(&mut self, PipelineMessage { index, report, read_error }: PipelineMessage) {
        self.read_errors[index] = read_error;
        self.coordinator.handle_report(Instant::now(), index, report);
    }

    fn handle_completion<E: SourceError>(&mut self, completion: Completion<E>) -> Result<(), E> {
        match completion {
            Completion::Lease { is_heartbeat, result } => {
                let result = match result {
                    Err(error) if self.is_first_heartbeat && error.is_misconfiguration() => return Err(error),
                    result => result,
                };
                self.is_first_heartbeat = false;
                let errors = if is_heartbeat { &mut self.heartbeat_errors } else { &mut self.lease_errors };
                let (response, identity) = errors.record_result(result).unzip();
                if is_heartbeat {
                    self.register_outbox(identity.flatten());
                }
                self.coordinator.handle_lease_response(Instant::now(), response);
            }
            Completion::Progress(responses, error) => {
                self.progress_errors.record_result(error.map_or(Ok(()), Err));
                self.coordinator.handle_progress_responses(Instant::now(), responses);
            }
        }
        Ok(())
    }

    /// Without an identity the registration is dropped, so that another address of the outbox can serve it.
    fn register_outbox(&mut self, identity: Option<ShardIdentity>) {
        let other_shard = self.context.register_outbox(&self.shard, identity);
        if identity.is_some()
            && self.serves_outbox.replace(other_shard.is_none()) != Some(false)
            && let Some(other_shard) = other_shard
        {
            tracing::warn!(
                other_shard,
                "two database URLs lead to the same outbox, so this one stands by: remove one of them"
            );
        }
    }

    fn publish_state(&mut self, now: Instant) {
        let (coordinator, channels) = (&self.coordinator, &self.channels);
        channels
            .maintenance_role
            .send_if_modified(|role| std::mem::replace(role, coordinator.maintenance_role()) != *role);
        channels
            .stream_target
            .send_if_modified(|target| std::mem::replace(target, coordinator.get_stream_target()) != *target);
        if coordinator.is_stalled() {
            self.context.sink_monitor.request_check();
        }
        if std::mem::replace(&mut self.logged_lease_count, coordinator.lease_count()) != coordinator.lease_count() {
            tracing::info!(partitions = coordinator.lease_count(), "leases have changed");
        }
        let inconsistency = self.describe_inconsistency();
        if let Some(error) = inconsistency.as_ref().filter(|_| inconsistency != self.logged_inconsistency) {
            tracing::error!("{error}");
        }
        self.logged_inconsistency = inconsistency;
        let problem = self.find_problem(now);
        self.metrics.publish_state(coordinator, channels.reader_state.borrow().is_streaming(), problem.is_none());
        self.context.health.set_shard_state(&self.shard, coordinator.get_oldest_status_time().unwrap_or(now), problem);
    }

    /// What keeps the shard's events from being delivered.
    fn find_problem(&self, now: Instant) -> Option<String> {
        let coordinator = &self.coordinator;
        let describe_stall = || {
            let cause = self.context.sink.get_last_error();
            format!("the broker is not acknowledging: {}", cause.as_deref().unwrap_or("it gives no reason"))
        };
        let has_joined = coordinator.has_joined(now) || self.serves_outbox == Some(false);
        (self.heartbeat_errors.last_error())
            .or_else(|| self.context.sink_monitor.get_error())
            .or_else(|| coordinator.is_shutting_down().then(|| "stopping".into()))
            .or_else(|| (!has_joined).then(|| "waiting for PostgreSQL".into()))
            .or_else(|| self.logged_inconsistency.clone())
            .or_else(|| self.lease_errors.get_recurring_error())
            .or_else(|| self.progress_errors.get_recurring_error())
            .or_else(|| {
                (0..)
                    .zip(&self.read_errors)
                    .find_map(|(index, error)| error.clone().filter(|_| coordinator.is_pipeline_active(index)))
            })
            .or_else(|| coordinator.is_stalled().then(describe_stall))
    }

    fn describe_inconsistency(&self) -> Option<String> {
        let partitions = self.coordinator.inconsistent_partitions();
        (!partitions.is_empty()).then(|| {
            format!(
                "partitions {partitions:?} are stopped: their sequences do not match their cursors, as after \
                 logical replication or a data-only restore. Run `outbox-relay migrate` to repair them"
            )
        })
    }
}
