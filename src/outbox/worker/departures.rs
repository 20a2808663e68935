//! A record of the requests that have left during one try.

use std::sync::Arc;

use url::Url;

use super::redaction::SentSecrets;
use crate::report::Effect;
use crate::transport::{Observed, SealedWrite};

#[derive(Default)]
pub(crate) struct Departures {
    /// The last request, if it was a write, with the URL that it had when it left.
    pub(crate) last: Option<(Arc<SealedWrite>, Url)>,
    /// The effect of the message's last request, as far as it is known.
    pub(crate) latest: Effect,
    /// The effect of its earlier requests, which the history of the call may lack.
    pub(crate) earlier: Effect,
    pub(crate) secrets: SentSecrets,
}

impl Departures {
    /// Another request or another call begins, so the last one now counts as earlier.
    pub(crate) fn begin_again(&mut self) {
        self.earlier = self.earlier.max(std::mem::take(&mut self.latest));
    }

    pub(crate) fn has_become_get(&self) -> bool {
        self.last.as_ref().is_some_and(|(write, _)| write.has_become_get())
    }

    /// What was seen of the last request, whose response or error names the URL `reached`.
    pub(crate) fn observed<'a>(&self, reached: Option<&Url>) -> Observed<'a> {
        match &self.last {
            Some((write, url)) => write.progress.observed(url, reached),
            // A hidden redirect of a read has done no harm.
            None => Observed { sees_redirects: true, ..Observed::default() },
        }
    }
}
