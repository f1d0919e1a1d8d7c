//! Builds the small containers that run one of our shell scripts before or beside the task's program.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Container, ResourceRequirements, SecurityContext, VolumeMount},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{escape_variable_expansion, script::minify_script, volumes::env_var};

/// A container that runs `script`, minified, with `arguments`. It reserves no CPU or memory, and sees no GPU.
pub fn helper_container(
    name: &str,
    image: &str,
    script: &str,
    arguments: &[String],
    mounts: Vec<VolumeMount>,
    security_context: Option<SecurityContext>,
) -> Container {
    let script = minify_script(script);
    let command = ["sh", "-c", &script, "sh"].into_iter().chain(arguments.iter().map(String::as_str));
    let resources = ResourceRequirements {
        requests: Some(cpu_and_memory("0", "0")),
        limits: Some(cpu_and_memory("500m", "128Mi")),
        ..ResourceRequirements::default()
    };
    Container {
        name: name.into(),
        image: Some(image.into()),
        command: Some(command.map(escape_variable_expansion).collect()),
        env: Some(vec![env_var("NVIDIA_VISIBLE_DEVICES", "void".into())]),
        volume_mounts: Some(mounts),
        security_context,
        resources: Some(resources),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Container::default()
    }
}

fn cpu_and_memory(cpu: &str, memory: &str) -> BTreeMap<String, Quantity> {
    BTreeMap::from([("cpu".into(), Quantity(cpu.into())), ("memory".into(), Quantity(memory.into()))])
}
