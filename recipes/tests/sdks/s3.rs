use aws_lc_rs::{digest, hmac};
use bytes::Bytes;
use http::Request;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{
    Error, ObjectStore, ObjectStoreExt, PutMode, PutPayload, PutResult, Result, UpdateVersion,
};
use recipes::s3::{client, settings};

use crate::support::{MAX_ATTEMPTS, Reply, Server, chain, http, lasting, reply, streamed};

const SECRET: &str = "s3cret";
const MIB: usize = 1024 * 1024;

/// With these credentials and this endpoint, object_store asks no other host.
fn store(server: &Server) -> AmazonS3 {
    let bucket = AmazonS3Builder::new()
        .with_endpoint(&server.url)
        .with_region("eu-west-1")
        .with_bucket_name("reports")
        .with_access_key_id("key")
        .with_secret_access_key(SECRET);
    client(http(settings()), bucket).unwrap()
}

/// It needs escapes in a URL, which must stay as they were signed.
fn path() -> Path {
    Path::from("2026/May & June.csv")
}

fn stored() -> Reply {
    reply(200, "").header("etag", "\"v2\"")
}

fn as_object(reply: Reply) -> Reply {
    reply.header("etag", "\"v1\"").header("last-modified", "Mon, 01 Jun 2026 10:00:00 GMT")
}

async fn get(server: &Server) -> Result<Bytes> {
    store(server).get(&path()).await?.bytes().await
}

async fn put(server: &Server, mode: PutMode) -> Result<PutResult> {
    store(server).put_opts(&path(), "a,b".into(), mode.into()).await
}

fn update() -> PutMode {
    PutMode::Update(UpdateVersion { e_tag: Some("\"v1\"".into()), version: None })
}

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Computes Signature Version 4 from what arrived, as S3 does. The request must have no query.
fn assert_signed(request: &Request<Bytes>) {
    let sha256 = |bytes: &[u8]| hex(digest::digest(&digest::SHA256, bytes));
    let header = |name: &str| request.headers()[name].to_str().unwrap();
    let field = |name: &str| {
        header("authorization").split([' ', ',']).find_map(|it| it.strip_prefix(name)).unwrap()
    };
    let (scope, names) = (field("Credential=key/"), field("SignedHeaders="));
    let headers: String = names.split(';').map(|it| format!("{it}:{}\n", header(it))).collect();
    let (method, path, body) = (request.method(), request.uri().path(), sha256(request.body()));
    let canonical = sha256(format!("{method}\n{path}\n\n{headers}\n{names}\n{body}").as_bytes());
    let text = format!("AWS4-HMAC-SHA256\n{}\n{scope}\n{canonical}", header("x-amz-date"));

    let mut key = format!("AWS4{SECRET}").into_bytes();
    for part in scope.split('/').chain([text.as_str()]) {
        key = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().into();
    }
    assert_eq!(field("Signature="), hex(key));
}

#[tokio::test]
async fn a_503_is_retried_with_a_valid_signature() {
    let server = Server::start([reply(503, ""), as_object(reply(200, "a,b"))]).await;

    assert_eq!(get(&server).await.unwrap(), "a,b");
    assert_eq!(server.requests().len(), 2);
    assert_signed(&server.requests()[1]);
}

#[tokio::test]
async fn only_the_middleware_retries() {
    for code in [503, 429] {
        let server = Server::start(lasting(|| reply(code, ""))).await;

        let error = get(&server).await.unwrap_err().to_string();

        assert!(error.contains(&format!("status code: {code}")), "{error}");
        assert_eq!(server.requests().len(), MAX_ATTEMPTS);
    }
}

/// `ClientService` joins the chunks of the smaller payload, and streams the larger one.
#[tokio::test]
async fn a_put_of_many_chunks_is_sent_again_whole() {
    for mebibytes in [3, 33] {
        let server = Server::start([reply(503, ""), stored()]).await;
        let payload: PutPayload = (0..mebibytes).map(|n| Bytes::from(vec![n; MIB])).collect();

        let result = store(&server).put(&path(), payload.clone()).await.unwrap();

        let retry = &server.requests()[1];
        assert_eq!(result.e_tag.unwrap(), "\"v2\"");
        assert!(*retry.body() == Bytes::from(payload), "the body differs");
        assert_signed(retry);
    }
}

#[tokio::test]
async fn a_delete_is_retried_although_it_is_a_post() {
    let deleted = "<DeleteResult><Deleted><Key>a</Key></Deleted></DeleteResult>";
    let server = Server::start([reply(503, ""), reply(200, deleted)]).await;

    store(&server).delete(&Path::from("a")).await.unwrap();

    assert_eq!(server.requests()[1].method(), "POST");
}

#[tokio::test]
async fn a_conditional_put_is_retried() {
    for failure in [Reply::Lost, reply(503, ""), reply(409, "")] {
        let server = Server::start([failure, stored()]).await;

        assert_eq!(put(&server, PutMode::Create).await.unwrap().e_tag.unwrap(), "\"v2\"");
        assert_eq!(server.requests()[1].headers()["if-none-match"], "*");
    }
}

#[tokio::test]
async fn a_put_that_may_have_met_itself_is_not_called_a_conflict() {
    for mode in [PutMode::Create, update()] {
        for failure in [Reply::Lost, reply(503, "")] {
            let server = Server::start([failure, reply(412, "")]).await;

            let error = put(&server, mode.clone()).await.unwrap_err();

            assert!(matches!(error, Error::Generic { .. }), "{error}");
            assert!(error.to_string().contains("the write may have been applied"), "{error}");
        }
    }
}

#[tokio::test]
async fn a_true_conflict_is_reported() {
    let server = Server::start([reply(429, ""), reply(412, ""), reply(412, "")]).await;

    let created = put(&server, PutMode::Create).await;
    let updated = put(&server, update()).await;

    assert!(matches!(created, Err(Error::AlreadyExists { .. })), "{created:?}");
    assert!(matches!(updated, Err(Error::Precondition { .. })), "{updated:?}");
}

#[tokio::test]
async fn a_304_to_the_only_attempt_is_a_true_conflict() {
    let server = Server::start([reply(304, "")]).await;

    let created = put(&server, PutMode::Create).await;

    assert!(matches!(created, Err(Error::AlreadyExists { .. })), "{created:?}");
}

#[tokio::test]
async fn a_read_is_not_found_even_after_a_lost_reply() {
    let server = Server::start([Reply::Lost, reply(404, "")]).await;

    let result = get(&server).await;

    assert!(matches!(result, Err(Error::NotFound { .. })), "{result:?}");
}

#[tokio::test]
async fn a_large_body_that_breaks_is_an_error_and_is_not_resumed() {
    let (body, cut) = streamed();
    let server = Server::start([as_object(cut.header("content-length", MIB))]).await;
    body.send("a,b".into()).unwrap();

    let object = store(&server).get(&path()).await.unwrap();
    drop(body);

    assert!(object.bytes().await.is_err());
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn an_error_inside_a_200_is_an_error_and_is_not_retried() {
    let server = Server::start([reply(200, "<Error><Code>InternalError</Code></Error>")]).await;

    let text = chain(&store(&server).copy(&path(), &Path::from("b")).await.unwrap_err());

    assert!(text.contains("InternalError"), "{text}");
    assert_eq!(server.requests().len(), 1);
}
