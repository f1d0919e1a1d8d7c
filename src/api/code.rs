//! UploadCode. The archive waits in a temporary file until all of it has been checked.

use std::{
    io::{BufReader, Seek},
    time::Duration,
};

use futures::TryStreamExt;
use sha2::{Digest, Sha256};
use tokio::{fs::File, io::AsyncWriteExt, time::timeout};
use tokio_util::io::ReaderStream;
use tonic::{Request, Status, Streaming};

use super::{Api, split};
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Permit, Upload},
        code,
        error::{AtField, require},
        quantity::format_bytes,
    },
    proto::{UploadCodeRequest, UploadCodeResponse},
};

const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 1 << 20;

async fn next(messages: &mut Streaming<UploadCodeRequest>) -> Result<Option<UploadCodeRequest>> {
    let message = timeout(LONGEST_SILENCE, messages.message())
        .await
        .map_err(|_| Error::invalid("data", "none came for a minute; upload it again"))?;
    message.map_err(|status| Error::invalid("data", format!("a message could not be read: {}", status.message())))
}

fn check_size(size: u64, most: u64, what: &str) -> Result<(), String> {
    require(size <= most, || format!("{what}, it is larger than the limit of {}", format_bytes(most)))
}

pub async fn upload(api: &Api, request: Request<Streaming<UploadCodeRequest>>) -> Result<UploadCodeResponse, Status> {
    let (metadata, extensions, mut messages) = request.into_parts();
    let mut first = next(&mut messages).await?.unwrap_or_default();
    while first.data.is_empty()
        && let Some(message) = next(&mut messages).await?
    {
        first.data = message.data;
    }
    let caller = || {
        split(Request::from_parts(metadata.clone(), extensions.clone(), UploadCodeRequest::default()))
            .map(|(caller, _)| caller)
    };
    let sender = caller()?;
    let permit = sender.may_upload().and_then(|permit| {
        check_size(first.size.unsigned_abs(), api.limits.code_size, "packed").at("size")?;
        check_size(first.unpacked_size.unsigned_abs(), api.limits.code_size_unpacked, "unpacked")
            .at("unpacked_size")?;
        Some(&first.id).filter(|id| !id.is_empty()).map_or(Ok(()), |id| code::check_id(id)).at("id").map(|()| permit)
    });
    if first.data.is_empty() {
        return Ok(ask(api, &permit?, first.id).await?);
    }
    let stored = async { store(api, &permit?, first, messages, caller).await }.await;
    Ok(api.audited(sender.deed("code".into()), stored).await?)
}

async fn ask(api: &Api, permit: &Permit<Upload>, id: String) -> Result<UploadCodeResponse> {
    let size = if id.is_empty() { Some(0) } else { api.store.renew_code(permit, &id).await? };
    let size = size.ok_or_else(|| Error::NotFound(format!("you have uploaded no code {id}, or it has expired")))?;
    Ok(UploadCodeResponse { id, size: size as i64 })
}

/// `caller` gives the caller as they stand now.
async fn store(
    api: &Api,
    permit: &Permit<Upload>,
    first: UploadCodeRequest,
    mut messages: Streaming<UploadCodeRequest>,
    caller: impl Fn() -> Result<Caller>,
) -> Result<UploadCodeResponse> {
    let _turn = api.access.shares.turn(permit.user()).await?;
    let failed = |error| Error::internal(format!("cannot keep an upload in a temporary file: {error}"));
    let (mut file, mut hash, mut size) = (File::from_std(tempfile::tempfile().map_err(failed)?), Sha256::new(), 0);
    let mut data = Some(first.data);
    while let Some(bytes) = data {
        size += bytes.len() as u64;
        check_size(size, api.limits.code_size, "packed").at("data")?;
        hash.update(&bytes);
        file.write_all(&bytes).await.map_err(failed)?;
        data = next(&mut messages).await?.map(|message| message.data);
    }
    file.flush().await.map_err(failed)?;
    let id = code::id_of(&hash.finalize());
    require(first.id.is_empty() || first.id == id, || format!("the data that came is {id}")).at("id")?;

    let (mut file, most) = (file.into_std().await, api.limits.code_size_unpacked);
    let check = move || {
        file.rewind().map_err(failed)?;
        code::check_archive(BufReader::new(&file), most).at("data")?;
        file.rewind().map_err(failed).map(|()| file)
    };
    let file = tokio::task::spawn_blocking(check).await.map_err(Error::internal)??;
    let permit = &caller()?.may_upload()?;
    if api.store.renew_code(permit, &id).await?.is_none() {
        let chunks = ReaderStream::with_capacity(File::from_std(file), CHUNK_BYTES).map_err(failed);
        api.store.add_code(permit, &id, size, api.limits.code_size_per_user, chunks).await?;
    }
    api.store.record(permit.deed(format!("code {id}")), None).await?;
    Ok(UploadCodeResponse { id, size: size as i64 })
}
