//! Names as users write them: globs, and suggestions for one that was mistyped.

use miette::Diagnostic;
use thiserror::Error;
use wildmatch::WildMatch;

#[derive(Debug, Error, Diagnostic)]
#[error("`{key}`: `{glob}` matches no weight of the model")]
#[diagnostic(help(
    "a glob must match a whole name, such as `{nearest}`; `troupe plan --json` lists them"
))]
pub struct Unmatched {
    key: &'static str,
    glob: String,
    nearest: String,
}

/// Whether any of the globs matches the whole of `name`. A `*` also matches dots.
pub fn any_matches(globs: &[impl AsRef<str>], name: &str) -> bool {
    globs.iter().any(|glob| WildMatch::new(glob.as_ref()).matches(name))
}

/// Fails unless each of the `globs` under the job's `key` matches one of the `weights`.
pub fn require_matches(
    key: &'static str,
    globs: &[String],
    weights: &[&String],
) -> Result<(), Unmatched> {
    let unmatched =
        globs.iter().find(|glob| !weights.iter().any(|name| any_matches(&[glob], name)));
    unmatched.map_or(Ok(()), |glob| {
        let nearest = nearest(glob, weights).unwrap_or_default();
        Err(Unmatched { key, glob: glob.clone(), nearest })
    })
}

/// The candidate that is most like `name`, whatever its letter case.
pub fn nearest(
    name: &str,
    candidates: impl IntoIterator<Item = impl AsRef<str>>,
) -> Option<String> {
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    let scored = candidates.into_iter().map(|other| (-likeness(other.as_ref()), other));
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, other)| other.as_ref().to_owned())
}

/// The names as `` `a`, `b`, `c` ``, cut short if there are many.
pub fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 12;
    let names: Vec<_> = names.into_iter().map(|name| format!("`{}`", name.as_ref())).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..SHOWN].join(", ")),
    }
}
