use std::time::Duration;

use octocrab::{Error, Octocrab};
use recipes::github::{client, settings};
use reqwest_resilience::Scope;
use reqwest_resilience::testing::{Answer, FakeServer};
use serde_json::{Value, json};

use crate::support::{MAX_ATTEMPTS, Reply, Server, chain, http, lasting, reply};

/// Laid out as GitHub Enterprise Server is, so that the base URI has a path.
fn github(server: &Server) -> Octocrab {
    let (api, uploads) = (format!("{}/api/v3", server.url), format!("{}/api/uploads", server.url));
    client(http(settings(&uploads)), &api, &uploads, "t0ken").unwrap()
}

fn languages() -> Reply {
    reply(200, json!({ "Rust": 1042 }))
}

async fn rust_bytes(github: &Octocrab) -> Result<i64, Error> {
    Ok(github.repos("acme", "shop").list_languages().await?["Rust"])
}

fn status(error: Error) -> u16 {
    let Error::GitHub { source, .. } = error else { panic!("not GitHub's answer: {error}") };
    source.status_code.as_u16()
}

#[tokio::test]
async fn a_503_is_retried() {
    let server = Server::start([reply(503, ""), languages()]).await;

    assert_eq!(rust_bytes(&github(&server)).await.unwrap(), 1042);
    assert_eq!(server.requests().len(), 2);
}

#[tokio::test]
async fn only_the_middleware_retries() {
    for code in [503, 429] {
        let server = Server::start(lasting(|| reply(code, "").header("retry-after", "0.01"))).await;

        assert_eq!(status(rust_bytes(&github(&server)).await.unwrap_err()), code);
        assert_eq!(server.requests().len(), MAX_ATTEMPTS);
    }
}

#[tokio::test]
async fn a_retry_has_the_base_uri_the_headers_and_the_token() {
    let server = Server::start([reply(503, ""), languages()]).await;

    rust_bytes(&github(&server)).await.unwrap();

    let retry = &server.requests()[1];
    assert_eq!(retry.uri().path(), "/api/v3/repos/acme/shop/languages");
    assert_eq!(retry.headers()["user-agent"], "octocrab");
    assert_eq!(retry.headers()["x-github-api-version"], "2022-11-28");
    assert_eq!(retry.headers()["authorization"], "Bearer t0ken");
}

#[tokio::test]
async fn the_token_goes_to_the_upload_host_and_to_no_other() {
    let api = Server::start([]).await;
    let uploads = Server::start([reply(200, "")]).await;
    let other = Server::start([reply(200, "")]).await;
    let github = client(http(settings(&uploads.url)), &api.url, &uploads.url, "t0ken").unwrap();

    github._get(&uploads.url).await.unwrap();
    github._get(&other.url).await.unwrap();

    assert_eq!(uploads.requests()[0].headers()["authorization"], "Bearer t0ken");
    assert_eq!(other.requests()[0].headers().get("authorization"), None);
}

#[tokio::test]
async fn a_download_follows_a_redirect_without_the_token() {
    let storage = Server::start([reply(200, "zip")]).await;
    let server = Server::start([reply(302, "").header("location", &storage.url)]).await;

    let logs = github(&server).actions().download_workflow_run_logs("acme", "shop", 7.into()).await;

    assert_eq!(logs.unwrap(), "zip");
    assert_eq!(storage.requests()[0].headers().get("authorization"), None);
}

#[tokio::test]
async fn an_issue_that_may_exist_is_not_created_again() {
    for failure in [reply(502, ""), reply(503, ""), Reply::Lost] {
        let server = Server::start([failure]).await;

        let issue = github(&server).issues("acme", "shop").create("It broke").send().await;

        assert!(issue.is_err());
        assert_eq!(server.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_rate_limited_post_is_sent_again() {
    for code in [429, 403] {
        let limited = reply(code, "").header("retry-after", "0.01");
        let server = Server::start([limited, reply(201, json!({ "number": 7 }))]).await;
        let issue = json!({ "title": "It broke" });

        let created: Value =
            github(&server).post("/repos/acme/shop/issues", Some(&issue)).await.unwrap();

        assert_eq!(created["number"], 7);
        assert_eq!(server.requests()[1].body(), &issue.to_string());
    }
}

#[tokio::test]
async fn a_403_is_retried_only_if_it_is_a_rate_limit() {
    let spent = reply(403, "").header("x-ratelimit-remaining", 0);
    let forbidden = reply(403, "").header("x-ratelimit-remaining", 4999);
    let server = Server::start([spent, forbidden, languages()]).await;

    assert_eq!(status(rust_bytes(&github(&server)).await.unwrap_err()), 403);
    assert_eq!(server.requests().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_secondary_limit_holds_all_calls_for_a_minute_unless_it_names_a_time() {
    let message = json!({ "message": "You have exceeded a secondary rate limit." }).to_string();
    let limited = |code, left| {
        let answer = Answer::status(code).header("x-ratelimit-resource", "core");
        answer.header("x-ratelimit-remaining", left).header("x-ratelimit-reset", "30")
    };
    for (first, wait) in [
        (limited(403, "4999").body(message.clone()), 60),
        (limited(429, "4999").body(message.clone()), 60),
        (Answer::status(429), 60),
        (limited(403, "4999").header("retry-after", "5").body(message.clone()), 5),
        (limited(403, "0").body(message.clone()), 30),
    ] {
        let server = FakeServer::script([first, Answer::status(201).body("{}")]);
        let url = "https://api.example.com";
        let http = server.client(settings("https://uploads.example.com").build().unwrap());
        let github = client(http, url, url, "t0ken").unwrap();
        let create = || github.post::<_, Value>("/repos/acme/shop/issues", Some(&"It broke"));
        let a_second_later = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            create().await
        };

        tokio::try_join!(create(), a_second_later).unwrap();

        let times = Vec::from_iter(server.received().iter().map(|seen| seen.at().as_secs()));
        assert_eq!(times.len(), 3);
        assert!(times[1..].iter().all(|at| (wait..wait + 8).contains(at)), "{times:?}");
    }
}

/// octocrab calls the service from a task of its own, but the caller's task runs the future.
#[tokio::test]
async fn a_scope_reaches_the_call() {
    let server = Server::start([reply(503, ""), languages()]).await;

    let result = Scope::new().no_retries().run(rust_bytes(&github(&server))).await;

    assert_eq!(status(result.unwrap_err()), 503);
}

#[tokio::test]
async fn a_refusal_keeps_its_text() {
    let server = Server::start([]).await;
    let http = http(settings(&server.url).kill_switch(true));
    let github = client(http, &server.url, &server.url, "t0ken").unwrap();

    let text = chain(&rust_bytes(&github).await.unwrap_err());

    assert!(text.contains("kill_switch"), "{text}");
}
