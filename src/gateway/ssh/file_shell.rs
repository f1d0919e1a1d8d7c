//! Operates on a replica's files through one long-running shell in the replica, which runs `file_shell.sh`.
//!
//! File names reach the script as input, and never as part of a command. A request is five lines: a random delimiter,
//! an operation, a path and two arguments. The reply is the operation's output, the delimiter, `-`, the error text, the
//! delimiter again, and `0` for success or `1` for failure.

use russh_sftp::{
    protocol::{File, FileAttributes, StatusCode},
    server::StatusReply,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};

use tokio_util::sync::CancellationToken;

use crate::launcher::session::CHUNK_BYTES;

pub const FILE_OPERATIONS_SCRIPT: &str = include_str!("file_shell.sh");
/// The limit on the size of a reply. It limits a folder's listing to a few hundred thousand names.
const MAX_REPLY_BYTES: usize = 16 << 20;

/// The result of an SFTP request. The error is the status that the client receives.
pub type SftpResult<T> = Result<T, StatusReply>;

/// The connection to a running `file_shell.sh`.
pub struct RemoteFileShell {
    /// The script's input and output. They are `None` once an exchange has broken off, because the start of the next
    /// reply is then unknown.
    pipes: Option<(DuplexStream, Box<dyn AsyncRead + Send + Unpin>)>,
    /// A random string that no file contains, so it can separate the parts of a reply.
    delimiter: String,
    /// Cancelled when the SFTP session ends, which aborts a request that the replica does not answer.
    pub closed: CancellationToken,
}

pub fn sftp_failure(message: impl Into<String>) -> StatusReply {
    StatusCode::Failure.with_message(message)
}

/// Prefixes a relative path with `./`, so that no program takes the path for a flag.
pub fn path_as_argument(path: &str) -> String {
    if path.starts_with('/') { path.to_owned() } else { format!("./{path}") }
}

impl RemoteFileShell {
    pub fn new(stdin: DuplexStream, stdout: Box<dyn AsyncRead + Send + Unpin>, delimiter: String) -> Self {
        Self { pipes: Some((stdin, stdout)), delimiter, closed: CancellationToken::new() }
    }

    /// Runs one of the script's operations and returns its output. `data` follows the request, for operations that
    /// write.
    pub async fn run_operation(
        &mut self,
        operation: &str,
        path: &str,
        [first_argument, second_argument]: [&str; 2],
        data: &[u8],
    ) -> SftpResult<Vec<u8>> {
        let words = [&self.delimiter, operation, &path_as_argument(path), first_argument, second_argument];
        if words.iter().any(|word| word.contains('\0')) {
            return Err(StatusCode::BadMessage.into());
        }
        // The script reads one word from each line, so backslashes and line feeds are escaped.
        let request: String = words.map(|word| word.replace('\\', r"\\").replace('\n', r"\n") + "\n").concat();

        let disconnected = || sftp_failure("the connection to the task's files has ended");
        let (mut stdin, mut stdout) = self.pipes.take().ok_or_else(disconnected)?;
        let delimiter = self.delimiter.as_bytes();
        let mut reply = Vec::new();
        let mut is_truncated = false;
        let exchange = async {
            stdin.write_all(&[request.as_bytes(), data].concat()).await.ok()?;
            // A reply is complete once it ends with the delimiter and the status digit.
            while !matches!(reply.as_slice(), [rest @ .., b'0' | b'1'] if rest.ends_with(delimiter)) {
                if reply.len() > MAX_REPLY_BYTES {
                    // Keep reading to the reply's end, but keep only enough bytes to recognize the end.
                    reply = reply.split_off(reply.len() - delimiter.len());
                    is_truncated = true;
                }
                reply.reserve(CHUNK_BYTES);
                stdout.read_buf(&mut reply).await.ok().filter(|count| *count > 0)?;
            }
            Some(())
        };
        self.closed.run_until_cancelled(exchange).await.flatten().ok_or_else(disconnected)?;
        self.pipes = Some((stdin, stdout));
        if is_truncated {
            return Err(sftp_failure("the folder's listing is longer than the limit of 16Mi"));
        }

        let has_failed = reply.ends_with(b"1");
        let errors_end = reply.len() - delimiter.len() - 1;
        let output_end = reply[..errors_end]
            .windows(delimiter.len())
            .rposition(|window| window == delimiter)
            .ok_or_else(disconnected)?;
        let errors = String::from_utf8_lossy(&reply[output_end + delimiter.len() + 1..errors_end]).into_owned();
        reply.truncate(output_end);

        // A listing is still good if one of the files disappeared while the folder was being listed.
        let is_partial_listing = operation == "list" && !reply.is_empty();
        if !has_failed || is_partial_listing {
            return Ok(reply);
        }
        let errors_mention = |words: [&str; 2]| words.iter().any(|word| errors.to_lowercase().contains(word));
        if errors_mention(["no such file", "nonexistent"]) {
            Err(StatusCode::NoSuchFile.with_message(errors))
        } else if errors_mention(["denied", "not permitted"]) {
            Err(StatusCode::PermissionDenied.with_message(errors))
        } else {
            Err(sftp_failure(errors))
        }
    }

    /// Runs an operation and returns its output as text, without the final line feed.
    pub async fn run_text_operation(
        &mut self,
        operation: &str,
        path: &str,
        arguments: [&str; 2],
    ) -> SftpResult<String> {
        let output = self.run_operation(operation, path, arguments, &[]).await?;
        Ok(String::from_utf8_lossy(output.strip_suffix(b"\n").unwrap_or(&output)).into_owned())
    }

    /// Returns a file's attributes. `operation` is `stat` or `lstat`.
    pub async fn read_attributes(&mut self, operation: &str, path: &str) -> SftpResult<FileAttributes> {
        let line = self.run_text_operation(operation, path, ["", ""]).await?;
        parse_stat_line(&line).ok_or_else(|| sftp_failure("the image's `stat` gives an unknown format"))
    }

    pub async fn list_folder(&mut self, folder: &str) -> SftpResult<Vec<File>> {
        let listing = self.run_text_operation("list", folder, ["", ""]).await?;
        // Slashes separate each file's attributes from its name, since no name contains a slash.
        let parts: Vec<_> = listing.split('/').collect();
        Ok(parts.chunks_exact(2).filter_map(|file| Some(File::new(file[1], parse_stat_line(file[0])?))).collect())
    }
}

/// Parses the output of `stat -c '%f %s %u %g %X %Y'`.
fn parse_stat_line(line: &str) -> Option<FileAttributes> {
    let [mode, size, uid, gid, atime, mtime, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let [uid, gid, atime, mtime] = [uid, gid, atime, mtime].map(|number| Some(number.parse().unwrap_or(0)));
    let size = Some(size.parse().ok()?);
    let permissions = Some(u32::from_str_radix(mode, 16).ok()?);
    Some(FileAttributes { size, uid, user: None, gid, group: None, permissions, atime, mtime })
}
