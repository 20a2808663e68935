//! Shutting the first release out.
//!
//! That release looks at the format only when it polls, and then stops without recording its
//! deliveries in flight. So the upgrade first makes its claims find nothing, then waits for its
//! results, and only then writes the format.

use std::time::Duration;

use tokio::time::sleep;

use super::db::{Statement, one_row};
use super::schema::{self, FORMAT};
use crate::outbox::error::Error;
use crate::outbox::handle::Outbox;

/// With the default deadline of 30 s, a claim that is older belongs to a worker that has died.
const LONGEST_DELIVERY: Duration = Duration::from_secs(35);

const OLD_CLAIMS: &str = "
    SELECT count(*) AS count FROM resilience_outbox
    WHERE status = 'processing' AND sent_under IS DISTINCT FROM lease
        AND lease_until > {now} AND updated_at BETWEEN {now} - $1 AND {now} + $1";

impl Outbox {
    /// Brings a database of the first release to format 2, which that release refuses to use. Call
    /// it once every process has been updated. It does nothing if the format is 2 already.
    ///
    /// Until then both releases can work side by side, but named queues, expiry and pauses fail
    /// with [`NeedsUpgrade`](crate::outbox::ErrorKind::NeedsUpgrade).
    ///
    /// If workers of the first release still run, this stops their claims, and waits up to 35 s for
    /// their deliveries in flight. If it is interrupted, nothing is lost, and it can be called
    /// again.
    pub async fn upgrade(&self) -> Result<(), Error> {
        let mut pool = &*self.pools.writer;
        if schema::check(&mut pool).await? == FORMAT {
            return Ok(());
        }
        schema::until_unlocked(|| self.stop_old_claims()).await?;
        let old_claims = || Statement::new(OLD_CLAIMS).bind(LONGEST_DELIVERY);
        while one_row(&mut pool, old_claims()).await?.get::<u64>("count")? > 0 {
            sleep(Duration::from_millis(100)).await;
        }
        schema::until_unlocked(|| self.write_format()).await
    }

    async fn stop_old_claims(&self) -> Result<(), Error> {
        let mut tx = schema::lock(&*self.pools.writer).await?;
        tx.run_script(self.pools.writer.dialect().fence).await?;
        tx.commit().await
    }

    async fn write_format(&self) -> Result<(), Error> {
        let mut tx = schema::lock(&*self.pools.writer).await?;
        if schema::check(&mut *tx).await? < FORMAT {
            schema::shut_out_first_release(&mut *tx).await?;
        }
        tx.commit().await
    }
}
