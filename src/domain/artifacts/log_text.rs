//! This module holds a piece of a replica's output together with the times at which it was written.

/// Consecutive bytes of a replica's output, with the time of each byte.
///
/// This message is also the stored form, before compression, so its fields must keep their tags.
#[derive(Clone, PartialEq, prost::Message)]
pub struct LogText {
    #[prost(bytes = "vec", tag = "1")]
    data: Vec<u8>,
    /// For each entry of `times`, the offset in `data` from which that time applies. The offsets ascend from 0.
    #[prost(uint32, repeated, tag = "2")]
    offsets: Vec<u32>,
    /// The times of writing in Unix milliseconds, in ascending order.
    #[prost(int64, repeated, tag = "3")]
    times: Vec<i64>,
}

impl LogText {
    /// Returns a notice from the server that output is missing. The notice is on a line of its own.
    pub fn gap_notice(time: i64, explanation: &str) -> Self {
        let mut text = Self::default();
        text.push(time, format!("\n[yard: {explanation}]\n").as_bytes());
        text
    }

    /// Appends `bytes` that were written at `time`. If `time` is before [`Self::last_time`], the bytes get that later
    /// time instead.
    pub fn push(&mut self, time: i64, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        if self.times.last().is_none_or(|last| *last < time) {
            self.offsets.push(self.data.len() as u32);
            self.times.push(time);
        }
        self.data.extend_from_slice(bytes);
    }

    pub fn append(&mut self, other: &Self) {
        let ends = other.offsets.iter().skip(1).map(|end| *end as usize).chain([other.data.len()]);
        for ((start, end), time) in other.offsets.iter().zip(ends).zip(&other.times) {
            self.push(*time, &other.data[*start as usize..end]);
        }
    }

    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// Returns when the last byte was written, in Unix milliseconds, or `None` if the text is empty.
    pub fn last_time(&self) -> Option<i64> {
        self.times.last().copied()
    }

    /// Yields each time of writing with the offset in `data` from which that time applies.
    pub fn times(&self) -> impl Iterator<Item = (usize, i64)> {
        self.offsets.iter().map(|offset| *offset as usize).zip(self.times.iter().copied())
    }

    /// Returns how many bytes were written before `time`.
    pub fn bytes_before(&self, time: i64) -> usize {
        let first_not_before = self.times.partition_point(|write_time| *write_time < time);
        self.offsets.get(first_not_before).map_or(self.data.len(), |offset| *offset as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appended_text_keeps_the_time_of_each_byte() {
        let mut text = LogText::default();
        let mut more = LogText::default();
        text.push(10, b"a\n");
        text.push(10, b"b\n");
        more.push(20, b"c\n");
        more.push(19, b"late\n");
        more.push(30, b"d\n");
        text.append(&more);
        assert_eq!(text.data(), b"a\nb\nc\nlate\nd\n");
        assert_eq!([0, 10, 11, 20, 21, 31].map(|time| text.bytes_before(time)), [0, 0, 4, 4, 11, 13]);
    }
}
