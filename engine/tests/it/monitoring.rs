//! The alerts, the dashboard and the docs reference the metrics that a relay exports.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::fixture::{create_migrated_database, execute, wait_for_metric};

const METRICS_PAGE: &str = include_str!("../../../docs/metrics.md");
const ALERTS: &str = include_str!("../../../loadtest/monitoring/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../../loadtest/monitoring/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../../loadtest/monitoring/grafana/dashboards/outbox-relay.json");

fn find_words<'a>(text: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let tokens = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    tokens.filter(|word| word.starts_with(prefix)).collect()
}

#[tokio::test]
async fn referenced_metrics_are_exported_and_exported_metrics_are_documented() -> Result<()> {
    let (url, command) = create_migrated_database()?;
    let relay = command.start(&["--sink", "stdout"])?;
    execute(&url, "INSERT INTO outbox.events (topic, payload) VALUES ('orders', '{}')").await?;
    wait_for_metric(&relay, "outbox_delivered_total", |events| events == 1.0).await?;
    wait_for_metric(&relay, "outbox_shard_up", |up| up == 1.0).await?;
    let (_, page) = relay.http_get("/metrics")?;

    let series: BTreeSet<_> = page.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    let families: BTreeSet<_> = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).collect();
    for text in [ALERTS, ALERT_TESTS, DASHBOARD] {
        let referenced = find_words(text, "outbox_");
        assert!(
            !referenced.is_empty() && referenced.is_subset(&series),
            "not exported: {:?}",
            referenced.difference(&series)
        );
    }
    for name in find_words(METRICS_PAGE, "outbox_") {
        assert!(series.contains(name) || families.iter().any(|family| family.0 == name), "{name} is not exported");
    }
    assert!(!families.is_empty(), "no TYPE line in:\n{page}");
    for (name, kind) in families {
        assert!(METRICS_PAGE.contains(&format!("| `{name}` | {kind} |")), "docs/metrics.md lacks the {kind} {name}");
        assert!(page.contains(&format!("# HELP {name} ")), "{name} has no help");
    }
    Ok(())
}

#[test]
fn every_alert_is_tested_and_documented() {
    assert!(!find_words(ALERTS, "Outbox").is_empty());
    assert_eq!(find_words(ALERTS, "Outbox"), find_words(ALERT_TESTS, "Outbox"));
    assert_eq!(find_words(ALERTS, "Outbox"), find_words(METRICS_PAGE, "Outbox"));
}

#[test]
fn every_panel_of_the_dashboard_has_a_query() -> Result<()> {
    let dashboard: serde_json::Value = serde_json::from_str(DASHBOARD)?;
    for panel in dashboard["panels"].as_array().expect("panels") {
        assert!(panel["targets"][0]["expr"].as_str().is_some_and(|query| query.contains("outbox_")), "{panel}");
    }
    Ok(())
}
