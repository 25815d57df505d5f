//! Files that users name.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};

const LARGEST_FILE: u64 = 4 << 30;

/// The text of a file, or of stdin for `-`.
pub fn read_text(path: &Path) -> Result<String> {
    let (mut bytes, too_large) = (Vec::new(), format!("{} is larger than 4 GiB; split it", path.display()));
    ensure!(!path.metadata().is_ok_and(|about| about.len() > LARGEST_FILE), too_large);
    let read = match path.to_str() {
        Some("-") => io::stdin().take(LARGEST_FILE + 1).read_to_end(&mut bytes),
        _ => File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)),
    };
    ensure!(
        read.with_context(|| format!("cannot read {}", path.display()))? as u64 <= LARGEST_FILE,
        too_large
    );
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        !malformed,
        "{} is not UTF-8 text; save it as UTF-8, and unpack it if it is compressed",
        path.display()
    );
    Ok(text.into_owned())
}
