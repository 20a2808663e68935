//! Keeping paths and queries, which often hold secrets, out of errors.

use std::error::Error as StdError;
use std::sync::Arc;

use reqwest_middleware::Error;
use url::{Position, Url};

use super::errors::as_reqwest_error;
use crate::report::{CallError, Cause, ErrorKind, chain};
use crate::util::origin;

/// Cuts the URL in `error`, from a request to `url`, to its origin.
///
/// A nested error cannot be edited, and neither can an error that a later middleware has turned
/// into text. If one of those holds a URL, the whole error is replaced, and returned as a cause.
pub(crate) fn hide_url(mut error: Error, url: &Url) -> (Error, Option<Cause>) {
    let outermost = match &mut error {
        Error::Reqwest(error) => Some(error),
        Error::Middleware(error) => error.downcast_mut(),
    };
    if let Some(url) = outermost.and_then(reqwest::Error::url_mut) {
        origin::cut(url);
    }
    if !chain(&error).any(|link| reveals_url(link, url)) {
        return (error, None);
    }
    let replacement = CallError::withheld(ErrorKind::of(&error));
    let replacement = match error {
        Error::Reqwest(_) => as_reqwest_error(replacement.into()).into(),
        Error::Middleware(_) => Error::middleware(replacement),
    };
    (replacement, Some(Cause(Arc::new(error))))
}

fn reveals_url(link: &(dyn StdError + 'static), url: &Url) -> bool {
    match link.downcast_ref::<reqwest::Error>() {
        Some(error) => error.url().is_some_and(|url| !origin::is_bare(url)),
        None => text_reveals_url(&format!("{link} {link:?}"), url),
    }
}

/// Other URLs are left alone, such as a link to a page that explains the error.
fn text_reveals_url(text: &str, url: &Url) -> bool {
    // After a redirect, or behind a middleware that signs it, reqwest's URL is not the request's.
    let mut quoted = text.split(" for url (").skip(1).map(|rest| rest.split(')').next());
    let quotes_path = quoted.any(|text| {
        text.and_then(|text| text.parse().ok()).is_none_or(|url| !origin::is_bare(&url))
    });
    let path = url.path();
    quotes_path
        || (path.len() > 1 && text.contains(&url[Position::BeforeHost..Position::AfterPath]))
        || url.query().is_some_and(|query| {
            text.contains(&format!("?{query}")) || (query.contains('=') && text.contains(query))
        })
        || url.password().is_some_and(|password| text.contains(&format!(":{password}@")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_reveals_the_request_url_or_one_that_reqwest_quoted() {
        let url = "https://user:pass@api.example.com/hooks/T0?api_key=X".parse().unwrap();
        for (text, reveals) in [
            ("error sending request for url (https://cdn.example.com/file?sig=1)", true),
            ("cannot cache GET:https://api.example.com/hooks/T0", true),
            (r#"Url { query: Some("api_key=X") }"#, true),
            ("https://user:pass@api.example.com", true),
            ("error sending request for url (https://api.example.com/)", false),
            ("see https://docs.example.com/errors?code=7", false),
        ] {
            assert_eq!(text_reveals_url(text, &url), reveals, "{text}");
        }
    }
}
