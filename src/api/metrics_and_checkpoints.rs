//! Lists the metrics and the checkpoints that a job has reported.

use prost::Message;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        artifacts::report::MAX_METRIC_NAMES,
        base::{
            error::{AtField, require},
            id::parse_cursor,
        },
        tenancy::access::Caller,
    },
    proto::{ListCheckpointsRequest, ListCheckpointsResponse, ListMetricsRequest, ListMetricsResponse, TaskKind},
    store::MetricCursor,
};

/// Parses a page token of the form `STEP.NAME`, with the metric's name in hexadecimal. An empty token stands for the
/// first page.
fn parse_metric_page_token(token: &str) -> Option<MetricCursor> {
    let (step, name) = token.split_once('.').or(token.is_empty().then_some(("0", "")))?;
    Some((String::from_utf8(hex::decode(name).ok()?).ok()?, step.parse().ok()?))
}

impl Api {
    pub(super) async fn list_metrics(
        &self,
        caller: &Caller,
        request: ListMetricsRequest,
    ) -> Result<ListMetricsResponse> {
        let bad_token = || {
            Error::invalid(
                "page_token",
                "the token did not come from this call; pass next_page_token from the previous reply",
            )
        };
        let cursor = parse_metric_page_token(&request.page_token).ok_or_else(bad_token)?;
        let max_rows = self.effective_page_size(request.page_size)?;
        require(request.names.len() <= MAX_METRIC_NAMES, || {
            format!("there are more than the limit of {MAX_METRIC_NAMES} metric names")
        })
        .at_field("names")?;
        let max_points =
            u64::try_from(request.max_points).map_err(|_| Error::invalid("max_points", "must not be negative"))?;
        let downsample_to = (max_points > 0).then(|| max_points.min(self.limits.page_rows));

        let permit = self.access.authorize_task_read(caller, Some(TaskKind::Job), "id", &request.id).await?;

        let (series, next) = self.store.list_metrics(&permit, &request.names, downsample_to, &cursor, max_rows).await?;
        let (refused_reports, last_refusal) = self.store.refused_reports(&permit).await?;
        Ok(ListMetricsResponse {
            series,
            refused_reports,
            last_refusal,
            next_page_token: next.map(|(name, step)| format!("{step}.{}", hex::encode(name))).unwrap_or_default(),
        })
    }

    pub(super) async fn list_checkpoints(
        &self,
        caller: &Caller,
        request: ListCheckpointsRequest,
    ) -> Result<ListCheckpointsResponse> {
        let offset = parse_cursor(&request.page_token).at_field("page_token")?.unwrap_or(0) as usize;
        let max_rows = self.effective_page_size(request.page_size)?;
        let permit = self.access.authorize_task_read(caller, Some(TaskKind::Job), "id", &request.id).await?;

        let all_checkpoints = self.store.list_checkpoints(&permit).await?;
        let mut checkpoints = Vec::new();
        let mut bytes = 0;
        for checkpoint in all_checkpoints.iter().skip(offset).take(max_rows as usize) {
            if bytes >= self.limits.page_bytes {
                break;
            }
            bytes += checkpoint.encoded_len() as u64;
            checkpoints.push(checkpoint.clone());
        }

        let next = Some(offset + checkpoints.len()).filter(|next| *next < all_checkpoints.len());
        Ok(ListCheckpointsResponse {
            checkpoints,
            next_page_token: next.map(|next| next.to_string()).unwrap_or_default(),
        })
    }
}
