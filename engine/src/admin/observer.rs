//! Inspects a whole shard, other relays' partitions included, but only while somebody is asking.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{describe_gauge, gauge};
use serde::Serialize;
use tokio::sync::{Notify, watch};

use super::findings::{self, DEFAULT_MAX_LAG, Finding};
use crate::runtime::supervise;
use crate::source::postgres::diagnostics::get_retention_info;
use crate::source::postgres::parked::{ParkedEvent, list_parked};
use crate::source::postgres::status::{ShardStatus, collect_status};
use crate::source::postgres::{self, Address, Connection};

const MAX_VIEW_AGE: Duration = Duration::from_secs(1);

/// After this long a request gets the last view, so a shard that is down delays no scrape.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(800);

const PARKED_ROW_COUNT: u32 = 50;

#[derive(Clone, Debug, Serialize)]
pub struct ShardView {
    shard: String,
    /// `None` if the shard did not answer.
    status: Option<ShardStatus>,
    parked: Vec<ParkedEvent>,
    findings: Vec<Finding>,
    #[serde(skip)]
    log_bytes: i64,
    #[serde(skip)]
    refreshed_at: Option<Instant>,
}

impl ShardView {
    fn from_error(shard: &Address, error: impl ToString) -> Self {
        let findings = vec![Finding::failure(error)];
        Self { shard: shard.to_string(), status: None, parked: Vec::new(), findings, log_bytes: 0, refreshed_at: None }
    }
}

pub struct Observer {
    refresh_requested: Arc<Notify>,
    views: watch::Receiver<ShardView>,
}

impl Observer {
    pub fn start(shard: Address, retention: Duration) -> Self {
        let (sender, views) = watch::channel(ShardView::from_error(&shard, "PostgreSQL has not answered yet"));
        let observer = Self { refresh_requested: Arc::default(), views };
        let requested = observer.refresh_requested.clone();
        tokio::spawn(supervise("observer", move || {
            refresh_views(shard.clone(), retention, requested.clone(), sender.clone())
        }));
        observer
    }

    pub async fn get_view(&self) -> ShardView {
        let mut views = self.views.clone();
        if views.borrow_and_update().refreshed_at.is_none_or(|at| at.elapsed() > MAX_VIEW_AGE) {
            self.refresh_requested.notify_one();
            let _ = tokio::time::timeout(REFRESH_TIMEOUT, views.changed()).await;
        }
        views.borrow().clone()
    }
}

async fn refresh_views(
    shard: Address,
    retention: Duration,
    requested: Arc<Notify>,
    views: watch::Sender<ShardView>,
) -> Infallible {
    let mut connection = Connection::new(shard.clone());
    loop {
        requested.notified().await;
        let view =
            collect_view(&mut connection, retention).await.unwrap_or_else(|error| ShardView::from_error(&shard, error));
        export_metrics(&view);
        views.send_replace(ShardView { refreshed_at: Some(Instant::now()), ..view });
    }
}

async fn collect_view(connection: &mut Connection, retention: Duration) -> postgres::Result<ShardView> {
    let (status, retention_info) = (collect_status(connection).await?, get_retention_info(connection).await?);
    Ok(ShardView {
        shard: connection.address().to_string(),
        findings: [
            findings::check_status(&status, DEFAULT_MAX_LAG),
            findings::check_retention(&retention_info, retention),
        ]
        .concat(),
        status: Some(status),
        parked: list_parked(connection, None, PARKED_ROW_COUNT).await?,
        log_bytes: retention_info.log_bytes,
        refreshed_at: None,
    })
}

fn export_metrics(view: &ShardView) {
    let set_gauge = |name: &'static str, help: &'static str, value: f64| {
        describe_gauge!(name, help);
        gauge!(name, "shard" => view.shard.clone()).set(value);
    };
    set_gauge(
        "outbox_shard_up",
        "1 if the shard's database answered the last status query",
        view.status.is_some().into(),
    );
    let Some(status) = &view.status else { return };
    let stopped_count = status.sum_partitions(|p| (!p.in_step).into());
    set_gauge("outbox_log_bytes", "The size of the log's tables", view.log_bytes as f64);
    set_gauge(
        "outbox_backlog_events",
        "Undelivered events in the whole shard",
        status.sum_partitions(|p| p.backlog) as f64,
    );
    set_gauge(
        "outbox_oldest_event_age_seconds",
        "The age of the shard's oldest undelivered event",
        status.get_oldest_seconds(),
    );
    set_gauge("outbox_parked_events", "Parked events in the whole shard", status.sum_partitions(|p| p.parked) as f64);
    set_gauge("outbox_unowned_partitions", "Partitions that no relay owns", status.count_unowned() as f64);
    set_gauge(
        "outbox_out_of_step_partitions",
        "Partitions that wait for `migrate` to repair them",
        stopped_count as f64,
    );
    set_gauge("outbox_paused", "1 while the shard is paused", status.state.paused.into());
}
