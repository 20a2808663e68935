//! A client for a model's streamed answers, in OpenAI's and in Anthropic's format.
//!
//! One stream in five fails before it has any content. The client retries those at another endpoint.
//! It never retries once it has content, so nothing is shown twice.
//!
//! ```text
//! cargo run --example llm --features sse
//! ```

#[path = "support/models.rs"]
mod models;
mod support;

use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{Api, BoxError, Concurrency, Events, Outcome, Resilience, Verdict};
use serde_json::{Value, json};

/// What an event's data means, in either format.
enum Part {
    Text(String),
    Error(Value),
    End,
}

impl Part {
    /// `None` for an event that only starts a message or keeps the connection open.
    fn of(data: &str) -> Option<Self> {
        if data == "[DONE]" {
            return Some(Self::End);
        }
        let event: Value = serde_json::from_str(data).ok()?;
        let text = event.pointer("/choices/0/delta/content").or(event.pointer("/delta/text"));
        match (text.and_then(Value::as_str), event.get("error")) {
            (_, Some(error)) => Some(Self::Error(error.clone())),
            (Some(text), _) if !text.is_empty() => Some(Self::Text(text.to_owned())),
            _ => (event["type"] == "message_stop").then_some(Self::End),
        }
    }
}

/// Holds a stream back until its first content, and asks for a retry if it fails before that.
fn until_content(outcome: &Outcome<'_>) -> Option<Verdict> {
    let media_type = outcome.headers()?.get("content-type")?.to_str().ok()?;
    if !outcome.status()?.is_success() || !media_type.starts_with("text/event-stream") {
        return None;
    }
    let body = String::from_utf8_lossy(outcome.body());
    match body.lines().find_map(|line| Part::of(line.strip_prefix("data: ")?)) {
        Some(Part::Text(_) | Part::End) => None,
        None if !outcome.has_whole_body() => Some(Verdict::ReadMore),
        Some(Part::Error(_)) | None => Some(Verdict::Transient),
    }
}

fn client(endpoints: &[String]) -> Result<ClientWithMiddleware, BoxError> {
    let model = Api::new("model", &endpoints[0])
        .endpoints(endpoints)
        .read_only(true) // asking again costs tokens, but changes nothing
        .read_timeout(Duration::from_secs(120)) // a model may think long before its first event
        .idle_timeout(Duration::from_secs(90))
        .max_attempts(5)
        .concurrency(Concurrency::fixed(50))
        .classifier_peek(64 * 1024)
        .classifier(until_content);
    let resilience = Resilience::builder().api(model).build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    Ok(ClientBuilder::new(http).with(resilience).build())
}

/// Gives each piece of the answer to `show` as it comes.
async fn ask(
    client: &ClientWithMiddleware,
    url: &str,
    prompt: &str,
    mut show: impl FnMut(&str),
) -> Result<(), BoxError> {
    let body = json!({ "stream": true, "messages": [{ "role": "user", "content": prompt }] });
    let mut events = Events::new(client.post(url).json(&body)).into_stream();
    while let Some(event) = events.try_next().await? {
        match Part::of(event.data()) {
            Some(Part::Text(text)) => show(&text),
            Some(Part::Error(error)) => return Err(format!("the model failed: {error}").into()),
            Some(Part::End) => return Ok(()),
            None => {}
        }
    }
    Err("the answer has no end".into())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let app = models::app();
    let endpoints = [support::serve(app.clone()).await?, support::serve(app).await?];
    let client = client(&endpoints)?;

    for path in ["/v1/chat/completions", "/v1/messages"] {
        let url = format!("{}{path}", endpoints[0]);
        let is_whole = async |number| {
            let (prompt, mut answer) = (format!("question {number} to {path}"), String::new());
            let result = ask(&client, &url, &prompt, |text| answer += text).await;
            // This model repeats its prompt.
            assert_eq!(answer, if result.is_ok() { &prompt } else { "" });
            result.is_ok()
        };
        let whole = join_all((0..1000).map(is_whole)).await.into_iter().filter(|&is| is).count();
        println!("{path}: {whole} of 1000 answers are whole");
        assert!(whole >= 995);

        let mut answer = String::new();
        let error = ask(&client, &url, models::BREAKS_MIDWAY, |text| answer += text).await;
        println!("after {answer:?}: {}", error.expect_err("the stream breaks"));
        assert_eq!(answer, "this ");
    }
    Ok(())
}
