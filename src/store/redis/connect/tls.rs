use rustls::crypto::{CryptoProvider, aws_lc_rs};

/// The `redis` crate uses the process's default provider, and rustls panics if it cannot tell which
/// that is. A provider that the application has installed is kept.
pub(crate) fn choose_provider() {
    if CryptoProvider::get_default().is_none() {
        // Fails only if another thread has just installed one.
        let _ = aws_lc_rs::default_provider().install_default();
    }
}
