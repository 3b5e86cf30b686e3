//! Which GPUs there are, and why one that is present cannot be used.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::api::{BlasLt, Nvrtc};
use super::driver::{Chip, Context};
use super::machine::gpu_count;
use crate::device::{DeviceError, Result};
use crate::tensor::DType;

/// NVIDIA's figures in TFLOP/s, for dense bf16 or f16 and for f32 without TF32. Names are matched whole,
/// since that of a part of a GPU begins like the GPU's.
const PEAKS: [(&str, f64, f64); 6] = [
    ("NVIDIA H200", 989.0, 67.0),
    ("NVIDIA H100 80GB HBM3", 989.0, 67.0),
    ("NVIDIA A100-SXM4-80GB", 312.0, 19.5),
    ("NVIDIA A100-SXM4-40GB", 312.0, 19.5),
    ("NVIDIA A100 80GB PCIe", 312.0, 19.5),
    ("NVIDIA A100-PCIE-40GB", 312.0, 19.5),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// The `N` of `cuda:N`.
    pub index: usize,
    pub name: String,
    /// Major and minor: `(9, 0)` for an H100.
    pub compute_capability: (u32, u32),
    pub memory_bytes: usize,
    /// Zero if the GPU is too full to say, or another process has it to itself.
    pub free_bytes: usize,
}

impl Gpu {
    pub fn has_bf16(&self) -> bool {
        self.compute_capability >= (8, 0)
    }
}

/// The visible GPUs: none if the machine has none, and an error if it has one that cannot be used.
pub fn gpus() -> Result<Vec<Gpu>> {
    describe((0..gpu_count()?).collect())
}

/// These of the visible GPUs. It leaves the others alone.
pub fn describe(indices: BTreeSet<usize>) -> Result<Vec<Gpu>> {
    let count = indices.len();
    if count > 0 {
        Nvrtc::get()?;
        BlasLt::get()?;
    }
    let describe = |index| {
        let chip = Chip::new(index)?;
        // A lone GPU is about to be used, and making its context twice would slow every start.
        let free_bytes = match count {
            1 => Context::of(index).and_then(Context::free_bytes),
            _ => chip.free_bytes(),
        };
        Ok(Gpu {
            index,
            name: chip.name()?,
            compute_capability: chip.compute_capability()?,
            memory_bytes: chip.memory_bytes()?,
            free_bytes: free_bytes.unwrap_or(0),
        })
    };
    indices.into_par_iter().map(describe).collect()
}

/// What tells each visible GPU from all others, whatever its number in this process.
pub fn identities() -> Result<Vec<String>> {
    (0..gpu_count()?).map(|index| Chip::new(index)?.identity()).collect()
}

pub fn peak_flops_per_second(index: usize, dtype: DType) -> Option<f64> {
    let name = open(index).and_then(|context| context.chip.name()).ok()?;
    let (_, narrow, f32) = PEAKS.into_iter().find(|(known, ..)| *known == name)?;
    Some(1e12 * if dtype.is_narrow() { narrow } else { f32 })
}

/// The context of `cuda:index`.
pub fn open(index: usize) -> Result<Context> {
    let visible = match gpu_count()? {
        count if index < count => return Context::of(index),
        0 => "no NVIDIA GPU is visible".into(),
        1 => "the only GPU is `cuda:0`".into(),
        count => format!("the GPUs are `cuda:0` to `cuda:{}`", count - 1),
    };
    Err(DeviceError {
        cause: format!("there is no `cuda:{index}`: {visible}"),
        advice: Some(
            "`troupe doctor` lists the devices; CUDA_VISIBLE_DEVICES can hide some".into(),
        ),
    })
}
