//! Tokens, digests, and the files that hold secrets.

use std::{
    fmt, fs,
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    str::FromStr,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ring::{
    digest::SHA256,
    rand::{SecureRandom, SystemRandom},
};

const PREFIX: &str = "rw1";
/// An uncompressed P-256 point.
const KEY_BYTES: usize = 65;

pub type Digest = [u8; 32];

pub fn digest(bytes: &[u8]) -> Digest {
    ring::digest::digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// Names content; it is too short to guard a secret.
pub fn short_digest(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*digest(bytes).first_chunk().expect("a digest has more than 8 bytes"))
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives random numbers");
    bytes
}

/// From the kernel, so that it differs between copies of one disk.
pub fn random_id() -> u64 {
    u64::from_le_bytes(random())
}

pub fn new_secret() -> String {
    URL_SAFE_NO_PAD.encode(random::<24>())
}

/// The public key of a collector's certificate authority.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pin(pub Vec<u8>);

/// A secret together with the authority to which it may be shown.
#[derive(Clone)]
pub struct Token {
    pub pin: Pin,
    pub secret: String,
}

#[derive(Debug, thiserror::Error)]
#[error("that is not a roofwatch token; copy the whole line, which starts with `{PREFIX}.`")]
pub struct BadToken;

impl FromStr for Pin {
    type Err = BadToken;

    fn from_str(text: &str) -> Result<Self, BadToken> {
        URL_SAFE_NO_PAD.decode(text).ok().filter(|key| key.len() == KEY_BYTES).map(Self).ok_or(BadToken)
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&URL_SAFE_NO_PAD.encode(&self.0))
    }
}

impl FromStr for Token {
    type Err = BadToken;

    fn from_str(text: &str) -> Result<Self, BadToken> {
        match text.trim_start_matches('\u{feff}').trim().split('.').collect::<Vec<_>>()[..] {
            [PREFIX, pin, secret] if !secret.is_empty() && URL_SAFE_NO_PAD.decode(secret).is_ok() => {
                Ok(Self { pin: pin.parse()?, secret: secret.to_owned() })
            }
            _ => Err(BadToken),
        }
    }
}

impl Token {
    /// There is no `Display` and no `Debug`, so that no log line shows a token by accident.
    pub fn reveal(&self) -> String {
        format!("{PREFIX}.{}.{}", self.pin, self.secret)
    }
}

/// Makes a folder that only its owner can enter, unless it is there.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Options that create a file for its owner alone.
pub fn private_file() -> fs::OpenOptions {
    let mut options = fs::OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

/// Replaces a file in one durable step.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("draft");
    // A draft that a crash left may have been given other permissions since.
    let _ = fs::remove_file(&draft);
    let mut file = private_file().create_new(true).open(&draft)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(&draft, path)?;
    sync_folder_of(path)
}

pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    fs::File::open(folder.unwrap_or(Path::new(".")))?.sync_all()
}
