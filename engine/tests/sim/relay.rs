//! Drives the production coordinator and pipelines, as the runtime does. Every message and every
//! database call is delayed at random, and a call may be lost on the way there or back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use outbox_relay::core::assignment::OwnerId;
use outbox_relay::core::coordinator::{Coordinator, CoordinatorConfig};
use outbox_relay::core::event::PartitionId;
use outbox_relay::core::leases::{LeaseRequest, LeaseResponse};
use outbox_relay::core::messages::{PipelineCommand, PipelineReport, Progress, ProgressResponse};
use outbox_relay::core::pipeline::{Pipeline, StreamedRow};
use outbox_relay::core::read_scheduler::{GapRequest, GapResponse, PollRequest, PollResponse};
use outbox_relay::core::snapshot::ServerEpoch;
use rand::RngExt;
use rand::rngs::SmallRng;

use crate::broker::{Broker, DEAD_LETTER_TOPIC, ProducerId};
use crate::database::{Database, PARTITION_COUNT};

/// What a relay reaches in one step.
pub struct Environment<'a> {
    pub now: Instant,
    pub rng: &'a mut SmallRng,
    pub database: &'a mut Database,
    pub broker: &'a mut Broker,
    /// The probability that a request or a response is lost.
    pub loss_rate: f64,
    /// Requests that timed out, and that the server will still execute.
    pub late_progress: &'a mut Vec<(OwnerId, Arc<Progress>)>,
}

/// A database call: first sent, then executed, then answered.
struct Call<Request, Response>(Option<(Request, Option<Option<Response>>)>);

impl<Request, Response> Call<Request, Response> {
    fn start(&mut self, request: Option<Request>) {
        if let Some(request) = request {
            assert!(self.0.replace((request, None)).is_none(), "two calls are in flight on one connection");
        }
    }

    fn advance(
        &mut self,
        environment: &mut Environment,
        execute: impl FnOnce(&mut Environment, &Request) -> Option<Response>,
    ) -> Option<(Request, Option<Response>)> {
        let (request, response) = self.0.as_mut().filter(|_| environment.rng.random_bool(0.6))?;
        let is_lost = environment.rng.random_bool(environment.loss_rate);
        if response.is_none() {
            *response = Some(if is_lost { None } else { execute(environment, request) });
            return None;
        }
        self.0.take().map(|(request, response)| (request, response.flatten().filter(|_| !is_lost)))
    }
}

struct PipelineDriver {
    pipeline: Pipeline,
    producer: ProducerId,
    commands: VecDeque<PipelineCommand>,
    reports: VecDeque<PipelineReport>,
    poll: Call<PollRequest, PollResponse>,
    gap_query: Call<GapRequest, GapResponse>,
    /// The stream's server epoch, and the index of its next row in the WAL.
    stream: Option<(ServerEpoch, usize)>,
}

#[derive(Clone, Copy, Default)]
pub struct Coverage {
    pub has_filled_memory: bool,
    pub has_run_in_parallel: bool,
    pub has_sent_streamed_event: bool,
}

pub struct Relay {
    pub coordinator: Coordinator,
    pub suspended_until: Instant,
    pub uses_stream: bool,
    config: CoordinatorConfig,
    pipelines: Vec<PipelineDriver>,
    lease_call: Call<LeaseRequest, LeaseResponse>,
    progress_call: Call<Vec<Arc<Progress>>, Vec<Option<ProgressResponse>>>,
}

impl Relay {
    pub fn new(now: Instant, rng: &mut SmallRng) -> Self {
        let config = CoordinatorConfig {
            owner: OwnerId::from_u128(rng.random()),
            max_pipeline_count: rng.random_range(1..=3),
            memory_bytes: 2_000 << rng.random_range(0..6),
            backlog_threshold: rng.random_range(1..20),
        };
        let dead_letter_topic = rng.random_bool(0.5).then(|| DEAD_LETTER_TOPIC.to_owned());
        let create_driver = |_| PipelineDriver {
            pipeline: Pipeline::new(now, dead_letter_topic.clone()),
            producer: rng.random(),
            commands: VecDeque::new(),
            reports: VecDeque::new(),
            poll: Call(None),
            gap_query: Call(None),
            stream: None,
        };
        let pipelines = (0..config.max_pipeline_count).map(create_driver).collect();
        let mut coordinator = Coordinator::new(now, config.clone());
        coordinator.set_eligible(now, true);
        let uses_stream = rng.random();
        Self {
            coordinator,
            suspended_until: now,
            uses_stream,
            config,
            pipelines,
            lease_call: Call(None),
            progress_call: Call(None),
        }
    }

    pub fn get_used_bytes(&self) -> usize {
        self.pipelines.iter().map(|driver| driver.pipeline.budget().used_bytes()).sum()
    }

    pub fn run_step(&mut self, environment: &mut Environment, coverage: &mut Coverage) {
        if environment.now < self.suspended_until {
            return;
        }
        self.drive_coordinator(environment);
        let stream_target = self.coordinator.get_stream_target().ok().filter(|_| self.uses_stream);
        for driver in &mut self.pipelines {
            coverage.has_sent_streamed_event |= driver.drive_stream(environment, stream_target);
            driver.drive_pipeline(environment);
            let budget = driver.pipeline.budget();
            coverage.has_filled_memory |= budget.used_bytes() > 0 && budget.available_read_bytes() == 0;
            // Half is for the client's copies. A read and a claim may each exceed their portion by an event.
            assert!(budget.used_bytes() <= self.config.memory_bytes / 2 + 1024, "{budget:?} exceeds {:?}", self.config);
        }
        coverage.has_run_in_parallel |= self.coordinator.get_active_pipeline_count() > 1;
    }

    fn drive_coordinator(&mut self, environment: &mut Environment) {
        let (now, owner, coordinator) = (environment.now, self.config.owner, &mut self.coordinator);
        for (index, driver) in self.pipelines.iter_mut().enumerate() {
            while let Some(report) = driver.reports.pop_front_if(|_| environment.rng.random_bool(0.7)) {
                coordinator.handle_report(now, index, report);
            }
        }
        let execute = |environment: &mut Environment, request: &_| {
            Some(environment.database.execute_lease_request(now, owner, request))
        };
        if let Some((_, response)) = self.lease_call.advance(environment, execute) {
            coordinator.handle_lease_response(now, response);
        }
        let store = |environment: &mut Environment, entries: &Vec<Arc<Progress>>| {
            Some(entries.iter().map(|entry| environment.database.store_progress(owner, entry)).collect())
        };
        if let Some((entries, responses)) = self.progress_call.advance(environment, store) {
            let responses = responses.unwrap_or_else(|| {
                environment.late_progress.extend(entries.iter().map(|entry| (owner, entry.clone())));
                entries.iter().map(|_| None).collect()
            });
            coordinator.handle_progress_responses(now, responses);
        }
        self.lease_call.start(coordinator.poll_lease_request(now));
        self.progress_call.start(coordinator.poll_progress());
        while let Some((index, command)) = coordinator.poll_command() {
            self.pipelines[index].commands.push_back(command);
        }
        let is_spinning = coordinator.poll_timeout().is_some_and(|timeout| timeout <= now);
        assert!(!is_spinning || coordinator.is_finished(now), "the coordinator would never sleep");
    }
}

impl PipelineDriver {
    fn drive_pipeline(&mut self, environment: &mut Environment) {
        let (now, pipeline) = (environment.now, &mut self.pipeline);
        while let Some(command) = self.commands.pop_front_if(|_| environment.rng.random_bool(0.7)) {
            pipeline.handle_command(now, command);
        }
        let poll_log = |environment: &mut Environment, request: &_| environment.database.poll_log(request);
        if let Some((request, response)) = self.poll.advance(environment, poll_log) {
            pipeline.handle_read(now, request, response);
        }
        let find_writers = |environment: &mut Environment, request: &_| environment.database.find_gap_writers(request);
        if let Some((request, response)) = self.gap_query.advance(environment, find_writers) {
            pipeline.handle_gap_query(now, request, response);
        }
        while let Some(result) =
            environment.rng.random_bool(0.7).then(|| environment.broker.take_result(self.producer)).flatten()
        {
            pipeline.handle_batch_result(now, result, |_| {});
        }
        pipeline.advance(now);
        if pipeline.poll_purge() {
            environment.broker.purge_producer(environment.rng, self.producer);
        }
        self.reports.extend(std::iter::from_fn(|| pipeline.poll_report()));
        self.poll.start(pipeline.poll_read(now));
        self.gap_query.start(pipeline.poll_gap_query(now));
        if let Some(batch) = pipeline.poll_batch(now) {
            environment.broker.send_batch(environment.rng, self.producer, batch);
        }
        assert!(pipeline.poll_timeout(now).is_none_or(|timeout| timeout > now), "the pipeline would never sleep");
    }

    /// Returns whether a streamed event became ready to send.
    fn drive_stream(&mut self, environment: &mut Environment, target: Option<ServerEpoch>) -> bool {
        let Environment { now, rng, database, loss_rate, .. } = environment;
        let target =
            target.filter(|&server_epoch| server_epoch == database.server_epoch && !rng.random_bool(*loss_rate / 4.0));
        if self.stream.map(|(server_epoch, _)| server_epoch) != target {
            self.stream = target.map(|server_epoch| (server_epoch, database.wal.len()));
            self.pipeline.handle_stream_interruption();
        }
        let Some((server_epoch, next_index)) = &mut self.stream else { return false };
        let serials = database.wal[*next_index..].iter().take(rng.random_range(0..6));
        let to_streamed = |&serial: &usize| {
            let row = &database.rows[serial];
            let event = rng.random_bool(0.9).then(|| row.event.clone());
            StreamedRow { partition: (row.key % PARTITION_COUNT) as PartitionId, position: row.event.position, event }
        };
        let rows: Vec<_> = serials.map(to_streamed).collect();
        *next_index += rows.len();
        let had_batch = self.pipeline.has_batch(*now);
        self.pipeline.handle_streamed(*now, *server_epoch, &rows);
        !had_batch && self.pipeline.has_batch(*now)
    }
}
