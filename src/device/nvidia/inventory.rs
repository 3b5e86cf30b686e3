//! The driver and the libraries that were found, as `troupe doctor` shows them.

use std::path::{Path, PathBuf};

use super::api::{BlasLt, Cudnn, Nccl, Nvrtc};
use super::driver_api::{self, Driver};
use crate::device::{DeviceError, Result};

#[derive(Debug)]
pub struct Library {
    pub name: &'static str,
    /// What cannot be done without the library.
    pub needed_for: &'static str,
    /// The copy that would be used, or an error that says where it was sought and what to install.
    pub found: Result<Installed>,
}

#[derive(Clone, Debug)]
pub struct Installed {
    pub version: String,
    /// A bare file name if the system's loader found it.
    pub path: PathBuf,
}

/// The driver and each library, as they would be used. Listing them needs no GPU.
pub fn libraries() -> Vec<Library> {
    let installed = |version, path: &Path| Installed { version, path: path.into() };
    let driver = Driver::get()
        .map(|driver| {
            let (major, minor) = driver.version();
            installed(format!("{major}.{minor}"), &driver.path)
        })
        .map_err(|fault| DeviceError {
            cause: format!("NVIDIA's driver is missing: {} {fault}", driver_api::FILE),
            advice: Some("to use a GPU, install NVIDIA's driver, version 525 or later".into()),
        });
    let nvrtc = Nvrtc::get().map(|x| installed(x.version(), &x.path));
    let blas = BlasLt::get().map(|x| installed(x.version(), &x.path));
    let cudnn = Cudnn::get().map(|x| installed(x.version(), &x.path));
    let nccl = Nccl::get().map(|x| installed(x.version(), &x.path));
    let library = |name, needed_for, found| Library { name, needed_for, found };
    vec![
        library("CUDA driver", "any GPU", driver),
        library("NVRTC", "any GPU", nvrtc),
        library("cuBLASLt", "any GPU", blas),
        library("cuDNN", "convolutions, and the fastest attention", cudnn),
        library("NCCL", "GPUs in several processes, and the fastest collectives", nccl),
    ]
}
