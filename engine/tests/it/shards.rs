//! A shard is the outbox that a URL leads to, however the URL is spelled.

use anyhow::Result;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::{Postgres, shared};
use outbox_bench::wait::wait_until_blocking;
use outbox_bench::workload::Workload;
use outbox_bench::writers;

use crate::fixture::{BINARY, OutboxFixture, TIMEOUT, execute, get_role_url, wait_for_metric};

#[tokio::test(flavor = "multi_thread")]
async fn one_outbox_under_two_host_names_is_delivered_once() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let both = outbox.command.clone().database(&outbox.url.replace("127.0.0.1", "localhost"));
    let relay = both.start(&["--sink", &outbox.broker.url()])?;
    wait_until_blocking("the warning", TIMEOUT, || Ok(relay.read_log().contains("lead to the same outbox")))?;
    let writers = outbox.start_adversarial_writers().await?;
    outbox.wait_for_more_deliveries(2000).await?;
    writers.stop().await?;
    assert_eq!(outbox.audit().await?.duplicate_count, 0);
    assert_eq!(outbox.count_rows("(SELECT DISTINCT owner FROM outbox.cursors) owners").await?, 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_of_a_database_is_another_shard_even_if_its_url_differs_by_the_user_alone() -> Result<()> {
    let postgres = Postgres::new(&[])?;
    postgres.run_sql("CREATE DATABASE east")?;
    let outbox = OutboxFixture::with_servers(postgres.url("east"), shared::get_kafka()?, 2).await?;
    // The copy has the same outbox_id, and after a first heartbeat the same server epoch.
    outbox.start_relay(&[])?.terminate(TIMEOUT)?;
    postgres.run_sql("CREATE DATABASE west TEMPLATE east")?;
    execute(&outbox.url, "CREATE ROLE east LOGIN SUPERUSER; CREATE ROLE west LOGIN SUPERUSER").await?;
    let router = start_router_by_user(postgres.port()).await?;
    let get_url = |role| get_role_url(&format!("postgres://127.0.0.1:{router}/shop?sslmode=disable"), role);
    let both = RelayCommand::new(BINARY).database(&get_url("east")?).database(&get_url("west")?);
    let relay = both.start(&["--sink", &outbox.broker.url()])?;
    wait_for_metric(&relay, "outbox_leases", |leases| leases == 4.0).await?;

    outbox.write_events(&["a", "b", "c"]).await?;
    let workload = Workload { topic: outbox.topic.clone(), ..Workload::default() };
    writers::load_backlog(&postgres.url("west"), &outbox.ledger, &workload, 100).await?;
    assert_eq!(outbox.audit().await?.delivered_count, 103);
    let status = both.run(&["status"])?;
    assert!(
        ["east", "west"].iter().all(|role| status.contains(&format!("{role}@127.0.0.1:{router}/shop"))),
        "{status}"
    );
    Ok(())
}

/// Like the poolers of hosted services, it connects each user to the database of the same name.
async fn start_router_by_user(server_port: u16) -> Result<u16> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let port = listener.local_addr()?.port();
    let forward = async move |mut client: tokio::net::TcpStream| {
        let length = client.read_u32().await?;
        let mut startup = vec![0; length as usize - 4];
        client.read_exact(&mut startup).await?;
        let find =
            |text: &[u8]| startup.windows(text.len()).position(|window| window == text).expect("a startup parameter");
        // All three names have four letters, so the message keeps its length.
        let (user, database) = (find(b"user\0") + 5, find(b"shop"));
        startup.copy_within(user..user + 4, database);
        let mut server = tokio::net::TcpStream::connect(("127.0.0.1", server_port)).await?;
        server.write_all(&[&length.to_be_bytes()[..], &startup].concat()).await?;
        tokio::io::copy_bidirectional(&mut client, &mut server).await
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(async move { forward(client).await });
        }
    });
    Ok(port)
}
