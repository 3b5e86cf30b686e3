//! The environment's variables, read as the hub's Python client reads them.

use std::path::PathBuf;

pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// The first of `names` that is set and not blank, and its value.
    pub fn first<'n>(&self, names: &[&'n str]) -> Option<(&'n str, String)> {
        let value = |name: &&'n str| Some((*name, self.0(name)?.trim().to_owned()));
        names.iter().filter_map(value).find(|(_, value)| !value.is_empty())
    }

    pub fn text(&self, names: &[&str]) -> Option<String> {
        self.first(names).map(|(_, value)| value)
    }

    pub fn is_on(&self, names: &[&str]) -> bool {
        self.text(names).is_some_and(|x| ["1", "on", "yes", "true"].contains(&&*x.to_lowercase()))
    }

    /// A path, with `~` and `$NAME` expanded, since no shell sees a container's or a notebook's
    /// settings.
    pub fn path(&self, names: &[&str]) -> Option<PathBuf> {
        self.text(names).map(|text| self.expanded(&text))
    }

    /// The folder of the cache and the tokens.
    pub fn home(&self) -> PathBuf {
        let caches = || self.path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| self.expanded("~/.cache"));
        self.path(&["HF_HOME"]).unwrap_or_else(|| caches().join("huggingface"))
    }

    fn expanded(&self, path: &str) -> PathBuf {
        let user = || self.text(&["HOME"]).or_else(|| Some(std::env::home_dir()?.to_str()?.into()));
        shellexpand::full_with_context_no_errors(path, user, self.0).into_owned().into()
    }
}
