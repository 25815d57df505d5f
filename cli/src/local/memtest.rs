//! `roofwatch memtest`.

use std::process::ExitCode;

use anyhow::Result;
use bytesize::ByteSize;
use clap::value_parser;
use roofwatch_inspect::{MemoryReport, MemoryTest};
use roofwatch_model::{Unit, format_bytes};
use roofwatch_probes::memtest::PASSES;
use roofwatch_render::table;

use super::progress::with_progress;
use crate::output::Format;

/// `--json` has the rest.
const MOST_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// How much memory to test, such as 256MiB
    #[arg(long, value_name = "SIZE")]
    size: ByteSize,
    /// One pass writes one pattern and verifies it; twelve cover every pattern and its inverse
    #[arg(long, value_name = "N", default_value_t = PASSES as u32, value_parser = value_parser!(u32).range(1..))]
    passes: u32,
    /// [default: one for each allowed core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    threads: Option<u16>,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let test = MemoryTest {
        bytes: args.size.as_u64(),
        passes: args.passes as usize,
        threads: args.threads.map(usize::from),
    };
    let report = with_progress(|progress| roofwatch_inspect::memtest(&test, progress))?;
    let printed = args.format.print(&report, as_text);
    if report.found_a_fault() { Ok(ExitCode::FAILURE) } else { printed.map(|()| ExitCode::SUCCESS) }
}

fn as_text(report: &MemoryReport) -> String {
    let mut text = format!(
        "Tested {}, {}% of this machine's memory. Passes: {}, threads: {}.\nVerified {} in {}, at {}.\n",
        format_bytes(report.bytes),
        Unit::Ratio.format(report.coverage * 100.0),
        report.passes,
        report.threads,
        format_bytes(report.bytes_verified),
        Unit::Seconds.format(report.seconds),
        Unit::BytesPerSecond.format(report.bytes_verified as f64 / report.seconds)
    );
    if let errors @ 1.. = report.corrected_by_ecc.unwrap_or(0) + report.uncorrected_by_ecc.unwrap_or(0) {
        text += &format!(
            "ECC counted {errors} errors meanwhile. DIMMs: {}\n",
            report.dimms_with_ecc_errors.join(", ")
        );
    }
    if report.wrong_words == 0 {
        return text + "No wrong words.";
    }
    let rows = report.errors.iter().take(MOST_SHOWN).map(|error| {
        let (bits, or_unknown) = (&error.failing_bits, |cell: Option<String>| cell.unwrap_or("?".into()));
        vec![
            error.address.clone(),
            or_unknown(error.physical_address.clone()),
            or_unknown(error.node.map(|node| node.to_string())),
            or_unknown((!error.dimms.is_empty()).then(|| error.dimms.join(" or "))),
            error.expected.clone(),
            error.actual.clone(),
            if bits.len() > 4 { format!("{} of 64", bits.len()) } else { format!("{bits:?}") },
            format!("{:?}", error.fault).to_lowercase(),
            format!("{} {}", error.pass, error.pattern),
        ]
    });
    let titles = ["ADDRESS", "PHYSICAL", "NODE", "DIMM", "EXPECTED", "ACTUAL", "BITS", "FAULT", "PASS"];
    format!(
        "{text}Wrong words: {}. Take this machine out of service.\n\n{}",
        report.wrong_words,
        table(&titles, rows)
    )
}
