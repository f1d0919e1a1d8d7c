//! A replica's files, through one shell there that runs `files.sh`. Names reach it as input, never as part of a
//! command.

use russh_sftp::{
    protocol::{File, FileAttributes, StatusCode},
    server::StatusReply,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};

use tokio_util::sync::CancellationToken;

use crate::launcher::session::CHUNK_BYTES;

pub const FILE_OPERATIONS_SCRIPT: &str = include_str!("file_shell.sh");
/// Bounds the listing of a folder, at some hundred thousand names.
const MAX_REPLY_BYTES: usize = 16 << 20;

pub type SftpResult<T> = Result<T, StatusReply>;

pub struct RemoteFileShell {
    /// `None` once a request or a reply has broken off, since nobody knows where the next would start.
    pipes: Option<(DuplexStream, Box<dyn AsyncRead + Send + Unpin>)>,
    /// No file holds it, so it can end a reply.
    delimiter: String,
    /// Ends a request that the replica does not answer.
    pub closed: CancellationToken,
}

pub fn sftp_failure(why: impl Into<String>) -> StatusReply {
    StatusCode::Failure.with_message(why)
}

/// So that no program takes it for a flag.
pub fn path_as_argument(path: &str) -> String {
    if path.starts_with('/') { path.to_owned() } else { format!("./{path}") }
}

impl RemoteFileShell {
    pub fn new(to: DuplexStream, from: Box<dyn AsyncRead + Send + Unpin>, mark: String) -> Self {
        Self { pipes: Some((to, from)), delimiter: mark, closed: CancellationToken::new() }
    }

    /// Returns the output of one of the script's operations.
    pub async fn run_operation(
        &mut self,
        operation: &str,
        path: &str,
        [b, c]: [&str; 2],
        data: &[u8],
    ) -> SftpResult<Vec<u8>> {
        let words = [&self.delimiter, operation, &path_as_argument(path), b, c];
        if words.iter().any(|word| word.contains('\0')) {
            return Err(StatusCode::BadMessage.into());
        }
        let request: String = words.map(|word| word.replace('\\', r"\\").replace('\n', r"\n") + "\n").concat();
        let gone = || sftp_failure("the connection to the task's files has ended");
        let ((mut to, mut from), mark) = (self.pipes.take().ok_or_else(gone)?, self.delimiter.as_bytes());
        let (mut reply, mut is_cut) = (Vec::new(), false);
        let exchange = async {
            to.write_all(&[request.as_bytes(), data].concat()).await.ok()?;
            while !matches!(reply.as_slice(), [rest @ .., b'0' | b'1'] if rest.ends_with(mark)) {
                if reply.len() > MAX_REPLY_BYTES {
                    (reply, is_cut) = (reply.split_off(reply.len() - mark.len()), true);
                }
                reply.reserve(CHUNK_BYTES);
                from.read_buf(&mut reply).await.ok().filter(|count| *count > 0)?;
            }
            Some(())
        };
        self.closed.run_until_cancelled(exchange).await.flatten().ok_or_else(gone)?;
        self.pipes = Some((to, from));
        if is_cut {
            return Err(sftp_failure("the folder's listing is longer than the limit of 16Mi"));
        }
        let (failed, end) = (reply.ends_with(b"1"), reply.len() - mark.len() - 1);
        let output = reply[..end].windows(mark.len()).rposition(|window| window == mark).ok_or_else(gone)?;
        let errors = String::from_utf8_lossy(&reply[output + mark.len() + 1..end]).into_owned();
        reply.truncate(output);
        let says = |words: [&str; 2]| words.iter().any(|word| errors.to_lowercase().contains(word));
        // A file that goes while its folder is listed spoils nothing.
        match failed && (operation != "list" || reply.is_empty()) {
            false => Ok(reply),
            true if says(["no such file", "nonexistent"]) => Err(StatusCode::NoSuchFile.with_message(errors)),
            true if says(["denied", "not permitted"]) => Err(StatusCode::PermissionDenied.with_message(errors)),
            true => Err(sftp_failure(errors)),
        }
    }

    /// The output without its last line end.
    pub async fn run_text_operation(
        &mut self,
        operation: &str,
        path: &str,
        arguments: [&str; 2],
    ) -> SftpResult<String> {
        let output = self.run_operation(operation, path, arguments, &[]).await?;
        Ok(String::from_utf8_lossy(output.strip_suffix(b"\n").unwrap_or(&output)).into_owned())
    }

    pub async fn read_attributes(&mut self, operation: &str, path: &str) -> SftpResult<FileAttributes> {
        let line = self.run_text_operation(operation, path, ["", ""]).await?;
        parse_stat_line(&line).ok_or_else(|| sftp_failure("the image's `stat` gives an unknown format"))
    }

    pub async fn list_folder(&mut self, folder: &str) -> SftpResult<Vec<File>> {
        let listing = self.run_text_operation("list", folder, ["", ""]).await?;
        let parts: Vec<_> = listing.split('/').collect();
        Ok(parts.chunks_exact(2).filter_map(|file| Some(File::new(file[1], parse_stat_line(file[0])?))).collect())
    }
}

fn parse_stat_line(line: &str) -> Option<FileAttributes> {
    let [mode, size, uid, gid, atime, mtime, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let [uid, gid, atime, mtime] = [uid, gid, atime, mtime].map(|number| Some(number.parse().unwrap_or(0)));
    let (size, permissions) = (Some(size.parse().ok()?), Some(u32::from_str_radix(mode, 16).ok()?));
    Some(FileAttributes { size, uid, user: None, gid, group: None, permissions, atime, mtime })
}
