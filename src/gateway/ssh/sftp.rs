//! Serves SFTP, which current versions of `scp` use too. The file operations run in a `RemoteFileShell`, which is a
//! long-running shell in the task's replica.
//!
//! Clients move 32 KiB at a time, and each operation starts a program in the replica. So reads and writes are batched
//! into blocks of `BLOCK_BYTES`.

use std::{collections::HashMap, mem::take};

use futures::{StreamExt, TryStreamExt, stream};

use russh_sftp::{
    protocol::{Attrs, Data, File, FileAttributes, Handle, Name, OpenFlags, Packet, Status, StatusCode, Version},
    server::{Handler, StatusReply},
};

use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::file_shell::{RemoteFileShell, SftpResult, path_as_argument, sftp_failure};
use crate::launcher::session::{
    CHUNK_BYTES, SessionInput, SessionInputStream, SessionOutput, SessionOutputStream, with_input_task,
};

const BLOCK_BYTES: usize = 2 << 20;
/// The limit on the data in one reply to a read. With its header, the reply then fits the 256 KiB that OpenSSH accepts.
const MAX_READ_BYTES: usize = 255 << 10;
const FOLDER_ENTRIES_PER_REPLY: usize = 100;
const MAX_BUFFERED_FOLDER_ENTRIES: usize = 100_000;
const MAX_HANDLES: usize = 1024;
const POSIX_RENAME: &str = "posix-rename@openssh.com";
const OWNER_READS_AND_WRITES: u32 = 0o600;

/// Serves one SFTP session, which ends when `requests` ends.
pub async fn serve_sftp(file_shell: RemoteFileShell, mut requests: SessionInputStream) -> SessionOutputStream {
    let (client_end, server_end) = tokio::io::duplex(4 * CHUNK_BYTES);
    let close_guard = file_shell.closed.clone().drop_guard();
    let session = SftpSession {
        file_shell,
        handles: HashMap::new(),
        last_handle_number: 0,
        write_buffer: SftpBuffer::default(),
        read_ahead_buffer: SftpBuffer::default(),
    };
    russh_sftp::server::run(server_end, session).await;

    let (from_server, mut to_server) = tokio::io::split(client_end);
    let forward_requests = async move {
        while let Some(input) = requests.next().await {
            if let SessionInput::Data(data) = input {
                to_server.write_all(&data).await?;
            }
        }
        to_server.shutdown().await
    };
    let replies = ReaderStream::with_capacity(from_server, CHUNK_BYTES).map_ok(SessionOutput::Data).err_into();
    // The stream owns the guard, so dropping the stream closes the file shell.
    with_input_task(
        forward_requests,
        replies.chain(stream::iter([Ok(SessionOutput::Exit(0))])).inspect(move |_| _ = &close_guard),
    )
}

/// The file or folder that an SFTP handle stands for. The handle keeps only its path: nothing is held open in the
/// replica.
#[derive(Default)]
struct SftpOpenFile {
    path: String,
    is_append: bool,
    /// The mode that a new file gets when it is closed, if that mode would not let the owner both read and write.
    /// Setting such a mode at once could make the writes fail.
    mode_on_close: Option<u32>,
    /// The error of a buffered write. Every later write reports it, and so does the close.
    deferred_write_error: Option<StatusReply>,
    /// The entries of a folder that have not been sent to the client yet.
    unsent_entries: Vec<File>,
}

/// A contiguous part of the file behind `handle`.
#[derive(Default)]
struct SftpBuffer {
    handle: String,
    offset: u64,
    data: Vec<u8>,
}

/// The state of one SFTP session.
struct SftpSession {
    file_shell: RemoteFileShell,
    handles: HashMap<String, SftpOpenFile>,
    last_handle_number: u64,
    /// Data that the client has written, and that has not been sent to the replica yet.
    write_buffer: SftpBuffer,
    /// The block that was last read from the replica, which serves the client's next reads.
    read_ahead_buffer: SftpBuffer,
}

fn ok_status(id: u32) -> Status {
    Status { id, status_code: StatusCode::Ok, error_message: "Ok".into(), language_tag: "en".into() }
}

impl SftpSession {
    fn lookup_handle(&mut self, handle: &str) -> SftpResult<&mut SftpOpenFile> {
        self.handles.get_mut(handle).ok_or_else(|| sftp_failure("there is no such handle"))
    }

    /// Gives `file` a new handle, and returns the reply to the request with this `id`.
    fn register_handle(&mut self, id: u32, file: SftpOpenFile) -> SftpResult<Handle> {
        if self.handles.len() >= MAX_HANDLES {
            return Err(sftp_failure(format!("the limit of {MAX_HANDLES} open files is reached")));
        }
        self.last_handle_number += 1;
        self.handles.insert(self.last_handle_number.to_string(), file);
        Ok(Handle { id, handle: self.last_handle_number.to_string() })
    }

    /// Writes out the buffered data, discards the read-ahead block, and returns the shell.
    async fn flushed_shell(&mut self) -> &mut RemoteFileShell {
        let SftpBuffer { handle, offset, data } = take(&mut self.write_buffer);
        self.read_ahead_buffer = SftpBuffer::default();
        if let Some(file) = self.handles.get_mut(&handle)
            && !data.is_empty()
            && file.deferred_write_error.is_none()
        {
            let operation = if file.is_append { "append" } else { "write" };
            let offset = offset.to_string();
            let length = data.len().to_string();
            file.deferred_write_error =
                self.file_shell.run_operation(operation, &file.path, [&offset, &length], &data).await.err();
        }
        &mut self.file_shell
    }

    /// Runs an operation whose reply says only whether it succeeded.
    async fn run_status_operation(
        &mut self,
        id: u32,
        operation: &str,
        path: &str,
        arguments: [&str; 2],
    ) -> SftpResult<Status> {
        self.flushed_shell().await.run_text_operation(operation, path, arguments).await.map(|_| ok_status(id))
    }

    /// Runs an operation whose output is a path.
    async fn run_path_query(&mut self, id: u32, operation: &str, path: &str) -> SftpResult<Name> {
        let resolved = self.flushed_shell().await.run_text_operation(operation, path, ["", ""]).await?;
        Ok(Name { id, files: vec![File::dummy(resolved)] })
    }

    /// Moves a file or a folder, and points the open handles of whatever has moved at the new paths.
    async fn move_file(&mut self, id: u32, operation: &str, from: &str, to: String) -> SftpResult<Status> {
        let status = self.run_status_operation(id, operation, from, [&path_as_argument(&to), ""]).await?;
        for file in self.handles.values_mut() {
            file.path = path_after_move(&file.path, from, &to);
        }
        Ok(status)
    }
}

/// Returns where the file at `path` is after the file or folder `from` has been moved to `to`.
fn path_after_move(path: &str, from: &str, to: &str) -> String {
    match path.strip_prefix(from.trim_end_matches('/')) {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{}{rest}", to.trim_end_matches('/')),
        _ => path.to_owned(),
    }
}

impl Handler for SftpSession {
    type Error = StatusReply;

    fn unimplemented(&self) -> StatusReply {
        StatusCode::OpUnsupported.into()
    }

    async fn init(&mut self, _: u32, _: HashMap<String, String>) -> SftpResult<Version> {
        Ok(Version { extensions: [(POSIX_RENAME.into(), "1".into())].into(), ..Version::new() })
    }

    async fn open(
        &mut self,
        id: u32,
        path: String,
        flags: OpenFlags,
        attributes: FileAttributes,
    ) -> SftpResult<Handle> {
        let letter_by_flag =
            [(OpenFlags::WRITE, 'w'), (OpenFlags::CREATE, 'c'), (OpenFlags::TRUNCATE, 't'), (OpenFlags::EXCLUDE, 'x')];
        let letters: String =
            letter_by_flag.iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, letter)| letter).collect();
        let requested_mode = (attributes.permissions.unwrap_or(0o666) & 0o7777).to_string();
        let output = self.flushed_shell().await.run_text_operation("open", &path, [&letters, &requested_mode]).await?;

        // The script prints a mode only if it has created the file.
        let new_file_mode = output.parse::<u32>().ok();
        let mode_on_close = new_file_mode.filter(|mode| mode & OWNER_READS_AND_WRITES != OWNER_READS_AND_WRITES);
        let is_append = flags.contains(OpenFlags::APPEND);
        self.register_handle(id, SftpOpenFile { path, is_append, mode_on_close, ..SftpOpenFile::default() })
    }

    async fn close(&mut self, id: u32, handle: String) -> SftpResult<Status> {
        self.flushed_shell().await;
        let SftpOpenFile { path, mode_on_close, deferred_write_error, .. } = take(self.lookup_handle(&handle)?);
        self.handles.remove(&handle);
        match (deferred_write_error, mode_on_close) {
            (Some(deferred_write_error), _) => Err(deferred_write_error),
            (None, Some(mode)) => self.run_status_operation(id, "chmod", &path, [&mode.to_string(), ""]).await,
            (None, None) => Ok(ok_status(id)),
        }
    }

    async fn read(&mut self, id: u32, handle: String, offset: u64, length: u32) -> SftpResult<Data> {
        let length = MAX_READ_BYTES.min(length as usize);
        let SftpBuffer { offset: start, data, .. } = &self.read_ahead_buffer;
        // A short block reaches the end of the file, so it answers any read from its start on. A full block must
        // contain the whole read, because clients take a short read for the end of the file.
        let block_answers_read = |skipped| data.len() < BLOCK_BYTES || skipped <= (BLOCK_BYTES - length) as u64;
        let is_buffered = offset.checked_sub(*start).is_some_and(block_answers_read);
        if self.read_ahead_buffer.handle != handle || !is_buffered {
            let path = self.lookup_handle(&handle)?.path.clone();
            let from = offset.to_string();
            let count = BLOCK_BYTES.to_string();
            let data = self.flushed_shell().await.run_operation("read", &path, [&from, &count], &[]).await?;
            self.read_ahead_buffer = SftpBuffer { handle, offset, data };
        }

        let offset_in_block = usize::try_from(offset - self.read_ahead_buffer.offset).unwrap_or(usize::MAX);
        match self.read_ahead_buffer.data.get(offset_in_block..) {
            None | Some([]) => Err(StatusCode::Eof.into()),
            Some(rest) => Ok(Data { id, data: rest[..rest.len().min(length)].to_vec() }),
        }
    }

    async fn write(&mut self, id: u32, handle: String, offset: u64, data: Vec<u8>) -> SftpResult<Status> {
        let SftpBuffer { offset: start, data: buffered, .. } = &self.write_buffer;
        let is_contiguous =
            self.write_buffer.handle == handle && start.checked_add(buffered.len() as u64) == Some(offset);
        if !is_contiguous || buffered.len() >= BLOCK_BYTES {
            self.flushed_shell().await;
            self.write_buffer = SftpBuffer { handle: handle.clone(), offset, data: Vec::new() };
        }
        if let Some(error) = &self.lookup_handle(&handle)?.deferred_write_error {
            return Err(error.clone());
        }
        self.write_buffer.data.extend(data);
        Ok(ok_status(id))
    }

    async fn stat(&mut self, id: u32, path: String) -> SftpResult<Attrs> {
        Ok(Attrs { id, attrs: self.flushed_shell().await.read_attributes("stat", &path).await? })
    }

    async fn lstat(&mut self, id: u32, path: String) -> SftpResult<Attrs> {
        Ok(Attrs { id, attrs: self.flushed_shell().await.read_attributes("lstat", &path).await? })
    }

    async fn fstat(&mut self, id: u32, handle: String) -> SftpResult<Attrs> {
        let path = self.lookup_handle(&handle)?.path.clone();
        self.stat(id, path).await
    }

    async fn setstat(&mut self, id: u32, path: String, attributes: FileAttributes) -> SftpResult<Status> {
        let FileAttributes { size, uid, gid, permissions, mtime, .. } = attributes;
        // Each change is an operation, its value if the client has set one, and a group id that only `chown` reads.
        let changes = [
            ("truncate", size, 0),
            ("chown", uid.map(u64::from), gid.unwrap_or(0)),
            ("touch", mtime.map(u64::from), 0),
            ("chmod", permissions.map(|mode| (mode & 0o7777).into()), 0),
        ];
        for (operation, value, group_id) in changes {
            if let Some(value) = value {
                self.run_status_operation(id, operation, &path, [&value.to_string(), &group_id.to_string()]).await?;
            }
        }
        Ok(ok_status(id))
    }

    async fn fsetstat(&mut self, id: u32, handle: String, attributes: FileAttributes) -> SftpResult<Status> {
        self.flushed_shell().await;
        let file = self.lookup_handle(&handle)?;
        // `scp` sets the size that it believes it has written. After a failed write, setting that size would pad the
        // file with zeros in place of the lost data.
        if let Some(error) = &file.deferred_write_error {
            return Err(error.clone());
        }
        if attributes.permissions.is_some() {
            file.mode_on_close = None;
        }
        let path = file.path.clone();
        self.setstat(id, path, attributes).await
    }

    async fn opendir(&mut self, id: u32, path: String) -> SftpResult<Handle> {
        if self.handles.values().map(|file| file.unsent_entries.len()).sum::<usize>() > MAX_BUFFERED_FOLDER_ENTRIES {
            return Err(sftp_failure("too many large folders are open; read or close some"));
        }
        let entries = self.flushed_shell().await.list_folder(&path).await?;
        self.register_handle(id, SftpOpenFile { path, unsent_entries: entries, ..SftpOpenFile::default() })
    }

    async fn readdir(&mut self, id: u32, handle: String) -> SftpResult<Name> {
        let entries = &mut self.lookup_handle(&handle)?.unsent_entries;
        let files = entries.split_off(entries.len().saturating_sub(FOLDER_ENTRIES_PER_REPLY));
        if entries.is_empty() {
            entries.shrink_to_fit();
        }
        if files.is_empty() { Err(StatusCode::Eof.into()) } else { Ok(Name { id, files }) }
    }

    async fn remove(&mut self, id: u32, path: String) -> SftpResult<Status> {
        self.run_status_operation(id, "remove", &path, ["", ""]).await
    }

    async fn mkdir(&mut self, id: u32, path: String, attributes: FileAttributes) -> SftpResult<Status> {
        let mode = (attributes.permissions.unwrap_or(0o777) & 0o7777).to_string();
        self.run_status_operation(id, "mkdir", &path, [&mode, ""]).await
    }

    async fn rmdir(&mut self, id: u32, path: String) -> SftpResult<Status> {
        self.run_status_operation(id, "rmdir", &path, ["", ""]).await
    }

    async fn realpath(&mut self, id: u32, path: String) -> SftpResult<Name> {
        self.run_path_query(id, "realpath", &path).await
    }

    async fn readlink(&mut self, id: u32, path: String) -> SftpResult<Name> {
        self.run_path_query(id, "readlink", &path).await
    }

    async fn rename(&mut self, id: u32, from: String, to: String) -> SftpResult<Status> {
        self.move_file(id, "rename", &from, to).await
    }

    /// Creates a link at `path`. OpenSSH sends the two paths in the reverse of the standard's order, and all clients
    /// follow OpenSSH.
    async fn symlink(&mut self, id: u32, target: String, path: String) -> SftpResult<Status> {
        self.run_status_operation(id, "symlink", &path, [&target, ""]).await
    }

    async fn extended(&mut self, id: u32, request: String, data: Vec<u8>) -> SftpResult<Packet> {
        match (request.as_str(), russh_sftp::de::from_bytes::<(String, String)>(&mut data.into())) {
            (POSIX_RENAME, Ok((from, to))) => self.move_file(id, "replace", &from, to).await.map(Packet::Status),
            _ => Err(self.unimplemented()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::path_after_move;

    #[test]
    fn an_open_file_moves_with_itself_or_with_a_folder_above_it() {
        for (path, from, to, expected) in [
            ("/job/a", "/job/a", "/job/b", "/job/b"),
            ("/job/runs/1/log", "/job/runs", "/job/old", "/job/old/1/log"),
            ("runs/log", "runs/", "old/", "old/log"),
            ("/job/runs-2/log", "/job/runs", "/job/old", "/job/runs-2/log"),
        ] {
            assert_eq!(path_after_move(path, from, to), expected);
        }
    }
}
