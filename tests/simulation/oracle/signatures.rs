//! A signer gets each attempt last, after all waiting, and is left alone for as long as it asks.

use super::{Ruling, Story, ensure};
use crate::call::Partition;
use crate::signer::SignerAct;

pub(super) fn check(story: &Story<'_>) -> Ruling {
    let Story { id, settings, call, exchanges, signings, .. } = story;
    let needs_one = settings.signer && call.partition != Partition::Elsewhere;
    for exchange in exchanges {
        let signing = story.trace.signing_of(exchange);
        ensure(signing.is_some() == needs_one, "requests to the signer's origin only are signed")?;
        let Some(signing) = signing else { continue };
        let uses = exchanges.iter().filter(|it| it.signature == exchange.signature).count();
        ensure(signing.call == *id && uses == 1, "each attempt has a signature of its own")?;
        ensure(signing.ended == Some(exchange.arrived), "nothing waits after it is signed")?;
        ensure(signing.token == exchange.token, "a request is signed with the token it carries")?;
        ensure(signing.key == exchange.key, "a request is signed with the key it carries")?;
    }
    // If the signer fails for a hedge, the call only goes without the hedge.
    if story.may_be_hedged() {
        return Ok(());
    }
    for (signing, next) in signings.iter().zip(signings.iter().skip(1)) {
        let ended = signing.ended.ok_or("a call whose signer hangs goes no further")?;
        ensure(signing.act != SignerAct::Fail, "a call whose signer fails goes no further")?;
        ensure(
            signing.postponed_by().is_none_or(|wait| next.began >= ended + wait),
            "a call waits as long as its signer asks",
        )?;
    }
    Ok(())
}
