//! Commands that act on this machine.

mod daemon;
mod doctor;
mod measure;
mod memtest;
mod progress;
mod topology;
mod up;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show this machine's roofline and keep watching it: a collector and a daemon, with no set-up
    Up(Box<up::Args>),
    /// Measure this machine once
    Measure(measure::Args),
    /// Test memory for wrong bits; exits 1 if it finds any
    Memtest(memtest::Args),
    /// Show this machine's CPUs, caches and memory nodes
    Topology(topology::Args),
    /// Show what works on this machine, what does not, and the fix
    Doctor(doctor::Args),
    /// Keep measuring this host, and report to a collector
    Daemon(daemon::Args),
    /// Stop this host's daemon from probing; it keeps reporting facts
    Pause(daemon::PauseArgs),
    /// Let this host's daemon probe again
    Resume(daemon::Folder),
    #[command(name = roofwatch_daemon::worker::COMMAND, hide = true)]
    Worker,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Memtest(args) => return memtest::run(args),
            Self::Measure(args) => return measure::run(args),
            Self::Up(args) => up::run(*args),
            Self::Topology(args) => topology::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Daemon(args) => daemon::run(args),
            Self::Pause(args) => daemon::pause(args),
            Self::Resume(folder) => daemon::resume(folder),
            Self::Worker => Ok(roofwatch_daemon::worker::serve()?),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
