use super::ledger::Ledger;
use super::result::AuditResult;
use crate::broker::Broker;
use crate::consumer::Consumer;
use crate::wait::wait_until;
use anyhow::{Result, ensure};
use std::time::Duration;

/// Consumes topics into a [`Ledger`] until dropped.
pub struct Auditor {
    ledger: Ledger,
    consumers: Vec<Consumer>,
}

impl Auditor {
    pub fn new(ledger: &Ledger) -> Self {
        Self { ledger: ledger.clone(), consumers: Vec::new() }
    }

    /// Starts to consume `topics`, which must exist, from their beginning.
    pub async fn subscribe(&mut self, broker: &Broker, topics: &[&str]) -> Result<()> {
        let (ledger, is_rabbitmq) = (self.ledger.clone(), matches!(broker, Broker::RabbitMq(_)));
        let consumer = Consumer::start(broker, topics, move |mut message| {
            if is_rabbitmq {
                // `key` is compared as the message's key, and quorum queues add `x-` headers.
                message.headers.retain(|(name, _)| name != "key" && !name.starts_with("x-"));
            }
            ledger.record_delivery(&message);
            None
        });
        self.consumers.push(consumer.await?);
        Ok(())
    }

    /// Waits for every committed event, then reads each topic to its end, so that `duplicate_count`
    /// covers all that the broker holds. Fails on a violation, or after `stall_timeout` without progress.
    pub async fn run_audit(&self, stall_timeout: Duration) -> Result<AuditResult> {
        ensure!(!self.consumers.is_empty(), "cannot audit: no topic is subscribed");
        let mut result = self.wait_for_deliveries(stall_timeout).await;
        if result.lost_count == 0 {
            // Writers that still run may commit more in the meantime; those events are not lost.
            let read_all = self.consumers.iter().map(|consumer| consumer.read_to_end(stall_timeout));
            futures_util::future::try_join_all(read_all).await?;
            result = self.wait_for_deliveries(stall_timeout).await;
        }
        result.ensure_passed()?;
        Ok(result)
    }

    async fn wait_for_deliveries(&self, stall_timeout: Duration) -> AuditResult {
        let ledger = &self.ledger;
        let mut result = ledger.get_counts();
        while result.lost_count > 0 {
            let has_progressed = async || Ok(ledger.get_counts().lost_count != result.lost_count);
            if wait_until("deliveries", stall_timeout, has_progressed).await.is_err() {
                if let Some(serial) = ledger.find_first_missing(0..ledger.next_serial()) {
                    result.add_example(|| format!("lost: id={}", ledger.get_event_id(serial)));
                }
                break;
            }
            result = ledger.get_counts();
        }
        result
    }
}
