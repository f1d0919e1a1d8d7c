//! Implements DownloadFiles, which streams a file or folder of a task as a tar archive.

use std::sync::Arc;

use futures::TryStreamExt;

use super::{HeartbeatTimer, ResponseStream, exec_and_tunnel::with_heartbeats};
use crate::{
    api::Api,
    auth::OutputAccount,
    domain::{
        Error, Result,
        base::{error::AtField, path::BUSYBOX_PATH, text::check_single_line},
        excerpt, quoted,
        tenancy::access::Caller,
    },
    launcher::session::SessionOutput,
    proto::{DownloadFilesRequest, DownloadFilesResponse},
};

/// The exit code of `TAR_SCRIPT` if the path does not exist.
const PATH_MISSING_EXIT_CODE: i32 = 44;

/// The script that archives the path in its first argument. If the path itself is a symbolic link, the script follows
/// the link. It does not follow links inside a folder.
const TAR_SCRIPT: &str = include_str!("file_download.sh");

/// Authorizes and audits the download, and returns the stream of the archive. A message without data is a heartbeat.
pub async fn download_files(
    api: &Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    request: DownloadFilesRequest,
) -> Result<ResponseStream<DownloadFilesResponse>> {
    let DownloadFilesRequest { task_id, path, replica } = request;
    let (task, audit_entry) = api
        .resolve_task_with_audit_entry(caller, None, ("task_id", &task_id), |id| {
            format!("task {id}, {}", quoted(&path))
        })
        .await?;
    let authorize = async {
        let permit = caller.authorize_exec(&task)?;
        check_single_line(&path, 4096).at_field("path")?;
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
    let archive = async_stream::try_stream! {
        let _heavy_operation_slot = access.user_limiter.acquire_heavy_operation_slot(&user).await?;
        let argv = ["sh", "-c", TAR_SCRIPT, "sh", &real_path, BUSYBOX_PATH].map(str::to_owned).into();
        let mut outputs = gateway.run_file_command(route, argv).await?;
        let mut stderr = String::new();
        loop {
            match outputs.try_next().await? {
                Some(data @ SessionOutput::Data(_)) => yield data,
                Some(SessionOutput::Stderr(text)) => stderr = excerpt(&(stderr + &String::from_utf8_lossy(&text)), 300),
                Some(SessionOutput::Exit(0)) => break,
                Some(SessionOutput::Exit(PATH_MISSING_EXIT_CODE)) => {
                    Err(Error::NotFound(format!("the task has no {}", quoted(&path))))?;
                }
                _ => Err(Error::refused(format!("not all of {} could be read: {}", quoted(&path), stderr.trim())))?,
            }
        }
    };

    let to_response = |session_output| DownloadFilesResponse {
        data: if let Some(SessionOutput::Data(data)) = session_output { data.into() } else { Vec::new() },
    };
    let messages = with_heartbeats(archive, HeartbeatTimer::new(api.heartbeat_interval)).map_ok(to_response);
    let check_access = move |caller: &Caller| caller.authorize_exec(&task).map(drop);
    Ok(api.guarded_response_stream(slot, caller, output, check_access, messages))
}
