//! No secret in the logs, in `Debug` output or in an error, and no token where it does not belong.

use super::{Ruling, ensure};
use crate::SECRET;
use crate::call::Partition;
use crate::trace::Trace;

pub(super) fn check(trace: &Trace) -> Ruling {
    let Trace { scenario, seen, endings, logs, debug_output, .. } = trace;
    ensure(logs.lines().count() >= endings.len(), "every call is logged")?;
    ensure(!logs.contains(SECRET), "the logs hold no secret")?;
    ensure(!debug_output.contains(SECRET), "the middleware's `Debug` output holds no secret")?;
    ensure(
        !endings.iter().any(|ending| ending.printed.contains(SECRET)),
        "options, histories and errors print no secret",
    )?;
    for exchange in &seen.exchanges {
        let token = trace.refresh_of(exchange);
        let needs_one = scenario.settings.auth && exchange.partition != Partition::Elsewhere;
        ensure(
            token.map(|it| it.partition) == needs_one.then_some(exchange.partition.token_owner()),
            "a request carries its own partition's token, and only to the token's origin",
        )?;
        // One that arrives expired is tried, since the clocks may disagree.
        let expiry = token.and_then(|it| it.expires().filter(|&end| Some(end) > it.issued()));
        ensure(
            expiry.is_none_or(|expiry| exchange.arrived < expiry),
            "no token is sent after its expiry",
        )?;
    }
    Ok(())
}
