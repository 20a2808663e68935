//! Downloads from an API with several endpoints.

use reqwest_resilience::{CallOptions, Operation, RequestBuilderExt};

use super::*;

/// Two mirrors, which agree on the `ETag` or do not.
fn mirrors(a: Fault, b: Fault, agree: bool) -> Api {
    Api::from_fn(move |seen| match letter(&seen.path) {
        'a' => serve(seen, &pattern(LENGTH), "\"a\"", a),
        _ => serve(seen, &pattern(LENGTH), if agree { "\"a\"" } else { "\"b\"" }, b),
    })
}

async fn assert_arrives(download: Download) {
    let target = Target::new();
    download.to_file(&target).await.unwrap();
    target.assert_holds_only(&pattern(LENGTH));
}

#[tokio::test(start_paused = true)]
async fn a_bad_mirror_is_left_at_once() {
    let lacks = [403, 404, 410, 416].map(Fault::Status);
    for fault in [Fault::Cuts(0), Fault::Cuts(100)].into_iter().chain(lacks) {
        for agree in [true, false] {
            let api = mirrors(fault, Fault::None, agree);
            assert_arrives(Download::new(mirrored(&api)).backoff(Backoff::schedule([secs(9)])))
                .await;
            assert_eq!(route(&api), "ab", "{fault:?}");
            assert!(api.elapsed() < secs(1));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_404_from_all_is_a_404_and_other_refusals_are_final() {
    for (code, expected) in [(404, "ab"), (400, "a")] {
        let api = mirrors(Fault::Status(code), Fault::Status(code), true);
        let error = streamed(Download::new(mirrored(&api))).await.unwrap_err();
        assert_eq!((error.status().unwrap().as_u16(), &*route(&api)), (code, expected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_404_stays_a_404_while_the_standby_is_down_and_soon_comes_at_once() {
    let api = mirrors(Fault::Status(404), Fault::Status(502), true);
    let client = api.client(Resilience::builder().api(regions().endpoints([A, B])));
    for _ in 0..4 {
        let error = streamed(Download::new(client.get(URL))).await.unwrap_err();
        assert_eq!(error.status().unwrap(), 404);
    }
    assert_eq!(route(&api), "abbbabbbaa");
}

#[tokio::test(start_paused = true)]
async fn after_a_404_it_goes_past_any_refusal() {
    let api = playing(|at, _| match at {
        'a' => status(404),
        'b' => status(401),
        _ => whole(),
    });
    assert_arrives(Download::new(api.client(Resilience::builder().api(regions())).get(URL))).await;
    assert_eq!(route(&api), "abc");
}

#[tokio::test(start_paused = true)]
async fn a_file_does_not_bind_itself_to_a_mirror_without_ranges() {
    let api = Api::from_fn(|seen| match letter(&seen.path) {
        'a' => serve(seen, &pattern(LENGTH), "\"a\"", Fault::Cuts(200)),
        _ => tagged(cut_at(200)),
    });
    assert_arrives(Download::new(mirrored(&api))).await;
    assert_eq!(route(&api), "ababaaaaa");
}

#[tokio::test(start_paused = true)]
async fn going_back_obeys_that_endpoints_retry_after() {
    for code in [429, 503] {
        let api = Api::from_fn(move |seen| match (letter(&seen.path), seen.index) {
            ('a', 0) => serve(seen, &pattern(LENGTH), "\"a\"", Fault::Cuts(900)),
            ('a', _) if seen.at < secs(30) => status(code).header("retry-after", "30"),
            ('a', _) => serve(seen, &pattern(LENGTH), "\"a\"", Fault::None),
            _ => serve(seen, &pattern(LENGTH), "\"b\"", Fault::None),
        });
        assert_arrives(Download::new(mirrored(&api))).await;
        assert_eq!((&*route(&api), &*api.headers("range")[4]), ("ababa", "bytes=900-999"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_cools_down_is_no_reason_to_skip_a_wait() {
    let api = Api::from_fn(|seen| match (letter(&seen.path), seen.index) {
        ('b', _) => status(429).header("retry-after", "30"),
        ('a', 1) => tagged(cut_at(400)),
        ('a', _) if seen.at < secs(3) => status(429).header("retry-after", "3"),
        _ => tagged(partial(400..LENGTH, LENGTH)),
    });
    let builder = Resilience::builder().read_ahead_limit(0).max_attempts(1);
    let client = api.client(builder.api(regions().endpoints([A, B])));
    client.get(URL).options(CallOptions::new().endpoint(B)).send().await.unwrap();
    assert_arrives(Download::new(client.get(URL))).await;
    assert_eq!(route(&api), "baaa");
}

#[tokio::test(start_paused = true)]
async fn a_standby_that_is_down_is_tried_once() {
    let api = mirrors(Fault::Cuts(200), Fault::Status(502), true);
    assert_arrives(Download::new(mirrored(&api))).await;
    assert_eq!(route(&api), "abaaaa");
}

#[tokio::test(start_paused = true)]
async fn the_last_of_many_mirrors_is_enough() {
    let api = Api::from_fn(|seen| if letter(&seen.path) == '9' { whole() } else { status(404) });
    let urls = (1..=9).map(|n| format!("http://127.0.0.1:1{n}/{n}"));
    let client = api.client(Resilience::builder().api(regions().endpoints(urls)));
    assert_arrives(Download::new(client.get(URL))).await;
    assert_eq!(route(&api), "123456789");
}

#[tokio::test(start_paused = true)]
async fn a_named_endpoint_is_never_left() {
    let pinned = |api| Download::new(mirrored(api).options(CallOptions::new().endpoint(A)));
    let cutting = mirrors(Fault::Cuts(400), Fault::None, true);
    assert_arrives(pinned(&cutting)).await;
    assert_eq!(route(&cutting), "aaa");
    let lacking = mirrors(Fault::Status(404), Fault::None, true);
    streamed(pinned(&lacking)).await.unwrap_err();
    assert_eq!(route(&lacking), "a");
}

/// Ten cuts in a row eject the first endpoint, and a small rest would be read ahead.
#[tokio::test(start_paused = true)]
async fn a_stream_finishes_where_it_began_if_no_other_can_continue_it() {
    for other in [Fault::None, Fault::Status(404), Fault::Status(401)] {
        let api = mirrors(Fault::Cuts(100), other, false);
        let builder = Resilience::builder().read_ahead_limit(950).api(regions().endpoints([A, B]));
        let download = Download::new(api.client(builder).get(URL)).max_fruitless_resumes(1);
        assert_eq!(streamed(download).await.unwrap(), pattern(LENGTH));
        assert_eq!(route(&api), "abaaaaaaaaa");
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_cut_does_not_throw_the_file_away() {
    let api = mirrors(Fault::Cuts(900), Fault::None, false);
    assert_arrives(Download::new(mirrored(&api))).await;
    assert_eq!((&*route(&api), &*api.headers("range")[2]), ("aba", "bytes=900-999"));
}

#[tokio::test(start_paused = true)]
async fn a_file_starts_over_elsewhere_if_its_mirror_gets_no_further() {
    for later in [Fault::Cuts(0), Fault::Status(503), Fault::Status(404)] {
        let api = Api::from_fn(move |seen| match (letter(&seen.path), seen.index) {
            ('a', 0) => serve(seen, &pattern(LENGTH), "\"a\"", Fault::Cuts(900)),
            ('a', _) => serve(seen, &pattern(LENGTH), "\"a\"", later),
            _ => serve(seen, &pattern(LENGTH), "\"b\"", Fault::None),
        });
        assert_arrives(Download::new(mirrored(&api))).await;
        assert!(route(&api).starts_with("aba"), "{}", route(&api));
    }
}

#[tokio::test(start_paused = true)]
async fn two_mirrors_that_cut_and_disagree_do_not_take_turns_for_ever() {
    for resumes in [1, 2, 5] {
        let api = mirrors(Fault::Cuts(200), Fault::Cuts(200), false);
        assert_arrives(Download::new(mirrored(&api)).max_fruitless_resumes(resumes)).await;
        assert_eq!(route(&api), "ababbbb");
    }
}

#[tokio::test(start_paused = true)]
async fn the_hook_hears_of_each_further_request() {
    let (api, heard) =
        (mirrors(Fault::Status(404), Fault::Cuts(600), true), Arc::new(Mutex::new(vec![])));
    let log = Arc::clone(&heard);
    let options =
        CallOptions::new().on_retry(move |failed| log.lock().unwrap().push(failed.to_string()));
    let download = Download::new(mirrored(&api).options(options));
    assert_arrives(download.backoff(Backoff::schedule([secs(2)]))).await;
    let heard = heard.lock().unwrap();
    assert_eq!(heard.len(), 2);
    assert!(heard[0].ends_with("404 Not Found); retrying in 0ms or later"), "{heard:?}");
    assert!(
        heard[1].starts_with("attempt 2 at http://127.0.0.1:3 failed (connection_lost)"),
        "{heard:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn in_an_operation_each_request_takes_an_attempt() {
    let api = mirrors(Fault::Cuts(10), Fault::Cuts(10), true);
    let step = || streamed(Download::new(mirrored(&api)));
    let error = Operation::new().max_attempts(4).run(step).await.unwrap_err();
    assert!(error.to_string().ends_with("no attempt left (`max_attempts`)"), "{error}");
    assert_eq!(route(&api), "abab");
}

#[tokio::test(start_paused = true)]
async fn a_new_run_prefers_the_mirror_that_gave_the_file_to_one_that_failed() {
    for fault in [Fault::Status(404), Fault::Status(503), Fault::Cuts(100)] {
        let api = mirrors(fault, Fault::None, true);
        let step = || async {
            streamed(Download::new(mirrored(&api))).await.unwrap();
            Err::<(), _>("cannot unpack")
        };
        Operation::new().run(step).await.unwrap_err();
        assert_eq!(route(&api), "abb", "{fault:?}");
    }
}

#[tokio::test]
async fn a_body_that_cannot_be_decoded_is_fetched_elsewhere() {
    let garbled = Api::script([whole().header("content-encoding", "gzip")]).listen().await;
    let good = Api::script([whole()]).listen().await;
    let client = plain(quick().api(regions().endpoints([&garbled.url, &good.url])));
    assert_arrives(Download::new(client.get(URL))).await;
    assert_eq!((garbled.count(), good.count()), (1, 1));
}
