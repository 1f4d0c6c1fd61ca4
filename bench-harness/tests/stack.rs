//! The servers of the stack do what the other tests rely on.

use anyhow::Result;
use outbox_bench::stack::{
    Certificates, Kafka, KafkaOptions, Postgres, PostgresOptions, RabbitMq, RabbitMqOptions, build_settings,
};
use outbox_bench::writers::connect;

#[tokio::test]
async fn a_standby_with_tls_and_a_password_can_be_promoted() -> Result<()> {
    let certificates = Certificates::generate()?;
    let primary = Postgres::with(PostgresOptions {
        tls: Some(&certificates),
        password: Some("p@ss word"),
        ..Default::default()
    })?;
    let standby = primary.start_standby()?;
    standby.promote()?;
    let url =
        format!("{}?sslmode=verify-full&sslrootcert={}", standby.create_database()?, certificates.ca_path().display());
    connect(&url).await.map(drop)
}

#[tokio::test]
async fn kafka_keeps_its_topics_when_killed() -> Result<()> {
    let certificates = Certificates::generate()?;
    let mut kafka = Kafka::with(KafkaOptions { tls: Some(&certificates), ..Default::default() })?;
    kafka.broker().create_topic("t", 2).await?;
    kafka.broker().alter_topic("t", &[("max.message.bytes", "10000")]).await?;
    kafka.kill();
    kafka.start()?;
    assert!(kafka.broker().create_topic("t", 2).await.is_err());
    Ok(())
}

#[tokio::test]
async fn rabbitmq_keeps_its_queues_through_a_restart() -> Result<()> {
    let certificates = Certificates::generate()?;
    let settings = build_settings(&[("max_message_size", "10000")]);
    let mut rabbitmq = RabbitMq::with(RabbitMqOptions { tls: Some(&certificates), settings })?;
    rabbitmq.broker().create_topic_with("kept", 1, &[("x-queue-type", "quorum")]).await?;
    rabbitmq.stop()?;
    rabbitmq.start()?;
    assert!(rabbitmq.run_rabbitmqctl(&["list_queues", "name"])?.contains("kept"));
    Ok(())
}
