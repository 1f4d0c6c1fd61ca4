//! Measures, runs and their medians.

use hdrhistogram::Histogram;
use outbox_bench::audit::AuditResult;
use serde::Serialize;
use std::collections::BTreeMap;

macro_rules! measures {
    ($($name:ident $key:literal $label:literal,)*) => {
        /// In the order of the tables, each with its JSON key and its label.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        pub enum Measure {
            $(#[serde(rename = $key)] $name,)*
        }

        impl Measure {
            pub fn key(self) -> &'static str {
                match self { $(Self::$name => $key,)* }
            }

            pub fn label(self) -> &'static str {
                match self { $(Self::$name => $label,)* }
            }
        }
    };
}

measures! {
    Seconds "seconds" "seconds",
    Recovery "recovery_seconds" "recovery, s",
    Transaction "transaction_us" "transaction, µs",
    BackendCpu "backend_cpu_us" "backend CPU, µs",
    AddedCpu "added_cpu_us" "added backend CPU, µs",
    BaselineRatio "baseline_ratio" "added CPU / baseline",
    SustainedRate "sustained_events_per_second" "highest events/s with p99 under 100 ms",
    Rate "events_per_second" "events/s",
    LagP50 "lag_p50_ms" "lag p50, ms",
    LagP99 "lag_p99_ms" "lag p99, ms",
    LagP999 "lag_p999_ms" "lag p99.9, ms",
    LagMax "lag_max_ms" "longest lag, ms",
    WriterP50 "writer_p50_ms" "writer p50, ms",
    WriterP99 "writer_p99_ms" "writer p99, ms",
    WriterMax "writer_max_ms" "slowest writer, ms",
    DatabaseCpu "database_cpu_us" "database CPU for delivery, µs/event",
    DatabaseCpuTotal "database_cpu_total_us" "database CPU in all, µs/event",
    ProcessCpu "own_cpu_us" "own CPU, µs/event",
    IdleDatabaseCpu "idle_database_cpu_percent" "idle database CPU for delivery, % of a core",
    IdleDatabaseCpuTotal "idle_database_cpu_total_percent" "idle database CPU in all, % of a core",
    IdleProcessCpu "idle_own_cpu_percent" "idle own CPU, % of a core",
    PeakMemory "peak_memory_mb" "peak memory, MB",
    WalBytes "wal_bytes" "WAL, bytes/event",
    Statements "statements_per_thousand" "statements per 1,000 events",
    Buffers "buffers" "buffers/event",
    DeadTuples "dead_tuples" "dead tuples/event",
    DiskBytes "disk_bytes" "on disk, bytes/event",
    LockWaits "lock_waiters" "backends waiting for a lock, mean",
    Duplicates "duplicates" "duplicates",
}

#[derive(Default, Serialize)]
pub struct Run {
    pub figures: BTreeMap<Measure, f64>,
    /// Seconds, and events per second.
    pub timeline: Vec<(f64, f64)>,
    /// Quantiles, and lag in milliseconds.
    pub lag: Vec<(f64, f64)>,
    pub audit: Option<AuditResult>,
}

impl Run {
    pub fn from_value(measure: Measure, value: f64) -> Self {
        let mut run = Self::default();
        run.set(measure, value);
        run
    }

    /// A value that is not finite was not measurable, and is left out.
    pub fn set(&mut self, measure: Measure, value: f64) {
        if value.is_finite() {
            self.figures.insert(measure, value);
        }
    }

    pub fn get(&self, measure: Measure) -> Option<f64> {
        self.figures.get(&measure).copied()
    }

    /// Records milliseconds from a histogram of microseconds.
    pub fn set_quantile(&mut self, measure: Measure, histogram: &Histogram<u64>, quantile: f64) {
        if !histogram.is_empty() {
            self.set(measure, histogram.value_at_quantile(quantile) as f64 / 1e3);
        }
    }

    pub fn set_lag(&mut self, lag: &Histogram<u64>) {
        for (measure, quantile) in
            [(Measure::LagP50, 0.5), (Measure::LagP99, 0.99), (Measure::LagP999, 0.999), (Measure::LagMax, 1.0)]
        {
            self.set_quantile(measure, lag, quantile);
        }
        let quantiles = (1..=30).map(|tenths| 1.0 - 0.1f64.powf(f64::from(tenths) / 10.0));
        self.lag = quantiles.map(|quantile| (quantile, lag.value_at_quantile(quantile) as f64 / 1e3)).collect();
    }

    pub fn set_audit_result(&mut self, result: AuditResult) {
        self.set(Measure::Duplicates, result.duplicate_count as f64);
        self.audit = Some(result);
    }
}

/// The runs of one contender, partition count or fault.
#[derive(Serialize)]
pub struct Row {
    pub name: String,
    pub summaries: BTreeMap<Measure, Summary>,
    pub runs: Vec<Run>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Summary {
    /// `None` if there are no values.
    pub fn from_values(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Some(Self { median, min: values[0], max: values[last] })
    }
}

impl Row {
    pub fn push(&mut self, run: Run) {
        let measures: Vec<_> = run.figures.keys().copied().collect();
        self.runs.push(run);
        for measure in measures {
            let values = self.runs.iter().filter_map(|run| run.get(measure));
            self.summaries.extend(Summary::from_values(values).map(|summary| (measure, summary)));
        }
    }

    pub fn get_summary(&self, measure: Measure) -> Option<Summary> {
        self.summaries.get(&measure).copied()
    }
}

/// Three significant digits for small values, and separators for large ones.
pub fn format_number(value: f64) -> String {
    if value.abs() < 0.0005 {
        return "0".into();
    }
    if value < 100.0 && value.fract() != 0.0 {
        let decimals = if value < 1.0 {
            3
        } else if value < 10.0 {
            2
        } else {
            1
        };
        return format!("{value:.decimals$}");
    }
    indicatif::HumanCount(value.round() as u64).to_string()
}
