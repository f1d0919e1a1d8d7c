//! Implements `yard storage`. A storage is a volume or a bucket that an admin has registered for tasks to mount.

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

/// The subcommands of `yard storage`.
#[derive(clap::Subcommand)]
pub enum StorageCommand {
    /// Register an existing volume, folder or bucket as a storage of a virtual cluster
    #[command(mut_arg("url", |url| url.required(true)))]
    Create(StorageFlags),
    /// List the storages that you may mount
    List {
        /// List only the storages of this virtual cluster
        #[arg(long)]
        vc: Option<String>,
    },
    /// Show a storage's settings
    Get(StorageNameArgs),
    /// Change a storage's settings
    Update {
        #[command(flatten)]
        settings: StorageFlags,
        /// Undo --read-only, so that tasks can write to the storage again
        #[arg(long, conflicts_with = "read_only")]
        writable: bool,
        /// Clear a setting, such as credentials_secret or metadata.owner
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
    },
    /// Remove a storage from its virtual cluster. Its files are not deleted
    Delete(StorageNameArgs),
    /// Test a storage with a job that writes a random id to it, reads the id back and deletes it
    Probe {
        #[command(flatten)]
        name_args: StorageNameArgs,
        /// How long to wait before killing the job. Kubernetes would wait for a missing volume for ever
        #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = time::parse_duration)]
        timeout: Duration,
    },
}

/// The arguments that identify a storage.
#[derive(clap::Args)]
pub struct StorageNameArgs {
    /// The storage's name
    name: String,
    /// The storage's virtual cluster [default: your only virtual cluster, or else `default`]
    #[arg(long, default_value = "", hide_default_value = true)]
    vc: String,
}

/// The flags that set a storage's settings, for `create` and `update`.
#[derive(clap::Args)]
pub struct StorageFlags {
    #[command(flatten)]
    name_args: StorageNameArgs,
    /// Where the files are: pvc://CLAIM, nfs://SERVER/PATH, file:///PATH, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX
    #[arg(long)]
    url: Option<String>,
    /// For a bucket, the name of the Kubernetes Secret that holds its credentials
    #[arg(long)]
    secret: Option<String>,
    /// Where the storage is mounted in a task that gives no path of its own [default: /mnt/NAME]
    #[arg(long, value_name = "PATH")]
    mount_path: Option<String>,
    /// Mount the storage read-only in every task
    #[arg(long)]
    read_only: bool,
    /// Reserve the storage for users' home folders, so that no task can mount it directly
    #[arg(long)]
    holds_homes: bool,
    /// Attach a note for people to read, such as owner=ana
    #[arg(long, value_name = "KEY=VALUE")]
    metadata: Vec<String>,
}

impl StorageFlags {
    /// Returns the `stored` settings with the flags applied over them.
    fn build_draft(&self, stored: Storage) -> Result<MessageDraft<Storage>> {
        let mut draft = MessageDraft::from_message(Storage {
            name: self.name_args.name.clone(),
            virtual_cluster: self.name_args.vc.clone(),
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
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut cluster = client.cluster();
        match self {
            Self::Create(settings) => {
                let draft = settings.build_draft(Storage::default())?;
                let reply = cluster.create_storage(CreateStorageRequest { storage: Some(draft.message.clone()) }).await;
                let reply = draft.check_reply(client, "storage", reply)?;
                global_flags.print_reply(&reply, |reply| storages_table(&reply.storage))
            }
            Self::List { vc } => {
                let reply = all_pages!(
                    client,
                    cluster.list_storages(ListStoragesRequest { virtual_cluster: vc.unwrap_or_default() }),
                    storages
                );
                global_flags.print_reply(&reply, |reply| storages_table(&reply.storages))
            }
            Self::Get(name_args) => {
                let reply = fetch_storage(client, &name_args).await?;
                let yaml = print::format_yaml(&reply.storage.clone().unwrap_or_default())?;
                global_flags.print_reply(&reply, |_| yaml)
            }
            Self::Update { settings, writable, unset } => {
                let stored = fetch_storage(client, &settings.name_args).await?.storage.unwrap_or_default();
                let mut draft = settings.build_draft(stored)?;
                for path in &unset {
                    draft.unset_field(path)?;
                }
                if writable {
                    draft.unset_field("read_only")?;
                }

                let request = UpdateStorageRequest {
                    storage: Some(draft.message.clone()),
                    update_mask: non_empty_field_mask(draft.changed_paths())?,
                };
                let reply = draft.check_reply(client, "storage", cluster.update_storage(request).await)?;
                global_flags.print_reply(&reply, |reply| storages_table(&reply.storage))
            }
            Self::Delete(StorageNameArgs { name, vc }) => {
                let reply =
                    cluster.delete_storage(DeleteStorageRequest { name: name.clone(), virtual_cluster: vc }).await;
                global_flags.print_deleted(&client.check_reply(reply)?, "storage", &name)
            }
            Self::Probe { name_args: StorageNameArgs { name, vc }, timeout } => {
                let reply = client
                    .check_reply(cluster.probe_storage(ProbeStorageRequest { name, virtual_cluster: vc }).await)?;
                let id = reply.task.unwrap_or_default().id;
                if let Ok(outcome) =
                    tokio::time::timeout(timeout, run::print_job_until_end(client, &id, global_flags)).await
                {
                    return outcome;
                }

                let task_message = client.get_task(&id).await?.message;
                let timeout = time::format_duration(timeout);
                client.check_reply(client.jobs().kill_job(KillJobRequest { id }).await)?;
                Err(CliError::Message(format!(
                    "the probe did not end within its --timeout of {timeout}, and was killed. {task_message}"
                )))
            }
        }
    }
}
