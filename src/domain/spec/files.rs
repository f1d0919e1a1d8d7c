//! A spec's mounts, job folders and secrets, as far as they can be checked without the directory.

use std::collections::{BTreeMap, HashSet};

use super::names::{check_dns_name, check_simple_name};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            path,
            path::RelativePath,
        },
        excerpt, quoted,
    },
    proto,
    proto::TaskSpec,
};

const MAX_MOUNTS: usize = 64;
const MAX_SECRETS_PER_SPEC: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub struct ParsedMount {
    pub storage: String,
    pub path: Option<String>,
    pub sub_path: RelativePath,
    pub read_only: bool,
}

/// From the roots of their storages.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskFolders {
    pub job: Option<RelativePath>,
    pub work: Option<RelativePath>,
    pub data: Option<RelativePath>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum SecretSource {
    Personal(String),
    /// A key of a Kubernetes Secret.
    Kubernetes {
        secret: String,
        key: String,
    },
}

impl SecretSource {
    pub fn personal_name(&self) -> Option<&str> {
        if let Self::Personal(name) = self { Some(name) } else { None }
    }
}

pub fn parse_mounts(spec: &TaskSpec) -> Result<Vec<ParsedMount>> {
    require(spec.mounts.len() <= MAX_MOUNTS, || format!("there are more than the limit of {MAX_MOUNTS}"))
        .at_field("mounts")?;
    let mut paths = HashSet::new();
    let mut parse = |mount: &proto::Mount| {
        require(!mount.storage().is_empty(), || "is missing".into()).at_field("storage")?;
        let path = mount.path.as_deref().map(path::parse_mount_point).transpose().at_field("path")?;
        if let Some(path) = path.as_ref().filter(|path| !paths.insert((*path).clone())) {
            return Err(Error::invalid("path", format!("another mount is at {} too", quoted(path))));
        }
        let sub_path = RelativePath::parse(mount.sub_path()).at_field("sub_path")?;
        Ok(ParsedMount { storage: mount.storage().to_owned(), path, sub_path, read_only: mount.read_only() })
    };
    let numbered = spec.mounts.iter().enumerate();
    numbered
        .map(|(index, mount)| parse(mount).map_err(|error| error.under_field(&format!("mounts[{index}]"))))
        .collect()
}

pub fn parse_folders(spec: &TaskSpec) -> Result<TaskFolders> {
    let parse = |text: &Option<String>| text.as_deref().map(RelativePath::parse).transpose();
    Ok(TaskFolders {
        job: parse(&spec.job_path).at_field("job_path")?,
        work: parse(&spec.work_path).at_field("work_path")?,
        data: parse(&spec.data_path).at_field("data_path")?,
    })
}

/// No message quotes what a variable names: someone may have put the secret itself there.
pub fn parse_secrets(spec: &TaskSpec) -> Result<BTreeMap<String, SecretSource>> {
    require(spec.secret_env.len() <= MAX_SECRETS_PER_SPEC, || {
        format!("there are more than the limit of {MAX_SECRETS_PER_SPEC}")
    })
    .at_field("secret_env")?;
    let parse = |variable: &str, source: &str| {
        super::names::check_shell_variable_name(variable)?;
        let ours = variable.starts_with("YARD_") || variable.ends_with("_VISIBLE_DEVICES");
        require(!ours, || "Marshalyard sets that variable".into())?;
        require(!spec.env.contains_key(variable), || "is in `env` too".into())?;
        let parsed = match source.split_once('/') {
            None => check_simple_name(source).map(|()| SecretSource::Personal(source.to_owned())),
            Some((secret, key)) => (check_dns_name(secret).and(check_simple_name(key)))
                .map(|()| SecretSource::Kubernetes { secret: secret.to_owned(), key: key.to_owned() }),
        };
        parsed.map_err(|_| "write the name of a personal secret, or SECRET/KEY for a Kubernetes Secret".to_owned())
    };
    let entry = |(variable, source): (&String, &String)| {
        Ok((variable.clone(), parse(variable, source).at_field(format_args!("secret_env.{}", excerpt(variable, 60)))?))
    };
    spec.secret_env.iter().map(entry).collect()
}
