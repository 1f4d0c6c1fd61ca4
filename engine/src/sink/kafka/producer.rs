//! Chooses the client and the Kafka partition of each event, and knows which are sure to be accepted.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use super::client::{AckHistory, Client, DeliveryOpaque};
use super::metadata::{MAX_TOPIC_COUNT, MetadataCache, TopicInfo, TopicState};
use super::settings::{ClientRole, DEFAULT_MAX_MESSAGE_BYTES, KafkaSettings};
use crate::core::batch::{Batch, BatchId};
use crate::core::delivery::{OrderedStreamId, RejectionScope, SendFailure, SendMode};
use crate::core::event::Event;
use crate::sink::ack::AckHandle;
use crate::sink::contract::Producer;

pub struct KafkaProducer {
    clients: Clients,
    routes: HashMap<String, Route>,
}

struct Clients {
    settings: KafkaSettings,
    metadata: Arc<MetadataCache>,
    by_role: HashMap<ClientRole, Client>,
    stream_count: u64,
}

struct Route {
    /// The batch for which `state` was read from the cache.
    batch_id: BatchId,
    state: TopicState,
    /// At most one for live events and one for backlogs.
    streams: Vec<TopicStream>,
}

/// One topic, with one partition count, on one pipelining client.
struct TopicStream {
    id: OrderedStreamId,
    role: ClientRole,
    info: TopicInfo,
    history: Arc<AckHistory>,
}

impl KafkaProducer {
    pub fn new(settings: KafkaSettings, metadata: Arc<MetadataCache>) -> Self {
        let mut clients = Clients { settings, metadata, by_role: HashMap::default(), stream_count: 0 };
        // It connects before the first event.
        clients.get_or_create(clients.settings.get_pipelined_role(DEFAULT_MAX_MESSAGE_BYTES, false));
        Self { clients, routes: HashMap::default() }
    }

    fn remove_failed_clients(&mut self) {
        for (role, _) in self.clients.by_role.extract_if(|_, client| client.is_failed()) {
            self.routes.values_mut().for_each(|route| route.streams.retain(|stream| stream.role != role));
        }
    }
}

impl Producer for KafkaProducer {
    fn send_batch(&mut self, batch: Batch<'_>, ack: AckHandle) {
        self.remove_failed_clients();
        if self.routes.len() > MAX_TOPIC_COUNT {
            self.routes.clear();
        }
        let (Self { clients, routes }, batch_id, is_backlog) = (self, batch.id, batch.is_backlog);
        batch.send_events(|index, event, mode| {
            let topic = event.topic();
            let route = match routes.get_mut(topic) {
                Some(route) if route.batch_id == batch_id => route,
                _ => refresh_route(routes, topic, batch_id, clients.metadata.get_topic_state(topic)),
            };
            let opaque = DeliveryOpaque { ack: ack.clone(), index, size_bytes: event.size_bytes(), history: None };
            route.send_event(clients, event, mode, is_backlog, opaque)
        });
    }

    fn purge_in_flight(&mut self) {
        self.clients.by_role.drain().for_each(|(_, client)| client.purge());
        self.routes.clear();
    }
}

/// Its pipeline has ended, and a successor may send the same keys.
impl Drop for KafkaProducer {
    fn drop(&mut self) {
        self.purge_in_flight();
    }
}

fn refresh_route<'a>(
    routes: &'a mut HashMap<String, Route>,
    topic: &str,
    batch_id: BatchId,
    state: TopicState,
) -> &'a mut Route {
    let route =
        routes.entry(topic.into()).or_insert(Route { batch_id, state: TopicState::Unknown, streams: Vec::new() });
    route.streams.retain(|stream| matches!(state, TopicState::Available { info, .. } if info == stream.info));
    (route.batch_id, route.state) = (batch_id, state);
    route
}

impl Route {
    /// An event that is not sent gets no result, and so is retried.
    fn send_event(
        &mut self,
        clients: &mut Clients,
        event: &Event,
        mode: SendMode,
        is_backlog: bool,
        mut opaque: DeliveryOpaque,
    ) -> Option<OrderedStreamId> {
        let (info, is_fresh) = match &self.state {
            TopicState::Available { info, is_fresh } => (*info, *is_fresh),
            TopicState::Rejected(reason) => {
                opaque.ack.set_result(opaque.index, Err(SendFailure::reject(RejectionScope::Topic, &**reason)));
                return None;
            }
            TopicState::Unknown => return None,
        };
        // A rejection is likely, and would fail a whole request and its client.
        let needs_isolation =
            opaque.size_bytes > info.max_message_bytes || (info.is_compacted && event.key().is_none());
        let partition = event.key().filter(|_| is_fresh).map(|key| choose_partition(key, info.partition_count));
        let stream = match mode {
            // An event that is not sure to be accepted may still follow, as its key's last on the stream.
            SendMode::Pipelined(id) => {
                self.streams.iter().find(|stream| stream.id == id && !needs_isolation && partition.is_some())?
            }
            SendMode::First if !needs_isolation => self.get_or_create_stream(clients, info, is_backlog),
            SendMode::First | SendMode::Isolated => {
                clients.get_or_create(ClientRole::Isolated)?.send_event(event, partition, opaque);
                return None;
            }
        };
        let required_acked_bytes = if info.is_limit_known { 0 } else { opaque.size_bytes };
        let is_acceptance_guaranteed =
            partition.is_some_and(|partition| stream.history.covers(partition, required_acked_bytes));
        opaque.history = (!is_acceptance_guaranteed && partition.is_some()).then(|| stream.history.clone());
        let is_queued = clients.get_or_create(stream.role)?.send_event(event, partition, opaque);
        (is_queued && is_acceptance_guaranteed).then_some(stream.id)
    }

    fn get_or_create_stream(&mut self, clients: &mut Clients, info: TopicInfo, is_backlog: bool) -> &TopicStream {
        let has_role = |stream: &TopicStream| matches!(stream.role, ClientRole::Pipelined { is_backlog: other, .. } if other == is_backlog);
        let index = self.streams.iter().position(has_role).unwrap_or_else(|| {
            clients.stream_count += 1;
            self.streams.push(TopicStream {
                id: OrderedStreamId(clients.stream_count),
                role: clients.settings.get_pipelined_role(info.max_message_bytes, is_backlog),
                info,
                history: Arc::new(AckHistory::new(info.partition_count)),
            });
            self.streams.len() - 1
        });
        &self.streams[index]
    }
}

impl Clients {
    fn get_or_create(&mut self, role: ClientRole) -> Option<&Client> {
        match self.by_role.entry(role) {
            Entry::Occupied(entry) => Some(entry.into_mut()),
            Entry::Vacant(entry) => {
                let client = Client::new(&self.settings, role, self.metadata.clone());
                Some(entry.insert(client.inspect_err(|error| self.metadata.last_error.record(error)).ok()?))
            }
        }
    }
}

/// The partition that Java's client chooses.
fn choose_partition(key: &[u8], partition_count: usize) -> usize {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % partition_count
}
