use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const MAX_AGE: Duration = Duration::from_secs(30);

/// A sink's latest error. It is logged when it is new, not each time it recurs.
#[derive(Clone, Default)]
pub struct LastError(Arc<Mutex<Option<(String, Instant)>>>);

impl LastError {
    pub fn record(&self, error: impl ToString) {
        metrics::counter!("outbox_errors_total", "source" => "sink").increment(1);
        let error = error.to_string();
        // The same error comes with other numbers in it, such as its duration.
        let strip_digits = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
        if self.get().is_none_or(|last| strip_digits(&last) != strip_digits(&error)) {
            tracing::warn!(%error, "broker request failed");
            *self.0.lock().expect("no panic under this lock") = Some((error, Instant::now()));
        }
    }

    pub fn get(&self) -> Option<String> {
        let last = self.0.lock().expect("no panic under this lock");
        last.as_ref().filter(|(_, recorded_at)| recorded_at.elapsed() < MAX_AGE).map(|(error, _)| error.clone())
    }
}
