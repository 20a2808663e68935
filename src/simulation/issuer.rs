//! The scripted token endpoint.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use super::SECRET;
use super::call::Partition;
use super::dice::Dice;
use super::run::{World, pause};
use super::scenario::Phase;
use super::trace::Refresh;
use crate::{BoxError, RefreshContext, Token, TokenRefresher};

#[derive(Clone, Copy, Debug)]
pub(super) enum Grant {
    Token { delay: Duration, life: Option<Duration> },
    Failure { delay: Duration },
    Silence,
}

impl Grant {
    const PROMPT: Self = Self::Token { delay: Duration::ZERO, life: None };

    pub(super) fn draw(dice: &mut Dice) -> Self {
        let delay = dice.millis(&[0, 10, 100, 1500]);
        let life = dice.maybe(50, |dice| dice.millis(&[400, 2000, 30_000]));
        let fault = dice.pick(&[Self::Failure { delay }, Self::Failure { delay }, Self::Silence]);
        if dice.chance(20) { fault } else { Self::Token { delay, life } }
    }
}

pub(super) struct Issuer(pub(super) Arc<World>);

impl TokenRefresher for Issuer {
    async fn refresh(&self, context: RefreshContext) -> Result<Token, BoxError> {
        let Self(world) = self;
        let (index, grant) = {
            let mut seen = world.seen();
            let index = seen.refreshes.len();
            seen.refreshes.push(Refresh {
                partition: Partition::of(Partition::Api.origin(), None, context.partition()),
                refused: context.refused_token().map(number_of),
                began: world.now(),
                issued: None,
                expires: None,
            });
            let scripted = world.scenario.grants.get(index).filter(|_| seen.phase == Phase::Storm);
            (index, *scripted.unwrap_or(&Grant::PROMPT))
        };
        match grant {
            Grant::Silence => pending().await,
            Grant::Failure { delay } => {
                pause(delay).await;
                Err(SECRET.into())
            }
            Grant::Token { delay, life } => {
                pause(delay).await;
                let refresh = &mut world.seen().refreshes[index];
                refresh.issued = Some(world.now());
                refresh.expires = life.map(|life| world.now() + life);
                let token = Token::new(format!("{SECRET}-{index}"));
                Ok(life.into_iter().fold(token, Token::expires_in))
            }
        }
    }
}

/// Which refresh a token came from.
pub(super) fn number_of(token: &str) -> usize {
    token.rsplit_once('-').unwrap().1.parse().unwrap()
}
