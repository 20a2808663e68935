//! With `http-cache-reqwest` before or after the middleware.

use http_cache_reqwest::{
    Cache, CacheMode, CacheOptions, HttpCache, HttpCacheOptions, MokaManager,
};
use reqwest::header::HeaderName;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Auth, CallOptions, History, RefreshContext, RequestBuilderExt, ResilienceBuilder, Token,
};

use crate::support::*;

/// Clients with a shared cache and with a private one, each before the middleware and after it.
fn clients(builder: &ResilienceBuilder) -> [ClientWithMiddleware; 4] {
    [(true, true), (true, false), (false, true), (false, false)].map(|(is_first, shared)| {
        let cache_options = Some(CacheOptions { shared, ..CacheOptions::default() });
        let options = HttpCacheOptions { cache_options, ..HttpCacheOptions::default() };
        let cache =
            Cache(HttpCache { mode: CacheMode::Default, manager: MokaManager::default(), options });
        let resilience = builder.clone().build().unwrap();
        let stack = stack(true, &resilience);
        if is_first {
            stack.with(cache).with(resilience)
        } else {
            stack.with(resilience).with(cache)
        }
        .build()
    })
}

/// Each partition's token is its name.
fn auth(api: &Api) -> Auth {
    let token = |context: RefreshContext| async move {
        Ok(Token::new(context.partition().unwrap_or("none")))
    };
    Auth::bearer(&api.url, token).scheme("")
}

async fn fetch(client: &ClientWithMiddleware, url: &str, partition: &str) -> Option<String> {
    let options = if partition == "none" {
        CallOptions::new()
    } else {
        CallOptions::new().partition(partition)
    };
    client.get(url).options(options).send().await.ok()?.text().await.ok()
}

#[tokio::test]
async fn no_partition_gets_anothers_response() {
    for (header, vary) in
        [("authorization", "authorization"), ("authorization", "accept"), ("x-api-key", "accept")]
    {
        let api = Api::from_fn(move |seen| {
            ok().header("cache-control", "max-age=60")
                .header("vary", vary)
                .body(seen.header(header).unwrap().to_owned())
        })
        .listen()
        .await;
        let builder = quick().auth(auth(&api).header(HeaderName::from_static(header)));
        for (number, client) in clients(&builder).iter().enumerate() {
            for partition in ["a", "b", "none", "a", "none", "b"] {
                assert_eq!(
                    fetch(client, &api.url, partition).await.unwrap(),
                    partition,
                    "{header} {vary} {number}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_failure_does_not_bring_out_anothers_stored_response() {
    let api = Api::from_fn(|seen| match seen.header("authorization") {
        Some("b") => closed(),
        owner => ok().header("vary", "authorization").body(owner.unwrap().to_owned()),
    })
    .listen()
    .await;
    for client in clients(&quick().auth(auth(&api))) {
        for owner in ["a", "none"] {
            assert_eq!(fetch(&client, &api.url, owner).await.unwrap(), owner);
            assert_eq!(fetch(&client, &api.url, "b").await, None, "{owner}");
        }
    }
}

#[tokio::test]
async fn a_304_to_anothers_validator_does_not_bring_out_its_response() {
    let api = Api::from_fn(|seen| match seen.header("if-none-match") {
        Some(_) => status(304),
        None => ok().header("etag", "\"1\"").body(seen.header("authorization").unwrap().to_owned()),
    })
    .listen()
    .await;
    for client in clients(&quick().auth(auth(&api))) {
        assert_eq!(fetch(&client, &api.url, "none").await.unwrap(), "none");
        assert_ne!(fetch(&client, &api.url, "b").await.as_deref(), Some("none"));
    }
}

#[tokio::test]
async fn partitions_that_bring_their_own_keys_are_kept_apart_too() {
    let api = Api::from_fn(|seen| {
        ok().header("cache-control", "max-age=60")
            .body(seen.header("x-api-key").unwrap().to_owned())
    })
    .listen()
    .await;
    for client in clients(&quick()) {
        for tenant in ["a", "b"] {
            let request = client
                .get(&api.url)
                .header("x-api-key", tenant)
                .options(CallOptions::new().partition(tenant));
            assert_eq!(request.send().await.unwrap().text().await.unwrap(), tenant);
        }
    }
}

#[tokio::test]
async fn a_cache_still_works_without_credentials_or_with_isolation_off() {
    let api = Api::script([ok().header("cache-control", "public, max-age=60")]).listen().await;
    for builder in [quick(), quick().auth(auth(&api)).cache_isolation(false)] {
        for client in clients(&builder) {
            let before = api.count();
            for _ in 0..2 {
                fetch(&client, &api.url, "a").await.unwrap();
            }
            assert_eq!(api.count(), before + 1);
        }
    }
}

#[tokio::test]
async fn no_secret_reaches_an_error() {
    let (refusing, _port) = net::refusing();
    let cut = ok().length(10).chunk(ms(0), "short").then_cut();
    let (resetting, cutting) =
        (Api::script([closed()]).listen().await, Api::script([cut]).listen().await);
    for (number, client) in clients(&quick()).into_iter().enumerate() {
        // A cache before ours reads the body itself, and reqwest puts the URL into that error.
        let after_ours = Some(&cutting.url).filter(|_| number >= 2);
        for origin in [&refusing, &resetting.url].into_iter().chain(after_ours) {
            let error =
                client.get(format!("{origin}/SECRET?api_key=SECRET")).send().await.unwrap_err();
            assert!(!full_text(&error).contains("SECRET"), "{number} {error:?}");
        }
    }
}

#[tokio::test]
async fn an_error_that_was_replaced_is_kept_as_the_cause() {
    let api = Api::script([closed()]).listen().await;
    let [.., client] = clients(&quick());
    let error = client.get(api.at("/?api_key=SECRET")).send().await.unwrap_err();
    assert!(History::of_error(&error).unwrap().cause().unwrap().to_string().contains("SECRET"));
}
