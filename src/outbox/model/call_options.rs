//! What a message takes from its call: the options in its request, and those of its scope.

use reqwest::Request;

use crate::config::{Affinity, CallOptions};
use crate::idempotency::Repeat;
use crate::outbox::error::Error;
use crate::report::Effect;
use crate::scope;
use crate::transport::{BodyFactory, carried_by, in_memory};

pub(crate) struct CallSettings {
    pub(crate) options: CallOptions,
    /// The most permissive `Repeat` that the scopes allow.
    pub(crate) max_repeat: Option<Repeat>,
    /// The request has a body factory in place of a body.
    lacks_body: bool,
}

impl CallSettings {
    pub(crate) fn of(request: &mut Request) -> Self {
        let mut carried = carried_by(request).unwrap_or_default();
        let has_factory = carried.get::<BodyFactory>().is_some();
        let lacks_body = has_factory && in_memory(request.body()) == Some(&[]);
        let options = carried.remove().unwrap_or_default();
        Self { options, max_repeat: None, lacks_body }.in_current_scope()
    }

    /// Fills unset options from the current scope. A message may be made in one scope and enqueued
    /// in another, and the options of the first then take precedence.
    pub(crate) fn in_current_scope(self) -> Self {
        let Some(scope) = scope::current() else { return self };
        let max_repeat =
            self.max_repeat.map(|limit| limit.capped(scope.max_repeat)).or(scope.max_repeat);
        Self { options: self.options.or(&scope.options), max_repeat, ..self }
    }

    /// Refuses an option that cannot be stored, if a delivery without it could do harm.
    pub(crate) fn check(&self, is_webhook: bool) -> Result<(), Error> {
        let options = &self.options;
        let lost = if self.lacks_body {
            "a `body_factory`"
        } else if options.skip_auth && !is_webhook {
            "`CallOptions::skip_auth`"
        } else if matches!(options.affinity, Some(Affinity::Only(_))) {
            "`CallOptions::endpoint`"
        } else if options.earlier == Effect::Possible {
            "`CallOptions::after_unknown_outcome`"
        } else if options.given().is_some_and(|given| given.strict_rejections == Some(true)) {
            "`CallOptions::strict_rejections`"
        } else if options.key == Some(None) {
            return Err(Error::invalid("its idempotency key holds a control character"));
        } else {
            return Ok(());
        };
        Err(Error::invalid(format_args!("its call has {lost}, which a message cannot keep")))
    }
}
