//! Implements `yard template`, which manages the named partial specs that tasks can start from.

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

/// The subcommands of `yard template`.
#[derive(clap::Subcommand)]
pub enum TemplateCommand {
    /// Create or replace a template. It is your personal template unless you give --vc or --cluster
    Put {
        #[command(flatten)]
        name_args: TemplateNameArgs,
        /// A spec file in YAML or JSON, which may leave out the command; - reads standard input
        #[arg(required_unless_present = "set")]
        file: Option<PathBuf>,
        /// Set any field of the spec, such as resources.gpus=2
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<String>,
    },
    /// Print a template as a spec file. Without --vc or --cluster, print the one that `yard run --template` would use
    Get(TemplateNameArgs),
    /// List the templates that you may use
    List {
        /// Leave out the templates of virtual clusters other than this one
        #[arg(long)]
        vc: Option<String>,
    },
    /// Delete a template. It is your personal template unless you give --vc or --cluster
    Delete(TemplateNameArgs),
}

/// The arguments that identify a template: its name and its scope.
#[derive(clap::Args)]
pub struct TemplateNameArgs {
    /// The template's name
    name: String,
    /// The template belongs to this virtual cluster
    #[arg(long, conflicts_with = "cluster")]
    vc: Option<String>,
    /// The template belongs to the whole cluster
    #[arg(long)]
    cluster: bool,
}

impl TemplateNameArgs {
    /// Returns the three request fields that identify the template. The `i32` is a `TemplateScope`.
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
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut service = client.templates();
        match self {
            Self::Put { name_args, file, set } => {
                let mut draft = match file {
                    Some(file) => MessageDraft::from_non_empty_file(&file)?,
                    None => MessageDraft::<TaskSpec>::default(),
                };
                draft.apply_assignments(&set)?;

                let (name, scope, virtual_cluster) = name_args.into_name_scope_and_vc();
                let template =
                    Template { name, scope, virtual_cluster, spec: Some(draft.message.clone()), ..Template::default() };
                let reply = service.put_template(PutTemplateRequest { template: Some(template) }).await;
                let reply = draft.check_reply(client, "template.spec", reply)?;
                global_flags.print_reply(&reply, |reply| templates_table(&reply.template))
            }
            Self::Get(name_args) => {
                let (name, scope, virtual_cluster) = name_args.into_name_scope_and_vc();
                let request = GetTemplateRequest { name, scope, virtual_cluster };
                let reply = client.check_reply(service.get_template(request).await)?;
                let spec = reply.template.clone().and_then(|template| template.spec).unwrap_or_default();
                let yaml = print::format_yaml(&spec)?;
                global_flags.print_reply(&reply, |_| yaml)
            }
            Self::List { vc } => {
                let reply = all_pages!(
                    client,
                    service.list_templates(ListTemplatesRequest { virtual_cluster: vc.unwrap_or_default() }),
                    templates
                );
                global_flags.print_reply(&reply, |reply| templates_table(&reply.templates))
            }
            Self::Delete(name_args) => {
                let (name, scope, virtual_cluster) = name_args.into_name_scope_and_vc();
                let reply =
                    service.delete_template(DeleteTemplateRequest { name: name.clone(), scope, virtual_cluster }).await;
                global_flags.print_deleted(&client.check_reply(reply)?, "template", &name)
            }
        }
    }
}
