//! Relays local byte streams through streaming calls, for `yard exec`, `yard forward` and SSH.

use std::io;

use futures::{Stream, StreamExt, channel::mpsc, future::ready, stream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use super::ApiClient;
use crate::{cli::Result, proto::TunnelRequest};

const CHUNK_BYTES: usize = 64 << 10;

/// Returns the chunks that `reader` yields, and a future that completes only if a read fails.
///
/// After a failed read the stream of chunks stalls instead of ending, because its end would tell the server that all
/// the input was read.
pub fn read_chunks(reader: impl AsyncRead) -> (impl Stream<Item = Vec<u8>>, impl Future<Output = io::Error>) {
    let (error_sender, errors) = mpsc::unbounded();
    let chunks = ReaderStream::with_capacity(reader, CHUNK_BYTES).flat_map(move |chunk| match chunk {
        Ok(chunk) => stream::iter([chunk.into()]).left_stream(),
        Err(error) => {
            let _ = error_sender.unbounded_send(error);
            stream::pending().right_stream()
        }
    });
    (chunks, async { errors.chain(stream::pending()).fuse().select_next_some().await })
}

/// Opens the tunnel that `first_request` describes. Until the tunnel ends, the bytes from `reader` are sent into it,
/// and the bytes that come back are written to `writer`.
pub async fn run_tunnel(
    client: &ApiClient,
    first_request: TunnelRequest,
    reader: impl AsyncRead + Send + 'static,
    mut writer: impl AsyncWrite + Unpin,
) -> Result<()> {
    let (input, read_error) = read_chunks(reader);
    // The input is aborted when the output ends. Otherwise the socket would stay open for a peer that sends no more.
    let (input, input_handle) = stream::abortable(input.map(|data| TunnelRequest { data, ..TunnelRequest::default() }));
    let relay = async {
        let mut replies =
            client.check_reply(client.tasks().tunnel(stream::once(ready(first_request)).chain(input)).await)?;
        while let Some(reply) = replies.message().await.map_err(|status| client.rpc_error(status))? {
            writer.write_all(&reply.data).await?;
            if reply.finished { writer.shutdown().await } else { writer.flush().await }?;
        }
        Ok(())
    };

    let outcome = tokio::select! {
        outcome = relay => outcome,
        error = read_error => Err(error.into()),
    };
    input_handle.abort();
    outcome
}
