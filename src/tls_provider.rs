//! Chooses the library that does the cryptography of TLS.

/// Returns the provider of cryptography for TLS. The clients for Kubernetes and PostgreSQL use the same library.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but a second library would double the C to build"
)]
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Makes `crypto_provider` the process's default, which reqwest needs before it builds a client. A repeated call does
/// nothing.
pub fn install_default() {
    let _ = crypto_provider().install_default();
}
