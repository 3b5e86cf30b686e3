//! Rows to the values of a graph's inputs.

mod buckets;
mod build;
mod capacities;

pub use buckets::{Length, shorter};
pub use build::{BatchBuilder, BatchCounts, CountGraph, MicroBatch, key};
pub use capacities::{Capacity, capacities};
