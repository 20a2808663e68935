//! Signing webhooks, checked by the specification's own verifier.

use std::future::ready;
use std::sync::{Arc, Mutex};

use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::testing::{Answer, FakeServer, Received};
use reqwest_resilience::webhooks::{Secret, SecretContext, WebhookClientBuilder};
use reqwest_resilience::{
    Auth, CallOptions, ErrorKind, History, RequestBuilderExt, Resilience, ResilienceBuilder, Token,
};
use standardwebhooks::Webhook;

use crate::support::*;

const URL: &str = "https://acme.example.com/hooks";

fn to(server: &FakeServer, builder: WebhookClientBuilder) -> ClientWithMiddleware {
    let client = builder.configure(|http| http.tls_certs_only([])).build().unwrap();
    ClientBuilder::from_client(client).with(server.clone()).build()
}

pub(crate) fn signing_with(
    secrets: &[Secret],
    settings: ResilienceBuilder,
) -> WebhookClientBuilder {
    let secrets = secrets.to_vec();
    settings.webhook_client(move |_| ready(Ok(secrets.clone()))).unwrap()
}

pub(crate) fn post(client: &ClientWithMiddleware, url: &str) -> RequestBuilder {
    client.post(url).body(r#"{"name":"Zoë"}"#).options(CallOptions::new().partition("acme"))
}

fn verifies(secret: &Secret, request: &Received) -> bool {
    Webhook::new(&secret.expose_secret()).unwrap().verify(request.body(), request.headers()).is_ok()
}

#[tokio::test(start_paused = true)]
async fn every_attempt_passes_the_verifier_under_one_id() {
    let (server, secrets) =
        (FakeServer::script([Answer::lost(), status(204)]), [Secret::generate()]);
    let client = to(&server, signing_with(&secrets, Resilience::builder()));
    for _ in 0..2 {
        post(&client, URL).send().await.unwrap();
    }
    let requests = server.received();
    assert!(requests.iter().all(|request| verifies(&secrets[0], request)));
    assert!(!verifies(&Secret::generate(), &requests[0]));
    let ids = Vec::from_iter(requests.iter().map(|request| &request.headers()["webhook-id"]));
    assert_eq!([ids[0] == ids[1], ids[1] == ids[2]], [true, false]);
    assert_eq!(requests[0].headers()["content-type"], "application/json");
}

#[tokio::test(start_paused = true)]
async fn a_rotation_takes_effect_from_one_attempt_to_the_next() {
    let (old, new) = (Secret::generate(), Secret::generate());
    let stages = vec![vec![new.clone()], vec![new.clone(), old.clone()], vec![old.clone()]];
    let stages = Arc::new(Mutex::new(stages));
    let secrets = move |context: SecretContext| {
        assert_eq!((context.partition(), context.url().as_str()), ("acme", URL));
        ready(Ok(stages.lock().unwrap().pop().unwrap()))
    };
    let server = FakeServer::script([503, 503, 204]);
    post(&to(&server, Resilience::builder().webhook_client(secrets).unwrap()), URL)
        .send()
        .await
        .unwrap();
    let accepted =
        server.received().into_iter().map(|seen| [verifies(&old, &seen), verifies(&new, &seen)]);
    assert_eq!(Vec::from_iter(accepted), [[true, false], [true, true], [false, true]]);
}

#[tokio::test(start_paused = true)]
async fn the_callers_id_and_type_are_kept_and_its_signature_is_not() {
    let (server, secrets) = (FakeServer::script([204]), [Secret::generate()]);
    let request = post(&to(&server, signing_with(&secrets, Resilience::builder())), URL);
    let request = request.header("webhook-id", "evt_1").header("content-type", "text/plain");
    request
        .header("webhook-signature", "v1,old")
        .header("webhook-timestamp", 1)
        .send()
        .await
        .unwrap();
    let request = &server.received()[0];
    assert!(verifies(&secrets[0], request));
    assert_eq!(
        ["webhook-id", "content-type"].map(|name| &request.headers()[name]),
        ["evt_1", "text/plain"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_webhook_that_cannot_be_signed_is_not_sent() {
    let server = FakeServer::script([204]);
    let with = |count| to(&server, signing_with(&vec![Secret::generate(); count], quick()));
    let failing = to(&server, quick().webhook_client(|_| ready(Err("hunter2".into()))).unwrap());
    let hanging = to(&server, quick().webhook_client(|_| std::future::pending()).unwrap());
    for (request, kind, text) in [
        (with(1).post(URL), ErrorKind::NotSent, "must name a partition"),
        (post(&with(0), URL), ErrorKind::NotSent, "found no secret"),
        (post(&with(11), URL), ErrorKind::NotSent, "gave 11 secrets, and the limit is 10"),
        (post(&failing, URL), ErrorKind::NotSent, "`History::cause`"),
        (post(&hanging, URL), ErrorKind::Deadline, "nothing was sent"),
        (
            post(&with(1), URL).header("webhook-id", "a.1"),
            ErrorKind::InvalidRequest,
            "without dots",
        ),
        (post(&with(1), URL).header("webhook-id", ""), ErrorKind::InvalidRequest, "`webhook-id`"),
        (post(&with(1), URL).body(vec![0xff]), ErrorKind::InvalidRequest, "UTF-8"),
        (post(&with(1), URL).body(stream([vec![1]])), ErrorKind::InvalidRequest, "not a stream"),
    ] {
        let error = request.send().await.unwrap_err();
        assert_eq!(ErrorKind::of(&error), kind, "{text}");
        assert!(full_text(&error).contains(text), "{error}");
        assert!(!full_text(&error).contains("hunter2"));
    }
    assert_eq!(server.received().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_customer_who_names_the_url_of_your_api_gets_no_token_sent_there() {
    let auth = Auth::bearer("https://acme.example.com", |_| ready(Ok(Token::new("t"))));
    let settings = Resilience::builder().auth(auth);
    let server = FakeServer::script([204]);
    post(&to(&server, signing_with(&[Secret::generate()], settings.clone())), URL)
        .send()
        .await
        .unwrap();
    server.client(settings.build().unwrap()).post(URL).send().await.unwrap();
    let sent = |name| {
        Vec::from_iter(server.received().iter().map(|seen| seen.headers().contains_key(name)))
    };
    assert_eq!([sent("authorization"), sent("webhook-signature")], [[false, true], [true, false]]);
}

#[tokio::test(start_paused = true)]
async fn a_receiver_has_twenty_seconds() {
    let server = FakeServer::script([status(204).after(secs(19))]);
    let client = |builder| to(&server, signing_with(&[Secret::generate()], builder));
    let response = post(&client(Resilience::builder()), URL).send().await.unwrap();
    assert_eq!(History::of(&response).unwrap().attempts().len(), 1);
    let impatient = client(Resilience::builder().read_timeout(secs(2)));
    let error = post(&impatient, URL).send().await.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::ReadTimeout);
}

#[tokio::test(start_paused = true)]
async fn those_twenty_seconds_are_a_default_and_leave_the_deadline_as_it_is() {
    let (server, start) = (FakeServer::script([silence()]), tokio::time::Instant::now());
    let client = to(&server, signing_with(&[Secret::generate()], Resilience::builder()));
    post(&client, URL).send().await.unwrap_err();
    assert_eq!(start.elapsed(), secs(30));
}

#[test]
fn a_secret_is_read_as_people_paste_it_and_never_shown() {
    let text = Secret::generate().expose_secret();
    let bare = text.strip_prefix("whsec_").unwrap();
    for pasted in [&text, bare, &format!(" {text}\r\n")] {
        let secret: Secret = pasted.parse().unwrap();
        assert_eq!(
            (secret.expose_secret(), format!("{secret:?}")),
            (text.clone(), "Secret { .. }".into())
        );
    }
    let of_length = |triples| format!("whsec_{}", "aHVu".repeat(triples));
    for (text, is_valid) in [
        (of_length(7), false),
        (of_length(8), true),
        (of_length(21), true),
        (of_length(22), false),
        (of_length(8) + "!", false),
    ] {
        let parsed = text.parse::<Secret>();
        assert_eq!(parsed.is_ok(), is_valid, "{text}");
        assert!(!format!("{parsed:?}").contains("aHVu"));
    }
}
