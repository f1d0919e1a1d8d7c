//! Implements UploadCode, which receives a user's code as a compressed tar archive. The archive is kept in a temporary
//! file, and is stored only after all of it has been checked.

use std::{
    io::{BufReader, Seek},
    time::Duration,
};

use futures::TryStreamExt;
use sha2::{Digest, Sha256};
use tokio::{fs::File, io::AsyncWriteExt, time::timeout};
use tokio_util::io::ReaderStream;
use tonic::{Request, Status, Streaming};

use crate::{
    api::{Api, caller_and_message},
    domain::{
        Error, Result,
        artifacts::code,
        base::{
            error::{AtField, require},
            quantity::format_bytes,
        },
        tenancy::access::{Caller, CodeUploadAccess, Permit},
    },
    proto::{UploadCodeRequest, UploadCodeResponse},
};

const UPLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 1 << 20;

async fn next_upload_message(messages: &mut Streaming<UploadCodeRequest>) -> Result<Option<UploadCodeRequest>> {
    let message = timeout(UPLOAD_IDLE_TIMEOUT, messages.message())
        .await
        .map_err(|_| Error::invalid("data", "no data came for a minute; upload the code again"))?;
    message.map_err(|status| Error::invalid("data", format!("a message could not be read: {}", status.message())))
}

/// Checks an archive's size against its limit. `form` says in the error message which size is meant: "packed" or
/// "unpacked".
fn check_code_size(size: u64, limit: u64, form: &str) -> Result<(), String> {
    require(size <= limit, || format!("{form}, it is larger than the limit of {}", format_bytes(limit)))
}

/// Receives and stores an archive. A request without data stores nothing: the call checks the announced sizes and, if
/// the request has an id, keeps the earlier upload with that id from expiring.
pub async fn upload_code(
    api: &Api,
    request: Request<Streaming<UploadCodeRequest>>,
) -> Result<UploadCodeResponse, Status> {
    let (metadata, extensions, mut messages) = request.into_parts();
    let mut first = next_upload_message(&mut messages).await?.unwrap_or_default();
    while first.data.is_empty()
        && let Some(message) = next_upload_message(&mut messages).await?
    {
        first.data = message.data;
    }

    let current_caller = || {
        caller_and_message(Request::from_parts(metadata.clone(), extensions.clone(), UploadCodeRequest::default()))
            .map(|(caller, _)| caller)
    };
    let caller = current_caller()?;
    let permit = caller.authorize_code_upload().and_then(|permit| {
        check_code_size(first.size.unsigned_abs(), api.limits.code_size, "packed").at_field("size")?;
        check_code_size(first.unpacked_size.unsigned_abs(), api.limits.code_size_unpacked, "unpacked")
            .at_field("unpacked_size")?;
        if !first.id.is_empty() {
            code::check_code_id(&first.id).at_field("id")?;
        }
        Ok(permit)
    });

    if first.data.is_empty() {
        return Ok(renew_existing_code(api, &permit?, first.id).await?);
    }
    let stored = async { receive_and_store_code(api, &permit?, first, messages, current_caller).await }.await;
    Ok(api.audit_if_refused(caller.audit_entry("code".into()), stored).await?)
}

/// Keeps the user's earlier upload `id` from expiring, and returns its size. An empty id renews nothing.
async fn renew_existing_code(api: &Api, permit: &Permit<CodeUploadAccess>, id: String) -> Result<UploadCodeResponse> {
    let size = if id.is_empty() { Some(0) } else { api.store.renew_code_upload(permit, &id).await? };
    let size = size.ok_or_else(|| Error::NotFound(format!("you have uploaded no code {id}, or it has expired")))?;
    Ok(UploadCodeResponse { id, size: size as i64 })
}

/// Receives the rest of an archive, checks it, and stores it. An upload can take long, so `current_caller` is used to
/// authorize it again before it is stored.
async fn receive_and_store_code(
    api: &Api,
    permit: &Permit<CodeUploadAccess>,
    first: UploadCodeRequest,
    mut messages: Streaming<UploadCodeRequest>,
    current_caller: impl Fn() -> Result<Caller>,
) -> Result<UploadCodeResponse> {
    let _heavy_operation_slot = api.access.user_limiter.acquire_heavy_operation_slot(permit.user()).await?;
    let file_error = |error| Error::internal(format!("cannot keep an upload in a temporary file: {error}"));

    let mut file = File::from_std(tempfile::tempfile().map_err(file_error)?);
    let mut hash = Sha256::new();
    let mut size = 0;
    let mut data = Some(first.data);
    while let Some(bytes) = data {
        size += bytes.len() as u64;
        check_code_size(size, api.limits.code_size, "packed").at_field("data")?;
        hash.update(&bytes);
        file.write_all(&bytes).await.map_err(file_error)?;
        data = next_upload_message(&mut messages).await?.map(|message| message.data);
    }
    file.flush().await.map_err(file_error)?;
    let id = code::code_id_from_hash(&hash.finalize());
    require(first.id.is_empty() || first.id == id, || format!("does not match the uploaded data, whose id is {id}"))
        .at_field("id")?;

    let mut file = file.into_std().await;
    let max_unpacked_size = api.limits.code_size_unpacked;
    let check = move || {
        file.rewind().map_err(file_error)?;
        code::check_archive(BufReader::new(&file), max_unpacked_size).at_field("data")?;
        file.rewind().map_err(file_error).map(|()| file)
    };
    let file = tokio::task::spawn_blocking(check).await.map_err(Error::internal)??;

    let permit = &current_caller()?.authorize_code_upload()?;
    if api.store.renew_code_upload(permit, &id).await?.is_none() {
        let chunks = ReaderStream::with_capacity(File::from_std(file), CHUNK_BYTES).map_err(file_error);
        api.store.add_code_upload(permit, &id, size, api.limits.code_size_per_user, chunks).await?;
    }
    api.store.record_audit_entry(permit.audit_entry(format!("code {id}")), None).await?;
    Ok(UploadCodeResponse { id, size: size as i64 })
}
