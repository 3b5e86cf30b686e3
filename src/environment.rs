//! The folders that environment variables name.

use std::env;
use std::path::PathBuf;

/// The folder under which troupe keeps all its caches: `$TROUPE_CACHE`, or else `troupe` in the
/// user's cache folder. `None` if no variable names one and the user has no home folder.
pub fn cache_root() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("TROUPE_CACHE").or_else(|| Some(caches()?.join("troupe")))
}

/// The path in an environment variable. An empty variable counts as unset.
pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
