//! The running relay. Its tasks join `core` to a source and a sink: they await, and decide nothing.
//!
//! ```text
//! Relay ─ sink's background work, SinkHealthMonitor
//! └─ per shard: coordinator task
//!    ├─ pipeline tasks
//!    ├─ maintenance task
//!    └─ WAL stream task
//! ```

mod context;
mod coordinator_task;
mod health;
mod maintenance;
mod metrics;
mod options;
mod pipeline_task;
mod relay;
mod shard;
mod sink_monitor;
mod stream_task;
mod supervisor;

pub use health::{Health, Sample};
pub use options::{Options, Reader};
pub use relay::{Error, Relay};
pub use supervisor::supervise;
