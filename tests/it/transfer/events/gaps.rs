//! Whether a reconnect is exact, and what the caller is told if it is not.

use super::*;

/// Checks what the caller gets if `bodies` are cut one after another, and the first reconnect's id.
async fn check(bodies: [&'static [u8]; 2], expected: &[&str], id: &str) {
    let api = feed([sse(bodies[0]).then_cut(), sse(bodies[1]).then_stall()]);
    let events = Events::new(get(&api)).into_stream().map(show);
    let got: Vec<_> = events.take_until(tokio::time::sleep(secs(60))).collect().await;
    assert_eq!(got, expected, "{}", bodies[0].escape_ascii());
    assert_eq!(api.headers("last-event-id"), ["-", id], "{}", bodies[0].escape_ascii());
}

const NEXT: &[u8] = b"id: 9\ndata: z\n\n";

#[tokio::test(start_paused = true)]
async fn a_reconnect_from_the_last_id_has_no_gap() {
    check([b"data: a\n\nid: 1\ndata: b\n\n", NEXT], &["a", "b", "z"], "1").await;
    check([b"data: a\n\nid: 2\n\n", NEXT], &["a", "z"], "2").await;
    check([b"id: 1\n\nid: 1\ndata: a\n\n: ping\n\n", NEXT], &["a", "z"], "1").await;
    check([b"id: 1\ndata: a\n\nid: 2\ndata: b\n", NEXT], &["a", "z"], "1").await;
    check([b"id: 1\ndata: a\n\n", b"id: 1\n\ndata: b\n\n"], &["a", "b"], "1").await;
    check(["id: 日\t本\ndata: a\n\n".as_bytes(), NEXT], &["a", "z"], "日\t本").await;
}

#[tokio::test(start_paused = true)]
async fn a_reconnect_that_no_id_marks_is_a_gap() {
    check([b"", NEXT], &[GAP, "z"], "-").await;
    check([b"data: a\n\n", b"data: a\n\n"], &["a", GAP, "a"], "-").await;
    check([b"id: 1\ndata: a\n\ndata: b\n\n", NEXT], &["a", "b", GAP, "z"], "1").await;
    check([b"id: 1\n\ndata: a\n\n", NEXT], &["a", GAP, "z"], "1").await;
    check([b"id: 1\ndata: a\n\nid:\n\n", NEXT], &["a", GAP, "z"], "-").await;
}

#[tokio::test(start_paused = true)]
async fn an_id_that_a_header_would_change_is_a_gap() {
    for body in [b"id: 1\x01\n\n", b"id: 1\x7f\n\n", b"id: 1\xff\n\n", b"id: 1 \n\n", b"id:  1\n\n"]
    {
        check([body, NEXT], &[GAP, "z"], "-").await;
    }
}

#[tokio::test(start_paused = true)]
async fn events_that_share_an_id_all_arrive_and_make_each_reconnect_a_gap() {
    let body = b"id: 1\ndata: a\n\nid: 1\ndata: a\n\nid: 2\ndata: b\n\n";
    check([body, b"id: 2\ndata: c\n\n"], &["a", "a", "b", GAP, "c"], "2").await;
    check([b"id: 1\ndata: a\n\n", b"id: 1\ndata: b\n\n"], &["a", GAP, "b"], "1").await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_the_last_event_is_dropped() {
    let api = feed([numbered(1..=2), numbered(2..=2), numbered(2..=4).then_cut()]);
    assert_eq!(read(get(&api)).await, ["1", "2", "3", "4"]);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_goes_back_is_one_gap() {
    // A number, the first id and the latest ones are known at once. From any other, the last id shows it.
    for (prefix, from, before_gap) in [("e", 1, 0), ("e", 1990, 0), ("e", 500, 1500), ("", 500, 0)]
    {
        let events = |numbers: std::ops::RangeInclusive<u32>| {
            sse(String::from_iter(numbers.map(|n| format!("id: {prefix}{n}\ndata: {n}\n\n"))))
        };
        let got = read(get(&feed([events(1..=2000).then_cut(), events(from..=2001)]))).await;
        let gaps = Vec::from_iter((0..got.len()).filter(|&at| got[at] == GAP));
        assert_eq!(gaps, [2000 + before_gap]);
        assert_eq!(got.len() as u32, 2000 + 1 + 2002 - from);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_only_ever_starts_again_is_given_up() {
    let api = Api::script([numbered(1..=2)]);
    let got = all(Events::new(get(&api)).max_fruitless_reconnects(1)).await;
    let end = "was closed by the server; reconnects bring no event (`max_fruitless_reconnects`)";
    assert_eq!(got, ["1", "2", GAP, "1", "2", end]);
}

#[tokio::test(start_paused = true)]
async fn the_requests_own_id_is_the_start() {
    let api = feed([sse("").then_cut(), numbered([8])]);
    assert_eq!(read(get(&api).header("last-event-id", "7")).await, ["8"]);
    assert_eq!(api.headers("last-event-id"), ["7", "7", "8"]);

    let ignoring = feed([numbered(6..=8)]);
    assert_eq!(read(get(&ignoring).header("last-event-id", "7")).await, ["6", GAP, "7", "8"]);
}
