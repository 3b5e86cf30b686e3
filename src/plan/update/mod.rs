//! What the stages do between the passes of one step and the next.

mod actions;
mod buckets;
mod builder;
mod ring;
mod routines;

pub use actions::{Exchange, ShardPart, StepEnd, UpdateAction};
pub use buckets::{BUCKETS_IN_A_CHUNK, Bucket, BucketUse, Buckets, bucket_uses};
pub use ring::{CAPACITY, Ring, estimated_bytes, estimated_memory_bytes};
pub use routines::{Detail, Routine, Routines, links};
