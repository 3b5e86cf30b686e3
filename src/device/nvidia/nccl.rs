//! NCCL's communicators, and the operations that one rank issues on them.
//!
//! NCCL can deadlock unless all GPUs issue their operations in one order, over all communicators. That
//! order is the caller's to keep, from one thread for each GPU.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::api::{Nccl, NcclId, StatusCode};
use super::driver::{Address, CudaContext, Stream};
use super::gpus;
use crate::device::{DeviceError, Result};
use crate::graph::Reduction;
use crate::tensor::DType;

/// `ncclUint8`.
const BYTES: c_int = 1;

/// A call that takes longer than this is waiting for another rank, and only an abort will end it.
const LONGEST_CALL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Operation {
    AllReduce,
    ReduceScatter,
    AllGather,
    Reduce,
    Broadcast,
    Send,
    Receive,
}

/// One rank's part in an operation. `M` is a range of memory.
#[derive(Clone, Copy)]
pub struct Call<M> {
    pub operation: Operation,
    /// The root of a reduce or a broadcast, or the other end of a message.
    pub peer: usize,
    pub reduction: Reduction,
    pub dtype: DType,
    /// The same range as the result makes it work in place.
    pub input: M,
    pub result: M,
}

/// One GPU's membership of a group. It lasts until it is aborted or the process ends.
pub struct Communicator {
    nccl: &'static Nccl,
    /// Null once it has been aborted.
    raw: AtomicPtr<c_void>,
    in_use: Mutex<()>,
    context: CudaContext,
    pub rank: usize,
    pub ranks: usize,
}

impl Operation {
    pub fn name(self) -> &'static str {
        ["all_reduce", "reduce_scatter", "all_gather", "reduce", "broadcast", "send", "receive"]
            [self as usize]
    }
}

impl<M: Copy> Call<M> {
    /// One that sums, if it reduces, and leaves its result where its input was.
    pub fn in_place(operation: Operation, peer: usize, dtype: DType, memory: M) -> Self {
        Self { operation, peer, reduction: Reduction::Sum, dtype, input: memory, result: memory }
    }

    pub fn map<N>(self, locate: impl Fn(M) -> N) -> Call<N> {
        let Self { operation, peer, reduction, dtype, input, result } = self;
        Call { operation, peer, reduction, dtype, input: locate(input), result: locate(result) }
    }
}

impl NcclId {
    /// This process then serves the group's ranks while they join.
    pub fn fresh() -> Result<Self> {
        let nccl = Nccl::get()?;
        let mut id = Self([0; 128]);
        // SAFETY: the pointer is to a live id.
        check(nccl, unsafe { (nccl.unique_id)(&mut id) }).map(|()| id)
    }
}

pub fn has_nccl() -> bool {
    Nccl::get().is_ok()
}

impl Communicator {
    /// Joins on `cuda:index`, and waits for the other ranks.
    pub fn join(index: usize, id: NcclId, rank: usize, ranks: usize) -> Result<Self> {
        let (nccl, context) = (Nccl::get()?, gpus::open(index)?);
        let mut raw = null_mut();
        context.enter()?;
        // SAFETY: the pointer is to a live handle.
        check(nccl, unsafe { (nccl.join)(&mut raw, ranks as c_int, id, rank as c_int) })?;
        Ok(Self { nccl, raw: raw.into(), in_use: Mutex::default(), context, rank, ranks })
    }

    /// Queues `calls` as one group. Each range is an address and its bytes, and must outlive the
    /// work. NCCL connects on first use, so this may wait for the other ranks to make their calls.
    pub(in crate::device) fn issue(
        &self,
        stream: &Stream,
        calls: &[Call<(Address, usize)>],
    ) -> Result<()> {
        self.context.enter()?;
        let (_in_use, raw) = self.lock()?;
        // SAFETY: it takes no argument, and the group ends below whatever its calls return.
        check(self.nccl, unsafe { (self.nccl.start_group)() })?;
        let added = calls.iter().try_for_each(|call| self.add_to_group(raw, stream, call));
        // SAFETY: as above.
        added.and(check(self.nccl, unsafe { (self.nccl.end_group)() }))
    }

    /// Returns the error of any operation that has failed. Such an operation never ends by itself.
    pub fn check(&self) -> Result<()> {
        let (_in_use, raw) = match self.in_use.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(()),
            in_use => (in_use, self.raw()?),
        };
        let mut status = 0;
        // SAFETY: the communicator is live while the lock is held, and so is the integer.
        check(self.nccl, unsafe { (self.nccl.late_error)(raw, &mut status) })?;
        check(self.nccl, status)
    }

    /// Ends its operations, and leaves their results undefined. An abort waits for the kernels of the
    /// GPU's other communicators, so each needs a thread of its own.
    pub fn abort(&self) {
        let (raw, began) = (self.raw.swap(null_mut(), Ordering::SeqCst), Instant::now());
        let is_in_use = || matches!(self.in_use.try_lock(), Err(TryLockError::WouldBlock));
        while is_in_use() && began.elapsed() < LONGEST_CALL {
            sleep(LONGEST_CALL / 1000);
        }
        if !raw.is_null() && self.context.enter().is_ok() {
            // SAFETY: it is aborted once, and no later call finds it. A call that is still under way
            // is blocked, and NCCL releases that before it frees anything.
            unsafe { (self.nccl.abort)(raw) };
        }
    }

    fn add_to_group(
        &self,
        raw: *mut c_void,
        stream: &Stream,
        call: &Call<(Address, usize)>,
    ) -> Result<()> {
        let Call { operation, input: (from, input_bytes), result: (to, result_bytes), .. } = *call;
        let bytes = input_bytes.min(result_bytes);
        let sizes = match operation {
            Operation::ReduceScatter => [self.ranks * bytes, bytes],
            Operation::AllGather => [bytes, self.ranks * bytes],
            _ => [bytes; 2],
        };
        assert_eq!([input_bytes, result_bytes], sizes, "the sizes of {operation:?}");
        let (count, dtype) = (bytes / call.dtype.bytes(), type_code(call.dtype));
        let reduction = match call.reduction {
            Reduction::Sum => 0,
            Reduction::Max => 2,
        };
        let (nccl, peer, on) = (self.nccl, call.peer as c_int, stream.raw);
        // SAFETY: the communicator is live, and the ranges have the sizes that NCCL takes them to have.
        check(nccl, unsafe {
            match operation {
                Operation::AllReduce => {
                    (nccl.all_reduce)(from, to, count, dtype, reduction, raw, on)
                }
                Operation::ReduceScatter => {
                    (nccl.reduce_scatter)(from, to, count, dtype, reduction, raw, on)
                }
                Operation::Reduce => {
                    (nccl.reduce)(from, to, count, dtype, reduction, peer, raw, on)
                }
                Operation::AllGather => (nccl.all_gather)(from, to, bytes, BYTES, raw, on),
                Operation::Broadcast => (nccl.broadcast)(from, to, bytes, BYTES, peer, raw, on),
                Operation::Send => (nccl.send)(from, bytes, BYTES, peer, raw, on),
                Operation::Receive => (nccl.receive)(to, bytes, BYTES, peer, raw, on),
            }
        })
    }

    fn lock(&self) -> Result<(MutexGuard<'_, ()>, *mut c_void)> {
        let in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        Ok((in_use, self.raw()?))
    }

    fn raw(&self) -> Result<*mut c_void> {
        let raw = self.raw.load(Ordering::SeqCst);
        (!raw.is_null()).then_some(raw).ok_or_else(|| DeviceError::new("NCCL has been aborted"))
    }
}

/// An `ncclDataType_t`. FP8 is only ever moved.
fn type_code(dtype: DType) -> c_int {
    match dtype {
        DType::I8 => 0,
        DType::Bool | DType::E4m3 | DType::E5m2 => BYTES,
        DType::I64 => 4,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::Bf16 => 9,
    }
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
