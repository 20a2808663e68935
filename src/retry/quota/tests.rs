use super::*;
use crate::util::testing::headers;

type Pairs<'a> = &'a [(&'static str, &'a str)];

/// At `Tue, 14 Nov 2023 22:13:20 GMT`.
fn quota(pairs: Pairs<'_>) -> Option<Quota> {
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    Quota::parse(&headers(pairs), true, now)
}

fn wait(pairs: Pairs<'_>) -> Option<u64> {
    Some(quota(pairs)?.exhausted_for()?.as_secs())
}

#[test]
fn every_form_gives_the_same_wait() {
    let none_left = ("x-ratelimit-remaining", "0");
    for pairs in [
        &[("ratelimit", r#""api";r=0;t=40"#)][..],
        &[("ratelimit", r#""burst"; r=4; t=1, "api"; r=0; t=40; pk=:YQ==:"#)],
        &[("ratelimit", r#""api";a=0;w=40"#), ("age", "0")],
        &[("ratelimit", r#""api";r=0"#), ("ratelimit-policy", r#""api";q=9;w=40"#)],
        &[("ratelimit", "api;r=0;t=40"), ("ratelimit-policy", r#""fixed window";"api";q=5;w=300"#)],
        &[("beta-ratelimit", r#""tenant-app-quota";r=0;t=40"#)],
        &[("ratelimit", "limit=100, remaining=0, reset=40")],
        &[("zendesk-ratelimit-tickets-index", "total=100; remaining=0; resets=40")],
        &[("ratelimit-remaining", "0"), ("ratelimit-reset", "40")],
        &[("x-ratelimit-remaining", "0.0"), ("x-ratelimit-reset", "40")],
        &[("x-rate-limit-remaining", "0"), ("x-rate-limit-reset", "1700000040")],
        &[none_left, ("x-ratelimit-reset", "1700000040000")],
        &[
            none_left,
            ("x-ratelimit-reset", "1700000140"),
            ("date", "Tue, 14 Nov 2023 22:15:00 GMT"),
        ],
        &[none_left, ("x-ratelimit-reset", "1700000099.123"), ("x-ratelimit-reset-after", "40.5")],
        &[none_left, ("x-ratelimit-reset", "Tue, 14 Nov 2023 22:14:00 GMT")],
        &[none_left, ("x-ratelimit-reset", "2023-11-14T22:14Z")],
        &[none_left, ("x-ratelimit-reset", "2023-11-14T23:14:00+01:00")],
        &[("ratelimit", "api;r=0;t=40.5")],
        &[("ratelimit", "api;r=0;t=1700000040")],
        &[none_left, ("x-ratelimit-reset", "2023-11-14T22:14:00.250+00:00")],
        &[("x-ratelimit-remaining-requests", "0"), ("x-ratelimit-reset-requests", "40.12s")],
        &[("x-ratelimit-remaining-tokens", "0"), ("x-ratelimit-reset-tokens", "0m40s")],
        &[
            ("anthropic-ratelimit-requests-remaining", "0"),
            ("anthropic-ratelimit-requests-reset", "2023-11-14T22:14:00Z"),
        ],
        &[
            ("x-hubspot-ratelimit-remaining", "0"),
            ("x-hubspot-ratelimit-interval-milliseconds", "40000"),
        ],
        &[
            ("x-ratelimit-remaining-minute", "0"),
            ("ratelimit-remaining", "0"),
            ("ratelimit-reset", "40"),
        ],
    ] {
        assert_eq!(wait(pairs), Some(40), "{pairs:?}");
    }
}

#[test]
fn a_list_is_read_as_rfc_9651_says() {
    let wait_of = |line| wait(&[("ratelimit", line)]);
    assert_eq!(wait_of(r#"("a";r=0;t=9);r=0;t=9, "b";r=0;t=5"#), Some(5), "an inner list");
    assert_eq!(wait_of(r#""a";r=0;t=9;t=5"#), Some(5), "a parameter that comes twice");
    assert_eq!(wait_of(r#""a";r=0;t=9, !"#), None, "a line that ends badly");
}

#[test]
fn the_longest_empty_window_is_waited_out() {
    assert_eq!(wait(&[("ratelimit", "a;r=0;t=1, b;r=0;t=9, c;r=1;t=99")]), Some(9));
    assert_eq!(wait(&[("ratelimit", "c;r=1;t=99")]), None);
    assert_eq!(wait(&[("x-ratelimit-remaining-minute", "0")]), Some(60));
}

#[test]
fn other_units_are_not_taken_for_requests() {
    let quota = quota(&[
        ("ratelimit-policy", r#""d";q=300000000;w=60;qu="content-bytes", "n";q=10;w=1"#),
        ("ratelimit", r#""d";r=300000000;t=60, "n";r=7;t=1"#),
        ("x-ratelimit-remaining-tokens", "150000"),
        ("x-ratelimit-reset-tokens", "6m0s"),
    ]);
    let quota = quota.unwrap();
    assert_eq!(Vec::from_iter(quota.request_windows().map(|window| window.remaining)), [7.0]);
    assert_eq!(quota.policies[..], [QuotaPolicy { requests: 10.0, length: 1.0 }]);
}

#[test]
fn a_bucket_is_named_by_its_header_or_by_its_policies_in_any_order() {
    let bucket = |pair| quota(&[pair, ("x-ratelimit-remaining-day", "1")]).unwrap().bucket;
    let search = Some(BucketName::of_resource("search"));
    assert_eq!(bucket(("x-ratelimit-resource", "search")), search);
    assert_eq!(bucket(("x-ratelimit-bucket", "search")), search);
    assert_eq!(bucket(("ratelimit", "remaining=1, reset=1")), None);
    let [both, reversed, one] = ["a;r=1;t=1, b;r=1;t=1", "b;r=2;t=1, a;r=1;t=1", "a;r=1;t=1"]
        .map(|text| bucket(("ratelimit", text)));
    assert_eq!(both, reversed);
    assert_ne!(both, one);
}

#[test]
fn a_429_is_explained_by_an_empty_window_or_by_a_scope() {
    for (remaining, scope, expected) in
        [("0", "global", true), ("1", "user", true), ("1", "global", false)]
    {
        let quota =
            quota(&[("x-ratelimit-remaining-day", remaining), ("x-ratelimit-scope", scope)]);
        assert_eq!(quota.unwrap().explains_throttling(), expected);
    }
}

#[test]
fn what_remains_counts_even_if_the_limit_is_negative() {
    let pairs = [("x-ratelimit-limit-day", "-1"), ("x-ratelimit-remaining-day", "5")];
    assert_eq!(quota(&pairs).unwrap().windows[0].remaining, 5.0);
}

#[test]
fn what_is_no_quota_is_ignored() {
    let unlimited =
        [("x-ratelimit-limit", "-1"), ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "9")];
    assert_eq!(quota(&unlimited), None);
    assert_eq!(quota(&[("ratelimit", "a;r=0;t=9"), ("age", "500")]), None);
    let too_long = ("x-ratelimit-reset", "18446744073709551615s1000ms");
    assert_eq!(quota(&[("x-ratelimit-remaining", "0"), too_long]), None);
    let not_enforced = headers(&[("beta-ratelimit", "a;r=0;t=9")]);
    assert_eq!(Quota::parse(&not_enforced, false, SystemTime::now()), None);
    for text in
        [r#""a";q=0;w=1"#, r#""a";q=5;w=0"#, r#""a";q=-5;w=1;r=-1;t=1"#, r#""a";r=1"#, "(1 2)", "é"]
    {
        assert_eq!(quota(&[("ratelimit-policy", text), ("ratelimit", text)]), None, "{text}");
    }
}
