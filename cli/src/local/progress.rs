//! Progress on stderr: a bar on a terminal, and elsewhere a line for each step of a long job.

use std::cell::RefCell;

use indicatif::{ProgressBar, ProgressStyle};
use roofwatch_inspect::Progress;

pub fn with_progress<T>(work: impl FnOnce(Progress<'_>) -> T) -> T {
    let style = ProgressStyle::with_template("{bar:32} {percent:>3}% {msg}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let (bar, last_step) = (ProgressBar::new(1000).with_style(style), RefCell::new(String::new()));
    let result = work(&|step, share| {
        if bar.is_hidden() && bar.elapsed().as_secs() > 0 && last_step.replace(step.to_owned()) != step {
            eprintln!("{:>3.0}% {step}", share * 100.0);
        }
        bar.set_position((share * 1000.0) as u64);
        bar.set_message(step.to_owned());
    });
    bar.finish_and_clear();
    result
}
