//! Corrects the times of waiting reports after the host's clock was set.

use std::{fs, sync::LazyLock};

use jiff::Timestamp;
use roofwatch_proto::{secret, v1};
use rustix::time::{ClockId, clock_gettime};

/// Less than this is the time between reading the two clocks.
const LEAST_STEP_MS: i64 = 1000;

static BOOT: LazyLock<u64> = LazyLock::new(|| {
    fs::read("/proc/sys/kernel/random/boot_id")
        .map_or_else(|_| secret::random_id(), |id| secret::short_digest(&id))
});

/// This boot, and when it began by what the clock says now.
#[derive(Clone, Copy)]
pub struct Boot {
    pub id: u64,
    pub time_ms: i64,
}

impl Boot {
    pub fn now() -> Self {
        let uptime = clock_gettime(ClockId::Boottime);
        let uptime_ms = uptime.tv_sec * 1000 + uptime.tv_nsec / 1_000_000;
        Self { id: *BOOT, time_ms: Timestamp::now().as_millisecond() - uptime_ms }
    }

    /// By how much the clock was set forward since the report was taken, as far as can be told.
    pub fn step_since(self, spooled: &v1::Spooled) -> i64 {
        let step = self.time_ms - spooled.boot_time_ms;
        if spooled.boot == self.id && step.abs() >= LEAST_STEP_MS { step } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_step_within_this_boot_moves_a_report() {
        let now = Boot { id: 7, time_ms: 1_000_000 };
        let step =
            |boot, boot_time_ms| now.step_since(&v1::Spooled { boot, boot_time_ms, ..Default::default() });
        assert_eq!([step(7, 0), step(7, 999_990), step(8, 0)], [1_000_000, 0, 0]);
    }
}
