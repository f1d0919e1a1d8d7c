//! Prints one JSON object piece by piece, so that a result of many pages never has to be in memory as a whole.

use std::io::{self, Write};

use prost_reflect::SerializeOptions;
use serde_json::Value;

use crate::proto::to_json;

/// An object whose closing brace has not been written yet.
#[derive(Default)]
struct OpenObject {
    has_fields: bool,
    /// Whether the object's last field is a list that can take more items.
    has_open_list: bool,
}

/// Writes a message as proto JSON. Each open object can have one list that is written item by item. A list that gets no
/// items is left out, as proto JSON leaves out every empty list.
pub struct StreamedJson<W> {
    output: W,
    /// Whether the JSON is indented over many lines, or written on one line.
    is_indented: bool,
    /// The outermost object comes first. Each later object is an item in the list of the object before it.
    open_objects: Vec<OpenObject>,
}

impl<W: Write> StreamedJson<W> {
    /// Opens the outermost object. Its brace is written with its first field, so a command that fails before then has
    /// printed nothing.
    pub fn new(output: W, is_indented: bool) -> Self {
        Self { output, is_indented, open_objects: vec![OpenObject::default()] }
    }

    /// Adds `item` to the list `list_name` of the innermost open object.
    pub fn add_item(&mut self, list_name: &str, item: &impl prost::Name) -> io::Result<()> {
        self.begin_item(list_name)?;
        self.write_value(&to_json(item, &SerializeOptions::new())?, self.field_depth() + 1)
    }

    /// Works as `add_item` does, but leaves the item open, so that a list can be added to the item.
    pub fn open_item(&mut self, list_name: &str, item: &impl prost::Name) -> io::Result<()> {
        self.begin_item(list_name)?;
        self.open_objects.push(OpenObject::default());
        self.add_fields(item)
    }

    /// Ends the list of the innermost open object, and adds the fields of `message` to that object.
    pub fn add_fields(&mut self, message: &impl prost::Name) -> io::Result<()> {
        self.close_list()?;
        for (name, value) in to_json(message, &SerializeOptions::new())?.as_object().into_iter().flatten() {
            self.begin_field(name)?;
            self.write_value(value, self.field_depth())?;
        }
        Ok(())
    }

    /// Closes the innermost open object.
    pub fn close_object(&mut self) -> io::Result<()> {
        self.close_list()?;
        if self.innermost_object().has_fields {
            self.write_line_break(self.field_depth() - 1)?;
        } else {
            self.output.write_all(b"{")?;
        }
        self.open_objects.pop();
        self.output.write_all(b"}")
    }

    /// Closes all open objects, and ends the line.
    pub fn finish(mut self) -> io::Result<()> {
        while !self.open_objects.is_empty() {
            self.close_object()?;
        }
        self.output.write_all(b"\n")?;
        self.output.flush()
    }

    fn innermost_object(&mut self) -> &mut OpenObject {
        self.open_objects.last_mut().expect("only `finish` closes the outermost object")
    }

    /// Returns how many levels the fields of the innermost open object are indented.
    fn field_depth(&self) -> usize {
        2 * self.open_objects.len() - 1
    }

    fn begin_field(&mut self, name: &str) -> io::Result<()> {
        let is_first_field = !std::mem::replace(&mut self.innermost_object().has_fields, true);
        self.output.write_all(if is_first_field { b"{" } else { b"," })?;
        self.write_line_break(self.field_depth())?;
        write!(self.output, "{}:{}", Value::from(name), if self.is_indented { " " } else { "" })
    }

    fn begin_item(&mut self, list_name: &str) -> io::Result<()> {
        if std::mem::replace(&mut self.innermost_object().has_open_list, true) {
            self.output.write_all(b",")?;
        } else {
            self.begin_field(list_name)?;
            self.output.write_all(b"[")?;
        }
        self.write_line_break(self.field_depth() + 1)
    }

    fn close_list(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.innermost_object().has_open_list) {
            self.write_line_break(self.field_depth())?;
            self.output.write_all(b"]")?;
        }
        Ok(())
    }

    /// Starts a new line that is indented by `depth` levels, unless the JSON is written on one line.
    fn write_line_break(&mut self, depth: usize) -> io::Result<()> {
        if self.is_indented { write!(self.output, "\n{}", "  ".repeat(depth)) } else { Ok(()) }
    }

    /// Writes a whole value whose first line is indented by `depth` levels.
    fn write_value(&mut self, value: &Value, depth: usize) -> io::Result<()> {
        if !self.is_indented {
            return Ok(serde_json::to_writer(&mut self.output, value)?);
        }
        // A JSON string has no line feed of its own, so every line feed here belongs to the layout.
        let text = serde_json::to_string_pretty(value)?.replace('\n', &format!("\n{}", "  ".repeat(depth)));
        self.output.write_all(text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{ListMetricsResponse, MetricPoint, MetricSeries};

    #[test]
    fn a_reply_that_is_written_in_pieces_equals_the_whole_reply() {
        let series = |name: &str, point_count| MetricSeries {
            name: name.into(),
            points: (0..point_count).map(|step| MetricPoint { step, ..Default::default() }).collect(),
            ..Default::default()
        };
        let several_series = vec![series("a\n\"}", 3), series("empty", 0), series("one", 1)];
        for (all_series, is_indented) in [(vec![], true), (several_series.clone(), true), (several_series, false)] {
            let mut output = Vec::new();
            let mut json = StreamedJson::new(&mut output, is_indented);
            for series in &all_series {
                json.open_item("series", &MetricSeries { points: Vec::new(), ..series.clone() }).unwrap();
                series.points.iter().for_each(|point| json.add_item("points", point).unwrap());
                json.close_object().unwrap();
            }
            json.finish().unwrap();

            let reply = ListMetricsResponse { series: all_series, ..Default::default() };
            let whole = to_json(&reply, &SerializeOptions::new()).unwrap();
            let expected = if is_indented { format!("{whole:#}\n") } else { format!("{whole}\n") };
            assert_eq!(String::from_utf8(output).unwrap(), expected);
        }
    }
}
