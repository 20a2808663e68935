//! Refresh tokens that work once, in one process.

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Auth, BoxError, CallOptions, ErrorKind, NotSent, RefreshContext, RefreshError,
    RefreshTokenStorage, Repeat, RequestBuilderExt, Resilience, Scope, Token,
};
use tokio::time::sleep;

use crate::support::issuer::{Fault, Issuer, Storage};
use crate::support::*;

const URL: &str = "http://127.0.0.1:1";

struct World {
    issuer: Issuer,
    storage: Storage,
    resilience: Resilience,
    client: ClientWithMiddleware,
}

impl World {
    fn new(change: impl FnOnce(Auth) -> Auth) -> Self {
        let (issuer, storage) = (Issuer::default(), Storage::new());
        let auth = change(issuer.auth().refresh_token_storage(storage.clone()));
        let resilience = quick().auth(auth).build().unwrap();
        Self { client: issuer.api().client_with(&resilience), issuer, storage, resilience }
    }

    /// Revokes the access token, and makes a call.
    async fn refresh(&self) -> reqwest_middleware::Result<()> {
        self.issuer.revoke();
        assert_eq!(self.client.get(URL).send().await?.status(), 200);
        Ok(())
    }

    fn received(&self) -> String {
        self.issuer.grant().received.join(" ")
    }

    fn stored(&self) -> String {
        self.storage.row().token.clone()
    }
}

#[tokio::test(start_paused = true)]
async fn each_is_sent_once_and_the_next_is_stored_before_a_call_goes() {
    let world = World::new(|auth| auth);
    world.issuer.grant().delay = secs(1);
    for round in 1..=3 {
        world.issuer.revoke();
        assert_eq!(successes(&world.client, URL, 20, 20).await, 20);
        assert_eq!(world.stored(), format!("r{round}"));
    }
    assert_eq!(world.received(), "r0 r1 r2");
}

#[tokio::test(start_paused = true)]
async fn one_that_the_issuer_does_not_replace_is_used_again() {
    let world = World::new(|auth| auth);
    world.issuer.grant().faults.push_back(Fault::KeepsRefreshToken);
    world.refresh().await.unwrap();
    world.refresh().await.unwrap();
    assert_eq!(world.received(), "r0 r0");
}

#[tokio::test(start_paused = true)]
async fn one_that_cannot_be_stored_is_used_from_memory_and_stored_later() {
    logs::capture();
    let world = World::new(|auth| auth);
    world.storage.row().fails_to_store = true;
    world.refresh().await.unwrap();
    world.storage.row().fails_to_load = true;
    world.refresh().await.unwrap();
    assert_eq!((world.received(), world.stored()), ("r0 r1".into(), "r0".into()));
    assert!(logs::take().iter().any(|line| line.starts_with("WARN new refresh token not stored")));

    sleep(secs(600)).await;
    (world.storage.row().fails_to_store, world.storage.row().fails_to_load) = (false, false);
    sleep(secs(31)).await;
    assert_eq!(world.stored(), "r2");
}

#[tokio::test(start_paused = true)]
async fn a_write_that_only_seemed_to_fail_loses_nothing() {
    let world = World::new(|auth| auth);
    world.storage.row().loses_replies = true;
    for _ in 0..3 {
        world.refresh().await.unwrap();
    }
    assert_eq!((world.received(), world.stored()), ("r0 r1 r2".into(), "r3".into()));
}

#[tokio::test(start_paused = true)]
async fn nor_does_one_that_comes_to_light_several_refreshes_later() {
    let world = World::new(|auth| auth);
    // Each call ends before the write is tried again.
    let hasty = || Scope::new().deadline(ms(100)).run(world.refresh());
    world.storage.row().loses_replies = true;
    hasty().await.unwrap();
    world.storage.row().fails_to_load = true;
    hasty().await.unwrap();
    hasty().await.unwrap();
    (world.storage.row().fails_to_load, world.storage.row().loses_replies) = (false, false);
    world.refresh().await.unwrap();
    assert_eq!((world.received(), world.stored()), ("r0 r1 r2 r3".into(), "r4".into()));
}

#[tokio::test(start_paused = true)]
async fn a_full_table_of_partitions_keeps_each_one_that_is_not_stored() {
    struct ReadOnly;
    impl RefreshTokenStorage for ReadOnly {
        async fn load(&self, _: Option<&str>) -> Result<String, BoxError> {
            Ok("r".into())
        }
        async fn store(&self, _: Option<&str>, _: &str, _: &str) -> Result<(), BoxError> {
            Err("the database is read-only".into())
        }
    }
    let refresher = |context: RefreshContext| async move {
        let sent = context.refresh_token().unwrap();
        Ok(Token::new(sent).expires_in(secs(60)).refresh_token(format!("{sent}+")))
    };
    let api = Api::script([ok()]);
    let auth = Auth::bearer(URL, refresher).refresh_token_storage(ReadOnly);
    let client = api.client(quick().max_partitions(2).auth(auth));
    for _ in 0..2 {
        for tenant in 0..10 {
            let options = CallOptions::new().partition(tenant.to_string());
            client.get(URL).options(options).send().await.unwrap();
        }
        sleep(secs(120)).await;
    }
    assert_eq!(api.headers("authorization"), [["Bearer r"; 10], ["Bearer r+"; 10]].concat());
}

#[tokio::test(start_paused = true)]
async fn a_new_sign_in_is_not_overwritten() {
    let world = World::new(|auth| auth);
    world.storage.row().fails_to_store = true;
    world.refresh().await.unwrap();
    (world.storage.row().token, world.storage.row().fails_to_store) = ("new".into(), false);
    sleep(secs(60)).await;
    world.refresh().await.unwrap();
    assert_eq!(world.received(), "r0 new");
}

#[tokio::test(start_paused = true)]
async fn calls_wait_while_the_storage_cannot_be_read() {
    let world = World::new(|auth| auth);
    world.storage.row().fails_to_load = true;
    let recovery = async {
        sleep(secs(3)).await;
        world.storage.row().fails_to_load = false;
    };
    tokio::join!(world.refresh(), recovery).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn after_a_lost_reply_it_is_not_sent_again_until_the_user_acts() {
    type Cure = fn(&World);
    let cures: [(Cure, &str); 2] = [
        (|world| world.storage.row().token = "new".into(), "r0 new"),
        (|world| world.resilience.forget_token(&URL.parse().unwrap()), "r0 r0"),
    ];
    for (cure, received) in cures {
        let world = World::new(|auth| auth);
        world.issuer.grant().faults.push_back(Fault::LosesReply);
        let error = world.refresh().await.unwrap_err();
        assert_eq!((ErrorKind::of(&error), &*world.received()), (ErrorKind::NoToken, "r0"));
        assert!(error.to_string().contains("`Auth::issuer_allows_reuse`"), "{error}");

        cure(&world);
        sleep(secs(5)).await;
        world.refresh().await.unwrap();
        assert_eq!(world.received(), received);
    }
}

#[tokio::test(start_paused = true)]
async fn it_is_sent_again_only_if_the_issuer_has_kept_it_twice_and_has_never_replaced_one() {
    // The issuer keeps or replaces the token, or the user signs in again.
    for (before, received) in [
        ("kk", "r0 r0 r0 r0"),
        ("k", "r0 r0"),
        ("rkk", "r0 r1 r1 r1"),
        ("kkr", "r0 r0 r0 r3"),
        ("kks", "r0 r0 new"),
    ] {
        let world = World::new(|auth| auth);
        for event in before.chars() {
            if event == 's' {
                world.storage.row().token = "new".into();
                continue;
            }
            world.issuer.grant().faults.extend((event == 'k').then_some(Fault::KeepsRefreshToken));
            world.refresh().await.unwrap();
        }
        world.issuer.grant().faults.push_back(Fault::LosesReply);
        world.issuer.revoke();
        world.client.get(URL).send().await.unwrap();
        assert_eq!(world.received(), received, "{before}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_is_cut_off_counts_as_a_lost_reply() {
    let world = World::new(|auth| auth.refresh_timeout(secs(1)));
    world.issuer.grant().delay = secs(2);
    world.refresh().await.unwrap_err();
    assert_eq!(world.received(), "r0");
}

#[tokio::test(start_paused = true)]
async fn it_is_sent_again_if_the_issuer_allows_that() {
    let world = World::new(|auth| auth.issuer_allows_reuse(true));
    world.issuer.grant().faults.push_back(Fault::LosesReply);
    world.refresh().await.unwrap();
    assert_eq!(world.received(), "r0 r0");
}

#[tokio::test]
async fn it_is_sent_again_after_an_error_that_shows_it_unspent() {
    let (refusing, _port) = net::refusing();
    let busy = Api::script([status(503)]).listen().await;
    let http = http().build().unwrap();
    let errors: [BoxError; 4] = [
        RefreshError::rejected("slow down").into(),
        NotSent::retry_after(ms(1)).into(),
        RefreshError::transient(http.post(refusing).send().await.unwrap_err()).into(),
        RefreshError::transient(
            http.post(busy.url).send().await.unwrap().error_for_status().unwrap_err(),
        )
        .into(),
    ];
    tokio::time::pause();
    for error in errors {
        let world = World::new(|auth| auth);
        world.issuer.grant().faults.push_back(Fault::Fails(error));
        world.refresh().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn each_partition_has_its_own_and_none_is_printed() {
    struct ByName;
    impl RefreshTokenStorage for ByName {
        async fn load(&self, partition: Option<&str>) -> Result<String, BoxError> {
            Ok(format!("s3cret-{}", partition.unwrap()))
        }
        async fn store(&self, partition: Option<&str>, old: &str, _: &str) -> Result<(), BoxError> {
            assert!(old.ends_with(partition.unwrap()));
            Ok(())
        }
    }
    let refresher = |context: RefreshContext| async move {
        let token = Token::new(context.refresh_token().unwrap()).refresh_token("s3cret");
        assert!(!format!("{context:?} {token:?}").contains("s3cret"));
        Ok(token)
    };
    let api = Api::script([ok()]);
    let client =
        api.client(quick().auth(Auth::bearer(URL, refresher).refresh_token_storage(ByName)));
    for tenant in ["x", "y"] {
        client.get(URL).options(CallOptions::new().partition(tenant)).send().await.unwrap();
    }
    assert_eq!(api.headers("authorization"), ["Bearer s3cret-x", "Bearer s3cret-y"]);
}

#[tokio::test(start_paused = true)]
async fn the_call_that_starts_a_renewal_returns_when_the_new_token_is_stored() {
    let world = World::new(|auth| auth);
    world.issuer.grant().life = Some(secs(100));
    world.refresh().await.unwrap();
    world.issuer.grant().delay = secs(3);
    world.storage.row().fails_to_store = true;
    sleep(secs(95)).await;
    let stored_after_call = || async {
        world.client.get(URL).send().await.unwrap();
        world.stored()
    };
    let repair = async {
        sleep(secs(4)).await;
        world.storage.row().fails_to_store = false;
    };
    let (starter, other, ()) =
        tokio::join!(biased; stored_after_call(), stored_after_call(), repair);
    assert_eq!((&*starter, &*other), ("r2", "r1"));
}

#[tokio::test(start_paused = true)]
async fn so_does_a_call_that_gets_a_401_and_may_not_be_resent() {
    let world = World::new(|auth| auth);
    world.refresh().await.unwrap();
    world.issuer.grant().delay = secs(3);
    world.issuer.revoke();
    let once = world.client.get(URL).options(CallOptions::new().repeat(Repeat::Never));
    assert_eq!(once.send().await.unwrap().status(), 401);
    assert_eq!(world.stored(), "r2");
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_waits_for_a_renewal_that_no_call_waits_for() {
    let world = World::new(|auth| auth);
    world.issuer.grant().life = Some(secs(100));
    world.refresh().await.unwrap();
    world.issuer.grant().delay = secs(3);
    sleep(secs(95)).await;
    let hasty = world.client.get(URL).options(CallOptions::new().deadline(secs(1)));
    assert_eq!(hasty.send().await.unwrap().status(), 200);
    assert_eq!(world.storage.row().token, "r1");

    world.resilience.shutdown().await;
    assert_eq!(world.storage.row().token, "r2");
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_waits_until_the_storage_has_the_token() {
    let world = World::new(|auth| auth);
    world.storage.row().fails_to_store = true;
    world.refresh().await.unwrap();
    tokio::time::timeout(secs(60), world.resilience.shutdown()).await.unwrap_err();

    world.storage.row().fails_to_store = false;
    world.resilience.shutdown().await;
    assert_eq!(world.storage.row().token, "r1");
}

#[tokio::test(start_paused = true)]
async fn after_a_shutdown_the_token_in_hand_is_used_and_no_other_is_fetched() {
    let world = World::new(|auth| auth);
    world.issuer.grant().life = Some(secs(100));
    world.refresh().await.unwrap();
    world.resilience.shutdown().await;
    sleep(secs(95)).await;
    assert_eq!(world.client.get(URL).send().await.unwrap().status(), 200);

    sleep(secs(10)).await;
    let error = world.client.get(URL).send().await.unwrap_err();
    assert!(error.to_string().contains("`Resilience::shutdown`"), "{error}");
    assert_eq!(world.received(), "r0");
}

/// A storage that is slow to load, and behind an API with a token of its own.
struct Vault(Storage, std::sync::OnceLock<ClientWithMiddleware>);

const VAULT: &str = "http://127.0.0.1:2";

impl RefreshTokenStorage for Vault {
    async fn load(&self, partition: Option<&str>) -> Result<String, BoxError> {
        sleep(secs(2)).await;
        self.0.load(partition).await
    }

    async fn store(&self, partition: Option<&str>, old: &str, new: &str) -> Result<(), BoxError> {
        self.1.get().unwrap().put(VAULT).send().await?;
        self.0.store(partition, old, new).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_spends_no_token_late_and_leaves_the_storage_its_own() {
    for (begins_after, received, stored) in [(secs(1), "", "r0"), (secs(3), "r0", "r1")] {
        let issuer = Issuer::default();
        issuer.grant().delay = secs(2);
        let vault = std::sync::Arc::new(Vault(Storage::new(), Default::default()));
        let builder = quick()
            .auth(issuer.auth().refresh_token_storage(vault.clone()))
            .auth(Auth::bearer(VAULT, |_| async { Ok(Token::new("v")) }));
        let resilience = builder.build().unwrap();
        let client = vault.1.get_or_init(|| Api::script([ok()]).client_with(&resilience));
        tokio::spawn(client.get(URL).send());
        sleep(begins_after).await;

        tokio::time::timeout(secs(10), resilience.shutdown()).await.unwrap();
        assert_eq!(issuer.grant().received.join(" "), received);
        assert_eq!(vault.0.row().token, stored);
    }
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_fails_is_named_in_the_error_and_the_log_but_not_quoted() {
    let storage = Storage::new();
    storage.row().fails_to_load = true;
    let auth = Issuer::default().auth().refresh_token_storage(storage);
    logs::capture();
    let error = Api::script([ok()]).client(quick().auth(auth)).get(URL).send().await.unwrap_err();
    for text in [error.to_string(), logs::take().concat()] {
        assert!(text.contains("the storage for refresh tokens failed"), "{text}");
        assert!(!text.contains("the database is down"), "{text}");
    }
}
