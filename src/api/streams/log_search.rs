//! Implements SearchLog, which streams the lines of a stored log that contain a text.

use std::sync::Arc;

use futures::Stream;

use super::logs::parse_log_filter;
use crate::{
    api::Api,
    domain::{
        Error, Result,
        artifacts::log_search::LogSearch,
        base::{
            error::{AtField, require},
            id::TaskId,
            text::check_single_line,
        },
        tenancy::access::Permit,
    },
    proto::{LogMatch, SearchLogRequest, SearchLogResponse},
    store::DecodedLogChunk,
};

const MAX_TEXT_BYTES: usize = 256;
const DEFAULT_MAX_MATCHES: usize = 100;
const MAX_MATCHES: i32 = 1000;

/// Validates the request, and returns a stream with one message for each page of the log that is searched.
pub async fn search_log(
    api: Arc<Api>,
    permit: Permit<TaskId>,
    request: SearchLogRequest,
) -> Result<impl Stream<Item = Result<SearchLogResponse>> + use<>> {
    require(!request.text.is_empty(), || "give the text to look for".into()).at_field("text")?;
    check_single_line(&request.text, MAX_TEXT_BYTES).at_field("text")?;
    require((0..=MAX_MATCHES).contains(&request.max_matches), || format!("must be from 0 to {MAX_MATCHES}"))
        .at_field("max_matches")?;
    let filter = parse_log_filter(request.attempt, &request.replica)?;
    let log_end = api.store.log_end_offset(&permit).await?;

    Ok(async_stream::try_stream! {
        let mut wanted = if request.max_matches == 0 { DEFAULT_MAX_MATCHES } else { request.max_matches as usize };
        let mut search = LogSearch::new(&request.text);
        let mut cursor = 0;
        while cursor < log_end {
            let chunks = api.store.read_log(&permit, &filter, cursor).await?;
            let Some(last) = chunks.last() else { break };
            cursor = last.end_offset;

            let search_page = move || (search_chunks(&mut search, &chunks, wanted + 1), search);
            let mut matches;
            (matches, search) = tokio::task::spawn_blocking(search_page).await.map_err(Error::internal)?;
            let has_more = matches.len() > wanted;
            matches.truncate(wanted);
            wanted -= matches.len();
            yield SearchLogResponse { matches, has_more };
            if has_more {
                break;
            }
        }
    })
}

/// Returns up to `limit` matches. The server's own notes about missing output are not searched.
fn search_chunks(search: &mut LogSearch, chunks: &[DecodedLogChunk], limit: usize) -> Vec<LogMatch> {
    let search_chunk = |chunk: &DecodedLogChunk| {
        search.feed(chunk.attempt, &chunk.replica, chunk.end_offset - chunk.data.len() as i64, &chunk.data)
    };
    chunks.iter().filter(|chunk| !chunk.is_gap).flat_map(search_chunk).take(limit).collect()
}
