//! No duplicate side effect: a request is sent again only when that is known to be safe.

use http::Method;
use reqwest_resilience::Repeat;

use super::{Ruling, Story, ensure};
use crate::call::Key;
use crate::caller::own_key;

pub(super) fn check(story: &Story<'_>) -> Ruling {
    let Story { call, exchanges, .. } = story;
    // This rule rests on what the server did, and the next on what the client could know.
    if story.is_bare_write() && story.rules.repeat != Repeat::Always {
        let applied = exchanges.iter().filter(|it| it.applied).count();
        ensure(applied <= 1, "a write without a key is never applied twice")?;
    }
    for (index, exchange) in exchanges.iter().enumerate() {
        ensure(
            story.may_send_after(&exchanges[..index]),
            "a request is sent again only if `Repeat` allows it",
        )?;
        ensure(!exchange.is_hedge || call.method.is_safe(), "writes never race")?;
        ensure(exchange.key == exchanges[0].key, "every attempt carries the same key")?;
        ensure(exchange.upload_is_intact, "a body is never sent short or spliced")?;
    }
    exchanges.first().map_or(Ok(()), |first| check_key(story, first.key.as_deref()))
}

fn check_key(story: &Story<'_>, key: Option<&str>) -> Ruling {
    let Story { id, trace, settings, call, .. } = *story;
    if matches!(call.key, Some(Key::InHeader | Key::InOptions)) {
        return ensure(key == Some(&own_key(id)), "the caller's key is never replaced");
    }
    let needs_one = settings.keys && matches!(call.method, Method::POST | Method::PATCH);
    ensure(key.is_some() == needs_one, "a POST or PATCH gets a key if the API honours keys")?;
    let mut others = trace.seen.exchanges.iter().filter(|other| other.call != id);
    ensure(key.is_none() || others.all(|it| it.key.as_deref() != key), "no two calls share a key")
}
