//! Implements DownloadFiles and ListFiles. Each runs a shell script where the task's files are, and streams its output.

use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;

use super::{HeartbeatTimer, ResponseStream, exec_and_tunnel::with_heartbeats};
use crate::{
    api::Api,
    auth::OutputAccount,
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            path::BUSYBOX_PATH,
            text::check_single_line,
        },
        excerpt, quoted,
        tenancy::access::Caller,
    },
    launcher::session::SessionOutput,
    proto::{DownloadFilesRequest, DownloadFilesResponse, FileEntry, ListFilesRequest, ListFilesResponse},
};

/// The exit code of both scripts if the path does not exist.
const PATH_MISSING_EXIT_CODE: i32 = 44;

/// The script that archives the path in its first argument. If the path itself is a symbolic link, the script follows
/// the link. It does not follow links inside a folder.
const DOWNLOAD_SCRIPT: &str = include_str!("download_files.sh");
const LIST_SCRIPT: &str = include_str!("list_files.sh");

/// More than the longest entry that `LIST_SCRIPT` writes.
const MAX_ENTRY_BYTES: usize = 4096;
/// The bits of a file's mode that give its type, and their values for a folder and for a symbolic link.
const FILE_TYPE_BITS: u32 = 0o170_000;
const FOLDER_TYPE: u32 = 0o040_000;
const LINK_TYPE: u32 = 0o120_000;

/// Returns the stream of the tar archive. A message without data is a heartbeat.
pub async fn download_files(
    api: &Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    request: DownloadFilesRequest,
) -> Result<ResponseStream<DownloadFilesResponse>> {
    let to_response = |data: Bytes| DownloadFilesResponse { data: data.into() };
    stream_script_output(api, caller, output, request, DOWNLOAD_SCRIPT, to_response).await
}

/// Returns the stream of a folder's entries. A message without entries is a heartbeat.
pub async fn list_files(
    api: &Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    ListFilesRequest { task_id, path, replica }: ListFilesRequest,
) -> Result<ResponseStream<ListFilesResponse>> {
    let path = if path.is_empty() { ".".into() } else { path };
    let files = DownloadFilesRequest { task_id, path, replica, pattern: String::new() };
    let mut unparsed = Vec::new();
    let to_response = move |data: Bytes| {
        unparsed.extend_from_slice(&data);
        ListFilesResponse { entries: take_entries(&mut unparsed) }
    };
    stream_script_output(api, caller, output, files, LIST_SCRIPT, to_response).await
}

/// Removes the complete entries from the output of `LIST_SCRIPT`, and returns them. The task controls that output, so
/// whatever is malformed is dropped.
fn take_entries(output: &mut Vec<u8>) -> Vec<FileEntry> {
    let mut entries = Vec::new();
    let mut rest = output.as_slice();
    while let [attributes, name, after_entry] = Vec::from_iter(rest.splitn(3, |byte| *byte == b'/'))[..] {
        entries.extend(parse_entry(&String::from_utf8_lossy(attributes), name));
        rest = after_entry;
    }
    *output = if rest.len() > MAX_ENTRY_BYTES { Vec::new() } else { rest.to_vec() };
    entries
}

fn parse_entry(attributes: &str, name: &[u8]) -> Option<FileEntry> {
    let mut words = attributes.split_whitespace();
    let file_type = u32::from_str_radix(words.next()?, 16).ok()? & FILE_TYPE_BITS;
    let size = words.next()?.parse().ok()?;
    let changed_at = jiff::Timestamp::from_second(words.next()?.parse().ok()?).ok();
    Some(FileEntry {
        name: String::from_utf8_lossy(name).into_owned(),
        folder: file_type == FOLDER_TYPE,
        link: file_type == LINK_TYPE,
        size,
        change_time: changed_at.map(crate::domain::base::time::to_proto),
    })
}

/// Authorizes and audits the access to `files`, runs `script` on them, and streams its output. `to_response` gets each
/// piece of the output, and no bytes for a heartbeat.
async fn stream_script_output<R: prost::Message + 'static>(
    api: &Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    files: DownloadFilesRequest,
    script: &'static str,
    mut to_response: impl FnMut(Bytes) -> R + Send + 'static,
) -> Result<ResponseStream<R>> {
    let DownloadFilesRequest { task_id, path, replica, pattern } = files;
    let described = quoted(&if pattern.is_empty() { path.clone() } else { format!("{path}/{pattern}") });
    let (task, audit_entry) = api
        .resolve_task_with_audit_entry(caller, None, ("task_id", &task_id), |id| format!("task {id}, {described}"))
        .await?;
    let authorize = async {
        let permit = caller.authorize_exec(&task)?;
        check_single_line(&path, 4096).at_field("path")?;
        check_single_line(&pattern, 4096).at_field("pattern")?;
        require(!pattern.split('/').any(|part| part == ".."), || "must not have `..` in it".into())
            .at_field("pattern")?;
        check_single_line(&replica, 63).at_field("replica")?;
        let slot = api.access.user_limiter.acquire_stream_slot(caller.user())?;
        let (route, real_path) = api.gateway.resolve_file_access(permit, &replica, &path).await?;
        Ok((slot, route, real_path))
    };
    let (slot, route, real_path) = api.audit_if_refused(audit_entry.clone(), authorize.await).await?;
    api.store.record_audit_entry(audit_entry, None).await?;

    let access = api.access.clone();
    let gateway = api.gateway.clone();
    let user = caller.user().to_owned();
    let script_output = async_stream::try_stream! {
        let _heavy_operation_slot = access.user_limiter.acquire_heavy_operation_slot(&user).await?;
        let argv = ["sh", "-c", script, "sh", &real_path, BUSYBOX_PATH, &pattern].map(str::to_owned).into();
        let mut outputs = gateway.run_file_command(route, argv).await?;
        let mut stderr = String::new();
        loop {
            match outputs.try_next().await? {
                Some(data @ SessionOutput::Data(_)) => yield data,
                Some(SessionOutput::Stderr(text)) => stderr = excerpt(&(stderr + &String::from_utf8_lossy(&text)), 300),
                Some(SessionOutput::Exit(0)) => break,
                Some(SessionOutput::Exit(PATH_MISSING_EXIT_CODE)) => {
                    Err(Error::NotFound(format!("the task has no {described}")))?;
                }
                _ => Err(Error::refused(format!("not all of {described} could be read: {}", stderr.trim())))?,
            }
        }
    };

    let messages = with_heartbeats(script_output, HeartbeatTimer::new(api.heartbeat_interval)).map_ok(move |output| {
        to_response(if let Some(SessionOutput::Data(data)) = output { data } else { Bytes::new() })
    });
    let check_access = move |caller: &Caller| caller.authorize_exec(&task).map(drop);
    Ok(api.guarded_response_stream(slot, caller, output, check_access, messages))
}
