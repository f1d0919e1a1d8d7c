//! DownloadFiles.

use std::sync::Arc;

use futures::TryStreamExt;

use super::{HeartbeatTimer, ResponseStream, exec_and_tunnel::with_heartbeats};
use crate::{
    api::Api,
    auth::OutputAccount,
    domain::{Error, Result, base::error::AtField, excerpt, quoted, spec::check_single_line, tenancy::access::Caller},
    launcher::session::SessionOutput,
    proto::{DownloadFilesRequest, DownloadFilesResponse},
};

/// How `PACK` exits if there is no such path.
const PATH_MISSING_EXIT_CODE: i32 = 44;

/// Takes a path. If that is a link itself it is followed, and those in a folder are not.
const TAR_SCRIPT: &str = r#"box=/.yard/tools/busybox
[ -x $box ] || box=
case $1 in /*) path=$1 ;; *) path=./$1 ;; esac
[ -e "$path" ] || exit 44
[ ! -d "$path" ] || { cd "$path" && exec $box tar -cf - .; exit; }
cd "${path%/*}/" && exec $box tar -chf - "./${path##*/}""#;

pub async fn download_files(
    api: &Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    request: DownloadFilesRequest,
) -> Result<ResponseStream<DownloadFilesResponse>> {
    let DownloadFilesRequest { task_id, path, replica } = request;
    let (task, deed) = api
        .resolve_task_for_change(caller, None, ("task_id", &task_id), |id| format!("task {id}, {}", quoted(&path)))
        .await?;
    let entry = async {
        let permit = caller.authorize_exec(&task)?;
        check_single_line(&path, 4096).at_field("path").and(check_single_line(&replica, 63).at_field("replica"))?;
        Ok((
            api.access.user_limiter.acquire_stream_slot(caller.user())?,
            api.gateway.resolve_file_access(permit, &replica, &path).await?,
        ))
    };
    let (slot, (way, real)) = api.audit_if_refused(deed.clone(), entry.await).await?;
    api.store.record_audit_entry(deed, None).await?;

    let (reader, user) = (api.clone(), caller.user().to_owned());
    let archive = async_stream::try_stream! {
        let _turn = reader.access.user_limiter.acquire_heavy_operation_slot(&user).await?;
        let argv = ["sh", "-c", TAR_SCRIPT, "sh", &real].map(str::to_owned).into();
        let (mut outflows, mut complaint) = (reader.gateway.run_file_command(way, argv).await?, String::new());
        loop {
            match outflows.try_next().await? {
                Some(data @ SessionOutput::Data(_)) => yield data,
                Some(SessionOutput::Stderr(text)) => complaint = excerpt(&(complaint + &String::from_utf8_lossy(&text)), 300),
                Some(SessionOutput::Exit(0)) => break,
                Some(SessionOutput::Exit(PATH_MISSING_EXIT_CODE)) => Err(Error::NotFound(format!("the task has no {}", quoted(&path))))?,
                _ => Err(Error::refused(format!("not all of {} could be read: {}", quoted(&path), complaint.trim())))?,
            }
        }
    };
    let message = |outflow| DownloadFilesResponse {
        data: if let Some(SessionOutput::Data(data)) = outflow { data.into() } else { Vec::new() },
    };
    let messages = with_heartbeats(archive, HeartbeatTimer::new(api.heartbeat_interval)).map_ok(message);
    Ok(api.guarded_response_stream(
        slot,
        caller,
        output,
        move |caller| caller.authorize_exec(&task).map(drop),
        messages,
    ))
}
