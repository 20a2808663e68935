//! Reading the reply of a token endpoint, as issuers really send it.
//!
//! A reply with a token is never refused for its other fields, since it may hold the only copy of
//! the next refresh token. So `token_type` is not read at all: besides `Bearer` in any case,
//! issuers send `bot`, `Access` or nothing for tokens that are used in the same way.

use std::fmt;
use std::time::Duration;

use serde_json::Value;

use self::Meaning::{DeadGrant, Failure};
use crate::auth::Token;
use crate::auth::error::FailureKind::{self, Permanent, Rejected, Transient};
use crate::auth::storage::RefreshToken;
use crate::util::time::seconds;

/// Where an error's code may be: as the RFC has it, and as OpenAI, HubSpot and Strava do.
const CODE_FIELDS: [&str; 4] = ["/error", "/error/code", "/status", "/errors/0/resource"];

/// The error codes that are understood, in any case.
const KNOWN_CODES: &[(&str, Meaning)] = &[
    // The errors of RFC 6749, section 5.2. The same request would only get the same answer.
    ("invalid_grant", DeadGrant),
    ("invalid_request", Failure(Permanent)),
    ("invalid_client", Failure(Permanent)),
    ("unauthorized_client", Failure(Permanent)),
    ("unsupported_grant_type", Failure(Permanent)),
    ("invalid_scope", Failure(Permanent)),
    ("temporarily_unavailable", Failure(Rejected)),
    ("slow_down", Failure(Rejected)),
    // The issuer may have acted. The last two are Slack's, which come in a 200.
    ("server_error", Failure(Transient)),
    ("internal_error", Failure(Transient)),
    ("fatal_error", Failure(Transient)),
    // OpenID Connect's, which Entra also sends for a refresh.
    ("interaction_required", DeadGrant),
    ("login_required", DeadGrant),
    ("consent_required", DeadGrant),
    ("bad_refresh_token", DeadGrant),     // GitHub, HubSpot
    ("invalid_refresh_token", DeadGrant), // Slack
    ("invalid_code", DeadGrant),          // Zoho
    ("refresh_token_reused", DeadGrant),  // OpenAI
    ("refresh_token_expired", DeadGrant),
    ("refresh_token_invalidated", DeadGrant),
    ("RefreshToken", DeadGrant), // Strava
];

/// Words in an error's description that say more than its code does.
const KNOWN_PHRASES: &[(&str, Meaning)] = &[
    ("already being processed", Failure(Rejected)), // Salesforce, with `invalid_grant`
    ("too many requests", Failure(Rejected)),       // Zoho
    ("refresh_token is invalid", DeadGrant),        // Atlassian, with `unauthorized_client`
    ("passed for the token was invalid", DeadGrant), // X, with `invalid_request`
    ("invalid refresh token", DeadGrant),           // Twitch
];

/// The characters of an issuer's own words that are kept.
const MAX_DETAILS: usize = 300;

pub(crate) struct TokenReply<'a> {
    body: &'a [u8],
    /// `None` if the body is no JSON object, such as a proxy's page.
    fields: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ErrorCode {
    Known(&'static str, Meaning),
    Unknown,
}

/// What an issuer's error means for the next refresh.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Meaning {
    /// The failure is permanent, and only another refresh token can help.
    DeadGrant,
    Failure(FailureKind),
}

impl<'a> TokenReply<'a> {
    pub(crate) fn parse(body: &'a [u8]) -> Self {
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        Self { body, fields: serde_json::from_slice(json).ok().filter(Value::is_object) }
    }

    /// The token, which was issued at most `age` ago. If only a refresh token came, the access
    /// token is empty. The refresh then stores that refresh token before it fails.
    pub(crate) fn token(&self, age: Duration) -> Option<Token> {
        let access = self.text("access_token");
        let next = self.text("refresh_token");
        access.or(next)?;
        let mut token = Token::new(access.unwrap_or_default());
        if let Some(life) = self.life() {
            token = token.expires_in(life.saturating_sub(age));
        }
        token.refresh_token = next.map(|next| RefreshToken(next.into()));
        Some(token)
    }

    /// Some issuers send 0 or -1 for a token that does not expire.
    fn life(&self) -> Option<Duration> {
        let count = match self.field("expires_in")? {
            Value::String(text) => text.trim().parse().ok()?,
            number => number.as_f64()?,
        };
        (count > 0.0).then(|| seconds(count))
    }

    pub(crate) fn error_code(&self) -> Option<ErrorCode> {
        let fields = self.fields.as_ref()?;
        let code = CODE_FIELDS.iter().find_map(|field| {
            let code = fields.pointer(field)?.as_str()?;
            KNOWN_CODES.iter().find(|(known, _)| known.eq_ignore_ascii_case(code))
        });
        let description = self.text("error_description").or(self.text("message"));
        let description = description.unwrap_or_default().to_ascii_lowercase();
        let phrase = KNOWN_PHRASES.iter().find(|(known, _)| description.contains(known));
        // The code gives the name, and the phrase the meaning. Each can stand in for the other.
        if let (Some(&(name, _)), Some(&(_, meaning))) = (code.or(phrase), phrase.or(code)) {
            return Some(ErrorCode::Known(name, meaning));
        }
        // Some issuers have this field in every reply, and leave it empty in a success.
        let error = self.field("error")?;
        let is_empty = error.is_null() || error == "" || error == false || error == 0;
        (!is_empty).then_some(ErrorCode::Unknown)
    }

    /// The start of the body, on one line.
    pub(crate) fn details(&self) -> String {
        let start = String::from_iter(String::from_utf8_lossy(self.body).chars().take(MAX_DETAILS));
        format!("its body begins: {}", start.replace(char::is_control, " "))
    }

    /// The body's size and the names of its first fields. A value or a long name may be a secret.
    pub(crate) fn outline(&self) -> String {
        let fields = self.fields.iter().filter_map(Value::as_object).flatten();
        let names = fields.map(|(name, _)| name).filter(|name| name.len() <= 20).take(10);
        let (size, names) = (self.body.len(), Vec::from_iter(names));
        format!("its body has {size} bytes, and the fields {names:?}")
    }

    fn field(&self, name: &str) -> Option<&Value> {
        self.fields.as_ref()?.get(name)
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.field(name)?.as_str().filter(|text| !text.is_empty())
    }
}

/// What came in place of a token. It quotes nothing that the issuer chose.
impl fmt::Display for TokenReply<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.error_code() {
            Some(ErrorCode::Known(code, _)) => write!(f, "`{code}`"),
            Some(ErrorCode::Unknown) => f.write_str("an error of its own"),
            None if self.fields.is_some() => f.write_str("no token"),
            None => f.write_str("no JSON object"),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_life_is_a_positive_number_or_the_text_of_one() {
        crate::util::testing::set_wall_clock(std::time::SystemTime::now());
        for (json, expected) in [
            ("3600", Some(3_599_000)),
            (r#""3600""#, Some(3_599_000)),
            (r#"" 60 ""#, Some(59_000)),
            ("1.5", Some(500)),
            ("0.5", Some(0)),
            ("0", None),
            ("-1", None),
            ("null", None),
            (r#""soon""#, None),
            (r#""NaN""#, None),
            ("[]", None),
        ] {
            let body = format!(r#"{{"access_token":"a","expires_in":{json}}}"#);
            let token = TokenReply::parse(body.as_bytes()).token(Duration::from_secs(1)).unwrap();
            let left = token.lifetime.map(|life| life.left(Instant::now()).to_expiry.as_millis());
            assert_eq!(left, expected, "{json}");
        }
    }

    #[test]
    fn a_huge_life_saturates() {
        for json in ["1e300", r#""inf""#, "18446744073709551615"] {
            let body = format!(r#"{{"expires_in":{json}}}"#);
            assert_eq!(TokenReply::parse(body.as_bytes()).life(), Some(Duration::MAX), "{json}");
        }
    }

    #[test]
    fn only_a_known_error_code_is_quoted_and_an_empty_one_is_no_error() {
        for (body, text) in [
            (r#"{"error":"INVALID_GRANT","error_description":"r0"}"#, "`invalid_grant`"),
            (r#"{"error":"r0 is unknown"}"#, "an error of its own"),
            (r#"{"error":{"message":"r0"}}"#, "an error of its own"),
            (r#"{"error":null}"#, "no token"),
            (r#"{"error":""}"#, "no token"),
            (r#"{"error":false}"#, "no token"),
            (r#"{"error":0}"#, "no token"),
            ("<html>r0</html>", "no JSON object"),
            ("[]", "no JSON object"),
        ] {
            assert_eq!(TokenReply::parse(body.as_bytes()).to_string(), text);
        }
    }

    #[test]
    fn details_are_short_and_have_no_control_character() {
        let details = TokenReply::parse("\x1b[2J\r\n".repeat(1000).as_bytes()).details();
        assert!(details.len() < 2 * MAX_DETAILS);
        assert!(!details.contains(char::is_control));
    }

    #[test]
    fn an_outline_has_short_names_and_no_value() {
        let reply = TokenReply::parse(br#"{"token":"s3cr3t","a-name-that-may-be-a-secret":1}"#);
        assert_eq!(reply.outline(), r#"its body has 50 bytes, and the fields ["token"]"#);
        assert!(reply.details().contains("s3cr3t"));
    }
}
