//! Temporary servers, load and an audit for `outbox-relay`, which is driven as a real binary.
//!
//! Starting and stopping a process blocks; talking to a database or a broker is async.
//!
//! ```no_run
//! use outbox_bench::{audit::Auditor, audit::Ledger, relay::RelayCommand, stack::shared};
//! use outbox_bench::{workload::Workload, writers::Writers};
//! use std::time::Duration;
//!
//! # async fn example() -> anyhow::Result<()> {
//! let (url, broker) = (shared::create_database()?, shared::get_kafka()?);
//! broker.create_topic("orders", 4).await?;
//! let command = RelayCommand::new("target/debug/outbox-relay").database(&url);
//! command.run(&["migrate"])?;
//! let _relay = command.spawn(&["--sink", &broker.url()])?;
//!
//! let ledger = Ledger::default();
//! let mut auditor = Auditor::new(&ledger);
//! auditor.subscribe(&broker, &["orders"]).await?;
//! let writers = Writers::start(&url, &ledger, &Workload::adversarial("orders")).await?;
//! tokio::time::sleep(Duration::from_secs(3)).await;
//! writers.stop().await?;
//! auditor.run_audit(Duration::from_secs(30)).await?;
//! # Ok(()) }
//! ```

pub mod audit;
pub mod broker;
pub mod consumer;
pub mod generator;
pub mod http;
pub mod process;
pub mod proxy;
pub mod relay;
pub mod stack;
pub mod wait;
pub mod workload;
pub mod writers;
