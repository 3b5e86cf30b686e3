//! Tables of numbers and labels, from CSV, Parquet or JSON. They are read once, into memory.

mod features;
mod group;
mod heading;
mod origins;
mod rows;
mod scan;

pub use heading::Heading;
pub use rows::Table;
pub use scan::TableScan;
