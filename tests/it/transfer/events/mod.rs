//! Server-sent events.

mod answers;
mod feeds;
mod gaps;
#[cfg(unix)]
mod nchan;
mod parsing;

use bytes::Bytes;
use futures_util::StreamExt;
use reqwest_middleware::RequestBuilder;
use reqwest_resilience::{Event, Events, EventsError, Resilience};

use crate::support::regions::URL;
use crate::support::*;

const GAP: &str = "(gap)";

fn sse(body: impl Into<Bytes>) -> Step {
    ok().header("content-type", "text/event-stream").body(body)
}

/// Events that have their numbers as their ids and their data.
fn numbered(numbers: impl IntoIterator<Item = u32>) -> Step {
    sse(String::from_iter(numbers.into_iter().map(|n| format!("id: {n}\ndata: {n}\n\n"))))
}

fn get(api: &Api) -> RequestBuilder {
    api.client(Resilience::builder()).get(URL)
}

/// An event's data, [`GAP`], or the text of another error.
fn show(item: Result<Event, EventsError>) -> String {
    match item {
        Ok(event) => event.data().to_owned(),
        Err(error) if error.is_gap() => GAP.to_owned(),
        Err(error) => error.to_string().replace("the event stream ", ""),
    }
}

async fn all(events: Events) -> Vec<String> {
    events.into_stream().map(show).take(100_000).collect().await
}

async fn read(request: RequestBuilder) -> Vec<String> {
    all(Events::new(request)).await
}

/// A server that plays `steps`, and then ends the feed.
fn feed(steps: impl IntoIterator<Item = Step>) -> Api {
    Api::script(steps.into_iter().chain([status(204)]))
}
