//! Fused attention in a narrow type, forward and backward, by cuDNN.
//!
//! `support` says which layers cuDNN may be given, `masking` how it learns which keys a query sees,
//! and `pattern` describes one layer to it.

mod masking;
mod pattern;
mod support;

use masking::{Masking, sizes};
use pattern::{AttentionPattern, Helper, TensorLocation};
use support::Engines;
pub use support::{refuses_all_attention, refuses_attention};

use super::code::{Code, GpuTarget};
use super::cudnn::{CudnnTensor, EngineRequirements, ExecutionPlan};
use super::nvrtc::LoadedCode;
use crate::compile::AttentionWork;
use crate::device::nvidia::api::Cudnn;
use crate::device::nvidia::driver::{Address, CudaContext, Stream};
use crate::device::{Priority, Result};

/// One direction of attention, compiled.
pub struct FusedAttention {
    pub plan: ExecutionPlan,
    helpers: Vec<Helper<LoadedCode>>,
    locations: Vec<(CudnnTensor, TensorLocation)>,
    /// The size of the front of the workspace, which is ours. cuDNN gets the rest.
    scratch_bytes: usize,
}

impl FusedAttention {
    pub(super) fn new(
        work: &AttentionWork,
        context: CudaContext,
        target: GpuTarget,
        priority: Priority,
    ) -> Result<Self> {
        let engines =
            Engines { architecture: target.architecture, version: Cudnn::get()?.version_number() };
        let AttentionPattern { graph, locations, helpers, scratch_bytes, .. } =
            AttentionPattern::new(work, engines, priority);
        let compile = |Helper { code, offset_bytes }| {
            Ok(Helper { code: LoadedCode::new(code, context, target)?, offset_bytes })
        };
        let helpers = helpers.into_iter().map(compile).collect::<Result<_>>()?;
        let requirements =
            EngineRequirements { priority, in_f32: false, workspace_bytes: usize::MAX, choices: 1 };
        Ok(Self { plan: graph.compile(context, requirements)?, helpers, locations, scratch_bytes })
    }

    /// Each helper kernel that `work` may need, on any GPU.
    pub fn codes(work: &AttentionWork) -> impl Iterator<Item = Code> {
        let patterns =
            Engines::OF_EACH_KIND.map(|x| AttentionPattern::new(work, x, Priority::Speed));
        patterns.into_iter().flat_map(|pattern| pattern.helpers).map(|helper| helper.code)
    }

    /// An estimate of the largest [`Self::workspace_bytes`] on any GPU.
    pub(super) fn estimate_bytes(work: &AttentionWork, priority: Priority) -> usize {
        let bytes = |engines| {
            let pattern = AttentionPattern::new(work, engines, priority);
            pattern.scratch_bytes + cudnn_bytes(work, pattern.masking, priority)
        };
        Engines::OF_EACH_KIND.into_iter().map(bytes).max().expect("there are some")
    }

    pub fn workspace_bytes(&self) -> usize {
        self.scratch_bytes + self.plan.workspace_bytes()
    }

    /// # Safety
    /// The arguments must be as large as the work says, and the workspace as it asked.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        arguments: &[Address],
        workspace: Address,
    ) -> Result<()> {
        let scratch = |offset_bytes: usize| workspace + offset_bytes as u64;
        let tensors = self.locations.iter().map(|&(x, location)| match location {
            TensorLocation::Argument(location) => (x.id(), location.address(arguments)),
            TensorLocation::Scratch(offset_bytes) => (x.id(), scratch(offset_bytes)),
        });
        // SAFETY: the caller promises the sizes, and `AttentionWork` the alignment.
        unsafe {
            for Helper { code, offset_bytes } in &self.helpers {
                code.launch(stream, arguments, scratch(*offset_bytes))?;
            }
            self.plan.launch(0, stream, tensors, scratch(self.scratch_bytes))
        }
    }
}

/// An estimate of cuDNN's own workspace. The backward direction keeps, in the narrow type: all the
/// scores, where no atomics are used; and each query head's dk and dv, unless the pattern spills
/// them to our scratch memory.
fn cudnn_bytes(work: &AttentionWork, masking: Masking, priority: Priority) -> usize {
    let Some(gradients) = &work.gradients else { return 0 };
    let [rows, queries, heads, size] = sizes(work);
    let [keys, kv_heads] = [1, 2].map(|axis| work.k.view.axes[axis].size);
    let keeps_scores = priority == Priority::Determinism || gradients.bias.is_some();
    let scores = if keeps_scores { queries * keys } else { 0 };
    let unshared = if kv_heads < heads && masking != Masking::Ragged { 2 * keys * size } else { 0 };
    rows * heads * (scores + unshared) * work.q.dtype.bytes()
}
