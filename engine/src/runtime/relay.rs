use std::sync::Arc;

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::context::RelayContext;
use super::health::Health;
use super::options::Options;
use super::shard::run_shard;
use super::sink_monitor::SinkHealthMonitor;
use super::supervisor::supervise;
use crate::sink::{RoutingKey, Sink, SinkError, SinkSettings};
use crate::source::postgres::{self, Address};

/// Why a relay could not start, or had to stop. An outage is neither.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Sink(#[from] SinkError),
    #[error(
        "routed by key, a dead letter would go where its event does: drop --dead-letter-topic, or --amqp-routing-key key"
    )]
    DeadLetterRouting,
    #[error("{shard}: {cause}")]
    Shard { shard: Address, cause: postgres::Error },
    #[error("a shard's task failed: {0}")]
    Panic(#[from] tokio::task::JoinError),
}

/// A relay, to run inside a service's own tokio runtime.
///
/// ```no_run
/// use outbox_relay::{Options, Relay, SinkSettings};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let shards = vec!["postgres://relay@localhost/shop".parse()?];
/// let relay = Relay::new(Options::new(shards, SinkSettings::parse("kafka://localhost:9092")?))?;
/// relay.run(async { drop(tokio::signal::ctrl_c().await) }).await?;
/// # Ok(()) }
/// ```
pub struct Relay(Arc<RelayContext>);

impl Relay {
    /// Must be called inside a tokio runtime.
    pub fn new(options: Options) -> Result<Self, Error> {
        if options.dead_letter_topic.is_some()
            && matches!(&options.sink, SinkSettings::RabbitMq(rabbitmq) if rabbitmq.routing_key == RoutingKey::Key)
        {
            return Err(Error::DeadLetterRouting);
        }
        let sink = options.sink.open_sink()?;
        Ok(Self::with_sink(options, sink))
    }

    /// Delivers to `sink` instead of `options.sink`. Tests inject faults with it.
    #[doc(hidden)]
    pub fn with_sink(mut options: Options, sink: Arc<dyn Sink>) -> Self {
        Address::make_names_unique(&mut options.shards);
        let (host, (suffix, ..)) = (gethostname::gethostname(), uuid::Uuid::new_v4().as_fields());
        let health = Arc::new(Health::new(format!("{}-{suffix:08x}", host.to_string_lossy()), &options.shards));
        let sink_monitor = SinkHealthMonitor::new();
        Self(Arc::new(RelayContext { options, sink, sink_monitor, health, served_outboxes: Default::default() }))
    }

    /// For probes. It stays valid while the relay runs.
    pub fn health(&self) -> Arc<Health> {
        self.0.health.clone()
    }

    /// Delivers events until `stop` is ready, then finishes what is in flight and releases its leases.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let RelayContext { options, sink, sink_monitor, health, .. } = &*self.0;
        tracing::info!(relay = health.relay(), sink = %options.sink, shards = options.shards.len(), "starting");
        super::metrics::describe_metrics();
        let shutdown = CancellationToken::new();
        let mut shards = JoinSet::new();
        for address in options.shards.iter().cloned() {
            let span = tracing::info_span!("shard", shard = %address);
            let shard = run_shard(self.0.clone(), address.clone(), shutdown.clone());
            shards.spawn(
                shard.map(|result| result.map_err(|cause| Error::Shard { shard: address, cause })).instrument(span),
            );
        }
        let mut stop = std::pin::pin!(stop);
        let mut sink_task = std::pin::pin!(supervise("sink", || sink.run()).fuse());
        let mut monitor_task = std::pin::pin!(supervise("sink monitor", || sink_monitor.run(&**sink)));
        let mut outcome = Ok(());
        loop {
            tokio::select! {
                () = &mut stop, if !shutdown.is_cancelled() => {}
                error = &mut sink_task => outcome = outcome.and(Err(error.into())),
                never = &mut monitor_task => match never {},
                ended = shards.join_next() => match ended {
                    Some(ended) => outcome = outcome.and(ended.unwrap_or_else(|error| Err(error.into()))),
                    None => return outcome.inspect(|()| tracing::info!("stopped")),
                },
            }
            shutdown.cancel();
        }
    }
}
