//! Builds the security contexts of a pod and its containers: who they run as, and with which capabilities.

use k8s_openapi::api::core::v1::{Capabilities, PodSecurityContext, PodSpec, SeccompProfile, SecurityContext};

use crate::proto::User;

/// The security context of a container that runs as `user`, or `None` if the user has neither a uid nor a gid.
///
/// A user with a uid may not escalate privileges, since the uid would mean little if a program in the user's own image
/// could become root.
pub fn user_security_context(user: &User) -> Option<SecurityContext> {
    let gid = user.gid.or(user.uid)?;
    Some(SecurityContext {
        run_as_user: user.uid,
        run_as_group: Some(gid),
        allow_privilege_escalation: user.uid.is_some().then_some(false),
        ..SecurityContext::default()
    })
}

/// The security context of a container that runs as root, with only the given capabilities.
pub fn root_security_context(capabilities: &[&str]) -> SecurityContext {
    let add = Some(capabilities.iter().map(|&capability| capability.to_owned()).collect());
    SecurityContext {
        run_as_user: Some(0),
        allow_privilege_escalation: Some(false),
        capabilities: Some(Capabilities { add, ..no_capabilities() }),
        ..SecurityContext::default()
    }
}

/// Makes a pod pass the Pod Security level `restricted`, under which no container runs as root or has a capability.
///
/// A container that names no user, or names root, runs as `owner`. The pod's volumes need no change, because they were
/// checked when the task was submitted.
pub fn apply_restricted_level(spec: &mut PodSpec, owner: &User) {
    spec.security_context = Some(PodSecurityContext {
        run_as_non_root: Some(true),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), ..SeccompProfile::default() }),
        ..PodSecurityContext::default()
    });

    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        let previous = container.security_context.take().unwrap_or_default();
        let (run_as_user, run_as_group) = match previous.run_as_user {
            Some(1..) => (previous.run_as_user, previous.run_as_group),
            _ => (owner.uid, owner.gid.or(owner.uid)),
        };
        container.security_context = Some(SecurityContext {
            run_as_user,
            run_as_group,
            allow_privilege_escalation: Some(false),
            capabilities: Some(no_capabilities()),
            ..SecurityContext::default()
        });
    }
}

fn no_capabilities() -> Capabilities {
    Capabilities { drop: Some(vec!["ALL".into()]), add: None }
}
