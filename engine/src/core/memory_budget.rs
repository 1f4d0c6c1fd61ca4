//! The bound on a pipeline's memory. A buffer is charged until the last event in it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::event::OVERHEAD_BYTES;

/// The broker's client keeps a second copy of every event in flight.
const COPY_COUNT: usize = 2;

/// Counts in the unit of [`Event::size_bytes`](super::event::Event::size_bytes). Clones share one budget.
#[derive(Clone, Debug, Default)]
pub struct MemoryBudget(Arc<Counters>);

#[derive(Debug, Default)]
struct Counters {
    limit_bytes: AtomicUsize,
    used_bytes: AtomicUsize,
}

impl MemoryBudget {
    pub fn set_memory(&self, memory_bytes: usize) {
        self.0.limit_bytes.store(memory_bytes / COPY_COUNT, Relaxed);
    }

    pub fn limit_bytes(&self) -> usize {
        self.0.limit_bytes.load(Relaxed)
    }

    pub fn used_bytes(&self) -> usize {
        self.0.used_bytes.load(Relaxed)
    }

    /// How much the next read of the log may return. It leaves an eighth for parked events, so that
    /// a backlog cannot starve their retries.
    pub fn available_read_bytes(&self) -> usize {
        self.get_portion(self.limit_bytes() / 16, self.limit_bytes() / 8)
    }

    /// How much the next claim of parked events may return.
    pub fn available_claim_bytes(&self) -> usize {
        self.get_portion(self.limit_bytes() / 32, 0)
    }

    /// Whether reading has stopped although only `event_bytes` of events are left. They must then be
    /// keeping the buffers of their whole reads.
    pub fn needs_compaction(&self, event_bytes: usize) -> bool {
        self.available_read_bytes() == 0 && event_bytes < self.limit_bytes() / 2
    }

    /// How much one partition may hold, when `busy_count` of `partition_count` hold events. A slow
    /// partition leaves most of the budget to the others.
    pub fn get_window_bytes(&self, busy_count: usize, partition_count: usize) -> usize {
        self.limit_bytes() / busy_count.clamp(partition_count.clamp(1, 4), 8)
    }

    /// Never fails. A reader checks the available bytes first and may exceed them by one event, or
    /// else an event larger than the budget could never be read.
    pub fn charge_buffer(&self, buffer: Vec<u8>, size_bytes: usize) -> Bytes {
        self.0.used_bytes.fetch_add(size_bytes, Relaxed);
        Bytes::from_owner(ChargedBuffer { buffer, size_bytes, budget: self.clone() })
    }

    /// For the columns of a single event.
    pub fn charge_event(&self, buffer: Vec<u8>) -> Bytes {
        let size_bytes = buffer.len() + OVERHEAD_BYTES;
        self.charge_buffer(buffer, size_bytes)
    }

    /// All of `portion_bytes` or nothing, because many small reads cost more than a large one.
    fn get_portion(&self, portion_bytes: usize, reserved_bytes: usize) -> usize {
        if self.used_bytes() + portion_bytes + reserved_bytes <= self.limit_bytes() { portion_bytes } else { 0 }
    }
}

struct ChargedBuffer {
    buffer: Vec<u8>,
    size_bytes: usize,
    budget: MemoryBudget,
}

impl AsRef<[u8]> for ChargedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for ChargedBuffer {
    fn drop(&mut self) {
        self.budget.0.used_bytes.fetch_sub(self.size_bytes, Relaxed);
    }
}
