//! Retention and unfinished repartitioning, on a connection of their own: they may wait for locks.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::metrics::ErrorLog;
use crate::core::coordinator::MaintenanceRole;
use crate::source::postgres::maintenance::{advance_repartition_fully, enforce_retention, rotate_staging};
use crate::source::postgres::{Address, Connection};

/// Delivery from the new layout starts only after a step that finds the old one delivered.
const REPARTITION_INTERVAL: Duration = Duration::from_millis(100);

pub async fn run_maintenance(
    address: Address,
    retention: Duration,
    mut roles: watch::Receiver<MaintenanceRole>,
) -> Infallible {
    let retention_interval = (retention / 10).clamp(Duration::from_millis(200), Duration::from_secs(2));
    let mut connection = Connection::new(address);
    let [mut staging_errors, mut retention_errors, mut repartition_errors] =
        ["staging maintenance", "log maintenance", "repartitioning"].map(ErrorLog::new);
    let mut next_retention_at = Instant::now();
    loop {
        let role = *roles.borrow_and_update();
        if role == MaintenanceRole::None {
            connection.disconnect();
        } else if Instant::now() >= next_retention_at {
            staging_errors.record_result(rotate_staging(&mut connection, retention).await);
            retention_errors.record_result(enforce_retention(&mut connection, retention).await);
            next_retention_at = Instant::now() + retention_interval;
        }
        let is_repartitioning = role == MaintenanceRole::RetentionAndRepartition;
        if is_repartitioning {
            repartition_errors.record_result(advance_repartition_fully(&mut connection).await);
        }
        tokio::select! {
            () = tokio::time::sleep(if is_repartitioning { REPARTITION_INTERVAL } else { retention_interval }) => {}
            Ok(()) = roles.changed() => {}
        }
    }
}
