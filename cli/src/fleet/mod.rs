//! Commands that run or query a collector.

pub mod client;
pub mod collector;
pub mod export;
mod history;
mod hosts;
mod load;
mod manage;
mod roofline;
pub mod span;

use std::process::ExitCode;

pub use client::CollectorArgs;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store the daemons' reports, raise alerts and answer queries
    Collector(collector::Args),
    /// List the hosts that report to a collector
    Hosts(hosts::Args),
    /// Show a host's current roofline
    Roofline(roofline::Args),
    /// Show one metric of a host over time
    History(history::Args),
    /// Print stored values as the CSV that `detect` reads
    Export(export::Args),
    #[command(flatten)]
    Manage(manage::Command),
    /// Load a collector with made-up hosts, to size it
    ///
    /// The hosts stay in the store, so use a collector that is there only for this. If it uses TLS,
    /// give its join token as the token.
    Load(load::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Collector(args) => collector::run(args),
            Self::Hosts(args) => hosts::run(args),
            Self::Roofline(args) => roofline::run(args),
            Self::History(args) => history::run(args),
            Self::Export(args) => export::run(args),
            Self::Load(args) => load::run(args),
            Self::Manage(command) => command.run(),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
