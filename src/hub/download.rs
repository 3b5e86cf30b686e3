//! Brings a model's files from the Hugging Face hub into the cache that its other clients share.

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::blob::{PartialBlob, has_size};
use super::cache::{ModelCache, create, is_commit};
use super::client::{Client, FileMetadata};
use super::error::{HubError, NoConfig, Refusal, Result};
use super::files::{COMPANIONS, CONFIG};
use super::variables::Variables;
use crate::console::say;
use crate::format::printable;

/// Without a terminal for a progress bar, the download of a file this large is announced in a line.
const ANNOUNCED_BYTES: u64 = 20_000_000;

/// A model's folder in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub folder: PathBuf,
    pub commit: String,
}

/// The hub, and the cache of its files on this machine.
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
    cache: ModelCache,
    model: &'a str,
    revision: &'a str,
    /// The commit's hash once the revision is resolved, and the revision until then.
    commit: String,
    /// Why only the cache is used: the user asked for that, or the hub failed from the start.
    offline_reason: Option<Refusal>,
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
        Ok(Self {
            client: &hub.client,
            cache: ModelCache::of(model, &hub.cache),
            model,
            revision,
            commit: revision.into(),
            offline_reason: hub.is_offline.then_some(Refusal::Offline),
            has_answered: false,
        })
    }

    /// Finds the commit that the revision names, by asking for a `file` of it.
    fn resolve(&mut self, file: &str) -> Result<()> {
        if !is_commit(self.revision) {
            self.commit = match self.describe(file) {
                Ok(metadata) => metadata.commit,
                Err(refusal) => {
                    let cached =
                        self.cache.commit(self.revision).filter(|_| self.offline_reason.is_some());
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
        self.offline_reason.clone().map_or(Ok(()), |refusal| Err(self.refused(file, refusal)))
    }

    /// Fetches a file that the model may lack. `None` if the commit has no such file, or if the
    /// cache lacks it and the hub is not being asked.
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
            Err(HubError::Fetch { .. }) if self.offline_reason.is_some() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Fetches `file` unless the cache has it, and returns its path in the snapshot.
    pub fn require(&mut self, file: &str) -> Result<PathBuf> {
        let path = self.cache.snapshot(&self.commit).join(file);
        if !path.exists() {
            let metadata = self.describe(file).map_err(|refusal| self.refused(file, refusal))?;
            let waiting = || say(format_args!("waiting for another process to download {file}"));
            let _lock = self.cache.lock(&metadata.etag, waiting)?;
            if !path.exists() {
                if !has_size(&self.cache.blob(&metadata.etag), &metadata) {
                    self.download_blob(file, &metadata)?;
                }
                self.cache.link(&metadata.etag, &self.commit, file)?;
            }
        }
        Ok(path)
    }

    /// Asks the hub about `file`. The download falls back on the cache only if the hub fails from
    /// the first request on: doing so later could leave out a file, such as the chat template.
    fn describe(&mut self, file: &str) -> Result<FileMetadata, Refusal> {
        if let Some(refusal) = &self.offline_reason {
            return Err(refusal.clone());
        }
        let metadata = self.client.describe(&self.client.url(self.model, &self.commit, file));
        match &metadata {
            Ok(_) | Err(Refusal::NoFile) => self.has_answered = true,
            Err(Refusal::NotFound | Refusal::NoRevision) => {}
            Err(refusal) => {
                self.offline_reason = Some(refusal.clone()).filter(|_| !self.has_answered)
            }
        }
        metadata
    }

    /// What an earlier process left may be damaged, so a file with the wrong hash gets a second
    /// try.
    fn download_blob(&self, file: &str, metadata: &FileMetadata) -> Result<()> {
        let blob = self.cache.blob(&metadata.etag);
        let bar = bar(format!("{}/{file}", self.model), metadata.bytes);
        for _ in 0..2 {
            let partial = create(&blob, PartialBlob::open)?;
            self.complete(file, metadata, &partial, &bar)?;
            if create(&blob, |blob| partial.publish(blob, metadata))? {
                return Ok(());
            }
        }
        Err(self.refused(file, Refusal::Damaged))
    }

    /// Downloads the rest of `partial`, and retries for as long as each attempt gets further.
    fn complete(
        &self,
        file: &str,
        metadata: &FileMetadata,
        partial: &PartialBlob,
        bar: &ProgressBar,
    ) -> Result<()> {
        let arrived = || create(&partial.path, |_| partial.bytes());
        loop {
            let before = arrived()?;
            if metadata.bytes.is_some_and(|bytes| bytes <= before) {
                return Ok(());
            }
            let from = if metadata.bytes.is_some() { before } else { 0 };
            let outcome = self.transfer(file, from, partial, bar);
            let can_go_on = metadata.bytes.is_some() && arrived()? > before;
            match outcome {
                Ok(()) | Err(HubError::Fetch { .. }) if can_go_on => {}
                outcome => return outcome,
            }
        }
    }

    /// Makes one request for the bytes from the offset `from` on, and writes what arrives.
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

    /// Points the revision at the commit. This comes last, so that a revision in the cache always
    /// names a complete snapshot.
    fn finish(self) -> Result<Snapshot> {
        if let Some(refusal) = self.offline_reason.filter(|refusal| *refusal != Refusal::Offline) {
            say(format_args!("using the cache's copy of `{}`: {refusal}", self.model));
        }
        self.cache.set_commit(self.revision, &self.commit)?;
        Ok(Snapshot { folder: self.cache.snapshot(&self.commit), commit: self.commit })
    }

    fn refused(&self, file: &str, refusal: Refusal) -> HubError {
        HubError::Fetch {
            model: self.model.into(),
            revision: self.revision.into(),
            file: file.into(),
            refusal,
        }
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
