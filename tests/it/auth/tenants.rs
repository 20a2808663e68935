//! More tenants than the table of partitions holds.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Auth, BoxError, CallOptions, NotSent, RefreshContext, RefreshError, RefreshTokenStorage,
    RequestBuilderExt, Resilience, Token,
};
use tokio::time::sleep;

use crate::support::issuer::Fault;
use crate::support::*;

const URL: &str = "http://127.0.0.1:1";
const CAPACITY: usize = 100;

/// The issuer and the storage. A tenant's first refresh token is its name, and each next one has
/// another `+`.
#[derive(Default)]
struct Grants {
    stored: Mutex<HashMap<String, String>>,
    received: Mutex<Vec<String>>,
    /// For the next refreshes, one each.
    faults: Mutex<VecDeque<Fault>>,
}

impl Grants {
    fn issue(&self, sent: &str) -> Result<Token, BoxError> {
        self.received.lock().unwrap().push(sent.into());
        let token = Token::new("a").expires_in(secs(60));
        match self.faults.lock().unwrap().pop_front() {
            Some(Fault::LosesReply) => Err("the connection broke".into()),
            Some(Fault::Fails(error)) => Err(error),
            Some(Fault::KeepsRefreshToken) => Ok(token),
            None => Ok(token.refresh_token(format!("{sent}+"))),
        }
    }
}

impl RefreshTokenStorage for Grants {
    async fn load(&self, tenant: Option<&str>) -> Result<String, BoxError> {
        let stored = self.stored.lock().unwrap().get(tenant.unwrap()).cloned();
        Ok(stored.unwrap_or(tenant.unwrap().into()))
    }

    async fn store(&self, tenant: Option<&str>, _: &str, new: &str) -> Result<(), BoxError> {
        self.stored.lock().unwrap().insert(tenant.unwrap().into(), new.into());
        Ok(())
    }
}

struct World {
    grants: Arc<Grants>,
    resilience: Resilience,
    client: ClientWithMiddleware,
}

impl World {
    fn new() -> Self {
        let grants = Arc::new(Grants::default());
        let issuer = Arc::clone(&grants);
        let auth = Auth::bearer(URL, move |context: RefreshContext| {
            std::future::ready(issuer.issue(context.refresh_token().unwrap()))
        });
        let auth = auth.refresh_token_storage(Arc::clone(&grants));
        let resilience = quick().max_partitions(CAPACITY).auth(auth).build().unwrap();
        Self { client: Api::script([ok()]).client_with(&resilience), grants, resilience }
    }

    /// Tells whether the call got a token.
    async fn call(&self, tenant: &str) -> bool {
        self.client.get(URL).options(CallOptions::new().partition(tenant)).send().await.is_ok()
    }

    async fn call_with(&self, fault: Fault, tenant: &str) -> bool {
        self.grants.faults.lock().unwrap().push_back(fault);
        self.call(tenant).await
    }

    /// Each of the `tenants` calls once. Gives how many fetched a token.
    async fn round(&self, tenants: Range<usize>) -> usize {
        let before = self.grants.received.lock().unwrap().len();
        for tenant in tenants {
            assert!(self.call(&tenant.to_string()).await);
        }
        self.grants.received.lock().unwrap().len() - before
    }

    fn times_sent(&self, refresh_token: &str) -> usize {
        self.grants.received.lock().unwrap().iter().filter(|sent| *sent == refresh_token).count()
    }
}

fn warnings() -> usize {
    logs::take().iter().filter(|line| line.starts_with("WARN partition table full")).count()
}

#[tokio::test(start_paused = true)]
async fn no_lost_reply_is_forgotten_however_old_and_however_many() {
    let world = World::new();
    let unlucky = Vec::from_iter((0..3 * CAPACITY).map(|number| format!("unlucky {number}")));
    for tenant in &unlucky {
        assert!(!world.call_with(Fault::LosesReply, tenant).await);
    }
    sleep(secs(30 * 24 * 3600)).await;
    world.round(0..10 * CAPACITY).await;
    for tenant in &unlucky {
        world.call(tenant).await;
        assert_eq!(world.times_sent(tenant), 1, "{tenant}");
    }

    world.resilience.forget_partition_tokens(&unlucky[0]);
    assert!(world.call(&unlucky[0]).await);
}

#[tokio::test(start_paused = true)]
async fn tenants_without_a_grant_take_no_room_from_the_others() {
    let world = World::new();
    for number in 0..CAPACITY {
        world.call_with(Fault::LosesReply, &format!("unlucky {number}")).await;
        let revoked = Fault::Fails(RefreshError::permanent("revoked").into());
        world.call_with(revoked, &format!("revoked {number}")).await;
    }
    world.round(0..CAPACITY).await;
    assert_eq!(world.round(0..CAPACITY).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_token_that_has_rotated_is_not_later_taken_for_one_that_never_does() {
    let world = World::new();
    assert!(world.call("acme").await);
    world.round(0..3 * CAPACITY).await;
    for fault in [Fault::KeepsRefreshToken, Fault::KeepsRefreshToken, Fault::LosesReply] {
        world.call_with(fault, "acme").await;
        sleep(secs(61)).await;
    }
    world.call("acme").await;
    assert_eq!(world.times_sent("acme+"), 3);
}

#[tokio::test(start_paused = true)]
async fn the_pause_after_a_failed_refresh_is_not_forgotten() {
    let errors: [BoxError; 2] =
        [RefreshError::permanent("revoked").into(), NotSent::retry_after(secs(120)).into()];
    for error in errors {
        let world = World::new();
        assert!(!world.call_with(Fault::Fails(error), "acme").await);
        world.round(0..3 * CAPACITY).await;
        world.call("acme").await;
        assert_eq!(world.times_sent("acme"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_tenants_too_many_cost_a_few_fetches_and_a_warning() {
    for excess in [1, 10] {
        let world = World::new();
        logs::capture();
        world.round(0..CAPACITY + excess).await;
        for _ in 0..5 {
            let fetches = world.round(0..CAPACITY + excess).await;
            assert!((excess..=3 * excess).contains(&fetches), "{fetches} for {excess}");
        }
        // One is about the tokens, and one about the budgets, circuits and limits.
        assert_eq!(warnings(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_that_never_come_back_cost_the_others_nothing_and_cause_no_warning() {
    let (world, regulars) = (World::new(), 0..CAPACITY / 2);
    logs::capture();
    world.round(regulars.clone()).await;
    for first in (CAPACITY..10 * CAPACITY).step_by(CAPACITY / 4) {
        world.round(first..first + CAPACITY / 4).await;
        assert_eq!(world.round(regulars.clone()).await, 0);
    }
    assert_eq!(warnings(), 0);
}
