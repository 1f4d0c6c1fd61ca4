//! The commands `stack` and `demo`.

use crate::environment::Environment;
use crate::report::format_number;
use crate::scenario::{BrokerKind, Scenario};
use crate::system::Fleet;
use anyhow::Result;
use outbox_bench::stack::shared;
use outbox_bench::workload::Workload;
use outbox_bench::writers::Writers;
use std::time::{Duration, Instant};

pub async fn run_stack(environment: &Environment) -> Result<()> {
    let urls = [
        (shared::POSTGRES_VARIABLE, environment.get_postgres_url()?),
        (shared::KAFKA_VARIABLE, environment.get_broker(BrokerKind::Kafka)?.url()),
        (shared::RABBITMQ_VARIABLE, environment.get_broker(BrokerKind::Rabbitmq)?.url()),
    ];
    environment.progress.finish_and_clear();
    for (variable, url) in urls {
        println!("export {variable}={url}");
    }
    eprintln!("With these set, the tests and the harness use these servers. Ctrl-C stops and removes them.");
    std::future::pending().await
}

pub async fn run(environment: &Environment, duration: Duration, rate: f64) -> Result<()> {
    let workload =
        Workload { rate: Some(rate), events_per_transaction: 5, keys: 10_000, rollbacks: 0.02, ..Workload::default() };
    workload.validate()?;
    environment.build_relay_command()?;
    let scenario = Scenario::default();
    let fixture = environment.create_fixture(scenario.broker, scenario.topic_partitions).await?;
    let fleet = Fleet::start(environment, &fixture, &scenario, false).await?;
    fixture.subscribe(&fixture.name).await?;
    environment.progress.finish_and_clear();
    let mut redacted_url = url::Url::parse(&fixture.url)?;
    redacted_url.set_password(None).ok();
    redacted_url.set_query(None);
    println!("PostgreSQL  {}\nKafka       {}, topic {}", redacted_url, fixture.broker.url(), fixture.name);
    println!("Metrics     http://127.0.0.1:{}/metrics", fleet.relays[0].port);
    println!("\n{} connections write orders; one transaction in 50 rolls back.\n", workload.writers);
    println!("{:>6} {:>10} {:>10} {:>12} {:>12}", "second", "committed", "events/s", "lag p50, ms", "lag p99, ms");

    let ledger = &fixture.ledger;
    let writers = Writers::start(&fixture.url, ledger, &Workload { topic: fixture.name.clone(), ..workload }).await?;
    let start = Instant::now();
    let (mut sampled_at, mut serial, mut delivered) = (start, 0, 0);
    while start.elapsed() < duration {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let (result, next_serial) = (ledger.get_counts(), ledger.next_serial());
        let lag = ledger.get_lag_histogram(serial..next_serial);
        let [p50, p99] = [0.5, 0.99].map(|quantile| {
            if lag.is_empty() { "-".into() } else { format_number(lag.value_at_quantile(quantile) as f64 / 1e3) }
        });
        let rate =
            format_number(((result.delivered_count - delivered) as f64 / sampled_at.elapsed().as_secs_f64()).round());
        println!(
            "{:>6} {:>10} {rate:>10} {p50:>12} {p99:>12}",
            start.elapsed().as_secs(),
            format_number(result.committed_count as f64)
        );
        (sampled_at, serial, delivered) = (Instant::now(), next_serial, result.delivered_count);
    }
    writers.stop().await?;
    println!("\nAudit passed: {}", fixture.run_audit().await?);
    Ok(())
}
