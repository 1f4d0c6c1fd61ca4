//! One table of a report.

use super::figures::{Measure, Row, Run, Summary, format_number};
use crate::scenario::Scenario;
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Serialize)]
pub struct Section {
    pub title: String,
    description: String,
    pub scenario: Option<Scenario>,
    pub rows: Vec<Row>,
    pub notes: Vec<String>,
}

impl Section {
    pub fn new(title: &str, description: &str) -> Self {
        Self {
            title: title.into(),
            description: description.into(),
            scenario: None,
            rows: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Adds a run to the row of that name.
    pub fn push(&mut self, name: &str, run: Run) {
        let index = self.rows.iter().position(|row| row.name == name).unwrap_or_else(|| {
            self.rows.push(Row { name: name.into(), summaries: Default::default(), runs: Vec::new() });
            self.rows.len() - 1
        });
        self.rows[index].push(run);
    }

    /// Adds the ratio of the first row to each other row.
    pub fn add_ratio_note(&mut self, measure: Measure) {
        let mut medians = self.rows.iter().filter_map(|row| Some((&row.name, row.get_summary(measure)?.median)));
        let Some((first, first_median)) = medians.next() else {
            return;
        };
        let ratios: Vec<_> = medians
            .filter(|(_, median)| *median > 0.0)
            .map(|(name, median)| format!("{:.2} × {name}", first_median / median))
            .collect();
        if !ratios.is_empty() {
            self.notes.push(format!("{}: {first} is {}.", measure.label(), ratios.join(", ")));
        }
    }

    /// Medians with their range, headings first. Transposed if there are at least as many measures as rows.
    fn build_cells(&self) -> Vec<Vec<String>> {
        let measures: BTreeSet<_> = self.rows.iter().flat_map(|row| row.summaries.keys().copied()).collect();
        let cell = |summary: Summary| match [summary.median, summary.min, summary.max].map(format_number) {
            [median, min, max] if min == max => median,
            [median, min, max] => format!("{median} ({min}–{max})"),
        };
        let mut cells = vec![
            ["", "runs"]
                .into_iter()
                .chain(measures.iter().map(|measure| measure.label()))
                .map(String::from)
                .collect::<Vec<_>>(),
        ];
        for row in &self.rows {
            let figures = measures.iter().map(|measure| row.get_summary(*measure).map(cell).unwrap_or_default());
            cells.push([row.name.clone(), row.runs.len().to_string()].into_iter().chain(figures).collect());
        }
        if measures.len() < self.rows.len() {
            return cells;
        }
        (0..cells[0].len()).map(|column| cells.iter().map(|row| row[column].clone()).collect()).collect()
    }

    /// Markdown, which reads well in a terminal too.
    pub(super) fn render_markdown(&self) -> String {
        let (mut table, mut cells) = (Table::new(), self.build_cells());
        table.load_style(presets::ASCII_MARKDOWN).set_header(cells.remove(0)).add_rows(cells);
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        let parts = [format!("## {}", self.title), self.description.clone(), table.to_string(), self.notes.join("\n")];
        parts.iter().filter(|part| !part.is_empty()).map(|part| format!("{part}\n\n")).collect()
    }

    pub(super) fn render_html(&self, plots: &[(String, String)]) -> String {
        let render_row = |(index, cells): (usize, &Vec<String>)| {
            let tag = if index == 0 { "th" } else { "td" };
            format!(
                "<tr>{}</tr>\n",
                cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape_html(cell))).collect::<String>()
            )
        };
        let table: String = self.build_cells().iter().enumerate().map(render_row).collect();
        let notes: String = self.notes.iter().map(|note| format!("<p>{}</p>\n", escape_html(note))).collect();
        let plots: String = plots.iter().map(|(_, svg)| svg.as_str()).collect();
        format!(
            "<h2>{}</h2>\n<p>{}</p>\n<div class=figures><table>\n{table}</table></div>\n{notes}<div class=plots>{plots}</div>\n",
            escape_html(&self.title),
            escape_html(&self.description)
        )
    }
}

pub fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
