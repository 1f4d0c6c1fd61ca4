//! SVG plots of a section.

use super::figures::{Measure, Run, Summary, format_number};
use super::section::Section;
use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

const WIDTH: u32 = 640;
const FONT: (&str, u32) = ("sans-serif", 15);
const TITLE: (&str, u32) = ("sans-serif", 19);

/// The measures that get a bar chart.
const CHARTED_MEASURES: &[Measure] = {
    use Measure::*;
    &[
        Seconds,
        Recovery,
        Transaction,
        AddedCpu,
        SustainedRate,
        Rate,
        LagP50,
        LagP99,
        DatabaseCpu,
        DatabaseCpuTotal,
        ProcessCpu,
        IdleDatabaseCpu,
        PeakMemory,
        WalBytes,
    ]
};

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
fn get_color(index: usize) -> RGBColor {
    const COLORS: [(u8, u8, u8); 7] =
        [(0, 114, 178), (86, 180, 233), (213, 94, 0), (0, 158, 115), (230, 159, 0), (204, 121, 167), (90, 90, 90)];
    let (red, green, blue) = COLORS[index % COLORS.len()];
    RGBColor(red, green, blue)
}

type Series<'a> = (usize, &'a str, Vec<(f64, f64)>);

/// Every plot that the section has data for, each with a name for its file.
pub fn render_plots(section: &Section) -> Result<Vec<(String, String)>> {
    let mut plots = Vec::new();
    for measure in CHARTED_MEASURES {
        let rows = section.rows.iter().enumerate();
        let values: Vec<_> =
            rows.filter_map(|(index, row)| Some((index, row.name.as_str(), row.get_summary(*measure)?))).collect();
        if values.len() > 1 {
            plots.push((
                measure.key().replace('_', "-"),
                render_bar_chart(&format!("{}: {}", section.title, measure.label()), &values)?,
            ));
        }
    }
    // Each line is the last run of its row.
    let series = |points: fn(&Run) -> Vec<(f64, f64)>| -> Vec<Series> {
        let rows = section.rows.iter().enumerate();
        rows.filter_map(|(index, row)| Some((index, row.name.as_str(), points(row.runs.last()?))))
            .filter(|line| !line.2.is_empty())
            .collect()
    };
    let lag =
        series(|run| run.lag.iter().map(|(quantile, ms)| (-(1.0 - quantile).log10(), ms.max(0.01).log10())).collect());
    if !lag.is_empty() {
        let percentile = |nines: &f64| format!("p{:.1}", 100.0 - 100.0 * 0.1f64.powf(*nines));
        let svg =
            render_line_chart(&format!("{}: lag in ms by percentile", section.title), &lag, &percentile, &|power| {
                format_number(10f64.powf(*power))
            })?;
        plots.push(("lag-percentiles".into(), svg));
    }
    let rates = series(|run| run.timeline.clone());
    if !rates.is_empty() {
        let svg = render_line_chart(
            &format!("{}: events/s over time", section.title),
            &rates,
            &|seconds| format!("{seconds:.1} s"),
            &|rate| format_number(*rate),
        )?;
        plots.push(("timeline".into(), svg));
    }
    Ok(plots)
}

fn render_svg(height: u32, draw: impl FnOnce(&DrawingArea<SVGBackend, Shift>) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        area.fill(&WHITE)?;
        draw(&area)?;
        area.present()?;
    }
    Ok(svg)
}

/// A bar for each median, with a whisker over the range of the runs.
fn render_bar_chart(title: &str, values: &[(usize, &str, Summary)]) -> Result<String> {
    const ROW_HEIGHT: i32 = 28;
    let left = 24 + 7 * values.iter().map(|(_, name, _)| name.chars().count()).max().unwrap_or(0).min(48) as i32;
    let largest = values.iter().map(|(.., summary)| summary.max).fold(f64::MIN_POSITIVE, f64::max);
    let x = |value: f64| left + (value / largest * f64::from(WIDTH as i32 - left - 80)) as i32;
    render_svg(60 + ROW_HEIGHT as u32 * values.len() as u32, |area| {
        area.draw(&Text::new(title, (10, 14), TITLE))?;
        for (line, (index, name, summary)) in (0..).zip(values) {
            let y = 58 + ROW_HEIGHT * line;
            area.draw(&Text::new(*name, (10, y - 6), FONT))?;
            area.draw(&Rectangle::new([(left, y - 10), (x(summary.median), y + 10)], get_color(*index).filled()))?;
            area.draw(&PathElement::new([(x(summary.min), y), (x(summary.max), y)], BLACK))?;
            area.draw(&Text::new(format_number(summary.median), (x(summary.max) + 8, y - 6), FONT))?;
        }
        Ok(())
    })
}

fn render_line_chart(
    title: &str,
    series: &[Series],
    x_label: &dyn Fn(&f64) -> String,
    y_label: &dyn Fn(&f64) -> String,
) -> Result<String> {
    let points = || series.iter().flat_map(|(.., points)| points);
    let right = points().map(|point| point.0).fold(0.001, f64::max);
    let (bottom, top) = points().fold((0.0, 0.001), |(low, high), point| (point.1.min(low), point.1.max(high)));
    render_svg(340, |area| {
        area.draw(&Text::new(title, (10, 14), TITLE))?;
        let mut chart = ChartBuilder::on(area)
            .margin_top(44)
            .margin_right(140)
            .x_label_area_size(34)
            .y_label_area_size(76)
            .build_cartesian_2d(0.0..right, bottom..top * 1.05)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(7)
            .y_labels(8)
            .max_light_lines(0)
            .label_style(FONT)
            .x_label_formatter(x_label)
            .y_label_formatter(y_label)
            .draw()?;
        for (line, (index, name, points)) in (0..).zip(series) {
            chart.draw_series(LineSeries::new(points.iter().copied(), get_color(*index).stroke_width(2)))?;
            let (x, y) = (WIDTH as i32 - 126, 50 + 20 * line);
            area.draw(&Rectangle::new([(x, y), (x + 10, y + 10)], get_color(*index).filled()))?;
            area.draw(&Text::new(*name, (x + 16, y), FONT))?;
        }
        Ok(())
    })
}
