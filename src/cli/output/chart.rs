//! A curve in text.

use crate::proto::MetricPoint;

/// A braille character has two columns of four dots.
const BRAILLE_DOT_BITS: [[u32; 4]; 2] = [[0x01, 0x02, 0x04, 0x40], [0x08, 0x10, 0x20, 0x80]];

/// Short, and with four digits that count.
pub fn format_metric_value(value: f64) -> String {
    match value.abs() {
        size if size == 0.0 || !size.is_finite() => value.to_string(),
        size if !(1e-3..1e7).contains(&size) => format!("{value:.3e}"),
        size => {
            let text = format!("{value:.*}", (3 - size.log10().floor() as i32).max(0) as usize);
            if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
        }
    }
}

/// The line breaks at a value that is not finite. A point that stands for others reaches as far as they did.
pub fn draw_chart(points: &[MetricPoint], columns: usize, rows: usize) -> String {
    let finite =
        || points.iter().flat_map(|point| [point.value, point.low, point.high]).filter(|value| value.is_finite());
    let (Some(low), Some(high)) = (finite().reduce(f64::min), finite().reduce(f64::max)) else {
        return "It has no finite value.".into();
    };
    let (first, last) = (points[0].step, points[points.len() - 1].step);
    let x = |step: i64| (step - first) as f64 / (last - first).max(1) as f64 * (2 * columns - 1) as f64;
    let y = |value: f64| {
        if low == high { 0.0 } else { (high / 2.0 - value / 2.0) / (high / 2.0 - low / 2.0) * (4 * rows - 1) as f64 }
    };
    let mut cells = vec![vec![0; columns]; rows];
    let mut line = |(from_step, from): (i64, f64), (to_step, to): (i64, f64)| {
        let ((x0, y0), (x1, y1)) = ((x(from_step), y(from)), (x(to_step), y(to)));
        let length = (x1 - x0).abs().max((y1 - y0).abs()).ceil().max(1.0);
        for along in (0..=length as usize).map(|dot| dot as f64 / length) {
            let (x, y) = ((x0 + (x1 - x0) * along).round() as usize, (y0 + (y1 - y0) * along).round() as usize);
            cells[y / 4][x / 2] |= BRAILLE_DOT_BITS[x % 2][y % 4];
        }
    };
    for (point, next) in points.iter().zip(points.iter().skip(1).chain(points.last())) {
        let strokes =
            [((point.step, point.low), (point.step, point.high)), ((point.step, point.value), (next.step, next.value))];
        strokes
            .into_iter()
            .take(if next.has_nan { 1 } else { 2 })
            .filter(|(from, to)| from.1.is_finite() && to.1.is_finite())
            .for_each(|(from, to)| line(from, to));
    }
    let (top, bottom) = (format_metric_value(high), format_metric_value(low));
    let margin = top.len().max(bottom.len());
    let mut lines = Vec::from_iter(cells.iter().enumerate().map(|(row, cells)| {
        let label = if row == 0 {
            &top
        } else if row == rows - 1 && low < high {
            &bottom
        } else {
            ""
        };
        let dots = String::from_iter(
            cells.iter().map(|dots| char::from_u32(0x2800 + dots).filter(|_| *dots > 0).unwrap_or(' ')),
        );
        format!("{label:>margin$} │{}", dots.trim_end())
    }));
    lines.push(format!("{:margin$} └{}", "", "─".repeat(columns)));
    let rest = columns.saturating_sub(first.to_string().len() + 1);
    lines.push(format!("{:margin$}  {first} {last:>rest$}", ""));
    lines.join("\n")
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
        assert_eq!(draw_chart(&points_from_values(&[7.0, 0.0]), 4, 2), "7 │⠑⢄\n0 │  ⠑⢄\n  └────\n   0  1");
        assert_eq!(draw_chart(&points_from_values(&[7.0, f64::NAN, 0.0]), 4, 2), "7 │⠁\n0 │   ⢀\n  └────\n   0  2");
    }

    #[test]
    fn no_values_are_too_few_too_flat_or_too_large() {
        for values in [&[1.0][..], &[2.0, 2.0], &[f64::MAX, f64::MIN], &[0.0, 5e-324], &[f64::INFINITY, 1.0]] {
            assert!(draw_chart(&points_from_values(values), 10, 3).contains('└'), "{values:?}");
        }
        assert_eq!(draw_chart(&points_from_values(&[f64::NAN]), 10, 3), "It has no finite value.");
        assert_eq!(
            [0.123456, 1234.56, 100.0, 1e-5, -0.5].map(format_metric_value),
            ["0.1235", "1235", "100", "1.000e-5", "-0.5"]
        );
    }
}
