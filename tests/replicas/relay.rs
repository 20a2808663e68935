//! One replica's way to the store, which can be cut. To the others, that replica has then frozen.

use std::net::SocketAddr;

use reqwest_resilience::Valkey;
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::server::{LOCK_LIFE, Server};
use crate::support::net;

pub struct Relay {
    pub url: String,
    is_cut: watch::Sender<bool>,
    target: watch::Sender<SocketAddr>,
}

impl Relay {
    pub async fn to(server: &Server) -> Self {
        let (is_cut, changes) = watch::channel(false);
        let (target, address) = watch::channel(server.daemon.address);
        let relay = net::serve(move |_, mut near| {
            let (mut changes, address) = (changes.clone(), *address.borrow());
            async move {
                let Ok(mut far) = TcpStream::connect(address).await else { return };
                tokio::select! {
                    biased;
                    _ = changes.wait_for(|is_cut| *is_cut) => {}
                    _ = copy_bidirectional(&mut near, &mut far) => {}
                }
            }
        });
        Self { url: format!("redis://{}", relay.await.address), is_cut, target }
    }

    /// New connections go to `server`, as when a name moves in a failover.
    pub fn lead_to(&self, server: &Server) {
        self.target.send_replace(server.daemon.address);
    }

    pub fn valkey(&self) -> Valkey {
        Valkey::new(&self.url).unwrap().lock_life(LOCK_LIFE)
    }

    pub fn cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}
