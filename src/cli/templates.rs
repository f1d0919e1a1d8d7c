//! `yard template`.

use std::{path::PathBuf, process::ExitCode};

use super::{
    Client, Common, Result, Subcommand, all_pages,
    draft::Draft,
    print::{self, FULL_TIME, clock, table},
};
use crate::proto::*;

#[derive(clap::Subcommand)]
pub enum Templates {
    /// Create or replace a template: your own, unless --vc or --cluster says otherwise
    Put {
        #[command(flatten)]
        which: Which,
        /// A spec file, which need not say what to run; - reads standard input
        #[arg(required_unless_present = "set")]
        file: Option<PathBuf>,
        /// Set any field of the spec, such as resources.gpus=2
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<String>,
    },
    /// Print a template as a spec file; by default, the one that `yard run --template` would find
    Get(Which),
    /// List the templates that you may use
    List {
        /// Leave out those of other virtual clusters
        #[arg(long)]
        vc: Option<String>,
    },
    /// Delete a template: your own, unless --vc or --cluster says otherwise
    Delete(Which),
}

#[derive(clap::Args)]
pub struct Which {
    name: String,
    /// That of this virtual cluster
    #[arg(long, conflicts_with = "cluster")]
    vc: Option<String>,
    /// That of the whole cluster
    #[arg(long)]
    cluster: bool,
}

impl Which {
    fn parts(self) -> (String, i32, String) {
        let scope = match (&self.vc, self.cluster) {
            (Some(_), _) => TemplateScope::VirtualCluster,
            (_, true) => TemplateScope::Cluster,
            _ => TemplateScope::Unspecified,
        };
        (self.name, scope.into(), self.vc.unwrap_or_default())
    }
}

fn templates<'a>(templates: impl IntoIterator<Item = &'a Template>) -> String {
    let row = |template: &Template| {
        let scope = format!("{} {}", template.scope().word(), template.holder());
        [template.name.clone(), scope, template.updated_by.clone(), clock(template.update_time, FULL_TIME)]
    };
    table(["NAME", "SCOPE", "UPDATED BY", "UPDATED"], templates.into_iter().map(row))
}

impl Subcommand for Templates {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode> {
        let mut service = client.templates();
        match self {
            Self::Put { which, file, set } => {
                let mut draft =
                    file.map_or_else(|| Ok(Draft::<TaskSpec>::default()), |file| Draft::open_filled(&file))?;
                draft.assign(&set)?;
                let (name, scope, virtual_cluster) = which.parts();
                let template =
                    Template { name, scope, virtual_cluster, spec: Some(draft.message.clone()), ..Template::default() };
                let reply = service.put_template(PutTemplateRequest { template: Some(template) }).await;
                common.show(&draft.reply(client, "template.spec", reply)?, |reply| templates(&reply.template))
            }
            Self::Get(which) => {
                let (name, scope, virtual_cluster) = which.parts();
                let reply =
                    client.reply(service.get_template(GetTemplateRequest { name, scope, virtual_cluster }).await)?;
                let yaml = print::yaml(&reply.template.clone().and_then(|template| template.spec).unwrap_or_default())?;
                common.show(&reply, |_| yaml)
            }
            Self::List { vc } => {
                let all = all_pages!(
                    client,
                    service.list_templates(ListTemplatesRequest { virtual_cluster: vc.unwrap_or_default() }),
                    templates
                );
                common.show(&all, |all| templates(&all.templates))
            }
            Self::Delete(which) => {
                let (name, scope, virtual_cluster) = which.parts();
                let reply =
                    service.delete_template(DeleteTemplateRequest { name: name.clone(), scope, virtual_cluster }).await;
                common.deleted(&client.reply(reply)?, "template", &name)
            }
        }
    }
}
