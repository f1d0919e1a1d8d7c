//! `yard usage`.

use std::{collections::BTreeMap, io, process::ExitCode};

use jiff::Timestamp;

use crate::{
    cli::{ApiClient, GlobalFlags, Result, all_pages, input::time_flag::parse_time_flag, output::print},
    domain::base::time,
    proto::{ListUsageRequest, UsageRecord},
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum UsageGroupKey {
    Vc,
    User,
    #[value(alias = "gpu-type")]
    Type,
}

#[derive(clap::Args)]
pub struct UsageArgs {
    /// Only this virtual cluster [default: all that you may use]
    #[arg(long)]
    vc: Option<String>,
    /// Only this user
    #[arg(long)]
    user: Option<String>,
    /// The start of the period: a duration such as 30d, or a local date or time such as 2030-01-31 [default: the
    /// beginning]
    #[arg(long, value_name = "WHEN", value_parser = parse_time_flag)]
    since: Option<Timestamp>,
    /// Its end; a date is the start of that day [default: now]
    #[arg(long, value_name = "WHEN", value_parser = parse_time_flag)]
    until: Option<Timestamp>,
    /// What to sum up by; JSON is always by all three
    #[arg(long, value_delimiter = ',', default_value = "vc,user,type", conflicts_with = "output")]
    by: Vec<UsageGroupKey>,
    /// Print CSV, with an apostrophe before each name that a spreadsheet would take for something else
    #[arg(long, conflicts_with = "output")]
    csv: bool,
    #[command(flatten)]
    pub common: GlobalFlags,
}

impl UsageGroupKey {
    fn value_in(self, row: &UsageRecord) -> String {
        match self {
            Self::Vc if row.virtual_cluster_deleted => format!("{} (deleted)", row.virtual_cluster),
            Self::Vc => row.virtual_cluster.clone(),
            Self::User => row.user.clone(),
            Self::Type => row.gpu_type.clone(),
        }
    }
}

/// A spreadsheet takes `-a1` for a formula, `007` and `1e5` for numbers, `mar-1` for a date, and `true` for a truth.
fn escape_for_spreadsheet(name: &str) -> String {
    const MONTHS: &str = "january february march april may june july august september october november december";
    let (lower, is_letter) = (name.to_lowercase(), |c: char| c.is_ascii_alphabetic());
    let (word, rest) = lower.split_at(lower.find(|c| !is_letter(c)).unwrap_or(lower.len()));
    let is_date = word.len() >= 3
        && MONTHS.split(' ').any(|month| month.starts_with(word))
        && !rest.is_empty()
        && !rest.contains(is_letter);
    let is_other = is_date || ["true", "false"].contains(&&*lower) || (word.is_empty() && !name.is_empty());
    format!("{}{name}", if is_other { "'" } else { "" })
}

impl UsageArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let (virtual_cluster, user) = (self.vc.clone().unwrap_or_default(), self.user.clone().unwrap_or_default());
        let (since, until, mut cluster) =
            (self.since.map(time::to_proto), self.until.map(time::to_proto), client.cluster());
        let all = all_pages!(
            client,
            cluster.list_usage(ListUsageRequest {
                virtual_cluster: virtual_cluster,
                user: user,
                since: since,
                until: until
            }),
            records
        );
        let mut sums = BTreeMap::<_, [f64; 2]>::new();
        for row in &all.records {
            let sum = sums.entry(Vec::from_iter(self.by.iter().map(|key| key.value_in(row)))).or_default();
            *sum = [sum[0] + row.gpu_hours, sum[1] + row.preemptible_gpu_hours];
        }
        let header = |names: [&'static str; 5]| {
            Vec::from_iter(self.by.iter().map(|key| names[*key as usize]).chain(names[3..].to_vec()))
        };
        let rows = |name: fn(&str) -> String, decimals: usize| {
            sums.iter().map(move |(names, hours)| {
                Vec::from_iter(names.iter().map(|it| name(it)).chain(hours.map(|it| format!("{it:.decimals$}"))))
            })
        };
        if !self.csv {
            let header = header(["VC", "USER", "GPU TYPE", "GPU-HOURS", "OF WHICH PREEMPTIBLE"]);
            return self.common.print_reply(&all, |_| print::format_dynamic_table(header, rows(str::to_owned, 2)));
        }
        let mut csv = csv::Writer::from_writer(Vec::new());
        let header = header(["virtual_cluster", "user", "gpu_type", "gpu_hours", "preemptible_gpu_hours"]);
        csv.write_record(header)
            .and_then(|()| rows(escape_for_spreadsheet, 6).try_for_each(|row| csv.write_record(row)))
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
