//! `yard storage`.

use std::{process::ExitCode, time::Duration};

use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        input::draft::MessageDraft,
        non_empty_field_mask,
        output::{print, print::format_table},
        run,
    },
    domain::base::time,
    proto::*,
};

#[derive(clap::Subcommand)]
pub enum StorageCommand {
    /// Add a storage to a virtual cluster
    #[command(mut_arg("url", |url| url.required(true)))]
    Create(StorageFlags),
    /// List the storages that you may mount
    List {
        /// Only those of this virtual cluster
        #[arg(long)]
        vc: Option<String>,
    },
    /// Show one storage
    Get(StorageNameArgs),
    /// Change a storage
    Update {
        #[command(flatten)]
        settings: StorageFlags,
        /// Make it writable again
        #[arg(long, conflicts_with = "read_only")]
        writable: bool,
        /// Clear a setting, such as credentials_secret or metadata.owner
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
    },
    /// Forget a storage; its files stay
    Delete(StorageNameArgs),
    /// Run a job that writes a random id to a storage, reads it back and deletes it
    Probe {
        #[command(flatten)]
        which: StorageNameArgs,
        /// When to give up and kill the job, since Kubernetes waits for a missing volume
        #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = time::parse_duration)]
        timeout: Duration,
    },
}

#[derive(clap::Args)]
pub struct StorageNameArgs {
    name: String,
    /// Its virtual cluster [default: as for `yard run`]
    #[arg(long, default_value = "", hide_default_value = true)]
    vc: String,
}

#[derive(clap::Args)]
pub struct StorageFlags {
    #[command(flatten)]
    which: StorageNameArgs,
    /// pvc://CLAIM, nfs://SERVER/PATH, file:///PATH, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX
    #[arg(long)]
    url: Option<String>,
    /// For a bucket: the Kubernetes Secret with its credentials
    #[arg(long)]
    secret: Option<String>,
    /// Where tasks find it unless they say otherwise [default: /mnt/NAME]
    #[arg(long, value_name = "PATH")]
    mount_path: Option<String>,
    /// Mount it read-only in every task
    #[arg(long)]
    read_only: bool,
    /// It is for users' homes: let no task mount it
    #[arg(long)]
    holds_homes: bool,
    /// A note for people
    #[arg(long, value_name = "KEY=VALUE")]
    metadata: Vec<String>,
}

impl StorageFlags {
    fn build_draft(&self, stored: Storage) -> Result<MessageDraft<Storage>> {
        let mut draft = MessageDraft::from_message(Storage {
            name: self.which.name.clone(),
            virtual_cluster: self.which.vc.clone(),
            ..stored
        });
        let [read_only, holds_homes] = [self.read_only, self.holds_homes].map(|flag| flag.then(|| "true".into()));
        draft.apply_flags([
            ("url", &self.url),
            ("credentials_secret", &self.secret),
            ("mount_path", &self.mount_path),
            ("read_only", &read_only),
            ("holds_homes", &holds_homes),
        ])?;
        draft.apply_assignments(&Vec::from_iter(self.metadata.iter().map(|entry| format!("metadata.{entry}"))))?;
        Ok(draft)
    }
}

fn storages_table<'a>(storages: impl IntoIterator<Item = &'a Storage>) -> String {
    let row = |storage: &Storage| {
        let Storage { name, virtual_cluster, url, mount_path, read_only, .. } = storage.clone();
        let mode = match (storage.holds_homes, read_only) {
            (true, _) => "homes",
            (_, true) => "read-only",
            _ => "writable",
        };
        [name, virtual_cluster, storage.r#type().as_str().into(), url, mount_path, mode.into()]
    };
    format_table(["NAME", "VC", "TYPE", "URL", "MOUNT PATH", "MODE"], storages.into_iter().map(row))
}

async fn fetch_storage(
    client: &ApiClient,
    StorageNameArgs { name, vc }: &StorageNameArgs,
) -> Result<GetStorageResponse> {
    client.check_reply(
        client.cluster().get_storage(GetStorageRequest { name: name.clone(), virtual_cluster: vc.clone() }).await,
    )
}

impl ExecutableSubcommand for StorageCommand {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
        let mut cluster = client.cluster();
        match self {
            Self::Create(settings) => {
                let draft = settings.build_draft(Storage::default())?;
                let reply = cluster.create_storage(CreateStorageRequest { storage: Some(draft.message.clone()) }).await;
                common
                    .print_reply(&draft.check_reply(client, "storage", reply)?, |reply| storages_table(&reply.storage))
            }
            Self::List { vc } => {
                let all = all_pages!(
                    client,
                    cluster.list_storages(ListStoragesRequest { virtual_cluster: vc.unwrap_or_default() }),
                    storages
                );
                common.print_reply(&all, |all| storages_table(&all.storages))
            }
            Self::Get(which) => {
                let reply = fetch_storage(client, &which).await?;
                let yaml = print::format_yaml(&reply.storage.clone().unwrap_or_default())?;
                common.print_reply(&reply, |_| yaml)
            }
            Self::Update { settings, writable, unset } => {
                let mut draft =
                    settings.build_draft(fetch_storage(client, &settings.which).await?.storage.unwrap_or_default())?;
                unset
                    .iter()
                    .map(String::as_str)
                    .chain(writable.then_some("read_only"))
                    .try_for_each(|path| draft.unset_field(path))?;
                let request = UpdateStorageRequest {
                    storage: Some(draft.message.clone()),
                    update_mask: non_empty_field_mask(draft.changed_paths())?,
                };
                let reply = draft.check_reply(client, "storage", cluster.update_storage(request).await)?;
                common.print_reply(&reply, |reply| storages_table(&reply.storage))
            }
            Self::Delete(StorageNameArgs { name, vc }) => {
                let reply =
                    cluster.delete_storage(DeleteStorageRequest { name: name.clone(), virtual_cluster: vc }).await;
                common.print_deleted(&client.check_reply(reply)?, "storage", &name)
            }
            Self::Probe { which: StorageNameArgs { name, vc }, timeout } => {
                let reply = client
                    .check_reply(cluster.probe_storage(ProbeStorageRequest { name, virtual_cluster: vc }).await)?;
                let id = reply.task.unwrap_or_default().id;
                if let Ok(ended) = tokio::time::timeout(timeout, run::print_job_until_end(client, &id, common)).await {
                    return ended;
                }
                let (why, timeout) = (client.get_task(&id).await?.message, time::format_duration(timeout));
                client.check_reply(client.jobs().kill_job(KillJobRequest { id }).await)?;
                Err(CliError::Message(format!(
                    "the probe did not end within its --timeout of {timeout}, and was killed. {why}"
                )))
            }
        }
    }
}
