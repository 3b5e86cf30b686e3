//! Runs programs: one small trait, [`Device`], with the CPU and CUDA behind it.
//!
//! A device knows nothing of stages, steps or models. All `unsafe` code that touches tensor memory
//! lies below this module.
//!
//! Each part uses only those before it: `error` and `id`; `nvidia`, the bindings to NVIDIA's
//! libraries; `transfer`, the buffers between devices; `interface`, the trait; `cpu` and `cuda`,
//! which implement it; and `dispatch`, which chooses between them.

pub mod cpu;
pub mod cuda;
mod dispatch;
mod error;
mod id;
mod interface;
mod nvidia;
mod transfer;

pub use error::{DeviceError, Result};
pub use id::DeviceId;
pub use interface::{
    Arenas, Bound, Buffer, BusyInterval, BusyIntervals, Device, Loaded, NcclDevice, Priority,
    Region, Ticket,
};
pub use nvidia::nccl::{Call, Communicator, Operation};
pub use transfer::{Route, TransferBuffer};
