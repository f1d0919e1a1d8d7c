//! Loads and checks the server's configuration. The file overrides the defaults, and the flags override the file.

use std::{
    fs::File,
    net::{SocketAddr, ToSocketAddrs},
    path::{Path, PathBuf},
    time::Duration,
};

use http::HeaderValue;
use serde::Deserialize;

use super::{telemetry, tls};
use crate::{
    auth, control,
    domain::{
        ADMIN_TOKEN_FILE, DEFAULT_ADDRESS, Error, Result,
        base::{
            error::{AtField, require},
            limits::Limits,
            quantity::format_bytes,
            yaml,
        },
        cluster::prices::Prices,
        quoted,
    },
    gateway,
    launcher::{kubernetes, local},
    messaging, scheduler,
    store::{Database, LogBucketSettings},
};

/// The name of the SQLite database in the data folder.
pub const SQLITE_FILE: &str = "yard.db";
/// The highest value of `limits.page_rows`. Each row of a page becomes a parameter of one SQL statement.
const MAX_PAGE_ROWS: u64 = 10_000;
/// The lowest value of `limits.buffered_output`. The server aborts replies when its buffered output passes that limit,
/// so a reply that is larger than the limit could never be sent.
const MIN_BUFFERED_OUTPUT_BYTES: u64 = 16 << 20;

/// The choice of launcher, which is the part of the server that starts and stops tasks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LauncherKind {
    /// Processes on this machine, which share its network and its user
    #[default]
    Local,
    /// Pods, through your kubeconfig or the pod's service account
    Kubernetes,
}

/// The flags that locate the server's data, for `yard serve`, `yard mint-admin-token`, `yard backup` and
/// `yard database`.
#[derive(Default, clap::Args)]
pub struct DatabaseFlags {
    /// The folder for the admin's token, the SQLite database and local tasks [default: marshalyard in your data folder]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// The database, as postgres://USER:PASSWORD@HOST/DATABASE [default: SQLite in the data folder]
    #[arg(long, value_name = "URL", env = "YARD_DATABASE_URL", hide_env_values = true)]
    pub database_url: Option<String>,
    /// A YAML or JSON configuration file; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

/// The flags of `yard serve`.
#[derive(Default, clap::Args)]
pub struct ServeFlags {
    /// The address to listen on [default: 127.0.0.1:50051]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    #[command(flatten)]
    pub database: DatabaseFlags,
    /// What runs the tasks [default: local]
    #[arg(long)]
    pub launcher: Option<LauncherKind>,
    /// The Kubernetes namespace for pods [default: the namespace of the kubeconfig's context]
    #[arg(long, value_name = "NS")]
    pub namespace: Option<String>,
    /// How many of this machine's GPUs the local launcher hands out [default: 0]
    #[arg(long, value_name = "N")]
    pub local_gpus: Option<u16>,
    /// Let the local launcher listen beyond loopback, although anyone with a token can run programs on this machine
    #[arg(long)]
    pub allow_remote_without_isolation: bool,
}

/// The server's whole configuration, in the shape of the configuration file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSettings {
    listen: Option<String>,
    #[serde(deserialize_with = "yaml::some_path")]
    data_dir: Option<PathBuf>,
    database_url: Option<String>,
    /// The configuration file that `database_url` came from. A relative SQLite path in the URL starts in that file's
    /// folder. This is `None` if there is no configuration file, or if the URL came from a flag or the environment.
    #[serde(skip)]
    database_url_source_file: Option<PathBuf>,
    #[serde(deserialize_with = "yaml::some_path")]
    pub admin_token_file: Option<PathBuf>,
    allow_remote_without_isolation: bool,
    pub launcher: LauncherKind,
    pub local: local::LocalSettings,
    pub kubernetes: kubernetes::KubernetesSettings,
    pub tasks: control::TaskControlSettings,
    pub scheduler: scheduler::SchedulerSettings,
    pub limits: Limits,
    pub grpc: GrpcSettings,
    pub gateway: gateway::GatewaySettings,
    pub tls: Option<tls::ServerTlsSettings>,
    pub identity: auth::IdentitySettings,
    pub telemetry: telemetry::TelemetrySettings,
    pub retention: control::RetentionSettings,
    pub log_bucket: Option<LogBucketSettings>,
    pub notifications: messaging::NotificationSettings,
    pub prices: Option<Prices>,
}

/// The `grpc` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GrpcSettings {
    /// How long a call may take to reply, or a stream to open.
    #[serde(deserialize_with = "yaml::duration")]
    pub call_timeout: Duration,
    /// How often an idle stream gets a heartbeat message.
    #[serde(deserialize_with = "yaml::duration")]
    pub heartbeat: Duration,
    /// The interval of HTTP/2 pings and of TCP keepalive.
    #[serde(deserialize_with = "yaml::duration")]
    pub keepalive: Duration,
    /// The origins whose pages may call the API by gRPC-Web.
    pub web_origins: Vec<WebOrigin>,
}

/// A web origin, written as a browser writes it in the `Origin` header.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct WebOrigin(pub HeaderValue);

impl TryFrom<String> for WebOrigin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let url = text.parse::<reqwest::Url>().ok().filter(|url| url.origin().is_tuple() && url.path() == "/");
        let origin =
            url.and_then(|url| url.origin().ascii_serialization().parse().ok()).filter(|_| !text.contains('*'));
        origin
            .map(Self)
            .ok_or_else(|| format!("{} is not an origin; write it like https://portal.example.com", quoted(&text)))
    }
}

impl Default for GrpcSettings {
    fn default() -> Self {
        Self {
            call_timeout: Duration::from_secs(30),
            heartbeat: Duration::from_secs(15),
            keepalive: Duration::from_secs(30),
            web_origins: Vec::new(),
        }
    }
}

impl ServerSettings {
    /// Reads the configuration file if the flags name one, applies the flags, and checks the result.
    pub fn load(flags: ServeFlags, default_data_dir: Option<PathBuf>) -> Result<Self> {
        let mut config = flags.database.config.as_deref().map_or_else(|| Ok(Self::default()), Self::from_file)?;

        config.listen = flags.listen.or(config.listen);
        config.data_dir = flags.database.data_dir.or(config.data_dir).or(default_data_dir);
        let url_from_flags = flags.database.database_url.filter(|url| !url.is_empty());
        config.local.private_paths = config.credential_paths(flags.database.config.clone());
        config.database_url_source_file = flags.database.config.filter(|_| url_from_flags.is_none());
        config.database_url = url_from_flags.or(config.database_url.filter(|url| !url.is_empty()));
        config.allow_remote_without_isolation |= flags.allow_remote_without_isolation;
        config.launcher = flags.launcher.unwrap_or(config.launcher);
        match config.launcher {
            LauncherKind::Local => {
                require(flags.namespace.is_none(), || "needs --launcher kubernetes".into()).at_field("--namespace")?;
            }
            LauncherKind::Kubernetes => {
                require(flags.local_gpus.is_none(), || "needs --launcher local".into()).at_field("--local-gpus")?;
            }
        }
        config.local.gpus = flags.local_gpus.unwrap_or(config.local.gpus);
        config.kubernetes.namespace = flags.namespace.or(config.kubernetes.namespace);

        let needs_nodes = config.launcher == LauncherKind::Kubernetes && config.scheduler.node_fit;
        require(config.kubernetes.watch_nodes || !needs_nodes, || {
            "can be false only if scheduler.node_fit is too".into()
        })
        .at_field("kubernetes.watch_nodes")?;
        config.kubernetes.counts_other_pods = config.scheduler.node_fit;
        config.kubernetes.topology = config.scheduler.topology.clone();
        if config.launcher == LauncherKind::Kubernetes {
            config.scheduler.gpu_types = config.kubernetes.all_gpu_types();
        }
        config.kubernetes.log_limit = config.limits.log_size_per_task;
        config.gateway.https |= config.tls.is_some();

        config.check_limits()?;
        let has_tls_without_client_cert = config.tls.as_ref().is_some_and(|tls| !tls.require_client_cert);
        config.identity.validate(has_tls_without_client_cert).map_err(|error| error.under_field("identity"))?;
        config.scheduler.validate().map_err(|error| error.under_field("scheduler"))?;
        config.gateway.normalize_and_validate().map_err(|error| error.under_field("gateway"))?;
        config.kubernetes.validate().map_err(|error| error.under_field("kubernetes"))?;
        Ok(config)
    }

    fn check_limits(&self) -> Result<()> {
        let limits = &self.limits;
        require(limits.page_rows <= MAX_PAGE_ROWS, || format!("must be at most {MAX_PAGE_ROWS}"))
            .at_field("limits.page_rows")?;

        let min_output = MIN_BUFFERED_OUTPUT_BYTES.max(2 * limits.page_bytes);
        require(limits.buffered_output >= min_output, || format!("must be at least {}", format_bytes(min_output)))
            .at_field("limits.buffered_output")?;

        let is_burst_without_rate = limits.call_burst.is_some() && limits.calls_per_second.is_none();
        require(!is_burst_without_rate, || "needs limits.calls_per_second".into()).at_field("limits.call_burst")
    }

    /// Reads a configuration file, and resolves relative paths in it against the file's folder.
    fn from_file(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| Error::internal(format!("{name}: {error}")))?;
        let mut config: Self =
            yaml::read_settings(file).map_err(|error| Error::Internal(error.format_with_file_name(&name)))?;

        let tls_files = config.tls.iter_mut().flat_map(tls::ServerTlsSettings::file_paths_mut);
        let provider_files = config.identity.oidc.iter_mut().flat_map(|provider| provider.file_paths_mut());
        let data_paths = config
            .data_dir
            .iter_mut()
            .chain(&mut config.admin_token_file)
            .chain(config.notifications.password_file_mut());
        for configured_path in data_paths.chain(tls_files).chain(provider_files) {
            *configured_path = yaml::resolve_relative_to_file(path, configured_path, std::env::home_dir());
        }
        Ok(config)
    }

    /// Returns the files outside the data folder that hold the server's credentials, so that local tasks can be kept
    /// from reading them.
    fn credential_paths(&mut self, config_file: Option<PathBuf>) -> Vec<PathBuf> {
        let tls_files = self.tls.iter_mut().flat_map(tls::ServerTlsSettings::file_paths_mut).map(|file| file.clone());
        let smtp_password_file = self.notifications.password_file_mut().map(|file| file.clone());
        let files = tls_files.chain(self.admin_token_file.clone()).chain(smtp_password_file).chain(config_file);
        files.filter_map(|file| std::path::absolute(file).ok()).collect()
    }

    /// Returns the absolute path of the data folder.
    pub fn data_dir(&self) -> Result<PathBuf> {
        let folder = self
            .data_dir
            .as_ref()
            .ok_or_else(|| Error::invalid("data_dir", "there is no home folder; give --data-dir"))?;
        std::path::absolute(folder).map_err(|error| error.to_string()).at_field("data_dir")
    }

    /// Returns the database that `database_url` names, or else the SQLite file in the data folder.
    pub fn database(&self) -> Result<Database> {
        let Some(url) = &self.database_url else { return Ok(Database::Sqlite(self.data_dir()?.join(SQLITE_FILE))) };
        Ok(match (Database::from_url(url).at_field("database_url")?, &self.database_url_source_file) {
            (Database::Sqlite(sqlite_path), Some(file)) => {
                Database::Sqlite(yaml::resolve_relative_to_file(file, &sqlite_path, std::env::home_dir()))
            }
            (database, _) => database,
        })
    }

    /// Returns the path of the admin's token file: `admin_token_file`, or else the default file in the data folder.
    pub fn admin_token_path(&self) -> Result<PathBuf> {
        let configured = self.admin_token_file.as_ref().and_then(|file| std::path::absolute(file).ok());
        configured.map_or_else(|| Ok(self.data_dir()?.join(ADMIN_TOKEN_FILE)), Ok)
    }

    pub fn listen_address(&self) -> Result<SocketAddr> {
        self.checked_listen_address("listen", self.listen.as_deref().unwrap_or(DEFAULT_ADDRESS))
    }

    /// Returns the address of the gateway's own port, if it has one. The gateway is the HTTP proxy to tasks' web pages.
    pub fn gateway_address(&self) -> Result<Option<SocketAddr>> {
        self.gateway.listen.as_ref().map(|listen| self.checked_listen_address("gateway.listen", listen)).transpose()
    }

    pub fn telemetry_address(&self) -> Result<Option<SocketAddr>> {
        self.telemetry
            .listen
            .as_ref()
            .map(|listen| resolve_listen_address(listen).at_field("telemetry.listen"))
            .transpose()
    }

    /// Resolves an address through which users reach tasks. With the local launcher the address must be a loopback
    /// address, unless the operator has set `allow_remote_without_isolation`.
    fn checked_listen_address(&self, config_key: &str, listen: &str) -> Result<SocketAddr> {
        let address = resolve_listen_address(listen).at_field(config_key)?;
        if self.launcher == LauncherKind::Local && !address.ip().is_loopback() && !self.allow_remote_without_isolation {
            let problem = format!(
                "{address} is not a loopback address, and with the local launcher anyone with a token runs programs on \
                 this machine and its network. Listen on 127.0.0.1, or accept that with --allow-remote-without-isolation"
            );
            return Err(Error::invalid(config_key, problem));
        }
        Ok(address)
    }
}

/// Resolves `HOST:PORT`, preferring IPv4.
fn resolve_listen_address(listen: &str) -> Result<SocketAddr, String> {
    let resolved = listen.to_socket_addrs().ok().and_then(|resolved| resolved.min_by_key(SocketAddr::is_ipv6));
    resolved.ok_or_else(|| format!("{} is not an address; write it like {DEFAULT_ADDRESS}", quoted(listen)))
}
