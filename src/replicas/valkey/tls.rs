//! TLS to the store's nodes.
//!
//! `redis` builds its TLS settings from the process's default provider of rustls. If there is none,
//! it installs one, or panics. A library must do neither, since the program may install its own
//! later. So this opens the TLS stream itself.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::settings::{Valkey, host_and_port};
use crate::report::BoxError;

#[derive(Clone)]
pub(crate) struct Tls {
    connector: TlsConnector,
    /// The host names in the user's URLs.
    given_names: Arc<[ServerName<'static>]>,
}

impl Tls {
    pub(crate) fn new(valkey: &Valkey) -> Result<Self, BoxError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &valkey.root_certificates {
            Some(pem) => CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| aws_lc_rs::default_provider().into());
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let hosts = valkey.nodes.iter().filter_map(host_and_port);
        let names = hosts.filter_map(|(host, _)| ServerName::try_from(host.to_owned()).ok());
        let mut names = Vec::from_iter(names.filter(|name| matches!(name, ServerName::DnsName(_))));
        names.dedup();
        let connector = Arc::new(config.with_no_client_auth()).into();
        Ok(Self { connector, given_names: names.into() })
    }

    /// Some clusters announce their nodes by IP address, and have a certificate only for the name
    /// that the user gave. So a node at an address may also prove that it has such a name.
    pub(crate) async fn connect(
        &self,
        host: &str,
        port: u16,
    ) -> Result<TlsStream<TcpStream>, BoxError> {
        let own_name = ServerName::try_from(host.to_owned())?;
        let is_address = matches!(own_name, ServerName::IpAddress(_));
        let open = async || {
            let socket = TcpStream::connect((host, port)).await?;
            socket.set_nodelay(true).map(|()| socket)
        };
        let mut result = self.connector.connect(own_name, open().await?).await;
        for name in self.given_names.iter() {
            if is_address && result.is_err() {
                result = self.connector.connect(name.clone(), open().await?).await;
            }
        }
        Ok(result?)
    }
}
