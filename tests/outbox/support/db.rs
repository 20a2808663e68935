use reqwest_resilience::outbox::Outbox;
use sqlx::{AssertSqlSafe, Connection, Executor};
use tempfile::TempDir;

/// An empty database of one test's own.
pub(crate) struct Db {
    pub(crate) url: String,
    /// `None` on PostgreSQL.
    pub(crate) dir: Option<TempDir>,
    #[cfg(feature = "outbox-postgres")]
    _server: Option<tokio::sync::SemaphorePermit<'static>>,
}

impl Db {
    pub(crate) fn sqlite() -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            url: format!("sqlite://{}/outbox.db?mode=rwc", dir.path().display()),
            dir: Some(dir),
            #[cfg(feature = "outbox-postgres")]
            _server: None,
        }
    }

    pub(crate) fn is_sqlite(&self) -> bool {
        self.dir.is_some()
    }

    pub(crate) async fn open(&self) -> Outbox {
        Outbox::connect(&self.url).await.unwrap()
    }

    /// Runs SQL behind the outbox's back.
    pub(crate) async fn execute(&self, sql: &str) {
        #[cfg(feature = "outbox-postgres")]
        if !self.is_sqlite() {
            return execute::<sqlx::PgConnection>(&self.url, sql).await;
        }
        execute::<sqlx::SqliteConnection>(&self.url, sql).await;
    }

    pub(crate) async fn update(&self, id: impl Into<i64>, assignments: &str) {
        let id = id.into();
        self.execute(&format!("UPDATE resilience_outbox SET {assignments} WHERE id = {id}")).await;
    }
}

#[cfg(feature = "outbox-postgres")]
impl Db {
    /// The tests that may use the server at once.
    const SHARES: u32 = 8;

    pub(crate) async fn postgres() -> Self {
        Self::with_shares(1).await
    }

    /// For a test that restarts the server.
    pub(crate) async fn postgres_alone() -> Self {
        Self::with_shares(Self::SHARES).await
    }

    async fn with_shares(shares: u32) -> Self {
        static SERVER: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(Db::SHARES as _);
        let server = SERVER.acquire_many(shares).await.unwrap();
        let admin = std::env::var("OUTBOX_POSTGRES_URL").expect("run this under .ci/postgres");
        let name = format!("test_{}", rand::random::<u64>());
        execute::<sqlx::PgConnection>(&admin, &format!("CREATE DATABASE {name}")).await;
        let mut url = reqwest::Url::parse(&admin).unwrap();
        url.set_path(&name);
        Self { url: url.into(), dir: None, _server: Some(server) }
    }
}

async fn execute<C: Connection>(url: &str, sql: &str)
where
    for<'c> &'c mut C: Executor<'c>,
{
    let mut connection = C::connect(url).await.unwrap();
    connection.execute(sqlx::raw_sql(AssertSqlSafe(sql))).await.unwrap();
    connection.close().await.unwrap();
}
