use super::*;
use crate::util::testing::headers;

fn class(status: u16, pairs: &[(&'static str, &str)]) -> Class {
    Class::of_response(StatusCode::from_u16(status).unwrap(), &headers(pairs), false)
}

#[test]
fn each_status_has_its_class() {
    let all = |wanted| Vec::from_iter((100..1000).filter(|&s| class(s, &[]) == wanted));
    let transient = [408, 429, 502, 503, 504].into_iter().chain(520..=530);
    assert_eq!(all(Class::Transient), Vec::from_iter(transient));
    let as_500 = [500, 509].into_iter().chain(512..520).chain(531..1000);
    assert_eq!(all(Class::InternalError), Vec::from_iter(as_500));
    assert_eq!(
        [399, 400, 401].map(|s| class(s, &[])),
        [Class::Success, Class::Permanent, Class::Unauthorized]
    );
}

#[test]
fn the_server_overrides_the_table_on_error_statuses() {
    assert_eq!(class(200, &[("x-should-retry", "true")]), Class::Success);
    assert_eq!(class(400, &[("transient-error", " TRUE")]), Class::Transient);
    assert_eq!(class(500, &[("stripe-should-retry", "true")]), Class::Transient);
    assert_eq!(class(503, &[("x-should-retry", "false")]), Class::Declined);
    assert_eq!(class(401, &[("x-should-retry", "false")]), Class::Permanent);
    assert_eq!(class(503, &[("x-should-retry", "maybe")]), Class::Transient);
    assert_eq!(class(503, &[("x-should-retry", "true, é, false")]), Class::Declined);
    let torn = [("x-should-retry", "true"), ("transient-error", "false")];
    assert_eq!(class(503, &torn), Class::Declined);
}

#[test]
fn the_classifier_has_the_first_word_but_cannot_make_an_error_a_success() {
    let class = |result, verdict| {
        let options = AssessOptions { verdict, ..AssessOptions::default() };
        with_outcome(result, |outcome| Class::of(outcome, &options))
    };
    let later = Verdict::TransientAfter(Duration::from_secs(1));
    assert_eq!(class(Ok(200), Some(later)), Class::Transient);
    assert_eq!(class(Ok(503), Some(Verdict::Success)), Class::Success);
    assert_eq!(class(Ok(503), Some(Verdict::Permanent)), Class::Permanent);
    assert_eq!(class(Err(ErrorKind::Tls), Some(Verdict::Transient)), Class::Transient);
    assert_eq!(class(Err(ErrorKind::Dns), Some(Verdict::Success)), Class::Permanent);
    assert_eq!(
        [later, Verdict::Transient].map(Verdict::wait),
        [Some(Duration::from_secs(1)), None]
    );
}

#[test]
fn throttling_and_a_conflict_with_an_earlier_attempt_are_transient() {
    let class = |status, is_throttled, conflict_may_pass| {
        let options = AssessOptions { is_throttled, conflict_may_pass, ..AssessOptions::default() };
        with_outcome(Ok(status), |outcome| Class::of(outcome, &options))
    };
    assert_eq!(class(403, true, false), Class::Transient);
    assert_eq!(class(409, false, true), Class::Transient);
    assert_eq!(class(412, false, true), Class::Permanent);
}
