//! The memory in which tensors travel from one device to another.

use super::{DeviceId, Result, cuda};

/// Owned by one side at a time: the sender packs it, and the receiver unpacks and returns it.
pub enum TransferBuffer {
    Host(Vec<u8>),
    /// At least one side is a GPU.
    Cuda(cuda::TransferBuffer),
}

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

impl TransferBuffer {
    /// `route` must be one of [`Route::between`] the devices.
    pub fn new(route: Route, from: DeviceId, to: DeviceId, bytes: usize) -> Result<Self> {
        match route {
            Route::Host => Ok(Self::Host(vec![0; bytes])),
            Route::Pinned | Route::Peer => {
                cuda::TransferBuffer::new(route, from, to, bytes).map(Self::Cuda)
            }
        }
    }

    /// Its bytes, for a CPU to read or write, once no GPU is using them.
    pub fn host_bytes(&mut self) -> Result<&mut [u8]> {
        match self {
            Self::Host(bytes) => Ok(bytes),
            Self::Cuda(transfer_buffer) => transfer_buffer.host_bytes(),
        }
    }
}
