//! Kafka failure modes.

use anyhow::Result;
use outbox_bench::broker::Broker;
use outbox_bench::consumer::Consumer;
use outbox_bench::process::{Signal, find_free_port};
use outbox_bench::proxy::Proxy;
use outbox_bench::stack::{Kafka, KafkaOptions, shared};
use outbox_bench::workload::{Distribution, Workload};
use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::fixture::{
    OutboxFixture, TIMEOUT, create_migrated_database, execute, make_unique_name, query_scalar, wait_for_metric,
    wait_for_probe,
};

const SINK_ERRORS: &str = r#"outbox_errors_total{source="sink"}"#;

#[tokio::test]
async fn keys_are_partitioned_like_the_murmur2_partitioner() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let (Broker::Kafka(bootstrap), topic) = (&outbox.broker, make_unique_name("spread")) else { unreachable!() };
    outbox.broker.create_topic(&topic, 7).await?;
    let consumer = Consumer::collect(&outbox.broker, &[&topic]).await?;
    let keys = format!(
        "INSERT INTO outbox.events (topic, key, payload) SELECT '{topic}', repeat('é', n % 3) || left(md5(n::text), n), 'x' FROM generate_series(0, 39) n"
    );
    outbox.execute(&keys).await?;
    let _relay = outbox.start_relay(&[])?;
    let reference: FutureProducer =
        ClientConfig::new().set("bootstrap.servers", bootstrap).set("partitioner", "murmur2").create()?;
    for message in consumer.wait_for_messages(40, TIMEOUT).await? {
        let key = message.key.unwrap();
        let sent = reference.send(FutureRecord::to(&topic).key(&key).payload("x"), TIMEOUT).await.unwrap();
        assert_eq!(message.partition, sent.partition);
    }
    Ok(())
}

#[tokio::test]
async fn only_the_event_over_the_limit_is_parked_and_batches_stay_under_it() -> Result<()> {
    let mut outbox = OutboxFixture::new(1).await?;
    let topic = make_unique_name("limited");
    outbox.create_audited_topic(&topic, &[("max.message.bytes", "10240")]).await?;
    let relay = outbox.start_relay(&[])?;
    let keys: Vec<_> = (0..100).map(|key| key.to_string()).collect();
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    let mut transaction = outbox.begin().await?;
    transaction.insert_events(&topic, &keys, 500).await?;
    let large = transaction.insert_events(&topic, &["large"], 50_000).await?;
    transaction.insert_events(&topic, &keys, 500).await?;
    transaction.commit().await?;
    outbox.wait_for_delivered(200).await?;
    let mut transaction = outbox.begin().await?;
    transaction.insert_events(&topic, &keys.repeat(5), 3000).await?;
    transaction.commit().await?;
    outbox.wait_for_delivered(700).await?;
    outbox.wait_until("SELECT EXISTS (TABLE outbox.parked)").await?;
    assert_eq!(query_scalar::<Vec<uuid::Uuid>>(&outbox.url, "SELECT array_agg(id) FROM outbox.parked").await?, large);
    assert_eq!(relay.get_metric(SINK_ERRORS)?, 0.0, "a batch was rejected: {}", relay.read_log());

    outbox.broker.alter_topic(&topic, &[("max.message.bytes", "100000")]).await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    Ok(())
}

/// The relay's cached `max.message.bytes` is stale, so the later events are already in flight.
#[tokio::test]
async fn a_rejection_blocks_later_in_flight_events_of_its_key() -> Result<()> {
    let mut outbox = OutboxFixture::new(1).await?;
    let topic = make_unique_name("strict");
    outbox.create_audited_topic(&topic, &[]).await?;
    let _relay = outbox.start_relay(&["--kafka", "batch.num.messages=5"])?;
    let hot = Workload { topic: topic.clone(), distribution: Distribution::Hot, ..Workload::default() };
    outbox_bench::writers::load_backlog(&outbox.url, &outbox.ledger, &hot, 10).await?;
    outbox.audit().await?;
    outbox.broker.alter_topic(&topic, &[("max.message.bytes", "10240")]).await?;

    let mut transaction = outbox.begin().await?;
    transaction.insert_events(&topic, &["k", "other"].repeat(50), 100).await?;
    let rejected_ids = transaction.insert_events(&topic, &["k"], 50_000).await?;
    transaction.insert_events(&topic, &["k", "other"].repeat(200), 100).await?;
    transaction.commit().await?;
    outbox.wait_until("SELECT count(*) = 201 FROM outbox.parked").await?;
    outbox.wait_for_delivered(10 + 50 + 250).await?;
    assert_eq!(outbox.ledger.get_counts().delivered_count, 310);
    assert_eq!(
        query_scalar::<uuid::Uuid>(&outbox.url, "SELECT id FROM outbox.parked ORDER BY queue_index").await?,
        rejected_ids[0]
    );
    outbox.broker.alter_topic(&topic, &[]).await?;
    outbox.audit().await.map(drop)
}

#[tokio::test]
async fn invalid_records_are_parked_with_their_reasons() -> Result<()> {
    let outbox = OutboxFixture::new(2).await?;
    let compacted = make_unique_name("compacted");
    outbox.broker.create_topic_with(&compacted, 1, &[("cleanup.policy", "compact")]).await?;
    let insert = format!(
        "INSERT INTO outbox.events (topic, key, payload, created_at) VALUES ('{compacted}', NULL, 'x', now()),
         ('{compacted}', 'future', 'x', now() + interval '1 year'), ('{compacted}', 'fine', 'x', now()),
         ('no spaces', 'k', 'x', now()), (repeat('t', 5000), repeat('k', 5000), 'x', now())"
    );
    outbox.execute(&insert).await?;
    outbox.write_events(&["a"]).await?;
    let _relay = outbox.start_relay(&[])?;
    outbox.audit().await?;
    outbox.wait_until("SELECT sum(parked) = 4 AND sum(backlog) = 0 FROM outbox.status()").await?;
    let reasons = outbox.command.run(&["parked", "list"])?;
    assert!(
        ["InvalidRecord", "InvalidTimestamp", "249 letters"].iter().all(|reason| reasons.contains(reason)),
        "{reasons}"
    );
    assert_eq!(outbox.broker.open_message_counter(&compacted).await?.get_count().await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_fatal_producer_error_parks_no_event() -> Result<()> {
    let mock = MockCluster::new(1)?;
    mock.create_topic("t", 1, 1)?;
    let (url, command) = create_migrated_database()?;
    let relay = command.start(&["--sink", &format!("kafka://{}", mock.bootstrap_servers())])?;
    let insert = "INSERT INTO outbox.events (topic, key, payload) SELECT 't', 'k', n FROM generate_series(1, 50) n";
    let errors = [
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_INVALID_PRODUCER_EPOCH,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED,
    ];
    for (round, error) in (1..).zip(errors) {
        mock.request_errors(RDKafkaApiKey::Produce, &[error]);
        execute(&url, insert).await?;
        wait_for_metric(&relay, "outbox_delivered_total", |delivered| delivered == f64::from(50 * round)).await?;
    }
    assert!(relay.read_log().to_lowercase().contains("authorization failed"), "{}", relay.read_log());
    assert!(relay.get_metric(SINK_ERRORS)? > 0.0);
    assert_eq!((relay.get_metric("outbox_refused_total")?, relay.get_metric("outbox_parked_events")?), (0.0, 0.0));
    Ok(())
}

/// These cases share one dedicated broker, because starting one is slow.
#[tokio::test(flavor = "multi_thread")]
async fn outages_park_no_event_and_fail_only_the_readiness_probe() -> Result<()> {
    let proxy = Proxy::start(find_free_port()?)?;
    let mut kafka = Kafka::with(KafkaOptions { advertised_port: Some(proxy.port()), ..Default::default() })?;
    proxy.set_target_port(kafka.proxied_port);
    let outbox = OutboxFixture::with_servers(shared::create_database()?, kafka.broker(), 4).await?;
    let sink = format!("kafka://127.0.0.1:{}", proxy.port());
    // The timeouts are short, so that each outage exceeds them several times.
    let start = || {
        outbox.command.start(&["--sink", &sink, "--kafka=socket.timeout.ms=2000", "--kafka=request.timeout.ms=1000"])
    };
    let mut relay = start()?;
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(500).await?;

    proxy.black_hole();
    assert!(wait_for_probe(&relay, "/readyz", 503).await?.contains("broker"));
    assert_eq!(relay.http_get("/healthz")?.0, 200);
    proxy.restore_forwarding();
    wait_for_probe(&relay, "/readyz", 200).await?;
    outbox.wait_for_more_deliveries(500).await?;

    kafka.kill();
    wait_for_probe(&relay, "/readyz", 503).await?;
    wait_for_metric(&relay, "outbox_oldest_event_age_seconds", |age| age > 5.0).await?;
    kafka.start()?;
    wait_for_probe(&relay, "/readyz", 200).await?;
    assert_eq!(relay.get_metric("outbox_refused_total")?, 0.0);

    kafka.send_signal(Signal::SIGSTOP)?;
    wait_for_probe(&relay, "/readyz", 503).await?;
    assert!(relay.terminate(TIMEOUT)?.success(), "a hung broker does not block shutdown");
    assert_eq!(outbox.count_rows("outbox.cursors WHERE owner IS NOT NULL").await?, 0);
    kafka.send_signal(Signal::SIGCONT)?;
    let _relay = start()?;
    writers.stop().await?;
    outbox.audit().await?;
    assert_eq!(outbox.count_rows("outbox.blocked_keys").await?, 0);
    Ok(())
}
