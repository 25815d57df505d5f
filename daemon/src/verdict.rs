//! The collector's last word on this host, kept in a file so that a health check needs no network.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use jiff::Timestamp;
use roofwatch_model::alert::HostStatus;
use serde::{Deserialize, Serialize};

pub const FILE: &str = "verdict.json";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub time: Timestamp,
    /// The daemon's time between reports, after each of which it asks again.
    pub interval: Duration,
    pub status: HostStatus,
}

impl Verdict {
    /// It holds no secret, and a health check runs as another user. A power cut may lose it.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let draft = path.with_added_extension("draft");
        fs::write(&draft, serde_json::to_vec(self)?)?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o644))?;
        fs::rename(draft, path)
    }

    pub fn load(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_reader(io::BufReader::new(fs::File::open(path)?))?)
    }
}
