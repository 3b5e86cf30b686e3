//! One stage: its actor, and what that runs on its device.

mod actor;
mod executor;
#[cfg(debug_assertions)]
mod faults;
mod groups;
mod io;
mod loading;
mod nccl_group;
mod sections;
mod spans;
mod versions;
mod weight_meter;

pub use actor::{Connections, Stage};
pub use executor::{During, Executor};
pub use groups::Alone;
pub use io::Channels;
pub use sections::Performer;
