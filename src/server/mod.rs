//! Wiring: from a configuration to a running server, and back to none.

mod config;
mod data_dir;
mod grpc_middleware;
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
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use operator::{back_up_database, mint_admin_token};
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
    scheduler,
    store::{LeaderElection, Store},
};

/// How long a shutdown waits for clients that do not read.
const SHUTDOWN_DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a shutdown waits for the high-water mark to be saved.
const HIGH_WATER_MARK_SAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Server {
    /// Where a client on this machine reaches it.
    pub address: String,
    pub admin_token: Option<String>,
    listen_address: SocketAddr,
    shutdown: CancellationToken,
    listeners_task: AbortOnDropHandle<()>,
    store: Store,
    control: Controller,
    control_loops_task: AbortOnDropHandle<()>,
    _held_locks: (LeaderElection, std::fs::File),
}

impl Server {
    pub async fn start(config: &ServerSettings) -> Result<Self> {
        Self::start_with_high_water_mark(config, HighWaterMark::default()).await
    }

    /// `previous_mark` is the highest mark that this process read before it restarted the server.
    async fn start_with_high_water_mark(config: &ServerSettings, previous_mark: HighWaterMark) -> Result<Self> {
        loop {
            match Self::try_start(config, previous_mark).await {
                Err(Error::Restored) => {
                    tracing::info!("another server has dealt with the restore meanwhile, so this one starts again");
                }
                started => return started,
            }
        }
    }

    async fn try_start(config: &ServerSettings, previous_mark: HighWaterMark) -> Result<Self> {
        let (folder, database, is_local) =
            (config.data_dir()?, config.database()?, config.launcher == LauncherKind::Local);
        let sources = IdentitySources::new(config.identity.clone()).await?;
        data_dir::create_private_folder(&folder)?;
        // Another server could not see this one's processes.
        let seat = LeaderElection::join(&database, is_local).await?;
        let ports = ServerListeners::bind(config)?;
        let store = Store::open_as_server(&seat, &database, config.tasks.retry_rules()).await?;
        let launcher: Arc<dyn Launcher> = match config.launcher {
            LauncherKind::Kubernetes => {
                Arc::new(KubernetesLauncher::connect(&config.kubernetes, store.installation_id()).await?)
            }
            LauncherKind::Local => {
                let mut settings = config.local.clone();
                settings.private_paths.extend(database.files()?);
                let local = own_executable_path()
                    .and_then(|program| LocalLauncher::open(&settings, &folder, store.installation_id(), program));
                Arc::new(local.map_err(|error| Error::internal(format!("cannot start the local launcher: {error}")))?)
            }
        };
        operator::check_for_restore(config, &store, &*launcher, previous_mark).await?;
        let admin_token = operator::bootstrap_admin_token(config, &store).await?;
        let image = |image: &String| (!is_local).then(|| image.clone());

        let (shutdown, listening) = (CancellationToken::new(), ports.main.address);
        let access = Arc::new(AccessControl::new(store.clone(), sources, &config.limits));
        let browsers = ports.gateway.as_ref().unwrap_or(&ports.main).address.port();
        let origins = config.gateway.clone().with_default_public_port(browsers, config.tls.is_some());
        let gateway =
            Arc::new(Gateway::new(store.clone(), launcher.clone(), access.clone(), origins, shutdown.clone()));

        let address =
            format!("{}{}", if config.tls.is_some() { "https://" } else { "" }, local_client_address(listening));
        let mut settings = config.tasks.clone();
        settings.report_address = settings.report_address.or(is_local.then(|| address.clone()));
        let control = Controller {
            store: store.system(),
            launcher: launcher.clone(),
            prober: gateway.clone(),
            settings,
            // One machine has no use for a pool, and could not give what a pool promises.
            scheduler_settings: scheduler::SchedulerSettings {
                node_fit: config.scheduler.node_fit || is_local,
                ..config.scheduler.clone()
            },
            log_limit_bytes: config.limits.log_size_per_task,
            retention: config.retention,
            session_lifetime: config.identity.session_lifetime,
        };
        control.check_launcher_can_adopt().await?;

        let (oracle, questions) = ExplainQuerySender::new();
        let api = Api {
            explainer: oracle,
            store: store.clone(),
            access,
            gateway,
            control: control.clone(),
            limits: config.limits.clone(),
            shutdown: shutdown.clone(),
            heartbeat_interval: config.grpc.heartbeat,
            secret_change_lock: Default::default(),
            images: DefaultImages {
                helper: image(&config.kubernetes.helper_image),
                rclone: image(&config.kubernetes.rclone_image),
                notebook: image(&config.kubernetes.notebook_image),
                tensorboard: image(&config.kubernetes.tensorboard_image),
            },
            fixed_capacity: launcher
                .capacity()
                .borrow()
                .as_ref()
                .filter(|_| is_local)
                .map(|it| it.nodes()[0].allocatable),
            launcher: launcher.clone(),
        };
        let recorded = data_dir::record_address(&folder, &address)?;
        let ports = AbortOnDropHandle::new(tokio::spawn(ports.serve(Arc::new(api), config)));
        seat.become_candidate();
        let loops = AbortOnDropHandle::new(tokio::spawn(control.clone().run(questions)));
        Ok(Self {
            address,
            admin_token,
            listen_address: listening,
            shutdown,
            listeners_task: ports,
            store,
            control,
            control_loops_task: loops,
            _held_locks: (seat, recorded),
        })
    }

    /// Ends streams with UNAVAILABLE and lets calls finish. Tasks run on.
    pub async fn stop(self) {
        self.shutdown.cancel();
        self.control_loops_task.abort();
        let _ = tokio::time::timeout(SHUTDOWN_DRAIN_TIMEOUT, self.listeners_task).await;
        if self.control.store.watch_membership().borrow().term.is_some() {
            let _ = tokio::time::timeout(HIGH_WATER_MARK_SAVE_TIMEOUT, self.control.raise_high_water_mark()).await;
        }
    }
}

/// `yard serve`: runs until SIGTERM or Ctrl-C.
pub async fn serve(config: &ServerSettings) -> Result<()> {
    let telemetry = Telemetry::start(&config.telemetry)?;
    // Each connection and each running task takes a descriptor, and the usual soft limit is 1,024.
    if let Err(error) =
        getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
    {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
    let listen = |kind| signal(kind).map_err(Error::internal);
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);

    let mut server = Server::start(config).await?;
    // Nobody may be reading, and the server must not die of that.
    let _ = std::io::Write::write_all(
        &mut std::io::stdout(),
        startup_banner(&server, &config.admin_token_path()?).as_bytes(),
    );
    loop {
        let previous_mark = tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            ended = &mut server.listeners_task => return ended.map_err(Error::internal),
            ended = &mut server.control_loops_task => return ended.map_err(Error::internal),
            previous_mark = server.store.wait_for_restore() => previous_mark,
        };
        tracing::warn!("the database has gone back in time, so the server starts again");
        server.stop().await;
        server = Server::start_with_high_water_mark(config, previous_mark).await?;
    }
    tracing::info!("shutting down; tasks run on, and the next start adopts them");
    server.stop().await;
    telemetry.stop().await;
    Ok(())
}

/// On Linux, a name that still works after an upgrade has replaced the file.
fn own_executable_path() -> std::io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

fn local_client_address(listening: SocketAddr) -> SocketAddr {
    match listening {
        SocketAddr::V4(any) if any.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, any.port()).into(),
        SocketAddr::V6(any) if any.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, any.port()).into(),
        address => address,
    }
}

fn startup_banner(server: &Server, token_file: &Path) -> String {
    let quote = |text: &str| shlex::try_quote(text).map(String::from).unwrap_or_default();
    let token = format!("$(cat {})", quote(&token_file.to_string_lossy()));
    // Under `cargo run` we are not on the PATH.
    let called = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let program = if called.components().count() > 1 { std::path::absolute(&called).unwrap_or(called) } else { called };
    let (listening, address, yard) = (server.listen_address, quote(&server.address), quote(&program.to_string_lossy()));
    let (plain, host) =
        server.address.strip_prefix("https://").map_or((" -plaintext", address.clone()), |host| ("", quote(host)));
    format!(
        "Marshalyard is listening on {listening}. Try:\n  \
         YARD_ADDRESS={address} YARD_TOKEN=\"{token}\" {yard} list\n  \
         grpcurl{plain} -H \"authorization: Bearer {token}\" {host} marshalyard.v1.JobService/ListJobs\n"
    )
}
