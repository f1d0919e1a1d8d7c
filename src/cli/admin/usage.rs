//! Implements `yard usage`, which sums up GPU-hours as a table or as CSV.

use std::{collections::BTreeMap, io, process::ExitCode};

use jiff::Timestamp;

use crate::{
    cli::{ApiClient, GlobalFlags, Result, all_pages, input::time_flag::parse_time_flag, output::print},
    domain::base::time,
    proto::{ListUsageRequest, UsageRecord},
};

/// A column that usage can be grouped by. The order of the variants matters, because `UsageArgs::execute` uses a
/// variant as an index into its lists of column names.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum UsageGroupKey {
    Vc,
    User,
    #[value(alias = "gpu-type")]
    Type,
}

/// The arguments of `yard usage`.
#[derive(clap::Args)]
pub struct UsageArgs {
    /// Count only this virtual cluster [default: all that you may use]
    #[arg(long)]
    vc: Option<String>,
    /// Count only this user
    #[arg(long)]
    user: Option<String>,
    /// The start of the period: a duration ago such as 30d, or a local date or time such as 2030-01-31 [default: the
    /// earliest record]
    #[arg(long, value_name = "WHEN", value_parser = parse_time_flag)]
    since: Option<Timestamp>,
    /// The end of the period, written like --since. A date means the start of that day [default: now]
    #[arg(long, value_name = "WHEN", value_parser = parse_time_flag)]
    until: Option<Timestamp>,
    /// The columns to group the sums by. JSON output is always grouped by all three
    #[arg(long, value_delimiter = ',', default_value = "vc,user,type", conflicts_with = "output")]
    by: Vec<UsageGroupKey>,
    /// Print CSV. A name that a spreadsheet would read as a number, a date or a formula gets a leading apostrophe
    #[arg(long, conflicts_with = "output")]
    csv: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl UsageGroupKey {
    /// Returns the record's value in this column.
    fn value_in(self, record: &UsageRecord) -> String {
        match self {
            Self::Vc if record.virtual_cluster_deleted => format!("{} (deleted)", record.virtual_cluster),
            Self::Vc => record.virtual_cluster.clone(),
            Self::User => record.user.clone(),
            Self::Type => record.gpu_type.clone(),
        }
    }
}

/// Puts an apostrophe before a name that a spreadsheet would not read as text.
///
/// A spreadsheet reads `-a1` as a formula, `007` and `1e5` as numbers, `mar-1` as a date, and `true` as a boolean.
fn escape_for_spreadsheet(name: &str) -> String {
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

impl UsageArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut cluster = client.cluster();
        let reply = all_pages!(
            client,
            cluster.list_usage(ListUsageRequest {
                virtual_cluster: self.vc.clone().unwrap_or_default(),
                user: self.user.clone().unwrap_or_default(),
                since: self.since.map(time::to_proto),
                until: self.until.map(time::to_proto)
            }),
            records
        );

        let mut hours_by_group = BTreeMap::<_, [f64; 2]>::new();
        for record in &reply.records {
            let group = Vec::from_iter(self.by.iter().map(|key| key.value_in(record)));
            let [total_hours, preemptible_hours] = hours_by_group.entry(group).or_default();
            *total_hours += record.gpu_hours;
            *preemptible_hours += record.preemptible_gpu_hours;
        }

        // Of the five names, the first three are for the variants of `UsageGroupKey`, and the last two for the sums.
        let build_header = |names: [&'static str; 5]| {
            Vec::from_iter(self.by.iter().map(|key| names[*key as usize]).chain(names[3..].to_vec()))
        };
        let build_rows = |format_name: fn(&str) -> String, decimals: usize| {
            hours_by_group.iter().map(move |(group, sums)| {
                let names = group.iter().map(|name| format_name(name));
                Vec::from_iter(names.chain(sums.map(|hours| format!("{hours:.decimals$}"))))
            })
        };
        if !self.csv {
            let header = build_header(["VC", "USER", "GPU TYPE", "GPU-HOURS", "OF WHICH PREEMPTIBLE"]);
            return self
                .global_flags
                .print_reply(&reply, |_| print::format_dynamic_table(header, build_rows(str::to_owned, 2)));
        }

        let mut csv = csv::Writer::from_writer(Vec::new());
        let header = build_header(["virtual_cluster", "user", "gpu_type", "gpu_hours", "preemptible_gpu_hours"]);
        csv.write_record(header)
            .and_then(|()| build_rows(escape_for_spreadsheet, 6).try_for_each(|row| csv.write_record(row)))
            .map_err(io::Error::from)?;
        io::Write::write_all(&mut io::stdout(), &csv.into_inner().map_err(|error| error.into_error())?)?;
        Ok(ExitCode::SUCCESS)
    }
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
