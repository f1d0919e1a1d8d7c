//! ListMetrics and ListCheckpoints.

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
        let foreign =
            || Error::invalid("page_token", "it did not come from this call; pass the value from its last reply");
        let (from, rows) = (
            parse_metric_page_token(&request.page_token).ok_or_else(foreign)?,
            self.effective_page_size(request.page_size)?,
        );
        require(request.names.len() <= MAX_METRIC_NAMES, || {
            format!("there are more than the limit of {MAX_METRIC_NAMES}")
        })
        .at_field("names")?;
        let most =
            u64::try_from(request.max_points).map_err(|_| Error::invalid("max_points", "must not be negative"))?;
        let thin_to = (most > 0).then(|| most.min(self.limits.page_rows));
        let permit = self.access.authorize_task_read(caller, Some(TaskKind::Job), "id", &request.id).await?;
        let (series, next) = self.store.list_metrics(&permit, &request.names, thin_to, &from, rows).await?;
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
        let (passed, rows) = (
            parse_cursor(&request.page_token).at_field("page_token")?.unwrap_or(0) as usize,
            self.effective_page_size(request.page_size)?,
        );
        let permit = self.access.authorize_task_read(caller, Some(TaskKind::Job), "id", &request.id).await?;
        let (all, mut bytes) = (self.store.list_checkpoints(&permit).await?, 0);
        let page = all.iter().skip(passed).take(rows as usize).take_while(|it| {
            let has_room = bytes < self.limits.page_bytes;
            bytes += it.encoded_len() as u64;
            has_room
        });
        let checkpoints = Vec::from_iter(page.cloned());
        let next = Some(passed + checkpoints.len()).filter(|next| *next < all.len());
        Ok(ListCheckpointsResponse {
            checkpoints,
            next_page_token: next.map(|next| next.to_string()).unwrap_or_default(),
        })
    }
}
