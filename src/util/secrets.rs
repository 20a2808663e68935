//! Recognising the credentials that a user has put in a request.
//!
//! A credential can be recognised only by its name, which is a guess. So there are two grades. It
//! costs little to blank a harmless value in an error, so a suspected name is enough for that. It
//! breaks a program to refuse a request or a redirect, so that needs a well-known name.
//! `Idempotency-Key` and `?pageToken=` are therefore never refused.

use std::borrow::Cow;
use std::collections::BTreeSet;

use http::header::{AUTHORIZATION, COOKIE, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderName, HeaderValue};
use url::{Url, form_urlencoded};

/// How sure it is that a name stands for a credential. Case and punctuation make no difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Grade {
    /// The name may be that of a credential. This includes the well-known names.
    Suspected,
    /// The name is known to be that of a credential, or the header is marked sensitive.
    WellKnown,
}

const SUSPECTED_ENDINGS: &str = "key token secret signature sig auth authorization password passwd \
    credential credentials cookie jwt sessionid";
const SUSPECTED_NAMES: &str = "code appid";

const WELL_KNOWN_ENDINGS: &str = "authorization password \
    apikey authkey accesskey secretkey privatekey applicationkey subscriptionkey functionskey \
    apitoken authtoken accesstoken refreshtoken bearertoken privatetoken securitytoken \
    accounttoken servertoken deploytoken jobtoken vaulttoken circletoken \
    apisecret clientsecret amzsignature googsignature";
const WELL_KNOWN_NAMES: &str =
    "cookie token xtoken xsessiontoken idtoken secret xsecret xauth jwt sig";

impl Grade {
    /// The headers that hold a credential. The header of the idempotency key never does.
    pub(crate) fn headers<'a>(
        self,
        headers: &'a HeaderMap,
        key_header: &'a HeaderName,
    ) -> impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)> {
        headers.iter().filter(move |(name, value)| {
            (value.is_sensitive() || self.covers(name.as_str())) && *name != key_header
        })
    }

    /// The names and values of the query's parameters that hold a credential.
    pub(crate) fn parameters(self, url: &Url) -> impl Iterator<Item = Parameter<'_>> {
        url.query_pairs().filter(move |(name, value)| !value.is_empty() && self.covers(name))
    }

    #[inline]
    pub(crate) fn covers(self, name: &str) -> bool {
        may_be_credential(name) && self.lists(name)
    }

    #[cold]
    fn lists(self, name: &str) -> bool {
        let (endings, names) = match self {
            Self::Suspected => (SUSPECTED_ENDINGS, SUSPECTED_NAMES),
            Self::WellKnown => (WELL_KNOWN_ENDINGS, WELL_KNOWN_NAMES),
        };
        let ends_with = |word: &str| letters(name).rev().take(word.len()).eq(word.bytes().rev());
        let is_whole = |word: &str| letters(name).eq(word.bytes());
        endings.split(' ').any(ends_with) || names.split(' ').any(is_whole)
    }
}

/// A quick test on the last four letters, which rules out nearly all names. It must be cheap, since
/// every header of every read is checked.
#[inline]
fn may_be_credential(name: &str) -> bool {
    let last = match name.as_bytes().last_chunk::<4>() {
        Some(last) if last.iter().all(u8::is_ascii_lowercase) => *last,
        _ => last_letters(name),
    };
    matches!(&last[1..], b"key" | b"sig" | b"jwt")
        || matches!(&last, b"oken" | b"cret" | b"ture" | b"auth" | b"tion" | b"word" | b"sswd")
        || matches!(&last, b"tial" | b"ials" | b"okie" | b"onid" | b"code" | b"ppid")
}

#[inline(never)]
fn last_letters(name: &str) -> [u8; 4] {
    let mut last = [0; 4];
    for (place, letter) in last.iter_mut().rev().zip(letters(name).rev()) {
        *place = letter;
    }
    last
}

/// The letters and digits of `name`, in lower case.
fn letters(name: &str) -> impl DoubleEndedIterator<Item = u8> {
    name.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte | 0x20)
}

/// A name and a value in a query.
type Parameter<'a> = (Cow<'a, str>, Cow<'a, str>);

/// A test of whether a parameter may hold a credential. `unsigned` is the URL before it was signed,
/// and every parameter that the signer added or changed is suspected too.
pub(crate) fn suspects(unsigned: Option<&Url>) -> impl Fn(&Parameter<'_>) -> bool {
    let own = unsigned.map(|url| BTreeSet::from_iter(url.query_pairs()));
    move |parameter| {
        Grade::Suspected.covers(&parameter.0)
            || own.as_ref().is_some_and(|own| !own.contains(parameter))
    }
}

/// Hides the value of each [suspected](suspects) parameter. The others keep their spelling.
pub(crate) fn blank_in_query(url: &mut Url, unsigned: Option<&Url>) {
    let Some(query) = url.query() else { return };
    let is_suspected = suspects(unsigned);
    let pairs = query.split('&').map(|pair| {
        match (form_urlencoded::parse(pair.as_bytes()).next(), pair.split_once('=')) {
            (Some(parameter), Some((name, _))) if is_suspected(&parameter) => {
                format!("{name}=REDACTED")
            }
            _ => pair.to_owned(),
        }
    });
    let query = Vec::from_iter(pairs).join("&");
    url.set_query(Some(&query));
}

/// Takes the well-known credentials out of `headers`.
pub(crate) fn remove(headers: &mut HeaderMap, key_header: &HeaderName) {
    let names = Grade::WellKnown.headers(headers, key_header).map(|(name, _)| name.clone());
    for name in Vec::from_iter(names) {
        headers.remove(name);
    }
}

/// Whether reqwest sends this header on when it follows a redirect to another origin.
pub(crate) fn is_forwarded(name: &HeaderName) -> bool {
    !matches!(*name, AUTHORIZATION | COOKIE | PROXY_AUTHORIZATION)
}

#[cfg(test)]
mod tests {
    use super::Grade::*;
    use super::*;

    #[test]
    fn a_name_has_the_same_grade_in_every_spelling() {
        for (names, suspected, well_known) in [
            ("x-api-key api_key apiKey X-Goog-Api-Key Ocp-Apim-Subscription-Key", true, true),
            ("private-token access_token X-Shopify-Access-Token X-Amz-Signature", true, true),
            ("authorization cookie token sig client_secret password", true, true),
            ("idempotency-key pageToken key x-ms-session-token x-signature code", true, false),
            ("accept page zip_code keys tokens q", false, false),
        ] {
            for name in names.split(' ') {
                assert_eq!(Suspected.covers(name), suspected, "{name}");
                assert_eq!(WellKnown.covers(name), well_known, "{name}");
            }
        }
    }

    #[test]
    fn every_listed_name_is_suspected() {
        let lists = [SUSPECTED_ENDINGS, SUSPECTED_NAMES, WELL_KNOWN_ENDINGS, WELL_KNOWN_NAMES];
        for name in lists.iter().flat_map(|list| list.split(' ')) {
            assert!(Suspected.covers(name), "{name}");
        }
    }

    #[test]
    fn blanking_leaves_the_other_parameters_as_they_were_spelled() {
        let mut url = "https://example.com/?q=a%20b&api%5Fkey=X&flag&key=Y=Z".parse().unwrap();
        blank_in_query(&mut url, None);
        assert_eq!(url.query(), Some("q=a%20b&api%5Fkey=REDACTED&flag&key=REDACTED"));
    }
}
