//! Prints tables as CSV, in which users' text stays text when a spreadsheet opens the file.

use std::io::{self, Stdout};

/// Prints CSV a row at a time. The caller escapes the cells that hold users' text.
pub struct CsvPrinter(csv::Writer<Stdout>);

impl CsvPrinter {
    pub fn new<'a>(header: impl IntoIterator<Item = &'a str>) -> io::Result<Self> {
        let mut printer = Self(csv::Writer::from_writer(io::stdout()));
        printer.print_row(header)?;
        Ok(printer)
    }

    pub fn print_row(&mut self, cells: impl IntoIterator<Item = impl AsRef<[u8]>>) -> io::Result<()> {
        // The error keeps its kind, because a command ends quietly when its reader has closed the pipe.
        self.0.write_record(cells).map_err(|error| match error.kind() {
            csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
            _ => error.into(),
        })
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Prints a header and rows as CSV. The caller escapes the cells that hold users' text.
pub fn print_csv(header: Vec<&str>, rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
    let mut printer = CsvPrinter::new(header)?;
    rows.into_iter().try_for_each(|row| printer.print_row(row))?;
    printer.finish()
}

/// Puts an apostrophe before a name that a spreadsheet would not read as text.
///
/// A spreadsheet reads `-a1` as a formula, `007` and `1e5` as numbers, `mar-1` as a date, and `true` as a boolean.
pub fn escape_for_spreadsheet(name: &str) -> String {
    const MONTHS: &str = "january february march april may june july august september october november december";
    let lower = name.to_lowercase();
    let is_letter = |c: char| c.is_ascii_alphabetic();
    let (word, rest) = lower.split_at(lower.find(|c| !is_letter(c)).unwrap_or(lower.len()));
    let is_date = word.len() >= 3
        && MONTHS.split(' ').any(|month| month.starts_with(word))
        && !rest.is_empty()
        && !rest.contains(is_letter);
    let is_boolean = lower == "true" || lower == "false";
    let starts_with_non_letter = word.is_empty() && !name.is_empty();
    if is_date || is_boolean || starts_with_non_letter { format!("'{name}") } else { name.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::escape_for_spreadsheet;

    #[test]
    fn only_a_name_that_a_spreadsheet_would_change_is_marked() {
        for name in ["-a1", "007", "1e5", "3090", ".5", "TRUE", "mar-1", "Sept.2", "june2", "=1+1", "@x", "+1"] {
            assert_eq!(escape_for_spreadsheet(name), format!("'{name}"));
        }
        for name in ["", "ana", "a100", "may", "mary-1", "mar-ten", "NVIDIA-A100-80GB"] {
            assert_eq!(escape_for_spreadsheet(name), name);
        }
    }
}
