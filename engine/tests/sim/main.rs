//! Seeded tests of the relay's own logic. They need no server.
//!
//! A failure names its seed. `SEED=n` runs just that one, and `SEEDS=n` runs that many.

mod broker;
mod cursor;
mod database;
mod relay;
mod wal;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::world::World;

fn run_seeds(default_count: u64, mut test: impl FnMut(SmallRng)) {
    let get_variable = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    for seed in get_variable("SEED").map_or(0..get_variable("SEEDS").unwrap_or(default_count), |seed| seed..seed + 1) {
        let outcome = catch_unwind(AssertUnwindSafe(|| test(SmallRng::seed_from_u64(seed))));
        assert!(outcome.is_ok(), "failed with SEED={seed}");
    }
}

#[test]
fn the_guarantees_hold_through_faults_and_everything_drains_after_them() {
    let mut covered = std::collections::BTreeSet::new();
    run_seeds(100, |rng| {
        let mut world = World::new(rng);
        world.run_with_faults(2500);
        world.run_until_drained();
        covered.extend(world.get_coverage().into_iter().filter(|(_, is_covered)| *is_covered).map(|(name, _)| name));
    });
    let expected =
        ["dead letters", "full memory", "parallel pipelines", "parking", "replay", "server restart", "streaming"];
    assert!(std::env::var("SEED").is_ok() || covered.iter().eq(&expected), "the simulation covered only {covered:?}");
}

#[test]
fn rebalancing_between_relays_and_pipelines_causes_no_duplicate() {
    run_seeds(30, |rng| {
        let mut world = World::new(rng);
        world.run_with_rebalances(3000);
        world.run_until_drained();
        assert!(!world.broker.delivered.is_empty());
        assert_eq!(world.broker.duplicate_count, 0);
    });
}
