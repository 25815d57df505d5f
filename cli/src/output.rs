//! Results go to stdout, as text or as one JSON document.

use std::io::{self, Write};

use serde::Serialize;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print one JSON document, in base units
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn print<T: Serialize>(self, result: &T, as_text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string_pretty(result)? } else { as_text(result) };
        print(&text)
    }
}

pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout().lock(), "{}", text.trim_end())?)
}

/// A reader such as `head` has seen enough, which is no failure.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
