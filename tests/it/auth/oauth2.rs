//! The OAuth 2 refresher, against replies as issuers send them.

use reqwest_middleware::{ClientWithMiddleware, Error};
use reqwest_resilience::testing::{Answer, FakeServer};
use reqwest_resilience::{
    Auth, CallOptions, ErrorKind, History, OAuth2, RefreshContext, RefreshError, RefreshReason,
    Repeat, RequestBuilderExt, Resilience, TokenRefresher,
};
use tokio::time::sleep;

use crate::support::issuer::Storage;
use crate::support::*;

const URL: &str = "http://127.0.0.1:1";
const TOKEN_URL: &str = "http://127.0.0.1:2/token";

fn granted(number: u32) -> Answer {
    ok().body(format!(r#"{{"access_token":"a{number}","refresh_token":"r{number}"}}"#))
}

fn refused(code: u16, error: &str) -> Answer {
    status(code).body(format!(r#"{{"error":"{error}","error_description":"r0 is bad"}}"#))
}

fn credentials(issuer: &FakeServer) -> OAuth2 {
    let oauth = OAuth2::client_credentials(TOKEN_URL, "shop", "hunter2").unwrap();
    oauth.client(issuer.client(Resilience::default()))
}

/// An API that takes any token, and a client that rotates its refresh token at `issuer`.
struct World {
    issuer: FakeServer,
    api: Api,
    storage: Storage,
    client: ClientWithMiddleware,
}

impl World {
    fn new(answers: impl IntoIterator<Item = Answer>) -> Self {
        Self::with(answers, |auth| auth)
    }

    fn with(answers: impl IntoIterator<Item = Answer>, change: fn(Auth) -> Auth) -> Self {
        let (issuer, api, storage) =
            (FakeServer::script(answers), Api::script([ok()]), Storage::new());
        // These settings would resend anything, if the refresher let them.
        let eager = Resilience::builder().repeat(Repeat::Always).idempotency_keys(true);
        let oauth = OAuth2::refresh_token(TOKEN_URL, "shop", Some("hunter2")).unwrap();
        let oauth = oauth.client(issuer.client(eager.build().unwrap()));
        let auth = change(Auth::bearer(URL, oauth).refresh_token_storage(storage.clone()));
        Self { client: api.client(quick().deadline(secs(100)).auth(auth)), issuer, api, storage }
    }

    async fn call(&self) -> Result<String, Error> {
        self.client.get(URL).send().await?;
        Ok(self.api.headers("authorization").pop().unwrap())
    }

    fn refreshes(&self) -> usize {
        self.issuer.received().len()
    }
}

fn cause(error: &Error) -> &RefreshError {
    History::of_error(error).unwrap().cause().unwrap().downcast_ref().unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_grant_sends_its_form() {
    let secret = "p@ss: w+rd\r\n";
    let credentials = || OAuth2::client_credentials(TOKEN_URL, " my shop", secret).unwrap();
    let rotating = |secret| OAuth2::refresh_token(TOKEN_URL, "shop", secret).unwrap();
    // "my+shop:p%40ss%3A+w%2Brd" and "shop:s"
    let basic = [Some("Basic bXkrc2hvcDpwJTQwc3MlM0ErdyUyQnJk"), Some("Basic c2hvcDpz")];
    for (oauth, authorization, form) in [
        (credentials(), basic[0], "grant_type=client_credentials"),
        (
            credentials().scopes(["a:b", "c"]).parameter("audience", "x&y=z"),
            basic[0],
            "grant_type=client_credentials&scope=a%3Ab+c&audience=x%26y%3Dz",
        ),
        (
            credentials().secret_in_body(),
            None,
            "grant_type=client_credentials&client_id=my+shop&client_secret=p%40ss%3A+w%2Brd",
        ),
        (
            credentials().parameter("grant_type", "account_credentials"),
            basic[0],
            "grant_type=account_credentials",
        ),
        (
            rotating(None).scopes(["a"]).parameter("scope", "b,c").parameter("client_id", "d"),
            None,
            "grant_type=refresh_token&refresh_token=1%2F%2Fr&scope=b%2Cc&client_id=d",
        ),
        (
            credentials().parameter("resource", "a").parameter("resource", "b"),
            basic[0],
            "grant_type=client_credentials&resource=a&resource=b",
        ),
        (rotating(Some("s")), basic[1], "grant_type=refresh_token&refresh_token=1%2F%2Fr"),
        (rotating(None), None, "grant_type=refresh_token&refresh_token=1%2F%2Fr&client_id=shop"),
    ] {
        let issuer = FakeServer::script([granted(1)]);
        let context = RefreshContext::fake(RefreshReason::Missing).with_refresh_token("1//r\n");
        oauth.client(issuer.client(Resilience::default())).refresh(context).await.unwrap();
        let request = &issuer.received()[0];
        let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap());
        assert_eq!(
            (header("authorization"), &request.body()[..]),
            (authorization, form.as_bytes())
        );
        assert_eq!(header("accept"), Some("application/json"));
        assert_eq!(header("content-type"), Some("application/x-www-form-urlencoded"));
    }
}

#[tokio::test(start_paused = true)]
async fn replies_that_bend_the_rfc_work() {
    for (body, life) in [
        (r#"{"access_token":"a","token_type":"Bearer","expires_in":60}"#, Some(60)),
        (r#"{"access_token":"a","token_type":"bearer","expires_in":"60"}"#, Some(60)),
        (r#"{"access_token":"a","token_type":"BEARER","expires_in":60.0}"#, Some(60)),
        (r#"{"ok":true,"access_token":"a","token_type":"bot","scope":["x"]}"#, None),
        (r#"{"access_token":"a","expires_in":null,"refresh_token":null,"error":null}"#, None),
        ("\u{feff}{\"access_token\":\"a\",\"expires_in\":0}\r\n", None),
    ] {
        let issuer = FakeServer::script([ok().header("content-type", "text/html").body(body)]);
        let context = RefreshContext::fake(RefreshReason::Missing);
        let token = credentials(&issuer).refresh(context).await.unwrap();
        assert_eq!((token.expose_secret(), token.expose_refresh_token()), ("a", None), "{body}");
        assert_eq!(token.remaining_life().map(|left| left.as_secs_f64().round() as u64), life);
    }
}

#[tokio::test(start_paused = true)]
async fn client_credentials_survive_any_passing_failure() {
    let page = "<html><body>Bad gateway</body></html>";
    for (fault, earliest) in [
        (status(502).body(page), 0),
        (status(500), 0),
        (ok().body(page), 0),
        (ok().length(100).body(r#"{"access_token""#).then_cut(), 0),
        (ok().body("{").then_stall(), 10),
        (ok().body(vec![b' '; 2 << 20]), 0),
        (Answer::lost(), 0),
        (silence(), 10),
        (status(429).header("retry-after", "7"), 7),
        (refused(400, "temporarily_unavailable"), 0),
        (refused(400, "server_error"), 0),
        (refused(503, "invalid_grant"), 0),
    ] {
        let (issuer, api) = (FakeServer::script([fault.clone(), granted(1)]), Api::script([ok()]));
        let client = api.client(quick().auth(Auth::bearer(URL, credentials(&issuer))));
        client.get(URL).send().await.unwrap();
        assert_eq!(api.headers("authorization"), ["Bearer a1"]);
        assert_eq!(issuer.received()[1].at().as_secs(), earliest, "{fault:.80?}");
    }
}

#[tokio::test(start_paused = true)]
async fn after_any_503_the_refresh_token_is_sent_again() {
    for fault in [status(503), status(503).after(secs(5))] {
        assert_eq!(World::new([fault, granted(2)]).call().await.unwrap(), "Bearer a2");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_whose_reply_was_lost_is_not_repeated() {
    for fault in [
        Answer::lost(),
        silence(),
        status(500),
        status(502).body("<html>"),
        status(408),
        status(499),
        status(504),
        ok().body("<html>"),
        ok().body(r#"{"error":"","data":{"access_token":"a1"}}"#),
        ok().body(r#"{"error":0,"data":{"access_token":"a1"}}"#),
        refused(200, "internal_error"),
        ok().length(100).body(r#"{"access_token":"a1","#).then_cut(),
    ] {
        let world = World::new([fault.clone(), granted(2)]);
        let error = world.call().await.unwrap_err();
        assert!(error.to_string().contains("has been sent before"), "{fault:?}: {error}");
        assert!(cause(&error).needs_sign_in());
        sleep(secs(3600)).await;
        world.call().await.unwrap_err();
        assert_eq!(world.refreshes(), 1, "{fault:?}");

        let world = World::with([fault, granted(2)], |auth| auth.issuer_allows_reuse(true));
        assert_eq!(world.call().await.unwrap(), "Bearer a2");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_the_issuer_did_not_act_on_is_repeated() {
    for fault in [status(429), status(503).body("<html>"), refused(400, "slow_down")] {
        let world = World::new([fault, granted(1)]);
        assert_eq!(world.call().await.unwrap(), "Bearer a1");
        assert_eq!((world.refreshes(), &*world.storage.row().token), (2, "r1"));
    }
    for outage in [FakeServer::refuse_connections, FakeServer::hang_connections] {
        let world = World::new([granted(1)]);
        outage(&world.issuer, secs(10));
        assert_eq!(world.call().await.unwrap(), "Bearer a1");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_issuer_does_not_cost_the_grant() {
    let world = World::new([granted(1).after(secs(45))]);
    assert_eq!(world.call().await.unwrap(), "Bearer a1");
}

#[tokio::test(start_paused = true)]
async fn invalid_grant_is_final() {
    for code in [400, 401, 403, 200] {
        let world = World::new([refused(code, "invalid_grant")]);
        let error = world.call().await.unwrap_err();
        assert!(cause(&error).is_permanent());
        assert!(
            error.to_string().contains(&format!("the issuer answered {code} with `invalid_grant`")),
            "{error}"
        );
        sleep(secs(200)).await;
        world.call().await.unwrap_err();
        assert_eq!(world.refreshes(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_or_an_unknown_error_fails_at_once_and_spares_the_grant() {
    for (fault, text) in [
        (status(403).body("<html>Blocked</html>"), "403 with no JSON object"),
        (status(404), "404 with no JSON object"),
        (status(302).header("location", "/login"), "302 with no JSON object"),
        (refused(200, "no_such_code"), "200 with an error of its own"),
        (status(400).body(vec![b' '; 2 << 20]), "400 with a body of over 1 MiB"),
    ] {
        let world = World::new([fault, granted(1)]);
        let error = world.call().await.unwrap_err();
        assert_eq!((ErrorKind::of(&error), world.api.elapsed()), (ErrorKind::NoToken, secs(0)));
        assert!(error.to_string().contains(text), "{error}");
        assert!(!cause(&error).is_permanent());
        sleep(secs(1)).await;
        assert_eq!(world.call().await.unwrap(), "Bearer a1");
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_refresh_token_is_kept_even_if_the_access_token_is_useless() {
    for body in [r#"{"refresh_token":"r1"}"#, r#"{"access_token":"a\nb","refresh_token":"r1"}"#] {
        let world = World::new([ok().body(body)]);
        world.call().await.unwrap_err();
        assert_eq!(world.storage.row().token, "r1");
    }
}

#[tokio::test(start_paused = true)]
async fn the_issuers_words_are_only_in_the_cause() {
    logs::capture();
    let world = World::new([refused(400, "invalid_grant")]);
    let error = world.call().await.unwrap_err();
    let shown =
        format!("{} {:?} {:?}", full_text(&error), logs::take(), credentials(&world.issuer));
    assert!(shown.contains("invalid_grant"));
    for secret in ["r0", "hunter2"] {
        assert!(!shown.contains(secret), "{shown}");
    }
    assert!(full_text(History::of_error(&error).unwrap().cause().unwrap()).contains("r0 is bad"));
}

#[tokio::test(start_paused = true)]
async fn each_tenant_can_have_its_own_credentials() {
    let issuer = FakeServer::from_fn(|request| {
        let id = url::form_urlencoded::parse(request.body()).find(|field| field.0 == "client_id");
        ok().body(format!(r#"{{"access_token":"for-{}"}}"#, id.unwrap().1))
    });
    let (to_issuer, api) = (issuer.client(Resilience::default()), Api::script([ok()]));
    let refresher = move |context: RefreshContext| {
        let (oauth, http) = (
            OAuth2::client_credentials(TOKEN_URL, context.partition().unwrap(), "s"),
            to_issuer.clone(),
        );
        async move { oauth?.secret_in_body().client(http).refresh(context).await }
    };
    let client = api.client(quick().auth(Auth::bearer(URL, refresher)));
    for tenant in ["a", "b", "a"] {
        client.get(URL).options(CallOptions::new().partition(tenant)).send().await.unwrap();
    }
    assert_eq!(api.headers("authorization"), ["Bearer for-a", "Bearer for-b", "Bearer for-a"]);
    assert_eq!(issuer.received().len(), 2);
}

#[tokio::test]
async fn the_default_client_follows_no_redirect_and_reuses_no_connection() {
    let elsewhere = Api::script([granted(1)]).listen().await;
    let moved = status(307).header("location", &elsewhere.url);
    let issuer = Api::script([moved, granted(1)]).listen().await;
    let oauth = OAuth2::client_credentials(&issuer.url, "shop", "s").unwrap();
    let refresh = || oauth.refresh(RefreshContext::fake(RefreshReason::Missing));
    refresh().await.unwrap_err();
    for _ in 0..2 {
        refresh().await.unwrap();
    }
    assert_eq!((elsewhere.count(), issuer.connections()), (0, 3));
}

#[tokio::test]
async fn a_client_without_the_middleware_gets_the_same_rules() {
    let ((refusing, _port), silent) = (net::refusing(), Api::script([silence()]).listen().await);
    for (url, expected) in [(&refusing, "failed: connect"), (&silent.url, "has been sent before")] {
        let oauth = OAuth2::refresh_token(url, "shop", None).unwrap().timeout(ms(300));
        let auth = Auth::bearer(URL, oauth.client(http().build().unwrap()));
        let builder = quick().deadline(secs(3)).auth(auth.refresh_token_storage(Storage::new()));
        let error = Api::script([ok()]).client(builder).get(URL).send().await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert_eq!(silent.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_setting_that_cannot_work_is_named() {
    for (url, id, secret, expected) in [
        ("auth.example.com/token", "a", "b", "`oauth2.token_url`"),
        ("ftp://auth.example.com", "a", "b", "`oauth2.token_url`"),
        ("https://a:hunter2@auth.example.com", "a", "b", "`oauth2.token_url`"),
        (TOKEN_URL, " ", "hunter2", "`oauth2.client_id`"),
        (TOKEN_URL, "a", "\n", "`oauth2.client_secret`"),
    ] {
        let error = OAuth2::client_credentials(url, id, secret).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
    let issuer = FakeServer::script([granted(1)]);
    let oauth = OAuth2::refresh_token(TOKEN_URL, "shop", None).unwrap();
    let auth = Auth::bearer(URL, oauth.client(issuer.client(Resilience::default())));
    let error = Api::script([ok()]).client(quick().auth(auth)).get(URL).send().await.unwrap_err();
    assert!(error.to_string().contains("`Auth::refresh_token_storage`"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn only_a_dead_grant_asks_for_a_sign_in() {
    for (answer, expected) in [
        (refused(400, "invalid_grant"), true),
        (refused(401, "invalid_client"), false),
        (refused(400, "invalid_scope"), false),
        (refused(400, "unauthorized_client"), false),
        (refused(400, "invalid_request"), false),
        (refused(200, "incorrect_client_credentials"), false),
        (status(404), false),
    ] {
        let error = World::new([answer]).call().await.unwrap_err();
        assert_eq!(cause(&error).needs_sign_in(), expected, "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_grant_is_known_in_each_issuers_words() {
    let described = |error, text| format!(r#"{{"error":"{error}","error_description":"{text}"}}"#);
    for (issuer, code, body) in [
        ("GitHub", 200, r#"{"error":"bad_refresh_token"}"#),
        ("Slack", 200, r#"{"ok":false,"error":"invalid_refresh_token"}"#),
        ("Zoho", 200, r#"{"error":"invalid_code"}"#),
        ("Entra", 400, &described("interaction_required", "AADSTS50076")),
        ("Salesforce", 400, &described("invalid_grant", "expired access/refresh token")),
        ("Atlassian", 403, &described("unauthorized_client", "refresh_token is invalid")),
        ("X", 400, &described("invalid_request", "Value passed for the token was invalid.")),
        ("HubSpot", 400, r#"{"status":"BAD_REFRESH_TOKEN"}"#),
        (
            "Twitch",
            400,
            r#"{"error":"Bad Request","status":400,"message":"Invalid refresh token"}"#,
        ),
        ("OpenAI", 401, r#"{"error":{"code":"refresh_token_reused"}}"#),
        ("Strava", 400, r#"{"errors":[{"resource":"RefreshToken","code":"invalid"}]}"#),
    ] {
        let error = World::new([status(code).body(body.to_owned())]).call().await.unwrap_err();
        assert!(cause(&error).needs_sign_in(), "{issuer}: {error}");
        assert!(cause(&error).is_permanent(), "{issuer}: {error}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_issuer_that_is_only_busy_is_asked_again() {
    for (error, text) in [
        ("invalid_grant", "token request is already being processed"),
        ("Access Denied", "You have made too many requests continuously."),
    ] {
        let busy =
            status(400).body(format!(r#"{{"error":"{error}","error_description":"{text}"}}"#));
        assert_eq!(World::new([busy.clone(), granted(1)]).call().await.unwrap(), "Bearer a1");
        let error = World::new([busy]).call().await.unwrap_err();
        assert!(!cause(&error).needs_sign_in(), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn tokens_in_a_reply_that_is_not_understood_are_not_in_the_error() {
    for body in ["access_token=hunter3", r#"{"data":{"access_token":"hunter3"}}"#] {
        let issuer = FakeServer::script([ok().body(body)]);
        let refreshed =
            credentials(&issuer).refresh(RefreshContext::fake(RefreshReason::Missing)).await;
        let text = full_text(&*refreshed.unwrap_err());
        assert!(text.contains("bytes, and the fields"), "{text}");
        assert!(!text.contains("hunter3"), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_502_does_not_stop_the_refreshes_of_a_token_that_the_issuer_has_kept_twice() {
    let kept = || ok().body(r#"{"access_token":"a","expires_in":60}"#);
    let world = World::new([kept(), kept(), status(502), kept()]);
    for _ in 0..3 {
        world.call().await.unwrap();
        sleep(secs(61)).await;
    }
    assert_eq!(world.refreshes(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_classifier_comes_before_the_usual_rules() {
    let issuer = FakeServer::script([
        refused(400, "invalid_grant").header("retry-after", "7"),
        refused(400, "slow_down"),
        refused(200, "gone"),
    ]);
    let oauth = OAuth2::refresh_token(TOKEN_URL, "shop", None).unwrap().classifier(|reply| {
        if reply.headers()?.contains_key("retry-after") {
            return Some(RefreshError::rejected("busy"));
        }
        let is_gone = reply.body().starts_with(br#"{"error":"gone""#);
        is_gone.then(|| RefreshError::sign_in_required("the user has left"))
    });
    let auth = Auth::bearer(URL, oauth.client(issuer.client(Resilience::default())));
    let client =
        Api::script([ok()]).client(quick().auth(auth.refresh_token_storage(Storage::new())));
    let error = client.get(URL).send().await.unwrap_err();
    assert!(cause(&error).needs_sign_in(), "{error}");
    assert!(full_text(cause(&error)).contains("the user has left"));
    let times = issuer.received().into_iter().map(|request| request.at().as_secs());
    assert_eq!(Vec::from_iter(times), [0, 7, 8]);
}

/// The fake issuer answers in process, so no request reaches these addresses.
#[tokio::test(start_paused = true)]
async fn only_a_loopback_issuer_may_use_http_unless_that_is_allowed() {
    for (origin, is_safe) in [
        ("https://auth.invalid", true),
        ("http://LOCALHOST:2", true),
        ("http://127.0.0.2:2", true),
        ("http://[::1]:2", true),
        ("http://auth.invalid", false),
        ("HTTP://localhost.invalid", false),
        ("http://127.0.0.1.invalid", false),
        ("http://192.0.2.1", false),
        ("http://[2001:db8::1]", false),
    ] {
        let issuer = FakeServer::script([granted(1)]);
        let oauth = OAuth2::client_credentials(format!("{origin}/token"), "shop", "s").unwrap();
        let oauth = oauth.client(issuer.client(Resilience::default()));
        let context = || RefreshContext::fake(RefreshReason::Missing);
        let error = oauth.refresh(context()).await.err().map(|error| full_text(&*error));
        assert_eq!(issuer.received().len(), usize::from(is_safe), "{origin}");
        assert_eq!(error.is_some_and(|text| text.contains("`OAuth2::allow_http`")), !is_safe);
        oauth.allow_http().refresh(context()).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn huge_inputs_give_a_short_error() {
    let huge = "x".repeat(400_000);
    for body in [
        format!(r#"{{"error":"{huge}","error_description":"{huge}"}}"#),
        format!(r#"{{"{huge}":1}}"#),
        "[".repeat(400_000),
    ] {
        for code in [200, 400] {
            let issuer = FakeServer::script([status(code).body(body.clone())]);
            let oauth = credentials(&issuer).scopes([&huge]).parameter(&huge, &huge);
            let context = RefreshContext::fake(RefreshReason::Missing).with_partition(&huge);
            let error = oauth.refresh(context).await.unwrap_err();
            assert!(full_text(&*error).len() < 3000);
        }
    }
}
