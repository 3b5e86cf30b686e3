//! The memory in which tensors travel from one device to another.

mod gpu;
mod route;

use gpu::GpuTransferBuffer;
pub(super) use gpu::Part;
pub use route::Route;

use super::{DeviceId, Result};

/// A buffer between two devices. One side owns it at a time: the sender packs it, and the receiver
/// unpacks and returns it.
pub enum TransferBuffer {
    Host(Vec<u8>),
    /// At least one side is a GPU.
    Cuda(GpuTransferBuffer),
}

impl TransferBuffer {
    /// Allocates a buffer on `route`, which must be one of [`Route::between`] the devices.
    pub fn new(route: Route, from: DeviceId, to: DeviceId, bytes: usize) -> Result<Self> {
        match route {
            Route::Host => Ok(Self::Host(vec![0; bytes])),
            Route::Pinned | Route::Peer => {
                GpuTransferBuffer::new(route, from, to, bytes).map(Self::Cuda)
            }
        }
    }

    /// The buffer's bytes, for a CPU to read or write. Waits until no GPU is using them.
    pub fn host_bytes(&mut self) -> Result<&mut [u8]> {
        match self {
            Self::Host(bytes) => Ok(bytes),
            Self::Cuda(transfer_buffer) => transfer_buffer.host_bytes(),
        }
    }

    /// The buffer as a GPU uses it. Panics if it was made for two CPUs.
    pub(super) fn on_gpu(&mut self) -> &mut GpuTransferBuffer {
        match self {
            Self::Cuda(buffer) => buffer,
            Self::Host(_) => panic!("the transfer buffer was made for two CPUs"),
        }
    }
}
