//! Fused attention in a narrow type, forward and backward, by cuDNN.
//!
//! `support` says which layers it may be given, and `pattern` describes one to it.

mod masking;
mod pattern;
mod support;

use masking::{Masking, sizes};
use pattern::{Home, Pattern};
use support::Engines;
pub use support::{refuses_all_attention, refuses_attention};

use super::code::{Code, Target};
use super::cudnn::{Plan, Tensor, Wishes};
use super::nvrtc::Compiled;
use crate::compile::AttentionWork;
use crate::device::nvidia::api::Cudnn;
use crate::device::nvidia::driver::{Address, Context, Stream};
use crate::device::{Priority, Result};

/// One direction of attention, compiled.
pub struct FusedAttention {
    pub plan: Plan,
    /// The kernels that run first, and how far into the workspace each writes.
    helpers: Vec<(Compiled, usize)>,
    homes: Vec<(Tensor, Home)>,
    /// All of the workspace that is not cuDNN's.
    scratch_bytes: usize,
}

impl FusedAttention {
    pub(super) fn new(
        work: &AttentionWork,
        context: Context,
        target: Target,
        priority: Priority,
    ) -> Result<Self> {
        let engines =
            Engines { architecture: target.architecture, version: Cudnn::get()?.version_number() };
        let Pattern { graph, homes, helpers, scratch_bytes, .. } =
            Pattern::new(work, engines, priority);
        let compile =
            |(code, offset_bytes)| Ok((Compiled::new(code, context, target)?, offset_bytes));
        let helpers = helpers.into_iter().map(compile).collect::<Result<_>>()?;
        let wishes = Wishes { priority, in_f32: false, workspace_bytes: usize::MAX, choices: 1 };
        Ok(Self { plan: graph.compile(context, wishes)?, helpers, homes, scratch_bytes })
    }

    /// Each kernel that it may need, on any GPU.
    pub fn codes(work: &AttentionWork) -> impl Iterator<Item = Code> {
        let patterns = Engines::OF_EACH_KIND.map(|x| Pattern::new(work, x, Priority::Speed));
        patterns.into_iter().flat_map(|pattern| pattern.helpers).map(|(code, _)| code)
    }

    /// About the most that [`Self::workspace_bytes`] is, on any GPU.
    pub(super) fn estimate_bytes(work: &AttentionWork, priority: Priority) -> usize {
        let bytes = |engines| {
            let pattern = Pattern::new(work, engines, priority);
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
        let tensors = self.homes.iter().map(|&(x, home)| match home {
            Home::Argument(location) => (x.id(), location.address(arguments)),
            Home::Scratch(offset_bytes) => (x.id(), scratch(offset_bytes)),
        });
        // SAFETY: the caller promises the sizes, and `AttentionWork` the alignment.
        unsafe {
            for (helper, offset_bytes) in &self.helpers {
                helper.launch(stream, arguments, scratch(*offset_bytes))?;
            }
            self.plan.launch(0, stream, tensors, scratch(self.scratch_bytes))
        }
    }
}

/// In the narrow type: the scores, where no atomics are used; and each query head's dk and dv, unless spilled.
fn cudnn_bytes(work: &AttentionWork, masking: Masking, priority: Priority) -> usize {
    let Some(gradients) = &work.gradients else { return 0 };
    let [rows, queries, heads, size] = sizes(work);
    let [keys, kv_heads] = [1, 2].map(|axis| work.k.view.axes[axis].size);
    let keeps_scores = priority == Priority::Determinism || gradients.bias.is_some();
    let scores = if keeps_scores { queries * keys } else { 0 };
    let unshared = if kv_heads < heads && masking != Masking::Ragged { 2 * keys * size } else { 0 };
    rows * heads * (scores + unshared) * work.q.dtype.bytes()
}
