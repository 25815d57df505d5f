//! The secret by which the collector knows this host, and the signs that its folder was copied.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use jiff::{SignedDuration, Timestamp};
use roofwatch_proto::secret::{self, Pin, Token};
use serde::{Deserialize, Serialize};

use super::Config;

const RENEW_AFTER: SignedDuration = SignedDuration::from_hours(30 * 24);
const MOST_MARKS: usize = 32;

/// Later releases may add fields, each with a default.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    /// The daemon makes it up and saves it before it is sent, so a crash while joining loses nothing.
    pub secret: String,
    /// Set from the start of a renewal until the collector has confirmed it.
    pub next_secret: Option<String>,
    issued: Timestamp,
    authority: Option<String>,
    pub name: String,
    pub marks: Vec<u64>,
    /// The data folder's inode and time of birth, which no copy keeps.
    folder: (u64, u64),
    #[serde(skip)]
    path: PathBuf,
    #[serde(skip)]
    saved: Vec<u8>,
}

impl Identity {
    /// Also tells whether the folder held another host's identity, which is then dropped.
    pub fn load(config: &Config, token: Option<&Token>) -> io::Result<(Self, bool)> {
        let folder = fs::metadata(&config.data)?;
        let born = folder.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let mut identity = Self {
            secret: secret::new_secret(),
            next_secret: None,
            issued: Timestamp::now(),
            authority: token.map(|token| token.pin.to_string()),
            name: config.name.clone(),
            marks: hardware_marks(&config.root),
            folder: (folder.ino(), born.map_or(0, |born| born.as_nanos() as u64)),
            path: config.data.join("identity.json"),
            saved: Vec::new(),
        };
        let bytes = match fs::read(&identity.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((identity, false)),
            other => other?,
        };
        let Ok(stored) = serde_json::from_slice::<Self>(&bytes) else {
            tracing::warn!("{} is damaged, so this host joins anew", identity.path.display());
            return Ok((identity, false));
        };
        let copied = identity.is_other_than(&stored);
        identity.authority = identity.authority.or(stored.authority);
        if !copied {
            (identity.secret, identity.next_secret) = (stored.secret, stored.next_secret);
            (identity.issued, identity.saved) = (stored.issued, bytes);
        }
        Ok((identity, copied))
    }

    /// A new name alone is a renaming, and a new folder alone a move.
    fn is_other_than(&self, stored: &Self) -> bool {
        let comparable = !self.marks.is_empty() && !stored.marks.is_empty();
        let other_hardware = comparable && !self.marks.iter().any(|mark| stored.marks.contains(mark));
        other_hardware || (self.folder != stored.folder && self.name != stored.name)
    }

    pub fn pin(&self) -> Option<Pin> {
        self.authority.as_ref()?.parse().ok()
    }

    pub fn save(&mut self) -> io::Result<()> {
        let bytes = serde_json::to_vec(self)?;
        if bytes != self.saved {
            secret::write_private(&self.path, &bytes)?;
            self.saved = bytes;
        }
        Ok(())
    }

    /// Whether a new secret now waits to be sent. One that cannot be saved is never used.
    pub fn begin_renewal(&mut self) -> bool {
        if self.next_secret.is_none() && Timestamp::now().duration_since(self.issued).abs() > RENEW_AFTER {
            self.next_secret = Some(secret::new_secret());
            if self.save().is_err() {
                self.next_secret = None;
            }
        }
        self.next_secret.is_some()
    }

    pub fn replace_secret(&mut self, secret: String) {
        (self.secret, self.next_secret, self.issued) = (secret, None, Timestamp::now());
    }
}

/// Digests of the firmware's UUID and of the built-in addresses of real network cards. The machine
/// id is not among them, since copies of an image share it.
fn hardware_marks(root: &Path) -> Vec<u64> {
    let is_built_in = |card: &PathBuf| {
        card.join("device").exists()
            && fs::read(card.join("addr_assign_type")).is_ok_and(|kind| kind == b"0\n")
    };
    let cards =
        fs::read_dir(root.join("sys/class/net")).into_iter().flatten().flatten().map(|card| card.path());
    let mut files: Vec<_> = cards.filter(is_built_in).map(|card| card.join("address")).collect();
    files.sort();
    files.insert(0, root.join("sys/class/dmi/id/product_uuid"));
    let marks = files.iter().filter_map(|file| fs::read(file).ok()).map(|text| secret::short_digest(&text));
    marks.take(MOST_MARKS).collect()
}
