//! The one place that prints to stderr, so that no line garbles a progress bar.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, WeakProgressBar};

use crate::format::printable;

/// The progress bar on stderr, if any. It is global because a process has one stderr.
static CURRENT_BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Writes a line to stderr, above the progress bar if one is showing. A closed stderr is not an
/// error. Names in the line may come from any file, so it is made [`printable`].
pub fn say(line: impl Display) {
    let line = printable(line) + "\n";
    let write = || _ = io::stderr().write_all(line.as_bytes());
    let current = CURRENT_BAR.lock().unwrap_or_else(PoisonError::into_inner).clone();
    match current.and_then(|bar| bar.upgrade()) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// Shows `message` on a terminal until the result is dropped, and nothing elsewhere.
pub fn spinner(message: String) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message);
    spinner.enable_steady_tick(Duration::from_millis(200));
    print_above(&spinner);
    spinner
}

/// Makes [`say`] print above `bar` until the bar is dropped.
pub fn print_above(bar: &ProgressBar) {
    *CURRENT_BAR.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.downgrade());
}
