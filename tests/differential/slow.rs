//! What is slow but alive is not cut off, and our own delays do not count against the server.

use std::net::SocketAddr;
use std::pin::pin;

use futures_util::FutureExt;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest_middleware::RequestBuilder;
use tokio::time::{advance, sleep, timeout};

use crate::exception::Exception::*;
use crate::harness::compare;
use crate::neighbours::neighbour;
use crate::program::*;
use crate::server::Wire::*;
use crate::server::*;

#[test]
fn a_quiet_stream() {
    let quiet = |media_type| {
        let head = status(200).header("content-type", media_type);
        get(media_type, [head.chunk(NOW, "a\n\n").chunk(secs(35), "b\n\n")])
    };
    compare(quiet("text/event-stream").over_each(&[Http1, Http2]));
    compare([quiet("application/x-ndjson")]);
}

#[test]
fn a_long_upload() {
    let upload = |name, count, wait| {
        program(name, "POST", [ok()]).request(move |it| it.body(chunks(count, 1000, wait)))
    };
    compare(upload("keeps moving", 40, secs(1)).over_each(&[Http1, Http2]));
    compare(upload("waits for its source", 2, secs(17)).over_each(&[Http1, Http2]));
}

#[test]
fn a_caller_that_stops_polling() {
    let is_busy = |request: RequestBuilder| {
        async {
            let mut sending = pin!(request.send());
            timeout(ms(500), &mut sending).await.unwrap_err();
            sleep(secs(12)).await;
            Ok(sending.await?.text().await?)
        }
        .boxed_local()
    };
    // All timers that are due then fire at once, and ours come before the socket is read.
    let is_frozen = |request: RequestBuilder| {
        async {
            tokio::spawn(sleep(ms(500)).then(|()| advance(secs(12))));
            Ok(request.send().await?.text().await?)
        }
        .boxed_local()
    };
    let late_body = status(200).chunk(NOW, "a").chunk(secs(1), "b");
    for answer in [ok().after(secs(1)), late_body] {
        compare(
            [get("frozen", [answer.clone()]), post("frozen", [answer])].map(|it| it.by(is_frozen)),
        );
    }
    let late = || [ok().after(secs(1))];
    compare([get("busy", late()), post("busy", late())].map(|row| row.by(is_busy)));
}

struct SlowResolver(SocketAddr);

impl Resolve for SlowResolver {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses = Box::new([self.0].into_iter()) as Addrs;
        Box::pin(sleep(secs(5)).map(|()| Ok(addresses)))
    }
}

#[test]
fn a_slow_start() {
    let resolving = [get("resolver", [ok()]), post("resolver", [ok()])].map(|row| {
        row.url("http://localhost/").client(|builder, site| {
            builder.dns_resolver(SlowResolver(site.home["http://".len()..].parse().unwrap()))
        })
    });
    compare(resolving);

    let shaking = |row: Program| row.over(Http1Tls).prelude(Prelude::Wait(secs(5)));
    compare([
        shaking(get("handshake", [ok()])).except(Reconnected),
        // On the user's client, this connect counts against the read timeout.
        shaking(post("handshake", [ok()])).except_on_ours(Reconnected),
    ]);

    let queues = neighbour(|request, extensions, next| {
        Box::pin(sleep(secs(5)).then(|()| next.run(request, extensions)))
    });
    compare([get("queue", [ok()]), post("queue", [ok()])].map(|row| row.after(queues.clone())));
}
