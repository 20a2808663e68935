//! Connecting to one node, with TLS of our own.
//!
//! `redis` builds its TLS settings from the process's default provider of rustls. If there is none,
//! it installs one, or panics. A library must do neither, since the program may install its own
//! later. So this opens the TLS stream itself, and hands it to `redis`.

use std::cell::OnceCell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster_async::Connect;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, IntoConnectionInfo, Pipeline, RedisFuture, Value,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::report::BoxError;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

thread_local! {
    /// A cluster's client passes nothing of ours to [`Node`]. But each store has a thread of its own.
    static CONNECTOR: OnceCell<TlsConnector> = const { OnceCell::new() };
}

/// Trusts the certificates in `pem`, or without it those of the system.
pub(crate) fn connector(pem: Option<&[u8]>) -> Result<TlsConnector, BoxError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match pem {
        Some(pem) => CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let provider = CryptoProvider::get_default().cloned();
    let provider = provider.unwrap_or_else(|| aws_lc_rs::default_provider().into());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(Arc::new(config.with_no_client_auth()).into())
}

/// Every connection that this thread opens will use `connector`.
pub(crate) fn use_on_this_thread(connector: &TlsConnector) {
    CONNECTOR.with(|slot| drop(slot.set(connector.clone())));
}

/// A connection to one server.
#[derive(Clone)]
pub(crate) struct Node(MultiplexedConnection);

impl Connect for Node {
    fn connect_with_config<'a, T>(info: T, config: AsyncConnectionConfig) -> RedisFuture<'a, Self>
    where
        T: IntoConnectionInfo + Send + 'a,
    {
        Box::pin(async move {
            let info = info.into_connection_info()?;
            let connector = CONNECTOR.with(|slot| slot.get().cloned());
            let (ConnectionAddr::TcpTls { host, port, .. }, Some(tls)) = (info.addr(), connector)
            else {
                return MultiplexedConnection::connect_with_config(info, config).await.map(Self);
            };
            let connect = async {
                let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
                let socket = TcpStream::connect((host.as_str(), *port)).await?;
                socket.set_nodelay(true)?;
                let stream = tls.connect(name, socket).await?;
                MultiplexedConnection::new_with_config(info.redis_settings(), stream, config).await
            };
            let connected = timeout(CONNECT_TIMEOUT, connect).await.map_err(io::Error::from)?;
            let (connection, driver) = connected?;
            // It ends when the last clone of the connection is dropped.
            tokio::spawn(driver);
            Ok(Self(connection))
        })
    }
}

impl ConnectionLike for Node {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        self.0.req_packed_command(command)
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.0.req_packed_commands(commands, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.0.get_db()
    }
}
