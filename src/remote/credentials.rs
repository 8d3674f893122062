//! The token and the certificates that protect a worker.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use http::HeaderValue;
use subtle::ConstantTimeEq;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::error::{Error, Result, ensure, error};

const TOKEN_VARIABLE: &str = "TENSORCAST_TOKEN";
const HTTP2: &[u8] = b"h2";

/// How a tensorcast client and worker prove themselves to each other. Stock TensorFlow has neither
/// TLS nor tokens, so it takes the default, which is empty.
///
/// A worker needs a [token](Self::token) and an [identity](Self::identity). Its clients need the same
/// token, and [trust](Self::trust) its certificate, as do workers that fetch tensors from it.
#[derive(Clone, Default)]
#[must_use]
pub struct Credentials {
    /// The token as the value of an `authorization` header.
    pub(crate) token: Option<HeaderValue>,
    pub(crate) connector: Option<TlsConnector>,
    pub(crate) acceptor: Option<TlsAcceptor>,
}

impl Credentials {
    /// Returns credentials with no token and no TLS.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns credentials with the token in the variable `TENSORCAST_TOKEN`, if the variable is
    /// set.
    pub fn from_environment() -> Result<Self> {
        let Some(token) = std::env::var_os(TOKEN_VARIABLE) else { return Ok(Self::new()) };
        Self::new().token(&token.to_string_lossy()).map_err(|error| error.within(TOKEN_VARIABLE))
    }

    /// Sets the shared secret, which must be printable ASCII without spaces. Whitespace around the
    /// secret is dropped.
    pub fn token(self, token: &str) -> Result<Self> {
        let token = token.trim_start_matches('\u{feff}').trim();
        let is_valid =
            (1..=4096).contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_valid, "a token must be 1 to 4096 printable ASCII characters, without spaces");
        let mut header = HeaderValue::try_from(format!("Bearer {token}")).expect("it is ASCII");
        header.set_sensitive(true);
        Ok(Self { token: Some(header), ..self })
    }

    /// Like [`token`](Self::token), with the text of a file.
    pub fn token_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        self.token(&String::from_utf8_lossy(&read(path)?))
            .map_err(|error| error.within(path.display()))
    }

    /// Reaches workers over TLS, and accepts only those whose certificates come from one in this PEM
    /// file.
    pub fn trust(self, certificates: impl AsRef<Path>) -> Result<Self> {
        let (path, mut roots) = (certificates.as_ref(), RootCertStore::empty());
        for certificate in read_certificates(path)? {
            roots.add(certificate).map_err(|cause| unusable(path, cause))?;
        }
        let config = ClientConfig::builder_with_provider(provider());
        let config =
            config.with_safe_default_protocol_versions().map_err(|cause| unusable(path, cause))?;
        let mut config = config.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![HTTP2.into()];
        Ok(Self { connector: Some(Arc::new(config).into()), ..self })
    }

    /// Makes a worker serve TLS with this certificate chain and private key, both PEM files.
    pub fn identity(self, chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self> {
        let (chain, path) = (read_certificates(chain.as_ref())?, key.as_ref());
        let key = PrivateKeyDer::from_pem_slice(&read(path)?);
        let key = key.map_err(|_| unusable(path, "it holds no unencrypted PEM private key"))?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config.map_err(|cause| unusable(path, cause))?;
        config.alpn_protocols = vec![HTTP2.into()];
        Ok(Self { acceptor: Some(Arc::new(config).into()), ..self })
    }

    /// Checks a request's token in constant time, wherever the first wrong byte is.
    pub(crate) fn admits(&self, header: Option<&HeaderValue>) -> bool {
        let given = header.map_or(&[][..], HeaderValue::as_bytes);
        self.token.as_ref().is_none_or(|token| token.as_bytes().ct_eq(given).into())
    }
}

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds with cargo alone")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(|cause| Error::in_file(path, cause))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    let certificates = certificates.ok().filter(|certificates| !certificates.is_empty());
    certificates.ok_or_else(|| unusable(path, "it holds no PEM certificate"))
}

fn unusable(path: &Path, cause: impl fmt::Display) -> Error {
    error!(InvalidArgument, "{} cannot be used for TLS: {cause}", path.display())
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("has_token", &self.token.is_some())
            .field("has_trust", &self.connector.is_some())
            .field("has_identity", &self.acceptor.is_some())
            .finish()
    }
}
