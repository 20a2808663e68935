//! Keeping the credentials that a try has sent out of its stored response. Many servers quote a
//! token that they refuse.

use std::collections::HashSet;

use http::header::COOKIE;
use http::{HeaderValue, StatusCode};
use memchr::memmem;
use reqwest::Request;
use url::{Url, form_urlencoded};

use crate::idempotency::key::IDEMPOTENCY_KEY;
use crate::util::secrets::{self, Grade};

/// A shorter value is no secret, and would match all over a response.
const MIN_LENGTH: usize = 4;
/// Most short cookies are preferences, such as `theme=dark`.
const MIN_COOKIE_LENGTH: usize = 8;

/// Each secret is here in every spelling that a server is likely to quote.
#[derive(Default)]
pub(crate) struct SentSecrets(HashSet<(Grade, Vec<u8>)>);

impl SentSecrets {
    /// Adds the secrets in `request`. `stored` is the URL of the message: any other query parameter
    /// was added by a signer, and so may be a secret.
    pub(crate) fn add(&mut self, request: &Request, stored: &Url) {
        for (name, value) in Grade::Suspected.headers(request.headers(), &IDEMPOTENCY_KEY) {
            // Every header from a signer is marked sensitive, even a time. So the name must look
            // secret too.
            let is_secret = Grade::WellKnown.covers(name.as_str())
                || (value.is_sensitive() && Grade::Suspected.covers(name.as_str()));
            let grade = if is_secret { Grade::WellKnown } else { Grade::Suspected };
            if name == COOKIE {
                let value = String::from_utf8_lossy(value.as_bytes());
                let cookies = value.split(';').filter_map(|pair| Some(pair.split_once('=')?.1));
                let long = cookies.filter(|cookie| cookie.len() >= MIN_COOKIE_LENGTH);
                long.for_each(|cookie| self.push(grade, cookie));
            } else {
                self.push_header(grade, value);
            }
        }
        let is_suspected = secrets::suspects(Some(stored));
        for pair in request.url().query_pairs() {
            if Grade::WellKnown.covers(&pair.0) {
                self.push(Grade::WellKnown, &pair.1);
            } else if is_suspected(&pair) {
                self.push(Grade::Suspected, &pair.1);
            }
        }
    }

    /// Adds the token of an `Auth`, whose header may have any name.
    pub(crate) fn add_token(&mut self, value: &HeaderValue) {
        self.push_header(Grade::WellKnown, value);
    }

    fn push_header(&mut self, grade: Grade, value: &HeaderValue) {
        let value = String::from_utf8_lossy(value.as_bytes());
        // The first word is a scheme, such as `Bearer`.
        self.push(grade, value.split_once(' ').map_or(&value, |(_, rest)| rest));
    }

    fn push(&mut self, grade: Grade, secret: &str) {
        let in_url = String::from_iter(form_urlencoded::byte_serialize(secret.as_bytes()));
        let spellings = [secret.to_owned(), secret.replace('/', "\\/"), in_url];
        if secret.len() >= MIN_LENGTH {
            self.0.extend(spellings.map(|spelling| (grade, spelling.into_bytes())));
        }
    }

    /// Overwrites each secret in `body`, and the start of one at the end of a truncated body.
    ///
    /// A value that is only suspected stays in a success, where it is more likely data.
    pub(crate) fn blank(&self, status: StatusCode, body: &mut [u8], is_truncated: bool) {
        let applies = |grade: Grade| grade == Grade::WellKnown || !status.is_success();
        // One secret may be part of another, which must still be found.
        let mut original = None;
        for (_, secret) in self.0.iter().filter(|(grade, _)| applies(*grade)) {
            let original = original.get_or_insert_with(|| body.to_vec());
            for start in memmem::find_iter(original, secret) {
                body[start..][..secret.len()].fill(b'*');
            }
            let mut cuts = (MIN_LENGTH..secret.len()).rev().filter(|_| is_truncated);
            if let Some(length) = cuts.find(|&length| original.ends_with(&secret[..length])) {
                body[original.len() - length..].fill(b'*');
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    fn blanked(status: u16, body: &str, is_truncated: bool) -> String {
        let url = "https://example.com/?api_key=a%2Fb+c&pageToken=page2&q=word".parse().unwrap();
        let mut request = Request::new(http::Method::POST, url);
        *request.headers_mut() = headers(&[
            ("authorization", "Bearer s3cret"),
            ("cookie", "theme=dark; id=12345678"),
            ("idempotency-key", "order-7"),
        ]);
        let (mut secrets, mut body) = (SentSecrets::default(), body.as_bytes().to_vec());
        secrets.add(&request, request.url());
        secrets.blank(status.try_into().unwrap(), &mut body, is_truncated);
        String::from_utf8(body).unwrap()
    }

    #[test]
    fn a_secret_is_blanked_in_each_spelling_and_nothing_else_is() {
        let body = r"Bearer s3cret, a/b c, a\/b c, a%2Fb+c, 12345678, dark, word, order-7";
        let expected = "Bearer ******, *****, ******, *******, ********, dark, word, order-7";
        assert_eq!(blanked(200, body, false), expected);
    }

    #[test]
    fn a_suspected_value_is_blanked_only_in_a_failure() {
        assert_eq!([200, 403].map(|status| blanked(status, "page2", false)), ["page2", "*****"]);
    }

    #[test]
    fn a_secret_that_contains_another_is_blanked_whole() {
        let (mut secrets, mut body) = (SentSecrets::default(), *b"is abcd-efgh.");
        ["abcd", "abcd-efgh"].into_iter().for_each(|secret| secrets.push(Grade::WellKnown, secret));
        secrets.blank(StatusCode::OK, &mut body, false);
        assert_eq!(&body, b"is *********.");
    }

    #[test]
    fn a_secret_that_the_limit_has_cut_is_blanked_too() {
        assert_eq!(blanked(403, "bad s3cr", true), "bad ****");
        assert_eq!(blanked(403, "bad s3cr", false), "bad s3cr");
    }
}
