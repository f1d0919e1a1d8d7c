//! Draws metrics as a line chart of braille characters.

use console::{Color, style};

use crate::proto::MetricPoint;

/// The bit of each dot in a braille character, by column and row. A character has two columns of four dots.
const BRAILLE_DOT_BITS: [[u32; 4]; 2] = [[0x01, 0x02, 0x04, 0x40], [0x08, 0x10, 0x20, 0x80]];
/// The code point of the braille character with no dots, to which the bits of the dots are added.
const BRAILLE_BLANK: u32 = 0x2800;

/// The most lines on one chart, each of which is marked with a single digit.
pub const MAX_CHART_LINES: usize = 9;
const LINE_COLOURS: [Color; 6] = [Color::Cyan, Color::Yellow, Color::Magenta, Color::Green, Color::Red, Color::Blue];

/// One character of a chart's plot area.
#[derive(Clone, Copy, Default)]
struct ChartCell {
    dot_bits: u32,
    /// The index of the line that was last drawn through the cell.
    line: usize,
    /// Whether that line ends here.
    is_line_end: bool,
}

/// Formats a value compactly, with about four significant digits.
pub fn format_metric_value(value: f64) -> String {
    match value.abs() {
        magnitude if magnitude == 0.0 || !magnitude.is_finite() => value.to_string(),
        magnitude if !(1e-3..1e7).contains(&magnitude) => format!("{value:.3e}"),
        magnitude => {
            let decimals = (3 - magnitude.log10().floor() as i32).max(0) as usize;
            let text = format!("{value:.decimals$}");
            if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
        }
    }
}

/// Draws `lines` in an area of `columns` by `rows` characters, with labelled axes. If there are several lines, each has
/// a colour, and ends in its number.
///
/// A line breaks at a value that is not finite. A point that summarizes several steps is drawn as a vertical stroke
/// from the lowest value in those steps to the highest.
pub fn draw_chart(lines: &[&[MetricPoint]], columns: usize, rows: usize) -> String {
    let all_points = || lines.iter().copied().flatten();
    let finite_values =
        || all_points().flat_map(|point| [point.value, point.low, point.high]).filter(|value| value.is_finite());
    let (Some(low), Some(high)) = (finite_values().reduce(f64::min), finite_values().reduce(f64::max)) else {
        return "The metric has no finite value.".into();
    };
    let first_step = all_points().map(|point| point.step).min().unwrap_or(0);
    let last_step = all_points().map(|point| point.step).max().unwrap_or(0);

    // Positions are in dots from the top left. Metric values are halved before they are subtracted, so that the
    // difference cannot overflow.
    let x_of =
        |step: i64| (step - first_step) as f64 / (last_step - first_step).max(1) as f64 * (2 * columns - 1) as f64;
    let y_of = |value: f64| {
        if low == high { 0.0 } else { (high / 2.0 - value / 2.0) / (high / 2.0 - low / 2.0) * (4 * rows - 1) as f64 }
    };
    let mut cells = vec![vec![ChartCell::default(); columns]; rows];
    let mut draw_segment = |line: usize, (from_step, from_value): (i64, f64), (to_step, to_value): (i64, f64)| {
        if !from_value.is_finite() || !to_value.is_finite() {
            return;
        }
        let (x0, y0) = (x_of(from_step), y_of(from_value));
        let (x1, y1) = (x_of(to_step), y_of(to_value));
        let length = (x1 - x0).abs().max((y1 - y0).abs()).ceil().max(1.0);
        for fraction in (0..=length as usize).map(|dot| dot as f64 / length) {
            let x = (x0 + (x1 - x0) * fraction).round() as usize;
            let y = (y0 + (y1 - y0) * fraction).round() as usize;
            let cell = &mut cells[y / 4][x / 2];
            cell.dot_bits |= BRAILLE_DOT_BITS[x % 2][y % 4];
            cell.line = line;
        }
    };
    for (line, points) in lines.iter().enumerate() {
        // Each point is joined to the next point. The last point is paired with itself.
        for (point, next) in points.iter().zip(points.iter().skip(1).chain(points.last())) {
            draw_segment(line, (point.step, point.low), (point.step, point.high));
            if !next.has_nan {
                draw_segment(line, (point.step, point.value), (next.step, next.value));
            }
        }
    }
    let has_several_lines = lines.len() > 1;
    for (line, points) in lines.iter().enumerate().filter(|_| has_several_lines) {
        let Some(end) = points.iter().rfind(|point| point.value.is_finite()) else { continue };
        let row = &mut cells[y_of(end.value).round() as usize / 4];
        // The number of a line that ends where another line does moves to the left.
        let up_to_end = &mut row[..=x_of(end.step).round() as usize / 2];
        if let Some(cell) = up_to_end.iter_mut().rfind(|cell| !cell.is_line_end) {
            *cell = ChartCell { line, is_line_end: true, ..*cell };
        }
    }

    let top_label = format_metric_value(high);
    let bottom_label = format_metric_value(low);
    let margin = top_label.len().max(bottom_label.len());
    let mut text_lines = Vec::new();
    for (row, row_cells) in cells.iter().enumerate() {
        let label = if row == 0 {
            &top_label
        } else if row == rows - 1 && low < high {
            &bottom_label
        } else {
            ""
        };
        let dots = String::from_iter(row_cells.iter().map(|cell| format_cell(*cell, has_several_lines)));
        text_lines.push(format!("{label:>margin$} │{}", dots.trim_end()));
    }
    text_lines.push(format!("{:margin$} └{}", "", "─".repeat(columns)));
    let remaining_width = columns.saturating_sub(first_step.to_string().len() + 1);
    text_lines.push(format!("{:margin$}  {first_step} {last_step:>remaining_width$}", ""));
    text_lines.join("\n")
}

/// Formats a cell as its dots, or as the number of the line that ends there.
fn format_cell(cell: ChartCell, is_coloured: bool) -> String {
    let text = if cell.is_line_end { (cell.line + 1).to_string() } else { braille_character(cell.dot_bits).into() };
    if is_coloured && text != " " {
        style(text).fg(LINE_COLOURS[cell.line % LINE_COLOURS.len()]).to_string()
    } else {
        text
    }
}

/// Returns the braille character with the given dots, or a space if there are none.
fn braille_character(dot_bits: u32) -> char {
    if dot_bits == 0 { ' ' } else { char::from_u32(BRAILLE_BLANK + dot_bits).unwrap_or(' ') }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn points_from_values(values: &[f64]) -> Vec<MetricPoint> {
        (0..)
            .zip(values)
            .map(|(step, &value)| MetricPoint { step, value, low: value, high: value, ..MetricPoint::default() })
            .collect()
    }

    #[test]
    fn a_falling_line_falls_and_breaks_at_nan() {
        assert_eq!(draw_chart(&[&points_from_values(&[7.0, 0.0])], 4, 2), "7 │⠑⢄\n0 │  ⠑⢄\n  └────\n   0  1");
        assert_eq!(draw_chart(&[&points_from_values(&[7.0, f64::NAN, 0.0])], 4, 2), "7 │⠁\n0 │   ⢀\n  └────\n   0  2");
    }

    #[test]
    fn several_lines_share_the_axes_and_each_ends_in_its_number() {
        let lines = [&[7.0, 0.0][..], &[0.0, 7.0], &[7.0, 7.0], &[]].map(points_from_values);
        let chart = draw_chart(&lines.each_ref().map(Vec::as_slice), 4, 2);
        assert_eq!(console::strip_ansi_codes(&chart), "7 │⠙⢍32\n0 │⡠⠊⠑1\n  └────\n   0  1");
    }

    #[test]
    fn single_flat_and_extreme_values_can_be_drawn_and_formatted() {
        for values in [&[1.0][..], &[2.0, 2.0], &[f64::MAX, f64::MIN], &[0.0, 5e-324], &[f64::INFINITY, 1.0]] {
            assert!(draw_chart(&[&points_from_values(values)], 10, 3).contains('└'), "{values:?}");
        }
        assert_eq!(draw_chart(&[&points_from_values(&[f64::NAN])], 10, 3), "The metric has no finite value.");
        assert_eq!(
            [0.123456, 1234.56, 100.0, 1e-5, -0.5].map(format_metric_value),
            ["0.1235", "1235", "100", "1.000e-5", "-0.5"]
        );
    }
}
