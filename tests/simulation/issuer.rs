//! The scripted token endpoint.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use reqwest_resilience::{BoxError, NotSent, RefreshContext, RefreshError, Token, TokenRefresher};

use super::call::Partition;
use super::random::Random;
use super::run::World;
use super::scenario::Phase;
use super::trace::Refresh;
use super::{SECRET, pause};

#[derive(Clone, Copy, Debug)]
pub(super) enum Grant {
    Token { delay: Duration, life: Option<Duration> },
    Failure { delay: Duration, mark: Mark },
    Silence,
}

/// What a refresher's error says about itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mark {
    Unmarked,
    Transient,
    Permanent,
    NotSent(Duration),
}

impl Grant {
    const PROMPT: Self = Self::Token { delay: Duration::ZERO, life: None };

    pub(super) fn draw(random: &mut Random) -> Self {
        let delay = random.millis(&[0, 10, 100, 1500]);
        let life = random.maybe(50, |random| random.millis(&[0, 400, 400, 2000, 30_000]));
        let not_sent = Mark::NotSent(random.millis(&[0, 1500]));
        let mark = random.pick(&[Mark::Unmarked, Mark::Transient, Mark::Permanent, not_sent]);
        let fault = if random.chance(80) { Self::Failure { delay, mark } } else { Self::Silence };
        if random.chance(25) { fault } else { Self::Token { delay, life } }
    }
}

pub(super) struct Issuer(pub(super) Arc<World>);

impl TokenRefresher for Issuer {
    async fn refresh(&self, context: RefreshContext) -> Result<Token, BoxError> {
        let Self(world) = self;
        let (index, grant) = {
            let mut seen = world.seen();
            let index = seen.refreshes.len();
            let scripted = world.scenario.grants.get(index).filter(|_| seen.phase == Phase::Storm);
            let grant = *scripted.unwrap_or(&Grant::PROMPT);
            seen.refreshes.push(Refresh {
                partition: Partition::of(Partition::Api.origin(), None, context.partition()),
                refused: context.refused_token().map(number_of),
                began: world.now(),
                grant,
                has_answered: false,
                ended: None,
            });
            (index, grant)
        };
        let _running = Running { world, index };
        let result = match grant {
            Grant::Silence => pending().await,
            Grant::Failure { delay, mark } => {
                pause(delay).await;
                Err(match mark {
                    Mark::Unmarked => SECRET.into(),
                    Mark::Transient => RefreshError::transient(SECRET).into(),
                    Mark::Permanent => RefreshError::permanent(SECRET).into(),
                    Mark::NotSent(wait) => NotSent::retry_after(wait).because(SECRET).into(),
                })
            }
            Grant::Token { delay, life } => {
                pause(delay).await;
                let token = Token::new(format!("{SECRET}-{index}"));
                Ok(life.into_iter().fold(token, Token::expires_in))
            }
        };
        world.seen().refreshes[index].has_answered = true;
        result
    }
}

/// Notes the end of a refresh, even of one that is cut off.
struct Running<'a> {
    world: &'a World,
    index: usize,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.world.seen().refreshes[self.index].ended = Some(self.world.now());
    }
}

/// Which refresh a token came from.
pub(super) fn number_of(token: &str) -> usize {
    token.rsplit_once('-').unwrap().1.parse().unwrap()
}
