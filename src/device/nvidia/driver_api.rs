//! The functions of NVIDIA's driver that troupe calls, with cudarc's types.
//!
//! cudarc's own bindings try `libcuda.so` first. A toolkit ships a stub of that name for linking,
//! which would hide the driver whenever the stub's folder is on the loader's path.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::LazyLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUfunction_attribute, CUgraph,
    CUgraphExec, CUlaunchConfig, CUmodule, CUresult, CUstream, CUstreamCaptureMode, CUtensorMap,
    CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};

use super::functions::functions;

pub const FILE: &str = "libcuda.so.1";

/// A location in a GPU's memory.
pub type Address = u64;

functions! {
    Driver;
    get_version = cuDriverGetVersion(*mut c_int) -> CUresult;
    start = cuInit(c_uint) -> CUresult;
    describe = cuGetErrorString(CUresult, *mut *const c_char) -> CUresult;

    device_count = cuDeviceGetCount(*mut c_int) -> CUresult;
    device = cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
    device_name = cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
    device_uuid = cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice) -> CUresult;
    device_memory = cuDeviceTotalMem_v2(*mut usize, CUdevice) -> CUresult;
    device_attribute = cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> CUresult;

    retain_context = cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
    release_context = cuDevicePrimaryCtxRelease_v2(CUdevice) -> CUresult;
    enter_context = cuCtxSetCurrent(CUcontext) -> CUresult;
    enable_peer_access = cuCtxEnablePeerAccess(CUcontext, c_uint) -> CUresult;

    free_memory = cuMemGetInfo_v2(*mut usize, *mut usize) -> CUresult;
    allocate = cuMemAlloc_v2(*mut Address, usize) -> CUresult;
    free = cuMemFree_v2(Address) -> CUresult;
    lock_pages = cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> CUresult;
    locate_pages = cuMemHostGetDevicePointer_v2(*mut Address, *mut c_void, c_uint) -> CUresult;
    unlock_pages = cuMemHostUnregister(*mut c_void) -> CUresult;
    fill = cuMemsetD8Async(Address, u8, usize, CUstream) -> CUresult;
    copy_in = cuMemcpyHtoDAsync_v2(Address, *const c_void, usize, CUstream) -> CUresult;
    copy_out = cuMemcpyDtoHAsync_v2(*mut c_void, Address, usize, CUstream) -> CUresult;
    copy_anywhere = cuMemcpyAsync(Address, Address, usize, CUstream) -> CUresult;
    copy_to_peer = cuMemcpyPeerAsync(
        Address, CUcontext, Address, CUcontext, usize, CUstream
    ) -> CUresult;

    create_stream = cuStreamCreate(*mut CUstream, c_uint) -> CUresult;
    destroy_stream = cuStreamDestroy_v2(CUstream) -> CUresult;
    synchronize_stream = cuStreamSynchronize(CUstream) -> CUresult;
    wait_for_event = cuStreamWaitEvent(CUstream, CUevent, c_uint) -> CUresult;

    create_event = cuEventCreate(*mut CUevent, c_uint) -> CUresult;
    destroy_event = cuEventDestroy_v2(CUevent) -> CUresult;
    record_event = cuEventRecord(CUevent, CUstream) -> CUresult;
    record_event_with_flags = cuEventRecordWithFlags(CUevent, CUstream, c_uint) -> CUresult;
    query_event = cuEventQuery(CUevent) -> CUresult;
    synchronize_event = cuEventSynchronize(CUevent) -> CUresult;
    elapsed_milliseconds = cuEventElapsedTime(*mut f32, CUevent, CUevent) -> CUresult;

    begin_capture = cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode) -> CUresult;
    end_capture = cuStreamEndCapture(CUstream, *mut CUgraph) -> CUresult;
    destroy_recording = cuGraphDestroy(CUgraph) -> CUresult;
    instantiate_graph = cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64) -> CUresult;
    upload_graph = cuGraphUpload(CUgraphExec, CUstream) -> CUresult;
    launch_graph = cuGraphLaunch(CUgraphExec, CUstream) -> CUresult;
    destroy_graph = cuGraphExecDestroy(CUgraphExec) -> CUresult;

    load_module = cuModuleLoadData(*mut CUmodule, *const c_void) -> CUresult;
    unload_module = cuModuleUnload(CUmodule) -> CUresult;
    find_function = cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> CUresult;
    set_function = cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int) -> CUresult;
    encode_tensor_map = cuTensorMapEncodeTiled(
        *mut CUtensorMap, CUtensorMapDataType, u32, Address, *const u64, *const u64, *const u32,
        *const u32, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
        CUtensorMapFloatOOBfill
    ) -> CUresult;
    launch_kernel = cuLaunchKernelEx(
        *const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void
    ) -> CUresult;
}

impl Driver {
    /// The error completes a sentence whose subject is [`FILE`].
    pub fn get() -> Result<&'static Self, &'static str> {
        static TABLE: LazyLock<Result<Driver, String>> = LazyLock::new(|| {
            // SAFETY: opening the driver runs only its own initialisers.
            let library = unsafe { libloading::Library::new(FILE) };
            Driver::bind(library.map_err(|_| "is not on the loader's path")?, Path::new(FILE))
        });
        TABLE.as_ref().map_err(String::as_str)
    }

    /// The newest CUDA that the driver runs, as major and minor. Asking does not start the driver.
    pub fn version(&self) -> (u32, u32) {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { (self.get_version)(&mut version) };
        (version as u32 / 1000, version as u32 % 1000 / 10)
    }
}
