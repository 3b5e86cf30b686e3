//! How cuDNN is told which keys a query sees, and the kernels that prepare that for it.

use super::support::Engines;
use crate::compile::AttentionWork;
use crate::device::Priority;
use crate::device::cuda::code::{ArgumentOffset, Code, KernelLaunch, THREADS, source};
use crate::tensor::DType;

/// CUDA's limit on a launch's blocks along its second or third axis.
const MOST_SEQUENCES: usize = 65535;
/// Up to so many tokens, most of cuDNN's time goes on its tiles' padding and its extra passes.
const SHORT_ROW: usize = 128;

/// How the mask reaches cuDNN.
#[derive(Clone, Copy, PartialEq)]
pub enum Masking {
    /// Any causal mask and window are part of the pattern, and any bias is read as it is.
    Pattern,
    /// Each document is a sequence of its own, in one of a fixed number of [`Slots`].
    Ragged,
}

impl Masking {
    /// `None` where cuDNN is slower than our own kernels, or is not known to be correct. Both
    /// directions of one attention must get the same answer, for their statistics and dropout to
    /// agree, so this is a rule and not a matter of timing.
    pub fn choose(work: &AttentionWork, engines: Engines, priority: Priority) -> Option<Self> {
        let [rows, queries, heads, size] = sizes(work);
        let (settings, keys) = (work.settings, work.k.view.axes[1].size);
        let sequences = rows * settings.documents.unwrap_or(1);
        let has_bias_by_head =
            work.bias.as_ref().is_some_and(|bias| bias.view.shape()[1..3] == [heads, queries]);
        let fits = size <= 128 && queries.min(keys) > 1 && sequences.max(heads) <= MOST_SEQUENCES;
        let drops_all = settings.dropout.is_some_and(|dropout| dropout.gain() == 0.0);
        let is_plain = settings.cap.is_none() && !settings.has_sinks;
        if !fits
            || !is_plain
            || drops_all
            || has_bias_by_head
            || !engines.are_sound_for(settings, priority)
        {
            return None;
        }
        // A repeatable ragged gradient needs room for every slot's scores at full length.
        let is_usual = work.bias.is_none() && priority == Priority::Speed;
        match (settings.documents, settings.window) {
            // At other head sizes, the queries' gradient comes out wrong with no error.
            (Some(_), _) => (engines.has_sound_ragged() && is_usual && size.is_multiple_of(16))
                .then_some(Self::Ragged),
            _ if queries.max(keys) <= SHORT_ROW => None,
            (None, Some(_)) if !is_usual || settings.dropout.is_some() => None,
            (None, _) => Some(Self::Pattern),
        }
    }

    /// The sequences that cuDNN sees in each row.
    pub fn sequences_per_row(self, work: &AttentionWork) -> usize {
        work.settings.documents.filter(|_| self == Self::Ragged).unwrap_or(1)
    }
}

/// What `kernels/attention_slots.cu` writes: a table of offsets for each stride, then the lengths.
pub struct Slots {
    /// The number of slots in the whole batch.
    pub count: usize,
    /// Each distance from one token to the next that some tensor has.
    pub strides: Vec<isize>,
}

impl Slots {
    pub fn of(work: &AttentionWork) -> Self {
        let [rows, _, heads, _] = sizes(work);
        let gradients = work.gradients.iter().flat_map(|x| [&x.out, &x.q, &x.k, &x.v]);
        let tensors = [&work.q, &work.k, &work.v, &work.out].into_iter().chain(gradients);
        let mut strides: Vec<_> = tensors.map(|x| x.view.axes[1].stride).collect();
        strides.push(heads as isize);
        strides.sort_unstable();
        strides.dedup();
        Self { count: rows * Masking::Ragged.sequences_per_row(work), strides }
    }

    pub fn table_offset_bytes(&self, table: usize) -> usize {
        table * self.table_length() * size_of::<i64>()
    }

    pub fn lengths_offset_bytes(&self) -> usize {
        self.table_offset_bytes(self.strides.len())
    }

    /// The entries in one table, rounded up so that each table is aligned to 16 bytes.
    fn table_length(&self) -> usize {
        (self.count + 1).next_multiple_of(2)
    }

    pub fn code(&self, work: &AttentionWork) -> Code {
        let [rows, length, ..] = sizes(work);
        let threads = length.next_multiple_of(32).min(1024);
        let sizes = [
            ("ROWS", rows),
            ("LENGTH", length),
            ("SLOTS", self.count / rows),
            ("TABLE", self.table_length()),
            ("THREADS", threads),
        ];
        let strides: Vec<_> = self.strides.iter().map(isize::to_string).collect();
        let text = include_str!("../../../../kernels/attention_slots.cu");
        let text = format!("#define STRIDES {}\n{text}", strides.join(", "));
        Code {
            workspace_bytes: self.table_offset_bytes(self.strides.len() + 1),
            ..Code::new(
                source(DType::I64, &sizes, &text),
                work.positions.iter().map(ArgumentOffset::of).collect(),
                vec![KernelLaunch::new(c"attention_slots", rows, threads)],
            )
        }
    }
}

/// The kernel that writes `length` for each row.
pub fn full_lengths(work: &AttentionWork, length: usize) -> Code {
    let [rows, ..] = sizes(work);
    let sizes = [("ROWS", rows), ("LENGTH", length), ("THREADS", THREADS)];
    let text = include_str!("../../../../kernels/attention_lengths.cu");
    Code {
        workspace_bytes: rows * size_of::<i32>(),
        ..Code::new(
            source(DType::I64, &sizes, text),
            Vec::new(),
            vec![KernelLaunch::covering(c"attention_lengths", rows)],
        )
    }
}

/// The shape of the queries: `[rows, length, heads, size]`.
pub fn sizes(work: &AttentionWork) -> [usize; 4] {
    [0, 1, 2, 3].map(|axis| work.q.view.axes[axis].size)
}
