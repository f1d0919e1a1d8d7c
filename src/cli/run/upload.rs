//! Implements `yard upload`, which stores code on the server without submitting a task.

use std::{path::PathBuf, process::ExitCode};

use super::{code_upload::upload_folders, git_version::find_git_version};
use crate::{
    cli::{ApiClient, GlobalFlags, Result},
    proto::TaskSpec,
};

/// The arguments of `yard upload`.
#[derive(clap::Args)]
pub struct UploadArgs {
    /// The folder to upload. The files of several folders are merged into one upload
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl UploadArgs {
    /// Prints the upload's id. The JSON output is a spec with the fields `code` and `git`.
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let git = find_git_version(&self.folders[0]);
        let code = Some(upload_folders(client, &self.folders, false).await?);
        self.global_flags.print_reply(&TaskSpec { code, git, ..TaskSpec::default() }, |spec| spec.code().to_owned())
    }
}
