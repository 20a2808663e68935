//! A client for an LLM API that limits requests, tokens, and answers streamed at once.
//!
//! ```text
//! cargo run --example llm
//! ```

mod support;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{
    Api, BoxError, CallOptions, Concurrency, Cost, CostLimit, RateLimit, RequestBuilderExt,
    Resilience,
};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

const STREAMS_AT_ONCE: u32 = 2;
const MAX_OUTPUT_TOKENS: u64 = 400;

struct Llm {
    client: ClientWithMiddleware,
    url: String,
}

impl Llm {
    fn new(url: String) -> Result<Self, BoxError> {
        let api = Api::new("llm", &url)
            .rate_limit(RateLimit::per_minute(600))
            .cost_limit(CostLimit::per_minute(10_000))
            .concurrency(Concurrency::fixed(STREAMS_AT_ONCE));
        let resilience = Resilience::builder().api(api).build()?;
        let http = resilience.client_builder().no_proxy().build()?;
        Ok(Self { client: ClientBuilder::new(http).with(resilience).build(), url })
    }

    async fn complete(&self, prompt: &str, options: CallOptions) -> Result<String, BoxError> {
        // The true cost is known only at the end, so reserve the most that it can be.
        let estimate = prompt.len() as u64 / 4 + MAX_OUTPUT_TOKENS;
        let request = self.client.post(format!("{}/complete", self.url)).body(prompt.to_owned());
        let mut response =
            request.options(options.cost(estimate)).send().await?.error_for_status()?;

        // The response holds its slot until this loop has read the last chunk.
        let (cost, mut events) = (Cost::of(&response), Vec::new());
        while let Some(chunk) = response.chunk().await? {
            events.extend(chunk);
        }
        let events = String::from_utf8(events)?;
        let field = |name| events.lines().filter_map(move |line| line.strip_prefix(name));
        if let Some(tokens) = field("usage: ").next() {
            // What was reserved but not used is free for the next call at once.
            cost.settle(tokens.parse()?);
        }
        Ok(field("data: ").collect())
    }
}

/// The API's side. It refuses a third stream.
async fn complete(
    State(streams): State<Arc<Semaphore>>,
    prompt: String,
) -> Result<Body, StatusCode> {
    let slot = streams.try_acquire_owned().map_err(|_| StatusCode::TOO_MANY_REQUESTS)?;
    let words = Vec::from_iter(
        prompt.to_uppercase().split_inclusive(' ').map(|word| format!("data: {word}\n\n")),
    );
    let usage = format!("usage: {}\n\n", 2 * words.len());
    let words = stream::iter(words).then(|event| async {
        sleep(Duration::from_millis(100)).await;
        event
    });
    let end = stream::once(async {
        drop(slot);
        usage
    });
    Ok(Body::from_stream(words.chain(end).map(Ok::<_, Infallible>)))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let streams = Arc::new(Semaphore::new(STREAMS_AT_ONCE as usize));
    let app = Router::new().route("/complete", post(complete)).with_state(streams);
    let (llm, start) = (Llm::new(support::serve(app).await?)?, Instant::now());

    let ask = async |prompt: String, options| {
        let answer = llm.complete(&prompt, options).await?;
        println!("{:4.1} s: {answer}", start.elapsed().as_secs_f64());
        Ok::<_, BoxError>(start.elapsed())
    };
    let batch = (1..=6)
        .map(|n| ask(format!("summarise report number {n}"), CallOptions::new().background(true)));
    // A user asks after the batch has been queued, and does not wait for all of it.
    let user = ask("where is my order".into(), CallOptions::new());
    let (batch, user) = tokio::try_join!(biased; try_join_all(batch), user)?;
    assert!(user < batch[5]);
    Ok(())
}
