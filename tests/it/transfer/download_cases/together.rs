//! Downloads at once to one path, in one process.

use futures_util::future::try_join_all;

use super::*;

#[tokio::test]
async fn a_stalled_download_holds_up_no_other_and_keeps_its_part() {
    let target = Target::new();
    let stalled =
        Api::script([tagged(ok().length(LENGTH)).chunk(ms(0), vec![1; 400]).then_stall()]);
    let first = tokio::spawn(download(&stalled).to_file(target.path.clone()));
    until(|| target.parts_with(400) == 1).await;

    let api = Api::script([tagged(whole())]);
    download(&api).to_file(&target).await.unwrap();
    assert_eq!(api.headers("range"), ["-"]);
    assert_eq!(target.parts_with(400), 1);

    first.abort();
    first.await.unwrap_err();
    target.assert_holds_only(&pattern(LENGTH));
}

#[tokio::test(flavor = "multi_thread")]
async fn more_downloads_than_slots_all_finish_and_never_mix() {
    let api = Api::from_fn(|seen| {
        let half = vec![seen.index as u8; 500];
        tagged(ok()).chunk(ms(0), half.clone()).chunk(ms(seen.index as u64 % 40 * 5), half)
    });
    let (client, target) = (client(&api), Target::new());
    for _ in 0..5 {
        let start =
            |_| tokio::spawn(download_of(client.get(&api.url)).to_file(target.path.clone()));
        for result in try_join_all((0..40).map(start)).await.unwrap() {
            assert_eq!(result.unwrap(), 1000);
        }
        target.assert_holds_only(&[fs::read(&target).unwrap()[0]; LENGTH]);
    }
}
