use anyhow::{Result, ensure};

use super::output::{escape_control, print_line};
use super::shards::run_on_shards;
use crate::admin::findings::{self, DEFAULT_MAX_LAG, Finding, Level};
use crate::config::Settings;
use crate::runtime::Reader;
use crate::source::postgres::diagnostics::{
    find_bypassable_attachments, get_replication_info, get_retention_info, get_server_info,
};
use crate::source::postgres::status::collect_status;
use crate::source::postgres::{self, Connection, SCHEMA_VERSION};

/// Prints every finding, and fails if one of them stops delivery.
pub async fn run_checks(settings: &Settings) -> Result<()> {
    let mut errors = Vec::new();
    let shards = settings.parse_shards().map_err(|error| errors.push(error)).unwrap_or_default();
    errors.extend(settings.check_memory(shards.len()).err().into_iter().chain(settings.parse_http_address().err()));
    let errors: Vec<_> = errors.iter().map(|error| Finding::failure(format!("{error:#}"))).collect();
    let settings_section = (!errors.is_empty()).then(|| ("settings".into(), errors));
    let shard_findings = run_on_shards(&shards, async |connection| {
        let mut findings = Vec::new();
        let outcome = check_shard(connection, settings, &mut findings).await;
        findings.extend(outcome.err().map(Finding::failure));
        Ok(findings)
    });
    let (shard_findings, sink_section) = tokio::join!(shard_findings, check_sink(settings));
    let shard_sections = shards.iter().map(ToString::to_string).zip(shard_findings.into_iter().flatten());
    let mut failure_count = 0;
    for (subject, findings) in settings_section.into_iter().chain(shard_sections).chain([sink_section]) {
        print_line(subject);
        findings.iter().for_each(|finding| print_line(format!("  {}", escape_control(&finding.to_string()))));
        failure_count += findings.iter().filter(|finding| finding.level == Level::Failure).count();
    }
    ensure!(failure_count == 0, "{failure_count} of the checks failed");
    Ok(())
}

async fn check_shard(
    connection: &mut Connection,
    settings: &Settings,
    findings: &mut Vec<Finding>,
) -> postgres::Result<()> {
    let server = get_server_info(connection).await?;
    findings.push(Finding::ok(format!("PostgreSQL {}, schema version {SCHEMA_VERSION}", server.version)));
    let uses_wal = settings.reader() == Reader::Wal;
    findings.extend(findings::check_server(&server, uses_wal));
    findings.push(match get_replication_info(connection, "").await?.check_prerequisites() {
        Ok(()) => Finding::ok("the WAL reader has what it needs"),
        Err(missing) if uses_wal => Finding::failure(format!("the WAL cannot be streamed: {missing}")),
        Err(missing) => Finding::ok(format!("the table reader has what it needs. For --reader wal, {missing}")),
    });
    let status = collect_status(connection).await?;
    findings.extend(findings::check_status(&status, DEFAULT_MAX_LAG));
    findings.extend(findings::check_skew(&status));
    findings.extend(findings::check_retention(&get_retention_info(connection).await?, settings.retention()));
    findings
        .extend(find_bypassable_attachments(connection).await?.iter().map(|table| findings::check_attachment(table)));
    Ok(())
}

async fn check_sink(settings: &Settings) -> (String, Vec<Finding>) {
    let (subject, finding) = match settings.parse_sink() {
        Ok(None) => ("sink".into(), Finding::ok("not checked: give --sink to check the broker")),
        Ok(Some(sink)) => {
            let description = async { sink.open_sink()?.describe().await }.await;
            (sink.to_string(), description.map_or_else(Finding::failure, Finding::ok))
        }
        Err(error) => ("sink".into(), Finding::failure(format!("{error:#}"))),
    };
    (subject, vec![finding])
}
