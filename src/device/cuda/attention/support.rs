//! Which attention cuDNN computes correctly, by GPU and by version. Any other layer is expanded.

use crate::device::Priority;
use crate::device::nvidia::api::{Cudnn, dotted};
use crate::device::nvidia::machine::compute_capability;
use crate::device::nvidia::search::how_to_install;
use crate::graph::{Attention, Bias, Op, Value};

/// CUDA's limit on a launch's blocks along its second or third axis.
pub const MOST_SEQUENCES: usize = 65535;

/// The attention kernels that one version of cuDNN has for one kind of GPU.
#[derive(Clone, Copy)]
pub struct Engines {
    /// The compute capability as one number: 90 for `sm_90`.
    pub architecture: u32,
    /// cuDNN's version as one number: 91900 for 9.19.0.
    pub version: usize,
}

impl Engines {
    /// Engines that, between them, cover every way of describing a layer to cuDNN.
    pub const OF_EACH_KIND: [Self; 2] =
        [Self { architecture: 80, version: 91900 }, Self { architecture: 90, version: 91900 }];

    /// The engines for `cuda:index`, or `None` if there is no such GPU, as when planning for
    /// another machine. A missing cuDNN counts as a recent one, so that opening the device reports
    /// it.
    fn of_gpu(index: usize) -> Option<Self> {
        let (major, minor) = compute_capability(index)?;
        let version = Cudnn::get().map_or(usize::MAX, Cudnn::version_number);
        Some(Self { architecture: 10 * major + minor, version })
    }

    /// Whether ragged engines size their buffers by tokens, as the pattern assumes.
    pub fn has_sound_ragged(self) -> bool {
        matches!(self.architecture, 90 | 100) && self.version >= 91900
    }

    /// Whether the backward pass reads past the last key unless it has a padding mask. Hopper's walks
    /// the keys in tiles of 128, but masks only lengths that are not multiples of 64. The zeros
    /// past the end then score `exp(-log_sum_exp)`, which overflows when all scores are below -89.
    pub fn overruns(self, keys: usize) -> bool {
        self.architecture == 90 && keys % 128 == 64
    }

    /// The first version whose backward pass is right on this GPU. Before 9.6 it adds the queries'
    /// gradient into a buffer that it does not clear, and up to 9.15.0 it can give NaN unless the
    /// keys are a multiple of 128. Blackwell's engines were mended later still.
    fn least_version(self) -> usize {
        match self.architecture / 10 {
            10 | 11 => 91900,
            12.. => 91801,
            _ => 91501,
        }
    }

    /// What would be needed for these engines to run any attention at all, if something is missing.
    fn unmet_need(self) -> Option<String> {
        if self.architecture < 80 {
            return Some("a GPU of compute capability 8.0 or later".into());
        }
        (self.version < self.least_version()).then(|| {
            let [least, found] = [self.least_version(), self.version].map(dotted);
            format!(
                "cuDNN {least} or later on this GPU, since {found} can give wrong gradients; {}",
                how_to_install()
            )
        })
    }

    /// What would be needed for these engines to run attention with `settings`, if something is
    /// missing.
    fn unmet_need_for(self, settings: Attention, priority: Priority) -> Option<String> {
        let is_deterministic = priority == Priority::Determinism;
        let has_dropout = settings.dropout.is_some();
        let needs = match self.architecture / 10 {
            10 | 11 if has_dropout && settings.bias == Bias::Learned => {
                "no dropout beside a learned bias on this GPU"
            }
            10 | 11 if has_dropout && is_deterministic => {
                "no dropout beside `train.deterministic` on this GPU"
            }
            12.. if is_deterministic => "`train.deterministic` off on this GPU",
            _ => return self.unmet_need(),
        };
        Some(needs.into())
    }
}

/// Why cuDNN cannot run an `Op::Attention` node on `cuda:gpu`, if it cannot.
pub fn refuses_attention(gpu: usize, attention: Value, priority: Priority) -> Option<String> {
    let Op::Attention(settings) = attention.op() else { panic!("{attention:?} is not attention") };
    let on_this_gpu = || Engines::of_gpu(gpu)?.unmet_need_for(settings, priority);
    unmet_need_on_any_gpu(attention, settings).or_else(on_this_gpu).map(as_refusal)
}

/// Why no attention would be fused on `cuda:gpu`, if none would.
pub fn refuses_all_attention(gpu: usize) -> Option<String> {
    Engines::of_gpu(gpu)?.unmet_need().map(as_refusal)
}

fn as_refusal(needs: String) -> String {
    format!("cuDNN's fused attention needs {needs}")
}

fn unmet_need_on_any_gpu(attention: Value, settings: Attention) -> Option<String> {
    let [q, k, v] = [0, 1, 2].map(|index| attention.input(index));
    let size = q.size(3);
    Some(if [q, k, v].iter().any(|x| !x.dtype().is_narrow()) {
        "bf16 or f16, and this layer is in f32".into()
    } else if !size.is_multiple_of(8) || size > 128 {
        format!("a head size that is a multiple of 8 up to 128, and this layer's is {size}")
    } else if v.size(3) != size {
        format!("keys and values of one size, and this layer's are {size} and {}", v.size(3))
    } else if q.size(1) < 2 || k.size(1) < 2 {
        "at least two queries and two keys".into()
    } else if q.size(0).max(q.size(2)) > MOST_SEQUENCES {
        format!("at most {MOST_SEQUENCES} sequences in a micro-batch, and as many heads")
    } else if settings.dropout.is_some_and(|dropout| dropout.gain() == 0.0) {
        "a dropout rate below 1".into()
    } else {
        return None;
    })
}
