//! The functions of NVRTC, cuBLASLt, cuDNN and NCCL that troupe calls, with cudarc's types.
//!
//! cudarc's own bindings open a library by bare name, so they cannot reach a wheel without a
//! restart under another `LD_LIBRARY_PATH`, and they panic when a library or symbol is missing.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::sync::LazyLock;

use cudarc::cublaslt::sys as lt;
use cudarc::cudnn::sys as dnn;
use cudarc::driver::sys::CUstream;
use cudarc::nvrtc::sys as rtc;
use libloading::Library;

use super::functions::functions;
use super::machine::{OldGpus, cuda_majors, old_gpus};
use super::search::{LibrarySpec, MissingLibrary};
use crate::device::{DeviceError, Result};
use crate::tensor::map_file;

/// Gives a table a `get`, which finds the library on first use and keeps it for good.
macro_rules! found_once {
    ($table:ident, $wanted:expr, $bind:expr) => {
        impl $table {
            pub fn get() -> Result<&'static Self> {
                static TABLE: LazyLock<Result<$table, MissingLibrary>> =
                    LazyLock::new(|| $wanted.open($bind));
                TABLE.as_ref().map_err(DeviceError::from)
            }
        }
    };
}

found_once!(Nvrtc, NVRTC, Nvrtc::bind);
found_once!(BlasLt, BLAS_LT, BlasLt::bind);
found_once!(Cudnn, CUDNN, Cudnn::bind_if_usable);
found_once!(Nccl, NCCL, Nccl::bind_if_usable);

const NVRTC: LibrarySpec = LibrarySpec {
    name: "NVRTC",
    file: |cuda| format!("libnvrtc.so.{cuda}"),
    companions: &["libnvrtc-builtins.so.*"],
};
const BLAS_LT: LibrarySpec = LibrarySpec {
    name: "cuBLASLt",
    file: |cuda| format!("libcublasLt.so.{cuda}"),
    companions: &[],
};
const CUDNN: LibrarySpec = LibrarySpec {
    name: "cuDNN",
    file: |_| "libcudnn.so.9".into(),
    companions: &["libcudnn_graph.so.9", "libcudnn_engines_*.so.9", "libcudnn_heuristic.so.9"],
};
const NCCL: LibrarySpec =
    LibrarySpec { name: "NCCL", file: |_| "libnccl.so.2".into(), companions: &[] };

/// Zero for success. A newer library may return codes that cudarc's enums lack.
pub type StatusCode = c_int;

functions! {
    Nvrtc;
    get_version = nvrtcVersion(*mut c_int, *mut c_int) -> StatusCode;
    create = nvrtcCreateProgram(
        *mut rtc::nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
        *const *const c_char
    ) -> StatusCode;
    compile = nvrtcCompileProgram(rtc::nvrtcProgram, c_int, *const *const c_char) -> StatusCode;
    log_size = nvrtcGetProgramLogSize(rtc::nvrtcProgram, *mut usize) -> StatusCode;
    log = nvrtcGetProgramLog(rtc::nvrtcProgram, *mut c_char) -> StatusCode;
    cubin_size = nvrtcGetCUBINSize(rtc::nvrtcProgram, *mut usize) -> StatusCode;
    cubin = nvrtcGetCUBIN(rtc::nvrtcProgram, *mut c_char) -> StatusCode;
    destroy = nvrtcDestroyProgram(*mut rtc::nvrtcProgram) -> StatusCode;
}

type Product = lt::cublasLtMatmulDesc_t;
type MatrixLayout = lt::cublasLtMatrixLayout_t;
type Preference = lt::cublasLtMatmulPreference_t;

functions! {
    BlasLt;
    get_version = cublasLtGetVersion() -> usize;
    describe = cublasLtGetStatusString(StatusCode) -> *const c_char;
    create = cublasLtCreate(*mut lt::cublasLtHandle_t) -> StatusCode;
    destroy = cublasLtDestroy(lt::cublasLtHandle_t) -> StatusCode;
    create_product = cublasLtMatmulDescCreate(
        *mut Product, lt::cublasComputeType_t, lt::cudaDataType
    ) -> StatusCode;
    set_product = cublasLtMatmulDescSetAttribute(
        Product, lt::cublasLtMatmulDescAttributes_t, *const c_void, usize
    ) -> StatusCode;
    destroy_product = cublasLtMatmulDescDestroy(Product) -> StatusCode;
    create_layout = cublasLtMatrixLayoutCreate(
        *mut MatrixLayout, lt::cudaDataType, u64, u64, i64
    ) -> StatusCode;
    set_layout = cublasLtMatrixLayoutSetAttribute(
        MatrixLayout, lt::cublasLtMatrixLayoutAttribute_t, *const c_void, usize
    ) -> StatusCode;
    destroy_layout = cublasLtMatrixLayoutDestroy(MatrixLayout) -> StatusCode;
    create_preference = cublasLtMatmulPreferenceCreate(*mut Preference) -> StatusCode;
    set_preference = cublasLtMatmulPreferenceSetAttribute(
        Preference, lt::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
    ) -> StatusCode;
    destroy_preference = cublasLtMatmulPreferenceDestroy(Preference) -> StatusCode;
    heuristic = cublasLtMatmulAlgoGetHeuristic(
        lt::cublasLtHandle_t, Product, MatrixLayout, MatrixLayout, MatrixLayout, MatrixLayout, Preference, c_int,
        *mut lt::cublasLtMatmulHeuristicResult_t, *mut c_int
    ) -> StatusCode;
    multiply = cublasLtMatmul(
        lt::cublasLtHandle_t, Product, *const f32, u64, MatrixLayout, u64, MatrixLayout, *const f32, u64,
        MatrixLayout, u64, MatrixLayout, *const lt::cublasLtMatmulAlgo_t, u64, usize, lt::cudaStream_t
    ) -> StatusCode;
}

type RawDescriptor = dnn::cudnnBackendDescriptor_t;

functions! {
    Cudnn;
    get_version = cudnnGetVersion() -> usize;
    last_error = cudnnGetLastErrorString(*mut c_char, usize) -> ();
    create = cudnnCreate(*mut dnn::cudnnHandle_t) -> StatusCode;
    destroy = cudnnDestroy(dnn::cudnnHandle_t) -> StatusCode;
    set_stream = cudnnSetStream(dnn::cudnnHandle_t, dnn::cudaStream_t) -> StatusCode;
    create_descriptor = cudnnBackendCreateDescriptor(
        dnn::cudnnBackendDescriptorType_t, *mut RawDescriptor
    ) -> StatusCode;
    destroy_descriptor = cudnnBackendDestroyDescriptor(RawDescriptor) -> StatusCode;
    set = cudnnBackendSetAttribute(
        RawDescriptor, dnn::cudnnBackendAttributeName_t, dnn::cudnnBackendAttributeType_t, i64,
        *const c_void
    ) -> StatusCode;
    read = cudnnBackendGetAttribute(
        RawDescriptor, dnn::cudnnBackendAttributeName_t, dnn::cudnnBackendAttributeType_t, i64,
        *mut i64, *mut c_void
    ) -> StatusCode;
    finalize = cudnnBackendFinalize(RawDescriptor) -> StatusCode;
    execute = cudnnBackendExecute(dnn::cudnnHandle_t, RawDescriptor, RawDescriptor) -> StatusCode;
}

type Communicator = *mut c_void;

/// `ncclUniqueId`: the token by which the two ends of an NCCL channel find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct NcclId(pub [u8; 128]);

functions! {
    Nccl;
    get_version = ncclGetVersion(*mut c_int) -> StatusCode;
    describe = ncclGetErrorString(StatusCode) -> *const c_char;
    last_error = ncclGetLastError(Communicator) -> *const c_char;
    unique_id = ncclGetUniqueId(*mut NcclId) -> StatusCode;
    join = ncclCommInitRank(*mut Communicator, c_int, NcclId, c_int) -> StatusCode;
    send = ncclSend(u64, usize, c_int, c_int, Communicator, CUstream) -> StatusCode;
    receive = ncclRecv(u64, usize, c_int, c_int, Communicator, CUstream) -> StatusCode;
    all_reduce = ncclAllReduce(u64, u64, usize, c_int, c_int, Communicator, CUstream) -> StatusCode;
    reduce_scatter = ncclReduceScatter(
        u64, u64, usize, c_int, c_int, Communicator, CUstream
    ) -> StatusCode;
    all_gather = ncclAllGather(u64, u64, usize, c_int, Communicator, CUstream) -> StatusCode;
    reduce = ncclReduce(u64, u64, usize, c_int, c_int, c_int, Communicator, CUstream) -> StatusCode;
    broadcast = ncclBroadcast(u64, u64, usize, c_int, c_int, Communicator, CUstream) -> StatusCode;
    start_group = ncclGroupStart() -> StatusCode;
    end_group = ncclGroupEnd() -> StatusCode;
    late_error = ncclCommGetAsyncError(Communicator, *mut StatusCode) -> StatusCode;
    abort = ncclCommAbort(Communicator) -> StatusCode;
}

impl Nccl {
    /// NCCL has no function that gives its CUDA version, but its file holds a banner such as
    /// `NCCL version 2.28.9+cuda13.0`. The system's loader is trusted to suit the system's driver.
    fn bind_if_usable(library: Library, path: &Path) -> Result<Self, String> {
        const BANNER: &[u8] = b"+cuda";
        let built_for = || {
            let bytes = map_file(path).ok()?;
            let major = memchr::memmem::find(&bytes, BANNER)? + BANNER.len();
            str::from_utf8(bytes.get(major..major + 2)?).ok()?.parse().ok()
        };
        built_for().map_or(Ok(()), require_cuda)?;
        Self::bind(library, path)
    }

    pub fn version(&self) -> String {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { (self.get_version)(&mut version) };
        dotted(version as usize)
    }
}

impl Nvrtc {
    pub fn version(&self) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { (self.get_version)(&mut major, &mut minor) };
        format!("{major}.{minor}")
    }
}

impl BlasLt {
    pub fn version(&self) -> String {
        // SAFETY: it takes nothing.
        dotted(unsafe { (self.get_version)() })
    }
}

impl Cudnn {
    fn bind_if_usable(library: Library, path: &Path) -> Result<Self, String> {
        // SAFETY: the type is that of the library's header, and the function takes nothing.
        let runtime = unsafe {
            library.get::<unsafe extern "C" fn() -> usize>("cudnnGetCudartVersion").map(|get| get())
        };
        runtime.map_or(Ok(()), |version| require_cuda(version as u32 / 1000))?;
        let cudnn = Self::bind(library, path)?;
        if cudnn.version_number() >= 91100 && old_gpus() == OldGpus::All {
            return Err(format!("is {}, which needs a GPU of sm_75 or later", cudnn.version()));
        }
        Ok(cudnn)
    }

    pub fn version(&self) -> String {
        dotted(self.version_number())
    }

    /// The version as one number: 91900 for 9.19.0.
    pub fn version_number(&self) -> usize {
        // SAFETY: it takes nothing.
        unsafe { (self.get_version)() }
    }
}

/// Refuses a library that was built for a major version of CUDA which cannot run here. cuDNN and
/// NCCL need this check, because their files have the same name under every version.
fn require_cuda(major: u32) -> Result<(), String> {
    match cuda_majors() {
        majors if majors.contains(&major) => Ok(()),
        majors => Err(format!("is for CUDA {major}, and this machine runs CUDA {}", majors[0])),
    }
}

/// A version number as text: 9.19.0 for 91900.
pub fn dotted(version: usize) -> String {
    format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
}
