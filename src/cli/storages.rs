//! `yard storage`.

use std::{process::ExitCode, time::Duration};

use super::{
    Client, Common, Failure, Result, Subcommand, all_pages,
    draft::Draft,
    mask,
    print::{self, table},
    run,
};
use crate::{domain::time, proto::*};

#[derive(clap::Subcommand)]
pub enum Storages {
    /// Add a storage to a virtual cluster
    #[command(mut_arg("url", |url| url.required(true)))]
    Create(Settings),
    /// List the storages that you may mount
    List {
        /// Only those of this virtual cluster
        #[arg(long)]
        vc: Option<String>,
    },
    /// Show one storage
    Get(Which),
    /// Change a storage
    Update {
        #[command(flatten)]
        settings: Settings,
        /// Make it writable again
        #[arg(long, conflicts_with = "read_only")]
        writable: bool,
        /// Clear a setting, such as credentials_secret or metadata.owner
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
    },
    /// Forget a storage; its files stay
    Delete(Which),
    /// Run a job that writes a random id to a storage, reads it back and deletes it
    Probe {
        #[command(flatten)]
        which: Which,
        /// When to give up and kill the job, since Kubernetes waits for a missing volume
        #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = time::duration)]
        timeout: Duration,
    },
}

#[derive(clap::Args)]
pub struct Which {
    name: String,
    /// Its virtual cluster [default: as for `yard run`]
    #[arg(long, default_value = "", hide_default_value = true)]
    vc: String,
}

#[derive(clap::Args)]
pub struct Settings {
    #[command(flatten)]
    which: Which,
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

impl Settings {
    fn draft(&self, stored: Storage) -> Result<Draft<Storage>> {
        let mut draft =
            Draft::of(Storage { name: self.which.name.clone(), virtual_cluster: self.which.vc.clone(), ..stored });
        let [read_only, holds_homes] = [self.read_only, self.holds_homes].map(|flag| flag.then(|| "true".into()));
        draft.set_flags([
            ("url", &self.url),
            ("credentials_secret", &self.secret),
            ("mount_path", &self.mount_path),
            ("read_only", &read_only),
            ("holds_homes", &holds_homes),
        ])?;
        draft.assign(&Vec::from_iter(self.metadata.iter().map(|entry| format!("metadata.{entry}"))))?;
        Ok(draft)
    }
}

fn storages<'a>(storages: impl IntoIterator<Item = &'a Storage>) -> String {
    let row = |storage: &Storage| {
        let Storage { name, virtual_cluster, url, mount_path, read_only, .. } = storage.clone();
        let mode = match (storage.holds_homes, read_only) {
            (true, _) => "homes",
            (_, true) => "read-only",
            _ => "writable",
        };
        [name, virtual_cluster, storage.r#type().word().into(), url, mount_path, mode.into()]
    };
    table(["NAME", "VC", "TYPE", "URL", "MOUNT PATH", "MODE"], storages.into_iter().map(row))
}

async fn get(client: &Client, Which { name, vc }: &Which) -> Result<GetStorageResponse> {
    client.reply(
        client.cluster().get_storage(GetStorageRequest { name: name.clone(), virtual_cluster: vc.clone() }).await,
    )
}

impl Subcommand for Storages {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let mut cluster = client.cluster();
        match self {
            Self::Create(settings) => {
                let draft = settings.draft(Storage::default())?;
                let reply = cluster.create_storage(CreateStorageRequest { storage: Some(draft.message.clone()) }).await;
                common.show(&draft.reply(client, "storage", reply)?, |reply| storages(&reply.storage))
            }
            Self::List { vc } => {
                let all = all_pages!(
                    client,
                    cluster.list_storages(ListStoragesRequest { virtual_cluster: vc.unwrap_or_default() }),
                    storages
                );
                common.show(&all, |all| storages(&all.storages))
            }
            Self::Get(which) => {
                let reply = get(client, &which).await?;
                let yaml = print::yaml(&reply.storage.clone().unwrap_or_default())?;
                common.show(&reply, |_| yaml)
            }
            Self::Update { settings, writable, unset } => {
                let mut draft = settings.draft(get(client, &settings.which).await?.storage.unwrap_or_default())?;
                unset
                    .iter()
                    .map(String::as_str)
                    .chain(writable.then_some("read_only"))
                    .try_for_each(|path| draft.unset(path))?;
                let request =
                    UpdateStorageRequest { storage: Some(draft.message.clone()), update_mask: mask(draft.changed())? };
                let reply = draft.reply(client, "storage", cluster.update_storage(request).await)?;
                common.show(&reply, |reply| storages(&reply.storage))
            }
            Self::Delete(Which { name, vc }) => {
                let reply =
                    cluster.delete_storage(DeleteStorageRequest { name: name.clone(), virtual_cluster: vc }).await;
                common.deleted(&client.reply(reply)?, "storage", &name)
            }
            Self::Probe { which: Which { name, vc }, timeout } => {
                let reply =
                    client.reply(cluster.probe_storage(ProbeStorageRequest { name, virtual_cluster: vc }).await)?;
                let id = reply.task.unwrap_or_default().id;
                if let Ok(ended) = tokio::time::timeout(timeout, run::show(client, &id, common)).await {
                    return ended;
                }
                let (why, timeout) = (client.task(&id).await?.message, time::format_duration(timeout));
                client.reply(client.jobs().kill_job(KillJobRequest { id }).await)?;
                Err(Failure::Input(format!(
                    "the probe did not end within its --timeout of {timeout}, and was killed. {why}"
                )))
            }
        }
    }
}
