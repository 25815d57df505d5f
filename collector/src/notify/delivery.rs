//! The loop that serves one receiver: retries, repeats and heartbeats.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::{error, info, warn};

use super::{
    Outbox, alertmanager,
    endpoint::{Endpoint, Kind},
};

#[derive(Debug, Clone, Copy)]
pub struct Pace {
    pub poll: Duration,
    pub timeout: Duration,
    pub first_retry: Duration,
    pub longest_retry: Duration,
    /// Between heartbeats, and between repeats to an Alertmanager.
    pub repeat: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            poll: Duration::from_millis(500),
            timeout: Duration::from_secs(10),
            first_retry: Duration::from_secs(1),
            longest_retry: Duration::from_secs(60),
            repeat: Duration::from_secs(60),
        }
    }
}

const ROWS_AT_ONCE: usize = 64;
/// A message that the receiver calls malformed is tried this often, then gives way to the next.
const HOPELESS_TRIES: u32 = 5;
/// A wrong `Retry-After` must not end delivery for good.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(15 * 60);
/// A resolution is repeated for this many intervals, for an Alertmanager that missed it.
const RESOLUTION_REPEATS: u32 = 15;

struct Courier<O> {
    endpoint: Endpoint,
    pace: Pace,
    outbox: Arc<O>,
    /// Of the oldest row, by a receiver that called it malformed.
    refusals: u32,
}

/// Why a round stopped, and the pause that the receiver asked for.
struct Setback(String, Option<Duration>);

impl From<super::Failure> for Setback {
    fn from(failure: super::Failure) -> Self {
        Self(failure.to_string(), failure.retry_after)
    }
}

fn unreadable(error: impl std::fmt::Display) -> Setback {
    Setback(format!("cannot use the outbox: {error}"), None)
}

pub async fn serve(endpoint: Endpoint, pace: Pace, outbox: Arc<impl Outbox>) {
    let mut courier = Courier { endpoint, pace, outbox, refusals: 0 };
    let (mut failures, mut next_repeat) = (0, Instant::now());
    loop {
        let mut round = courier.drain().await;
        if round.is_ok() && Instant::now() >= next_repeat {
            round = courier.repeat().await.inspect(|()| next_repeat = Instant::now() + pace.repeat);
        }
        let Err(Setback(why, asked)) = round else {
            if std::mem::take(&mut failures) > 0 {
                info!("{} works again", courier.endpoint.name);
            }
            sleep(pace.poll).await;
            continue;
        };
        let pause = pace.retry_delay(failures).max(asked.unwrap_or_default().min(LONGEST_ASKED_PAUSE));
        failures = failures.saturating_add(1);
        if failures.is_power_of_two() {
            warn!("{}: {why}; trying again in {pause:.0?}", courier.endpoint.name);
        }
        sleep(pause).await;
    }
}

impl Pace {
    /// Between half and all of a ceiling that doubles, so that retries never fall into step.
    fn retry_delay(&self, failures: u32) -> Duration {
        let ceiling = self.first_retry.saturating_mul(1 << failures.min(20)).min(self.longest_retry);
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

impl<O: Outbox> Courier<O> {
    /// Stops at the first failure, so that a resolution never overtakes its alert.
    async fn drain(&mut self) -> Result<(), Setback> {
        if self.endpoint.kind == Kind::Heartbeat {
            return Ok(());
        }
        for (row, notification) in
            self.outbox.pending(&self.endpoint.name, ROWS_AT_ONCE).await.map_err(unreadable)?
        {
            if let Err(failure) = super::send(&self.endpoint, &notification, self.pace).await {
                self.refusals += u32::from(failure.hopeless);
                if self.refusals < HOPELESS_TRIES {
                    return Err(failure.into());
                }
                error!("{}: {failure}; giving up on {}", self.endpoint.name, notification.key);
            }
            self.refusals = 0;
            self.outbox.remove(row).await.map_err(unreadable)?;
        }
        Ok(())
    }

    /// A heartbeat also reads the store first: a collector that cannot is as good as dead.
    async fn repeat(&self) -> Result<(), Setback> {
        if self.endpoint.kind == Kind::Webhook {
            return Ok(());
        }
        let now = Timestamp::now();
        let mut alerts =
            self.outbox.announced(now - self.pace.repeat * RESOLUTION_REPEATS).await.map_err(unreadable)?;
        if self.endpoint.kind == Kind::Heartbeat {
            return Ok(self.endpoint.request(None, self.pace.timeout).await?);
        }
        alerts.retain(|alert| alert.announced.is_some() && (!alert.silenced || alert.resolved.is_some()));
        for batch in alerts.chunks(ROWS_AT_ONCE) {
            let body = alertmanager::body(batch, now, self.pace.repeat);
            self.endpoint.request(Some(&body), self.pace.timeout).await?;
        }
        Ok(())
    }
}
