//! Series of trials: contenders side by side, or partition counts.

use crate::contender::Contender;
use crate::environment::Environment;
use crate::report::{Measure, Report, Row, Section, Summary, format_number};
use crate::scenario::{BrokerKind, Kind, Scenario};
use crate::trial;
use anyhow::{Result, ensure};
use outbox_bench::workload::Workload;
use std::collections::HashSet;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Overrides {
    /// Instead of the scenario's contenders
    #[arg(long, value_enum, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// Instead of the scenario's number of runs for each
    #[arg(long)]
    repeats: Option<u32>,
    /// Instead of the scenario's broker
    #[arg(long, value_enum)]
    broker: Option<BrokerKind>,
    /// Multiply the backlog and the duration by this
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
}

impl Overrides {
    pub fn apply(&self, mut scenario: Scenario) -> Result<Scenario> {
        ensure!(self.scale > 0.0 && self.scale <= 1000.0, "--scale must be above 0 and at most 1,000");
        if !self.contenders.is_empty() {
            scenario.contenders = self.contenders.clone();
        }
        scenario.repeats = self.repeats.unwrap_or(scenario.repeats);
        scenario.broker = self.broker.unwrap_or(scenario.broker);
        scenario.events = (scenario.events as f64 * self.scale) as u64;
        scenario.duration = scenario.duration.mul_f64(self.scale);
        scenario.validate()?;
        Ok(scenario)
    }
}

/// The primary measure of `kind`, and whether a higher value is better.
fn get_primary_measure(kind: Kind) -> (Measure, bool) {
    match kind {
        Kind::Drain => (Measure::Rate, true),
        Kind::Live => (Measure::LagP99, false),
        Kind::Sustained => (Measure::SustainedRate, true),
        Kind::Idle => (Measure::LagP50, false),
    }
}

pub struct Comparison<'a> {
    environment: &'a Environment,
    warmed_up: HashSet<(BrokerKind, Kind, bool)>,
}

impl<'a> Comparison<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        Self { environment, warmed_up: HashSet::new() }
    }

    /// Only the brokers and Kafka Connect have a JIT and outlive a trial. Each gets one discarded
    /// drain, and one discarded phase of small requests before lag is first measured.
    async fn warm_up(&mut self, scenario: &Scenario, contender: Contender) -> Result<()> {
        let uses_connect = contender == Contender::Debezium;
        let base = Scenario { name: "warm-up".into(), broker: scenario.broker, ..Scenario::default() };
        let bytes = scenario.events * scenario.workload.get_mean_payload_bytes() as u64;
        let events = (bytes / 256).min(if scenario.broker == BrokerKind::Kafka { 500_000 } else { 20_000 }).max(100);
        let mut rounds = vec![Scenario { events, ..base.clone() }];
        if scenario.kind != Kind::Drain {
            let workload = Workload { rate: Some(2000.0), ..Workload::default() };
            rounds.push(Scenario {
                kind: Kind::Live,
                duration: (scenario.duration * 2).min(Duration::from_secs(10)),
                workload,
                ..base
            });
        }
        for round in rounds {
            if self.warmed_up.insert((round.broker, round.kind, uses_connect)) {
                self.environment
                    .report_progress(format!("warming up {}", if uses_connect { "Debezium" } else { "the broker" }));
                trial::run(self.environment, &round, if uses_connect { contender } else { Contender::BareProducer })
                    .await?;
            }
        }
        Ok(())
    }

    /// Runs each entry once per round, so that drift in the machine's speed affects all equally.
    async fn run_interleaved(
        &mut self,
        scenario: &Scenario,
        entries: &[(String, Scenario, Contender)],
    ) -> Result<Section> {
        for (_, scenario, contender) in entries {
            if matches!(contender, Contender::Relay | Contender::RelayWal) {
                self.environment.build_relay_command()?;
            }
            self.warm_up(scenario, *contender).await?;
        }
        let mut section = Section::new(&scenario.name, &scenario.description);
        section.scenario = Some(scenario.clone());
        for round in 1..=scenario.repeats {
            for (name, scenario, contender) in entries {
                self.environment
                    .report_progress(format!("{}: {name}, run {round} of {}", scenario.name, scenario.repeats));
                section.push(name, trial::run(self.environment, scenario, *contender).await?);
                self.environment.progress.inc(1);
            }
        }
        let lacks_database_cpu = section.rows.iter().any(|row| {
            row.get_summary(Measure::PeakMemory).is_some()
                && row.get_summary(Measure::DatabaseCpu).or(row.get_summary(Measure::IdleDatabaseCpu)).is_none()
        });
        if lacks_database_cpu {
            section.notes.push("The database's CPU cannot be read: its processes are not visible from here.".into());
        }
        Ok(section)
    }

    pub async fn compare_contenders(&mut self, scenarios: &[Scenario], report: &mut Report) -> Result<()> {
        self.environment.progress.set_length(
            scenarios.iter().map(|scenario| u64::from(scenario.repeats) * scenario.contenders.len() as u64).sum(),
        );
        for scenario in scenarios {
            let entries: Vec<_> = scenario
                .contenders
                .iter()
                .map(|contender| (contender.to_string(), scenario.clone(), *contender))
                .collect();
            let mut section = self.run_interleaved(scenario, &entries).await?;
            section.add_ratio_note(get_primary_measure(scenario.kind).0);
            report.add(section)?;
        }
        Ok(())
    }

    pub async fn sweep_partition_counts(
        &mut self,
        scenario: &Scenario,
        counts: &[u16],
        report: &mut Report,
    ) -> Result<()> {
        let mut counts = counts.to_vec();
        counts.sort_unstable();
        counts.dedup();
        let contender =
            if scenario.contenders[0] == Contender::RelayWal { Contender::RelayWal } else { Contender::Relay };
        let entries: Vec<_> = counts
            .iter()
            .map(|count| (count.to_string(), Scenario { partitions: *count, ..scenario.clone() }, contender))
            .collect();
        self.environment.progress.set_length(u64::from(scenario.repeats) * entries.len() as u64);
        let mut section = self.run_interleaved(scenario, &entries).await?;
        section.title = format!("{} by partition count", scenario.name);
        section.notes.extend(recommend_partition_count(&section.rows, scenario.kind));
        report.add(section)
    }
}

/// Recommends the highest partition count that ties with the best one. `rows` ascend by count.
fn recommend_partition_count(rows: &[Row], kind: Kind) -> Option<String> {
    /// Medians this close count as equal, however steady the runs were.
    const TOLERANCE: f64 = 0.05;
    let (measure, higher_is_better) = get_primary_measure(kind);
    let results: Vec<_> = rows.iter().filter_map(|row| Some((&row.name, row.get_summary(measure)?))).collect();
    let get_score = |summary: &Summary| {
        if higher_is_better { summary.median } else { -summary.median }
    };
    let (best_name, best) = results.iter().max_by(|a, b| get_score(&a.1).total_cmp(&get_score(&b.1)))?;
    let is_tied = |other: &Summary| {
        (other.min <= best.max && other.max >= best.min)
            || (other.median - best.median).abs() <= TOLERANCE * best.median
    };
    let tied: Vec<_> = results.iter().filter(|(_, summary)| is_tied(summary)).map(|(name, _)| name.as_str()).collect();
    let reason = match tied.len() {
        1 => "No other count comes within the noise of it.".to_owned(),
        _ => format!(
            "The differences among {} are within the noise, and the largest allows the most relays.",
            tied.join(", ")
        ),
    };
    let caveat = if rows[0].runs.len() < 3 { " Fewer than three runs each cannot estimate the noise." } else { "" };
    Some(format!(
        "Recommended partition count: {}. The best median ({}: {}) came with {best_name}. {reason}{caveat}",
        tied.last()?,
        measure.label(),
        format_number(best.median)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Run;

    fn get_recommendation(kind: Kind, results: &[(&str, [f64; 3])]) -> String {
        let mut section = Section::new("", "");
        for (name, values) in results {
            values.iter().for_each(|value| section.push(name, Run::from_value(get_primary_measure(kind).0, *value)));
        }
        recommend_partition_count(&section.rows, kind).unwrap()
    }

    #[test]
    fn overlapping_ranges_count_as_a_tie() {
        let text = get_recommendation(
            Kind::Drain,
            &[("4", [90.0, 100.0, 110.0]), ("16", [80.0, 85.0, 95.0]), ("64", [40.0, 50.0, 60.0])],
        );
        assert!(text.contains("count: 16.") && text.contains("among 4, 16 are within the noise"), "{text}");
    }

    #[test]
    fn the_lowest_lag_is_recommended() {
        let text = get_recommendation(Kind::Live, &[("4", [5.0, 6.0, 7.0]), ("16", [9.0, 10.0, 11.0])]);
        assert!(text.contains("count: 4.") && text.contains("No other"), "{text}");
    }
}
