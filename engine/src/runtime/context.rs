//! What the shards of one relay share.

use std::sync::Arc;

use dashmap::DashMap;

use super::health::Health;
use super::options::Options;
use super::sink_monitor::SinkHealthMonitor;
use crate::sink::Sink;
use crate::source::ShardIdentity;

pub struct RelayContext {
    pub options: Options,
    pub sink: Arc<dyn Sink>,
    pub sink_monitor: SinkHealthMonitor,
    pub health: Arc<Health>,
    /// The name of the shard that serves each outbox.
    pub served_outboxes: DashMap<ShardIdentity, String>,
}

impl RelayContext {
    /// Records that `shard` leads to `identity`, or to nothing. Returns the other shard that serves
    /// that outbox already, if there is one.
    pub fn register_outbox(&self, shard: &str, identity: Option<ShardIdentity>) -> Option<String> {
        self.served_outboxes.retain(|served, name| name != shard || Some(*served) == identity);
        let serving_shard = self.served_outboxes.entry(identity?).or_insert_with(|| shard.into());
        (*serving_shard != shard).then(|| serving_shard.clone())
    }
}
