//! Moves transfer buffers from a GPU of one process to a GPU of another, by NCCL's send and receive.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::device::nvidia::api::{Nccl, NcclId, StatusCode};
use crate::device::nvidia::driver::{Address, GpuMemory, Stream};
use crate::device::nvidia::gpus;
use crate::device::transfer::TransferBuffer;
use crate::device::{DeviceError, Result};

/// `ncclUint8`.
const BYTES: c_int = 1;

/// Serialises calls to NCCL, which forbids parallel calls on communicators that share a GPU. Once a
/// channel has joined, none of its calls waits for the far side, so the lock is held only briefly.
static CALLS: Mutex<()> = Mutex::new(());

/// An NCCL communicator of two ranks, used in one direction. It has a stream of its own, so that
/// stages go on computing, and lasts until it is aborted or the process ends.
pub struct NcclChannel {
    nccl: &'static Nccl,
    /// Null once it has been aborted.
    communicator: AtomicPtr<c_void>,
    sends: bool,
    stream: Stream,
}

impl NcclId {
    pub fn fresh() -> Result<Self> {
        let nccl = Nccl::get()?;
        let mut id = Self::default();
        // SAFETY: the pointer is to a live id.
        check(nccl, unsafe { (nccl.unique_id)(&mut id) }).map(|()| id)
    }
}

impl Default for NcclId {
    fn default() -> Self {
        Self([0; 128])
    }
}

impl NcclChannel {
    /// Opens this end of a channel on `cuda:index`, and waits for the far side. No other channel
    /// may be in use meanwhile.
    pub fn join(index: usize, id: NcclId, sends: bool) -> Result<Self> {
        let nccl = Nccl::get()?;
        let context = gpus::open(index)?;
        let mut raw = null_mut();
        let stream = Stream::new(context)?;
        let word = GpuMemory::new(context, 4)?;
        // SAFETY: the pointer is to a live handle, and making the stream entered the context.
        check(nccl, unsafe { (nccl.join)(&mut raw, 2, id, c_int::from(!sends)) })?;
        let channel = Self { nccl, communicator: raw.into(), sends, stream };
        // The first transfer also connects, and is the only one that blocks its caller.
        channel.transfer(word.address, word.bytes)?;
        channel.stream.synchronize().map(|()| channel)
    }

    /// Starts to send or to receive the first `bytes` of a transfer buffer on the channel's GPU. A
    /// send starts only once the buffer is full, so that the far GPU is not kept waiting in its
    /// receive.
    pub fn start_transfer(&self, transfer_buffer: &mut TransferBuffer, bytes: usize) -> Result<()> {
        let transfer = |address| {
            let _lock = lock_calls();
            self.transfer(address, bytes)
        };
        transfer_buffer.on_gpu().transfer_with(&self.stream, self.sends, bytes, transfer)
    }

    /// Returns the error of any transfer that has failed. A failed transfer never ends by itself.
    pub fn check(&self) -> Result<()> {
        let _lock = lock_calls();
        let mut status = 0;
        // SAFETY: the communicator is live while the lock is held, and so is the integer.
        check(self.nccl, unsafe { (self.nccl.late_error)(self.communicator()?, &mut status) })?;
        check(self.nccl, status)
    }

    /// Ends the channel's transfers, and leaves the contents of their buffers undefined.
    pub fn abort(&self) {
        let lock = lock_calls();
        let raw = self.communicator.swap(null_mut(), Ordering::Relaxed);
        // An abort waits for other channels' kernels, so all channels must be able to abort at
        // once.
        drop(lock);
        if !raw.is_null() && self.stream.context.enter().is_ok() {
            // SAFETY: it is aborted once, and no later holder of the lock finds it.
            unsafe { (self.nccl.abort)(raw) };
        }
    }

    fn transfer(&self, address: Address, bytes: usize) -> Result<()> {
        self.stream.context.enter()?;
        let call = if self.sends { self.nccl.send } else { self.nccl.receive };
        let peer = c_int::from(self.sends);
        let communicator = self.communicator()?;
        // SAFETY: the range was checked, and its owner waits for the stream before freeing it.
        check(self.nccl, unsafe {
            call(address, bytes, BYTES, peer, communicator, self.stream.raw)
        })
    }

    fn communicator(&self) -> Result<*mut c_void> {
        let raw = self.communicator.load(Ordering::Relaxed);
        (!raw.is_null()).then_some(raw).ok_or_else(|| DeviceError::new("NCCL has been aborted"))
    }
}

// SAFETY: any thread may use a stream, and `CALLS` serialises calls on the communicator.
unsafe impl Send for NcclChannel {}
// SAFETY: as above.
unsafe impl Sync for NcclChannel {}

fn lock_calls() -> MutexGuard<'static, ()> {
    CALLS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn check(nccl: &Nccl, status: StatusCode) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: both return strings that last, and the second ignores its argument.
    let [kind, detail] = unsafe { [(nccl.describe)(status), (nccl.last_error)(null_mut())] }
        .map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    Err(DeviceError {
        cause: format!("NCCL reported {kind}. {detail}").trim_end().into(),
        advice: Some(
            "NCCL_DEBUG=INFO says more, and NCCL_SOCKET_IFNAME chooses the network. Processes that \
             share a GPU need an NCCL_HOSTID each. `pipeline.peer_copy = false` does without NCCL"
                .into(),
        ),
    })
}
