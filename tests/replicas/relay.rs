//! One replica's way to the store, which can be cut. To the others, that replica has then frozen.

use reqwest_resilience::Valkey;
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::server::{LOCK_LIFE, Server};
use crate::support::net;

pub struct Relay {
    url: String,
    is_cut: watch::Sender<bool>,
}

impl Relay {
    pub async fn to(server: &Server) -> Self {
        let (address, (is_cut, changes)) = (server.daemon.address, watch::channel(false));
        let relay = net::serve(move |_, mut near| {
            let mut changes = changes.clone();
            async move {
                let mut far = TcpStream::connect(address).await.unwrap();
                tokio::select! {
                    biased;
                    _ = changes.wait_for(|is_cut| *is_cut) => {}
                    _ = copy_bidirectional(&mut near, &mut far) => {}
                }
            }
        });
        Self { url: format!("redis://{}", relay.await.address), is_cut }
    }

    pub fn valkey(&self) -> Valkey {
        Valkey::new(&self.url).unwrap().lock_life(LOCK_LIFE)
    }

    pub fn cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}
