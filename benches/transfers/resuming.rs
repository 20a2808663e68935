//! A download whose connection is cut again and again.

use std::sync::Arc;

use bytes::Bytes;
use crc32fast::Hasher;
use futures_util::{Stream, StreamExt};
use reqwest::Url;
use reqwest_resilience::{Download, Resilience};

use crate::file::{self, FileServer, GIB};
use crate::support::report::Target::{AtMost, Exactly};
use crate::support::report::{self, Measure};
use crate::support::{api, clients};

const CUTS: u64 = 20;

pub(crate) async fn cut_download() {
    let ours = Run::of(async |url| {
        Download::new(clients::from_client_builder(Resilience::builder()).build().get(url))
            .into_stream()
    })
    .await;
    let peer = Run::of(async |url| {
        clients::reqwest_retry().build().get(url).send().await.unwrap().bytes_stream()
    })
    .await;
    let measures = [
        Measure::new(|it: &Run| it.cuts as f64, 0, " cuts survived").must_be(Exactly(CUTS as f64)),
        Measure::new(|it: &Run| it.sent as f64 / GIB as f64, 3, " of its size sent")
            .must_be(AtMost(1.05)),
    ];
    let ours = ours.expect("the download has the file's checksum");
    report::compare("A 1 GiB download cut 20 times; the same checksum", &measures, &ours, [peer]);
}

struct Run {
    cuts: u64,
    sent: u64,
}

impl Run {
    /// `None` unless what arrives has the file's checksum.
    async fn of<E, S>(download: impl AsyncFnOnce(Url) -> S) -> Option<Self>
    where
        S: Stream<Item = Result<Bytes, E>> + Unpin,
    {
        let server = Arc::new(FileServer::new(GIB, CUTS));
        let mut chunks = download(api::listen(Arc::clone(&server))).await;
        let (mut received, mut original) = (Hasher::new(), Hasher::new());
        while let Some(Ok(chunk)) = chunks.next().await {
            received.update(&chunk);
        }
        file::chunks(0..GIB).for_each(|chunk| original.update(chunk));
        let is_intact = received.finalize() == original.finalize();
        is_intact.then(|| Self { cuts: server.cuts_made(), sent: server.bytes_sent() })
    }
}
