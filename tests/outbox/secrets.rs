//! No credential that can be recognised is stored, and what is purged is gone.

use std::time::Duration;

use http::Method;
use reqwest_resilience::outbox::{ErrorKind, Message, Outbox, Sent, Status};
use reqwest_resilience::{Auth, Resilience, Token};
use sqlx::sqlite::{SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use crate::support::*;

fn with_header(api: &Api, script: &str, name: &'static str) -> Message {
    let mut request = api.request(Method::POST, script, "");
    request.headers_mut().insert(name, "s3cret".parse().unwrap());
    Message::new(request)
}

#[tokio::test]
async fn a_well_known_credential_is_refused_unless_it_is_allowed() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let outbox = db.open().await;
    let message = |name| match name {
        "access_token" | "api_key" | "pageToken" => api.post(&format!("/200?{name}=s3cret")),
        _ => with_header(&api, "/200", name),
    };
    for name in ["x-api-key", "private-token", "authorization", "access_token", "api_key"] {
        let error = outbox.enqueue(message(name)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidMessage);
        assert!(error.to_string().contains(name), "{error}");
        assert!(!error.to_string().contains("s3cret"), "{error}");
        outbox.enqueue(message(name).allow_credential("other")).await.unwrap_err();
        outbox.enqueue(message(name).allow_credential(name.to_uppercase())).await.unwrap();
    }
    for name in ["idempotency-key", "x-partition-key", "pageToken"] {
        outbox.enqueue(message(name)).await.unwrap();
    }
    #[cfg(feature = "webhooks")]
    outbox.enqueue(message("access_token").webhook().partition("acme")).await.unwrap();
}

#[tokio::test]
async fn a_token_that_a_response_quotes_is_stored_blanked() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let outbox = db.open().await;
    let auth = Auth::bearer(&api.origin, |_| async { Ok(Token::new("s3cret-token")) });
    let worker = worker_with(&outbox, client_with(Resilience::builder().auth(auth)));
    // The server echoes the body.
    let quoting = Message::new(api.request(Method::POST, "/403", "s3cret-token has no access"));
    let Sent::Failed { id, response, .. } = worker.send_now(quoting).await.unwrap() else {
        panic!("a 403 is final");
    };
    assert_eq!(response.unwrap().text().await.unwrap(), "s3cret-token has no access");
    let record = finished(&outbox, id).await;
    assert_eq!(record.response_body().unwrap(), b"************ has no access");
}

#[tokio::test]
async fn of_what_a_signer_adds_a_success_loses_only_the_signature() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let outbox = db.open().await;
    let auth = Auth::bearer(&api.origin, |_| async { Ok(Token::new("t0ken")) });
    let settings = Resilience::builder().auth(auth.header("x-pass".parse().unwrap()));
    let settings = settings.signer(&api.origin, |context| async {
        let mut request = context.into_request();
        request.url_mut().query_pairs_mut().append_pair("hmac", "beef");
        request.headers_mut().insert("x-client-id", "acme".parse()?);
        request.headers_mut().insert("x-signature", "f00d".parse()?);
        Ok(request)
    });
    let worker = worker_with(&outbox, client_with(settings));
    for (script, stored) in [("/201", "***** **** acme-7 beef"), ("/403", "***** **** ****-7 ****")]
    {
        let quoting = Message::new(api.request(Method::POST, script, "t0ken f00d acme-7 beef"));
        let id = worker.send_now(quoting).await.unwrap().id();
        assert_eq!(finished(&outbox, id).await.response_body().unwrap(), stored.as_bytes());
    }
}

fn files(db: &Db) -> impl Iterator<Item = std::path::PathBuf> {
    std::fs::read_dir(db.dir.as_ref().unwrap()).unwrap().map(|entry| entry.unwrap().path())
}

#[cfg(unix)]
#[tokio::test]
async fn a_new_file_is_private_and_an_old_one_keeps_its_mode() {
    use std::os::unix::fs::PermissionsExt;

    for (existing, expected) in [(None, 0o600), (Some(0o660), 0o660)] {
        let (db, api) = (Db::sqlite(), Api::start().await);
        if let Some(mode) = existing {
            let file = std::fs::File::create(db.dir.as_ref().unwrap().path().join("outbox.db"));
            file.unwrap().set_permissions(PermissionsExt::from_mode(mode)).unwrap();
        }
        let outbox = db.open().await;
        outbox.enqueue(api.post("/200")).await.unwrap();
        let modes = files(&db).map(|file| file.metadata().unwrap().permissions().mode() & 0o777);
        assert_eq!(Vec::from_iter(modes), [expected; 3]);
    }
}

/// One connection, whose commits are not synced.
async fn lax_pool(db: &Db) -> sqlx::SqlitePool {
    let options = db.url.parse::<sqlx::sqlite::SqliteConnectOptions>().unwrap();
    let options = options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Off);
    SqlitePoolOptions::new().max_connections(1).connect_with(options).await.unwrap()
}

#[tokio::test]
async fn what_is_purged_is_erased_from_the_files() {
    for has_own_pool in [false, true] {
        let (db, api) = (Db::sqlite(), Api::start().await);
        let outbox = match has_own_pool {
            true => Outbox::with_pool(lax_pool(&db).await).await.unwrap(),
            false => db.open().await,
        };
        let personal =
            |n: usize| api.request(Method::POST, "/200", &"Ada Lovelace ".repeat(1 + n * n / 20));
        outbox.enqueue_all((0..200).map(personal).map(Message::new)).await.unwrap();
        let running = start(worker(&outbox));
        succeed(&outbox, 200).await;
        running.stop().await;
        let is_on_disk = || {
            let mut contents = files(&db).map(|file| std::fs::read(file).unwrap());
            contents.any(|bytes| bytes.windows(8).any(|window| window == b"Lovelace"))
        };
        assert!(is_on_disk());
        assert_eq!(outbox.purge(Status::Success, Duration::ZERO).await.unwrap(), 200);
        assert!(!is_on_disk(), "{has_own_pool}");
    }
}

#[tokio::test]
async fn a_mark_is_synced_in_a_pool_that_syncs_nothing_and_the_pool_keeps_its_settings() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let pool = lax_pool(&db).await;
    let outbox = Outbox::with_pool(pool.clone()).await.unwrap();
    let spy = "CREATE TABLE marks (sync INTEGER);
        CREATE TEMP TRIGGER spy AFTER UPDATE ON resilience_outbox WHEN NEW.status = 'processing'
        BEGIN INSERT INTO marks SELECT * FROM pragma_synchronous; END";
    sqlx::raw_sql(spy).execute(&pool).await.unwrap();
    worker(&outbox).send_now(api.post("/200")).await.unwrap();
    for (query, expected) in [("SELECT min(sync) FROM marks", 2), ("PRAGMA synchronous", 0)] {
        let found: i64 = sqlx::query_scalar(query).fetch_one(&pool).await.unwrap();
        assert_eq!(found, expected, "{query}");
    }
}
