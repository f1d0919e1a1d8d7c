//! Small files of text, such as certificates and tokens, as editors and shells save them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// UTF-8, or what a byte-order mark says.
pub fn decode(bytes: impl Read) -> io::Result<String> {
    io::read_to_string(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))
}

/// The error names the file.
pub fn read(path: &Path) -> Result<String, String> {
    File::open(path).and_then(decode).map_err(|error| format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_changes_nothing_and_no_byte_is_guessed_at() {
        let utf16: Vec<u8> = "\u{feff}é\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in ["é\n".as_bytes(), "\u{feff}é\n".as_bytes(), &utf16] {
            assert_eq!(decode(saved).unwrap(), "é\n");
        }
        decode(&b"\xe9\n"[..]).unwrap_err();
    }
}
