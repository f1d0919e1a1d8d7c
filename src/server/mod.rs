//! Builds a running server from its configuration, and shuts it down.
//!
//! Several servers may share one database, and they elect a leader. A server also starts again by itself when the
//! database is restored from a backup. It detects a restore by the high-water mark, which records how far the database
//! has advanced, and of which a copy is kept outside the database.

mod config;
mod dashboard;
mod data_dir;
mod grpc_middleware;
mod http_health;
mod listener;
mod operator;
mod ports;
mod telemetry;
mod tls;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub use config::{DatabaseFlags, LauncherKind, ServeFlags, ServerSettings};
use futures::future::BoxFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use operator::{back_up_database, copy_database, mint_admin_token};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::{ports::ServerListeners, telemetry::Telemetry};
use crate::{
    api::Api,
    auth::{AccessControl, IdentitySources},
    control::{Controller, ExplainQuerySender},
    domain::{Error, Result, base::high_water_mark::HighWaterMark, submit::storage_probe::DefaultImages},
    gateway::Gateway,
    launcher::{Launcher, kubernetes::KubernetesLauncher, local::LocalLauncher},
    messaging::NotificationSender,
    scheduler,
    store::{LeaderElection, Store},
};

/// How long a shutdown waits for open calls to finish. A client that does not read its reply would delay it for ever.
const SHUTDOWN_DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a shutdown waits for the high-water mark to be saved.
const HIGH_WATER_MARK_SAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// A running server: its listeners, its control loops and its store.
pub struct Server {
    /// The address at which a client on this machine reaches the server.
    pub address: String,
    /// The token in the admin's token file, if there is such a file.
    pub admin_token: Option<String>,
    listen_address: SocketAddr,
    shutdown: CancellationToken,
    listeners_task: AbortOnDropHandle<()>,
    store: Store,
    control: Controller,
    control_loops_task: AbortOnDropHandle<()>,
    session_renewal_task: AbortOnDropHandle<()>,
    /// The server's membership in the leader election, and the lock from `data_dir::record_address`. Both are released
    /// when the server is dropped.
    _held_locks: (LeaderElection, std::fs::File),
}

impl Server {
    pub async fn start(config: &ServerSettings) -> Result<Self> {
        Self::start_with_high_water_mark(config, HighWaterMark::default()).await
    }

    /// Starts a server that runs its tasks with `launcher`, in place of the launcher that `config` names.
    pub async fn start_with_launcher(config: &ServerSettings, launcher: Arc<dyn Launcher>) -> Result<Self> {
        Self::try_start(config, Some(launcher), HighWaterMark::default()).await
    }

    /// Starts the server. The start is repeated if the database was restored from a backup and another server handles
    /// that restore in the meantime.
    ///
    /// `previous_mark` is the highest high-water mark that this process has read from the database before this start.
    async fn start_with_high_water_mark(config: &ServerSettings, previous_mark: HighWaterMark) -> Result<Self> {
        loop {
            match Self::try_start(config, None, previous_mark).await {
                Err(Error::Restored) => {
                    tracing::info!("another server has already handled the restore, so this server starts again");
                }
                started => return started,
            }
        }
    }

    /// Calls `open_and_listen`. The future is boxed so that it is compiled with the library. Otherwise each program
    /// that starts a server would compile most of the server again.
    fn try_start(
        config: &ServerSettings,
        given_launcher: Option<Arc<dyn Launcher>>,
        previous_mark: HighWaterMark,
    ) -> BoxFuture<'_, Result<Self>> {
        Box::pin(Self::open_and_listen(config, given_launcher, previous_mark))
    }

    /// Opens the store and the launcher, which runs the tasks, and then starts the listeners and the control loops.
    async fn open_and_listen(
        config: &ServerSettings,
        given_launcher: Option<Arc<dyn Launcher>>,
        previous_mark: HighWaterMark,
    ) -> Result<Self> {
        let folder = config.data_dir()?;
        let database = config.database()?;
        let is_local = config.launcher == LauncherKind::Local && given_launcher.is_none();
        let identity_sources = IdentitySources::new(config.identity.clone()).await?;
        data_dir::create_private_folder(&folder)?;

        // With the local launcher, no other server may share the database, because another server could not see the
        // tasks' processes on this machine.
        let election = LeaderElection::join(&database, is_local).await?;
        let listeners = ServerListeners::bind(config)?;
        let store = Store::open_as_server(&election, &database, config.tasks.retry_policy()).await?;
        if let Some(bucket) = &config.log_bucket {
            store.use_log_bucket(bucket).map_err(|error| error.under_field("log_bucket"))?;
        }

        let launcher: Arc<dyn Launcher> = match (given_launcher, config.launcher) {
            (Some(launcher), _) => launcher,
            (None, LauncherKind::Kubernetes) => {
                Arc::new(KubernetesLauncher::connect(&config.kubernetes, store.installation_id()).await?)
            }
            (None, LauncherKind::Local) => {
                let mut local_settings = config.local.clone();
                local_settings.private_paths.extend(database.files()?);
                let local = own_executable_path().and_then(|program| {
                    LocalLauncher::open(&local_settings, &folder, store.installation_id(), program)
                });
                Arc::new(local.map_err(|error| Error::internal(format!("cannot start the local launcher: {error}")))?)
            }
        };

        operator::check_for_restore(config, &store, &*launcher, previous_mark).await?;
        let admin_token = operator::bootstrap_admin_token(config, &store).await?;

        let shutdown = CancellationToken::new();
        let listen_address = listeners.main.address;
        let access = Arc::new(AccessControl::new(store.clone(), identity_sources, &config.limits));
        let browser_port = listeners.gateway.as_ref().unwrap_or(&listeners.main).address.port();
        let gateway_settings = config.gateway.clone().with_default_public_port(browser_port, config.tls.is_some());
        let gateway =
            Arc::new(Gateway::new(store.clone(), launcher.clone(), access.clone(), gateway_settings, shutdown.clone()));

        let scheme = if config.tls.is_some() { "https://" } else { "" };
        let address = format!("{scheme}{}", local_client_address(listen_address));
        let mut task_settings = config.tasks.clone();
        task_settings.report_address = task_settings.report_address.or(is_local.then(|| address.clone()));
        let mut notification_settings = config.notifications.clone();
        if listen_address.ip().is_loopback() {
            let scheme = if config.tls.is_some() { "https" } else { "http" };
            notification_settings.dashboard_url.get_or_insert(format!("{scheme}://{listen_address}"));
        }
        let sender =
            NotificationSender::new(notification_settings).map_err(|error| error.under_field("notifications"))?;
        let control = Controller {
            store: store.system(),
            launcher: launcher.clone(),
            prober: gateway.clone(),
            settings: task_settings,
            // Without `node_fit`, the scheduler treats the cluster as one pool of GPUs and lets Kubernetes choose the
            // nodes. The local launcher has no Kubernetes to do that, so it always uses `node_fit`.
            scheduler_settings: scheduler::SchedulerSettings {
                node_fit: config.scheduler.node_fit || is_local,
                ..config.scheduler.clone()
            },
            log_limit_bytes: config.limits.log_size_per_task,
            retention: config.retention,
            session_lifetime: config.identity.session_lifetime,
            sender: Arc::new(sender),
            sick_nodes: Arc::default(),
            free_gpus: Arc::default(),
        };
        control.check_launcher_can_adopt().await?;

        let (explainer, explain_queries) = ExplainQuerySender::new();
        let image_unless_local = |image: &String| (!is_local).then(|| image.clone());
        let fixed_capacity =
            launcher.capacity().borrow().as_ref().filter(|_| is_local).map(|capacity| capacity.nodes()[0].allocatable);
        let session_renewal = {
            let access = access.clone();
            let store = store.system();
            let shutdown = shutdown.clone();
            async move { access.renew_sessions(&store, shutdown).await }
        };
        let api = Api {
            explainer,
            store: store.clone(),
            access,
            gateway,
            control: control.clone(),
            limits: config.limits.clone(),
            shutdown: shutdown.clone(),
            heartbeat_interval: config.grpc.heartbeat,
            secret_change_lock: Default::default(),
            images: DefaultImages {
                helper: image_unless_local(&config.kubernetes.helper_image),
                rclone: image_unless_local(&config.kubernetes.rclone_image),
                notebook: image_unless_local(&config.kubernetes.notebook_image),
                tensorboard: image_unless_local(&config.kubernetes.tensorboard_image),
            },
            fixed_capacity,
            started_at: tokio::time::Instant::now(),
            prices: config.prices.clone(),
            launcher: launcher.clone(),
        };

        election.wait_until_known_to_other_servers().await;
        let address_lock = data_dir::record_address(&folder, &address)?;
        let listeners_task = AbortOnDropHandle::new(tokio::spawn(listeners.serve(Arc::new(api), config)));
        election.become_candidate();
        let control_loops_task = AbortOnDropHandle::new(tokio::spawn(control.clone().run(explain_queries)));
        Ok(Self {
            address,
            admin_token,
            listen_address,
            shutdown,
            listeners_task,
            store,
            control,
            control_loops_task,
            session_renewal_task: AbortOnDropHandle::new(tokio::spawn(session_renewal)),
            _held_locks: (election, address_lock),
        })
    }

    /// Stops the server. Streams end with UNAVAILABLE, calls get a moment to finish, and tasks keep running.
    pub async fn stop(self) {
        self.shutdown.cancel();
        self.control_loops_task.abort();
        let drained = futures::future::join(self.listeners_task, self.session_renewal_task);
        let _ = tokio::time::timeout(SHUTDOWN_DRAIN_TIMEOUT, drained).await;
        let is_leader = self.control.store.watch_membership().borrow().term.is_some();
        if is_leader {
            let _ = tokio::time::timeout(HIGH_WATER_MARK_SAVE_TIMEOUT, self.control.raise_high_water_mark()).await;
        }
    }
}

/// Implements `yard serve`: runs the server until SIGTERM or Ctrl-C, and restarts it if the database is restored.
pub async fn serve(config: &ServerSettings) -> Result<()> {
    let telemetry = Telemetry::start(&config.telemetry)?;
    // Each connection and each running task takes a file descriptor, and the usual soft limit is 1,024.
    let raised =
        getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
    let listen_for = |kind| signal(kind).map_err(Error::internal);
    let mut terminate = listen_for(SignalKind::terminate())?;
    let mut interrupt = listen_for(SignalKind::interrupt())?;

    let mut server = Server::start(config).await?;
    let banner = startup_banner(&server, &config.admin_token_path()?);
    // Standard output may be closed, and `print!` would then panic.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), banner.as_bytes());

    loop {
        let previous_mark = tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            ended = &mut server.listeners_task => return ended.map_err(Error::internal),
            ended = &mut server.control_loops_task => return ended.map_err(Error::internal),
            previous_mark = server.store.wait_for_restore() => previous_mark,
        };
        tracing::warn!("the database was restored to an earlier state, so the server starts again");
        server.stop().await;
        server = Server::start_with_high_water_mark(config, previous_mark).await?;
    }

    tracing::info!("shutting down; tasks keep running, and the next start adopts them");
    server.stop().await;
    telemetry.stop().await;
    Ok(())
}

/// Returns the path of this program. On Linux, the path still works after an upgrade has replaced the file.
fn own_executable_path() -> std::io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

/// Returns the address at which a client on this machine reaches `listen_address`. A wildcard address, such as
/// `0.0.0.0`, is replaced with loopback.
fn local_client_address(listen_address: SocketAddr) -> SocketAddr {
    match listen_address {
        SocketAddr::V4(any) if any.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, any.port()).into(),
        SocketAddr::V6(any) if any.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, any.port()).into(),
        address => address,
    }
}

/// Returns the text that `yard serve` prints at the start, with commands to try.
fn startup_banner(server: &Server, token_file: &Path) -> String {
    let quote = |text: &str| shlex::try_quote(text).map(String::from).unwrap_or_default();
    let token = format!("$(cat {})", quote(&token_file.to_string_lossy()));
    // Under `cargo run` the program is not on the PATH, so the commands need its full path.
    let invoked_as = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let program = if invoked_as.components().count() > 1 {
        std::path::absolute(&invoked_as).unwrap_or(invoked_as)
    } else {
        invoked_as
    };
    let yard = quote(&program.to_string_lossy());

    let listen_address = server.listen_address;
    let address = quote(&server.address);
    let (plaintext_flag, host) = match server.address.strip_prefix("https://") {
        Some(host) => ("", quote(host)),
        None => (" -plaintext", address.clone()),
    };
    format!(
        "Marshalyard is listening on {listen_address}. Try:\n  \
         YARD_ADDRESS={address} YARD_TOKEN=\"{token}\" {yard} list\n  \
         grpcurl{plaintext_flag} -H \"authorization: Bearer {token}\" {host} marshalyard.v1.JobService/ListJobs\n"
    )
}
