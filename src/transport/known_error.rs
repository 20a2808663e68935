//! Failures that can be told apart only by their text.
//!
//! The types of these errors are private, or belong to crates that only some builds of reqwest
//! have (h2, rustls). Tests provoke these failures. If a text changes, its failure is treated as a
//! plain lost connection or failed connect, which never causes a duplicate.
//!
//! `h2::Error` has methods for its six cases here. But a program can turn on reqwest's HTTP/2
//! without our feature `http2`, so every build would have to depend on h2.

use std::error::Error;

use crate::report::chain;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KnownError {
    /// An HTTP/2 server sent `REFUSED_STREAM`. RFC 9113 (section 8.7) reserves that for a request
    /// that was not processed, but HAProxy also sends it if its backend dies with one in hand.
    StreamRefused,
    /// An HTTP/2 server's graceful GOAWAY named an earlier stream as the last that it took.
    BeyondGoaway,
    /// The connection closed while the request was still in hyper's queue.
    NeverWritten,
    /// The server refused the client's side of TLS. With TLS 1.3 the client learns this only after
    /// it has sent the request.
    HandshakeRefused,
    /// The server's side of TLS had a fault of its own or is shutting down, or a message was damaged
    /// on its way. Unlike a refusal, that may pass.
    HandshakeFailed,
    /// The proxy refused the credentials, or the client cannot connect to this kind of URL.
    Misconfigured,
    /// The request cannot be sent over HTTP/2.
    NotForHttp2,
    /// The server does not speak HTTP/2.
    NotHttp2,
    /// The resolver has answered that the name has no address.
    NoSuchHost,
}

/// Each text is the start of an error's message. What a server can write comes only after it.
const TEXTS: &[(&str, KnownError)] = &[
    ("stream error received: refused stream before", KnownError::StreamRefused),
    ("connection error received: not a result of an error", KnownError::BeyondGoaway),
    ("client error (Canceled)", KnownError::NeverWritten),
    ("received fatal alert: CertificateRequired", KnownError::HandshakeRefused),
    ("received fatal alert: CertificateUnknown", KnownError::HandshakeRefused),
    ("received fatal alert: CertificateExpired", KnownError::HandshakeRefused),
    ("received fatal alert: CertificateRevoked", KnownError::HandshakeRefused),
    ("received fatal alert: BadCertificate", KnownError::HandshakeRefused),
    ("received fatal alert: UnsupportedCertificate", KnownError::HandshakeRefused),
    ("received fatal alert: UnknownCA", KnownError::HandshakeRefused),
    ("received fatal alert: AccessDenied", KnownError::HandshakeRefused),
    ("received fatal alert: DecryptError", KnownError::HandshakeRefused),
    ("received fatal alert: HandshakeFailure", KnownError::HandshakeRefused),
    ("connection error received: security properties", KnownError::HandshakeRefused),
    ("received fatal alert: InternalError", KnownError::HandshakeFailed),
    ("received fatal alert: CloseNotify", KnownError::HandshakeFailed),
    ("received fatal alert: UserCanceled", KnownError::HandshakeFailed),
    ("received fatal alert: UnexpectedMessage", KnownError::HandshakeFailed),
    ("received fatal alert: BadRecordMac", KnownError::HandshakeFailed),
    ("received fatal alert: RecordOverflow", KnownError::HandshakeFailed),
    ("received fatal alert: DecodeError", KnownError::HandshakeFailed),
    ("cannot decrypt peer's message", KnownError::HandshakeFailed),
    ("tunnel error: proxy authorization required", KnownError::Misconfigured),
    ("SOCKS error: credentials not accepted", KnownError::Misconfigured),
    ("SOCKS error: server does not support user/pass", KnownError::Misconfigured),
    ("invalid URL, scheme is not http", KnownError::Misconfigured),
    ("invalid dns name", KnownError::Misconfigured),
    ("stream error received: endpoint requires HTTP/1.1", KnownError::NotForHttp2),
    ("connection error received: endpoint requires HTTP/1.1", KnownError::NotForHttp2),
    ("connection error detected: frame with invalid size", KnownError::NotHttp2),
    // glibc, musl, macOS and Windows.
    ("failed to lookup address information: Name or service not", KnownError::NoSuchHost),
    ("failed to lookup address information: No address associated", KnownError::NoSuchHost),
    ("failed to lookup address information: Name does not resolve", KnownError::NoSuchHost),
    ("failed to lookup address information: nodename nor servname", KnownError::NoSuchHost),
    ("No such host is known", KnownError::NoSuchHost),
];

impl KnownError {
    pub(crate) fn of(error: &reqwest_middleware::Error) -> Option<Self> {
        match error {
            reqwest_middleware::Error::Reqwest(error) => Self::of_reqwest(error),
            reqwest_middleware::Error::Middleware(_) => None,
        }
    }

    pub(crate) fn of_reqwest(error: &reqwest::Error) -> Option<Self> {
        let of_link = |link: &(dyn Error + 'static)| {
            let text = link.to_string();
            let (_, known_error) = TEXTS.iter().find(|(start, _)| text.starts_with(start))?;
            Some(*known_error)
        };
        // The innermost error is the most exact.
        chain(error).filter_map(of_link).last()
    }
}

#[cfg(test)]
mod tests {
    use tokio_rustls::rustls::{AlertDescription, Error};

    use super::*;

    #[test]
    fn each_alert_is_spelled_as_rustls_spells_it() {
        let spelled = |code| Error::AlertReceived(AlertDescription::from(code)).to_string();
        let all = Vec::from_iter((0..=u8::MAX).map(spelled));
        let ours = Vec::from_iter(TEXTS.iter().filter(|(text, _)| text.contains("alert")));
        assert_eq!(ours.len(), 17);
        assert!(TEXTS.iter().any(|(text, _)| *text == Error::DecryptError.to_string()));
        for (text, _) in ours {
            assert!(all.iter().any(|known| known == text), "{text}");
        }
    }
}
