//! Downloads with a checksum.

use sha2::{Digest, Sha256, Sha512};

use super::*;

pub(super) fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn checked(download: Download) -> Download {
    download.sha256(sha256(&pattern(LENGTH)))
}

#[tokio::test(start_paused = true)]
async fn a_digest_may_have_upper_case_and_white_space() {
    let (api, file) = (Api::script([whole()]), pattern(LENGTH));
    let long = format!(" {}\n", hex::encode_upper(Sha512::digest(&file)));
    assert_eq!(streamed(download(&api).sha512(long)).await.unwrap(), file);
}

#[tokio::test(start_paused = true)]
async fn a_malformed_digest_is_refused_before_any_request() {
    let api = Api::script([whole()]);
    for digest in [String::new(), "a".repeat(63), "g".repeat(64), "é".repeat(32), "a".repeat(128)]
    {
        let error = download(&api).sha256(digest).to_file(Target::new()).await.unwrap_err();
        let expected = "invalid setting `sha256`: the digest must be 64 hexadecimal digits";
        assert_eq!(error.to_string(), expected);
    }
    assert_eq!(api.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn wrong_bytes_never_replace_the_file() {
    let cut_after_its_end = ok().length(5).chunk(ms(0), "wrong").then_cut();
    for answer in [ok().body("wrong"), ok(), cut_after_its_end] {
        let (api, target) = (Api::script([answer]), Target::new());
        fs::write(&target, "old").unwrap();
        assert!(checked(download(&api)).to_file(&target).await.unwrap_err().is_mismatch());
        target.assert_holds_only(b"old");
        assert_eq!(api.count(), 2);
        assert!(streamed(checked(download(&api))).await.unwrap_err().is_mismatch());
        assert_eq!(api.count(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_needs_no_validator() {
    let (api, target) = (Api::script([cut_at(400), partial(400..LENGTH, LENGTH)]), Target::new());
    checked(download(&api)).to_file(&target).await.unwrap();
    target.assert_holds_only(&pattern(LENGTH));
    assert_eq!(api.headers("range"), ["-", "bytes=400-999"]);
}

#[tokio::test(start_paused = true)]
async fn a_mirror_that_lacks_the_file_or_is_down_does_not_hide_a_mismatch() {
    for code in [404, 503] {
        let api = playing(move |at, _| if at == 'a' { ok() } else { status(code) });
        let result = checked(Download::new(mirrored(&api))).to_file(Target::new()).await;
        assert!(result.unwrap_err().is_mismatch(), "{code}");
        assert_eq!(route(&api).matches('a').count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn one_mirror_with_the_right_bytes_is_enough() {
    let faults = [Fault::None, Fault::Cuts(70), Fault::Cuts(400), Fault::Cuts(900)];
    let last_is_wrong = [pattern(999), vec![0]].concat();
    for wrong in [vec![0; LENGTH], vec![0; 500], vec![0; 1500], last_is_wrong] {
        for (of_a, of_b) in faults.into_iter().flat_map(|a| faults.map(|b| (a, b))) {
            for files in [[pattern(LENGTH), wrong.clone()], [wrong.clone(), pattern(LENGTH)]] {
                let api = Api::from_fn(move |seen| match letter(&seen.path) {
                    'a' => serve(seen, &files[0], "\"a\"", of_a),
                    _ => serve(seen, &files[1], "\"b\"", of_b),
                });
                let target = Target::new();
                let result = checked(Download::new(mirrored(&api))).to_file(&target).await;
                assert!(result.is_ok(), "{of_a:?} {of_b:?} {}: {result:?}", route(&api));
                target.assert_holds_only(&pattern(LENGTH));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_mirror_takes_no_blame_for_the_bytes_of_one_that_has_lost_the_file() {
    let api = Api::from_fn(|seen| match (letter(&seen.path), seen.index) {
        ('a', 0) => serve(seen, &pattern(LENGTH), "\"a\"", Fault::Cuts(600)),
        ('a', _) => serve(seen, &pattern(LENGTH), "\"a\"", Fault::None),
        (_, ..=2) => serve(seen, &[0; LENGTH], "\"b\"", Fault::Cuts(600)),
        _ => status(404),
    });
    checked(Download::new(mirrored(&api))).to_file(Target::new()).await.unwrap();
    assert_eq!(route(&api), "abbbaa");
}

#[tokio::test(start_paused = true)]
async fn a_failure_after_an_empty_file_is_no_second_mismatch() {
    let api = Api::script([ok(), status(503), status(503), status(503), whole()]);
    checked(download(&api)).to_file(Target::new()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_right_checksum_needs_no_request_to_confirm_the_end() {
    let unframed = ok().header("connection", "close").chunk(ms(1), pattern(LENGTH));
    let api = Api::script([unframed, status(403)]);
    checked(download(&api)).to_file(Target::new()).await.unwrap();
    assert_eq!(api.count(), 1);
}
