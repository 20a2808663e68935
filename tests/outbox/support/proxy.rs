//! A proxy to PostgreSQL that loses chosen replies.

use std::future::pending;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::{io, mem};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::Db;

/// What the client gets in place of a reply.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Close,
    Silence,
}

/// The faults to come, each with the text of the reply that it waits for.
type Armed = Mutex<Vec<(&'static str, Fault)>>;

pub(crate) struct Proxy {
    pub(crate) url: String,
    armed: Arc<Armed>,
}

impl Proxy {
    pub(crate) async fn before(db: &Db) -> Self {
        let mut url = reqwest::Url::parse(&db.url).unwrap();
        let server = url.socket_addrs(|| None).unwrap()[0];
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let armed = Arc::<Armed>::default();
        let proxy = Self { url: url.into(), armed: armed.clone() };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server, armed.clone()));
            }
        });
        proxy
    }

    pub(crate) fn arm(&self, reply: &'static str, fault: Fault, times: u32) {
        self.armed.lock().unwrap().extend((0..times).map(|_| (reply, fault)));
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.armed.lock().unwrap().is_empty()
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, armed: Arc<Armed>) -> io::Result<u64> {
    let mut server = TcpStream::connect(server).await?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let replies = async {
        let mut buffer = Vec::new();
        while from_server.read_buf(&mut buffer).await? > 0 {
            let text = String::from_utf8_lossy(&buffer);
            let fault = armed.lock().unwrap().pop_if(|(reply, _)| text.contains(*reply));
            match fault {
                Some((_, Fault::Close)) => break,
                Some((_, Fault::Silence)) => pending().await,
                None => to_client.write_all(&mem::take(&mut buffer)).await?,
            }
        }
        Ok(0)
    };
    tokio::select! {
        ended = tokio::io::copy(&mut from_client, &mut to_server) => ended,
        ended = replies => ended,
    }
}
