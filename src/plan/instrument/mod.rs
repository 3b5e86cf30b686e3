//! Outputs that summarise a chunk's values, for inspections and for the search for a NaN.

mod probes;
mod taps;

pub use probes::{Probe, Probes};
pub use taps::{Readings, TAP, Taps};
