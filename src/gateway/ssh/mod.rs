//! Serves SSH for one replica of a task, over a byte stream that the client has tunnelled through the API. The SSH
//! server runs in this process and not in the task: each channel becomes a command or a port connection in the replica.

mod channels;
mod file_shell;
mod sftp;

use std::{io, sync::Arc, time::Duration};

use futures::{StreamExt, future::ready};
use russh::{
    Channel, ChannelId, MethodKind, MethodSet, Pty, SshId,
    server::{Auth, ChannelOpenHandle, Config, Handler, Msg, PublicKeyOffer, Session, VerifiedPublicKey, start_stream},
};
use ssh_key::{PrivateKey, PublicKey};
use tokio::task::JoinSet;
use tokio_util::io::StreamReader;

use self::channels::SshChannelServer;
use super::{AuthorizedReplica, Gateway};
use crate::{
    domain::tenancy::{access::Caller, ssh},
    launcher::session::{
        SessionInput, SessionInputStream, SessionOutput, SessionOutputStream, input_pipe, with_input_task,
    },
};

/// The limit on the channels of one SSH connection. Each channel may hold a connection to the cluster.
const MAX_CHANNELS: usize = 1024;

type SshResult<T = ()> = Result<T, russh::Error>;

fn input_bytes(input: SessionInput) -> Option<bytes::Bytes> {
    if let SessionInput::Data(data) = input { Some(data) } else { None }
}

impl Gateway {
    fn host_key(&self) -> PrivateKey {
        ssh::key_from_seed(&self.store.keys().ssh_host_seed())
    }

    /// Returns the SSH server's public host key, which is the same for every task.
    pub fn public_host_key(&self) -> String {
        ssh::format_public_key(self.host_key().public_key())
    }

    /// Serves one SSH connection: `inputs` carries the bytes from the client, and the returned stream carries the bytes
    /// to the client. Even a silent connection counts as use of the task, and so postpones the task's idle timeout.
    pub fn serve_ssh(
        self: &Arc<Self>,
        replica: AuthorizedReplica,
        caller: Caller,
        inputs: SessionInputStream,
    ) -> SessionOutputStream {
        let mut config = Config::default();
        config.server_id = SshId::Standard("SSH-2.0-Marshalyard".into());
        config.methods = MethodSet::from(&[MethodKind::PublicKey][..]);
        config.keys = vec![self.host_key()];
        // Only authenticated callers can open the tunnel, so there is no need to slow down guessing.
        config.auth_rejection_time = Duration::ZERO;
        config.max_auth_attempts = 32;
        config.max_channels = MAX_CHANNELS;
        config.inactivity_timeout = None;

        let use_guard = self.store.task_activity(replica.handle.attempt.task).begin_use();
        let connection = SshConnection {
            channel_server: SshChannelServer { gateway: self.clone(), replica },
            caller,
            channels: JoinSet::new(),
        };

        let from_client = StreamReader::new(inputs.filter_map(|input| ready(input_bytes(input).map(io::Result::Ok))));
        // `input_pipe` serves as a plain pipe of bytes here, and carries the SSH server's output.
        let (to_client, server_bytes) = input_pipe();
        let serve = async move {
            let _use_guard = use_guard;
            let served = async {
                let transport = tokio::io::join(from_client, to_client);
                start_stream(config.into(), transport, connection).await?.1.await
            };
            if let Err(error) = served.await {
                tracing::debug!(%error, "an SSH connection failed");
            }
        };
        with_input_task(
            serve,
            server_bytes.filter_map(|chunk| ready(input_bytes(chunk).map(|data| Ok(SessionOutput::Data(data))))),
        )
    }
}

/// The state of one SSH connection, on which russh calls the `Handler` methods.
struct SshConnection {
    channel_server: SshChannelServer,
    caller: Caller,
    channels: JoinSet<()>,
}

impl SshConnection {
    /// Accepts any key that the caller has registered. A shell also accepts the key that it was launched with.
    fn authenticate_key(&self, key: &PublicKey) -> Auth {
        let is_shell_key = ssh::parse_public_key(&self.channel_server.replica.ssh_public_key)
            .is_ok_and(|shell_key| shell_key.key_data() == key.key_data());
        if is_shell_key || self.caller.find_ssh_key(&ssh::fingerprint(key)).is_some() {
            Auth::Accept
        } else {
            Auth::reject()
        }
    }

    /// Runs a channel in a Tokio task that ends with the connection, and reaps the Tokio tasks of closed channels.
    fn spawn_channel(&mut self, channel: impl Future<Output = ()> + Send + 'static) {
        while self.channels.try_join_next().is_some() {}
        self.channels.spawn(channel);
    }
}

/// The methods named `*_request` only accept or refuse a channel's requests. The channel's own Tokio task receives the
/// requests too, in sequence with the channel's data, and acts on them.
impl Handler for SshConnection {
    type Error = russh::Error;

    async fn auth_publickey_offered(&mut self, _: &str, offer: PublicKeyOffer<'_>) -> SshResult<Auth> {
        Ok(self.authenticate_key(offer.public_key))
    }

    async fn auth_publickey(&mut self, _: &str, key: VerifiedPublicKey<'_>) -> SshResult<Auth> {
        Ok(self.authenticate_key(key.public_key))
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> SshResult {
        reply.accept().await;
        self.spawn_channel(self.channel_server.clone().serve_session(channel));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> SshResult {
        self.spawn_channel(self.channel_server.clone().serve_port_forward(channel, reply, host.to_owned(), port));
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> SshResult {
        session.channel_success(channel)
    }

    async fn env_request(&mut self, channel: ChannelId, _: &str, _: &str, session: &mut Session) -> SshResult {
        session.channel_success(channel)
    }

    async fn shell_request(&mut self, channel: ChannelId, session: &mut Session) -> SshResult {
        session.channel_success(channel)
    }

    async fn exec_request(&mut self, channel: ChannelId, _: &[u8], session: &mut Session) -> SshResult {
        session.channel_success(channel)
    }

    async fn subsystem_request(&mut self, channel: ChannelId, name: &str, session: &mut Session) -> SshResult {
        if name == channels::SFTP_SUBSYSTEM {
            session.channel_success(channel)
        } else {
            session.channel_failure(channel)
        }
    }

    async fn x11_request(
        &mut self,
        channel: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> SshResult {
        session.channel_failure(channel)
    }
}
