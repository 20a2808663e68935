use std::time::Duration;

use async_openai::types::chat::{
    ChatCompletionRequestUserMessage, CreateChatCompletionRequest, CreateChatCompletionRequestArgs,
};
use async_openai::types::files::{CreateFileRequestArgs, FileInput, FilePurpose};
use async_openai::{Client, config::OpenAIConfig, error::OpenAIError};
use futures_util::StreamExt;
use recipes::openai::{client, settings};
use reqwest_middleware::{ClientBuilder, RequestBuilder};
use reqwest_resilience::{CallOptions, RequestBuilderExt, ResilienceBuilder};
use serde_json::json;

use crate::support::{MAX_ATTEMPTS, Reply, Server, chain, http, lasting, reply, streamed};

type OpenAi = Client<OpenAIConfig>;

fn openai(server: &Server) -> OpenAi {
    openai_with(server, |settings| settings)
}

fn openai_with(server: &Server, change: fn(ResilienceBuilder) -> ResilienceBuilder) -> OpenAi {
    let url = format!("{}/v1", server.url);
    let config = OpenAIConfig::new().with_api_base(&url).with_api_key("k3y");
    client(http(change(settings(&url))), config)
}

fn question() -> CreateChatCompletionRequest {
    let message = ChatCompletionRequestUserMessage::from("Ping?");
    CreateChatCompletionRequestArgs::default()
        .model("m")
        .messages([message.into()])
        .build()
        .unwrap()
}

async fn ask(openai: &OpenAi) -> Result<String, OpenAIError> {
    Ok(openai.chat().create(question()).await?.choices.remove(0).message.content.unwrap())
}

/// A completion if `field` is "message", and a part of a stream if it is "delta".
fn completion(field: &str, text: &str) -> String {
    let choice = json!({ "index": 0, field: { "role": "assistant", "content": text } });
    json!({ "id": "c", "object": "o", "created": 1, "model": "m", "choices": [choice] }).to_string()
}

fn failure(status: u16, kind: &str) -> Reply {
    reply(status, json!({ "error": { "message": "No.", "type": kind } }))
}

async fn upload(openai: &OpenAi, content: &str) -> Result<String, OpenAIError> {
    let file = FileInput::from_vec_u8("batch.jsonl".into(), content.into());
    let request =
        CreateFileRequestArgs::default().file(file).purpose(FilePurpose::Batch).build()?;
    Ok(openai.files().create(request).await?.id)
}

fn status(error: OpenAIError) -> u16 {
    let OpenAIError::ApiError(answer) = error else { panic!("not the API's answer: {error}") };
    answer.status_code.as_u16()
}

#[tokio::test]
async fn a_completion_is_retried() {
    for failure in [reply(503, ""), reply(502, ""), Reply::Lost] {
        let server = Server::start([failure, reply(200, completion("message", "Pong."))]).await;

        assert_eq!(ask(&openai(&server)).await.unwrap(), "Pong.");

        let requests = server.requests();
        assert_eq!(requests.len(), 2);
        assert_eq!(requests[1].uri().path(), "/v1/chat/completions");
        assert_eq!(requests[1].headers()["authorization"], "Bearer k3y");
        assert_eq!(requests[1].body(), &serde_json::to_vec(&question()).unwrap());
    }
}

#[tokio::test]
async fn only_the_middleware_retries() {
    for code in [503, 429] {
        let server = Server::start(lasting(|| failure(code, "requests"))).await;

        assert_eq!(status(ask(&openai(&server)).await.unwrap_err()), code);
        assert_eq!(server.requests().len(), MAX_ATTEMPTS);
    }
}

#[tokio::test]
async fn options_from_with_init_reach_the_call() {
    let server = Server::start(lasting(|| reply(503, ""))).await;
    let http = ClientBuilder::from_client(http(settings(&server.url)))
        .with_init(|request: RequestBuilder| request.options(CallOptions::new().max_attempts(2)))
        .build();
    let config = OpenAIConfig::new().with_api_base(&server.url).with_api_key("k3y");

    assert_eq!(status(ask(&client(http, config)).await.unwrap_err()), 503);
    assert_eq!(server.requests().len(), 2);
}

#[tokio::test]
async fn an_account_without_credit_is_not_retried() {
    let server = Server::start(lasting(|| failure(429, "insufficient_quota"))).await;

    assert_eq!(status(ask(&openai(&server)).await.unwrap_err()), 429);
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn a_stream_is_retried_and_then_arrives_event_by_event() {
    let (events, stream) = streamed();
    let stream = stream.header("content-type", "text/event-stream");
    let server = Server::start([reply(503, ""), stream]).await;

    // The server has each event only after the client has read the one before.
    let send = |word| events.send(format!("data: {}\n\n", completion("delta", word))).unwrap();
    let read = async {
        send("Po");
        let mut stream = openai(&server).chat().create_stream(question()).await.unwrap();
        let mut receive = async || stream.next().await.unwrap().unwrap().choices.remove(0).delta;
        assert_eq!(receive().await.content.as_deref(), Some("Po"));
        for word in ["n", "g."] {
            send(word);
            assert_eq!(receive().await.content.as_deref(), Some(word));
        }
    };
    tokio::time::timeout(Duration::from_secs(30), read).await.expect("the stream was held back");

    assert_eq!(server.requests().len(), 2);
}

#[tokio::test]
async fn an_upload_above_the_replay_limit_is_sent_again_whole() {
    let file = json!({
        "id": "file-7", "object": "file", "bytes": 1, "created_at": 1,
        "filename": "batch.jsonl", "purpose": "batch", "status": "uploaded",
    });
    let server = Server::start([failure(429, "requests"), reply(200, file)]).await;
    let content = "0123456789".repeat(200_000);

    assert_eq!(upload(&openai(&server), &content).await.unwrap(), "file-7");

    let retry = &server.requests()[1];
    let body = std::str::from_utf8(retry.body()).unwrap();
    let content_type = retry.headers()["content-type"].to_str().unwrap();
    let (_, boundary) = content_type.split_once("boundary=").unwrap();
    assert!(body.contains(&content));
    assert!(body.ends_with(&format!("--{boundary}--\r\n")));
}

#[tokio::test]
async fn a_file_that_may_exist_is_not_uploaded_again() {
    for code in [502, 503] {
        let server = Server::start([reply(code, "")]).await;

        assert_eq!(status(upload(&openai(&server), "{}").await.unwrap_err()), code);
        assert_eq!(server.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_timeout_is_still_a_timeout_and_keeps_its_text() {
    let server = Server::start(lasting(|| Reply::Silence)).await;
    let openai = openai_with(&server, |it| it.read_timeout(Duration::from_millis(20)));

    let error = ask(&openai).await.unwrap_err();

    let text = chain(&error);
    assert!(text.contains("`read_timeout`"), "{text}");
    let OpenAIError::Reqwest(error) = error else { panic!("not reqwest's error: {text}") };
    assert!(error.is_timeout());
}

#[tokio::test]
async fn a_refusal_keeps_its_text() {
    let server = Server::start([]).await;

    let error = ask(&openai_with(&server, |it| it.kill_switch(true))).await.unwrap_err();

    assert!(error.to_string().contains("kill_switch"), "{error}");
}
