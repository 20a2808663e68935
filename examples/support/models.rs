//! A model that repeats its prompt, word by word. One stream in five fails before its first word.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

/// The stream for this prompt is cut after its first word.
pub(crate) const BREAKS_MIDWAY: &str = "this breaks midway";

/// How often each prompt has come.
type Requests = Arc<Mutex<HashMap<String, u32>>>;

pub(crate) fn app() -> Router {
    Router::new().fallback(answer).with_state(Requests::default())
}

async fn answer(State(requests): State<Requests>, uri: Uri, Json(body): Json<Value>) -> Response {
    let prompt = body["messages"][0]["content"].as_str().unwrap_or_default();
    let count = *requests.lock().unwrap().entry(prompt.into()).and_modify(|n| *n += 1).or_default();
    let format = if uri.path() == "/v1/messages" { anthropic() } else { openai() };
    let mut words = prompt.split_inclusive(' ').map(format.word);

    // The faults look random, but are the same in every run.
    let luck = BuildHasherDefault::<DefaultHasher>::default().hash_one((prompt, count));
    let (events, is_cut): (Vec<_>, _) = match luck % 25 {
        _ if prompt == BREAKS_MIDWAY => {
            (format.start.into_iter().chain(words.next()).collect(), true)
        }
        0 => return format.overloaded.into_response(),
        1 => (vec![format.error], false),
        2 => (format.start.into_iter().chain([format.error]).collect(), false),
        3 => (Vec::new(), true),
        4 => (format.start, true),
        _ => (format.start.into_iter().chain(words).chain([format.end]).collect(), false),
    };
    let cut = is_cut.then(|| Err(io::Error::other("cut")));
    let events = stream::iter(events.into_iter().map(Ok).chain(cut)).then(|event| async {
        let delay = if event.is_ok() { 2 } else { 200 };
        tokio::time::sleep(Duration::from_millis(delay)).await;
        event
    });
    ([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response()
}

/// The events of one vendor.
struct Format {
    overloaded: StatusCode,
    start: Vec<String>,
    word: fn(&str) -> String,
    error: String,
    end: String,
}

fn openai() -> Format {
    fn delta(delta: Value) -> String {
        let choices = [json!({ "index": 0, "delta": delta })];
        format!("data: {}\n\n", json!({ "object": "chat.completion.chunk", "choices": choices }))
    }
    Format {
        overloaded: StatusCode::SERVICE_UNAVAILABLE,
        start: vec![delta(json!({ "role": "assistant", "content": "" }))],
        word: |word| delta(json!({ "content": word })),
        error: format!("data: {}\n\n", json!({ "error": { "type": "server_error" } })),
        end: "data: [DONE]\n\n".into(),
    }
}

fn anthropic() -> Format {
    fn event(kind: &str, mut data: Value) -> String {
        data["type"] = kind.into();
        format!("event: {kind}\ndata: {data}\n\n")
    }
    Format {
        overloaded: StatusCode::from_u16(529).unwrap(),
        start: vec![
            event("message_start", json!({ "message": { "role": "assistant", "content": [] } })),
            event(
                "content_block_start",
                json!({ "content_block": { "type": "text", "text": "" } }),
            ),
            event("ping", json!({})),
        ],
        word: |word| {
            event("content_block_delta", json!({ "delta": { "type": "text_delta", "text": word } }))
        },
        error: event("error", json!({ "error": { "type": "overloaded_error" } })),
        end: event("message_stop", json!({})),
    }
}
