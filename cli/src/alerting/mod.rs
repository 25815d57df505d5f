//! Commands that judge measurements and handle alerts.

mod detect;
mod listing;
mod receivers;
mod series_file;
mod spelling;

use std::{
    fs, io,
    io::Read,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, bail};
pub use receivers::ReceiverArgs;
use roofwatch_detect::Settings;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replay a file of series through the collector's detectors
    Detect(detect::Args),
    /// Send a test notification to each receiver
    NotifyTest(receivers::TestArgs),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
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

/// The text of a file, or of stdin for `-`.
fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => io::stdin().read_to_end(&mut bytes),
        _ => fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        bail!("{} is not UTF-8 text; save it as UTF-8, and unpack it if it is compressed", path.display());
    }
    Ok(text.into_owned())
}
