//! Turns a panic into one message, however many threads it passes through.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;

/// The message and place of the first panic that was not printed. Later panics are its
/// consequences.
static FIRST: OnceLock<String> = OnceLock::new();

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, and gives the message of its panic as the error.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let was_catching = IS_CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    outcome.map_err(|payload| {
        let text = FIRST.get().or(payload.downcast_ref()).map(String::as_str);
        text.or(payload.downcast_ref().copied()).unwrap_or("no message").to_owned()
    })
}

/// Stops this process printing the panics that [`catch_panic`] will report. That includes panics in
/// rayon's threads, since rayon hands them on to its caller.
pub fn quieten_caught_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !IS_CATCHING.get() && rayon::current_thread_index().is_none() {
            return print(panic);
        }
        let place = panic.location().map(|place| format!(" (at {place})")).unwrap_or_default();
        _ = FIRST.set(format!("{}{place}", panic.payload_as_str().unwrap_or("no message")));
    }));
}
