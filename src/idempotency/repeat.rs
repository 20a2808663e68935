//! Whether a resend is safe. Retries, resends after a 401, hedges and redeliveries all use this.

use http::Method;

use super::method;

/// Which requests may be sent more than once. Neither a classifier nor a server overrides it.
///
/// ```
/// use reqwest_resilience::{Repeat, Resilience};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// let resilience = Resilience::builder().repeat(Repeat::IfRejected).build()?;
/// # let client = reqwest_resilience::testing::FakeServer::script([429, 201]).client(resilience);
/// // The server answers 429 and then 201. By default, the call would return the 429.
/// assert_eq!(client.post("https://api.example.com/leads").send().await?.status(), 201);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Repeat {
    /// Nothing, not even after a 401 or a failed connect. For APIs that write over GET.
    Never,
    /// GET, HEAD, PUT, DELETE and the other methods that IANA lists as idempotent, and any request
    /// with an idempotency key.
    ///
    /// A POST or PATCH without a key is resent only after a 401, or if it is known never to have
    /// left.
    #[default]
    IfIdempotent,
    /// What `IfIdempotent` allows, and any request for which each attempt has a
    /// [proof](crate::History::may_have_acted) that it did not act, such as a 429. For APIs without
    /// keys.
    IfRejected,
    /// Anything: you know that a duplicate is harmless.
    Always,
}

/// What a second copy of a request would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Idempotency {
    Read,
    /// The server recognises a duplicate by its key, and repeats its response.
    KeyedWrite,
    IdempotentWrite,
    Write,
}

impl Idempotency {
    pub(crate) fn of(method: &Method, keyed: bool, read_only: bool) -> Self {
        if read_only || method::is_safe(method) {
            Self::Read
        } else if keyed {
            Self::KeyedWrite
        } else if method::is_idempotent_write(method) {
            Self::IdempotentWrite
        } else {
            Self::Write
        }
    }

    /// Whether a resend would get the same response, so that a response with a broken body can be
    /// fetched again.
    pub(crate) fn answer_repeats(self) -> bool {
        matches!(self, Self::Read | Self::KeyedWrite)
    }
}

impl Repeat {
    pub(crate) const ALL: [Self; 4] =
        [Self::Never, Self::IfIdempotent, Self::IfRejected, Self::Always];

    /// Its name in a settings file and in the outbox's table.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Never => "never",
            Self::IfIdempotent => "if_idempotent",
            Self::IfRejected => "if_rejected",
            Self::Always => "always",
        }
    }

    /// Whether a request may be sent again, given whether the server may have acted on it so far.
    pub(crate) fn allows(self, idempotency: Idempotency, may_have_acted: bool) -> bool {
        match self {
            Self::Never => false,
            Self::IfIdempotent => idempotency != Idempotency::Write,
            Self::IfRejected => idempotency != Idempotency::Write || !may_have_acted,
            Self::Always => true,
        }
    }

    /// The stricter of this and `ceiling`.
    pub(crate) fn capped(self, ceiling: Option<Self>) -> Self {
        // The variants are declared from the strictest to the most permissive.
        ceiling.filter(|&ceiling| (ceiling as u8) < self as u8).unwrap_or(self)
    }

    /// The rule that applies after a strong proof, which is a 401 or an attempt that never left.
    /// Only these two proofs let the default resend any method.
    pub(crate) fn with_strong_proof(self, has_proof: bool) -> Self {
        match self {
            Self::IfIdempotent if has_proof => Self::IfRejected,
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Idempotency::*;
    use super::*;

    #[test]
    fn idempotency_follows_the_method_the_key_and_read_only() {
        for (methods, bare, keyed) in [
            ("GET HEAD OPTIONS TRACE QUERY PROPFIND REPORT SEARCH", Read, Read),
            ("PUT DELETE PROPPATCH MKCOL VERSION-CONTROL", IdempotentWrite, KeyedWrite),
            ("POST PATCH PURGE LOCK CONNECT report", Write, KeyedWrite),
        ] {
            for method in methods.split(' ').map(|name| name.parse().unwrap()) {
                assert_eq!(Idempotency::of(&method, false, false), bare, "{method}");
                assert_eq!(Idempotency::of(&method, true, false), keyed, "{method}");
                assert_eq!(Idempotency::of(&method, false, true), Read, "{method}");
            }
        }
    }

    #[test]
    fn each_setting_allows_more_than_the_one_before() {
        let cases = [(KeyedWrite, true), (Write, false), (Write, true)];
        let allowed =
            |repeat: Repeat| cases.map(|(idempotency, acted)| repeat.allows(idempotency, acted));
        assert_eq!(allowed(Repeat::Never), [false, false, false]);
        assert_eq!(allowed(Repeat::IfIdempotent), [true, false, false]);
        assert_eq!(allowed(Repeat::IfRejected), [true, true, false]);
        assert_eq!(allowed(Repeat::Always), [true, true, true]);
        assert_eq!(allowed(Repeat::Never.with_strong_proof(true)), [false, false, false]);
        assert_eq!(allowed(Repeat::IfIdempotent.with_strong_proof(true)), [true, true, false]);
    }
}
