//! One call's use of a token cache.
//!
//! A refresh runs in a task of its own, and a job's process may end as soon as its last call
//! returns. With a rotating refresh token, that would lose the new one. So each call remembers
//! whether it has started a refresh, and then waits for it before it returns.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, HeaderValue};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::cache::{CacheEntry, TokenCache};
use super::source::CHECK_EVERY;
use super::state::Credential;
use super::token::RefreshReason;
use crate::report::Refusal;
use crate::util::time::after;

pub(crate) struct CallTokens {
    cache: Arc<TokenCache>,
    has_started_refresh: AtomicBool,
}

/// Why a call has no token to send yet.
enum Obstacle {
    /// A refresh is running. The call waits for it until this time at most.
    Refresh(Instant, watch::Receiver<()>),
    /// The next refresh must wait, and the call can wait with it.
    Pause(Duration),
    Refusal(Refusal),
}

impl CallTokens {
    pub(crate) fn new(cache: Arc<TokenCache>) -> Self {
        Self { cache, has_started_refresh: false.into() }
    }

    /// The token to send now, if there is one. Starts its renewal when that is due.
    pub(crate) fn current(&self, now: Instant) -> Option<Arc<Credential>> {
        let mut entry = self.cache.entry.lock();
        let (usable, is_due) = entry.usable(now)?;
        let usable = Arc::clone(usable);
        if is_due {
            self.cache.give_up_if_overdue(&mut entry, now);
            self.start_refresh(&mut entry, RefreshReason::Expiring, now);
        }
        Some(usable)
    }

    /// Waits until there is a token to send, other than `refused`. It waits for the end of a pause
    /// only if that comes before `limit`.
    pub(crate) async fn ready(
        &self,
        refused: Option<&Credential>,
        limit: Instant,
    ) -> Result<(), Refusal> {
        loop {
            let pause_ended = self.cache.pause_ended.notified();
            let Some(obstacle) = self.obstacle(refused, limit) else { return Ok(()) };
            match obstacle {
                Obstacle::Refresh(due, mut ended) => drop(timeout_at(due, ended.changed()).await),
                _ if self.cache.end_pause_if_changed_elsewhere().await => {}
                Obstacle::Pause(pause) => drop(timeout(pause, pause_ended).await),
                Obstacle::Refusal(refusal) => return Err(refusal),
            }
        }
    }

    /// What keeps the call from having a token, if anything does. Starts a refresh if one is
    /// needed.
    fn obstacle(&self, refused: Option<&Credential>, limit: Instant) -> Option<Obstacle> {
        let (mut entry, now) = (self.cache.entry.lock(), Instant::now());
        self.cache.give_up_if_overdue(&mut entry, now);
        let reason = entry.need(refused, now)?;
        self.start_refresh(&mut entry, reason, now);
        let pause = entry.state.pause(reason, now).unwrap_or_default();
        Some(match &entry.refresh {
            Some(refresh) => {
                Obstacle::Refresh(refresh.due(&self.cache.source.auth), refresh.ended.clone())
            }
            None if entry.state.is_worth_waiting() && after(now, pause) < limit => {
                Obstacle::Pause(pause.min(CHECK_EVERY))
            }
            None => Obstacle::Refusal(entry.state.no_token(pause)),
        })
    }

    /// Records that the server has accepted `credential`.
    pub(crate) fn accepted(&self, credential: &Credential) {
        if credential.is_unproven.load(Relaxed) {
            let mut entry = self.cache.entry.lock();
            entry.state.accepted(credential);
            credential.is_unproven.store(false, Relaxed);
        }
    }

    /// Records a 401. After a call's first one, it starts a refresh if that may help.
    pub(crate) fn refused(
        &self,
        credential: &Credential,
        headers: Option<&HeaderMap>,
        is_second: bool,
        now: Instant,
    ) {
        let mut entry = self.cache.entry.lock();
        if !entry.state.is_current(credential) {
            return;
        }
        entry.state.challenge = headers.and_then(challenge);
        entry.state.refused(is_second, now);
        if !is_second {
            self.cache.give_up_if_overdue(&mut entry, now);
            self.start_refresh(&mut entry, RefreshReason::Refused, now);
        }
    }

    /// If this call has started the renewal of a rotating token, a future that completes when the
    /// refresh has ended and the new refresh token is stored.
    pub(crate) fn own_rotation(&self) -> Option<impl Future<Output = ()>> {
        let cache = &*self.cache;
        let rotation = cache.source.rotation.as_ref()?;
        self.has_started_refresh.load(Relaxed).then_some(async {
            let ended = cache.entry.lock().refresh.as_ref().map(|refresh| refresh.ended.clone());
            if let Some(mut ended) = ended {
                let _ = ended.changed().await;
            }
            rotation.stored().await;
        })
    }

    fn start_refresh(&self, entry: &mut CacheEntry, reason: RefreshReason, now: Instant) {
        if self.cache.start_refresh(entry, reason, now) {
            self.has_started_refresh.store(true, Relaxed);
        }
    }
}

/// All the challenges of a response, as one list.
fn challenge(headers: &HeaderMap) -> Option<HeaderValue> {
    let all = Vec::from_iter(headers.get_all(WWW_AUTHENTICATE).iter().map(HeaderValue::as_bytes));
    let mut list = HeaderValue::from_bytes(&all.join(&b", "[..])).ok()?;
    list.set_sensitive(true);
    (!list.is_empty()).then_some(list)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::auth::settings::Auth;
    use crate::auth::source::TokenSource;
    use crate::auth::token::Token;
    use crate::telemetry::Telemetry;
    use crate::util::testing::set_wall_clock;
    use crate::util::time::wall_clock;

    const HOUR: Duration = Duration::from_secs(3600);

    fn tokens_of(auth: Auth) -> CallTokens {
        let source =
            TokenSource::new(&Arc::new(auth), None, None, Default::default(), &Arc::default());
        CallTokens::new(Arc::new(TokenCache::new(source, Telemetry::default())))
    }

    fn holding_a_token_for_an_hour() -> CallTokens {
        set_wall_clock(wall_clock());
        let auth = Auth::bearer("https://api.example.com", |_| std::future::pending());
        tokens_of(auth.initial_token(Token::new("t").expires_in(HOUR)))
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_replacement_of_a_refused_token_needs_proof_and_only_once() {
        let auth = Auth::bearer("https://api.example.com", |_| async { Ok(Token::new("new")) });
        let (tokens, now) = (tokens_of(auth.initial_token(Token::new("old"))), Instant::now());
        let old = tokens.current(now).unwrap();
        assert!(!old.is_unproven.load(Relaxed));

        tokens.refused(&old, None, false, now);
        tokens.ready(Some(&old), now).await.unwrap();
        let new = tokens.current(now).unwrap();
        assert!(new.is_unproven.load(Relaxed));
        tokens.accepted(&new);
        assert!(!new.is_unproven.load(Relaxed));

        tokens.refused(&new, None, false, now);
        assert!(tokens.cache.entry.lock().refresh.is_some(), "no pause follows a proven token");
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_expires_while_the_machine_sleeps() {
        let tokens = holding_a_token_for_an_hour();
        set_wall_clock(wall_clock() + HOUR - Duration::from_secs(1));
        assert!(tokens.current(Instant::now()).is_some());
        assert!(tokens.cache.entry.lock().refresh.is_some(), "its renewal is due");
        set_wall_clock(wall_clock() + Duration::from_secs(1));
        assert!(tokens.current(Instant::now()).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_wall_clock_that_is_set_back_does_not_prolong_a_token() {
        let tokens = holding_a_token_for_an_hour();
        set_wall_clock(wall_clock() - 2 * HOUR);
        assert!(tokens.current(Instant::now()).is_some());
        assert!(tokens.current(Instant::now() + HOUR).is_none());
    }
}
