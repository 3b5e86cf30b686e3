//! Owned handles over the driver API.
//!
//! cudarc's safe layer tracks events, which breaks capture, and reports one thread's errors on
//! another. Here each call enters its own context, so a thread may touch several GPUs.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use bytes::Bytes;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use indicatif::HumanBytes;
use memmap2::{MmapMut, MmapRaw};
use rayon::prelude::*;

pub use super::driver_api::Address;
use super::driver_api::Driver;
use crate::compile::ALIGNMENT_BYTES;
use crate::device::{DeviceError, Result};

/// Every stream capture in progress holds this for reading.
static CAPTURES: RwLock<()> = RwLock::new(());

/// Runs a call that may wait for a whole context, which would end any thread's capture.
pub fn between_captures<T>(call: impl FnOnce() -> T) -> T {
    let _alone = CAPTURES.write().unwrap_or_else(PoisonError::into_inner);
    call()
}

pub(super) fn api() -> &'static Driver {
    Driver::get().expect("handles are made only after the GPUs were counted")
}

pub fn check(status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = c"".as_ptr();
    // SAFETY: the driver writes a pointer to a string that lasts, or null for an unknown status.
    let text = unsafe {
        (api().describe)(status, &mut text);
        if text.is_null() { c"" } else { CStr::from_ptr(text) }
    };
    let text = text.to_string_lossy();
    Err(DeviceError::new(format!("the CUDA driver reported {status:?}: {text}")))
}

/// The value that `call` writes through its pointer if it succeeds.
pub fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: the call succeeded, so it wrote the value.
    Ok(unsafe { value.assume_init() })
}

/// The driver's handle to a GPU, which gives its fixed properties without a context.
#[derive(Clone, Copy)]
pub struct GpuHandle(sys::CUdevice);

impl GpuHandle {
    /// The GPU `cuda:index`. The driver must have started.
    pub fn new(index: usize) -> Result<Self> {
        // SAFETY: the driver checks the index.
        output(|device| unsafe { (api().device)(device, index as i32) }).map(Self)
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: it writes at most that many bytes.
        check(unsafe { (api().device_name)(name.as_mut_ptr().cast(), name.len() as i32, self.0) })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
    }

    pub fn identity(self) -> Result<String> {
        // SAFETY: the device came from the driver.
        let uuid = output(|uuid| unsafe { (api().device_uuid)(uuid, self.0) })?;
        Ok(format!("{:032x}", u128::from_be_bytes(uuid)))
    }

    pub fn compute_capability(self) -> Result<(u32, u32)> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok((major, self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?))
    }

    pub fn multiprocessors(self) -> Result<usize> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize)
    }

    pub fn memory_bytes(self) -> Result<usize> {
        // SAFETY: the device came from the driver.
        output(|bytes| unsafe { (api().device_memory)(bytes, self.0) })
    }

    /// The GPU's free memory. This leaves no context behind, since each takes hundreds of
    /// megabytes.
    pub fn free_bytes(self) -> Result<usize> {
        let free = self.retain()?.free_bytes();
        // SAFETY: this releases only the reference taken above.
        check(between_captures(|| unsafe { (api().release_context)(self.0) }))?;
        free
    }

    fn retain(self) -> Result<CudaContext> {
        // SAFETY: the device came from the driver.
        let raw = output(|raw| unsafe { (api().retain_context)(raw, self.0) })?;
        Ok(CudaContext { raw, gpu: self })
    }

    fn attribute(self, name: Attribute) -> Result<u32> {
        // SAFETY: the device came from the driver.
        Ok(output(|value| unsafe { (api().device_attribute)(value, name, self.0) })? as u32)
    }
}

/// A GPU's primary context, which lasts as long as the process.
#[derive(Clone, Copy)]
pub struct CudaContext {
    raw: sys::CUcontext,
    pub gpu: GpuHandle,
}

impl CudaContext {
    /// The context of `cuda:index`. The driver must have started.
    pub fn of(index: usize) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<usize, CudaContext>> = Mutex::new(BTreeMap::new());
        let open = || OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&context) = open().get(&index) {
            return Ok(context);
        }
        let context = GpuHandle::new(index)?.retain()?;
        open().insert(index, context);
        Ok(context)
    }

    /// Makes this the calling thread's current context.
    pub fn enter(self) -> Result<()> {
        // SAFETY: the context is retained.
        check(unsafe { (api().enter_context)(self.raw) })
    }

    pub fn free_bytes(self) -> Result<usize> {
        self.enter()?;
        // SAFETY: both pointers are to live integers.
        output(|free| unsafe { (api().free_memory)(free, &mut 0) })
    }

    /// Lets this GPU write `other`'s memory directly, if it can. If it cannot, or already does,
    /// the call fails harmlessly: the driver then stages peer copies through the host.
    pub fn enable_peer_access(self, other: Self) -> Result<()> {
        self.enter()?;
        if self.raw != other.raw {
            // SAFETY: both contexts are retained.
            between_captures(|| unsafe { (api().enable_peer_access)(other.raw, 0) });
        }
        Ok(())
    }

    /// Destroys a handle of this context. A failure here has been or will be reported by another
    /// call.
    fn release(self, destroy: impl FnOnce() -> CUresult) {
        if self.enter().is_ok() {
            between_captures(destroy);
        }
    }
}

/// Uninitialised memory on a GPU. It is padded, so an aligned vector that starts in it ends in it.
pub struct GpuMemory {
    pub address: Address,
    pub bytes: usize,
    pub context: CudaContext,
}

impl GpuMemory {
    pub fn new(context: CudaContext, bytes: usize) -> Result<Self> {
        context.enter()?;
        let mut address = 0;
        let padded = bytes.max(1).next_multiple_of(ALIGNMENT_BYTES);
        // SAFETY: the pointer is to a live integer.
        match unsafe { (api().allocate)(&mut address, padded) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(DeviceError {
                cause: format!(
                    "cuda:{} is out of memory: {} more is needed, and {} of its {} is free",
                    context.gpu.0,
                    HumanBytes(bytes as u64),
                    HumanBytes(context.free_bytes()? as u64),
                    HumanBytes(context.gpu.memory_bytes()? as u64),
                ),
                advice: Some(
                    "use smaller micro-batches or more GPUs; `nvidia-smi` shows what else is \
                     using this one"
                        .into(),
                ),
            }),
            status => check(status).map(|()| Self { address, bytes, context }),
        }
    }

    /// The address at `offset_bytes`. Panics unless `bytes` from there lie within this memory.
    pub fn at(&self, offset_bytes: usize, bytes: usize) -> Address {
        let end = offset_bytes + bytes;
        assert!(end <= self.bytes, "bytes {offset_bytes}..{end} of a buffer of {}", self.bytes);
        self.address + offset_bytes as u64
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and its owners wait for their work before dropping it.
        self.context.release(|| unsafe { (api().free)(self.address) });
    }
}

/// Zeroed, page-locked host memory that every GPU can reach.
pub struct PinnedMemory {
    pages: MmapRaw,
    /// Where a GPU finds it.
    address: Address,
    pub bytes: usize,
    context: CudaContext,
}

impl PinnedMemory {
    /// The driver's own allocator takes small pages, on one core: 2 GB a second. So this takes huge
    /// ones on all cores, and then has the driver lock them.
    pub fn new(context: CudaContext, bytes: usize) -> Result<Self> {
        context.enter()?;
        let refusal = |error: &dyn Display| {
            let size = HumanBytes(bytes as u64);
            DeviceError::new(format!("cannot page-lock {size} of host memory: {error}"))
        };
        let mut pages = MmapMut::map_anon(bytes.max(1)).map_err(|error| refusal(&error))?;
        // Only a hint: all works without it.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        pages.par_chunks_mut(32 << 20).for_each(|piece| {
            piece.iter_mut().step_by(4 << 10).for_each(|byte| *byte = black_box(0));
        });
        let pages = MmapRaw::from(pages);
        let start = pages.as_mut_ptr().cast();
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is mapped until `drop` has unlocked it.
        between_captures(|| check(unsafe { (api().lock_pages)(start, pages.len(), flags) }))
            .map_err(|error| refusal(&error))?;
        let mut memory = Self { pages, address: 0, bytes, context };
        // SAFETY: the range has just been locked.
        memory.address = output(|address| unsafe { (api().locate_pages)(address, start, 0) })?;
        Ok(memory)
    }

    /// As [`GpuMemory::at`].
    pub fn address(&self, offset_bytes: usize, bytes: usize) -> Address {
        self.at(offset_bytes, bytes);
        self.address + offset_bytes as Address
    }

    /// # Safety
    /// Nothing else may use the range meanwhile.
    pub unsafe fn write(&self, offset_bytes: usize, bytes: &[u8]) {
        let to = self.at(offset_bytes, bytes.len()).cast();
        // SAFETY: the range is checked and initialised, and the caller keeps others off it.
        copy_in_parallel(bytes, unsafe { std::slice::from_raw_parts_mut(to, bytes.len()) });
    }

    /// # Safety
    /// Nothing may write to the range while the result lives.
    pub unsafe fn lend(self: &Arc<Self>, offset_bytes: usize, bytes: usize) -> Bytes {
        struct Lent {
            memory: Arc<PinnedMemory>,
            offset_bytes: usize,
            bytes: usize,
        }
        impl AsRef<[u8]> for Lent {
            fn as_ref(&self) -> &[u8] {
                let start = self.memory.at(self.offset_bytes, self.bytes).cast();
                // SAFETY: the range is checked, and the caller of `lend` keeps writers off it.
                unsafe { std::slice::from_raw_parts(start, self.bytes) }
            }
        }
        Bytes::from_owner(Lent { memory: self.clone(), offset_bytes, bytes })
    }

    /// # Safety
    /// No GPU may use the range while the slice lives.
    pub unsafe fn slice(&mut self, offset_bytes: usize, bytes: usize) -> &mut [u8] {
        // SAFETY: the range is checked and initialised, and the caller keeps GPUs off it.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset_bytes, bytes).cast(), bytes) }
    }

    fn at(&self, offset_bytes: usize, bytes: usize) -> *mut c_void {
        let end = offset_bytes + bytes;
        assert!(end <= self.bytes, "bytes {offset_bytes}..{end} of a buffer of {}", self.bytes);
        self.pages.as_mut_ptr().wrapping_add(offset_bytes).cast()
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: it is unlocked once, and its owners wait for their copies before dropping it.
        self.context.release(|| unsafe { (api().unlock_pages)(self.pages.as_mut_ptr().cast()) });
    }
}

/// Copies on several cores: one cannot keep up with the bus, least of all while it takes page
/// faults.
pub fn copy_in_parallel(from: &[u8], to: &mut [u8]) {
    const SHARE_BYTES: usize = 512 << 10;
    if from.len() <= 2 * SHARE_BYTES {
        return to.copy_from_slice(from);
    }
    let shares = to.par_chunks_mut(SHARE_BYTES).zip(from.par_chunks(SHARE_BYTES));
    shares.for_each(|(to, from)| to.copy_from_slice(from));
}

/// A queue of work. The addresses that its methods take must come from [`GpuMemory::at`], and all
/// memory must outlive the work.
pub struct Stream {
    pub raw: sys::CUstream,
    pub context: CudaContext,
}

impl Stream {
    pub fn new(context: CudaContext) -> Result<Self> {
        context.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current.
        Ok(Self { raw: output(|raw| unsafe { (api().create_stream)(raw, flags) })?, context })
    }

    pub fn zero(&self, memory: &GpuMemory) -> Result<()> {
        // SAFETY: the range is the memory's own.
        self.call(|raw| unsafe { (api().fill)(memory.address, 0, memory.bytes, raw) })
    }

    pub fn copy_in(
        &self,
        from: &PinnedMemory,
        offset: usize,
        to: Address,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: both ranges are checked.
        self.call(|raw| unsafe { (api().copy_in)(to, from.at(offset, bytes), bytes, raw) })
    }

    pub fn copy_out(
        &self,
        from: Address,
        to: &PinnedMemory,
        offset: usize,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: both ranges are checked.
        self.call(|raw| unsafe { (api().copy_out)(to.at(offset, bytes), from, bytes, raw) })
    }

    /// Copies between any two addresses, of GPUs or of pinned memory.
    pub fn copy_anywhere(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: both ranges are checked.
        self.call(|raw| unsafe { (api().copy_anywhere)(to, from, bytes, raw) })
    }

    /// Copies from this GPU to the GPU of `owner`, which may be the same one.
    pub fn copy(&self, from: Address, to: Address, owner: CudaContext, bytes: usize) -> Result<()> {
        let own = self.context.raw;
        // SAFETY: both ranges are checked, and both contexts retained.
        self.call(|raw| unsafe { (api().copy_to_peer)(to, owner.raw, from, own, bytes, raw) })
    }

    /// # Safety
    /// The kernel's parameters must be a prefix of `parameters`, and it must stay within the memory
    /// that they point to.
    pub unsafe fn launch(
        &self,
        function: Function,
        [blocks, threads]: [usize; 2],
        parameters: &[&[u8]],
    ) -> Result<()> {
        let blocks = u32::try_from(blocks).expect("no tensor has that many blocks");
        let mut pointers: Vec<*mut c_void> =
            parameters.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        let mut early_start = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes,
            hStream: self.raw,
            attrs: &mut early_start,
            numAttrs: function.starts_early.into(),
        };
        let pointers = pointers.as_mut_ptr();
        // SAFETY: the driver copies the parameters during the call; the caller promises the rest.
        self.call(|_| unsafe { (api().launch_kernel)(&config, function.raw, pointers, null_mut()) })
    }

    /// Records what `enqueue` puts on the stream, and runs none of it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        let (enqueued, recorded) = {
            let _capturing = CAPTURES.read().unwrap_or_else(PoisonError::into_inner);
            // Other stages go on allocating and copying meanwhile, which the global mode forbids.
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            // SAFETY: the stream is live, and the capture ends below whatever `enqueue` returns.
            self.call(|raw| unsafe { (api().begin_capture)(raw, mode) })?;
            // SAFETY: as above.
            (enqueue(), output(|graph| unsafe { (api().end_capture)(self.raw, graph) }))
        };
        // SAFETY: the recording is live until it is destroyed here, and the result copies it.
        let graph = recorded.and_then(|recording| unsafe {
            let raw = output(|raw| (api().instantiate_graph)(raw, recording, 0));
            (api().destroy_recording)(recording);
            Ok(CudaGraph { raw: raw?, context: self.context })
        });
        let graph = enqueued.and(graph)?;
        // SAFETY: both handles are live.
        self.call(|raw| unsafe { (api().upload_graph)(graph.raw, raw) })?;
        Ok(graph)
    }

    pub fn replay(&self, graph: &CudaGraph) -> Result<()> {
        // SAFETY: both handles are live.
        self.call(|raw| unsafe { (api().launch_graph)(graph.raw, raw) })
    }

    /// Records `event`, which must belong to this stream's GPU.
    pub fn record(&self, event: &CudaEvent) -> Result<()> {
        assert!(event.context.raw == self.context.raw, "an event of another GPU");
        // SAFETY: both handles are live.
        self.call(|raw| unsafe { (api().record_event)(event.raw, raw) })
    }

    /// Within a capture, makes each replay of the graph record `event`.
    pub fn record_on_replay(&self, event: &CudaEvent) -> Result<()> {
        let flag = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: both handles are live.
        self.call(|raw| unsafe { (api().record_event_with_flags)(event.raw, raw, flag) })
    }

    /// Holds later work, but not the host, until the event's last recording has passed.
    pub fn wait_for(&self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both handles are live.
        self.call(|raw| unsafe { (api().wait_for_event)(raw, event.raw, 0) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.call(|raw| unsafe { (api().synchronize_stream)(raw) })
    }

    fn call(&self, call: impl FnOnce(sys::CUstream) -> CUresult) -> Result<()> {
        self.context.enter()?;
        check(call(self.raw))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        self.context.release(|| unsafe { (api().destroy_stream)(self.raw) });
    }
}

/// A point in a stream. One that was never recorded has passed.
pub struct CudaEvent {
    raw: sys::CUevent,
    context: CudaContext,
}

impl CudaEvent {
    pub fn untimed(context: CudaContext) -> Result<Self> {
        Self::new(context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub fn timed(context: CudaContext) -> Result<Self> {
        Self::new(context, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn new(context: CudaContext, flags: sys::CUevent_flags) -> Result<Self> {
        context.enter()?;
        // SAFETY: the context is current.
        Ok(Self { raw: output(|raw| unsafe { (api().create_event)(raw, flags as u32) })?, context })
    }

    pub fn has_passed(&self) -> Result<bool> {
        self.context.enter()?;
        // SAFETY: the event is live.
        match unsafe { (api().query_event)(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status).map(|()| true),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the event is live.
        check(unsafe { (api().synchronize_event)(self.raw) })
    }

    /// The time between two events. Both must be timed, and have passed.
    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        self.context.enter()?;
        // SAFETY: both events are live.
        let milliseconds =
            output(|time| unsafe { (api().elapsed_milliseconds)(time, start.raw, self.raw) })?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once; the driver keeps it for any stream that still waits.
        self.context.release(|| unsafe { (api().destroy_event)(self.raw) });
    }
}

/// Captured work, ready to replay.
pub struct CudaGraph {
    raw: sys::CUgraphExec,
    context: CudaContext,
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once; the driver lets a replay in flight end.
        self.context.release(|| unsafe { (api().destroy_graph)(self.raw) });
    }
}

/// Machine code on a GPU.
pub struct CudaModule {
    raw: sys::CUmodule,
    context: CudaContext,
}

/// A kernel, which may be launched while its [`CudaModule`] lives.
#[derive(Clone, Copy)]
pub struct Function {
    raw: sys::CUfunction,
    shared_bytes: u32,
    /// Whether its blocks may start before the previous kernel ends, as `AWAIT_INPUTS` in
    /// `kernels/prelude.cuh` allows.
    starts_early: bool,
}

impl CudaModule {
    /// Loads `cubin`, which must come from NVRTC.
    pub fn new(context: CudaContext, cubin: &[u8]) -> Result<Self> {
        context.enter()?;
        // SAFETY: a whole cubin states its own length.
        let raw = output(|raw| unsafe { (api().load_module)(raw, cubin.as_ptr().cast()) })?;
        Ok(Self { raw, context })
    }

    /// The kernel `name`, whose blocks each get so much dynamic shared memory.
    pub fn function(&self, name: &CStr, shared_bytes: usize) -> Result<Function> {
        self.context.enter()?;
        // SAFETY: the module is live.
        let raw = output(|raw| unsafe { (api().find_function)(raw, self.raw, name.as_ptr()) })?;
        if shared_bytes > 0 {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function has just been found.
            check(unsafe { (api().set_function)(raw, limit, shared_bytes as i32) })?;
        }
        // Earlier drivers cannot capture such a launch.
        let starts_early =
            self.context.gpu.compute_capability()?.0 >= 9 && api().version() >= (12, 3);
        Ok(Function { raw, shared_bytes: shared_bytes as u32, starts_early })
    }
}

impl Drop for CudaModule {
    fn drop(&mut self) {
        // SAFETY: it is unloaded once, and its owners wait for their work before dropping it.
        self.context.release(|| unsafe { (api().unload_module)(self.raw) });
    }
}

// SAFETY: the driver's handles may be used from any thread that has entered their context.
unsafe impl Send for CudaContext {}
// SAFETY: as above, and a context is never changed.
unsafe impl Sync for CudaContext {}
// SAFETY: as for `CudaContext`.
unsafe impl Send for CudaEvent {}
// SAFETY: as for `CudaContext`.
unsafe impl Send for CudaModule {}
// SAFETY: as for `CudaContext`.
unsafe impl Send for Function {}
// SAFETY: it owns its memory, as a `Vec` does.
unsafe impl Send for PinnedMemory {}
// SAFETY: its methods that touch the memory through `&self` are unsafe.
unsafe impl Sync for PinnedMemory {}
