//! Reads small text files, such as certificates and tokens, in the encodings that editors and shells save them in.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Decodes text as UTF-8, unless a byte-order mark names another encoding.
pub fn decode(bytes: impl Read) -> io::Result<String> {
    io::read_to_string(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))
}

/// Reads and decodes a file. The error message includes the path.
pub fn read(path: &Path) -> Result<String, String> {
    File::open(path).and_then(decode).map_err(|error| format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_changes_nothing_and_no_byte_is_guessed_at() {
        let utf16: Vec<u8> = "\u{feff}é\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for encoded in ["é\n".as_bytes(), "\u{feff}é\n".as_bytes(), &utf16] {
            assert_eq!(decode(encoded).unwrap(), "é\n");
        }
        decode(&b"\xe9\n"[..]).unwrap_err();
    }
}
