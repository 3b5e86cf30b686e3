//! NVIDIA's driver and libraries: finding them, calling them, and owning their handles.
//!
//! Nothing here knows of programs. `device::cuda` runs those, and `device::transfer` moves tensors
//! between GPUs, both on top of this module.

pub mod api;
pub mod cards;
pub mod driver;
mod driver_api;
mod functions;
pub mod gpus;
pub mod inventory;
pub mod machine;
pub mod nccl;
pub mod search;
pub mod stopwatch;
pub mod tensor_map;
