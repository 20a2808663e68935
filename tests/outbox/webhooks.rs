//! Webhooks from the outbox: signatures on every try, and the specification's delivery rules.

use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use reqwest::Method;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::Resilience;
use reqwest_resilience::outbox::{ErrorKind, Failure, Filter, Message, Record, Sent, Status};
use reqwest_resilience::testing::FakeServer;
use reqwest_resilience::webhooks::{AddressGuard, Secret, WebhookClientBuilder};
use standardwebhooks::Webhook;

use crate::support::*;

on_both_databases!(
    a_try_an_hour_later_is_signed_with_the_secrets_of_that_time,
    only_a_2xx_delivers_and_all_else_is_tried_again,
    a_410_pauses_that_customer_alone,
    a_410_to_another_kind_of_message_pauses_nothing,
    overload_rests_the_destination_and_a_refused_webhook_does_not,
    a_worker_that_cannot_sign_leaves_it_waiting,
    a_webhook_client_leaves_other_messages_waiting,
    a_failing_lookup_costs_no_try,
    one_for_a_customer_without_a_secret_fails_and_can_be_requeued,
    a_forbidden_literal_fails_and_a_forbidden_name_is_tried_again,
    a_webhook_that_could_never_be_sent_is_refused,
);

/// What the application's own table holds, or `None` while it cannot be read.
#[derive(Clone)]
pub(crate) struct Secrets(Arc<Mutex<Option<Vec<Secret>>>>);

impl Secrets {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(vec![Secret::generate()]))))
    }

    fn replace(&self, secrets: Option<Vec<Secret>>) -> Option<Vec<Secret>> {
        std::mem::replace(&mut self.0.lock().unwrap(), secrets)
    }

    fn guarded(&self) -> WebhookClientBuilder {
        let resilience = Resilience::builder().deadline(PATIENCE).read_timeout(PATIENCE);
        let secrets = self.0.clone();
        let look_up = move |_| ready(secrets.lock().unwrap().clone().ok_or("it is down".into()));
        let builder = resilience.webhook_client(look_up).unwrap();
        builder.configure(|http| http.tls_certs_only([]))
    }

    pub(crate) fn client(&self) -> ClientWithMiddleware {
        self.guarded().guard(AddressGuard::new().allow("127.0.0.1").unwrap()).build().unwrap()
    }
}

fn webhook(api: &Api, script: &str) -> Message {
    api.post(script).webhook().partition("acme")
}

async fn a_try_an_hour_later_is_signed_with_the_secrets_of_that_time(db: Db) {
    let (api, outbox, secrets) = (Api::start().await, db.open().await, Secrets::new());
    let worker = outbox.worker(secrets.client());
    let id = worker.send_now(webhook(&api, "/500,204")).await.unwrap().id();
    let waiting = reaches(&outbox, id, Status::Retry).await;
    let wait = waiting.next_try_at().unwrap().duration_since(waiting.updated_at()).unwrap();
    assert!((5000..=6250).contains(&wait.as_millis()), "{wait:?}");

    let (old, new) = (secrets.replace(None).unwrap().remove(0), Secret::generate());
    secrets.replace(Some(vec![new.clone(), old.clone()]));
    let times = ["created_at", "updated_at", "not_before", "due_at", "first_try_at"];
    db.update(id, &times.map(|time| format!("{time} = {time} - 3600000")).join(", ")).await;
    let _worker = start(worker);
    let record = reaches(&outbox, id, Status::Success).await;
    assert!(record.created_at() < SystemTime::now() - HOUR + Duration::from_secs(60));

    let verifies = |secret: &Secret, index: usize| {
        let (verifier, seen) = (Webhook::new(&secret.expose_secret()).unwrap(), &api.seen()[index]);
        verifier.verify(&seen.body, &seen.headers).is_ok()
    };
    assert_eq!(
        [0, 1].map(|index| [verifies(&old, index), verifies(&new, index)]),
        [[true, false], [true, true]]
    );
    assert_eq!(api.seen()[0].headers["webhook-id"], api.seen()[1].headers["webhook-id"]);
    let stored = outbox.request(id).await.unwrap().unwrap();
    let mut names = Vec::from_iter(stored.headers().keys().map(|name| name.as_str()));
    names.sort();
    assert_eq!(names, ["content-type", "webhook-id"]);
}

async fn only_a_2xx_delivers_and_all_else_is_tried_again(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker_with(&outbox, Secrets::new().client()).max_tries(2));
    for code in [300, 301, 303, 304, 307, 400, 401, 404, 409, 422, 429, 500, 501, 502, 503] {
        let id =
            outbox.enqueue(webhook(&api, &format!("/{code},202?location=/200"))).await.unwrap();
        let record = finished(&outbox, id).await;
        assert_eq!((record.status(), record.tries()), (Status::Success, 2), "{code}");
    }
    assert!(!api.paths().contains(&"/200".to_owned()));

    for (script, failure) in
        [("/404", Failure::TriesExhausted), ("/400?x-should-retry=false", Failure::Permanent)]
    {
        let id = outbox.enqueue(webhook(&api, script)).await.unwrap();
        assert_eq!(finished(&outbox, id).await.failure(), Some(failure));
    }
}

async fn a_410_pauses_that_customer_alone(db: Db) {
    logs::capture();
    let (api, other, outbox) = (Api::start().await, Api::start().await, db.open().await);
    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let worker = worker_with(&outbox, Secrets::new().client());
    let _worker = start(worker.clone().on_finish(move |record: Record| {
        tell.send(record).unwrap();
        ready(())
    }));
    let gone = outbox.enqueue(webhook(&api, "/410,200")).await.unwrap();
    let record = told.recv().await.unwrap();
    assert_eq!(
        (record.failure(), record.response_status()),
        (Some(Failure::Permanent), Some(reqwest::StatusCode::GONE))
    );
    assert_eq!(
        logs::take()
            .iter()
            .filter(|line| line.contains("paused, since a webhook got a 410"))
            .count(),
        1
    );

    let held = outbox.enqueue(webhook(&api, "/200/held")).await.unwrap();
    assert!(matches!(
        worker.send_now(webhook(&api, "/200/held")).await.unwrap(),
        Sent::Saved { .. }
    ));
    outbox.enqueue(webhook(&api, "/200/neighbour").partition("globex")).await.unwrap();
    outbox.enqueue(webhook(&other, "/200").delay(Duration::from_millis(200))).await.unwrap();
    succeed(&outbox, 2).await;
    assert_eq!(api.paths(), ["/410,200", "/200/neighbour"]);
    assert_eq!(crate::support::record(&outbox, held).await.tries(), 0);

    let place = Filter::new().origin(record.origin()).partition(record.partition().unwrap());
    assert!(outbox.resume(&place).await.unwrap());
    outbox.requeue(gone).await.unwrap();
    succeed(&outbox, 5).await;
}

async fn a_410_to_another_kind_of_message_pauses_nothing(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = worker(&outbox).send_now(api.post("/410").partition("acme")).await.unwrap().id();
    assert_eq!(finished(&outbox, id).await.failure(), Some(Failure::Permanent));
    assert_eq!(sql::count(&db, "resilience_outbox_pauses").await, 0);
}

async fn overload_rests_the_destination_and_a_refused_webhook_does_not(db: Db) {
    let outbox = db.open().await;
    let slowly = reqwest_resilience::Backoff::exponential(HOUR, HOUR);
    let worker = outbox.worker(Secrets::new().client()).backoff(slowly);
    for (code, sent) in [(429, 1), (502, 1), (504, 1), (500, 3), (401, 5), (404, 5), (302, 5)] {
        let api = Api::start().await;
        for _ in 0..5 {
            let (before, id) = (
                api.count(),
                worker.send_now(webhook(&api, &format!("/{code}"))).await.unwrap().id(),
            );
            if api.count() > before {
                reaches(&outbox, id, Status::Retry).await;
            }
        }
        assert_eq!(api.count(), sent, "{code}");
    }
}

async fn a_worker_that_cannot_sign_leaves_it_waiting(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let faked = FakeServer::script([200]).client(Resilience::default());
    for client in [client_with(Resilience::builder()), bare_client().build(), faked] {
        let mut request = api.request(Method::POST, "/200", "{}");
        request.headers_mut().insert("webhook-signature", "v1,stale".parse().unwrap());
        let message = Message::new(request).webhook().partition("acme");
        let id = worker_with(&outbox, client).send_now(message).await.unwrap().id();
        let record = reaches(&outbox, id, Status::Retry).await;
        assert_eq!(record.last_error(), Some("unsigned_webhook"));
        assert_eq!((record.tries(), record.may_have_acted(), api.count()), (0, false, 0));
    }
    let _worker = start(worker_with(&outbox, Secrets::new().client()));
    succeed(&outbox, 3).await;
}

async fn a_webhook_client_leaves_other_messages_waiting(db: Db) {
    let (api, outbox, secrets) = (Api::start().await, db.open().await, Secrets::new());
    // The second client's guard would refuse the address, and so fail the message for good.
    for client in [secrets.client(), secrets.guarded().build().unwrap()] {
        let message = api.post("/200").partition("acme");
        let id = worker_with(&outbox, client).send_now(message).await.unwrap().id();
        let record = reaches(&outbox, id, Status::Retry).await;
        assert_eq!(record.last_error(), Some("not_a_webhook"));
        assert_eq!((record.tries(), record.may_have_acted(), api.count()), (0, false, 0));
    }
    let _worker = start(worker(&outbox));
    succeed(&outbox, 2).await;
}

async fn a_failing_lookup_costs_no_try(db: Db) {
    let (api, outbox, secrets) = (Api::start().await, db.open().await, Secrets::new());
    let kept = secrets.replace(None);
    let _worker = start(worker_with(&outbox, secrets.client()).max_tries(1));
    let id = outbox.enqueue(webhook(&api, "/200")).await.unwrap();
    until("it waits", async || record(&outbox, id).await.last_error() == Some("not_sent")).await;
    secrets.replace(kept);
    assert_eq!(finished(&outbox, id).await.status(), Status::Success);
}

async fn one_for_a_customer_without_a_secret_fails_and_can_be_requeued(db: Db) {
    let (api, outbox, secrets) = (Api::start().await, db.open().await, Secrets::new());
    let kept = secrets.replace(Some(Vec::new()));
    let _worker = start(worker_with(&outbox, secrets.client()));
    let id = outbox.enqueue(webhook(&api, "/200")).await.unwrap();
    let record = finished(&outbox, id).await;
    assert_eq!(
        (record.failure(), record.may_have_acted(), api.count()),
        (Some(Failure::Permanent), false, 0)
    );
    secrets.replace(kept);
    outbox.requeue(id).await.unwrap();
    succeed(&outbox, 1).await;
}

async fn a_forbidden_literal_fails_and_a_forbidden_name_is_tried_again(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker =
        start(worker_with(&outbox, Secrets::new().guarded().build().unwrap()).max_tries(2));
    for (host, failure, tries) in
        [("127.0.0.1", Failure::Permanent, 1), ("localhost", Failure::TriesExhausted, 2)]
    {
        let mut request = api.request(Method::POST, "/200", "{}");
        request.url_mut().set_host(Some(host)).unwrap();
        let id = outbox.enqueue(Message::new(request).webhook().partition("acme")).await.unwrap();
        let record = finished(&outbox, id).await;
        assert_eq!((record.failure(), record.tries()), (Some(failure), tries));
        assert_eq!(
            (record.last_error(), record.may_have_acted()),
            (Some("forbidden_address"), false)
        );
    }
    assert_eq!(api.count(), 0);
}

async fn a_webhook_that_could_never_be_sent_is_refused(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let with_password = bare_client().build().post(api.origin.replace("//", "//a:b@")).build();
    let mut dotted = api.request(Method::POST, "/200", "{}");
    dotted.headers_mut().insert("webhook-id", "invoice.1".parse().unwrap());
    for (message, text) in [
        (api.post("/200"), "must name a `partition`"),
        (api.post("/200").partition(""), "must name a `partition`"),
        (Message::new(dotted).partition("acme"), "without dots"),
        (Message::new(with_password.unwrap()).partition("acme"), "its signature takes their place"),
    ] {
        let error = outbox.enqueue(message.webhook()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidMessage);
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[tokio::test]
async fn a_fake_record_is_what_a_hook_gets_after_a_410() {
    let (api, db) = (Api::start().await, Db::sqlite());
    let (outbox, message) = (db.open().await, || webhook(&api, "/410").entity("e").queue("q"));
    let worker = outbox.worker(Secrets::new().client()).queues(["q"]);
    let real = finished(&outbox, worker.send_now(message()).await.unwrap().id()).await;
    let fake = Record::fake(real.id(), message()).unwrap().with_failure(Failure::Permanent);
    let fake = fake.with_response(reqwest::StatusCode::GONE, "lead");
    let facts = |record: &Record| {
        let place = (record.queue(), record.origin(), record.partition(), record.entity());
        let result = (record.status(), record.failure(), record.tries(), record.may_have_acted());
        format!("{:?}", (place, result, record.response_status(), record.response_body()))
    };
    assert_eq!(facts(&fake), facts(&real));
}
