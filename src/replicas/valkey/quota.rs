//! Leasing units from a token bucket in the store.
//!
//! A *lease* is a number of units that one replica may use from a given time. The bucket may go
//! into debt. A lease then starts in the future, when the debt before it is paid. So busy replicas
//! alternate, and each knows when it may send without asking again.

use std::time::Duration;

use tokio::time::Instant;

use super::group::Lane;
use super::node::RESPONSE_TIMEOUT;
use super::script::QUOTA;
use super::{Store, StoreError, StoreKey};
use crate::util::jitter;
use crate::util::time::{scale, seconds};

/// A lease holds at most the free units and those that arrive in this time, so that one busy
/// replica never keeps the others waiting for long.
pub(crate) const SLICE: Duration = Duration::from_millis(25);
/// No lease is given while the debt takes longer than this to pay. So every busy replica asks at
/// least this often, and learns of a pause.
pub(crate) const HORIZON: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BucketRate {
    pub(crate) per_second: f64,
    pub(crate) burst: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LeaseRequest {
    pub(crate) bucket: BucketRate,
    pub(crate) order: Option<Order>,
    /// Units to charge, or to give back if negative.
    pub(crate) correction: f64,
    /// The store raises the debt to at least this, for calls that it missed during an outage.
    pub(crate) least_debt: f64,
    /// Stops all replicas for this long. They start again without a burst.
    pub(crate) pause: Option<Duration>,
    pub(crate) update: Option<RateUpdate>,
    /// When this replica sent its last request that was answered. The bucket refills for no longer
    /// than has passed since, whatever the store's clock says.
    pub(crate) last_request: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Order {
    /// The units of the first call. A lease never has fewer.
    pub(crate) need: u64,
    /// A lease has no more units than this, unless `need` is larger.
    pub(crate) want: u64,
    /// A lease that starts later than this is of no use.
    pub(crate) max_wait: Duration,
}

/// How one replica has changed an adaptive rate since it last got the stored one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RateUpdate {
    pub(crate) from: StoredRate,
    pub(crate) to: f64,
    /// The replica got a 429, and has lowered the rate for that reason.
    pub(crate) is_cut: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct StoredRate {
    pub(crate) per_second: f64,
    /// How many times it has been cut. A change that was made before the last cut is ignored.
    pub(crate) cuts: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LeaseResponse {
    pub(crate) units: u64,
    /// When the lease starts, or would have started.
    pub(crate) wait: Duration,
    /// If there is no lease, when to ask again.
    pub(crate) again: Duration,
    pub(crate) paused_for: Duration,
    /// All units that the bucket has leased, to any replica.
    pub(crate) leased: u64,
    pub(crate) stored_rate: Option<StoredRate>,
}

impl Store {
    pub(crate) async fn lease(
        &self,
        key: &StoreKey,
        request: &LeaseRequest,
    ) -> Result<LeaseResponse, StoreError> {
        let _permit = self.link.group_of(key).enter(Lane::Leasing).await?;
        let millis = |time: Duration| time.as_secs_f64() * 1e3;
        let order = request.order.unwrap_or_default();
        let update = request.update.unwrap_or_default();
        // The jitter keeps the replica that is closest to the store from getting every lease.
        let horizon = scale(HORIZON, 1.0 - jitter::sample() / 5.0);
        let idle = request.last_request.map_or(Duration::MAX, |at| at.elapsed() + RESPONSE_TIMEOUT);
        let arguments = [
            request.bucket.per_second / 1e3,
            request.bucket.burst,
            order.need as f64,
            order.want as f64,
            millis(SLICE),
            millis(horizon),
            millis(order.max_wait),
            request.correction,
            request.least_debt,
            request.pause.map_or(-1.0, millis),
            update.from.per_second,
            update.to,
            f64::from(u8::from(update.is_cut)),
            update.from.cuts as f64,
            millis(idle),
        ];
        let response: [f64; 7] =
            self.link.run(&QUOTA, key.group(), &[&format!("quota:{}", key.0)], &arguments).await?;
        let [units, wait, again, paused_for, leased, learned, cuts] = response;
        let time = |millis: f64| seconds(millis.max(0.0) / 1e3);
        Ok(LeaseResponse {
            // A very large number loses its last digits on the way.
            units: if units > 0.0 { order.need.max(units as u64) } else { 0 },
            wait: time(wait),
            again: time(again),
            paused_for: time(paused_for),
            leased: leased as u64,
            stored_rate: (learned > 0.0)
                .then_some(StoredRate { per_second: learned, cuts: cuts as u64 }),
        })
    }
}
