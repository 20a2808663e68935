//! Who wrote a response: the application, or a proxy in front of it.

use super::random::Random;

const DOCUMENT: &str = r#"{"first":1,"second":2}"#;
const RESET: &str = "upstream connect error or disconnect/reset before headers. ";

/// What Envoy says after it has passed the request on.
const LOSSES: [&str; 5] = [
    "reset reason: connection termination",
    "reset reason: remote reset",
    "reset reason: protocol error",
    "reset reason: local reset, transport failure reason: connection timeout",
    // Its first try reached the server, and only its second did not.
    "retried and the latest reset reason: connection failure",
];

/// What it says when the request got no further than itself. `None` is "no healthy upstream".
const REFUSALS: [Option<&str>; 4] = [
    Some("reset reason: connection failure"),
    Some("reset reason: remote connection failure, transport failure reason: error 111"),
    Some("reset reason: overflow"),
    None,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Page {
    /// The application's, or that of a proxy that does not explain itself.
    Document,
    Envoy {
        /// It had passed the request on, and says so.
        forwarded: bool,
        reason: Option<&'static str>,
        /// The `Server` header. A CDN in front of Envoy puts its own name there.
        server: &'static str,
    },
}

pub(super) const CDN: &str = "cloudflare";

impl Page {
    pub(super) fn draw_envoy(random: &mut Random) -> Self {
        let forwarded = random.chance(50);
        Self::Envoy {
            forwarded,
            reason: if forwarded { Some(random.pick(&LOSSES)) } else { random.pick(&REFUSALS) },
            server: random.pick(&["envoy", "envoy", "istio-envoy", CDN]),
        }
    }

    pub(super) fn text(self) -> String {
        match self {
            Self::Document => DOCUMENT.into(),
            Self::Envoy { reason: Some(reason), .. } => format!("{RESET}{reason}"),
            Self::Envoy { reason: None, .. } => "no healthy upstream".into(),
        }
    }

    pub(super) fn content_type(self) -> &'static str {
        if self == Self::Document { "application/json" } else { "text/plain" }
    }

    pub(super) fn server(self) -> Option<&'static str> {
        match self {
            Self::Document => None,
            Self::Envoy { server, .. } => Some(server),
        }
    }
}
