//! This module parses Kubernetes quantities such as `500m`, `0.5`, `1e3` and `1.5Gi` without floating-point error, and
//! formats CPU and memory amounts for people.

use super::error::require;
use crate::domain::quoted;

const NANOS_PER_UNIT: u128 = 1_000_000_000;
const MAX_CORES: u64 = 1_000_000;
const MAX_BYTES: u64 = 1 << 50;
/// No container can start in this much memory, so a plain number up to it was not meant as bytes.
const MAX_MISTAKEN_MEMORY_BYTES: u64 = (1 << 20) - 1;
const BINARY_UNITS: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// A Kubernetes quantity, held in billionths of a unit. As in Kubernetes, a fraction of a billionth is rounded up, and
/// a huge value is capped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quantity {
    nanos: u128,
    is_negative: bool,
}

impl Quantity {
    /// Parses a quantity. Returns `None` if `text` does not follow Kubernetes' grammar.
    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (number, suffix) = split_number(unsigned);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return None;
        }
        let (power_of_ten, binary_factor) = parse_suffix(suffix)?;

        // Eighteen digits times 2^60 fit in 128 bits. Any further digits only round the value up.
        let digits = format!("{whole}{fraction}");
        let digits = digits.trim_start_matches('0');
        let (kept, dropped) = digits.split_at(digits.len().min(18));
        let mantissa = kept.parse::<u128>().unwrap_or(0) + u128::from(dropped.bytes().any(|digit| digit != b'0'));

        let exponent = 9 + i64::from(power_of_ten) + dropped.len() as i64 - fraction.len() as i64;
        let scale = 10u128.saturating_pow(u32::try_from(exponent.abs()).unwrap_or(u32::MAX));
        let scaled = mantissa * binary_factor;
        let nanos = if exponent >= 0 { scaled.saturating_mul(scale) } else { scaled.div_ceil(scale) };
        Some(Self { nanos, is_negative: nanos > 0 && text.starts_with('-') })
    }

    /// Returns the quantity in whole units, rounded up. A negative quantity counts as 0.
    pub fn units(self) -> u64 {
        self.count_in_unit(NANOS_PER_UNIT)
    }

    /// Returns the quantity in thousandths of a unit, rounded up. A negative quantity counts as 0.
    pub fn millis(self) -> u64 {
        self.count_in_unit(NANOS_PER_UNIT / 1000)
    }

    /// Returns the quantity as a count of units that have `nanos_per_unit` billionths each, rounded up.
    fn count_in_unit(self, nanos_per_unit: u128) -> u64 {
        if self.is_negative { 0 } else { self.nanos.div_ceil(nanos_per_unit).try_into().unwrap_or(u64::MAX) }
    }
}

/// Splits `text` into its leading digits and dots, and the suffix that follows them.
fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

/// Parses a suffix such as `k`, `Gi` or `e3` into a power of ten and a binary factor.
fn parse_suffix(suffix: &str) -> Option<(i32, u128)> {
    let decimal_units = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    if let Some(index) = decimal_units.iter().position(|unit| *unit == suffix) {
        Some((3 * index as i32 - 9, 1))
    } else if let Some(index) = BINARY_UNITS.iter().position(|unit| *unit == suffix) {
        Some((0, 1 << (10 * (index + 1))))
    } else {
        Some((suffix.strip_prefix(['e', 'E'])?.parse().ok()?, 1))
    }
}

/// Parses a number of CPU cores that a user wrote, and returns thousandths of a core.
pub fn parse_cpu_millis(text: &str) -> Result<u64, String> {
    let problem = |fault: &str| format!("{} {fault}; write cores, such as 4, 0.5 or 500m", quoted(text));
    let quantity = Quantity::parse(text.trim()).ok_or_else(|| problem("is not a quantity"))?;
    require(!quantity.is_negative, || problem("is negative"))?;
    require(quantity.units() <= MAX_CORES, || problem(&format!("is more than the limit of {MAX_CORES} cores")))?;
    require(quantity.nanos % (NANOS_PER_UNIT / 1000) == 0, || problem("is finer than 1m, a thousandth of a core"))?;
    Ok(quantity.millis())
}

/// Parses a size that a user wrote, and returns bytes. Likely mistakes, such as `512m` or a bare `16`, are refused with
/// a suggestion.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let (number, unit) = split_number(text.trim());
    let suggested_number = if number.len() <= 20 && number.parse::<f64>().is_ok() { number } else { "16" };
    let (decimal_unit, binary_unit) = match unit.trim().chars().next().map(|first| first.to_ascii_uppercase()) {
        Some('K') => ("k", "Ki"),
        Some('M') => ("M", "Mi"),
        Some('T') => ("T", "Ti"),
        _ => ("G", "Gi"),
    };
    let problem = |fault: &str| {
        format!("{} {fault}; write {suggested_number}{decimal_unit} or {suggested_number}{binary_unit}", quoted(text))
    };

    let quantity = Quantity::parse(text.trim()).ok_or_else(|| problem("is not a quantity"))?;
    require(!quantity.is_negative, || problem("is negative"))?;
    require(unit != "m", || problem("means thousandths of a byte"))?;
    require(!(1..1000).contains(&quantity.units()), || problem("means bytes, which is too small"))?;
    require(quantity.units() <= MAX_BYTES, || format!("{} is more than the limit of 1Pi", quoted(text)))?;
    Ok(quantity.units())
}

/// Refuses a memory request such as `32000`, which means megabytes in Slurm but would give a task 32,000 bytes.
pub fn check_memory_has_unit(text: &str) -> Result<(), String> {
    match text.trim().parse() {
        Ok(bytes @ 1..=MAX_MISTAKEN_MEMORY_BYTES) => {
            Err(format!("\"{bytes}\" means bytes, which is too small; write a unit, such as {bytes}Mi"))
        }
        _ => Ok(()),
    }
}

/// Formats thousandths of a core as cores, such as `0.5`.
pub fn format_cores(millis: u64) -> String {
    (millis as f64 / 1000.0).to_string()
}

/// Formats a size to at most two decimals, in the largest binary unit that fits.
pub fn format_bytes(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10) as usize {
        0 => format!("{bytes} bytes"),
        power => {
            let units = bytes as f64 / (1u64 << (10 * power)) as f64;
            format!("{}{}", (units * 100.0).round() / 100.0, BINARY_UNITS[power - 1])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_as_people_write_them_are_exact() {
        for (text, millis) in [("0.5", 500), ("500m", 500), ("1e3", 1_000_000), ("4", 4000), (".1", 100), ("0", 0)] {
            assert_eq!(parse_cpu_millis(text), Ok(millis), "{text}");
        }
        for (text, size) in [("1.5Gi", 3 << 29), ("1e3", 1000), ("16G", 16_000_000_000), ("1.1Ki", 1127), ("0", 0)] {
            assert_eq!(parse_bytes(text), Ok(size), "{text}");
        }
    }

    #[test]
    fn likely_mistakes_are_refused_with_a_hint() {
        for (text, hint) in [
            ("1GB", r#""1GB" is not a quantity; write 1G or 1Gi"#),
            ("16 GiB", "write 16G or 16Gi"),
            ("4g", "write 4G or 4Gi"),
            ("512m", "thousandths of a byte; write 512M or 512Mi"),
            ("16", "means bytes, which is too small; write 16G or 16Gi"),
            ("-1Gi", "is negative"),
            ("2Ei", "limit of 1Pi"),
            ("", "is not a quantity"),
        ] {
            assert!(parse_bytes(text).unwrap_err().contains(hint), "{text}: {:?}", parse_bytes(text));
        }
        for (text, hint) in [("1E", "limit"), ("-1", "negative"), ("0.0001", "finer"), ("0,5", "such as 4, 0.5")] {
            assert!(parse_cpu_millis(text).unwrap_err().contains(hint), "{text}");
        }
    }

    #[test]
    fn every_form_that_a_cluster_may_report_parses() {
        for (text, units) in [
            ("24608412Ki", 25_199_013_888),
            ("129e6", 129_000_000),
            ("12E+2", 1200),
            ("1e-9", 1),
            ("250000000n", 1),
            ("2000000u", 2),
            ("+5.", 5),
            ("-3", 0),
            ("1k", 1000),
            ("1E", 1_000_000_000_000_000_000),
            ("7Ei", 7 << 60),
            ("9999999999999999999999999999999999999999999Ei", u64::MAX),
            ("1e2147483647", u64::MAX),
            ("0e2147483647", 0),
        ] {
            assert_eq!(Quantity::parse(text).map(Quantity::units), Some(units), "{text}");
        }
        for text in ["", ".", "1.2.3", "Gi", "1K", "1e", "1 Gi", "--1", "1e1.5"] {
            assert_eq!(Quantity::parse(text), None, "{text}");
        }
    }

    #[test]
    fn sizes_print_in_binary_units() {
        let printed = [12, 256 << 10, 3 << 29, 25_199_013_888].map(format_bytes);
        assert_eq!(printed, ["12 bytes", "256Ki", "1.5Gi", "23.47Gi"]);
    }
}
