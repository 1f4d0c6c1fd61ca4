//! Whether the broker can be reached at all. A relay that cannot reach it holds no partitions, so
//! one with a wrong password or a broken network keeps no events from its peers.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::sink::Sink;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct SinkHealthMonitor {
    /// Why the broker is unreachable, if it is.
    error: watch::Sender<Option<String>>,
    check_requested: Notify,
}

impl SinkHealthMonitor {
    pub fn new() -> Self {
        Self { error: watch::Sender::new(Some("connecting to the broker".into())), check_requested: Notify::new() }
    }

    pub async fn run(&self, sink: &dyn Sink) -> Infallible {
        let mut is_reachable = true;
        loop {
            let error = sink.check_connection().await.err().map(|error| format!("the broker is unreachable: {error}"));
            let was_reachable = std::mem::replace(&mut is_reachable, error.is_none());
            match &error {
                Some(error) if was_reachable => tracing::warn!(error, "leaving the partitions to other relays"),
                None if !was_reachable => tracing::info!("the broker is reachable again"),
                _ => {}
            }
            self.error.send_replace(error);
            tokio::time::sleep(CHECK_INTERVAL).await;
            if is_reachable {
                self.check_requested.notified().await;
            }
        }
    }

    pub fn get_error(&self) -> Option<String> {
        self.error.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<String>> {
        self.error.subscribe()
    }

    /// Events are not being acknowledged, so the connection is checked again.
    pub fn request_check(&self) {
        self.check_requested.notify_one();
    }
}
