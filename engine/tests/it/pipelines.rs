//! Parallel pipelines, and their supervision.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use futures_util::future::BoxFuture;
use outbox_bench::wait::wait_until;
use outbox_bench::workload::Workload;
use outbox_relay::core::batch::Batch;
use outbox_relay::sink::{AckHandle, Producer, Sink};
use outbox_relay::{Options, Relay, SinkError, SinkSettings};

use crate::fixture::{OutboxFixture, TIMEOUT, wait_for_metric};

/// Wraps the real sink, and injects faults.
struct FaultySink {
    inner: Arc<dyn Sink>,
    faults: Arc<Faults>,
    producer_count: AtomicUsize,
}

#[derive(Default)]
struct Faults {
    /// Each causes one panic.
    panics_in_send: AtomicBool,
    panics_in_background: AtomicBool,
    panics_in_check: AtomicBool,
    /// No batch gets its result until so many producers have one in flight.
    required_producer_count: usize,
    sending_producers: Mutex<(HashSet<usize>, Vec<AckHandle>)>,
}

struct FaultyProducer {
    inner: Box<dyn Producer>,
    faults: Arc<Faults>,
    index: usize,
}

impl Sink for FaultySink {
    fn open_producer(&self) -> Box<dyn Producer> {
        let index = self.producer_count.fetch_add(1, SeqCst);
        Box::new(FaultyProducer { inner: self.inner.open_producer(), faults: self.faults.clone(), index })
    }

    fn run(&self) -> BoxFuture<'_, SinkError> {
        assert!(!self.faults.panics_in_background.swap(false, SeqCst), "injected panic");
        self.inner.run()
    }

    fn get_last_error(&self) -> Option<String> {
        self.inner.get_last_error()
    }

    fn check_connection(&self) -> BoxFuture<'_, Result<(), SinkError>> {
        assert!(!self.faults.panics_in_check.swap(false, SeqCst), "injected panic");
        self.inner.check_connection()
    }

    fn describe(&self) -> BoxFuture<'_, Result<String, SinkError>> {
        self.inner.describe()
    }
}

impl Producer for FaultyProducer {
    fn send_batch(&mut self, batch: Batch<'_>, ack: AckHandle) {
        assert!(!self.faults.panics_in_send.swap(false, SeqCst), "injected panic");
        let (producers, withheld_acks) = &mut *self.faults.sending_producers.lock().unwrap();
        producers.insert(self.index);
        withheld_acks.push(ack.clone());
        withheld_acks.retain(|_| producers.len() < self.faults.required_producer_count);
        self.inner.send_batch(batch, ack);
    }

    fn purge_in_flight(&mut self) {
        self.inner.purge_in_flight();
    }
}

/// The relay runs until the returned set is dropped.
fn start_embedded_relay(
    outbox: &OutboxFixture,
    faults: &Arc<Faults>,
) -> Result<tokio::task::JoinSet<Result<(), outbox_relay::Error>>> {
    let mut options = Options::new(vec![outbox.url.parse()?], SinkSettings::parse(&outbox.broker.url())?);
    options.pipelines = 4;
    let sink = FaultySink { inner: options.sink.open_sink()?, faults: faults.clone(), producer_count: 0.into() };
    Ok([Relay::with_sink(options, Arc::new(sink)).run(std::future::pending())].into_iter().collect())
}

#[tokio::test(flavor = "multi_thread")]
async fn four_pipelines_have_batches_in_flight_at_once_and_keep_order() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    outbox.load_backlog(Workload { keys: 200, payload_bytes: vec![32], ..Workload::default() }, 40_000).await?;
    let faults = Arc::new(Faults { required_producer_count: 4, ..Faults::default() });
    let _relay = start_embedded_relay(&outbox, &faults)?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    assert_eq!(faults.sending_producers.lock().unwrap().0.len(), 4);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn pipelines_are_merged_under_a_light_load_without_a_duplicate() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    outbox
        .load_backlog(Workload { payload_bytes: vec![32], key_prefix: "old".into(), ..Workload::default() }, 40_000)
        .await?;
    let relay = outbox.start_relay(&["--pipelines", "2"])?;
    wait_for_metric(&relay, "outbox_pipelines", |count| count == 2.0).await?;
    let writers = outbox.start_adversarial_writers().await?;
    wait_for_metric(&relay, "outbox_pipelines", |count| count == 1.0).await?;
    wait_for_metric(&relay, "outbox_leases", |count| count == 4.0).await?;
    outbox.wait_for_more_deliveries(500).await?;
    writers.stop().await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn delivery_continues_after_a_panic_in_any_task() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let faults =
        Arc::new(Faults { panics_in_background: true.into(), panics_in_check: true.into(), ..Faults::default() });
    let _relay = start_embedded_relay(&outbox, &faults)?;
    let writers = outbox.start_adversarial_writers().await?;
    for _ in 0..2 {
        outbox.wait_for_more_deliveries(300).await?;
        faults.panics_in_send.store(true, SeqCst);
        wait_until("the panic", TIMEOUT, async || Ok(!faults.panics_in_send.load(SeqCst))).await?;
    }
    writers.stop().await?;
    outbox.audit().await?;
    assert!(!faults.panics_in_background.load(SeqCst) && !faults.panics_in_check.load(SeqCst));
    Ok(())
}
