//! Validates a storage, and parses its URL into the volume claim, NFS export, host folder or bucket that the URL points
//! at. A storage is a named place for files that the tasks of one virtual cluster can use.

use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            path,
            text::check_single_line,
        },
        spec::{check_dns_label, check_dns_name, check_text_map},
    },
    proto::{Storage, StorageType},
};

/// The place that a storage's URL points at.
#[derive(Debug, Clone, PartialEq)]
pub enum StorageLocation {
    /// A PersistentVolumeClaim. A storage is always a whole claim, and never a folder in a claim, because such a folder
    /// would not confine a task. The kubelet stops a symlink in a mount's sub-path from leading out of the volume, but
    /// not from leading to the volume's other folders.
    VolumeClaim(String),
    Nfs {
        server: String,
        path: String,
    },
    HostPath(String),
    /// A bucket, or a prefix in one. A bucket is never mounted: a task gets its URL and credentials.
    Bucket {
        kind: StorageType,
        url: String,
    },
}

impl StorageLocation {
    pub fn from_storage(storage: &Storage) -> Result<Self> {
        Self::parse(&storage.url).at_field("url")
    }

    fn parse(url: &str) -> Result<Self, String> {
        check_single_line(url, 1024)?;
        let implied_scheme = if url.starts_with('/') { "file" } else { "" };
        let (scheme, rest) = url.split_once("://").unwrap_or((implied_scheme, url));
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        require(!host.contains('@'), || "has a user or a password in it; credentials belong in a Secret".into())?;

        let bucket = |kind, scheme: &str| {
            let is_valid_name =
                !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            require(is_valid_name, || "has no valid bucket name after `://`".into())?;
            Ok(Self::Bucket { kind, url: format!("{scheme}://{}", rest.trim_end_matches('/')) })
        };
        match scheme.to_ascii_lowercase().as_str() {
            "pvc" if path.len() > 1 => Err("a storage is a whole claim; a mount's `sub_path` picks a folder".into()),
            "pvc" => check_dns_name(host).map(|()| Self::VolumeClaim(host.to_owned())),
            "nfs" => {
                // People copy `SERVER:/PATH` from the output of `mount`, so a colon after the server is accepted.
                let server = host.trim_end_matches(':').to_ascii_lowercase();
                let address = server.trim_matches(['[', ']']);
                if address.parse::<core::net::IpAddr>().is_err() {
                    check_dns_name(&server)?;
                }
                let path = path::parse_absolute(if path.is_empty() { "/" } else { path })?;
                Ok(Self::Nfs { server: address.to_owned(), path })
            }
            "file" => path::parse_absolute(rest).map(Self::HostPath),
            "s3" => bucket(StorageType::S3, "s3"),
            "gs" => bucket(StorageType::Gcs, "gs"),
            _ => Err("write pvc://CLAIM, nfs://SERVER/PATH, file:///PATH, s3://BUCKET or gs://BUCKET".into()),
        }
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self, Self::Bucket { .. })
    }

    pub fn storage_type(&self) -> StorageType {
        match self {
            Self::VolumeClaim(_) => StorageType::Pvc,
            Self::Nfs { .. } => StorageType::Nfs,
            Self::HostPath(_) => StorageType::HostPath,
            Self::Bucket { kind, .. } => *kind,
        }
    }
}

impl Storage {
    /// A copy of the storage for the audit log. An invalid URL is left out, because it may contain a password.
    pub fn redacted_for_audit(&self) -> Self {
        Self { url: StorageLocation::from_storage(self).map(|_| self.url.clone()).unwrap_or_default(), ..self.clone() }
    }
}

impl StorageType {
    /// The type's name as users see it, such as `NFS`.
    pub fn as_str(self) -> &'static str {
        self.as_str_name().trim_start_matches("STORAGE_TYPE_")
    }
}

/// Checks a storage, and returns it with its type and its mount path filled in.
pub fn validate_storage(mut storage: Storage) -> Result<Storage> {
    check_dns_label(&storage.name).at_field("name")?;
    let location = StorageLocation::from_storage(&storage)?;
    let kind = location.storage_type();
    let is_type_unset_or_matching = [0, kind.into()].contains(&storage.r#type);
    require(is_type_unset_or_matching, || format!("the URL is of type {}", kind.as_str())).at_field("type")?;
    storage.set_type(kind);

    if !storage.credentials_secret.is_empty() {
        if !location.is_bucket() {
            return Err(Error::invalid("credentials_secret", "only S3 and GCS storages take a Secret"));
        }
        check_dns_name(&storage.credentials_secret).at_field("credentials_secret")?;
    }
    let problem = || "a bucket cannot be mounted, so it cannot hold homes".into();
    require(!location.is_bucket() || !storage.holds_homes, problem).at_field("holds_homes")?;
    check_text_map("metadata", &storage.metadata)?;

    if storage.mount_path.is_empty() {
        storage.mount_path = format!("/mnt/{}", storage.name);
    }
    storage.mount_path = path::parse_mount_point(&storage.mount_path).at_field("mount_path")?;
    Ok(storage)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_read_as_people_write_them() {
        let nfs = |server: &str| StorageLocation::Nfs { server: server.into(), path: "/export/a".into() };
        for (url, location) in [
            ("pvc://homes/", StorageLocation::VolumeClaim("homes".into())),
            ("nfs://Files.example.com/export//a/", nfs("files.example.com")),
            ("nfs://10.0.0.2:/export/a", nfs("10.0.0.2")),
            ("nfs://[fd00::2]/export/a", nfs("fd00::2")),
            ("file:///srv/a b", StorageLocation::HostPath("/srv/a b".into())),
            ("/srv/", StorageLocation::HostPath("/srv".into())),
            ("S3://bucket/a/", StorageLocation::Bucket { kind: StorageType::S3, url: "s3://bucket/a".into() }),
        ] {
            assert_eq!(StorageLocation::parse(url), Ok(location));
        }
        for url in ["", "homes", "pvc://", "pvc://a/b", "nfs:///a", "file://srv", "/a/../b", "s3://k:s@b", "http://a"] {
            assert!(StorageLocation::parse(url).is_err(), "{url}");
        }
    }
}
