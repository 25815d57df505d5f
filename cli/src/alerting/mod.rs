//! Commands that judge measurements and handle alerts.

mod alerts;
mod compare;
mod detect;
mod listing;
mod orders;
mod receivers;
mod series_file;
mod sides;
mod spelling;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
pub use receivers::ReceiverArgs;
use roofwatch_detect::Settings;

use crate::input::read_text;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the alerts that fire or have lately ended
    Alerts(alerts::Args),
    /// Make a drop the new baseline, for some hosts or for all with some fact
    Accept(orders::Selection),
    /// Keep matching alerts from notifying for a while
    Silence(orders::SilenceArgs),
    /// Compare two hosts, times, groups or saved measurements
    Compare(compare::Args),
    /// Replay a file of series through the collector's detectors
    Detect(detect::Args),
    /// Send a test notification to each receiver
    NotifyTest(receivers::TestArgs),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Alerts(args) => alerts::run(args)?,
            Self::Accept(selection) => orders::accept(selection)?,
            Self::Silence(args) => orders::silence(args)?,
            Self::Compare(args) => return compare::run(args),
            Self::Detect(args) => detect::run(args)?,
            Self::NotifyTest(args) => return receivers::test(args),
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args, Clone, Default)]
pub struct SettingsFile {
    /// Thresholds for the detectors, as TOML; see docs/alerts.md
    #[arg(long = "detection", value_name = "FILE", env = "ROOFWATCH_DETECTION")]
    detection: Option<PathBuf>,
}

impl SettingsFile {
    pub fn load(&self) -> anyhow::Result<Settings> {
        let Some(path) = &self.detection else { return Ok(Settings::default()) };
        Settings::parse(&read_text(path)?).with_context(|| path.display().to_string())
    }
}
