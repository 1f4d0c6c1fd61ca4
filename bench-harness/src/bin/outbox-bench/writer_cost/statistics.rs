//! Differences and ratios within each round, and their medians over the rounds.

use super::backend::Sample;
use super::variant::{Database, Operation, Variant, WriteMethod};
use crate::report::{Measure, Run, Summary};

/// One sample per variant, in the order of the variants.
pub type Round = Vec<Sample>;

/// The medians of `variants[index]` over `rounds`. A measure that does not apply is left out.
pub fn summarize_variant(variants: &[Variant], index: usize, rounds: &[Round]) -> Run {
    let mut run = Run::default();
    let mut set_median = |measure, get_value: &dyn Fn(&Round) -> Option<f64>| {
        if let Some(summary) = Summary::from_values(rounds.iter().filter_map(get_value)) {
            run.set(measure, summary.median);
        }
    };
    set_median(Measure::Transaction, &|round| Some(round[index].elapsed_micros));
    set_median(Measure::BackendCpu, &|round| round[index].cpu_micros);
    set_median(Measure::AddedCpu, &|round| compute_added_cpu(variants, index, round));
    if let Some(baseline_index) = find_baseline(variants, &variants[index]) {
        set_median(Measure::BaselineRatio, &|round| {
            Some(compute_added_cpu(variants, index, round)? / compute_added_cpu(variants, baseline_index, round)?)
        });
    }
    run
}

fn find_variant(variants: &[Variant], database: Database, operation: Operation) -> Option<usize> {
    variants.iter().position(|variant| variant.database == database && variant.operation == operation)
}

/// `append_events` is compared with the baseline's INSERT of the same batch.
fn find_baseline(variants: &[Variant], variant: &Variant) -> Option<usize> {
    let (Database::Current, Operation::Write(method, batch)) = (variant.database, variant.operation) else {
        return None;
    };
    let method = if method == WriteMethod::Append { WriteMethod::Insert } else { method };
    find_variant(variants, Database::Baseline, Operation::Write(method, batch))
}

/// Subtracts the CPU of the UPDATE alone on the same backend.
fn compute_added_cpu(variants: &[Variant], index: usize, round: &Round) -> Option<f64> {
    let Variant { database, operation: Operation::Write(..), .. } = variants[index] else { return None };
    let update_only_index = find_variant(variants, database, Operation::UpdateOnly)?;
    Some(round[index].cpu_micros? - round[update_only_index].cpu_micros?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::writer_cost::variant::build_variants;

    #[test]
    fn ratios_compare_added_cpu_and_cancel_drift_between_rounds() {
        let variants = build_variants(true, true);
        let get_cpu_micros = |variant: &Variant| match variant.label.as_str() {
            "UPDATE only" => 50.0,
            "UPDATE only (baseline)" => 60.0,
            "10 events, INSERT (baseline)" => 160.0,
            "10 events, INSERT" => 170.0,
            "10 events, append_events" => 125.0,
            _ => 1000.0,
        };
        let rounds = [4.0, 1.0, 2.0].map(|slowdown| {
            let to_sample =
                |variant| Sample { cpu_micros: Some(get_cpu_micros(variant) * slowdown), elapsed_micros: 1.0 };
            variants.iter().map(to_sample).collect()
        });
        let summarize = |label| {
            let index = variants.iter().position(|variant| variant.label == label).unwrap();
            let run = summarize_variant(&variants, index, &rounds);
            (run.get(Measure::AddedCpu), run.get(Measure::BaselineRatio))
        };
        assert_eq!(summarize("10 events, INSERT"), (Some(240.0), Some(1.2)));
        assert_eq!(summarize("10 events, append_events"), (Some(150.0), Some(0.75)));
        assert_eq!(summarize("10 events, INSERT (baseline)"), (Some(200.0), None));
        assert_eq!(summarize("UPDATE only"), (None, None));
    }
}
