//! The resolver of `client_builder`, which starts each attempt of a call at another address.
//!
//! hyper tries a name's addresses in order, and moves on only if TCP fails. Without this, an
//! address that accepts the connection and then hangs would get every retry.
//!
//! hyper also divides a fixed time among the addresses of each IP version. So the length of the list
//! decides how long each address gets.

use std::net::SocketAddr;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::net::{TcpSocket, lookup_host};

use super::AttemptProgress;

/// A list is repeated up to this length at most. If the host is down, each entry costs a round trip.
const MAX_SHARES: f64 = 8.0;

pub(crate) fn system_resolver() -> impl Resolve {
    Rotating(SystemResolver)
}

struct SystemResolver;

impl Resolve for SystemResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let host = name.as_str().to_owned();
        Box::pin(async move {
            // Without a free file descriptor, glibc may say that the name does not exist.
            let cause = |error| TcpSocket::new_v4().err().unwrap_or(error);
            Ok(Box::new(lookup_host((host, 0)).await.map_err(cause)?) as Addrs)
        })
    }
}

struct Rotating<R>(R);

impl<R: Resolve> Resolve for Rotating<R> {
    fn resolve(&self, name: Name) -> Resolving {
        let of_attempt = AttemptProgress::current().and_then(|attempt| {
            let fixed = attempt.last_connect()?.fixed_timeout;
            // With a list of this length, each address gets about half of the attempt's timeout.
            let shares = (2.0 * fixed.div_duration_f64(attempt.connect_timeout)).ceil();
            Some((attempt.index, shares.clamp(2.0, MAX_SHARES) as usize))
        });
        let resolving = self.0.resolve(name);
        let Some((index, shares)) = of_attempt else { return resolving };
        Box::pin(async move {
            Ok(Box::new(arrange(resolving.await?.collect(), index, shares)) as Addrs)
        })
    }
}

/// The addresses for the attempt with this `index`, repeated or cut to `shares` of each IP version.
/// Only every second retry cuts the list, since the last address may be the only one that works.
fn arrange(
    mut addresses: Vec<SocketAddr>,
    index: usize,
    shares: usize,
) -> impl Iterator<Item = SocketAddr> {
    let first = index.checked_rem(addresses.len()).unwrap_or(0);
    addresses.rotate_left(first);
    let prefers_v4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
    let (preferred, others): (Vec<_>, _) =
        addresses.into_iter().partition(|address| address.is_ipv4() == prefers_v4);
    [preferred, others].into_iter().flat_map(move |addresses| {
        let count = match addresses.len() {
            1 => 1,
            all if index == 0 || index % 2 == 1 => all.max(shares),
            _ => shares,
        };
        addresses.into_iter().cycle().take(count)
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::net::{TcpListener, TcpStream};
    use tokio::time::timeout;
    use wiremock::MockServer;

    use super::*;
    use crate::{History, Resilience, ResilienceBuilder};

    struct Fixed([SocketAddr; 2]);

    impl Resolve for Fixed {
        fn resolve(&self, _: Name) -> Resolving {
            Box::pin(std::future::ready(Ok(Box::new(self.0.into_iter()) as Addrs)))
        }
    }

    /// A GET to a name with these addresses.
    async fn get(builder: ResilienceBuilder, addresses: [SocketAddr; 2]) -> reqwest::Response {
        let (resilience, resolver) = (builder.build().unwrap(), Rotating(Fixed(addresses)));
        let http = resilience.client_builder().no_proxy().dns_resolver(resolver).build().unwrap();
        let client = reqwest_middleware::ClientBuilder::new(http).with(resilience).build();
        client.get("http://localhost").send().await.unwrap()
    }

    #[test]
    fn a_list_is_repeated_or_cut_for_each_ip_version() {
        let ports = |v4: u16, index, shares| {
            let v4 = (1..=v4).map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
            let all = Vec::from_iter(v4.chain(["[::1]:9".parse().unwrap()]));
            Vec::from_iter(arrange(all, index, shares).map(|address| address.port()))
        };
        assert_eq!(ports(1, 0, 7), [1, 9]);
        assert_eq!(ports(2, 0, 5), [1, 2, 1, 2, 1, 9]);
        assert_eq!(ports(4, 0, 2), [1, 2, 3, 4, 9]);
        assert_eq!(ports(4, 1, 2), [2, 3, 4, 1, 9]);
        assert_eq!(ports(4, 2, 2), [3, 4, 9]);
        assert_eq!(ports(2, 2, 2), [9, 1, 2]);
    }

    #[tokio::test]
    async fn the_first_attempt_gets_past_an_address_that_hangs() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (full, mut held) = (socket.listen(1).unwrap(), Vec::new());
        let (dead, wait) = (full.local_addr().unwrap(), Duration::from_millis(300));
        while let Ok(connected) = timeout(wait, TcpStream::connect(dead)).await {
            held.push(connected.unwrap());
        }
        let healthy = MockServer::start().await;
        let response = get(Resilience::builder().max_attempts(1), [dead, *healthy.address()]).await;
        assert_eq!(response.status(), 404);
    }

    #[tokio::test]
    async fn a_retry_goes_to_the_next_address() {
        let (silent, healthy) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), MockServer::start().await);
        let builder = Resilience::builder().read_timeout(Duration::from_secs(2));
        let response = get(builder, [silent.local_addr().unwrap(), *healthy.address()]).await;
        let history = History::of(&response).unwrap().to_string();
        assert!(history.starts_with("2 attempts (read_timeout, 404)"), "{history}");
    }
}
