//! The application that keeps writing during an upgrade.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use outbox_bench::{wait, writers};
use sqlx::Connection;
use tokio::task::JoinHandle;
use uuid::Uuid;

use super::dump::Event;
use crate::fixture::TIMEOUT;

/// One of the application's write paths. Each continues a key that has a backlog in the dump.
pub struct WritePath {
    pub role: &'static str,
    topic: &'static str,
    key: &'static str,
    type_header: Option<&'static str>,
    /// Takes the id and the payload.
    insert: &'static str,
}

pub static WRITE_PATHS: [WritePath; 4] = [
    WritePath {
        role: "shop_writer",
        topic: "orders",
        key: "1",
        type_header: None,
        insert: "INSERT INTO outbox.events (id, topic, key, payload) VALUES ($1, 'orders', '1', $2) \
                 RETURNING id, created_at",
    },
    WritePath {
        role: "shop_importer",
        topic: "orders",
        key: "2",
        type_header: None,
        insert: "INSERT INTO outbox.events (id, topic, key, payload) VALUES ($1, 'orders', '2', $2)",
    },
    WritePath {
        role: "shop_writer",
        topic: "outbox.event.Order",
        key: "1",
        type_header: None,
        insert: "INSERT INTO outbox_events VALUES ($1, 'Order', '1', 'Paid', $2::jsonb)",
    },
    WritePath {
        role: "shop_writer",
        topic: "messages",
        key: "1",
        type_header: Some("Sent"),
        insert: r#"INSERT INTO shop."Messages" VALUES ($1::text, 1, 'Sent', $2)"#,
    },
];

/// Commits through one connection and one prepared statement, and stops at the first error.
pub struct Writer {
    commit_count: Arc<AtomicUsize>,
    should_stop: Arc<AtomicBool>,
    task: JoinHandle<Result<Vec<Event>>>,
}

impl Writer {
    pub fn start(url: String, path: &'static WritePath) -> Self {
        let (commit_count, should_stop) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let (task_commit_count, task_should_stop) = (commit_count.clone(), should_stop.clone());
        let task = tokio::spawn(async move {
            let (mut connection, mut events) = (writers::connect(&url).await?, Vec::new());
            while !task_should_stop.load(Ordering::Relaxed) {
                let mut transaction = connection.begin().await?;
                for _ in 0..2 {
                    let (id, payload) = (Uuid::new_v4(), events.len().to_string());
                    let insert = sqlx::query(path.insert).bind(id).bind(&payload);
                    insert.execute(&mut *transaction).await.context(path.insert)?;
                    events.push(Event {
                        id: id.to_string(),
                        topic: path.topic.into(),
                        key: Some(path.key.into()),
                        payload: Some(payload),
                        type_header: path.type_header.map(String::from),
                    });
                    // Keeps the transaction open, so that `migrate` starts during one.
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                transaction.commit().await.context(path.insert)?;
                task_commit_count.fetch_add(1, Ordering::Relaxed);
            }
            Ok(events)
        });
        Self { commit_count, should_stop, task }
    }

    /// Returns the committed events, or the error that stopped the writer.
    pub async fn stop(self) -> Result<Vec<Event>> {
        self.should_stop.store(true, Ordering::Relaxed);
        tokio::time::timeout(TIMEOUT, self.task).await??
    }
}

/// Waits until each writer has committed 20 more transactions or has failed.
pub async fn wait_for_commits(writers: &[Writer]) -> Result<()> {
    for writer in writers {
        let target = writer.commit_count.load(Ordering::Relaxed) + 20;
        let is_done = async || Ok(writer.task.is_finished() || writer.commit_count.load(Ordering::Relaxed) >= target);
        wait::wait_until("20 commits", TIMEOUT, is_done).await?;
    }
    Ok(())
}
