//! Implements `yard usage`, which sums up GPU-hours as a table or as CSV.

use std::{collections::BTreeMap, process::ExitCode};

use jiff::Timestamp;

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result, all_pages,
        input::time_flag::parse_time_flag,
        output::{
            csv::{escape_for_spreadsheet, print_csv},
            print,
        },
    },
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

/// Formats the GPU-hours in all, those of preemptible tasks, those that were measured, and their utilization in
/// percent.
fn format_sums(sums: &UsageRecord, decimals: usize) -> [String; 4] {
    let utilization = (sums.measured_gpu_hours > 0.0).then(|| 100.0 * sums.busy_gpu_hours / sums.measured_gpu_hours);
    [Some(sums.gpu_hours), Some(sums.preemptible_gpu_hours), Some(sums.measured_gpu_hours), utilization]
        .map(|number| number.map(|number| format!("{number:.decimals$}")).unwrap_or_default())
}

impl UsageArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut cluster = client.cluster();
        let reply = all_pages!(
            client,
            cluster.list_usage(ListUsageRequest {
                intervals: 0,
                virtual_cluster: self.vc.clone().unwrap_or_default(),
                user: self.user.clone().unwrap_or_default(),
                since: self.since.map(time::to_proto),
                until: self.until.map(time::to_proto)
            }),
            records
        );

        let mut sums_by_group = BTreeMap::<_, UsageRecord>::new();
        for record in &reply.records {
            let sums = sums_by_group.entry(Vec::from_iter(self.by.iter().map(|key| key.value_in(record)))).or_default();
            sums.gpu_hours += record.gpu_hours;
            sums.preemptible_gpu_hours += record.preemptible_gpu_hours;
            sums.measured_gpu_hours += record.measured_gpu_hours;
            sums.busy_gpu_hours += record.busy_gpu_hours;
        }

        let sum_columns = if reply.records.iter().any(|record| record.measured_gpu_hours > 0.0) { 4 } else { 2 };
        // The first three names are for the variants of `UsageGroupKey`, and the others for the sums.
        let build_header = |names: [&'static str; 7]| {
            Vec::from_iter(self.by.iter().map(|key| names[*key as usize]).chain(names[3..][..sum_columns].to_vec()))
        };
        let build_rows = |format_name: fn(&str) -> String, decimals: usize| {
            sums_by_group.iter().map(move |(group, sums)| {
                let names = group.iter().map(|name| format_name(name));
                Vec::from_iter(names.chain(format_sums(sums, decimals).into_iter().take(sum_columns)))
            })
        };
        if !self.csv {
            let header =
                build_header(["VC", "USER", "GPU TYPE", "GPU-HOURS", "OF WHICH PREEMPTIBLE", "MEASURED", "GPU UTIL %"]);
            return self
                .global_flags
                .print_reply(&reply, |_| print::format_dynamic_table(header, build_rows(str::to_owned, 2)));
        }

        let header = build_header([
            "virtual_cluster",
            "user",
            "gpu_type",
            "gpu_hours",
            "preemptible_gpu_hours",
            "measured_gpu_hours",
            "gpu_utilization_percent",
        ]);
        print_csv(header, build_rows(escape_for_spreadsheet, 6))?;
        Ok(ExitCode::SUCCESS)
    }
}
