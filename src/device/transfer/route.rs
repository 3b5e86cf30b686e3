//! The ways in which tensors can get from one device to another.

use crate::device::DeviceId;

/// Where a transfer buffer lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Ordinary memory, between CPU stages.
    Host,
    /// Page-locked host memory, which CPUs and all GPUs can reach.
    Pinned,
    /// The receiving GPU's memory, which the sending GPU writes by peer copy.
    Peer,
}

impl Route {
    /// The routes between two devices, fastest first.
    pub fn between(from: DeviceId, to: DeviceId) -> &'static [Route] {
        match (from, to) {
            (DeviceId::Cpu, DeviceId::Cpu) => &[Route::Host],
            (DeviceId::Cuda(_), DeviceId::Cuda(_)) => &[Route::Peer, Route::Pinned],
            _ => &[Route::Pinned],
        }
    }
}
