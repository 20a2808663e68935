//! The scripted signer. It adds to the query, which must not be taken for a redirect.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Request;
use reqwest_resilience::{BoxError, NotSent, SignContext};

use super::fault::WAITS;
use super::random::Random;
use super::run::World;
use super::server::{key_of, token_of};
use super::trace::Signing;
use super::{SECRET, pause};

/// Tells the signer whose request it has, since a signer sees no extensions.
pub(super) const CALL_HEADER: &str = "x-call";

/// What the signer does with one request.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SignerStep {
    delay: Duration,
    pub(super) act: SignerAct,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum SignerAct {
    #[default]
    Sign,
    Fail,
    /// It fails with a `NotSent` that asks for this wait.
    Postpone(Duration),
    Hang,
}

impl SignerStep {
    pub(super) fn draw(random: &mut Random) -> Self {
        use SignerAct::*;
        let postpone = Postpone(random.millis(&WAITS));
        let fault =
            random.maybe(20, |random| random.pick(&[Fail, postpone, postpone, postpone, Hang]));
        Self { delay: random.millis(&[0, 0, 0, 10, 100, 500]), act: fault.unwrap_or_default() }
    }
}

pub(super) async fn sign(world: Arc<World>, context: SignContext) -> Result<Request, BoxError> {
    let mut request = context.into_request();
    let call: usize = request.headers()[CALL_HEADER].to_str().unwrap().parse().unwrap();
    let (number, step) = {
        let mut seen = world.seen();
        let earlier = seen.signings.iter().filter(|it| it.call == call).count();
        let step = world.scenario.calls[call].1.signer.get(earlier).copied().unwrap_or_default();
        let signing = Signing {
            call,
            act: step.act,
            key: key_of(&request),
            token: token_of(&request),
            reloads: seen.reloads.len(),
            began: world.now(),
            ended: None,
        };
        seen.signings.push(signing);
        (seen.signings.len() - 1, step)
    };
    pause(step.delay).await;
    let result = match step.act {
        SignerAct::Hang => pending().await,
        SignerAct::Fail => Err(SECRET.into()),
        SignerAct::Postpone(wait) => Err(NotSent::retry_after(wait).because(SECRET).into()),
        SignerAct::Sign => {
            request.url_mut().query_pairs_mut().append_pair("signature", &number.to_string());
            Ok(request)
        }
    };
    world.seen().signings[number].ended = Some(world.now());
    result
}

/// Which signing a request's signature came from.
pub(super) fn signature_of(request: &Request) -> Option<usize> {
    let (_, number) = request.url().query_pairs().find(|(name, _)| name == "signature")?;
    Some(number.parse().unwrap())
}
