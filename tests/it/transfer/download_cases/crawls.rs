//! Downloads with a least speed.

use futures_util::{FutureExt, StreamExt};

use super::*;

fn hurried(request: RequestBuilder) -> Download {
    Download::new(request).min_speed(50, secs(5))
}

fn crawling() -> Api {
    Api::from_fn(|seen| serve(seen, &pattern(LENGTH), "\"v1\"", Fault::Crawls))
}

#[tokio::test(start_paused = true)]
async fn by_default_a_slow_link_finishes() {
    assert_eq!(streamed(download(&crawling())).await.unwrap(), pattern(LENGTH));
}

#[tokio::test(start_paused = true)]
async fn a_crawl_counts_against_its_mirror_even_while_it_is_read_ahead() {
    let builder = || Resilience::builder().api(regions().endpoints([A, B]));
    for (builder, time) in
        [(builder().read_ahead_limit(0), 6), (builder(), 11), (builder().classifier_peek(2000), 16)]
    {
        let api = Api::from_fn(|seen| {
            let fault = if letter(&seen.path) == 'a' { Fault::Crawls } else { Fault::None };
            serve(seen, &pattern(LENGTH), "\"v1\"", fault)
        });
        let resilience = builder.build().unwrap();
        let get = || streamed(hurried(api.client_with(&resilience).get(URL)));
        assert_eq!(get().await.unwrap(), pattern(LENGTH));
        assert_eq!(route(&api), "ab");
        assert!(api.elapsed() < secs(time), "{:?}", api.elapsed());

        futures_util::future::try_join_all([(); 20].map(|()| get())).await.unwrap();
        assert!(resilience.status()[0].endpoints()[0].is_left_out());
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_server_that_crawls_is_given_up() {
    let unnamed = (0..100).fold(ok().length(LENGTH), |step, _| step.chunk(secs(1), "x"));
    for api in [crawling(), Api::script([unnamed])] {
        let error = hurried(api.client(quick()).get(&api.url)).to_file(Target::new()).await;
        assert!(error.unwrap_err().to_string().contains("`min_speed`"));
        assert_eq!(api.count(), 6);
    }
}

#[tokio::test(start_paused = true)]
async fn a_trickle_that_is_cut_within_the_window_is_fruitless_too() {
    let api = Api::from_fn(|seen| {
        let head = serve(seen, &pattern(LENGTH), "\"v1\"", Fault::None).body("");
        head.chunk(secs(3), "x").then_cut()
    });
    streamed(hurried(client(&api).get(&api.url))).await.unwrap_err();
    assert_eq!(api.count(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_speed_just_above_the_least_is_enough() {
    let file = pattern(LENGTH);
    let steady = file.chunks(55).fold(ok(), |step, chunk| step.chunk(secs(1), chunk.to_vec()));
    let api = Api::script([steady]);
    assert_eq!(streamed(hurried(client(&api).get(&api.url))).await.unwrap(), file);
}

/// The consumer is away both between chunks and in the middle of a wait, as in a frozen process.
#[tokio::test(start_paused = true)]
async fn a_slow_consumer_is_no_crawl() {
    let api = Api::script([(0..100).fold(ok(), |step, _| step.chunk(ms(10), "x"))]);
    let (mut chunks, mut length) = (hurried(client(&api).get(&api.url)).into_stream(), 0);
    while length < 100 {
        length += chunks.next().now_or_never().map_or(0, |chunk| chunk.unwrap().unwrap().len());
        tokio::time::sleep(secs(60)).await;
    }
    assert_eq!(api.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_window_of_zero_is_refused() {
    let error = streamed(download(&crawling()).min_speed(1, ms(0))).await.unwrap_err();
    assert!(error.to_string().starts_with("invalid setting `min_speed`"));
}
