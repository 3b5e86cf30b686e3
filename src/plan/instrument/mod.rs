//! Readings that summarise an entry's values. `summary` is the rewrite, and `taps` and `probes` are
//! two choices of the values to apply it to.

mod probes;
mod summary;
mod taps;

pub use probes::{Probe, Probes};
pub use summary::Summary;
pub use taps::Taps;
