//! Decides whether an image comes from one of a virtual cluster's `allowed_registries`.

use crate::domain::{
    base::{error::require, path::strip_folder_prefix},
    quoted,
    spec::check_image,
};

/// Whether the first part of an image's name is a registry's host, by the rule that container runtimes use.
fn is_registry_host(part: &str) -> bool {
    part.contains(['.', ':']) || part == "localhost"
}

/// Checks one entry of `allowed_registries`, which is a host, optionally followed by a path.
pub fn check_registry(registry: &str) -> Result<(), String> {
    let registry = registry.trim_end_matches('/');
    let host = registry.split('/').next().unwrap_or_default();
    require(is_registry_host(host) && check_image(&format!("{registry}/image")).is_ok(), || {
        format!("{} is not a registry; write it like registry.example.com or docker.io/pytorch", quoted(registry))
    })
}

/// Returns the repository of a valid image with its host, such as `docker.io/library/ubuntu` for `ubuntu:24.04`.
fn full_repository(image: &str) -> String {
    let (host, path) = image.split_once('/').filter(|(host, _)| is_registry_host(host)).unwrap_or(("docker.io", image));
    let host = host.to_ascii_lowercase();
    let path = path.split(['@', ':']).next().unwrap_or_default();
    if host == "docker.io" && !path.contains('/') { format!("{host}/library/{path}") } else { format!("{host}/{path}") }
}

pub fn is_image_in_registry(image: &str, registry: &str) -> bool {
    strip_folder_prefix(&full_repository(image), &registry.to_ascii_lowercase()).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_matches_a_registry_by_whole_parts_of_its_full_name() {
        for (image, registry, is_allowed) in [
            ("registry.example.com/team/train:1", "registry.example.com", true),
            ("Registry.Example.com/train", "registry.example.com/", true),
            ("registry.example.com.evil.net/train", "registry.example.com", false),
            ("registry.example.com:5000/train", "registry.example.com", false),
            ("registry.example.com:5000/train:2", "registry.example.com:5000", true),
            ("evil.net/registry.example.com/train", "registry.example.com", false),
            ("registry.example.com", "registry.example.com", false),
            ("ubuntu:24.04", "docker.io/library", true),
            ("pytorch/pytorch:2", "docker.io/pytorch/pytorch", true),
            ("pytorch-fake/pytorch", "docker.io/pytorch", false),
            ("localhost/train", "docker.io", false),
        ] {
            assert_eq!(check_registry(registry), Ok(()));
            assert_eq!(is_image_in_registry(image, registry), is_allowed, "{image} in {registry}");
        }
    }

    #[test]
    fn a_registry_needs_a_host_and_has_no_scheme_tag_or_pattern() {
        for registry in ["", "pytorch", "https://example.com", "example.com/*", "example.com/train:1"] {
            assert!(check_registry(registry).is_err(), "{registry}");
        }
    }
}
