//! Takes random steps of writers, relays and the broker in virtual time, and checks the guarantees after each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outbox_relay::core::assignment::OwnerId;
use outbox_relay::core::event::PartitionId;
use outbox_relay::core::leases::LEASE_DURATION;
use outbox_relay::core::messages::Progress;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;

use crate::broker::Broker;
use crate::database::{Database, KEY_COUNT, PARTITION_COUNT};
use crate::relay::{Coverage, Environment, Relay};

pub struct World {
    rng: SmallRng,
    now: Instant,
    database: Database,
    pub broker: Broker,
    relays: Vec<Relay>,
    loss_rate: f64,
    late_progress: Vec<(OwnerId, Arc<Progress>)>,
    coverage: Coverage,
    has_replayed: bool,
}

impl World {
    pub fn new(mut rng: SmallRng) -> Self {
        let now = Instant::now();
        Self {
            relays: (0..rng.random_range(1..=3)).map(|_| Relay::new(now, &mut rng)).collect(),
            rng,
            now,
            database: Database::new(),
            broker: Broker::default(),
            loss_rate: 0.0,
            late_progress: Vec::new(),
            coverage: Coverage::default(),
            has_replayed: false,
        }
    }

    pub fn run_with_faults(&mut self, step_count: usize) {
        self.loss_rate = self.rng.random_range(0.0..0.1);
        for _ in 0..step_count {
            if self.rng.random_bool(0.008) {
                self.inject_fault();
            }
            self.run_writer_step();
            self.run_delivery_step();
        }
    }

    /// Relays shut down cleanly and are replaced, and nothing fails.
    pub fn run_with_rebalances(&mut self, step_count: usize) {
        self.broker.is_healthy = true;
        for _ in 0..step_count {
            if self.rng.random_bool(0.003) {
                self.relays.iter_mut().choose(&mut self.rng).unwrap().coordinator.start_shutdown(self.now);
            }
            self.run_writer_step();
            self.run_delivery_step();
        }
    }

    /// Ends all faults, and requires every event, clean cursors, even shares and no leaked memory.
    pub fn run_until_drained(&mut self) {
        (self.broker.is_healthy, self.loss_rate, self.database.locked_partition) = (true, 0.0, None);
        self.relays.iter_mut().for_each(|relay| relay.coordinator.set_eligible(self.now, true));
        self.database.end_all_transactions();
        for _ in 0..50_000 {
            let shares = || self.relays.iter().map(|relay| relay.coordinator.lease_count());
            let is_even =
                shares().sum::<usize>() == PARTITION_COUNT && shares().max() <= shares().min().map(|least| least + 1);
            let is_released = self.relays.iter().all(|relay| relay.get_used_bytes() == 0);
            if is_even && is_released && self.database.is_drained() && self.broker.is_idle() {
                assert_eq!(self.broker.delivered.len(), self.database.wal.len());
                return assert!(
                    self.broker.awaited_replays.is_empty(),
                    "{:?} were not replayed",
                    self.broker.awaited_replays
                );
            }
            self.run_delivery_step();
        }
        panic!("it never drained");
    }

    pub fn get_coverage(&self) -> [(&'static str, bool); 7] {
        [
            ("dead letters", self.broker.dead_letter_count > 0),
            ("full memory", self.coverage.has_filled_memory),
            ("parallel pipelines", self.coverage.has_run_in_parallel),
            ("parking", self.database.parked_count > 0),
            ("replay", self.has_replayed),
            ("server restart", self.database.server_epoch > 0),
            ("streaming", self.coverage.has_sent_streamed_event),
        ]
    }

    fn run_writer_step(&mut self) {
        let Self { rng, database, .. } = self;
        let Some(&xid) = database.open.keys().choose(rng) else { return database.begin_transaction() };
        // The oldest one tends to stay open, so that gaps accumulate behind it.
        let stays_open = database.open.keys().next() == Some(&xid) && rng.random_bool(0.9);
        match rng.random_range(0..10) {
            0..3 if database.open.len() < 4 => database.begin_transaction(),
            _ if stays_open && !database.open[&xid].locked_keys.is_empty() => {}
            _ if database.open[&xid].is_flushed => database.end_transaction(xid),
            0..6 => database.append_event(xid, rng.random_range(0..KEY_COUNT).min(rng.random_range(0..2 * KEY_COUNT))),
            6 => drop(database.open.get_mut(&xid).unwrap().serials.pop()),
            _ if rng.random_bool(0.75) => database.flush_commit(xid),
            _ => database.end_transaction(xid),
        }
    }

    fn inject_fault(&mut self) {
        let Self { rng, now, database, broker, .. } = self;
        let (relay, partition) = (self.relays.iter_mut().choose(rng).unwrap(), rng.random_range(0..PARTITION_COUNT));
        match rng.random_range(0..14) {
            0 => *relay = Relay::new(*now, rng),
            1 => relay.suspended_until = *now + rng.random_range(Duration::ZERO..2 * LEASE_DURATION),
            2 => relay.coordinator.start_shutdown(*now),
            3 | 4 => relay.coordinator.set_eligible(*now, rng.random_bool(0.7)),
            5 | 6 => relay.uses_stream ^= true,
            7 | 8 => broker.has_topic_b ^= true,
            9 | 10 => database.crash(),
            11 | 12 => database.locked_partition = rng.random_bool(0.4).then_some(partition as PartitionId),
            _ => {
                broker.awaited_replays.extend(database.replay_events(partition, rng.random_range(1..40)));
                self.has_replayed |= !broker.awaited_replays.is_empty();
            }
        }
    }

    fn run_delivery_step(&mut self) {
        self.now += Duration::from_micros(self.rng.random_range(1..16_000));
        let Self { rng, now, database, broker, relays, loss_rate, late_progress, coverage, .. } = self;
        for _ in 0..rng.random_range(0..4) {
            broker.process_message(rng, database);
        }
        for (owner, progress) in late_progress.extract_if(.., |_| rng.random_bool(0.05)) {
            database.store_progress(owner, &progress);
        }
        let mut environment = Environment { now: *now, rng, database, broker, loss_rate: *loss_rate, late_progress };
        for relay in relays {
            relay.run_step(&mut environment, coverage);
            if relay.coordinator.is_finished(*now) {
                *relay = Relay::new(*now, environment.rng);
            }
        }
        // Checking every step would take most of the time. A loss is permanent, so a later check finds it.
        if rng.random_bool(0.1) {
            for &serial in database.wal.iter().filter(|serial| !broker.delivered.contains(serial)) {
                assert!(database.is_stored_as_undelivered(serial), "event {serial} was lost");
            }
        }
    }
}
