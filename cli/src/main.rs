//! The `roofwatch` command: arguments and output.

mod alerting;
mod fleet;
mod local;
mod output;
mod signals;

use std::{io::IsTerminal, process::ExitCode};

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Least level that is logged to stderr: error, warn, info or debug
    #[arg(long, global = true, env = "ROOFWATCH_LOG", default_value = "info", value_name = "LEVEL")]
    #[arg(help_heading = "Logging")]
    log: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Local(local::Command),
    #[command(flatten)]
    Fleet(fleet::Command),
    #[command(flatten)]
    Alerting(alerting::Command),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let colour = std::io::stderr().is_terminal();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(colour)
        .with_target(false)
        .with_max_level(cli.log)
        .init();
    let outcome = match cli.command {
        Command::Local(command) => command.run(),
        Command::Fleet(command) => command.run(),
        Command::Alerting(command) => command.run(),
    };
    outcome.unwrap_or_else(|error| {
        if output::is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        eprintln!("roofwatch: {error:#}");
        ExitCode::from(2)
    })
}
