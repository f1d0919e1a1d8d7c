//! SFTP, which `scp` speaks too. Clients move 32 KiB at a time and each turn in the replica starts a program, so reads
//! and writes are gathered into blocks.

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
/// With its header it fits the 256 KiB that OpenSSH takes.
const MAX_READ_BYTES: usize = 255 << 10;
const FOLDER_ENTRIES_PER_REPLY: usize = 100;
const MAX_BUFFERED_FOLDER_ENTRIES: usize = 100_000;
const MAX_HANDLES: usize = 1024;
const POSIX_RENAME: &str = "posix-rename@openssh.com";
const OWNER_READS_AND_WRITES: u32 = 0o600;

/// Ends when `requests` do.
pub async fn serve_sftp(files: RemoteFileShell, mut requests: SessionInputStream) -> SessionOutputStream {
    let (ours, theirs) = tokio::io::duplex(4 * CHUNK_BYTES);
    let ((written, read), closing) = (Default::default(), files.closed.clone().drop_guard());
    russh_sftp::server::run(
        theirs,
        SftpSession {
            file_shell: files,
            handles: HashMap::new(),
            last_handle_number: 0,
            write_buffer: written,
            read_ahead_buffer: read,
        },
    )
    .await;
    let (from, mut to) = tokio::io::split(ours);
    let feed = async move {
        while let Some(inflow) = requests.next().await {
            if let SessionInput::Data(data) = inflow {
                to.write_all(&data).await?;
            }
        }
        to.shutdown().await
    };
    let replies = ReaderStream::with_capacity(from, CHUNK_BYTES).map_ok(SessionOutput::Data).err_into();
    with_input_task(feed, replies.chain(stream::iter([Ok(SessionOutput::Exit(0))])).inspect(move |_| _ = &closing))
}

/// A handle stands for a path: the replica holds nothing open.
#[derive(Default)]
struct SftpOpenFile {
    path: String,
    is_append: bool,
    /// For a new file that its owner is not to write to.
    mode_on_close: Option<u32>,
    /// Of a write that was gathered. Each later write and the close tell it.
    deferred_write_error: Option<StatusReply>,
    /// A folder's, that are not yet told.
    unsent_entries: Vec<File>,
}

#[derive(Default)]
struct SftpBuffer {
    handle: String,
    offset: u64,
    data: Vec<u8>,
}

struct SftpSession {
    file_shell: RemoteFileShell,
    handles: HashMap<String, SftpOpenFile>,
    last_handle_number: u64,
    /// Not yet in the replica.
    write_buffer: SftpBuffer,
    /// Ahead of the client.
    read_ahead_buffer: SftpBuffer,
}

fn ok_status(id: u32) -> Status {
    Status { id, status_code: StatusCode::Ok, error_message: "Ok".into(), language_tag: "en".into() }
}

impl SftpSession {
    fn lookup_handle(&mut self, handle: &str) -> SftpResult<&mut SftpOpenFile> {
        self.handles.get_mut(handle).ok_or_else(|| sftp_failure("there is no such handle"))
    }

    fn register_handle(&mut self, id: u32, open: SftpOpenFile) -> SftpResult<Handle> {
        if self.handles.len() >= MAX_HANDLES {
            return Err(sftp_failure(format!("the limit of {MAX_HANDLES} open files is reached")));
        }
        self.last_handle_number += 1;
        self.handles.insert(self.last_handle_number.to_string(), open);
        Ok(Handle { id, handle: self.last_handle_number.to_string() })
    }

    /// The files, with all that was written in them and nothing read ahead.
    async fn flushed_shell(&mut self) -> &mut RemoteFileShell {
        let (SftpBuffer { handle, offset, data }, _) =
            (take(&mut self.write_buffer), take(&mut self.read_ahead_buffer));
        if let Some(open) =
            self.handles.get_mut(&handle).filter(|open| !data.is_empty() && open.deferred_write_error.is_none())
        {
            let (operation, numbers) = (if open.is_append { "append" } else { "write" }, [offset, data.len() as u64]);
            let [offset, length] = numbers.map(|number| number.to_string());
            open.deferred_write_error =
                self.file_shell.run_operation(operation, &open.path, [&offset, &length], &data).await.err();
        }
        &mut self.file_shell
    }

    async fn run_status_operation(
        &mut self,
        id: u32,
        operation: &str,
        path: &str,
        arguments: [&str; 2],
    ) -> SftpResult<Status> {
        self.flushed_shell().await.run_text_operation(operation, path, arguments).await.map(|_| ok_status(id))
    }

    async fn run_path_query(&mut self, id: u32, operation: &str, path: &str) -> SftpResult<Name> {
        Ok(Name {
            id,
            files: vec![File::dummy(self.flushed_shell().await.run_text_operation(operation, path, ["", ""]).await?)],
        })
    }

    async fn move_file(&mut self, id: u32, operation: &str, from: &str, to: String) -> SftpResult<Status> {
        let status = self.run_status_operation(id, operation, from, [&path_as_argument(&to), ""]).await?;
        self.handles.values_mut().filter(|open| open.path == from).for_each(|open| open.path.clone_from(&to));
        Ok(status)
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

    async fn open(&mut self, id: u32, path: String, flags: OpenFlags, wanted: FileAttributes) -> SftpResult<Handle> {
        let letters =
            [(OpenFlags::WRITE, 'w'), (OpenFlags::CREATE, 'c'), (OpenFlags::TRUNCATE, 't'), (OpenFlags::EXCLUDE, 'x')];
        let letters: String =
            letters.iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, letter)| letter).collect();
        let mode = (wanted.permissions.unwrap_or(0o666) & 0o7777).to_string();
        let mode =
            self.flushed_shell().await.run_text_operation("open", &path, [&letters, &mode]).await?.parse::<u32>().ok();
        let last_mode = mode.filter(|mode| mode & OWNER_READS_AND_WRITES != OWNER_READS_AND_WRITES);
        self.register_handle(
            id,
            SftpOpenFile {
                path,
                is_append: flags.contains(OpenFlags::APPEND),
                mode_on_close: last_mode,
                ..SftpOpenFile::default()
            },
        )
    }

    async fn close(&mut self, id: u32, handle: String) -> SftpResult<Status> {
        self.flushed_shell().await;
        let SftpOpenFile { path, mode_on_close: last_mode, deferred_write_error: failure, .. } =
            take(self.lookup_handle(&handle)?);
        self.handles.remove(&handle);
        match (failure, last_mode) {
            (Some(failure), _) => Err(failure),
            (None, Some(mode)) => self.run_status_operation(id, "chmod", &path, [&mode.to_string(), ""]).await,
            (None, None) => Ok(ok_status(id)),
        }
    }

    async fn read(&mut self, id: u32, handle: String, offset: u64, length: u32) -> SftpResult<Data> {
        let (SftpBuffer { offset: start, data, .. }, length) =
            (&self.read_ahead_buffer, MAX_READ_BYTES.min(length as usize));
        // A short block ends with the file, so a read past it needs no turn of its own. Any other must be read whole,
        // since clients take a short read for the end.
        let fits = |skipped| data.len() < BLOCK_BYTES || skipped <= (BLOCK_BYTES - length) as u64;
        let is_near = offset.checked_sub(*start).is_some_and(fits);
        if self.read_ahead_buffer.handle != handle || !is_near {
            let (path, [from, count]) =
                (self.lookup_handle(&handle)?.path.clone(), [offset, BLOCK_BYTES as u64].map(|it| it.to_string()));
            let data = self.flushed_shell().await.run_operation("read", &path, [&from, &count], &[]).await?;
            self.read_ahead_buffer = SftpBuffer { handle, offset, data };
        }
        match self
            .read_ahead_buffer
            .data
            .get(usize::try_from(offset - self.read_ahead_buffer.offset).unwrap_or(usize::MAX)..)
        {
            None | Some([]) => Err(StatusCode::Eof.into()),
            Some(rest) => Ok(Data { id, data: rest[..rest.len().min(length)].to_vec() }),
        }
    }

    async fn write(&mut self, id: u32, handle: String, offset: u64, data: Vec<u8>) -> SftpResult<Status> {
        let SftpBuffer { offset: start, data: gathered, .. } = &self.write_buffer;
        let follows = self.write_buffer.handle == handle && start.checked_add(gathered.len() as u64) == Some(offset);
        if !follows || gathered.len() >= BLOCK_BYTES {
            self.flushed_shell().await;
            self.write_buffer = SftpBuffer { handle: handle.clone(), offset, data: Vec::new() };
        }
        self.lookup_handle(&handle)?.deferred_write_error.clone().map_or(Ok(()), Err)?;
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

    async fn setstat(&mut self, id: u32, path: String, wanted: FileAttributes) -> SftpResult<Status> {
        let FileAttributes { size, uid, gid, permissions, mtime, .. } = wanted;
        let changes = [
            ("truncate", size, 0),
            ("chown", uid.map(u64::from), gid.unwrap_or(0)),
            ("touch", mtime.map(u64::from), 0),
            ("chmod", permissions.map(|mode| (mode & 0o7777).into()), 0),
        ];
        for (operation, first, second) in changes {
            if let Some(first) = first {
                self.run_status_operation(id, operation, &path, [&first.to_string(), &second.to_string()]).await?;
            }
        }
        Ok(ok_status(id))
    }

    async fn fsetstat(&mut self, id: u32, handle: String, wanted: FileAttributes) -> SftpResult<Status> {
        self.flushed_shell().await;
        let open = self.lookup_handle(&handle)?;
        // `scp` sets the size that it believes to have written, which would fill what is missing with zeros.
        open.deferred_write_error.clone().map_or(Ok(()), Err)?;
        open.mode_on_close.take_if(|_| wanted.permissions.is_some());
        let path = open.path.clone();
        self.setstat(id, path, wanted).await
    }

    async fn opendir(&mut self, id: u32, path: String) -> SftpResult<Handle> {
        if self.handles.values().map(|open| open.unsent_entries.len()).sum::<usize>() > MAX_BUFFERED_FOLDER_ENTRIES {
            return Err(sftp_failure("too many large folders are open; read or close some"));
        }
        let names = self.flushed_shell().await.list_folder(&path).await?;
        self.register_handle(id, SftpOpenFile { path, unsent_entries: names, ..SftpOpenFile::default() })
    }

    async fn readdir(&mut self, id: u32, handle: String) -> SftpResult<Name> {
        let names = &mut self.lookup_handle(&handle)?.unsent_entries;
        let files = names.split_off(names.len().saturating_sub(FOLDER_ENTRIES_PER_REPLY));
        if names.is_empty() {
            names.shrink_to_fit();
        }
        if files.is_empty() { Err(StatusCode::Eof.into()) } else { Ok(Name { id, files }) }
    }

    async fn remove(&mut self, id: u32, path: String) -> SftpResult<Status> {
        self.run_status_operation(id, "remove", &path, ["", ""]).await
    }

    async fn mkdir(&mut self, id: u32, path: String, wanted: FileAttributes) -> SftpResult<Status> {
        self.run_status_operation(id, "mkdir", &path, [&(wanted.permissions.unwrap_or(0o777) & 0o7777).to_string(), ""])
            .await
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

    /// OpenSSH sends the two in the other order than the standard has them, and all clients follow it.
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
