//! Turns a graph into everything that a pipeline runs: each stage's programs and memory, the links
//! between stages, and the schedule.
//!
//! A plan is a pure function of the graph, the job, the devices and a [`CostModel`]. It reads no
//! weight's values and opens no device.
//!
//! | step | files |
//! | --- | --- |
//! | what the job and the machines fix | `settings`, `resources`, `placement` |
//! | what things would cost | `cost_model`, `layer_costs`, `schedule`, `simulator` |
//! | the choice of layout, micro-batch size and cuts | `planner`, `device_map`, `cuts`, `search` |
//! | the programs, and the least recomputation that fits | `assembly`, `chunks`, `store`, `routines`, `ring` |

mod assembly;
mod cost;
mod devices;
mod error;
mod instrument;
mod link;
mod memory;
mod planner;
mod report;
mod result;
mod schedule;
mod search;
mod settings;
mod split;
mod update;
mod workload;

pub use cost::{CostModel, Processor};
pub use devices::{
    Choice, HypotheticalGpus, Layout, Placement, Portion, Portions, Resources, Site,
};
pub use error::{PlacementError, PlanError};
pub use instrument::{Probe, Probes, Readings, Taps};
pub use link::{Link, Payload};
pub use memory::{GRANULE, Role, Store, WeightSlot, overlap};
pub use planner::Planner;
pub use report::Report;
pub use result::{Memory, Plan, StageName, StagePlan};
pub use schedule::{Action, Kind as ScheduleKind, Schedule, Simulator};
pub use search::{MOST_MICRO_BATCHES, micro_batch_sizes};
pub use settings::{Recompute, Reduction, Settings, StageSettings};
pub use update::{Exchange, Routine, Transfer};
pub use workload::{LOSS_SCALE, Variant, Workload};
