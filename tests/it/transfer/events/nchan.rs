//! A feed from a real nginx with nchan, through a real HAProxy, with our default settings.
//!
//! ```text
//! client -> a relay that cuts -> HAProxy -> nginx
//! ```

use std::fs;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::*;
use crate::support::daemon::Daemon;

const MODULE: &str = "/usr/lib/nginx/modules/ngx_nchan_module.so";
const CUTS: usize = 20;

async fn start_nchan() -> Daemon {
    let mut daemon = Daemon::reserve();
    let http = format!(
        "server {{
             listen {};
             nchan_channel_id orders;
             nchan_message_buffer_length 2000;
             location = /publish {{ nchan_publisher; }}
             location = /feed {{ nchan_subscriber eventsource; }}
         }}",
        daemon.address
    );
    // A module must be loaded before the `events` block.
    nginx::configure(&daemon, &format!("load_module {MODULE};"), &http);
    nginx::run(&mut daemon).await;
    daemon
}

async fn run_haproxy(daemon: &mut Daemon, backend: SocketAddr) {
    let config = format!(
        "global\n maxconn 100\n nbthread 1
         listen feed\n mode http\n bind {}
             timeout client 5m\n timeout connect 5s\n timeout server 5m
             server nchan {backend}\n",
        daemon.address
    );
    daemon.write("haproxy.cfg", &config);
    daemon.run(Command::new("haproxy").args(["-db", "-f", "haproxy.cfg"])).await;
}

#[derive(Default)]
struct Faults {
    cuts: AtomicUsize,
    refusals: AtomicUsize,
}

/// Passes a connection on. The first [`CUTS`] are cut, each at another byte, with FIN or with RST.
async fn relay(mut client: TcpStream, proxy: SocketAddr, faults: Arc<Faults>) {
    let Ok(mut proxy) = TcpStream::connect(proxy).await else {
        faults.refusals.fetch_add(1, SeqCst);
        return net::reset(client);
    };
    let cuts = faults.cuts.load(SeqCst);
    let length = if cuts < CUTS { 1000 + 7 * cuts as u64 } else { u64::MAX };
    let head = net::read_head(&mut client).await;
    proxy.write_all(head.as_bytes()).await.unwrap();
    if tokio::io::copy(&mut proxy.take(length), &mut client).await.is_ok_and(|sent| sent == length)
        && faults.cuts.fetch_add(1, SeqCst).is_multiple_of(2)
    {
        net::reset(client);
    }
}

async fn publish(nchan: &Daemon, numbers: std::ops::Range<u32>) {
    let (client, url) = (http().build().unwrap(), format!("http://{}/publish", nchan.address));
    for number in numbers {
        let response = client.post(&url).body(format!("日本 {number}")).send().await.unwrap();
        response.error_for_status().unwrap();
    }
}

async fn expect(events: &mut (impl Stream<Item = String> + Unpin), numbers: std::ops::Range<u32>) {
    for number in numbers {
        let event = timeout(secs(120), events.next()).await.expect("no event came");
        assert_eq!(event, Some(format!("日本 {number}")));
    }
}

#[tokio::test]
#[ignore = "needs nginx with nchan, and HAProxy"]
async fn a_thousand_events_arrive_once_each_through_cuts_a_restart_and_silences() {
    let (nchan, mut haproxy) = (start_nchan().await, Daemon::reserve());
    run_haproxy(&mut haproxy, nchan.address).await;
    let (faults, opens) = (Arc::new(Faults::default()), Arc::new(AtomicUsize::new(0)));
    let (address, relay_faults, opened) = (haproxy.address, faults.clone(), opens.clone());
    let relay = net::serve(move |_, client| relay(client, address, relay_faults.clone())).await;
    let request = ours(Resilience::builder()).get(format!("{}/feed", relay.http()));
    let events = Events::new(request).on_open(move |_| _ = opened.fetch_add(1, SeqCst));
    let events = &mut events.into_stream().map(show);

    // It gets an id first. A cut before that would be a gap.
    tokio::join!(publish(&nchan, 0..1), expect(events, 0..1));
    tokio::join!(publish(&nchan, 1..800), expect(events, 1..800));
    assert_eq!(faults.cuts.load(SeqCst), CUTS);

    let opens_before = opens.load(SeqCst);
    haproxy.stop("KILL");
    let restart = async {
        publish(&nchan, 800..900).await;
        // The proxy stays down for longer than one call's three attempts.
        while faults.refusals.load(SeqCst) < 4 {
            sleep(ms(25)).await;
        }
        run_haproxy(&mut haproxy, nchan.address).await;
    };
    tokio::join!(restart, expect(events, 800..900));
    assert_eq!(opens.load(SeqCst), opens_before + 1);

    for (silence, numbers) in [(secs(12), 900..950), (secs(3), 950..1000)] {
        assert!(timeout(silence, events.next()).await.is_err());
        tokio::join!(publish(&nchan, numbers.clone()), expect(events, numbers));
    }
    assert!(timeout(secs(1), events.next()).await.is_err());
    assert_eq!(opens.load(SeqCst), opens_before + 1, "a silence broke the connection");
    let log = fs::read_to_string(nchan.path("stderr")).unwrap();
    assert!(!log.contains("exited on signal"), "{log}");
}
