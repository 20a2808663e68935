//! Starting over where a resume is not possible.

use reqwest_resilience::Repeat;

use super::*;

const REST: &str = "bytes=400-999";

#[tokio::test]
async fn without_a_validator_a_file_starts_over() {
    for first in [cut_at(400), cut_at(400).header("etag", "W/\"v1\"")] {
        let (api, target) = (Api::script([first, whole()]), Target::new());
        assert_eq!(download(&api).to_file(&target).await.unwrap(), 1000);
        target.assert_holds_only(&pattern(LENGTH));
        assert_eq!(api.headers("range"), ["-", "-"]);
    }
}

#[tokio::test]
async fn a_200_in_place_of_the_rest_is_used_without_asking_again() {
    let new = ok().header("etag", "\"v2\"");
    for (answer, bytes) in [
        (tagged(whole()), pattern(LENGTH)),
        (tagged(ok().chunk(ms(0), pattern(LENGTH))), pattern(LENGTH)),
        (tagged(whole()).header("content-range", "bytes 0-999/1000"), pattern(LENGTH)),
        (new.clone().body("shorter"), b"shorter".to_vec()),
        (new, Vec::new()),
    ] {
        let (api, target) = (Api::script([tagged(cut_at(400)), answer]), Target::new());
        assert_eq!(download(&api).to_file(&target).await.unwrap(), bytes.len() as u64);
        target.assert_holds_only(&bytes);
        assert_eq!(api.headers("range"), ["-", REST]);
    }
}

#[tokio::test]
async fn an_answer_that_does_not_continue_the_file_leads_to_a_new_start() {
    let rest = || partial(400..1000, LENGTH);
    let only_the_rest = || tagged(ok().body(pattern(LENGTH).split_off(400)));
    let too_long = status(206).header("content-range", "bytes 400-499/1000").body(pattern(600));
    for answer in [
        rest().header("etag", "\"v2\""),
        rest(),
        tagged(partial(399..1000, LENGTH)),
        tagged(partial(400..1100, 1100)),
        tagged(too_long),
        tagged(status(206).body("no range")),
        tagged(rest().header("content-encoding", "compress")),
        only_the_rest(),
        only_the_rest().header("content-range", "bytes 400-999/1000"),
        status(416).header("content-range", "bytes */300"),
        status(416),
        status(412),
        status(400),
        status(501),
        status(204),
    ] {
        let api = Api::script([tagged(cut_at(400)), answer, ok().body(vec![7; 900])]);
        let target = Target::new();
        download(&api).to_file(&target).await.unwrap();
        target.assert_holds_only(&[7; 900]);
        assert_eq!(api.headers("range"), ["-", REST, "-"]);
    }
}

#[tokio::test]
async fn a_range_that_reqwest_cannot_decode_leads_to_a_new_start() {
    let compressed = tagged(status(206))
        .header("content-range", "bytes 400-999/1000")
        .header("content-encoding", "gzip")
        .chunk(ms(0), pattern(600));
    let api = Api::script([tagged(cut_at(400)), compressed, whole()]).listen().await;
    let (client, target) = (plain(quick().read_ahead_limit(0)), Target::new());
    download_of(client.get(&api.url)).to_file(&target).await.unwrap();
    target.assert_holds_only(&pattern(LENGTH));
    assert_eq!(api.headers("range"), ["-", REST, "-"]);
}

#[tokio::test]
async fn a_status_that_is_not_about_the_range_is_final() {
    let (api, target) = (Api::script([tagged(cut_at(400)), status(404), whole()]), Target::new());
    let error = download(&api).to_file(&target).await.unwrap_err();
    assert_eq!(error.status().unwrap(), 404);
    assert_eq!(target.files().len(), 0);
}

#[tokio::test]
async fn a_stream_starts_over_only_before_its_first_byte() {
    let api = Api::script([cut_at(0), whole()]);
    assert_eq!(streamed(download(&api)).await.unwrap(), pattern(LENGTH));
    let api = Api::script([cut_at(1), whole()]);
    streamed(download(&api)).await.unwrap_err();
    assert_eq!(api.count(), 1);
}

#[tokio::test]
async fn starts_that_get_no_further_are_bounded() {
    let no_validator = Api::script([cut_at(400)]);
    let range_ignored = Api::script([tagged(cut_at(400))]);
    let always_new = Api::from_fn(|seen| cut_at(400).header("etag", format!("\"{}\"", seen.index)));
    let up_and_down = Api::from_fn(|seen| cut_at([400, 100, 300][seen.index % 3]));
    for api in [no_validator, range_ignored, always_new, up_and_down] {
        let target = Target::new();
        let download = download(&api).max_fruitless_resumes(3).to_file(&target);
        tokio::time::timeout(secs(20), download).await.expect("it ends").unwrap_err();
        assert_eq!(api.count(), 1 + 3);
        assert_eq!(target.files().len(), 0);
    }
}

#[tokio::test]
async fn a_resume_that_works_does_not_excuse_the_starts_before_it() {
    let cycle = [tagged(cut_at(400)), tagged(partial(400..500, LENGTH)), status(416)];
    let api = Api::from_fn(move |seen| cycle[seen.index % 3].clone());
    let download = download(&api).max_fruitless_resumes(3).to_file(Target::new());
    tokio::time::timeout(secs(20), download).await.expect("it ends").unwrap_err();
    assert_eq!(api.count(), 3 * 3);
}

#[tokio::test]
async fn starts_that_get_further_are_not_fruitless() {
    let api = Api::script((1..10).map(|n| cut_at(100 * n)).chain([whole()]));
    let target = Target::new();
    download(&api).max_fruitless_resumes(1).to_file(&target).await.unwrap();
    target.assert_holds_only(&pattern(LENGTH));
}

#[tokio::test]
async fn a_new_start_can_resume_many_times_on_its_way_back() {
    let v2 = |step: Step| step.header("etag", "\"v2\"");
    let pieces = (1..10).map(|n| v2(partial(100 * n..100 * (n + 1), LENGTH)));
    let api = Api::script([tagged(cut_at(900)), v2(cut_at(100))].into_iter().chain(pieces));
    let target = Target::new();
    download(&api).max_fruitless_resumes(2).to_file(&target).await.unwrap();
    target.assert_holds_only(&pattern(LENGTH));
}

#[tokio::test]
async fn the_callers_limits_forbid_a_new_start() {
    let never = |api: &Api| {
        download_of(api.client(quick().read_ahead_limit(0).repeat(Repeat::Never)).get(&api.url))
    };
    let no_resumes = |api: &Api| download(api).max_fruitless_resumes(0);
    for limited in [never as fn(&Api) -> Download, no_resumes] {
        let api = Api::script([cut_at(400), whole()]);
        limited(&api).to_file(Target::new()).await.unwrap_err();
        assert_eq!(api.count(), 1);
    }
}

#[tokio::test]
async fn progress_shows_a_restart_and_never_goes_down() {
    let longer = ok().length(LENGTH).chunk(ms(0), pattern(300)).chunk(ms(0), pattern(700));
    for (second, expected) in [
        (longer, vec![(400, 1000, 1), (400, 1000, 1), (1000, 1000, 1)]),
        (ok().body("short"), vec![(400, 400, 1), (400, 400, 1)]),
    ] {
        let (download, reports) = watched(download(&Api::script([cut_at(400), second])));
        download.to_file(Target::new()).await.unwrap();
        let figures =
            |report: &Progress| (report.received(), report.total().unwrap(), report.restarts());
        let seen = Vec::from_iter(reports().iter().map(figures));
        assert_eq!(seen, [vec![(0, 1000, 0), (400, 1000, 0)], expected].concat());
    }
}
