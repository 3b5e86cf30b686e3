//! A transfer buffer with a GPU at one end or both.

use super::route::Route;
use crate::compile::Residence;
use crate::device::nvidia::driver::Address;
use crate::device::nvidia::driver::{CudaEvent, GpuMemory, PinnedMemory, Stream};
use crate::device::nvidia::gpus;
use crate::device::nvidia::stopwatch::Stopwatch;
use crate::device::{DeviceId, Result};

/// A buffer whose two events order the copies, so that no host thread waits between two GPUs. A
/// stream waits for an event's latest recording, which is the right one because the buffer has one
/// owner at a time.
pub struct GpuTransferBuffer {
    contents: BufferMemory,
    /// Passes when a sending GPU has filled the buffer.
    ready: Option<CudaEvent>,
    /// Passes when a receiving GPU has emptied the buffer.
    free: Option<CudaEvent>,
}

/// A range of memory that is packed or unpacked.
#[derive(Clone, Copy)]
pub struct Part {
    pub address: Address,
    pub bytes: usize,
    pub residence: Residence,
}

enum BufferMemory {
    Pinned(PinnedMemory),
    Peer(GpuMemory),
}

impl BufferMemory {
    fn address(&self, offset_bytes: usize, bytes: usize) -> Address {
        match self {
            Self::Pinned(memory) => memory.address(offset_bytes, bytes),
            Self::Peer(memory) => memory.at(offset_bytes, bytes),
        }
    }
}

impl GpuTransferBuffer {
    pub fn new(route: Route, from: DeviceId, to: DeviceId, bytes: usize) -> Result<Self> {
        let context = |device| match device {
            DeviceId::Cpu => Ok(None),
            DeviceId::Cuda(index) => gpus::open(index).map(Some),
        };
        let (sender, receiver) = (context(from)?, context(to)?);
        let contents = match (route, sender, receiver) {
            (Route::Peer, Some(sender), Some(receiver)) => {
                sender.enable_peer_access(receiver)?;
                BufferMemory::Peer(GpuMemory::new(receiver, bytes)?)
            }
            (Route::Pinned, Some(gpu), _) | (Route::Pinned, _, Some(gpu)) => {
                BufferMemory::Pinned(PinnedMemory::new(gpu, bytes)?)
            }
            _ => panic!("there is no {route:?} route from {from} to {to}"),
        };
        let [ready, free] = [sender, receiver].map(|gpu| gpu.map(CudaEvent::untimed).transpose());
        Ok(Self { contents, ready: ready?, free: free? })
    }

    /// The buffer's bytes, once no GPU is using them. Panics unless they are in pinned memory.
    pub fn host_bytes(&mut self) -> Result<&mut [u8]> {
        self.wait_until_idle()?;
        let BufferMemory::Pinned(pinned) = &mut self.contents else {
            panic!("a CPU cannot reach a GPU's memory")
        };
        // SAFETY: every copy has ended, and no other can start while `self` is borrowed.
        Ok(unsafe { pinned.slice(0, pinned.bytes) })
    }

    /// Queues copies of `parts` into the buffer, to start once the receiver has emptied it.
    pub(in crate::device) fn pack(
        &mut self,
        stream: &Stream,
        parts: &[Part],
        stopwatch: &mut Stopwatch,
    ) -> Result<()> {
        self.free.iter().try_for_each(|free| stream.wait_for(free))?;
        stopwatch.time(stream, || {
            for (offset, Part { address: from, bytes, residence }) in end_to_end(parts) {
                match &self.contents {
                    to if residence == Residence::Host => {
                        stream.copy_anywhere(from, to.address(offset, bytes), bytes)?;
                    }
                    BufferMemory::Pinned(to) => stream.copy_out(from, to, offset, bytes)?,
                    BufferMemory::Peer(to) => {
                        stream.copy(from, to.at(offset, bytes), to.context, bytes)?
                    }
                }
            }
            stream.record(
                self.ready.as_ref().expect("the transfer buffer was made for a GPU to send"),
            )
        })
    }

    /// Queues copies from the buffer into `parts`, to start once the sender has filled it.
    pub(in crate::device) fn unpack(
        &mut self,
        stream: &Stream,
        parts: &[Part],
        stopwatch: &mut Stopwatch,
    ) -> Result<()> {
        self.ready.iter().try_for_each(|ready| stream.wait_for(ready))?;
        stopwatch.time(stream, || {
            for (offset, Part { address: to, bytes, residence }) in end_to_end(parts) {
                match &self.contents {
                    from if residence == Residence::Host => {
                        stream.copy_anywhere(from.address(offset, bytes), to, bytes)?;
                    }
                    BufferMemory::Pinned(from) => stream.copy_in(from, offset, to, bytes)?,
                    BufferMemory::Peer(from) => {
                        stream.copy(from.at(offset, bytes), to, stream.context, bytes)?;
                    }
                }
            }
            stream.record(
                self.free.as_ref().expect("the transfer buffer was made for a GPU to receive"),
            )
        })
    }

    /// Sends or receives the buffer's first `bytes` by some outside means, such as NCCL. `transfer`
    /// gets their address, and queues its work on `stream`. The buffer must have been made with the
    /// same GPU at both ends.
    pub(in crate::device) fn transfer_with(
        &mut self,
        stream: &Stream,
        sends: bool,
        bytes: usize,
        transfer: impl FnOnce(Address) -> Result<()>,
    ) -> Result<()> {
        let (BufferMemory::Peer(memory), Some(ready), Some(free)) =
            (&self.contents, &self.ready, &self.free)
        else {
            panic!("the transfer buffer does not lie on a GPU")
        };
        stream.wait_for(if sends { ready } else { free })?;
        transfer(memory.at(0, bytes))?;
        stream.record(if sends { free } else { ready })
    }

    fn wait_until_idle(&self) -> Result<()> {
        self.ready.iter().chain(&self.free).try_for_each(CudaEvent::synchronize)
    }
}

impl Drop for GpuTransferBuffer {
    fn drop(&mut self) {
        // An error means that the GPU has stopped, and its copies with it.
        let _ = self.wait_until_idle();
    }
}

/// Each part that is not empty, with its offset in the transfer buffer.
fn end_to_end(parts: &[Part]) -> impl Iterator<Item = (usize, Part)> {
    parts.iter().filter(|part| part.bytes > 0).scan(0, |end, &part| {
        *end += part.bytes;
        Some((*end - part.bytes, part))
    })
}
