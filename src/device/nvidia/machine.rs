//! What this machine's driver and GPUs are, as far as that decides which libraries can run on them.

use std::env;

use cudarc::driver::sys::CUresult;

use super::driver::{GpuHandle, check, output};
use super::driver_api::{self, Driver};
use crate::device::{DeviceError, Result};

/// Whether NVIDIA's driver is installed. Asking does not start it.
pub fn has_driver() -> bool {
    Driver::get().is_ok()
}

/// How many GPUs are visible. Asking starts the driver.
pub fn gpu_count() -> Result<usize> {
    let hidden =
        env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty() || list == "-1");
    if hidden {
        return Ok(0);
    }
    let fault = match start_driver() {
        Ok(count) => return Ok(count),
        Err(fault) => fault,
    };
    if glob::glob("/dev/nvidia[0-9]*").is_ok_and(|mut nodes| nodes.next().is_none()) {
        return Ok(0);
    }
    Err(DeviceError {
        cause: format!("this machine has an NVIDIA GPU, but {fault}"),
        advice: Some(
            "install NVIDIA's driver, version 525 or later, and check it with `nvidia-smi`; start \
             a container with `--gpus all`; or set CUDA_VISIBLE_DEVICES to nothing to use the CPU"
                .into(),
        ),
    })
}

/// The number of GPUs, or what is wrong with the driver.
fn start_driver() -> Result<usize> {
    let driver = Driver::get().map_err(|fault| {
        DeviceError::new(format!("its driver's library, {}, {fault}", driver_api::FILE))
    })?;
    if let (major @ ..12, minor) = driver.version() {
        return Err(DeviceError::new(format!("its driver runs only CUDA {major}.{minor}")));
    }
    // SAFETY: it takes only flags, which must be zero.
    match unsafe { (driver.start)(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
        status => check(status)?,
    }
    // SAFETY: the driver has started.
    Ok(output(|count| unsafe { (driver.device_count)(count) })? as usize)
}

/// The compute capability of `cuda:index`, if this machine has such a GPU.
pub fn compute_capability(index: usize) -> Option<(u32, u32)> {
    gpu_count().ok().filter(|&count| index < count)?;
    GpuHandle::new(index).and_then(GpuHandle::compute_capability).ok()
}

/// How many of the visible GPUs are older than sm_75, which CUDA 13 and cuDNN 9.11 dropped.
#[derive(Clone, Copy, PartialEq)]
pub enum OldGpus {
    None,
    Some,
    All,
}

pub fn old_gpus() -> OldGpus {
    let capabilities = Vec::from_iter((0..).map_while(compute_capability));
    match capabilities.iter().filter(|&&capability| capability < (7, 5)).count() {
        0 => OldGpus::None,
        count if count < capabilities.len() => OldGpus::Some,
        _ => OldGpus::All,
    }
}

/// The major versions of CUDA whose libraries can run here, best first.
pub fn cuda_majors() -> &'static [u32] {
    let has_old_driver = Driver::get().is_ok_and(|driver| driver.version().0 < 13);
    match old_gpus() {
        _ if has_old_driver => &[12],
        OldGpus::All => &[12],
        OldGpus::Some => &[12, 13],
        OldGpus::None => &[13, 12],
    }
}
