//! This module collects the main figures with their baselines and targets, and prints them as one table.

use comfy_table::{Table, presets};
use parking_lot::Mutex;

use crate::figures::format_figure;

/// The bound that a figure, or its ratio to a baseline, should keep.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    /// Returns the target in words, and whether `value` meets it.
    fn describe_and_judge(self, value: f64, unit: &str) -> [String; 2] {
        let (description, is_met) = match self {
            Self::AtLeast(limit) => (format!("at least {limit} {unit}"), value >= limit),
            Self::AtMost(limit) => (format!("at most {limit} {unit}"), value <= limit),
        };
        [description, if is_met { "met" } else { "missed" }.to_owned()]
    }
}

/// The rows of the table, in the order in which they were measured.
#[derive(Default)]
pub struct TargetTable(Mutex<Vec<[String; 6]>>);

impl TargetTable {
    /// Adds a figure whose target is a ratio to a baseline. The baseline comes with its name, and has the same `unit`.
    pub fn add_ratio(
        &self,
        label: &str,
        (value, unit): (f64, &str),
        (baseline_name, baseline): (&str, f64),
        target: Target,
    ) {
        let ratio = value / baseline;
        let [target, verdict] = target.describe_and_judge(ratio, "times");
        let baseline = format!("{baseline_name}: {} {unit}", format_figure(baseline));
        let value = format!("{} {unit}", format_figure(value));
        self.0.lock().push([label.to_owned(), baseline, value, format_figure(ratio), target, verdict]);
    }

    /// Adds a figure that has a target but no baseline.
    pub fn add_value(&self, label: &str, (value, unit): (f64, &str), target: Target) {
        let [target, verdict] = target.describe_and_judge(value, unit);
        let value = format!("{} {unit}", format_figure(value));
        self.0.lock().push([label.to_owned(), String::new(), value, String::new(), target, verdict]);
    }

    /// Prints the table in Markdown, unless it has no rows.
    pub fn print(&self) {
        let rows = self.0.lock().clone();
        if !rows.is_empty() {
            let header = ["Work", "Baseline", "Marshalyard", "Ratio", "Target", "Result"];
            println!("\n{}", Table::new().load_preset(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows));
        }
    }
}
