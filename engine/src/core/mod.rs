//! Every decision of the relay, as state machines with no I/O and no clock.
//!
//! ```text
//! Coordinator              one per shard: leases, and the queue of checkpoints
//! └─ Pipeline              some partitions, one read connection, one producer, one MemoryBudget
//!    └─ Worker             one leased partition
//!       ├─ PartitionReader which positions are unread
//!       └─ Dispatcher      order per key, and parking
//! ```
//!
//! A driver passes the time to each method. It takes requests from the `poll_*` methods, gives their
//! results to the `handle_*` methods, and calls again at `poll_timeout`. The runtime and the simulator
//! are the two drivers.

pub mod assignment;
pub mod batch;
pub mod coordinator;
pub mod cursor;
pub mod delivery;
pub mod dispatcher;
pub mod event;
pub mod leases;
pub mod memory_budget;
pub mod messages;
pub mod parking;
pub mod partition_reader;
pub mod pipeline;
pub mod read_scheduler;
pub mod retry_policy;
mod scaling;
pub mod snapshot;
mod worker;
