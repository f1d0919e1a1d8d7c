//! Implements `yard usage`, which sums up GPU, CPU and memory hours and their cost, as a table or as CSV.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    process::ExitCode,
};

use jiff::Timestamp;

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result, all_pages,
        input::time_flag::{parse_month_flag, parse_time_flag},
        output::{
            csv::{escape_for_spreadsheet, print_csv},
            print,
        },
    },
    domain::{base::time, quoted},
    proto::{ListUsageRequest, UsageRecord},
};

/// A column that usage can be grouped by.
#[derive(Clone)]
enum UsageGroupKey {
    Vc,
    User,
    GpuType,
    Label(String),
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
    /// Count one calendar month in the local time zone, such as 2030-01
    #[arg(long, value_name = "YYYY-MM", value_parser = parse_month_flag, conflicts_with_all = ["since", "until"])]
    month: Option<Range<Timestamp>>,
    /// The columns to group the sums by: vc, user, type (of GPU), or label:KEY for a label of the tasks. JSON output is
    /// always grouped by the first three too
    #[arg(long, value_delimiter = ',', default_value = "vc,user,type", value_parser = UsageGroupKey::parse)]
    by: Vec<UsageGroupKey>,
    /// Print CSV. A name that a spreadsheet would read as a number, a date or a formula gets a leading apostrophe
    #[arg(long, conflicts_with = "output")]
    csv: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl UsageGroupKey {
    fn parse(text: &str) -> std::result::Result<Self, String> {
        match (text.trim(), text.trim().strip_prefix("label:")) {
            ("vc", _) => Ok(Self::Vc),
            ("user", _) => Ok(Self::User),
            ("type" | "gpu-type", _) => Ok(Self::GpuType),
            (_, Some(key)) if !key.is_empty() => Ok(Self::Label(key.to_owned())),
            _ => Err("write vc, user, type or label:KEY".into()),
        }
    }

    /// Returns the column's name in the table and its name in CSV.
    fn names(&self) -> [String; 2] {
        match self {
            Self::Vc => ["VC", "virtual_cluster"].map(String::from),
            Self::User => ["USER", "user"].map(String::from),
            Self::GpuType => ["GPU TYPE", "gpu_type"].map(String::from),
            Self::Label(key) => [key.to_uppercase(), format!("label:{key}")],
        }
    }

    /// Returns the record's value in this column.
    fn value_in(&self, record: &UsageRecord) -> String {
        match self {
            Self::Vc if record.virtual_cluster_deleted => format!("{} (deleted)", record.virtual_cluster),
            Self::Vc => record.virtual_cluster.clone(),
            Self::User => record.user.clone(),
            Self::GpuType => record.gpu_type.clone(),
            Self::Label(key) => record.labels.get(key).cloned().unwrap_or_default(),
        }
    }
}

/// A column of numbers: its name in the table, its name in CSV, and how to get its value from a group's sums.
type SumColumn = (&'static str, &'static str, fn(&UsageRecord) -> Option<f64>);

/// Returns the columns of numbers. Those for measurements and cost are left out if no record has a value for them.
fn sum_columns(records: &[UsageRecord], has_prices: bool) -> Vec<SumColumn> {
    let mut columns: Vec<SumColumn> = vec![
        ("GPU-HOURS", "gpu_hours", |sums| Some(sums.gpu_hours)),
        ("OF WHICH PREEMPTIBLE", "preemptible_gpu_hours", |sums| Some(sums.preemptible_gpu_hours)),
    ];
    if records.iter().any(|record| record.measured_gpu_hours > 0.0) {
        columns.push(("MEASURED", "measured_gpu_hours", |sums| Some(sums.measured_gpu_hours)));
        columns.push(("GPU UTIL %", "gpu_utilization_percent", |sums| {
            (sums.measured_gpu_hours > 0.0).then(|| 100.0 * sums.busy_gpu_hours / sums.measured_gpu_hours)
        }));
    }
    columns.push(("CPU-HOURS", "cpu_hours", |sums| Some(sums.cpu_hours)));
    columns.push(("GIB-HOURS", "memory_gib_hours", |sums| Some(sums.memory_gib_hours)));
    if has_prices {
        columns.push(("COST", "cost", |sums| sums.cost));
    }
    columns
}

/// Adds up the records that have the same values of `keys`. A group has a cost only if each of its records has one.
fn sum_by_group(records: &[UsageRecord], keys: &[UsageGroupKey]) -> BTreeMap<Vec<String>, UsageRecord> {
    let mut sums_by_group = BTreeMap::new();
    for record in records {
        let group = Vec::from_iter(keys.iter().map(|key| key.value_in(record)));
        let sums = sums_by_group.entry(group).or_insert(UsageRecord { cost: Some(0.0), ..UsageRecord::default() });
        sums.gpu_hours += record.gpu_hours;
        sums.preemptible_gpu_hours += record.preemptible_gpu_hours;
        sums.measured_gpu_hours += record.measured_gpu_hours;
        sums.busy_gpu_hours += record.busy_gpu_hours;
        sums.cpu_hours += record.cpu_hours;
        sums.memory_gib_hours += record.memory_gib_hours;
        sums.cost = sums.cost.zip(record.cost).map(|(sum, cost)| sum + cost);
    }
    sums_by_group
}

/// Says which GPU types have no price, if there are any.
fn warn_about_unpriced_gpu_types(records: &[UsageRecord]) {
    let unpriced = records.iter().filter(|record| record.cost.is_none());
    let describe_type = |record: &UsageRecord| match record.gpu_type.as_str() {
        "" => "\"any\" (for GPUs that have no type)".to_owned(),
        gpu_type => quoted(gpu_type),
    };
    let gpu_types = Vec::from_iter(BTreeSet::from_iter(unpriced.map(describe_type)));
    if !gpu_types.is_empty() {
        print::stderr_line(format_args!(
            "Some rows have no cost, because the server's prices.gpu_hour lacks these GPU types: {}.",
            gpu_types.join(", ")
        ));
    }
}

impl UsageArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let label_key =
            |key: &UsageGroupKey| if let UsageGroupKey::Label(key) = key { Some(key.clone()) } else { None };
        let mut cluster = client.cluster();
        let reply = all_pages!(
            client,
            cluster.list_usage(ListUsageRequest {
                intervals: 0,
                include_tasks_without_gpus: true,
                label_keys: self.by.iter().filter_map(label_key).collect(),
                virtual_cluster: self.vc.clone().unwrap_or_default(),
                user: self.user.clone().unwrap_or_default(),
                since: self.month.as_ref().map(|month| month.start).or(self.since).map(time::to_proto),
                until: self.month.as_ref().map(|month| month.end).or(self.until).map(time::to_proto)
            }),
            records
        );
        if reply.has_prices {
            warn_about_unpriced_gpu_types(&reply.records);
        }

        let columns = sum_columns(&reply.records, reply.has_prices);
        let group_names = self.by.iter().map(UsageGroupKey::names);
        let sum_names = columns.iter().map(|(in_table, in_csv, _)| [in_table.to_string(), in_csv.to_string()]);
        let header = Vec::from_iter(
            group_names.chain(sum_names).map(|[in_table, in_csv]| if self.csv { in_csv } else { in_table }),
        );
        let header = Vec::from_iter(header.iter().map(String::as_str));

        let decimals = if self.csv { 6 } else { 2 };
        let to_row = |(group, sums): (Vec<String>, UsageRecord)| {
            let names = group.into_iter().map(|name| if self.csv { escape_for_spreadsheet(&name) } else { name });
            let numbers = columns.iter().map(|(_, _, value_of)| value_of(&sums));
            Vec::from_iter(
                names
                    .chain(numbers.map(|number| number.map_or(String::new(), |number| format!("{number:.decimals$}")))),
            )
        };
        let rows = sum_by_group(&reply.records, &self.by).into_iter().map(to_row);
        if !self.csv {
            return self.global_flags.print_reply(&reply, |_| print::format_dynamic_table(header, rows));
        }
        print_csv(header, rows)?;
        Ok(ExitCode::SUCCESS)
    }
}
