//! Generates `docs/reference/rpcs.md` from the protos' comments, and checks that the page is current.
//!
//! `UPDATE_GOLDEN=1 cargo test reference` rewrites the page.

use std::fmt::Write;

use marshalyard::proto::DESCRIPTORS;
use prost_reflect::{DescriptorPool, FieldDescriptor, FileDescriptor, Kind};

const PAGE: &str = "docs/reference/rpcs.md";
const HEADING: &str = "# API reference\n\nThis page is made from the comments in \
                       [`proto/`](../../proto/marshalyard/v1); change those. [The API](api.md) says\n\
                       what holds for all calls.\n";

/// Returns the comment of the proto element at `path` on one line, escaped for a cell of a Markdown table.
fn comment(file: FileDescriptor, path: &[i32]) -> String {
    let locations = &file.file_descriptor_proto().source_code_info.as_ref().unwrap().location;
    let text = locations.iter().find(|location| location.path == path).unwrap().leading_comments();
    let text = Vec::from_iter(text.split_whitespace()).join(" ").replace('|', "\\|");

    // Between backticks, the parts with an odd index are code, which needs no escaping.
    let escape_outside_code = |(index, part): (usize, &str)| {
        if index % 2 == 0 { part.replace('<', "&lt;").replace('*', "\\*") } else { part.into() }
    };
    Vec::from_iter(text.split('`').enumerate().map(escape_outside_code)).join("`")
}

/// Returns a link to the section of one of Marshalyard's types, or the bare name of any other type.
fn link(full_name: &str) -> String {
    full_name
        .strip_prefix("marshalyard.v1.")
        .map_or(full_name.into(), |name| format!("[{name}](#{})", name.to_lowercase()))
}

/// Describes a field's type in words, such as `list of string`.
fn type_of(field: &FieldDescriptor) -> String {
    let name = match field.kind() {
        Kind::Message(entry) if field.is_map() => return format!("map of {}", type_of(&entry.map_entry_value_field())),
        Kind::Message(message) => link(message.full_name()),
        Kind::Enum(values) => link(values.full_name()),
        scalar => format!("{scalar:?}"),
    };

    if field.is_list() {
        format!("list of {name}")
    } else if field.field_descriptor_proto().proto3_optional() {
        format!("optional {name}")
    } else {
        name
    }
}

/// Renders the whole page: the services, then the messages, then the enums.
fn render_page() -> String {
    let mut page = HEADING.to_owned();
    let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
    let mut add_section = |title: String, about: String, columns: &str, rows: Vec<String>| {
        write!(page, "\n{title}\n\n{about}\n").unwrap();
        if !rows.is_empty() {
            let rule = "|---".repeat(columns.split('|').count());
            write!(page, "\n| {columns} |\n{rule}|\n| {} |\n", rows.join(" |\n| ")).unwrap();
        }
    };

    for service in pool.services() {
        let rows = service.methods().map(|rpc| {
            let describe = |is_stream: bool, full_name: &str| {
                format!("{}{}", if is_stream { "stream of " } else { "" }, link(full_name))
            };
            let request = describe(rpc.is_client_streaming(), rpc.input().full_name());
            let reply = describe(rpc.is_server_streaming(), rpc.output().full_name());
            format!("{} | {request} | {reply} | {}", rpc.name(), comment(rpc.parent_file(), rpc.path()))
        });
        let about = comment(service.parent_file(), service.path());
        add_section(format!("## {}", service.name()), about, "RPC | Request | Reply | What it does", rows.collect());
    }

    add_section(
        "## Messages".into(),
        "In JSON, a field has this name or the same in camel case.".into(),
        "",
        Vec::new(),
    );
    for message in
        pool.all_messages().filter(|message| message.package_name() == "marshalyard.v1" && !message.is_map_entry())
    {
        let row = |field: FieldDescriptor| {
            format!("`{}` | {} | {}", field.name(), type_of(&field), comment(field.parent_file(), field.path()))
        };
        let about = comment(message.parent_file(), message.path());
        add_section(
            format!("### {}", message.name()),
            about,
            "Field | Type | Meaning",
            message.fields().map(row).collect(),
        );
    }

    add_section("## Enums".into(), "Later versions may add values.".into(), "", Vec::new());
    for values in pool.all_enums().filter(|values| values.package_name() == "marshalyard.v1") {
        let rows =
            values.values().map(|value| format!("`{}` | {}", value.name(), comment(value.parent_file(), value.path())));
        add_section(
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
        std::fs::write(PAGE, render_page()).unwrap();
    }
    assert!(std::fs::read_to_string(PAGE).unwrap() == render_page(), "run UPDATE_GOLDEN=1 cargo test reference");
}
