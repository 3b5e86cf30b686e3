//! The user's access token, from where the hub's Python client keeps it.
//!
//! `hf auth login` writes the active token to a file of its own, and every token to an INI file
//! beside it. A browser login's token expires, and its section then holds one to renew it with.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use configparser::ini::Ini;
use serde::Deserialize;
use tempfile::NamedTempFile;

use super::variables::Variables;

/// The OAuth client that `hf auth login` asks its tokens for.
const LOGIN_CLIENT: &str = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";

/// A token that expires sooner is renewed first, so that it outlasts a long download.
const MARGIN_SECONDS: u64 = 3 * 3600;

pub struct Credentials {
    source: TokenSource,
    /// The file of the active token.
    active: PathBuf,
    login_client: String,
}

enum TokenSource {
    None,
    Given(String),
    /// The stored token with this name.
    Stored(String),
    Active,
}

/// The hub's answer to a request for a new token.
#[derive(Deserialize)]
pub struct TokenGrant {
    access_token: String,
    refresh_token: Option<String>,
    expires_in: Option<u64>,
}

impl Credentials {
    pub fn read(variables: &Variables) -> Self {
        let source = if variables.is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
            TokenSource::None
        } else if let Some(profile) = variables.text(&["HF_PROFILE"]) {
            TokenSource::Stored(format!("oauth-{profile}"))
        } else {
            let given = variables.text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]);
            given.map_or(TokenSource::Active, TokenSource::Given)
        };
        let active = variables.path(&["HF_TOKEN_PATH"]);
        let login_client = variables.text(&["HF_DEVICE_CODE_OAUTH_CLIENT_ID"]);
        Self {
            source,
            active: active.unwrap_or_else(|| variables.home().join("token")),
            login_client: login_client.unwrap_or_else(|| LOGIN_CLIENT.into()),
        }
    }

    /// The token to send, if any. `ask` posts a form to the hub's token endpoint. A login that has
    /// expired and cannot be renewed gives none, since public models need none.
    pub fn token(
        &self,
        ask: impl FnOnce(&[(&str, &str)]) -> io::Result<TokenGrant>,
    ) -> Option<String> {
        let stored = self.stored();
        let name = match &self.source {
            TokenSource::None => return None,
            TokenSource::Given(token) => return Some(token.clone()),
            TokenSource::Stored(name) => name.clone(),
            TokenSource::Active => {
                let token = self.active_token()?;
                let has_it = |name: &String| stored.get(name, "hf_token").as_ref() == Some(&token);
                let Some(name) = stored.sections().into_iter().find(has_it) else {
                    return Some(token);
                };
                name
            }
        };
        if !expires_within(&stored, &name, MARGIN_SECONDS) {
            return stored.get(&name, "hf_token");
        }
        let old = stored.get(&name, "hf_token").filter(|_| !expires_within(&stored, &name, 0));
        self.renew(&name, ask).ok().or(old)
    }

    /// Renews the stored token called `name`. The hub may replace the refresh token too, so this
    /// takes the lock that Python's client takes, and stores the result for both clients.
    fn renew(
        &self,
        name: &str,
        ask: impl FnOnce(&[(&str, &str)]) -> io::Result<TokenGrant>,
    ) -> io::Result<String> {
        let lock = File::create(self.stored_path().with_added_extension("lock"))?;
        lock.lock()?;
        let mut stored = self.stored();
        let field = |key| stored.get(name, key).ok_or(io::ErrorKind::NotFound);
        let old = field("hf_token")?;
        if !expires_within(&stored, name, MARGIN_SECONDS) {
            return Ok(old);
        }
        let refresh_token = field("refresh_token")?;
        let grant = ask(&[
            ("grant_type", "refresh_token"),
            ("refresh_token", &refresh_token),
            ("client_id", &self.login_client),
        ])?;
        stored.set(name, "hf_token", Some(grant.access_token.clone()));
        stored.set(name, "refresh_token", Some(grant.refresh_token.unwrap_or(refresh_token)));
        match grant.expires_in {
            Some(seconds) => stored.set(name, "expires_at", Some((now() + seconds).to_string())),
            None => stored.remove_key(name, "expires_at"),
        };
        write_secret(&self.stored_path(), &stored.writes())?;
        if self.active_token() == Some(old) {
            write_secret(&self.active, &grant.access_token)?;
        }
        Ok(grant.access_token)
    }

    fn active_token(&self) -> Option<String> {
        Some(fs::read_to_string(&self.active).ok()?.trim().to_owned()).filter(|x| !x.is_empty())
    }

    fn stored_path(&self) -> PathBuf {
        self.active.with_file_name("stored_tokens")
    }

    /// The stored tokens. Empty if their file is missing or damaged, as for Python's client.
    fn stored(&self) -> Ini {
        let mut stored = Ini::new_cs();
        stored.set_inline_comment_symbols(Some(&[]));
        _ = stored.load(self.stored_path());
        stored
    }
}

fn expires_within(stored: &Ini, name: &str, seconds: u64) -> bool {
    matches!(stored.getuint(name, "expires_at"), Ok(Some(end)) if end <= now() + seconds)
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Replaces `path` with a file that only its owner can read, as every temporary file is.
fn write_secret(path: &Path, text: &str) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.with_file_name("."))?;
    file.write_all(text.as_bytes())?;
    Ok(file.persist(path).map(drop)?)
}
