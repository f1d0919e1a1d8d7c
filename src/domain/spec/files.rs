//! This module parses a spec's mounts, job folders and secrets. Whether the storages and secrets exist is checked
//! later, in `domain::tenancy`.

use std::collections::{BTreeMap, HashSet};

use super::names::{check_dns_name, check_shell_variable_name, check_simple_name};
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

/// A checked entry of a spec's `mounts`.
#[derive(Debug, Clone, PartialEq)]
pub struct ParsedMount {
    /// The name of the storage.
    pub storage: String,
    /// The mount point, if the spec gives one.
    pub path: Option<String>,
    /// The folder to mount, relative to the storage's root.
    pub sub_path: RelativePath,
    pub read_only: bool,
}

/// A spec's `job_path`, `work_path` and `data_path`, each relative to the root of its storage.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskFolders {
    pub job: Option<RelativePath>,
    pub work: Option<RelativePath>,
    pub data: Option<RelativePath>,
}

/// Where the value of a variable in `secret_env` comes from.
#[derive(Debug, Clone, PartialEq)]
pub enum SecretSource {
    /// The owner's personal secret of this name.
    Personal(String),
    /// A key of a Kubernetes Secret.
    Kubernetes { secret: String, key: String },
}

impl SecretSource {
    /// Returns the name of the personal secret, or `None` if the source is a Kubernetes Secret.
    pub fn personal_name(&self) -> Option<&str> {
        if let Self::Personal(name) = self { Some(name) } else { None }
    }
}

pub fn parse_mounts(spec: &TaskSpec) -> Result<Vec<ParsedMount>> {
    require(spec.mounts.len() <= MAX_MOUNTS, || format!("there are more than the limit of {MAX_MOUNTS} mounts"))
        .at_field("mounts")?;

    let mut used_paths = HashSet::new();
    let mut mounts = Vec::new();
    for (index, mount) in spec.mounts.iter().enumerate() {
        let parsed = parse_mount(mount, &mut used_paths);
        mounts.push(parsed.map_err(|error| error.under_field(&format!("mounts[{index}]")))?);
    }
    Ok(mounts)
}

/// Parses one mount, and adds its mount point to `used_paths`. A mount point that is already in use is refused.
fn parse_mount(mount: &proto::Mount, used_paths: &mut HashSet<String>) -> Result<ParsedMount> {
    require(!mount.storage().is_empty(), || "is missing".into()).at_field("storage")?;
    let path = mount.path.as_deref().map(path::parse_mount_point).transpose().at_field("path")?;
    if let Some(path) = &path
        && !used_paths.insert(path.clone())
    {
        return Err(Error::invalid("path", format!("another mount is at {} too", quoted(path))));
    }
    let sub_path = RelativePath::parse(mount.sub_path()).at_field("sub_path")?;
    Ok(ParsedMount { storage: mount.storage().to_owned(), path, sub_path, read_only: mount.read_only() })
}

pub fn parse_folders(spec: &TaskSpec) -> Result<TaskFolders> {
    let parse = |text: &Option<String>| text.as_deref().map(RelativePath::parse).transpose();
    Ok(TaskFolders {
        job: parse(&spec.job_path).at_field("job_path")?,
        work: parse(&spec.work_path).at_field("work_path")?,
        data: parse(&spec.data_path).at_field("data_path")?,
    })
}

/// Parses `secret_env` into the source of each variable.
///
/// No error message quotes a source, because a user may have written the secret's value in its place by mistake.
pub fn parse_secrets(spec: &TaskSpec) -> Result<BTreeMap<String, SecretSource>> {
    require(spec.secret_env.len() <= MAX_SECRETS_PER_SPEC, || {
        format!("there are more than the limit of {MAX_SECRETS_PER_SPEC} secrets")
    })
    .at_field("secret_env")?;

    let mut secrets = BTreeMap::new();
    for (variable, source) in &spec.secret_env {
        let source =
            parse_secret(spec, variable, source).at_field(format_args!("secret_env.{}", excerpt(variable, 60)))?;
        secrets.insert(variable.clone(), source);
    }
    Ok(secrets)
}

fn parse_secret(spec: &TaskSpec, variable: &str, source: &str) -> Result<SecretSource, String> {
    check_shell_variable_name(variable)?;
    let is_reserved = variable.starts_with("YARD_") || variable.ends_with("_VISIBLE_DEVICES");
    require(!is_reserved, || "Marshalyard sets that variable".into())?;
    require(!spec.env.contains_key(variable), || "is in `env` too".into())?;

    match source.split_once('/') {
        None if check_simple_name(source).is_ok() => Ok(SecretSource::Personal(source.to_owned())),
        Some((secret, key)) if check_dns_name(secret).is_ok() && check_simple_name(key).is_ok() => {
            Ok(SecretSource::Kubernetes { secret: secret.to_owned(), key: key.to_owned() })
        }
        _ => Err("write the name of a personal secret, or SECRET/KEY for a Kubernetes Secret".to_owned()),
    }
}
