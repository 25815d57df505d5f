//! Top-down analysis: each [`Cpu`] is a table of events and formulas, and one evaluator serves them all.

mod analysis;
mod cpu;
mod event_name;
mod formula;
mod recording;
mod row;

pub use analysis::{Analysis, Bottleneck, analyse};
pub use cpu::{Cpu, Event, UnknownCpu};
pub use recording::{BadRecording, Recording};
