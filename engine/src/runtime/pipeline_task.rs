//! Drives a [`Pipeline`]: reader → dispatchers → producer → results.
//!
//! Its partitions share one task, so a single poll serves them all and their state needs no lock.
//! Database calls run beside the loop and never block it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::OptionFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{broadcast, mpsc};

use super::context::RelayContext;
use super::metrics::{DeliveryRecorder, ErrorLog, ShardMetrics};
use super::stream_task::StreamMessage;
use crate::core::batch::BatchResult;
use crate::core::messages::{PipelineCommand, PipelineReport};
use crate::core::pipeline::Pipeline;
use crate::core::read_scheduler::{GapRequest, GapResponse, PollRequest, PollResponse};
use crate::sink::{AckHandle, Producer};
use crate::source::LogReader;

pub struct PipelineChannels {
    pub index: usize,
    pub commands: mpsc::UnboundedReceiver<PipelineCommand>,
    pub reports: mpsc::UnboundedSender<PipelineMessage>,
    pub stream: broadcast::Sender<StreamMessage>,
}

pub struct PipelineMessage {
    pub index: usize,
    pub report: PipelineReport,
    /// Why the last poll failed, if it did.
    pub read_error: Option<String>,
}

enum Completion<E> {
    Poll(PollRequest, Result<PollResponse, E>),
    GapQuery(GapRequest, Result<GapResponse, E>),
}

pub struct PipelineTask {
    context: Arc<RelayContext>,
    pipeline: Pipeline,
    channels: PipelineChannels,
    recorder: DeliveryRecorder,
    /// These two exist only while the pipeline has partitions.
    producer: Option<Box<dyn Producer>>,
    stream: Option<broadcast::Receiver<StreamMessage>>,
    read_errors: ErrorLog,
    gap_errors: ErrorLog,
}

impl PipelineTask {
    pub fn new(context: Arc<RelayContext>, metrics: ShardMetrics, channels: PipelineChannels) -> Self {
        Self {
            pipeline: Pipeline::new(Instant::now(), context.options.dead_letter_topic.clone()),
            recorder: DeliveryRecorder::new(metrics),
            context,
            channels,
            producer: None,
            stream: None,
            read_errors: ErrorLog::new("read"),
            gap_errors: ErrorLog::new("gap query"),
        }
    }

    pub async fn run(mut self, reader: impl LogReader) -> Infallible {
        let reader = &reader;
        let (results_sender, mut results) = mpsc::unbounded_channel();
        let mut calls = FuturesUnordered::new();
        let mut timer = std::pin::pin!(tokio::time::sleep_until(Instant::now().into()));
        loop {
            let now = Instant::now();
            self.advance_pipeline(now, reader);
            if let Some(request) = self.pipeline.poll_read(now) {
                calls.push(
                    async move {
                        let result = reader.poll_log(&request).await;
                        Completion::Poll(request, result)
                    }
                    .boxed(),
                );
            }
            if let Some(request) = self.pipeline.poll_gap_query(now) {
                calls.push(
                    async move {
                        let result = reader.find_gap_writers(&request).await;
                        Completion::GapQuery(request, result)
                    }
                    .boxed(),
                );
            }
            let timeout = self.pipeline.poll_timeout(now).map(Into::into);
            if let Some(deadline) = timeout.filter(|&deadline| deadline != timer.deadline()) {
                timer.as_mut().reset(deadline);
            }
            // In this order, a poll is on its way to the server before the last one's events are sent.
            tokio::select! {
                biased;
                Some(command) = self.channels.commands.recv() => self.pipeline.handle_command(Instant::now(), command),
                Some(completion) = calls.next() => self.handle_completion(completion),
                () = std::future::ready(()), if self.pipeline.has_batch(now) => self.send_batch(&results_sender),
                Some(result) = results.recv() => self.recorder.record_batch(&mut self.pipeline, result),
                Some(message) = OptionFuture::from(self.stream.as_mut().map(broadcast::Receiver::recv)) => match message {
                    Ok(StreamMessage::Rows(server_epoch, rows)) => self.pipeline.handle_streamed(Instant::now(), server_epoch, &rows),
                    Ok(StreamMessage::Interrupted) | Err(_) => self.pipeline.handle_stream_interruption(),
                },
                () = &mut timer, if timeout.is_some() => {}
                // The coordinator has finished, and this task is about to be cancelled.
                else => std::future::pending::<()>().await,
            }
        }
    }

    fn advance_pipeline(&mut self, now: Instant, reader: &impl LogReader) {
        self.pipeline.advance(now);
        if let Some(producer) = self.pipeline.poll_purge().then_some(self.producer.as_mut()).flatten() {
            producer.purge_in_flight();
        }
        if self.pipeline.is_idle() {
            (self.producer, self.stream) = (None, None);
            self.pipeline.handle_stream_interruption();
            self.read_errors.clear();
            self.recorder.flush_lags(&self.context.health);
            reader.disconnect();
        } else if self.producer.is_none() {
            (self.producer, self.stream) =
                (Some(self.context.sink.open_producer()), Some(self.channels.stream.subscribe()));
        }
        while let Some(report) = self.pipeline.poll_report() {
            if matches!(report, PipelineReport::Status(_)) {
                self.recorder.flush_lags(&self.context.health);
            }
            let message =
                PipelineMessage { index: self.channels.index, report, read_error: self.read_errors.last_error() };
            // The coordinator has finished, and this task is about to be cancelled.
            let _ = self.channels.reports.send(message);
        }
    }

    fn handle_completion(&mut self, completion: Completion<impl std::error::Error>) {
        let now = Instant::now();
        match completion {
            Completion::Poll(request, result) => {
                self.pipeline.handle_read(now, request, self.read_errors.record_result(result))
            }
            Completion::GapQuery(request, result) => {
                self.pipeline.handle_gap_query(now, request, self.gap_errors.record_result(result))
            }
        }
    }

    fn send_batch(&mut self, results: &mpsc::UnboundedSender<BatchResult>) {
        if let Some(producer) = &mut self.producer
            && let Some(batch) = self.pipeline.poll_batch(Instant::now())
        {
            let ack = AckHandle::new(batch.id, results.clone());
            producer.send_batch(batch, ack);
        }
    }
}
