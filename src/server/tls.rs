//! The certificates with which a listener serves TLS.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::error::{Error, Result, error};
use crate::proto::serving::{SslConfig, schema};
use crate::repository::config_file::read_config;

/// A server's certificate and key, and whom it trusts as clients.
#[derive(Clone)]
pub struct Tls(pub(super) TlsAcceptor);

impl Tls {
    /// Takes a certificate chain and its private key, both in PEM. With `client_roots`, every client
    /// must show a certificate that comes from one of those.
    pub fn from_pem(chain: &str, key: &str, client_roots: Option<&str>) -> Result<Self> {
        let chain = certificates(chain, "the server's certificate")?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
        let key =
            key.map_err(|_| unusable("the server's key is not an unencrypted private key in PEM"))?;
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but builds with cargo alone"
        )]
        let provider = Arc::<CryptoProvider>::new(ring::default_provider());
        let verifier = match client_roots {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                for certificate in certificates(pem, "the clients' authority")? {
                    roots.add(certificate).map_err(unusable)?;
                }
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                verifier.build().map_err(unusable)?
            }
        };
        let config =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config
            .and_then(|it| it.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        let mut config = config.map_err(unusable)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }

    /// Reads the file of TensorFlow Serving's `--ssl_config_file`.
    pub fn read(file: impl AsRef<Path>) -> Result<Self> {
        read_config(file.as_ref(), "SSLConfig", &schema::SSL_CONFIG, |config: SslConfig| {
            let client_roots = config.client_verify.then_some(config.custom_ca.as_str());
            Self::from_pem(&config.server_cert, &config.server_key, client_roots)
        })
    }
}

fn certificates(pem: &str, what: &str) -> Result<Vec<CertificateDer<'static>>> {
    let certificates =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let certificates = certificates.ok().filter(|certificates| !certificates.is_empty());
    certificates
        .ok_or_else(|| unusable(format_args!("{what} is not the text of a certificate in PEM")))
}

fn unusable(cause: impl fmt::Display) -> Error {
    error!(InvalidArgument, "TLS cannot be served: {cause}")
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}
