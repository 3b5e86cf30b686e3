//! What the compiler hands to a device: a list of tasks over planned memory.

use std::ops::Range;

use super::{CollectiveWork, Extent, Instruction, Kernel, Phase, Store, Write};
use crate::graph::{Attention, Convolution, MeshAxis, Pool};
use crate::tensor::{Axis, DType, Quantization, View};

/// Every [`Place`] starts at a multiple of this, within an arena that does too.
pub const ALIGNMENT_BYTES: usize = 256;

/// Tasks to run in order. A program allocates nothing and has no arguments but its arenas, so a
/// device may record it once for each binding of them and replay that.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub tasks: Vec<Task>,
}

#[derive(Clone, Debug)]
pub struct Task {
    /// What the task does. It holds no address, so identical layers have equal work and are
    /// prepared once.
    pub work: Work,
    pub arguments: Vec<Place>,
    /// The layer that the task computes, for errors and profiles.
    pub layer: String,
    /// That layer's place in the source model.
    pub position: usize,
    /// Whether it works on weights alone, and so takes as long for a micro-batch of any size.
    pub is_for_weights: bool,
}

impl Task {
    /// Whether this is a task that [`Pass::WeightGradient`](super::Pass::WeightGradient) could put
    /// off.
    pub fn adds_weight_gradient(&self) -> bool {
        let writes_gradient = self.arguments.iter().any(|place| place.arena == Arena::Gradients);
        writes_gradient && self.work.kernel().is_none()
    }
}

/// A buffer within an arena. No task reaches outside its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub arena: Arena,
    pub residence: Residence,
    pub offset_bytes: usize,
    pub bytes: usize,
}

impl Place {
    pub fn on_device(arena: Arena, offset_bytes: usize, bytes: usize) -> Self {
        Self { arena, residence: Residence::Device, offset_bytes, bytes }
    }

    pub fn part(self, offset_bytes: usize, bytes: usize) -> Self {
        assert!(offset_bytes + bytes <= self.bytes, "{offset_bytes} + {bytes} lies past {self:?}");
        Self { offset_bytes: self.offset_bytes + offset_bytes, bytes, ..self }
    }

    pub fn end(self) -> usize {
        self.offset_bytes + self.bytes
    }
}

/// Whose memory a buffer is in. Each arena has a part in both, with offsets of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Residence {
    Device,
    /// A task can reach it too, but on a GPU only at the speed of the bus.
    Host,
}

impl Residence {
    pub const ALL: [Self; 2] = [Self::Device, Self::Host];
}

/// The blocks of memory that a program is bound to when it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Arena {
    /// What one micro-batch's forward pass keeps for its backward pass.
    Slot,
    /// Holds nothing from one action to the next.
    Scratch,
    Constants,
    /// The weights that never change, each in one format.
    FrozenWeights,
    Weights,
    /// The weights, rounded to the narrow type.
    NarrowWeights,
    /// The version of the weights that an update starts from. Usually `Weights` itself.
    LatestWeights,
    Gradients,
    /// The optimizer's state, and the sums that a step reports.
    State,
}

impl Arena {
    pub const COUNT: usize = Self::State as usize + 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    Kernel(Kernel),
    MatMul(MatMul),
    /// `out[i] = table[indices[i]]`, as `Op::Gather` defines it. The table and `out` have one type.
    Gather {
        table: Operand,
        indices: Operand,
        out: Operand,
    },
    /// `table[indices[i]] += updates[i]`, as `Op::ScatterAdd` defines it, in a fixed order. The
    /// table has the widened type of the updates.
    ScatterAdd {
        table: Operand,
        indices: Operand,
        updates: Operand,
    },
    /// Running totals along each row of a matrix of f32 or i64.
    CumulativeSum {
        input: Operand,
        out: Operand,
    },
    Attention(Box<AttentionWork>),
    Convolution(ConvolutionWork),
    Pool(PoolWork),
    Fp8Transpose(Fp8Transpose),
    Decode(Decode),
    Transfer(Transfer),
    /// A device cannot do this alone, so a stage loads the tasks between two as a program.
    Collective(CollectiveWork),
}

impl Work {
    /// The kernel that the work is, or ends with.
    pub fn kernel(&self) -> Option<&Kernel> {
        match self {
            Self::Kernel(kernel) => Some(kernel),
            Self::MatMul(work) => Some(&work.epilogue.as_ref()?.kernel),
            _ => None,
        }
    }

    /// The product and the kernel that the work is, if it has an epilogue.
    pub fn parts(&self) -> Option<[Self; 2]> {
        let Self::MatMul(work) = self else { return None };
        let kernel = work.epilogue.as_ref()?.kernel.clone();
        Some([Self::MatMul(MatMul { epilogue: None, ..work.clone() }), Self::Kernel(kernel)])
    }

    /// How many arguments come before those that only its [`Self::kernel`] uses.
    pub(super) fn product_arguments(&self) -> usize {
        let Self::MatMul(work) = self else { return 0 };
        work.epilogue.as_ref().map_or(0, |epilogue| epilogue.product_arguments)
    }

    /// Whether the work changes this one of its task's arguments.
    pub fn writes(&self, argument: usize) -> bool {
        let is = |operand: &Operand| operand.argument == argument;
        match self {
            Self::Kernel(kernel) => kernel.writes(argument),
            Self::MatMul(work) => {
                is(&work.out) || self.kernel().is_some_and(|x| x.writes(argument))
            }
            Self::Fp8Transpose(Fp8Transpose { out, .. })
            | Self::Gather { out, .. }
            | Self::ScatterAdd { table: out, .. }
            | Self::CumulativeSum { out, .. }
            | Self::Pool(PoolWork { out, .. }) => is(out),
            Self::Attention(work) => match &work.gradients {
                Some(AttentionGradients { q, k, v, bias, .. }) => {
                    [q, k, v].into_iter().chain(bias).any(is)
                }
                None => is(&work.out) || is(&work.statistics),
            },
            Self::Convolution(work) => is(&work.sides[work.settings.result as usize]),
            Self::Decode(_) => argument == 2,
            Self::Transfer(_) | Self::Collective(_) => argument == 1,
        }
    }

    /// Whether the work replaces all these `bytes` of an argument, and reads none of them.
    pub fn replaces(&self, argument: usize, bytes: usize) -> bool {
        let Self::Kernel(kernel) = self else { return false };
        let loads = |x: &Instruction| matches!(x, Instruction::Load(from, _) if *from == argument);
        let fills = |store: &Store| {
            (store.argument, store.extent, store.write)
                == (argument, Extent::Element, Write::Overwrite)
                && kernel.rows * kernel.columns * kernel.arguments[argument].bytes() == bytes
        };
        kernel.stores.iter().any(fills) && !kernel.instructions.iter().any(loads)
    }

    /// The argument of which the work touches only the rows that its indices name.
    pub fn table(&self) -> Option<usize> {
        let (Self::Gather { table, .. } | Self::ScatterAdd { table, .. }) = self else {
            return None;
        };
        Some(table.argument)
    }
}

/// A quantised weight's values. The arguments are its codes, its scales and the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decode {
    pub quantization: Quantization,
    /// A whole number of blocks.
    pub elements: usize,
    pub dtype: DType,
}

/// One phase of a copy from the first argument to the second. The copy may happen at any time
/// between the two. A program finishes all that it starts, each direction's in order, and before
/// its next collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transfer {
    pub direction: Direction,
    pub phase: Phase,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the host's memory to the device's.
    Fetch,
    Evict,
}

/// One of a task's arguments, seen as a tensor. Unless its work says otherwise, it is contiguous
/// from the start of the argument: indices a vector, and the others matrices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub argument: usize,
    pub dtype: DType,
    pub view: View,
}

/// For the matrices of a [`MatMul`].
impl Operand {
    pub fn is_row_major(&self) -> bool {
        let [rows, columns] = [1, 2].map(|axis| self.view.axes[axis]);
        columns.stride == 1 && rows.stride >= columns.size as isize
    }

    /// The matrix's axes in the order of memory.
    pub fn outer_and_inner(&self) -> [Axis; 2] {
        if self.is_row_major() { [1, 2] } else { [2, 1] }.map(|axis| self.view.axes[axis])
    }
}

/// `out = scale·a·b + bias`, for `[batch, m, k]` and `[batch, k, n]`, summed in f32.
///
/// Each matrix is row-major or column-major: one stride is 1, and the other is at least that
/// axis's size. That holds even for axes of size one. The batch stride of `a` or `b` may be 0, and
/// an offset may be unaligned. `a` and `b` have one float type; `out` has that or f32.
///
/// With a scale, `a` and `b` are in FP8 and contiguous along `k`, `out` is in bf16 or f32, and there
/// is no batch. Every offset and longer stride is a multiple of 16.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MatMul {
    pub a: Operand,
    pub b: Operand,
    /// `[n]`, of `out`'s type. Only with `Write::Overwrite` into a row-major `out`, and no batch.
    pub bias: Option<Operand>,
    /// One f32. Never with a bias.
    pub scale: Option<Operand>,
    pub out: Operand,
    pub write: Write,
    /// Plain products that are added, each to a run of the columns of a row-major `out`, before that
    /// is rounded. Two runs are the same or do not overlap.
    pub updates: Vec<MatMul>,
    pub epilogue: Option<Box<Epilogue>>,
}

impl MatMul {
    pub fn new(a: Operand, b: Operand, out: Operand, write: Write) -> Self {
        Self { a, b, bias: None, scale: None, out, write, updates: Vec::new(), epilogue: None }
    }

    /// The product itself, and then its updates.
    pub fn terms(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.updates)
    }

    /// The columns of `out` that one of the terms is added to.
    pub fn columns_of(&self, term: &Self) -> Range<usize> {
        let first = term.out.view.offset - self.out.view.offset;
        first..first + term.out.view.axes[2].size
    }

    /// The same work, up to any epilogue, as products that have no updates. The updates come first:
    /// added to a result that is already rounded, a small one would always be rounded away.
    pub fn steps(&self) -> Vec<Self> {
        let mut is_written = vec![false; self.out.view.axes[2].size];
        let write = |is_written| if is_written { Write::Add } else { self.write };
        let mut steps = self.updates.clone();
        for update in &mut steps {
            let columns = self.columns_of(update);
            update.write = write(is_written[columns.start]);
            is_written[columns].fill(true);
        }
        let mut first = 0;
        for run in is_written.chunk_by(|a, b| a == b) {
            let part = |x: &Operand| Operand { view: x.view.slice(2, first, 1, run.len()), ..*x };
            let (b, out) = (part(&self.b), part(&self.out));
            let (bias, scale) = (self.bias.clone(), self.scale.clone());
            steps.push(Self { bias, scale, ..Self::new(self.a.clone(), b, out, write(run[0])) });
            first += run.len();
        }
        steps
    }

    /// The FLOPs of this term alone.
    pub fn flops(&self) -> usize {
        2 * self.out.view.elements() * self.a.view.axes[2].size
    }
}

/// A kernel that runs after a [`MatMul`], on the same task's arguments. It has the product's rows, and
/// no row reduction. It reads the product in place, or else its two halves side by side, as a gated MLP
/// does. It does not write what the product reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    pub kernel: Kernel,
    /// How many of the arguments, from the first, are the product's.
    pub product_arguments: usize,
    /// Whether a later task reads the product too. If none does, it need not be written.
    pub keeps_product: bool,
}

/// As `Op::Fp8Transpose` defines it. The matrix may have an offset, and the factors any stride.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fp8Transpose {
    pub matrix: Operand,
    pub factors: Option<Operand>,
    pub out: Operand,
}

/// A convolution, which sums in f32 and overwrites the side that is its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvolutionWork {
    pub settings: Convolution,
    /// By [`Side`](crate::graph::Side), each with all its axes. They have one float type.
    pub sides: [Operand; 3],
}

/// A pool. Each operand is a matrix with a column for each channel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolWork {
    pub settings: Pool,
    pub input: Operand,
    pub winners: Option<Operand>,
    pub out: Operand,
}

/// One direction of [`Attention`], whose docs give the shapes.
///
/// `q`, `k`, `v`, `out` and their gradients may be strided: the last stride is 1 and the others
/// are positive, and all those and the offset are multiples of 8 if the head size is. With
/// documents, each token's heads are contiguous and all the batch's tokens evenly spaced. The bias
/// and its gradient are contiguous. All have one float type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionWork {
    pub settings: Attention,
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub bias: Option<Operand>,
    /// f32 `[1, heads]`.
    pub sinks: Option<Operand>,
    /// With documents: i64 `[batch, queries]`. A device must stay in bounds whatever they hold.
    pub positions: Option<Operand>,
    /// With dropout: the key, and how many sequences precede this batch. One i64 each.
    pub seed: Option<[Operand; 2]>,
    /// The forward direction writes this and `statistics`; the backward one reads them.
    pub out: Operand,
    /// f32 `[batch, heads, queries]`: whatever the device wants to keep about each query, unless
    /// there are sinks.
    pub statistics: Operand,
    /// Present in the backward direction.
    pub gradients: Option<AttentionGradients>,
}

/// The gradients of attention's operands. `out` is read, and the others are overwritten.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionGradients {
    pub out: Operand,
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    /// Present for a learned bias.
    pub bias: Option<Operand>,
}

impl Program {
    /// Its collectives along one axis of the mesh, each once.
    pub fn collectives(&self, axis: MeshAxis) -> impl Iterator<Item = CollectiveWork> {
        self.tasks.iter().filter_map(move |task| match task.work {
            Work::Collective(CollectiveWork { phase: Some(Phase::Finish), .. }) => None,
            Work::Collective(work) => Some(work).filter(|_| work.settings.axis == axis),
            _ => None,
        })
    }

    /// How large one part of `arena` must be.
    pub fn bytes_used(&self, arena: Arena, residence: Residence) -> usize {
        let places = self.tasks.iter().flat_map(|task| &task.arguments);
        let within = places.filter(|place| (place.arena, place.residence) == (arena, residence));
        within.map(|place| place.end()).max().unwrap_or(0)
    }
}
