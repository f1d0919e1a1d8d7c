//! Wiring: from a configuration to a running server, and back to none.

mod config;
mod data_dir;
mod grpc;
mod listen;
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

pub use config::{Config, DatabaseFlags, Flags, LauncherKind};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use operator::{back_up, mint};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::{ports::Ports, telemetry::Telemetry};
use crate::{
    api::Api,
    auth::{Access, Sources},
    control::{Control, Oracle},
    domain::{Error, Result, high_water_mark::HighWaterMark, probe::Images},
    gateway::Gateway,
    launcher::{Launcher, kubernetes::Kubernetes, local::Local},
    scheduler,
    store::{Seat, Store},
};

/// How long a shutdown waits for clients that do not read.
const DRAIN: Duration = Duration::from_secs(3);

/// How long a shutdown waits for the high-water mark to be saved.
const LAST_MARK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Server {
    /// Where a client on this machine reaches it.
    pub address: String,
    pub admin_token: Option<String>,
    listening: SocketAddr,
    shutdown: CancellationToken,
    ports: AbortOnDropHandle<()>,
    store: Store,
    control: Control,
    loops: AbortOnDropHandle<()>,
    _claims: (Seat, std::fs::File),
}

impl Server {
    pub async fn start(config: &Config) -> Result<Self> {
        Self::start_with_mark(config, HighWaterMark::default()).await
    }

    /// `previous_mark` is the highest mark that this process read before it restarted the server.
    async fn start_with_mark(config: &Config, previous_mark: HighWaterMark) -> Result<Self> {
        loop {
            match Self::try_start(config, previous_mark).await {
                Err(Error::Restored) => {
                    tracing::info!("another server has dealt with the restore meanwhile, so this one starts again");
                }
                started => return started,
            }
        }
    }

    async fn try_start(config: &Config, previous_mark: HighWaterMark) -> Result<Self> {
        let (folder, database, is_local) =
            (config.data_dir()?, config.database()?, config.launcher == LauncherKind::Local);
        let sources = Sources::new(config.identity.clone()).await?;
        data_dir::create(&folder)?;
        // Another server could not see this one's processes.
        let seat = Seat::take(&database, is_local).await?;
        let ports = Ports::bind(config)?;
        let store = Store::open_from(&seat, &database, config.tasks.retry_rules()).await?;
        let launcher: Arc<dyn Launcher> = match config.launcher {
            LauncherKind::Kubernetes => Arc::new(Kubernetes::connect(&config.kubernetes, store.installation()).await?),
            LauncherKind::Local => {
                let mut settings = config.local.clone();
                settings.private_paths.extend(database.files()?);
                let local =
                    own_program().and_then(|program| Local::open(&settings, &folder, store.installation(), program));
                Arc::new(local.map_err(|error| Error::internal(format!("cannot start the local launcher: {error}")))?)
            }
        };
        operator::check_for_restore(config, &store, &*launcher, previous_mark).await?;
        let admin_token = operator::first_token(config, &store).await?;
        let image = |image: &String| (!is_local).then(|| image.clone());

        let (shutdown, listening) = (CancellationToken::new(), ports.main.address);
        let access = Arc::new(Access::new(store.clone(), sources, &config.limits));
        let browsers = ports.gateway.as_ref().unwrap_or(&ports.main).address.port();
        let origins = config.gateway.clone().listening_on(browsers, config.tls.is_some());
        let gateway =
            Arc::new(Gateway::new(store.clone(), launcher.clone(), access.clone(), origins, shutdown.clone()));

        let address = format!("{}{}", if config.tls.is_some() { "https://" } else { "" }, reachable(listening));
        let mut settings = config.tasks.clone();
        settings.report_address = settings.report_address.or(is_local.then(|| address.clone()));
        let control = Control {
            store: store.system(),
            launcher: launcher.clone(),
            prober: gateway.clone(),
            settings,
            // One machine has no use for a pool, and could not give what a pool promises.
            scheduling: scheduler::Settings {
                node_fit: config.scheduler.node_fit || is_local,
                ..config.scheduler.clone()
            },
            log_limit: config.limits.log_size_per_task,
            retention: config.retention,
            session_lifetime: config.identity.session_lifetime,
        };
        control.check_launcher().await?;

        let (oracle, questions) = Oracle::new();
        let api = Api {
            oracle,
            store: store.clone(),
            access,
            gateway,
            control: control.clone(),
            limits: config.limits.clone(),
            shutdown: shutdown.clone(),
            heartbeat: config.grpc.heartbeat,
            secrets: Default::default(),
            images: Images {
                helper: image(&config.kubernetes.helper_image),
                rclone: image(&config.kubernetes.rclone_image),
                notebook: image(&config.kubernetes.notebook_image),
                tensorboard: image(&config.kubernetes.tensorboard_image),
            },
            fixed_capacity: launcher.capacity().borrow().as_ref().filter(|_| is_local).map(|it| it.nodes()[0].offer),
            launcher: launcher.clone(),
        };
        let recorded = data_dir::record_address(&folder, &address)?;
        let ports = AbortOnDropHandle::new(tokio::spawn(ports.serve(Arc::new(api), config)));
        seat.stand();
        let loops = AbortOnDropHandle::new(tokio::spawn(control.clone().run(questions)));
        Ok(Self { address, admin_token, listening, shutdown, ports, store, control, loops, _claims: (seat, recorded) })
    }

    /// Ends streams with UNAVAILABLE and lets calls finish. Tasks run on.
    pub async fn stop(self) {
        self.shutdown.cancel();
        self.loops.abort();
        let _ = tokio::time::timeout(DRAIN, self.ports).await;
        if self.control.store.watch_roll().borrow().term.is_some() {
            let _ = tokio::time::timeout(LAST_MARK_TIMEOUT, self.control.raise_high_water_mark()).await;
        }
    }
}

/// `yard serve`: runs until SIGTERM or Ctrl-C.
pub async fn serve(config: &Config) -> Result<()> {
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
    let _ = std::io::Write::write_all(&mut std::io::stdout(), banner(&server, &config.token_file()?).as_bytes());
    loop {
        let previous_mark = tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            ended = &mut server.ports => return ended.map_err(Error::internal),
            ended = &mut server.loops => return ended.map_err(Error::internal),
            previous_mark = server.store.restore_detected() => previous_mark,
        };
        tracing::warn!("the database has gone back in time, so the server starts again");
        server.stop().await;
        server = Server::start_with_mark(config, previous_mark).await?;
    }
    tracing::info!("shutting down; tasks run on, and the next start adopts them");
    server.stop().await;
    telemetry.stop().await;
    Ok(())
}

/// On Linux, a name that still works after an upgrade has replaced the file.
fn own_program() -> std::io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

fn reachable(listening: SocketAddr) -> SocketAddr {
    match listening {
        SocketAddr::V4(any) if any.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, any.port()).into(),
        SocketAddr::V6(any) if any.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, any.port()).into(),
        address => address,
    }
}

fn banner(server: &Server, token_file: &Path) -> String {
    let quote = |text: &str| shlex::try_quote(text).map(String::from).unwrap_or_default();
    let token = format!("$(cat {})", quote(&token_file.to_string_lossy()));
    // Under `cargo run` we are not on the PATH.
    let called = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let program = if called.components().count() > 1 { std::path::absolute(&called).unwrap_or(called) } else { called };
    let (listening, address, yard) = (server.listening, quote(&server.address), quote(&program.to_string_lossy()));
    let (plain, host) =
        server.address.strip_prefix("https://").map_or((" -plaintext", address.clone()), |host| ("", quote(host)));
    format!(
        "Marshalyard is listening on {listening}. Try:\n  \
         YARD_ADDRESS={address} YARD_TOKEN=\"{token}\" {yard} list\n  \
         grpcurl{plain} -H \"authorization: Bearer {token}\" {host} marshalyard.v1.JobService/ListJobs\n"
    )
}
