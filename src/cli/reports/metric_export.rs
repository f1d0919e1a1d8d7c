//! Prints every point of some jobs' metrics as CSV or JSON. Each page is printed before the next page is fetched, so
//! the client's memory does not grow with the number of points.

use std::io::{self, BufWriter};

use crate::{
    cli::{
        ApiClient, Result, for_each_page,
        output::{
            csv::{CsvPrinter, escape_for_spreadsheet},
            print::display_or_blank,
            streamed_json::StreamedJson,
        },
    },
    domain::base::time,
    proto::{ListMetricsRequest, MetricSeries, Task},
};

/// Calls `visit` for each part of the job's metric `name`, or of all its metrics. A long series has several parts.
async fn visit_series_parts(
    client: &ApiClient,
    job: &Task,
    name: Option<&String>,
    mut visit: impl FnMut(MetricSeries) -> io::Result<()>,
) -> Result<()> {
    let mut jobs = client.jobs();
    let names = Vec::from_iter(name.cloned());
    for_each_page!(
        client,
        jobs.list_metrics(ListMetricsRequest { id: job.id.clone(), names: names, max_points: 0 }),
        series,
        i32::MAX,
        |page| page.series.into_iter().try_for_each(&mut visit)?
    );
    Ok(())
}

/// Returns whether any of `jobs` has reported the metric `name`, or any metric if there is no `name`.
pub async fn has_any_point(client: &ApiClient, jobs: &[&Task], name: Option<&String>) -> Result<bool> {
    for job in jobs {
        let names = Vec::from_iter(name.cloned());
        let request = ListMetricsRequest { id: job.id.clone(), names, page_size: 1, ..Default::default() };
        if !client.check_reply(client.jobs().list_metrics(request).await)?.series.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Prints all pages of ListMetrics as one reply. For several jobs, it prints one such reply on each line.
pub async fn print_json(client: &ApiClient, jobs: &[&Task], name: Option<&String>) -> Result<()> {
    for job in jobs {
        let mut json = StreamedJson::new(BufWriter::new(io::stdout()), jobs.len() == 1);
        let mut open_series_name = None;
        let print_part = |mut series: MetricSeries| {
            let points = std::mem::take(&mut series.points);
            if open_series_name.as_ref() != Some(&series.name) {
                if open_series_name.replace(series.name.clone()).is_some() {
                    json.close_object()?;
                }
                json.open_item("series", &series)?;
            }
            points.iter().try_for_each(|point| json.add_item("points", point))
        };
        visit_series_parts(client, job, name, print_part).await?;
        json.finish()?;
    }
    Ok(())
}

/// Prints one row for each point.
pub async fn print_csv(client: &ApiClient, jobs: &[&Task], name: Option<&String>) -> Result<()> {
    let mut csv = CsvPrinter::new(["id", "name", "metric", "step", "value", "time"])?;
    for job in jobs {
        let job_name = escape_for_spreadsheet(&job.name);
        let print_part = |series: MetricSeries| {
            let metric = escape_for_spreadsheet(&series.name);
            series.points.iter().try_for_each(|point| {
                let time = display_or_blank(time::from_proto(point.time));
                csv.print_row([&job.id, &job_name, &metric, &point.step.to_string(), &point.value.to_string(), &time])
            })
        };
        visit_series_parts(client, job, name, print_part).await?;
    }
    Ok(csv.finish()?)
}
