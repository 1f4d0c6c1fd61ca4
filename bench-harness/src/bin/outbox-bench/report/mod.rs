//! Results as a table in the terminal, and as JSON, Markdown, HTML and SVG files.

mod figures;
mod plot;
mod section;

pub use figures::{Measure, Row, Run, Summary, format_number};
pub use section::Section;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use procfs::Current;
use section::escape_html;
use serde::Serialize;
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Serialize)]
pub struct Report {
    machine: String,
    sections: Vec<Section>,
    #[serde(skip)]
    directory: Option<PathBuf>,
    #[serde(skip)]
    progress: ProgressBar,
}

fn describe_machine() -> String {
    let processor = procfs::CpuInfo::current().ok().and_then(|info| info.model_name(0).map(str::to_owned));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let memory = procfs::Meminfo::current().map_or(0, |info| info.mem_total >> 30);
    let build =
        if cfg!(debug_assertions) { " This is a debug build, so the figures are not representative." } else { "" };
    format!(
        "{cores} cores of {}, {memory} GiB of memory.{build}",
        processor.as_deref().unwrap_or(std::env::consts::ARCH)
    )
}

impl Report {
    pub fn new(directory: Option<PathBuf>, progress: ProgressBar) -> Result<Self> {
        if let Some(directory) = &directory {
            fs::create_dir_all(directory).with_context(|| format!("creating {}", directory.display()))?;
        }
        Ok(Self { machine: describe_machine(), sections: Vec::new(), directory, progress })
    }

    /// Prints a section and rewrites the files, so that a later failure loses nothing.
    pub fn add(&mut self, mut section: Section) -> Result<()> {
        let audits: Vec<_> =
            section.rows.iter().flat_map(|row| &row.runs).filter_map(|run| run.audit.as_ref()).collect();
        if !audits.is_empty() {
            let events = format_number(audits.iter().map(|audit| audit.committed_count).sum::<u64>() as f64);
            section.notes.push(format!(
                "Every run passed the audit: of {events} events none was lost, phantom, corrupted or out of order."
            ));
        }
        let preamble = if self.sections.is_empty() { self.format_preamble() + "\n\n" } else { String::new() };
        self.progress.suspend(|| print!("{preamble}{}", section.render_markdown()));
        self.sections.push(section);
        match &self.directory {
            Some(directory) => {
                self.write_files(directory).with_context(|| format!("writing the report into {}", directory.display()))
            }
            None => Ok(()),
        }
    }

    fn format_preamble(&self) -> String {
        format!("Medians, with the range of the runs in brackets. {}", self.machine)
    }

    fn write_files(&self, directory: &Path) -> Result<()> {
        let mut html = format!("{}<p>{}</p>\n", include_str!("head.html"), escape_html(&self.format_preamble()));
        let mut markdown = self.format_preamble() + "\n\n";
        for section in &self.sections {
            let plots = plot::render_plots(section)?;
            let stem = section.title.replace(|letter: char| !letter.is_alphanumeric(), "-");
            for (name, svg) in &plots {
                fs::write(directory.join(format!("{stem}-{name}.svg")), svg)?;
            }
            html += &section.render_html(&plots);
            markdown += &section.render_markdown();
        }
        fs::write(directory.join("report.html"), html)?;
        fs::write(directory.join("report.md"), markdown)?;
        Ok(fs::write(directory.join("report.json"), serde_json::to_string_pretty(self)?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_shows_the_median_and_the_range() {
        let mut section = Section::new("", "");
        for value in [4000.0, 1000.0, 2000.0, 9000.0] {
            section.push("relay", Run::from_value(Measure::Rate, value));
        }
        assert!(section.render_markdown().contains("3,000 (1,000–9,000)"));
    }

    #[test]
    fn markup_in_any_text_is_escaped() -> Result<()> {
        let mut section = Section::new("<script>", "<script>");
        section.push("<script>", Run::from_value(Measure::Rate, 1.0));
        section.push("other", Run::from_value(Measure::Rate, 0.0));
        section.notes.push("<script>".into());
        let html = section.render_html(&plot::render_plots(&section)?);
        assert!(html.contains("<svg") && !html.contains("<script"));
        Ok(())
    }
}
