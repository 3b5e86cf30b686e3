//! The devices that a job may use, and the ways to lay its stages out on them.

mod map;
mod placement;
mod resources;

pub use map::{DeviceMap, Layout, NcclUse, Site};
pub use placement::{Choice, Placement, Split};
pub use resources::{HypotheticalGpus, Portion, Portions, Resources};
