//! Turns a graph into everything that a pipeline runs: each stage's programs and memory, the links
//! between stages, and the schedule.
//!
//! A plan is a pure function of a [`Workload`], a [`Placement`] and a [`CostModel`]. It reads no
//! weight's values. It asks the machine only what its devices are and which attention they can fuse.
//!
//! | step | where |
//! | --- | --- |
//! | what is to be run, and what the job and the machines fix | `workload`, `settings`, `devices` |
//! | where the graph can be cut, and what each part would cost | `planner`, `split`, `cost`, `schedule` |
//! | the choice of layout, micro-batch size and cuts | `search` |
//! | the programs, and the least tiling, recomputation and offloading that fits | `assembly`, `fitting`, `memory`, `replicas`, `update`, `instrument`, `pace` |
//! | the [`Plan`] | `result`, `footprint`, `link`, `communicators`, `report` |

mod assembly;
mod communicators;
mod cost;
mod devices;
mod error;
mod fitting;
mod footprint;
mod instrument;
mod link;
mod memory;
mod pace;
mod planner;
mod replicas;
mod report;
mod result;
mod schedule;
mod search;
mod settings;
mod split;
mod update;
mod workload;

pub use communicators::NcclGroup;
pub use cost::{CostModel, Processor};
pub use devices::{
    Choice, HypotheticalGpus, Layout, Placement, Portion, Portions, Resources, Site,
};
pub use error::{PlacementError, PlanError, Shortfall};
pub use footprint::Memory;
pub use instrument::{Probe, Probes, Summary, Taps};
pub use link::{Crossing, Link, Payload};
pub use memory::{Content, GRANULE, HeldWeight, Role, Segment, Store, overlap};
pub use planner::Planner;
pub use report::Report;
pub use result::{Plan, StageName, StagePlan};
pub use schedule::{Action, Kind as ScheduleKind, Schedule, Simulator, Turn};
pub use search::{MOST_MICRO_BATCHES, ScheduleEstimate, micro_batch_sizes};
pub use settings::{Offload, Recompute, Reduction, Settings, Shard, StageSettings};
pub use update::{Bucket, BucketUse, Routine, ShardPart, StepEnd, UpdateAction, bucket_uses};
pub use workload::{Entry, EntryId, Instrument, Passes, Workload};
