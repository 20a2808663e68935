//! Finding how many calls a server can take at once.
//!
//! Slow answers and failures are signs of overload, but no proof. An API has quick and slow calls,
//! their mix changes, and other clients use it too. A limit that believed every sign would throttle
//! a healthy API. So each cut is an experiment:
//!
//! 1. The limit grows while its slots are in use and answers are as quick as usual.
//! 2. Attempts are judged in *rounds*, of about one for each slot. A round that is much slower than
//!    usual, or loses more attempts, cuts the limit.
//! 3. If the rounds after the cuts are better, the load was the cause. The limit grows again,
//!    slowly near the level at which the trouble began.
//! 4. If they are no better, the load was not the cause. Their results become the new "usual", and
//!    the cuts are undone.
//!
//! Latency is averaged on a log scale, so that a few very slow calls do not decide a round.

use std::time::Duration;

/// Few servers are overloaded by this many calls, and doubling soon reaches any higher limit.
const START: f64 = 20.0;
/// Two cuts halve the limit, which is enough to show whether the load was the cause.
const CUT_TO: f64 = 0.7;
/// A round of fewer attempts would be decided by chance.
const MIN_ROUND: u32 = 20;
/// Differences in latency below this are noise.
const MIN_LATENCY: Duration = Duration::from_millis(5);
/// A round may lose this share of its attempts more than usual.
const TOLERATED_LOSS: f64 = 0.05;
/// A loss above this share is never accepted as usual.
const MAX_USUAL_LOSS: f64 = 0.5;

/// What an attempt says about the server's load.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sample {
    /// `allowed` is the longest time that the attempt's timeouts allowed.
    Served {
        latency: Duration,
        allowed: Duration,
    },
    Overload,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundEntry {
    /// The round that the attempt is part of, if any.
    round: Option<u64>,
    /// At least half of the slots were in use.
    was_busy: bool,
    max: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct AdaptiveLimit {
    limit: f64,
    /// The limit at which the server was last found to be overloaded.
    ceiling: Option<f64>,
    usual: Option<RoundStats>,
    experiment: Option<Experiment>,
    round: Round,
}

/// How a round went. Latencies are natural logs of seconds, and `loss` is the share of overloads.
#[derive(Clone, Copy, Debug, Default)]
struct RoundStats {
    latency: f64,
    slowest: f64,
    loss: f64,
}

#[derive(Clone, Copy, Debug)]
struct Experiment {
    limit_before: f64,
    stats_before: RoundStats,
    /// Lost attempts started the experiment, and not latency.
    is_about_loss: bool,
    cuts: u32,
}

#[derive(Clone, Debug, Default)]
struct Round {
    number: u64,
    size: u32,
    started: u32,
    ended: u32,
    /// The most attempts that were in flight at once.
    peak: u32,
    lost: f64,
    served: f64,
    /// Sums of logs, over the served attempts.
    latency: f64,
    latency_squared: f64,
    allowed: f64,
    slowest: Option<f64>,
}

impl Default for AdaptiveLimit {
    fn default() -> Self {
        Self { limit: START, ceiling: None, usual: None, experiment: None, round: Round::default() }
    }
}

impl AdaptiveLimit {
    pub(crate) fn fork(&self) -> Self {
        Self { round: Round::default(), ..self.clone() }
    }

    pub(crate) fn has_learned(&self) -> bool {
        self.limit != START
    }

    pub(crate) fn limit(&self, max: u32) -> u32 {
        (self.limit as u32).min(max)
    }

    /// Whether nothing has slowed its growth yet.
    pub(crate) fn is_growing(&self, max: u32) -> bool {
        self.ceiling.is_none() && self.limit(max) < max
    }

    /// Records the start of an attempt. `in_flight` includes it. The caller must later call
    /// [`Self::end`].
    pub(crate) fn start(&mut self, in_flight: u32, max: u32) -> RoundEntry {
        let (limit, round) = (self.limit(max), &mut self.round);
        if round.started == 0 {
            round.size = limit.max(MIN_ROUND);
        }
        let is_in_round = round.started < round.size;
        let was_busy = in_flight >= limit.div_ceil(2);
        round.started += u32::from(is_in_round);
        round.peak = round.peak.max(in_flight);
        RoundEntry { round: is_in_round.then_some(round.number), was_busy, max }
    }

    pub(crate) fn end(&mut self, entry: RoundEntry, sample: Option<Sample>) {
        if let Some(Sample::Served { latency, allowed }) = sample
            && entry.was_busy
            && self.experiment.is_none()
        {
            self.limit += self.growth(log(latency), log(allowed));
        }
        self.limit = self.limit.min(entry.max.into());
        if entry.round == Some(self.round.number) {
            self.round.add(sample);
            // A round ends without its slowest tenth, which may be uploads that last for hours.
            if self.round.ended * 10 >= self.round.size * 9 {
                self.judge_round();
                self.round = Round { number: self.round.number + 1, ..Round::default() };
            }
        }
    }

    /// How much one success raises the limit. A value of 1 doubles the limit in a round trip, and
    /// `1 / limit` adds one slot in a round trip.
    fn growth(&self, latency: f64, allowed: f64) -> f64 {
        // An API may have quick and slow calls, so an answer counts as slow only if it is also
        // slower than the slowest of a usual round.
        let is_slow = |usual: RoundStats| {
            latency > usual.tolerated(allowed).max(usual.slowest + 1.25_f64.ln())
        };
        let least = self.limit.recip();
        match self.ceiling {
            _ if self.usual.is_some_and(is_slow) => least,
            Some(ceiling) => ((self.limit - ceiling).abs() * least / 2.0).clamp(least, 1.0),
            None => 1.0,
        }
    }

    fn judge_round(&mut self) {
        let round = &self.round;
        let Some(stats) = round.stats(self.usual) else { return };
        let usual = self.usual.unwrap_or(RoundStats { loss: 0.0, ..stats });
        // A small round can differ from the usual by chance.
        let loss_by_chance = 3.0 * (usual.loss.max(0.01) / (round.lost + round.served)).sqrt();
        let is_lossy = stats.loss > usual.loss + TOLERATED_LOSS + loss_by_chance;
        let is_slow = round.served > 0.0
            && stats.latency
                > usual.tolerated(round.allowed / round.served) + 2.0 * round.standard_error();
        // A few calls at a time do not overload a server.
        let in_use = self.limit.min(round.peak.into());
        let is_light = in_use < self.limit.min(START).floor() / 2.0;
        if round.served > 0.0 {
            let is_after_cut = self.experiment.is_some();
            self.usual = Some(usual.towards(stats, is_light, is_after_cut));
        }
        if is_light || !(is_lossy || is_slow) {
            self.experiment = None;
            return;
        }
        let experiment = self.experiment.get_or_insert(Experiment {
            limit_before: self.limit,
            stats_before: stats,
            is_about_loss: is_lossy,
            cuts: 0,
        });
        if experiment.has_failed(stats) {
            self.limit = experiment.limit_before;
            self.ceiling = None;
            self.usual = Some(stats);
            self.experiment = None;
        } else if in_use >= 2.0 {
            experiment.cuts += 1;
            self.ceiling = Some(in_use);
            self.limit = in_use * CUT_TO;
        } else {
            // There is nothing left to cut, so only growth can tell more.
            let loss = stats.loss.min(MAX_USUAL_LOSS);
            self.usual = self.usual.map(|_| RoundStats { loss, ..stats });
            self.experiment = None;
        }
    }
}

impl Experiment {
    /// Whether the cuts have not helped. `stats` is from the latest round.
    fn has_failed(&self, stats: RoundStats) -> bool {
        let before = self.stats_before;
        let has_helped = if self.is_about_loss {
            stats.loss < before.loss * 0.75
        } else {
            // Under overload, latency falls as much as the limit does. Half of that is enough.
            stats.latency < before.latency + f64::from(self.cuts) * CUT_TO.ln() / 2.0
        };
        self.cuts >= 2 && !has_helped && stats.loss <= MAX_USUAL_LOSS
    }
}

impl RoundStats {
    /// The highest latency that is no sign of overload. It is 8 times the usual latency, or a
    /// quarter of the timeout (`allowed`) if that is less, but at least twice the usual latency.
    fn tolerated(self, allowed: f64) -> f64 {
        (allowed - 4_f64.ln()).clamp(self.latency + 2_f64.ln(), self.latency + 8_f64.ln())
    }

    /// Moves the baseline an eighth of the way to `new`. It gets worse only under light load, since
    /// otherwise the load may be the cause. The loss may also rise after a cut, since the losses
    /// that remain are more likely the server's own.
    fn towards(self, new: Self, is_light: bool, is_after_cut: bool) -> Self {
        let step = |old: f64, new: f64, is_trusted: bool| {
            if new < old || is_trusted { old + (new - old) / 8.0 } else { old }
        };
        Self {
            latency: step(self.latency, new.latency, is_light),
            slowest: step(self.slowest, new.slowest, is_light),
            loss: step(self.loss, new.loss.min(MAX_USUAL_LOSS), is_light || is_after_cut),
        }
    }
}

impl Round {
    fn add(&mut self, sample: Option<Sample>) {
        self.ended += 1;
        match sample {
            Some(Sample::Served { latency, allowed }) => {
                let latency = log(latency);
                self.served += 1.0;
                self.latency += latency;
                self.latency_squared += latency * latency;
                self.allowed += log(allowed);
                self.slowest = Some(self.slowest.map_or(latency, |slowest| slowest.max(latency)));
            }
            Some(Sample::Overload) => self.lost += 1.0,
            None => {}
        }
    }

    /// `None` if the round has no samples. If no attempt was served, it has the usual latencies.
    fn stats(&self, usual: Option<RoundStats>) -> Option<RoundStats> {
        let samples = self.lost + self.served;
        let loss = (samples > 0.0).then(|| self.lost / samples)?;
        Some(match self.slowest {
            Some(slowest) => RoundStats { latency: self.latency / self.served, slowest, loss },
            None => RoundStats { loss, ..usual.unwrap_or_default() },
        })
    }

    /// How far the mean latency may be off by chance.
    fn standard_error(&self) -> f64 {
        let variance = self.latency_squared / self.served - (self.latency / self.served).powi(2);
        (variance.max(0.0) / self.served).sqrt()
    }
}

fn log(time: Duration) -> f64 {
    time.max(MIN_LATENCY).as_secs_f64().ln()
}

#[cfg(test)]
mod tests;
