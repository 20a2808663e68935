//! `graphile_worker`, tuned, with a job that makes the same POST as a message of the outbox.

use std::ops::Range;
use std::time::Duration;

use graphile_worker::{
    IntoTaskHandlerResult, JobSpec, LocalQueueConfig, TaskHandler, Worker, WorkerContext,
    WorkerUtils,
};
use reqwest_middleware::ClientWithMiddleware;
use serde::{Deserialize, Serialize};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use uuid::Uuid;

use crate::queue::{CONCURRENCY, PAYLOAD};
use crate::{Result, api};

const LOCAL_QUEUE: usize = 500;
const COMPLETION_DELAY: Duration = Duration::from_millis(5);
/// The peer's own default.
const CONNECTIONS: u32 = 20;

pub(crate) fn describe() {
    println!(
        "  The peer is graphile_worker, with a local queue of {LOCAL_QUEUE}, completions \
         batched for {COMPLETION_DELAY:?} and a tuned pool.\n  \
         It deletes finished jobs and keeps no response. The outbox keeps both."
    );
}

/// The settings of the peer's connections.
#[derive(Clone, Copy)]
pub(crate) enum Pool {
    /// sqlx's defaults, as in the pool that the peer makes for itself.
    Default,
    /// No ping before each statement, and no new plan for each call of its SQL functions.
    Tuned,
}

pub(crate) struct Peer {
    worker: Worker,
    utils: WorkerUtils,
}

impl Peer {
    /// Its tables go in the first schema of the URL's search path, as the outbox's do.
    pub(crate) async fn connect(url: &str, settings: Pool) -> Result<Self> {
        let (pool, options) = (PgPoolOptions::new(), url.parse::<PgConnectOptions>()?);
        let (pool, options) = match settings {
            Pool::Default => (pool, options),
            Pool::Tuned => (
                pool.test_before_acquire(false),
                options.options([("plan_cache_mode", "force_generic_plan")]),
            ),
        };
        let pool = pool.max_connections(CONNECTIONS).connect_with(options).await?;
        let schema: String = sqlx::query_scalar("SELECT current_schema()").fetch_one(&pool).await?;
        let options = Worker::options()
            .pg_pool(pool)
            .schema(schema)
            .concurrency(CONCURRENCY)
            .local_queue(LocalQueueConfig::default().with_size(LOCAL_QUEUE))
            .complete_job_batch_delay(COMPLETION_DELAY)
            .listen_os_shutdown_signals(false)
            .add_extension(api::client()?)
            .define_job::<Post>();
        let worker = options.init().await?;
        Ok(Self { utils: worker.create_utils(), worker })
    }

    pub(crate) async fn enqueue(&self, url: &str, n: usize) -> Result<()> {
        self.utils.add_job(Post::new(url, n), JobSpec::default()).await?;
        Ok(())
    }

    pub(crate) async fn enqueue_all(&self, url: &str, numbers: Range<usize>) -> Result<()> {
        let spec = JobSpec::default();
        self.utils.add_jobs(&Vec::from_iter(numbers.map(|n| (Post::new(url, n), &spec)))).await?;
        Ok(())
    }

    /// It can be called only once, since a worker of the peer's stays shut down.
    pub(crate) async fn work_until(&self, done: impl Future<Output = Result<()>>) -> Result<()> {
        let stop = async { done.await.map(|()| self.worker.request_shutdown()) };
        tokio::try_join!(async { Ok(self.worker.run().await?) }, stop).map(drop)
    }

    pub(crate) async fn is_drained(&self) -> Result<bool> {
        let query = sqlx::query_scalar("SELECT NOT EXISTS (SELECT FROM jobs)");
        Ok(query.fetch_one(self.worker.pg_pool()).await?)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Post {
    url: String,
    entity: String,
    key: String,
    body: String,
}

impl Post {
    fn new(url: &str, n: usize) -> Self {
        let (entity, key) = (format!("lead-{n}"), Uuid::new_v4().to_string());
        Self { url: url.into(), entity, key, body: PAYLOAD.into() }
    }

    async fn send(self, context: WorkerContext) -> Result<()> {
        let client = context.get_ext::<ClientWithMiddleware>().ok_or("the worker has no client")?;
        let request = client.post(self.url).header("idempotency-key", self.key).body(self.body);
        // A connection is used again only if its response was read.
        request.send().await?.error_for_status()?.bytes().await?;
        Ok(())
    }
}

impl TaskHandler for Post {
    const IDENTIFIER: &'static str = "post";

    async fn run(self, context: WorkerContext) -> impl IntoTaskHandlerResult {
        self.send(context).await
    }
}
