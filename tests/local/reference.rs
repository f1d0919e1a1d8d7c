//! `docs/reference/rpcs.md` is made from the protos' comments. `UPDATE_GOLDEN=1 cargo test reference` writes it anew.

use std::fmt::Write;

use marshalyard::proto::DESCRIPTORS;
use prost_reflect::{DescriptorPool, FieldDescriptor, FileDescriptor, Kind};

const PAGE: &str = "docs/reference/rpcs.md";
const HEADING: &str = "# API reference\n\nThis page is made from the comments in [`proto/`](../../proto/marshalyard/v1); \
                       change those. [The API](api.md) says\nwhat holds for all calls.\n";

/// On one line, and with nothing that Markdown would take for a tag or the end of a cell.
fn comment(file: FileDescriptor, path: &[i32]) -> String {
    let places = &file.file_descriptor_proto().source_code_info.as_ref().unwrap().location;
    let text = places.iter().find(|place| place.path == path).unwrap().leading_comments();
    let text = Vec::from_iter(text.split_whitespace()).join(" ").replace('|', "\\|");
    let plain = |(place, part): (usize, &str)| {
        if place % 2 == 0 { part.replace('<', "&lt;").replace('*', "\\*") } else { part.into() }
    };
    Vec::from_iter(text.split('`').enumerate().map(plain)).join("`")
}

fn link(full_name: &str) -> String {
    full_name
        .strip_prefix("marshalyard.v1.")
        .map_or(full_name.into(), |name| format!("[{name}](#{})", name.to_lowercase()))
}

fn type_of(field: &FieldDescriptor) -> String {
    let name = match field.kind() {
        Kind::Message(entry) if field.is_map() => return format!("map of {}", type_of(&entry.map_entry_value_field())),
        Kind::Message(message) => link(message.full_name()),
        Kind::Enum(values) => link(values.full_name()),
        scalar => format!("{scalar:?}"),
    };
    let is_optional = field.field_descriptor_proto().proto3_optional();
    format!(
        "{}{name}",
        if field.is_list() {
            "list of "
        } else if is_optional {
            "optional "
        } else {
            ""
        }
    )
}

fn reference() -> String {
    let (mut page, pool) = (HEADING.to_owned(), DescriptorPool::decode(DESCRIPTORS).unwrap());
    let mut section = |title: String, about: String, columns: &str, rows: Vec<String>| {
        write!(page, "\n{title}\n\n{about}\n").unwrap();
        if !rows.is_empty() {
            let rule = "|---".repeat(columns.split('|').count());
            write!(page, "\n| {columns} |\n{rule}|\n| {} |\n", rows.join(" |\n| ")).unwrap();
        }
    };
    for service in pool.services() {
        let rows = service.methods().map(|rpc| {
            let [request, reply] =
                [(rpc.is_client_streaming(), rpc.input()), (rpc.is_server_streaming(), rpc.output())].map(
                    |(is_stream, message)| {
                        format!("{}{}", if is_stream { "stream of " } else { "" }, link(message.full_name()))
                    },
                );
            format!("{} | {request} | {reply} | {}", rpc.name(), comment(rpc.parent_file(), rpc.path()))
        });
        let about = comment(service.parent_file(), service.path());
        section(format!("## {}", service.name()), about, "RPC | Request | Reply | What it does", rows.collect());
    }
    section("## Messages".into(), "In JSON, a field has this name or the same in camel case.".into(), "", Vec::new());
    for message in pool.all_messages().filter(|it| it.package_name() == "marshalyard.v1" && !it.is_map_entry()) {
        let row = |it: FieldDescriptor| {
            format!("`{}` | {} | {}", it.name(), type_of(&it), comment(it.parent_file(), it.path()))
        };
        let about = comment(message.parent_file(), message.path());
        section(
            format!("### {}", message.name()),
            about,
            "Field | Type | Meaning",
            message.fields().map(row).collect(),
        );
    }
    section("## Enums".into(), "Later versions may add values.".into(), "", Vec::new());
    for values in pool.all_enums().filter(|it| it.package_name() == "marshalyard.v1") {
        let rows = values.values().map(|it| format!("`{}` | {}", it.name(), comment(it.parent_file(), it.path())));
        section(
            format!("### {}", values.name()),
            comment(values.parent_file(), values.path()),
            "Value | Meaning",
            rows.collect(),
        );
    }
    page
}

#[test]
fn the_reference_is_current() {
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(PAGE, reference()).unwrap();
    }
    assert!(std::fs::read_to_string(PAGE).unwrap() == reference(), "run UPDATE_GOLDEN=1 cargo test reference");
}
