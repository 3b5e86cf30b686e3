//! One stage: its actor, and what that runs on its device.

mod actor;
mod executor;
#[cfg(debug_assertions)]
mod faults;
mod inspect;
mod io;
mod spans;

pub use actor::Stage;
pub use executor::Executor;
pub use inspect::Inspector;
pub use io::Channels;
