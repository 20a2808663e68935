//! Runs the code in the manual as doc tests.

#![cfg(doctest)]

macro_rules! pages {
    ($($page:ident)*) => {$(
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        mod $page {}
    )*};
}

pages!(client endpoints limits load migrating observability retries sdks streams testing timeouts tokens transfers);
#[cfg(feature = "serde")]
pages!(settings);
#[cfg(feature = "sse")]
pages!(events);
#[cfg(feature = "valkey")]
pages!(replicas);
#[cfg(feature = "outbox-sqlite")]
pages!(operating outbox);
#[cfg(feature = "oauth2")]
pages!(oauth2);
#[cfg(all(feature = "outbox-sqlite", feature = "webhooks"))]
pages!(webhooks);
