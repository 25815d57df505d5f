//! Detectors and the naming of causes, with no I/O and no clock.
//!
//! A [`series`] judges one metric against its own past, and a [`host`] turns what its series,
//! cores and facts show into symptoms. The [`Engine`] adds what only the fleet shows (peers,
//! rollouts, silence), and groups symptoms into incidents, each of which is one alert.

mod book;
mod catalogue;
mod cause;
mod class;
pub mod compare;
mod conditions;
mod cores;
mod engine;
mod fact_log;
mod grouping;
mod host;
mod incident;
mod integrity;
mod inventory;
mod levels;
mod matcher;
mod orders;
mod replay;
mod rollout;
mod scale;
mod series;
mod settings;
mod state;
mod streak;
mod symptom;
mod wording;

pub use engine::Engine;
pub use matcher::{BadMatcher, Matcher};
pub use orders::OrderError;
pub use replay::{Row, SeriesTable};
pub use settings::{Settings, SettingsError};
pub use state::{Blob, Changes, StateError};
pub use wording::fact_value;

/// The store's number for a host. It outlives a change of name.
pub type HostId = u64;

/// Iterates in the order of insertion, so that the same reports give the same alerts.
type Map<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;
