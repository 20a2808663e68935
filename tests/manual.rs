//! Runs the code in the manual as doc tests.

#![cfg(doctest)]

macro_rules! pages {
    ($($page:ident)*) => {$(
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        mod $page {}
    )*};
}

pages!(api batch endpoints limits load migrating observability payment retries sdks testing transfers);
#[cfg(feature = "serde")]
pages!(settings);
#[cfg(feature = "sse")]
pages!(stream);
#[cfg(feature = "valkey")]
pages!(replicas);
#[cfg(feature = "outbox-sqlite")]
pages!(outbox);
#[cfg(feature = "oauth2")]
pages!(tokens);
#[cfg(all(feature = "outbox-sqlite", feature = "webhooks"))]
pages!(webhooks);
