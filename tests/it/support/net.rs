//! Loopback sockets that misbehave below HTTP.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;

pub struct Server {
    pub address: SocketAddr,
    connections: Arc<AtomicUsize>,
}

impl Server {
    pub fn http(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn https(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }
}

/// Gives each connection, with its number from 0, to `handler`.
pub async fn serve<F>(handler: impl Fn(usize, TcpStream) -> F + Send + 'static) -> Server
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = Server { address: listener.local_addr().unwrap(), connections: Arc::default() };
    let connections = Arc::clone(&server.connections);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            tokio::spawn(handler(connections.fetch_add(1, SeqCst), socket));
        }
    });
    server
}

/// Accepts TCP and never starts TLS, so that an HTTPS connect hangs.
pub async fn never_handshakes() -> Server {
    serve(|_, mut socket| async move {
        drop(tokio::io::copy(&mut socket, &mut tokio::io::sink()).await)
    })
    .await
}

/// A port that refuses connections for as long as the socket is held.
pub fn refusing() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}

/// Closes with RST instead of FIN.
pub fn reset(socket: TcpStream) {
    socket.set_zero_linger().unwrap();
}

/// Reads a request's head, and nothing more.
pub async fn read_head(socket: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    String::from_utf8(head).unwrap()
}

/// A server's side of TLS for 127.0.0.1, and its certificate.
pub fn tls(protocol: &str) -> (TlsAcceptor, reqwest::Certificate) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let chain = vec![identity.cert.der().clone()];
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut config = builder.with_single_cert(chain, key.into()).unwrap();
    config.alpn_protocols = vec![protocol.into()];
    let root = reqwest::Certificate::from_der(identity.cert.der()).unwrap();
    (TlsAcceptor::from(Arc::new(config)), root)
}
