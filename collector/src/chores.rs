//! What the collector's background threads have in common.

use std::{
    fmt::Display,
    sync::{Condvar, Mutex, PoisonError},
    time::{Duration, Instant},
};

use crate::locked;

#[derive(Default)]
pub struct Stop(Mutex<bool>, Condvar);

impl Stop {
    pub fn raise(&self) {
        *locked(&self.0) = true;
        self.1.notify_all();
    }

    /// Rests for a while, and tells whether it is time to stop.
    pub fn wait(&self, rest: Duration) -> bool {
        let waited = self.1.wait_timeout_while(locked(&self.0), rest, |raised| !*raised);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

/// Logs a failure that repeats at most once a minute.
pub struct Complaint {
    about: &'static str,
    logged: Option<Instant>,
}

impl Complaint {
    pub fn new(about: &'static str) -> Self {
        Self { about, logged: None }
    }

    pub fn note<T>(&mut self, outcome: Result<T, impl Display>) -> Option<T> {
        if let Err(error) = &outcome
            && self.logged.is_none_or(|logged| logged.elapsed() > Duration::from_secs(60))
        {
            tracing::warn!("{}: {error}", self.about);
            self.logged = Some(Instant::now());
        }
        outcome.ok()
    }
}
