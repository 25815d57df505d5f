//! The pause switch: a file in the data folder, empty or holding the time at which probes go on.

use std::{fs, io, path::Path};

use jiff::Timestamp;

const FILE: &str = "paused";

pub fn pause(data: &Path, until: Option<Timestamp>) -> io::Result<()> {
    fs::write(data.join(FILE), until.map(|time| time.to_string()).unwrap_or_default())
}

pub fn resume(data: &Path) -> io::Result<()> {
    let switch = data.join(FILE);
    if switch.try_exists()? { fs::remove_file(switch) } else { Ok(()) }
}

/// A switch that cannot be read or understood still pauses.
pub fn is_paused(data: &Path, now: Timestamp) -> bool {
    let until =
        fs::read_to_string(data.join(FILE)).ok().and_then(|text| text.trim().parse::<Timestamp>().ok());
    data.join(FILE).exists() && until.is_none_or(|until| now < until)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_ends_by_itself_or_on_resume() {
        let (data, at) = (tempfile::tempdir().unwrap(), |second| Timestamp::from_second(second).unwrap());
        pause(data.path(), Some(at(100))).unwrap();
        assert!(is_paused(data.path(), at(99)) && !is_paused(data.path(), at(100)));
        pause(data.path(), None).unwrap();
        assert!(is_paused(data.path(), at(100)));
        resume(data.path()).unwrap();
        assert!(!is_paused(data.path(), at(0)));
    }
}
