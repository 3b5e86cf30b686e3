//! How processes find rank 0, through a folder that they share.
//!
//! A launcher's variables cannot tell one attempt from the last, so freshness is proved instead.
//! Each process *requests* to join with a file whose name holds a random number. Rank 0's
//! *invitation* lists the requests that it has seen. A process heeds only an invitation that lists
//! its own, which must therefore have been written since.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::secret::{Secret, random};

const INVITATION: &str = "invitation.json";
const REQUEST_PREFIX: &str = "knock-";

#[derive(Serialize, Deserialize)]
pub(super) struct Invitation {
    pub host: String,
    pub port: u16,
    pub secret: Secret,
    /// The launch's name. Two jobs may be started on one folder, and their processes must not mix.
    launch: String,
    /// The file names of the requests that the invitation answers.
    #[serde(rename = "knocks")]
    requests: BTreeSet<String>,
}

/// Rank 0's side of the rendezvous. The folder, and the secret in it, are removed when this is
/// dropped.
pub(super) struct Rendezvous {
    folder: PathBuf,
    invitation: Invitation,
}

impl Rendezvous {
    /// The caller must hold the run's lock, since this clears what an earlier attempt left.
    pub fn open(
        folder: &Path,
        launch: &str,
        (host, port): (String, u16),
        secret: Secret,
    ) -> io::Result<Self> {
        // NFS may keep the folder for a process that still has a file open, which does no harm.
        _ = fs::remove_dir_all(folder);
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        let invitation =
            Invitation { host, port, secret, launch: launch.into(), requests: BTreeSet::new() };
        let rendezvous = Self { folder: folder.into(), invitation };
        rendezvous.publish().map(|()| rendezvous)
    }

    pub fn answer_requests(&mut self) -> io::Result<()> {
        let mut requests = names_in(&self.folder)?;
        requests.retain(|name| name.starts_with(REQUEST_PREFIX));
        if requests == self.invitation.requests {
            return Ok(());
        }
        self.invitation.requests = requests;
        self.publish()
    }

    fn publish(&self) -> io::Result<()> {
        // Only its owner can read a temporary file.
        let mut file = NamedTempFile::new_in(&self.folder)?;
        file.write_all(&serde_json::to_vec(&self.invitation)?)?;
        file.as_file().sync_all()?;
        Ok(file.persist(self.folder.join(INVITATION)).map(drop)?)
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.folder);
    }
}

/// Any other rank's side of the rendezvous.
pub(super) struct JoinRequest {
    folder: PathBuf,
    name: String,
}

impl JoinRequest {
    pub fn new(folder: &Path) -> Self {
        let number = u128::from_le_bytes(*random().first_chunk().expect("it is longer"));
        Self { folder: folder.into(), name: format!("{REQUEST_PREFIX}{number:032x}") }
    }

    /// Makes the request if its file is missing, and reads rank 0's answer. Fails until rank 0 has
    /// made the folder and answered.
    pub fn answer(&self, launch: &str) -> io::Result<Invitation> {
        // A listing makes NFS ask its server, where a look for one name would use its cache.
        if !names_in(&self.folder)?.contains(&self.name) {
            fs::File::create(self.folder.join(&self.name))?;
        }
        let invitation: Invitation =
            serde_json::from_slice(&fs::read(self.folder.join(INVITATION))?)?;
        match invitation.requests.contains(&self.name) {
            _ if invitation.launch != launch => {
                Err(io::Error::other("another launch has the folder"))
            }
            true => Ok(invitation),
            false => Err(io::Error::other("its invitation is from an earlier attempt")),
        }
    }
}

fn names_in(folder: &Path) -> io::Result<BTreeSet<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invitation_from_before_the_request_is_never_used() {
        let run = tempfile::tempdir().unwrap();
        let folder = &run.path().join("rendezvous");
        let open =
            |port| Rendezvous::open(folder, "a", ("host".into(), port), Secret::fresh()).unwrap();
        let mut killed = open(1);
        let earlier = JoinRequest::new(folder);
        assert!(earlier.answer("a").is_err());
        killed.answer_requests().unwrap();
        assert_eq!(earlier.answer("a").unwrap().port, 1);
        std::mem::forget(killed);

        let request = JoinRequest::new(folder);
        assert!(request.answer("a").is_err() && request.answer("a").is_err());
        let mut rendezvous = open(2);
        assert!(request.answer("a").is_err());
        rendezvous.answer_requests().unwrap();
        assert_eq!(request.answer("a").unwrap().port, 2);
        assert!(request.answer("another launch").is_err());

        #[cfg(unix)]
        for path in [folder, &folder.join(INVITATION)] {
            use std::os::unix::fs::MetadataExt;
            assert_eq!(path.metadata().unwrap().mode() & 0o077, 0);
        }
        drop(rendezvous);
        assert!(!folder.exists());
    }
}
