//! Brings a model's files from the Hugging Face hub into the cache that its other clients share.

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::blob::{PartialBlob, has_size};
use super::cache::{Cache, create, is_commit};
use super::client::{Client, Listing};
use super::error::{HubError, NoConfig, Refusal, Result};
use super::files::{COMPANIONS, CONFIG};
use super::variables::Variables;
use crate::console::say;
use crate::format::printable;

/// Where there is no terminal for a bar, a file this large gets a line.
const ANNOUNCED_BYTES: u64 = 20_000_000;

/// A model's folder in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub folder: PathBuf,
    pub commit: String,
}

pub struct Hub {
    client: Client,
    cache: PathBuf,
    is_offline: bool,
}

impl Hub {
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    /// Reads the variables that Python's client does.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variables = Variables(&lookup);
        let cache = variables.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]);
        Self {
            client: Client::new(&variables),
            cache: cache.unwrap_or_else(|| variables.home().join("hub")),
            is_offline: variables.is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
        }
    }

    /// Fetches a model's config and the [`COMPANIONS`] that it has, but no weights. A commit that
    /// is in the cache needs no network.
    pub fn snapshot(&self, model: &str, revision: &str) -> Result<Snapshot> {
        self.snapshot_with(model, revision, |_, _| Ok(()))
    }

    /// As [`Hub::snapshot`], with the files that `fetch_more` asks for. It is given the path of the
    /// config, and runs before any other file is fetched.
    pub fn snapshot_with<E: From<HubError>>(
        &self,
        model: &str,
        revision: &str,
        fetch_more: impl FnOnce(&mut Download, &Path) -> Result<(), E>,
    ) -> Result<Snapshot, E> {
        let mut download = Download::new(self, model, revision)?;
        let config = download.resolve(CONFIG).and_then(|()| download.require(CONFIG));
        let config = config.map_err(|error| match error {
            HubError::Fetch { model, refusal: Refusal::NoFile, .. } => NoConfig { model }.into(),
            other => other,
        })?;
        fetch_more(&mut download, &config)?;
        COMPANIONS.into_iter().try_for_each(|file| download.get(file).map(drop))?;
        Ok(download.finish()?)
    }

    /// A file on a model's main branch. The hub is asked only if the cache lacks it.
    pub fn file(&self, model: &str, name: &str) -> Result<PathBuf> {
        let mut download = Download::new(self, model, "main")?;
        let cached = download.cache.commit("main").map(|x| download.cache.snapshot(&x).join(name));
        if let Some(path) = cached.filter(|path| path.exists()) {
            return Ok(path);
        }
        download.resolve(name)?;
        let path = download.require(name)?;
        download.finish().map(|_| path)
    }
}

/// The fetching of one revision of one model.
pub struct Download<'a> {
    client: &'a Client,
    cache: Cache,
    model: &'a str,
    revision: &'a str,
    /// The revision, until it is resolved.
    commit: String,
    /// Why the hub is not asked any more, and the cache must do.
    cut_off: Option<Refusal>,
    /// Whether the hub has shown that it knows this model.
    has_answered: bool,
}

impl<'a> Download<'a> {
    fn new(hub: &'a Hub, model: &'a str, revision: &'a str) -> Result<Self> {
        // Both become paths in the cache.
        let is_word = |part: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
            !part.is_empty() && !part.starts_with('.') && part.chars().all(is_plain)
        };
        if !model.splitn(2, '/').all(is_word) {
            return Err(HubError::Name(model.into()));
        } else if !revision.split('/').all(is_word) {
            return Err(HubError::Revision(revision.into()));
        }
        let (cache, cut_off) =
            (Cache::of(model, &hub.cache), hub.is_offline.then_some(Refusal::Offline));
        Ok(Self {
            client: &hub.client,
            cache,
            model,
            revision,
            commit: revision.into(),
            cut_off,
            has_answered: false,
        })
    }

    /// Finds the commit that the revision names, by asking for a `file` of it.
    fn resolve(&mut self, file: &str) -> Result<()> {
        if !is_commit(self.revision) {
            self.commit = match self.describe(file) {
                Ok(listing) => listing.commit,
                Err(refusal) => {
                    let cached =
                        self.cache.commit(self.revision).filter(|_| self.cut_off.is_some());
                    cached.ok_or_else(|| self.refused(file, refusal))?
                }
            };
        }
        Ok(())
    }

    /// Whether the hub lists `file`, which is not fetched.
    pub fn is_listed(&mut self, file: &str) -> bool {
        self.describe(file).is_ok()
    }

    /// Fails if the hub is not being asked, so that `file` may exist although the cache lacks it.
    pub fn require_online(&self, file: &str) -> Result<()> {
        self.cut_off.clone().map_or(Ok(()), |refusal| Err(self.refused(file, refusal)))
    }

    /// `None` if the commit has no such file, or if only the hub could say and it does not.
    pub fn get(&mut self, file: &str) -> Result<Option<PathBuf>> {
        if self.cache.is_absent(&self.commit, file) {
            return Ok(None);
        }
        match self.require(file) {
            Err(HubError::Fetch { refusal: Refusal::NoFile | Refusal::NotFound, .. }) => {
                if self.has_answered {
                    self.cache.note_absent(&self.commit, file);
                }
                Ok(None)
            }
            Err(HubError::Fetch { .. }) if self.cut_off.is_some() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Fetches `file` unless the cache has it, and returns its path in the snapshot.
    pub fn require(&mut self, file: &str) -> Result<PathBuf> {
        let path = self.cache.snapshot(&self.commit).join(file);
        if !path.exists() {
            let listing = self.describe(file).map_err(|refusal| self.refused(file, refusal))?;
            let waiting = || say(format_args!("waiting for another process to download {file}"));
            let _lock = self.cache.lock(&listing.etag, waiting)?;
            if !path.exists() {
                if !has_size(&self.cache.blob(&listing.etag), &listing) {
                    self.download_blob(file, &listing)?;
                }
                self.cache.link(&listing.etag, &self.commit, file)?;
            }
        }
        Ok(path)
    }

    /// Only a hub that fails from the first request on gives way to the cache. One that fails later
    /// would leave a model short of some file, such as its chat template.
    fn describe(&mut self, file: &str) -> Result<Listing, Refusal> {
        if let Some(refusal) = &self.cut_off {
            return Err(refusal.clone());
        }
        let listing = self.client.describe(&self.client.url(self.model, &self.commit, file));
        match &listing {
            Ok(_) | Err(Refusal::NoFile) => self.has_answered = true,
            Err(Refusal::NotFound | Refusal::NoRevision) => {}
            Err(refusal) => self.cut_off = Some(refusal.clone()).filter(|_| !self.has_answered),
        }
        listing
    }

    /// What an earlier process left may be damaged, so a file with the wrong hash gets a second try.
    fn download_blob(&self, file: &str, listing: &Listing) -> Result<()> {
        let blob = self.cache.blob(&listing.etag);
        let bar = bar(format!("{}/{file}", self.model), listing.bytes);
        for _ in 0..2 {
            let partial = create(&blob, PartialBlob::open)?;
            self.complete(file, listing, &partial, &bar)?;
            if create(&blob, |blob| partial.publish(blob, listing))? {
                return Ok(());
            }
        }
        Err(self.refused(file, Refusal::Damaged))
    }

    /// Carries on from what has arrived, for as long as each attempt gets further than the last.
    fn complete(
        &self,
        file: &str,
        listing: &Listing,
        partial: &PartialBlob,
        bar: &ProgressBar,
    ) -> Result<()> {
        let arrived = || create(&partial.path, |_| partial.bytes());
        loop {
            let before = arrived()?;
            if listing.bytes.is_some_and(|bytes| bytes <= before) {
                return Ok(());
            }
            let from = if listing.bytes.is_some() { before } else { 0 };
            let outcome = self.transfer(file, from, partial, bar);
            let can_go_on = listing.bytes.is_some() && arrived()? > before;
            match outcome {
                Ok(()) | Err(HubError::Fetch { .. }) if can_go_on => {}
                outcome => return outcome,
            }
        }
    }

    /// One attempt.
    fn transfer(
        &self,
        file: &str,
        from: u64,
        partial: &PartialBlob,
        bar: &ProgressBar,
    ) -> Result<()> {
        let unwritable = |cause| HubError::Cache { path: partial.path.clone(), cause };
        let broken = |cause| self.refused(file, Refusal::Network(format!("it broke off: {cause}")));
        let url = self.client.url(self.model, &self.commit, file);
        let (mut offset, mut body) =
            self.client.open(&url, from).map_err(|refusal| self.refused(file, refusal))?;
        bar.set_position(offset);
        bar.reset_eta();
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = body.read(&mut buffer).map_err(broken)? {
            partial.write_at(offset, &buffer[..count]).map_err(unwritable)?;
            offset += count as u64;
            bar.set_position(offset);
        }
        Ok(())
    }

    /// The revision moves last, so that until then it names a snapshot that is whole.
    fn finish(self) -> Result<Snapshot> {
        if let Some(refusal) = self.cut_off.filter(|refusal| *refusal != Refusal::Offline) {
            say(format_args!("using the cache's copy of `{}`: {refusal}", self.model));
        }
        self.cache.set_commit(self.revision, &self.commit)?;
        Ok(Snapshot { folder: self.cache.snapshot(&self.commit), commit: self.commit })
    }

    fn refused(&self, file: &str, refusal: Refusal) -> HubError {
        let (model, revision) = (self.model.into(), self.revision.into());
        HubError::Fetch { model, revision, file: file.into(), refusal }
    }
}

fn bar(name: String, bytes: Option<u64>) -> ProgressBar {
    let template = "{bar:20} {decimal_bytes}/{decimal_total_bytes}, {eta} left  {wide_msg}";
    let style = ProgressStyle::with_template(template).expect("it is well formed");
    let bar = bytes.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
    if let Some(bytes) = bytes.filter(|&bytes| bar.is_hidden() && bytes >= ANNOUNCED_BYTES) {
        say(format_args!("downloading {name}, {}", DecimalBytes(bytes)));
    }
    bar.with_message(printable(name)).with_finish(ProgressFinish::AndClear)
}
