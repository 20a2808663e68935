//! When and where a feed reconnects, and when it stops.

use std::sync::{Arc, Mutex, mpsc};

use reqwest_resilience::testing::FakeServer;
use reqwest_resilience::{Backoff, CallOptions, Repeat, RequestBuilderExt, Scope};

use super::*;
use crate::support::regions::{B, playing, regions, route};

const FRUITLESS: &str = "reconnects bring no event (`max_fruitless_reconnects`)";

fn waits(api: &Api) -> Vec<u128> {
    api.times().windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[tokio::test(start_paused = true)]
async fn it_goes_on_after_a_cut_a_stall_an_end_and_a_502_until_a_204() {
    let quiet = numbered([2]).chunk(secs(200), "id: 3\ndata: 3\n\n").then_stall();
    let steps = [numbered([1]).then_cut(), quiet, numbered([4])];
    let api = feed(steps.into_iter().chain(vec![status(502); 7]).chain([numbered([5])]));
    let (opened, opens) = mpsc::channel();
    let events = Events::new(get(&api)).on_open(move |response| {
        opened.send(history(response).attempts().len()).unwrap();
    });
    assert_eq!(all(events).await, ["1", "2", "3", "4", "5"]);
    assert_eq!(api.headers("last-event-id").concat(), "-13444444445");
    assert_eq!(api.headers("accept"), ["text/event-stream"; 12]);
    assert_eq!(opens.try_iter().count(), 4);
}

#[tokio::test(start_paused = true)]
async fn it_outlasts_two_minutes_of_refused_connections() {
    let server = FakeServer::script([numbered([1]).then_cut(), numbered([2])]);
    let request = server.client(Resilience::default()).get(URL).header("accept", "*/*");
    let mut events = Events::new(request).into_stream().map(show);
    assert_eq!(events.next().await.unwrap(), "1");
    server.refuse_connections(secs(120));
    assert_eq!(events.next().await.unwrap(), "2");
    assert!(server.received()[1].at() >= secs(120));
    assert_eq!(server.received()[1].headers()["accept"], "*/*");
}

#[tokio::test(start_paused = true)]
async fn waits_grow_while_reconnects_are_fruitless_and_then_it_fails() {
    let api = Api::script([sse(""), sse(""), numbered([1]), sse("")]);
    let events = Events::new(get(&api).header("last-event-id", "0"))
        .backoff(Backoff::schedule([1, 2, 4].map(secs)))
        .max_fruitless_reconnects(3);
    assert_eq!(all(events).await, ["1", &format!("was closed by the server; {FRUITLESS}")]);
    assert_eq!(api.count(), 6);
    for (wait, least) in waits(&api).into_iter().zip([1000, 2000, 1000, 2000, 4000]) {
        assert!((least..=least * 5 / 4 + 1).contains(&wait), "{:?}", waits(&api));
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_feed_is_not_fruitless_but_an_event_that_never_ends_is() {
    let cut_when_idle = sse("").chunk(secs(60), ": ping\n\n").then_cut();
    for quiet in [cut_when_idle, sse("").then_stall(), sse("retry: 3000\n\n")] {
        let api = feed([vec![numbered([1])], vec![quiet; 30], vec![numbered([2])]].concat());
        assert_eq!(read(get(&api)).await, ["1", "2"]);
    }
    let api = Api::script([numbered([1]), sse("").chunk(secs(60), "data: half")]);
    let error = format!("ended in the middle of an event; {FRUITLESS}");
    logs::capture();
    assert_eq!(read(get(&api)).await, ["1", &error]);
    assert_eq!(api.count(), 21);
    assert_eq!(logs::take().iter().filter(|line| line.contains("response body broke")).count(), 20);
}

#[tokio::test(start_paused = true)]
async fn retry_is_obeyed_between_a_floor_and_a_cap() {
    for (retry, range) in [
        ("5000", 5000..=5501),
        ("0", 200..=401),
        ("4000000000", 300_000..=330_001),
        ("+5000", 200..=401),
        ("5000 ", 200..=401),
        ("99999999999999999999999", 200..=401),
    ] {
        let api = feed([sse(format!("retry: {retry}\nid: 1\ndata: 1\n\n")), numbered([2])]);
        assert_eq!(read(get(&api)).await, ["1", "2"]);
        assert!(waits(&api).iter().all(|wait| range.contains(wait)), "{retry}: {:?}", waits(&api));
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_obeyed_up_to_five_minutes() {
    let busy = |seconds| status(503).header("retry-after", seconds);
    let api = feed([numbered([1]), busy("200"), numbered([2]), busy("301")]);
    let error = "was answered with 503 Service Unavailable (see `into_response`); the server asked for a wait of over 5 min";
    assert_eq!(read(get(&api)).await, ["1", "2", error]);
    assert!(waits(&api)[1] >= 200_000);
}

#[tokio::test(start_paused = true)]
async fn a_first_call_that_fails_gives_its_response_and_shows_no_secret() {
    let api = Api::script([status(503).header("x-key", "secret").body("a secret reason")]);
    let request = api.client(Resilience::builder()).get(format!("{URL}/secret?secret"));
    let mut events = Events::new(request).into_stream();
    let error = events.next().await.unwrap().unwrap_err();
    assert!(events.next().await.is_none());
    assert!(!full_text(&error).contains("secret"));
    assert_eq!(error.status().unwrap(), 503);
    let response = error.into_response().unwrap();
    assert_eq!(history(&response).attempts().len(), api.count());
    assert_eq!(response.text().await.unwrap(), "a secret reason");
}

#[tokio::test(start_paused = true)]
async fn a_permanent_status_or_another_content_type_is_final() {
    let other_type = "lacks `Content-Type: text/event-stream`";
    for (step, error) in [
        (status(404), "was answered with 404 Not Found (see `into_response`)"),
        (status(401), "was answered with 401 Unauthorized (see `into_response`)"),
        (ok().header("content-type", "text/event-streams"), other_type),
        (ok().body("data: a\n\n"), other_type),
    ] {
        let first = ok().header("content-type", "Text/Event-Stream; charset=utf-8");
        let api = feed([first.body("id: 1\ndata: 1\n\n"), step]);
        assert_eq!(read(get(&api)).await, ["1", error]);
        assert_eq!(api.count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_setting_fails_before_any_request() {
    let api = feed([]);
    let no_room = all(Events::new(get(&api)).max_event_size(0)).await;
    assert!(no_room[0].contains("max_event_size"));
    let no_waits = all(Events::new(get(&api)).backoff(Backoff::schedule([]))).await;
    assert!(no_waits[0].contains("backoff"));
    assert_eq!(api.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn repeat_never_and_a_total_timeout_allow_no_reconnect() {
    let never = CallOptions::new().repeat(Repeat::Never);
    let refusal = "failed (connection_lost); it may not be sent again (`repeat`, `read_only`, `body_factory`)";
    for (step, options, expected) in [
        (numbered([1]), never.clone(), &["1"][..]),
        (numbered([1]).then_cut(), never, &["1", refusal]),
        (
            numbered([1]).then_stall(),
            CallOptions::new().total_timeout(secs(9)),
            &["1", "failed (deadline)"],
        ),
    ] {
        let api = feed([step]);
        assert_eq!(read(get(&api).options(options)).await, expected);
        assert_eq!(api.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reconnect_keeps_the_scope_of_the_first_poll() {
    let api = playing(|_, at| numbered([at.as_millis() as u32]).chunk(secs(4), ""));
    let client = api.client(Resilience::builder().api(regions()));
    let mut events = Events::new(client.get(URL)).into_stream().map(show);
    let first = Scope::new().deadline(secs(10)).options(CallOptions::new().endpoint(B));
    assert_eq!(first.run(events.next()).await.unwrap(), "0");
    let other = Scope::new().options(CallOptions::new().repeat(Repeat::Never));
    let rest: Vec<_> = other.run(events.collect()).await;
    assert_eq!(route(&api), "bbb");
    assert_eq!(
        rest[2],
        "was closed by the server; no time is left to reconnect (`Scope::deadline`)"
    );
}

#[tokio::test(start_paused = true)]
async fn it_leaves_an_endpoint_that_gives_no_event_and_stays_with_one_that_does() {
    for broken in [sse("").then_cut(), sse(""), sse("").then_stall()] {
        let api = playing(move |letter, at| match letter {
            'a' => broken.clone(),
            _ => numbered([at.as_millis() as u32 + 1]),
        });
        let request = api.client(Resilience::builder().api(regions())).get(URL);
        let events = Events::new(request.header("last-event-id", "0")).into_stream();
        let errors = events.take(4).filter(|item| std::future::ready(item.is_err()));
        assert_eq!(errors.count().await, 0);
        assert_eq!(route(&api), "abbbb");
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_away_from_the_endpoint_that_gave_the_ids_is_a_gap() {
    let api = feed([numbered([1]), sse("").then_cut(), numbered([7])]);
    let request = api.client(Resilience::builder().api(regions())).get(URL);
    assert_eq!(read(request).await, ["1", GAP, "7"]);
    assert_eq!(route(&api), "aabb");
}

#[tokio::test(start_paused = true)]
async fn it_stays_with_an_endpoint_that_failed_once_and_now_works() {
    let api = feed([sse(""), status(502), numbered([1]), numbered([2])]);
    let request = api.client(Resilience::builder().api(regions())).get(URL);
    assert_eq!(read(request.header("last-event-id", "0")).await, ["1", "2"]);
    assert_eq!(route(&api), "abaaa");
}

#[tokio::test(start_paused = true)]
async fn it_stays_through_many_cuts_of_a_quiet_feed_but_leaves_an_endpoint_that_hangs() {
    let cut = sse("").chunk(secs(60), ":\n").then_cut();
    for (quiet, expected, events) in [
        (cut, "aaaaaaaaaaa", &["1", "2"][..]),
        (sse("").then_stall(), "aaaaaabcbcc", &["1", GAP, GAP, GAP, GAP, "2"]),
    ] {
        let api = feed([vec![numbered([1])], vec![quiet; 8], vec![numbered([2])]].concat());
        let got = read(api.client(Resilience::builder().api(regions())).get(URL)).await;
        assert_eq!(route(&api), expected);
        assert_eq!(got, events);
    }
}

#[tokio::test(start_paused = true)]
async fn only_fruitless_reconnects_take_the_attempts_of_an_operation() {
    let twice_in_vain = |n| [numbered([n]).then_cut(), sse("").then_cut(), sse("").then_cut()];
    let api = feed((1..=5).flat_map(twice_in_vain));
    let step = || async { Ok::<_, String>(read(get(&api)).await) };
    let got = reqwest_resilience::Operation::new().run(step).await;
    assert_eq!(got.unwrap(), ["1", "2", "3", "4", "5"]);
}

#[tokio::test(start_paused = true)]
async fn on_retry_hears_of_each_reconnect() {
    let (api, heard) = (feed([numbered([1]).then_cut(), numbered([2])]), Arc::new(Mutex::new(0)));
    let count = Arc::clone(&heard);
    let client = api.client(Resilience::builder().on_retry(move |_| *count.lock().unwrap() += 1));
    assert_eq!(read(client.get(URL)).await, ["1", "2"]);
    assert_eq!(*heard.lock().unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_client_without_resilience_reconnects_too() {
    let api = feed([numbered([1]).then_cut(), closed(), status(503), numbered([2])]);
    let client = reqwest_middleware::ClientBuilder::new(http().build().unwrap()).with(api).build();
    assert_eq!(read(client.get(URL)).await, ["1", "2"]);
}
