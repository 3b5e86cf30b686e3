//! One stage: its actor, and what that runs on its device.

mod actor;
mod executor;
#[cfg(debug_assertions)]
mod faults;
mod io;
mod loading;
mod spans;
mod versions;
mod weight_meter;

pub use actor::Stage;
pub use executor::{During, Executor};
pub use io::Channels;
