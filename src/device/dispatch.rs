//! Opening a device, and what a planner may ask about one without opening it.

use rustc_hash::FxHashSet;

use super::{Device, DeviceId, Priority, Result, cpu, cuda};
use crate::compile::{Program, Work};
use crate::graph::Value;
use crate::tensor::DType;

impl DeviceId {
    /// Opens the device. `cpu_threads` is how many cores a CPU device may keep busy.
    pub fn open(self, cpu_threads: usize) -> Result<Box<dyn Device>> {
        Ok(match self {
            Self::Cpu => Box::new(cpu::Cpu::new(cpu_threads)?),
            Self::Cuda(index) => Box::new(cuda::Cuda::new(index)?),
        })
    }

    /// The memory that this kind of device would hold for `programs`, beyond their arenas. For a
    /// GPU it is an estimate, because NVIDIA's libraries choose their own workspaces.
    pub fn workspace_bytes(
        self,
        programs: &[&Program],
        cpu_threads: usize,
        deterministic: bool,
    ) -> usize {
        let works = programs.iter().flat_map(|program| &program.tasks).map(|task| &task.work);
        let works = works.filter(|work| !matches!(work, Work::Collective(_)));
        match self {
            Self::Cpu => cpu::workspace_bytes(FxHashSet::from_iter(works), cpu_threads),
            Self::Cuda(_) => {
                // Attention's estimate is slow, and most layers have the same.
                let mut seen = FxHashSet::default();
                let works = works.filter(|&x| !matches!(x, Work::Attention(_)) || seen.insert(x));
                let bytes = works.map(|x| cuda::workspace_bytes(x, Priority::of(deterministic)));
                bytes.max().unwrap_or(0)
            }
        }
    }

    /// What a process holds on this device before it has any work: on a GPU, the context and the code
    /// of NVIDIA's libraries.
    pub fn context_bytes(self) -> u64 {
        if self == Self::Cpu { 0 } else { cuda::CONTEXT_BYTES }
    }

    /// The memory that this kind of device would hold for a task, each time that it is bound.
    pub fn bound_task_bytes(self) -> usize {
        if self == Self::Cpu { 0 } else { cuda::GRAPH_NODE_BYTES }
    }

    /// The memory that this kind of device would hold for [`Device::expect_inputs`].
    pub fn prefetch_bytes(self, input_bytes: usize) -> usize {
        if self == Self::Cpu { 0 } else { cuda::prefetch_bytes(input_bytes) }
    }

    /// The most FLOP/s that matrix products of `dtype` can reach, if the device's maker has
    /// published a figure.
    pub fn peak_flops_per_second(self, dtype: DType) -> Option<f64> {
        cuda::peak_flops_per_second(self.gpu()?, dtype)
    }

    /// Why this kind of device has no fused kernel for an `Op::Attention` node, if it has none.
    pub fn refuses_attention(self, attention: Value) -> Option<String> {
        match self {
            Self::Cpu => None,
            Self::Cuda(index) => cuda::refuses_attention(index, attention),
        }
    }
}
