//! Existing reqwest code keeps working: responses and errors are what reqwest's would be.

use reqwest_resilience::ErrorKind;

use super::{Ruling, Story, ensure};
use crate::fault::{Act, Flow};
use crate::server::REDIRECT_PATH;
use crate::trace::{Failure, Received, Told};

pub(super) fn check(story: &Story<'_>) -> Ruling {
    if story.was_cancelled() {
        return Ok(());
    }
    for round in story.rounds() {
        if let [only] = round {
            ensure(
                only.acted.is_some() || only.ended() >= story.timeout_of(only),
                "a request is not given up on before its time",
            )?;
        }
    }
    match &story.ending.told {
        Told::Response(response) => check_response(story, response),
        Told::Error(failure) => check_error(story, failure),
        Told::Cancelled | Told::Hung => Ok(()),
    }
}

fn check_response(story: &Story<'_>, response: &Received) -> Ruling {
    let is_source = |id| response.exchange == Some(id);
    let source = story.exchanges.iter().find(|it| is_source(it.id));
    let answer = source.and_then(|it| it.answer());
    let answer = answer.ok_or("a response is one that the server gave to this call")?;
    ensure(
        answer.breaks_off() || story.last_round().iter().any(|it| is_source(it.id)),
        "the last response is returned, or one whose body broke if no retry did better",
    )?;

    let signature = source.and_then(|it| it.signature).map(|it| it.to_string());
    // reqwest's own errors would quote the URL of such a response.
    let may_be_blank = answer.status >= 400 || answer.breaks_off();
    let blank = signature.as_ref().filter(|_| may_be_blank).map(|_| "REDACTED".to_owned());
    let is_url_with = |signature: &Option<String>| {
        let query = signature.iter().map(|it| format!("&signature={it}"));
        response.url == story.call.url() + &String::from_iter(query)
    };
    let url_is_kept = match answer.redirected {
        true => response.url.contains(REDIRECT_PATH),
        false if answer.status >= 400 => is_url_with(&blank),
        false => is_url_with(&signature) || (may_be_blank && is_url_with(&blank)),
    };
    let text = answer.page.text();
    let length = answer.states_length.then_some(text.len() as u64);
    ensure(
        response.status == answer.status && url_is_kept && response.length == length,
        "a response keeps its status, URL and length",
    )?;
    let body = match answer.flow {
        Flow::AtOnce | Flow::Trickle => Ok(text.into()),
        Flow::Cut => Err(ErrorKind::ConnectionLost),
        Flow::Stall => Err(ErrorKind::ReadTimeout),
    };
    ensure(response.body == body, "a body is read whole, or yields the error that broke it")
}

fn check_error(story: &Story<'_>, failure: &Failure) -> Ruling {
    let last = story.last_round();
    ensure(last.iter().all(|it| it.answer().is_none()), "any final status is `Ok`")?;

    let Failure { kind, is_reqwest, is_timeout, is_connect, .. } = *failure;
    let is_true_to = |outcome| match outcome {
        None => is_reqwest && is_timeout && is_connect == (kind == ErrorKind::ConnectTimeout),
        Some(Act::FailToConnect) => is_reqwest && is_connect && !is_timeout,
        Some(Act::Reset) => is_reqwest && kind == ErrorKind::ConnectionLost && !is_timeout,
        Some(Act::Postpone(_)) => !is_reqwest && kind == ErrorKind::NotSent,
        Some(_) => !is_reqwest && kind == ErrorKind::Other,
    };
    if last.is_empty() {
        let is_refusal = !is_reqwest && kind != ErrorKind::Other;
        ensure(is_refusal || is_timeout, "a call that sent nothing was refused or timed out")
    } else {
        ensure(
            last.iter().any(|it| is_true_to(it.outcome())),
            "an error is the last attempt's, and `is_timeout()` and `is_connect()` tell which",
        )
    }
}
