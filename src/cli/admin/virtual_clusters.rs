//! Implements `yard vc`. A virtual cluster (`vc` in names) is a team's share of the cluster, with its quota and rules.

use std::{path::PathBuf, process::ExitCode};

use serde_json::Value;

use super::gpu_tables::{nodes_table, user_gpus_table, vc_gpus_table};
use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        input::draft::MessageDraft,
        non_empty_field_mask,
        output::{
            print,
            print::{display_or_blank, format_table},
        },
    },
    domain::{base::amount::ANY_GPU_TYPE, quoted},
    proto::*,
};

/// The subcommands of `yard vc`.
#[derive(clap::Subcommand)]
pub enum VcCommand {
    /// Create a virtual cluster. Afterwards, give users access to it with `yard acl grant`
    #[command(mut_arg("home_storage", |flag| flag.hide(true)), mut_arg("data_storage", |flag| flag.hide(true)))]
    Create {
        /// A name for the virtual cluster
        name: String,
        #[command(flatten)]
        settings: VcSettingsFlags,
    },
    /// List the virtual clusters that you may use
    List,
    /// Show a virtual cluster's capacity, current use and settings
    Get {
        /// The virtual cluster's name [default: your only virtual cluster, or else `default`]
        name: Option<String>,
        /// Print only the settings, as a file for `yard vc update --file`
        #[arg(long, conflicts_with = "output")]
        settings: bool,
    },
    /// Change a virtual cluster's settings, or drain it so that no new task starts
    Update {
        /// The virtual cluster's name
        name: String,
        #[command(flatten)]
        settings: VcSettingsFlags,
        /// Clear a setting, such as quota.gpus_per_user
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
        /// Let running tasks continue, but start no new tasks
        #[arg(long, conflicts_with = "undrain")]
        drain: bool,
        /// Undo --drain, so that tasks start again
        #[arg(long)]
        undrain: bool,
    },
    /// Delete a virtual cluster that has no active tasks, with its access entries, storages and templates
    Delete {
        /// The virtual cluster's name
        name: String,
    },
}

/// The flags that set a virtual cluster's settings, for `create` and `update`.
#[derive(clap::Args)]
pub struct VcSettingsFlags {
    /// A YAML or JSON file with all the settings; - reads standard input. Settings that the file leaves out are
    /// cleared, and flags override the file
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The virtual cluster's whole GPU quota: one count, or a count for each GPU type [default: no limit]
    #[arg(long, value_name = "[TYPE=]N", value_delimiter = ',', allow_hyphen_values = true)]
    gpus: Vec<String>,
    /// How many GPUs one user may hold without an admin's approval
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    user_gpus: Option<String>,
    /// How many GPUs the virtual cluster's preemptible tasks may hold together [default: all idle GPUs]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    preemptible_gpus: Option<String>,
    /// The virtual cluster's quota of CPU cores
    #[arg(long, value_name = "CORES")]
    cpu: Option<String>,
    /// The virtual cluster's quota of memory, such as 1Ti
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// The Kubernetes namespace for the virtual cluster's pods [default: the server's namespace]
    #[arg(long, value_name = "NS")]
    namespace: Option<String>,
    /// The storage that tasks see at /job and /work
    #[arg(long, value_name = "STORAGE")]
    home_storage: Option<String>,
    /// The storage that tasks see at /data
    #[arg(long, value_name = "STORAGE")]
    data_storage: Option<String>,
    /// Set any setting, such as maximums.run_time=7d or 'allowed_secrets=[wandb]'
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl VcSettingsFlags {
    /// Applies the flags over the settings in `--file` or, if there is no file, over `stored`.
    fn build_draft(&self, name: &str, stored: VirtualCluster) -> Result<MessageDraft<VirtualCluster>> {
        let mut draft = match &self.file {
            Some(file) => MessageDraft::from_non_empty_file(file)?,
            None => MessageDraft::from_message(stored),
        };
        draft.apply_assignments(&self.set)?;
        if let Some(field) =
            draft.changed_paths().iter().find(|field| ["uid", "caller_level"].contains(&field.as_str()))
        {
            return Err(CliError::Message(format!("{field}: only the server sets this field")));
        }

        if !self.gpus.is_empty() {
            draft.unset_field("quota.gpus")?;
        }
        for entry in &self.gpus {
            let (gpu_type, count) = entry.split_once('=').unwrap_or((ANY_GPU_TYPE, entry));
            let path = format!("quota.gpus.{}", gpu_type.trim());
            if draft.message.quota.as_ref().is_some_and(|quota| quota.gpus.contains_key(gpu_type.trim())) {
                return Err(CliError::Message(format!("--gpus: {} is given twice", quoted(gpu_type))));
            }
            draft.set_field(&path, count)?;
        }

        draft.apply_flags([
            ("quota.gpus_per_user", &self.user_gpus),
            ("quota.preemptible_gpus", &self.preemptible_gpus),
            ("quota.cpu", &self.cpu),
            ("quota.memory", &self.memory),
            ("namespace", &self.namespace),
            ("home_storage", &self.home_storage),
            ("data_storage", &self.data_storage),
        ])?;
        // The etag in a file that was made from another virtual cluster says nothing about this one.
        if self.file.is_some() && draft.message.name != name {
            draft.message.etag.clear();
        }
        draft.message.name = name.to_owned();
        Ok(draft)
    }
}

pub async fn fetch_all_vcs(client: &ApiClient) -> Result<ListVirtualClustersResponse> {
    let mut cluster = client.cluster();
    Ok(all_pages!(client, cluster.list_virtual_clusters(ListVirtualClustersRequest {}), virtual_clusters))
}

pub async fn fetch_vc(client: &ApiClient, name: String) -> Result<GetVirtualClusterResponse> {
    client.check_reply(client.cluster().get_virtual_cluster(GetVirtualClusterRequest { name }).await)
}

fn vc_row(vc: &VirtualCluster) -> [String; 9] {
    let VirtualCluster { name, namespace, drained, quota, home_storage, data_storage, .. } = vc.clone();
    let quota = quota.unwrap_or_default();
    let format_limit = |(gpu_type, count): (&String, _)| {
        if gpu_type == ANY_GPU_TYPE { format!("{count}") } else { format!("{gpu_type}={count}") }
    };
    let gpus = if quota.gpus.is_empty() {
        "no limit".into()
    } else {
        Vec::from_iter(quota.gpus.iter().map(format_limit)).join(",")
    };
    let state = if drained { "drained" } else { "open" };
    [
        name,
        vc.caller_level().as_str().into(),
        state.into(),
        gpus,
        display_or_blank(quota.gpus_per_user),
        display_or_blank(quota.preemptible_gpus),
        namespace,
        home_storage,
        data_storage,
    ]
}

fn vcs_table<'a>(vcs: impl IntoIterator<Item = &'a VirtualCluster>) -> String {
    let header = ["NAME", "YOUR LEVEL", "STATE", "GPUS", "PER USER", "PREEMPTIBLE", "NAMESPACE", "HOMES", "DATA"];
    format_table(header, vcs.into_iter().map(vc_row))
}

/// Returns the paths of the outermost settings that `before` has and `after` lacks.
fn removed_setting_paths(before: &Value, after: &Value) -> Vec<String> {
    let removed_under = |(key, value): (&String, &Value)| match after.get(key) {
        Some(kept) => removed_setting_paths(value, kept).into_iter().map(|path| format!("{key}.{path}")).collect(),
        None => vec![key.clone()],
    };
    before.as_object().into_iter().flatten().flat_map(removed_under).collect()
}

fn format_vc_details(reply: &GetVirtualClusterResponse, settings: &str) -> String {
    let vcs = std::slice::from_ref(reply);
    let nodes = reply.usage.iter().flat_map(|usage| &usage.nodes);
    let summary = vcs_table(&reply.virtual_cluster);
    [&summary, &vc_gpus_table(vcs), &user_gpus_table(vcs), &nodes_table(nodes), settings].join("\n\n")
}

impl ExecutableSubcommand for VcCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut cluster = client.cluster();
        match self {
            Self::Create { name, settings } => {
                let draft = settings.build_draft(&name, VirtualCluster::default())?;
                let request = CreateVirtualClusterRequest { virtual_cluster: Some(draft.message.clone()) };
                let reply =
                    draft.check_reply(client, "virtual_cluster", cluster.create_virtual_cluster(request).await)?;
                global_flags.print_reply(&reply, |reply| vcs_table(&reply.virtual_cluster))
            }
            Self::List => {
                global_flags.print_reply(&fetch_all_vcs(client).await?, |reply| vcs_table(&reply.virtual_clusters))
            }
            Self::Get { name, settings: only_settings } => {
                let reply = fetch_vc(client, name.unwrap_or_default()).await?;
                let vc = reply.virtual_cluster.clone().unwrap_or_default();
                // Only the server sets `uid` and `caller_level`, so they are left out of the printed settings.
                let settings = print::format_yaml(&VirtualCluster { uid: 0, caller_level: 0, ..vc })?;
                global_flags.print_reply(&reply, |reply| {
                    if only_settings { settings } else { format_vc_details(reply, &settings) }
                })
            }
            Self::Update { name, settings, unset, drain, undrain } => {
                // A field mask cannot name one key of a map, so the stored map is fetched, changed and sent whole.
                let stored = fetch_vc(client, name.clone()).await?.virtual_cluster.unwrap_or_default();
                let mut draft = settings.build_draft(&name, VirtualCluster { caller_level: 0, ..stored.clone() })?;
                // A file from `yard vc get --settings` has the etag of the settings that it was made from.
                if draft.message.etag.is_empty() {
                    draft.message.etag.clone_from(&stored.etag);
                }
                // A file that was saved before the virtual cluster was drained must not undrain it.
                draft.message.drained |= settings.file.is_some() && stored.drained;
                unset.iter().try_for_each(|path| draft.unset_field(path))?;
                let has_no_gpu_quota = draft.message.quota.as_ref().is_none_or(|quota| quota.gpus.is_empty());
                if has_no_gpu_quota && unset.iter().any(|path| path.starts_with("quota.gpus.")) {
                    let problem =
                        "with no GPU type left there is no limit; write --gpus 0 for no GPUs, or --unset quota.gpus";
                    return Err(CliError::Message(problem.into()));
                }
                draft.apply_flags([("drained", &(drain || undrain).then(|| drain.to_string()))])?;

                // A file replaces all the settings, which the mask `*` asks for.
                let paths = if settings.file.is_some() { vec!["*".into()] } else { draft.changed_paths() };
                let update_mask = non_empty_field_mask(paths)?;
                let request = UpdateVirtualClusterRequest { virtual_cluster: Some(draft.message.clone()), update_mask };
                let reply =
                    draft.check_reply(client, "virtual_cluster", cluster.update_virtual_cluster(request).await)?;

                let options = prost_reflect::SerializeOptions::new().use_proto_field_name(true);
                let as_json = |vc: &VirtualCluster| to_json(vc, &options).unwrap_or_default();
                let updated = reply.virtual_cluster.clone().unwrap_or_default();
                let cleared = removed_setting_paths(&as_json(&stored), &as_json(&updated));
                if settings.file.is_some() && !cleared.is_empty() {
                    print::stderr_line(format_args!(
                        "Cleared the settings that the file leaves out: {}.",
                        cleared.join(", ")
                    ));
                }
                global_flags.print_reply(&reply, |reply| vcs_table(&reply.virtual_cluster))
            }
            Self::Delete { name } => {
                let reply = cluster.delete_virtual_cluster(DeleteVirtualClusterRequest { name: name.clone() }).await;
                global_flags.print_deleted(&client.check_reply(reply)?, "virtual cluster", &name)
            }
        }
    }
}
