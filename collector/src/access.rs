//! Who may do what. The secrets live in the store, so that all its collectors share them.

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::{HeaderMap, header::AUTHORIZATION};
use roofwatch_proto::secret::{self, Pin, Token};

use crate::{
    locked,
    store::{Error, Sql, Store, params},
    tls::Authority,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Join,
    Reader,
    Operator,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Join, Self::Reader, Self::Operator];

    pub fn name(self) -> &'static str {
        ["join", "reader", "operator"][self as usize]
    }

    pub fn file(self, data: &Path) -> PathBuf {
        data.join(self.name()).with_extension("token")
    }
}

pub enum Access {
    /// On loopback, whoever can connect may do anything.
    Open,
    Tokens(Tokens),
}

pub struct Tokens {
    data: PathBuf,
    pin: Pin,
    secrets: Mutex<[String; 3]>,
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")
}

/// From basic authentication, which is how a browser shows a token.
pub fn password(headers: &HeaderMap) -> Option<String> {
    let encoded = headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("Basic ")?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    Some(pair.split_once(':')?.1.trim().to_owned())
}

fn stored_secret(sql: &mut dyn Sql, name: &str) -> Result<Vec<u8>, Error> {
    let row = sql.first("SELECT secret FROM secrets WHERE name = $1", params![name])?;
    Ok(row.ok_or_else(|| Error::damaged(format!("the {name} secret is missing")))?.take_blob(0))
}

impl Access {
    pub fn allows(&self, shown: Option<&str>, role: Role) -> bool {
        let Self::Tokens(tokens) = self else { return true };
        // A whole token is as good as its secret, for clients that are not roofwatch.
        let Some(shown) = shown.and_then(|shown| shown.rsplit('.').next()) else { return false };
        // Comparing digests takes a time that says nothing about the secret.
        let shown = secret::digest(shown.as_bytes());
        let is = |role: Role| secret::digest(locked(&tokens.secrets)[role as usize].as_bytes()) == shown;
        is(role) || (role == Role::Reader && is(Role::Operator))
    }

    pub fn tokens(&self) -> Option<&Tokens> {
        if let Self::Tokens(tokens) = self { Some(tokens) } else { None }
    }
}

impl Tokens {
    /// The first collector of a store makes the authority and the tokens.
    pub fn open(store: &Store, data: &Path) -> Result<(Self, Authority), Error> {
        let key = store.write(|sql| {
            let add = "INSERT INTO secrets VALUES ($1, $2) ON CONFLICT DO NOTHING";
            sql.execute(add, params!["authority", &Authority::new_key().map_err(Error::damaged)?[..]])?;
            for role in Role::ALL {
                sql.execute(add, params![role.name(), secret::new_secret().as_bytes()])?;
            }
            stored_secret(sql, "authority")
        })?;
        let authority = Authority::from_key(&key).map_err(Error::damaged)?;
        let tokens = Self { data: data.to_owned(), pin: authority.pin(), secrets: Mutex::default() };
        tokens.refresh(store)?;
        Ok((tokens, authority))
    }

    pub fn get(&self, role: Role) -> Token {
        Token { pin: self.pin.clone(), secret: locked(&self.secrets)[role as usize].clone() }
    }

    /// Takes up what any collector has rotated. The files follow, for the operator to copy from.
    pub fn refresh(&self, store: &Store) -> Result<(), Error> {
        // One at a time, or a slow refresh could bring back a token that was just replaced.
        static REFRESHING: Mutex<()> = Mutex::new(());
        let _turn = locked(&REFRESHING);
        let stored: Vec<_> =
            store.read(|sql| Role::ALL.iter().map(|role| stored_secret(sql, role.name())).collect())?;
        let mut written = Ok(());
        for (role, stored) in Role::ALL.into_iter().zip(stored) {
            let stored = String::from_utf8(stored).map_err(Error::damaged)?;
            if std::mem::replace(&mut locked(&self.secrets)[role as usize], stored.clone()) == stored {
                continue;
            }
            let (path, line) = (role.file(&self.data), self.get(role).reveal() + "\n");
            if !std::fs::read(&path).is_ok_and(|found| found == line.as_bytes()) {
                written =
                    written.and(secret::write_private(&path, line.as_bytes()).map_err(Error::file(&path)));
            }
        }
        written
    }

    pub fn rotate(&self, store: &Store, role: Role) -> Result<(), Error> {
        let replace = "UPDATE secrets SET secret = $2 WHERE name = $1";
        store.write(|sql| sql.execute(replace, params![role.name(), secret::new_secret().as_bytes()]))?;
        self.refresh(store)
    }
}
