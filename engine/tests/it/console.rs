//! The console, in a real browser.

use anyhow::Result;
use outbox_bench::relay::{Relay, RelayCommand};
use outbox_bench::stack::shared;
use serde_json::json;

use crate::browser::Browser;
use crate::fixture::{BINARY, OutboxFixture, create_migrated_database, execute, query_scalar};

const MARKUP_TOPIC: &str = r#"<img src=x onerror="window.broken=1">"#;
const MARKUP_KEY: &str = "</code></td><script>window.broken=1</script>&amp;";
const PAYLOAD: &str = "card-4111-1111";

fn open_console(relay: &Relay) -> Result<Browser> {
    Browser::open(&format!("http://127.0.0.1:{}/", relay.port))
}

#[tokio::test(flavor = "multi_thread")]
async fn parked_events_are_escaped_and_omit_payloads() -> Result<()> {
    let outbox = OutboxFixture::new(4).await?;
    let relay = outbox.start_relay(&[])?;
    let mut page = open_console(&relay)?;
    page.wait_for_text("#summary", "Nothing is held up")?;
    outbox.write_events(&["a", "b"]).await?;
    page.wait_until("document.querySelector('#lag .curve.tail') !== null")?;
    page.wait_for_count("#throughput .curve", 1)?;

    let values = format!("'{MARKUP_TOPIC}', '{MARKUP_KEY}', '{PAYLOAD}', '{{\"card\": \"{PAYLOAD}\"}}'");
    outbox.execute(&format!("INSERT INTO outbox.events (topic, key, payload, headers) VALUES ({values})")).await?;
    page.wait_for_text("#parked", MARKUP_TOPIC)?;
    page.wait_for_text("#parked", MARKUP_KEY)?;
    page.wait_for_text(
        "#parked",
        &query_scalar::<String>(&outbox.url, "SELECT reason FROM outbox.blocked_keys").await?,
    )?;
    page.wait_for_text("#summary", "outbox-relay parked list")?;
    page.wait_for_count(".cell.parked", 1)?;
    assert_eq!(page.evaluate("document.querySelector('body img, body script') === null && !window.broken")?, true);
    assert!(!page.evaluate("document.documentElement.outerHTML")?.to_string().contains(PAYLOAD));
    let (_, state) = relay.http_get("/api/state")?;
    assert!(state.contains(MARKUP_KEY) && !state.contains(PAYLOAD), "{state}");

    let error = page.evaluate("document.body.innerHTML = '<b>'").expect_err("the policy allows markup");
    assert!(error.to_string().contains("TrustedHTML"), "{error}");
    let resource_origins =
        "[...new Set(performance.getEntriesByType('resource').map(({ name }) => new URL(name).origin))]";
    assert_eq!(page.evaluate(resource_origins)?, json!([format!("http://127.0.0.1:{}", relay.port)]));

    let mut get_background_color = |scheme: &str| {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        page.call("Emulation.setEmulatedMedia", features)?;
        page.evaluate("getComputedStyle(document.body).backgroundColor")
    };
    assert_ne!(get_background_color("light")?, get_background_color("dark")?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_partition_map_tracks_shards_and_an_unresponsive_relay_is_reported() -> Result<()> {
    let (url, command) = create_migrated_database()?;
    let (small_shard, large_shard) = (shared::create_database()?, shared::create_database()?);
    for (shard, partitions) in [(&small_shard, "1"), (&large_shard, "256")] {
        let shard_command = RelayCommand::new(BINARY).database(shard);
        shard_command.run(&["migrate", "--partitions", partitions])?;
    }
    let mut relay = command.clone().database(&small_shard).database(&large_shard).start(&["--sink", "stdout"])?;
    let mut page = open_console(&relay)?;
    page.wait_for_count(".cell.owned", 4 + 1 + 256)?;
    page.wait_for_text(".relays", "this relay · 4 partitions · reads: table")?;
    assert_eq!(page.evaluate("document.documentElement.scrollWidth <= innerWidth")?, true);

    command.run(&["pause"])?;
    execute(&url, "INSERT INTO outbox.events (topic, key, payload) SELECT 't', 'k', '' FROM generate_series(1, 77)")
        .await?;
    page.wait_for_text("#summary", "delivery is paused")?;
    page.wait_for_count(".cell.idle", 4)?;
    page.wait_for_count(".cell.idle[title*='backlog 77']", 1)?;

    // A suspended relay accepts connections and never responds.
    relay.suspend_process()?;
    page.wait_for_text("#summary", "This relay is not answering")?;
    relay.resume_process()?;
    page.wait_for_text("#summary", "delivery is paused")?;
    relay.kill()?;
    page.wait_for_text("#summary", "This relay is not answering")
}
