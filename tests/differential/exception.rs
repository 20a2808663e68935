//! Every way in which the middleware may differ from bare reqwest.
//!
//! None turns a comparison off. Each says what bare reqwest must be told to do, or what must change
//! in its outcome, for the two to be equal again.

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::redirect::Policy;
use reqwest::{Body, ClientBuilder, Request, Response};
use reqwest_middleware::{Next, Result};

use crate::outcome::{Failure, Got, Outcome};

#[derive(Clone, Copy, Debug)]
pub enum Exception {
    /// The failure may pass, and a resend is safe. It is as if the program had made the call this
    /// many times, and kept the last result.
    Attempts(usize),
    /// reqwest resends a refused stream, although a proxy may have passed the write on.
    NotResent,
    /// The redirect could hide a write or leak a credential, or cannot be followed with this body.
    /// The error gives this reason.
    RefusedRedirect(&'static str),
    /// A 303 is the answer to a write. A failure of the next GET must not look like the write's.
    SeeOther,
    /// reqwest cannot follow a redirect with a stream. We can, as a program would by hand.
    FollowedWithStream,
    /// reqwest would wait for ever. We stop after these attempts, and name this setting.
    Timeout(usize, &'static str),
    /// The first connect timed out, and the retry had more time. So the server saw one more.
    Reconnected,
    /// `error_for_status` would quote the credential in the response's URL, so this is blanked.
    Blanked(&'static str),
    /// The user's own timeout has run out. reqwest lets no other crate make an error for which
    /// `is_request` holds, so the one that explains the call has `is_body` beside `is_timeout`.
    ExplainedTimeout,
    /// On the user's client, only a wrapped body shows when the connect has ended. Nothing after us
    /// can then clone the request. We notice that only if it causes an error, so this one is a
    /// known limit, and `client_builder` is its cure.
    WrappedEmptyBody,
}

use Exception::*;

/// Changes the bare client, for a comparison with one from `client_builder` if `is_ours`.
pub fn instruct(bare: ClientBuilder, is_ours: bool, exception: Option<Exception>) -> ClientBuilder {
    // `Referer` would give the last URL, with any key in its query, to the next server.
    let bare = bare.referer(!is_ours);
    match exception {
        Some(RefusedRedirect(_) | SeeOther) => bare.redirect(Policy::none()),
        Some(NotResent) => bare.retry(reqwest::retry::never().max_retries_per_request(0)),
        _ => bare,
    }
}

pub fn wrap_empty_body<'a>(
    mut request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response>> {
    assert!(request.body_mut().replace(Body::wrap(String::new())).is_none());
    next.run(request, extensions)
}

/// Turns the outcome of `bare` into the one that we must have. Gives the words that our error
/// must hold.
pub fn expect(bare: &mut Outcome, exception: Option<Exception>) -> Vec<&'static str> {
    let mut words = Vec::new();
    let failure = |is: &[_], url| Failure { is: is.to_vec(), url, text: String::new() };
    let got = bare.got.last_mut().unwrap();
    match (exception, &mut *got) {
        (Some(RefusedRedirect(reason)), Got::Response(redirect)) => {
            assert_eq!(redirect.status / 100, 3);
            *got = Got::Error(failure(&["middleware"], None));
            words = vec![reason, "a `redirect` policy of your own"];
        }
        (Some(Timeout(_, setting)), Got::Response(late)) => {
            *got = Got::Error(failure(&["body", "timeout"], late.url.parse().ok()));
            words = vec![setting];
        }
        (Some(ExplainedTimeout), Got::Error(error)) => {
            assert_eq!(error.is, ["request", "timeout"]);
            error.is = vec!["body", "timeout"];
            words = vec!["the request's `timeout`"];
        }
        (Some(NotResent), Got::Error(error)) => {
            error.is = vec!["body"];
            words = vec!["refused stream", "`repeat`", "`classifier`"];
        }
        (Some(Reconnected), _) => bare.connections += 1,
        (Some(Blanked(secret)), Got::Response(response)) => {
            assert!(response.url.contains(secret));
            response.url = response.url.replace(secret, "REDACTED");
        }
        (None | Some(Attempts(_) | SeeOther | FollowedWithStream | WrappedEmptyBody), _) => {}
        (Some(exception), got) => panic!("{exception:?} does not apply to {got:?}"),
    }
    // A path or a query may hold a secret, so an error from `send()` has only the origin.
    for got in &mut bare.got {
        if let Got::Error(Failure { url: Some(url), .. }) = got {
            url.set_path("");
            url.set_query(None);
        }
    }
    words
}
