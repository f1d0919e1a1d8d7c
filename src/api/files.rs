//! DownloadFiles.

use std::sync::Arc;

use futures::TryStreamExt;

use super::{
    Api,
    sessions::with_heartbeats,
    streams::{Outgoing, Pulse},
};
use crate::{
    auth::OutputAccount,
    domain::{Error, Result, access::Caller, error::AtField, excerpt, quoted, spec::check_line},
    launcher::session::Outflow,
    proto::{DownloadFilesRequest, DownloadFilesResponse},
};

/// How `PACK` exits if there is no such path.
const MISSING: i32 = 44;

/// Takes a path. If that is a link itself it is followed, and those in a folder are not.
const PACK: &str = r#"box=/.yard/tools/busybox
[ -x $box ] || box=
case $1 in /*) path=$1 ;; *) path=./$1 ;; esac
[ -e "$path" ] || exit 44
[ ! -d "$path" ] || { cd "$path" && exec $box tar -cf - .; exit; }
cd "${path%/*}/" && exec $box tar -chf - "./${path##*/}""#;

pub async fn download(
    api: &Arc<Api>,
    caller: &Caller,
    output: OutputAccount,
    request: DownloadFilesRequest,
) -> Result<Outgoing<DownloadFilesResponse>> {
    let DownloadFilesRequest { task_id, path, replica } = request;
    let (task, deed) =
        api.aim(caller, None, ("task_id", &task_id), |id| format!("task {id}, {}", quoted(&path))).await?;
    let entry = async {
        let permit = caller.may_enter(&task)?;
        check_line(&path, 4096).at("path").and(check_line(&replica, 63).at("replica"))?;
        Ok((api.access.shares.slot(caller.user())?, api.gateway.way_to(permit, &replica, &path).await?))
    };
    let (slot, (way, real)) = api.audited(deed.clone(), entry.await).await?;
    api.store.record(deed, None).await?;

    let (reader, user) = (api.clone(), caller.user().to_owned());
    let archive = async_stream::try_stream! {
        let _turn = reader.access.shares.turn(&user).await?;
        let argv = ["sh", "-c", PACK, "sh", &real].map(str::to_owned).into();
        let (mut outflows, mut complaint) = (reader.gateway.run(way, argv).await?, String::new());
        loop {
            match outflows.try_next().await? {
                Some(data @ Outflow::Data(_)) => yield data,
                Some(Outflow::Stderr(text)) => complaint = excerpt(&(complaint + &String::from_utf8_lossy(&text)), 300),
                Some(Outflow::Exit(0)) => break,
                Some(Outflow::Exit(MISSING)) => Err(Error::NotFound(format!("the task has no {}", quoted(&path))))?,
                _ => Err(Error::refused(format!("not all of {} could be read: {}", quoted(&path), complaint.trim())))?,
            }
        }
    };
    let message = |outflow| DownloadFilesResponse {
        data: if let Some(Outflow::Data(data)) = outflow { data.into() } else { Vec::new() },
    };
    let messages = with_heartbeats(archive, Pulse::new(api.heartbeat)).map_ok(message);
    Ok(api.send(slot, caller, output, move |caller| caller.may_enter(&task).map(drop), messages))
}
