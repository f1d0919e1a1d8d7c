//! Parses, generates and formats SSH keys.

use ssh_key::{
    Algorithm, HashAlg, LineEnding, PrivateKey, PublicKey, private::Ed25519Keypair, rand_core::TryCryptoRng,
};

use crate::domain::{base::error::require, excerpt};

const MAX_KEY_BYTES: usize = 8 << 10;

/// Parses the line of a `.pub` file. No error quotes the text, because it may be a private key.
pub fn parse_public_key(text: &str) -> Result<PublicKey, String> {
    require(text.len() <= MAX_KEY_BYTES, || "is longer than the limit of 8Ki".into())?;
    require(!text.contains("PRIVATE KEY"), || "is a private key; send the public half, from the `.pub` file".into())?;
    let line = text.trim_start_matches('\u{feff}').trim();
    require(!line.contains(['\n', '\r']), || "has several lines; send one key".into())?;

    let mut key = PublicKey::from_openssh(line)
        .map_err(|_| "is not a public key; write it as in a `.pub` file: ssh-ed25519 AAAA…".to_owned())?;
    let is_supported = matches!(key.algorithm(), Algorithm::Ed25519 | Algorithm::Ecdsa { .. } | Algorithm::Rsa { .. });
    require(is_supported, || "must be an Ed25519, ECDSA or RSA key".into())?;

    let comment = key.comment().as_str_lossy().replace(char::is_control, " ");
    key.set_comment(excerpt(&comment, 100));
    Ok(key)
}

/// Writes a key as the line of a `.pub` file.
pub fn format_public_key(key: &PublicKey) -> String {
    key.to_string()
}

/// The key's SHA-256 fingerprint, in the form `SHA256:…`.
pub fn fingerprint(key: &PublicKey) -> String {
    key.fingerprint(HashAlg::Sha256).to_string()
}

/// Derives an Ed25519 key from `seed`. The same seed always gives the same key.
pub fn key_from_seed(seed: &[u8; 32]) -> PrivateKey {
    Ed25519Keypair::from_seed(seed).into()
}

/// Generates a random Ed25519 key.
pub fn generate_key(random: &mut impl TryCryptoRng) -> Result<PrivateKey, String> {
    let mut seed = [0; 32];
    random.try_fill_bytes(&mut seed).map_err(|error| error.to_string())?;
    Ok(key_from_seed(&seed))
}

/// Writes a private key in OpenSSH's format. A passphrase that is not empty encrypts the key, which is slow on purpose.
pub fn format_private_key(
    key: &PrivateKey,
    passphrase: &str,
    random: &mut impl TryCryptoRng,
) -> Result<String, String> {
    let key = if passphrase.is_empty() { Ok(key.clone()) } else { key.encrypt(random, passphrase) };
    let text = key.and_then(|key| key.to_openssh(LineEnding::LF));
    text.map(|text| text.to_string()).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_reads_the_same_however_it_was_saved_and_no_error_repeats_it() {
        let key = key_from_seed(&[7; 32]);
        let line = format_public_key(key.public_key());
        for text in [format!("{line}\r\n"), format!("\u{feff}{line} ana@laptop\n"), format!("  {line}")] {
            assert_eq!(fingerprint(&parse_public_key(&text).unwrap()), fingerprint(key.public_key()), "{text}");
        }
        let private = key.to_openssh(LineEnding::LF).unwrap().to_string();
        for (text, hint) in
            [(private, "public half"), (format!("{line}\n{line}"), "several"), (format!("no-pty {line}"), "`.pub`")]
        {
            let problem = parse_public_key(&text).unwrap_err();
            assert!(problem.contains(hint) && problem.len() < 100, "{problem}");
        }
    }
}
