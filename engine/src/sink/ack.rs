use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::mpsc::UnboundedSender;

use crate::core::batch::{BatchId, BatchResult};
use crate::core::delivery::{SendFailure, SendResult};

/// Collects the results of one batch, and reports them when its last clone is dropped. An event
/// without a result is sent again, so no path through a sink can lose one or leave a key waiting.
#[derive(Clone, Debug)]
pub struct AckHandle(Arc<PendingResult>);

#[derive(Debug)]
struct PendingResult {
    id: BatchId,
    results: Mutex<Vec<SendResult>>,
    /// Bounded by the batches in flight, and so by the memory budget.
    sender: UnboundedSender<BatchResult>,
}

impl AckHandle {
    pub fn new(id: BatchId, sender: UnboundedSender<BatchResult>) -> Self {
        Self(Arc::new(PendingResult { id, results: Mutex::default(), sender }))
    }

    pub fn set_result(&self, index: usize, result: SendResult) {
        let mut results = self.0.results.lock().unwrap_or_else(PoisonError::into_inner);
        if results.len() <= index {
            results.resize(index + 1, Err(SendFailure::Retry));
        }
        results[index] = result;
    }
}

impl Drop for PendingResult {
    fn drop(&mut self) {
        let results = std::mem::take(self.results.get_mut().unwrap_or_else(PoisonError::into_inner));
        // The pipeline may have stopped, and then nobody waits.
        let _ = self.sender.send(BatchResult { id: self.id, results });
    }
}
