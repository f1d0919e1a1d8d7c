//! `yard template`.

use std::{path::PathBuf, process::ExitCode};

use crate::{
    cli::{
        ApiClient, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        input::draft::MessageDraft,
        output::{
            print,
            print::{FULL_TIME_FORMAT, format_local_time, format_table},
        },
    },
    proto::*,
};

#[derive(clap::Subcommand)]
pub enum TemplateCommand {
    /// Create or replace a template: your own, unless --vc or --cluster says otherwise
    Put {
        #[command(flatten)]
        which: TemplateNameArgs,
        /// A spec file, which need not say what to run; - reads standard input
        #[arg(required_unless_present = "set")]
        file: Option<PathBuf>,
        /// Set any field of the spec, such as resources.gpus=2
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<String>,
    },
    /// Print a template as a spec file; by default, the one that `yard run --template` would find
    Get(TemplateNameArgs),
    /// List the templates that you may use
    List {
        /// Leave out those of other virtual clusters
        #[arg(long)]
        vc: Option<String>,
    },
    /// Delete a template: your own, unless --vc or --cluster says otherwise
    Delete(TemplateNameArgs),
}

#[derive(clap::Args)]
pub struct TemplateNameArgs {
    name: String,
    /// That of this virtual cluster
    #[arg(long, conflicts_with = "cluster")]
    vc: Option<String>,
    /// That of the whole cluster
    #[arg(long)]
    cluster: bool,
}

impl TemplateNameArgs {
    fn into_name_scope_and_vc(self) -> (String, i32, String) {
        let scope = match (&self.vc, self.cluster) {
            (Some(_), _) => TemplateScope::VirtualCluster,
            (_, true) => TemplateScope::Cluster,
            _ => TemplateScope::Unspecified,
        };
        (self.name, scope.into(), self.vc.unwrap_or_default())
    }
}

fn templates_table<'a>(templates: impl IntoIterator<Item = &'a Template>) -> String {
    let row = |template: &Template| {
        let scope = format!("{} {}", template.scope().as_str(), template.owner_name());
        [
            template.name.clone(),
            scope,
            template.updated_by.clone(),
            format_local_time(template.update_time, FULL_TIME_FORMAT),
        ]
    };
    format_table(["NAME", "SCOPE", "UPDATED BY", "UPDATED"], templates.into_iter().map(row))
}

impl ExecutableSubcommand for TemplateCommand {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
        let mut service = client.templates();
        match self {
            Self::Put { which, file, set } => {
                let mut draft = file.map_or_else(
                    || Ok(MessageDraft::<TaskSpec>::default()),
                    |file| MessageDraft::from_non_empty_file(&file),
                )?;
                draft.apply_assignments(&set)?;
                let (name, scope, virtual_cluster) = which.into_name_scope_and_vc();
                let template =
                    Template { name, scope, virtual_cluster, spec: Some(draft.message.clone()), ..Template::default() };
                let reply = service.put_template(PutTemplateRequest { template: Some(template) }).await;
                common.print_reply(&draft.check_reply(client, "template.spec", reply)?, |reply| {
                    templates_table(&reply.template)
                })
            }
            Self::Get(which) => {
                let (name, scope, virtual_cluster) = which.into_name_scope_and_vc();
                let reply = client
                    .check_reply(service.get_template(GetTemplateRequest { name, scope, virtual_cluster }).await)?;
                let yaml =
                    print::format_yaml(&reply.template.clone().and_then(|template| template.spec).unwrap_or_default())?;
                common.print_reply(&reply, |_| yaml)
            }
            Self::List { vc } => {
                let all = all_pages!(
                    client,
                    service.list_templates(ListTemplatesRequest { virtual_cluster: vc.unwrap_or_default() }),
                    templates
                );
                common.print_reply(&all, |all| templates_table(&all.templates))
            }
            Self::Delete(which) => {
                let (name, scope, virtual_cluster) = which.into_name_scope_and_vc();
                let reply =
                    service.delete_template(DeleteTemplateRequest { name: name.clone(), scope, virtual_cluster }).await;
                common.print_deleted(&client.check_reply(reply)?, "template", &name)
            }
        }
    }
}
