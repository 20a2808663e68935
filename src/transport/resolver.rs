//! The resolver of `client_builder`, which starts each attempt of a call at another address.
//!
//! hyper tries a name's addresses in order, and moves on only if TCP fails. Without this, an
//! address that accepts the connection and then hangs would get every retry.

use std::net::SocketAddr;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::progress::CURRENT_ATTEMPT;

pub(crate) fn system_resolver() -> impl Resolve {
    Rotating(SystemResolver)
}

struct SystemResolver;

impl Resolve for SystemResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let host = name.as_str().to_owned();
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as Addrs) })
    }
}

struct Rotating<R>(R);

impl<R: Resolve> Resolve for Rotating<R> {
    fn resolve(&self, name: Name) -> Resolving {
        let attempt = CURRENT_ATTEMPT.try_with(|attempt| attempt.index).unwrap_or(0);
        let resolving = self.0.resolve(name);
        Box::pin(async move {
            let mut addresses: Vec<SocketAddr> = resolving.await?.collect();
            let first = attempt.checked_rem(addresses.len()).unwrap_or(0);
            addresses.rotate_left(first);
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::net::TcpListener;
    use wiremock::MockServer;

    use super::*;
    use crate::{History, Resilience};

    struct Fixed([SocketAddr; 2]);

    impl Resolve for Fixed {
        fn resolve(&self, _: Name) -> Resolving {
            Box::pin(std::future::ready(Ok(Box::new(self.0.into_iter()) as Addrs)))
        }
    }

    #[tokio::test]
    async fn a_retry_goes_to_the_next_address() {
        let (silent, healthy) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), MockServer::start().await);
        let resolver = Rotating(Fixed([silent.local_addr().unwrap(), *healthy.address()]));
        let resilience =
            Resilience::builder().read_timeout(Duration::from_secs(2)).build().unwrap();
        let http = resilience.client_builder().no_proxy().dns_resolver(resolver).build().unwrap();
        let client = reqwest_middleware::ClientBuilder::new(http).with(resilience).build();

        let response = client.get("http://localhost").send().await.unwrap();
        let history = History::of(&response).unwrap().to_string();
        assert!(history.starts_with("2 attempts (read_timeout, 404)"), "{history}");
    }
}
