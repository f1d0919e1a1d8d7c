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

use super::files::{Answer, Files, failure, place};
use crate::launcher::session::{CHUNK_BYTES, Inflow, Inflows, Outflow, Outflows, with_feed};

const BLOCK_BYTES: usize = 2 << 20;
/// With its header it fits the 256 KiB that OpenSSH takes.
const MAX_READ_BYTES: usize = 255 << 10;
const NAMES_PER_REPLY: usize = 100;
const MAX_HELD_NAMES: usize = 100_000;
const MAX_HANDLES: usize = 1024;
const POSIX_RENAME: &str = "posix-rename@openssh.com";
const OWNER_READS_AND_WRITES: u32 = 0o600;

/// Ends when `requests` do.
pub async fn serve(files: Files, mut requests: Inflows) -> Outflows {
    let (ours, theirs) = tokio::io::duplex(4 * CHUNK_BYTES);
    let ((written, read), closing) = (Default::default(), files.closed.clone().drop_guard());
    russh_sftp::server::run(theirs, Sftp { files, handles: HashMap::new(), opened: 0, written, read }).await;
    let (from, mut to) = tokio::io::split(ours);
    let feed = async move {
        while let Some(inflow) = requests.next().await {
            if let Inflow::Data(data) = inflow {
                to.write_all(&data).await?;
            }
        }
        to.shutdown().await
    };
    let replies = ReaderStream::with_capacity(from, CHUNK_BYTES).map_ok(Outflow::Data).err_into();
    with_feed(feed, replies.chain(stream::iter([Ok(Outflow::Exit(0))])).inspect(move |_| _ = &closing))
}

/// A handle stands for a path: the replica holds nothing open.
#[derive(Default)]
struct Open {
    path: String,
    appends: bool,
    /// For a new file that its owner is not to write to.
    last_mode: Option<u32>,
    /// Of a write that was gathered. Each later write and the close tell it.
    failure: Option<StatusReply>,
    /// A folder's, that are not yet told.
    names: Vec<File>,
}

#[derive(Default)]
struct Block {
    handle: String,
    offset: u64,
    data: Vec<u8>,
}

struct Sftp {
    files: Files,
    handles: HashMap<String, Open>,
    opened: u64,
    /// Not yet in the replica.
    written: Block,
    /// Ahead of the client.
    read: Block,
}

fn done(id: u32) -> Status {
    Status { id, status_code: StatusCode::Ok, error_message: "Ok".into(), language_tag: "en".into() }
}

impl Sftp {
    fn open_as(&mut self, handle: &str) -> Answer<&mut Open> {
        self.handles.get_mut(handle).ok_or_else(|| failure("there is no such handle"))
    }

    fn add(&mut self, id: u32, open: Open) -> Answer<Handle> {
        if self.handles.len() >= MAX_HANDLES {
            return Err(failure(format!("the limit of {MAX_HANDLES} open files is reached")));
        }
        self.opened += 1;
        self.handles.insert(self.opened.to_string(), open);
        Ok(Handle { id, handle: self.opened.to_string() })
    }

    /// The files, with all that was written in them and nothing read ahead.
    async fn settled(&mut self) -> &mut Files {
        let (Block { handle, offset, data }, _) = (take(&mut self.written), take(&mut self.read));
        if let Some(open) = self.handles.get_mut(&handle).filter(|open| !data.is_empty() && open.failure.is_none()) {
            let (operation, numbers) = (if open.appends { "append" } else { "write" }, [offset, data.len() as u64]);
            let [offset, length] = numbers.map(|number| number.to_string());
            open.failure = self.files.ask(operation, &open.path, [&offset, &length], &data).await.err();
        }
        &mut self.files
    }

    async fn change(&mut self, id: u32, operation: &str, path: &str, arguments: [&str; 2]) -> Answer<Status> {
        self.settled().await.text(operation, path, arguments).await.map(|_| done(id))
    }

    async fn name(&mut self, id: u32, operation: &str, path: &str) -> Answer<Name> {
        Ok(Name { id, files: vec![File::dummy(self.settled().await.text(operation, path, ["", ""]).await?)] })
    }

    async fn move_file(&mut self, id: u32, operation: &str, from: &str, to: String) -> Answer<Status> {
        let status = self.change(id, operation, from, [&place(&to), ""]).await?;
        self.handles.values_mut().filter(|open| open.path == from).for_each(|open| open.path.clone_from(&to));
        Ok(status)
    }
}

impl Handler for Sftp {
    type Error = StatusReply;

    fn unimplemented(&self) -> StatusReply {
        StatusCode::OpUnsupported.into()
    }

    async fn init(&mut self, _: u32, _: HashMap<String, String>) -> Answer<Version> {
        Ok(Version { extensions: [(POSIX_RENAME.into(), "1".into())].into(), ..Version::new() })
    }

    async fn open(&mut self, id: u32, path: String, flags: OpenFlags, wanted: FileAttributes) -> Answer<Handle> {
        let letters =
            [(OpenFlags::WRITE, 'w'), (OpenFlags::CREATE, 'c'), (OpenFlags::TRUNCATE, 't'), (OpenFlags::EXCLUDE, 'x')];
        let letters: String =
            letters.iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, letter)| letter).collect();
        let mode = (wanted.permissions.unwrap_or(0o666) & 0o7777).to_string();
        let mode = self.settled().await.text("open", &path, [&letters, &mode]).await?.parse::<u32>().ok();
        let last_mode = mode.filter(|mode| mode & OWNER_READS_AND_WRITES != OWNER_READS_AND_WRITES);
        self.add(id, Open { path, appends: flags.contains(OpenFlags::APPEND), last_mode, ..Open::default() })
    }

    async fn close(&mut self, id: u32, handle: String) -> Answer<Status> {
        self.settled().await;
        let Open { path, last_mode, failure, .. } = take(self.open_as(&handle)?);
        self.handles.remove(&handle);
        match (failure, last_mode) {
            (Some(failure), _) => Err(failure),
            (None, Some(mode)) => self.change(id, "chmod", &path, [&mode.to_string(), ""]).await,
            (None, None) => Ok(done(id)),
        }
    }

    async fn read(&mut self, id: u32, handle: String, offset: u64, length: u32) -> Answer<Data> {
        let (Block { offset: start, data, .. }, length) = (&self.read, MAX_READ_BYTES.min(length as usize));
        // A short block ends with the file, so a read past it needs no turn of its own. Any other must be read whole,
        // since clients take a short read for the end.
        let fits = |skipped| data.len() < BLOCK_BYTES || skipped <= (BLOCK_BYTES - length) as u64;
        let is_near = offset.checked_sub(*start).is_some_and(fits);
        if self.read.handle != handle || !is_near {
            let (path, [from, count]) =
                (self.open_as(&handle)?.path.clone(), [offset, BLOCK_BYTES as u64].map(|it| it.to_string()));
            let data = self.settled().await.ask("read", &path, [&from, &count], &[]).await?;
            self.read = Block { handle, offset, data };
        }
        match self.read.data.get(usize::try_from(offset - self.read.offset).unwrap_or(usize::MAX)..) {
            None | Some([]) => Err(StatusCode::Eof.into()),
            Some(rest) => Ok(Data { id, data: rest[..rest.len().min(length)].to_vec() }),
        }
    }

    async fn write(&mut self, id: u32, handle: String, offset: u64, data: Vec<u8>) -> Answer<Status> {
        let Block { offset: start, data: gathered, .. } = &self.written;
        let follows = self.written.handle == handle && start.checked_add(gathered.len() as u64) == Some(offset);
        if !follows || gathered.len() >= BLOCK_BYTES {
            self.settled().await;
            self.written = Block { handle: handle.clone(), offset, data: Vec::new() };
        }
        self.open_as(&handle)?.failure.clone().map_or(Ok(()), Err)?;
        self.written.data.extend(data);
        Ok(done(id))
    }

    async fn stat(&mut self, id: u32, path: String) -> Answer<Attrs> {
        Ok(Attrs { id, attrs: self.settled().await.attributes("stat", &path).await? })
    }

    async fn lstat(&mut self, id: u32, path: String) -> Answer<Attrs> {
        Ok(Attrs { id, attrs: self.settled().await.attributes("lstat", &path).await? })
    }

    async fn fstat(&mut self, id: u32, handle: String) -> Answer<Attrs> {
        let path = self.open_as(&handle)?.path.clone();
        self.stat(id, path).await
    }

    async fn setstat(&mut self, id: u32, path: String, wanted: FileAttributes) -> Answer<Status> {
        let FileAttributes { size, uid, gid, permissions, mtime, .. } = wanted;
        let changes = [
            ("truncate", size, 0),
            ("chown", uid.map(u64::from), gid.unwrap_or(0)),
            ("touch", mtime.map(u64::from), 0),
            ("chmod", permissions.map(|mode| (mode & 0o7777).into()), 0),
        ];
        for (operation, first, second) in changes {
            if let Some(first) = first {
                self.change(id, operation, &path, [&first.to_string(), &second.to_string()]).await?;
            }
        }
        Ok(done(id))
    }

    async fn fsetstat(&mut self, id: u32, handle: String, wanted: FileAttributes) -> Answer<Status> {
        self.settled().await;
        let open = self.open_as(&handle)?;
        // `scp` sets the size that it believes to have written, which would fill what is missing with zeros.
        open.failure.clone().map_or(Ok(()), Err)?;
        open.last_mode.take_if(|_| wanted.permissions.is_some());
        let path = open.path.clone();
        self.setstat(id, path, wanted).await
    }

    async fn opendir(&mut self, id: u32, path: String) -> Answer<Handle> {
        if self.handles.values().map(|open| open.names.len()).sum::<usize>() > MAX_HELD_NAMES {
            return Err(failure("too many large folders are open; read or close some"));
        }
        let names = self.settled().await.list(&path).await?;
        self.add(id, Open { path, names, ..Open::default() })
    }

    async fn readdir(&mut self, id: u32, handle: String) -> Answer<Name> {
        let names = &mut self.open_as(&handle)?.names;
        let files = names.split_off(names.len().saturating_sub(NAMES_PER_REPLY));
        if names.is_empty() {
            names.shrink_to_fit();
        }
        if files.is_empty() { Err(StatusCode::Eof.into()) } else { Ok(Name { id, files }) }
    }

    async fn remove(&mut self, id: u32, path: String) -> Answer<Status> {
        self.change(id, "remove", &path, ["", ""]).await
    }

    async fn mkdir(&mut self, id: u32, path: String, wanted: FileAttributes) -> Answer<Status> {
        self.change(id, "mkdir", &path, [&(wanted.permissions.unwrap_or(0o777) & 0o7777).to_string(), ""]).await
    }

    async fn rmdir(&mut self, id: u32, path: String) -> Answer<Status> {
        self.change(id, "rmdir", &path, ["", ""]).await
    }

    async fn realpath(&mut self, id: u32, path: String) -> Answer<Name> {
        self.name(id, "realpath", &path).await
    }

    async fn readlink(&mut self, id: u32, path: String) -> Answer<Name> {
        self.name(id, "readlink", &path).await
    }

    async fn rename(&mut self, id: u32, from: String, to: String) -> Answer<Status> {
        self.move_file(id, "rename", &from, to).await
    }

    /// OpenSSH sends the two in the other order than the standard has them, and all clients follow it.
    async fn symlink(&mut self, id: u32, target: String, path: String) -> Answer<Status> {
        self.change(id, "symlink", &path, [&target, ""]).await
    }

    async fn extended(&mut self, id: u32, request: String, data: Vec<u8>) -> Answer<Packet> {
        match (request.as_str(), russh_sftp::de::from_bytes::<(String, String)>(&mut data.into())) {
            (POSIX_RENAME, Ok((from, to))) => self.move_file(id, "replace", &from, to).await.map(Packet::Status),
            _ => Err(self.unimplemented()),
        }
    }
}
