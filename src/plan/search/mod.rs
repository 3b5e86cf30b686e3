//! The choice of layout, micro-batch size and cuts.

mod choices;
mod memory;
mod partition;

pub use choices::{MOST_MICRO_BATCHES, ScheduleEstimate, micro_batch_sizes};
