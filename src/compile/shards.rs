//! Sharded weights: a pass that works on weights and gradients of which each replica holds one part.
//!
//! As in streaming, the data has a window in scratch memory around the tasks of a pass that use it. A
//! weight's fetch is an all-gather, which starts about a layer early. A gradient's window starts at zero,
//! and its eviction is a reduce-scatter, whose result is added to the replica's shard about a layer late:
//!
//! ```text
//! collectives │ gather 2 │ gather 3, reduce 1 │ gather 4, reduce 2 │
//! tasks       │ layer 1  │ layer 2            │ layer 3            │
//! ```
//!
//! So no whole weight outlasts a pass, and the other tasks compute just what they would have.

use rustc_hash::FxHashMap;

use super::buffer::{BufferId, BufferRole, Buffers, UnplacedTask};
use super::{Arena, CollectiveWork, Instruction, Kernel, Phase, Place, Work, Write};
use crate::graph::{Collective, CollectiveKind, MeshAxis};
use crate::tensor::{DType, Scalar};

/// Weights of any format are gathered as these, which a kernel copies bit for bit.
const WORD: DType = DType::I64;

/// A replica's shard of one weight or gradient, and the whole in scratch memory.
struct Window {
    shard: Place,
    replicas: usize,
    home: BufferId,
    whole: BufferId,
    /// For a gradient: the replicas' sum for the shard.
    sum: Option<BufferId>,
    /// These two count the pass's tasks.
    first_use: usize,
    last_use: usize,
}

/// The tasks of one pass over about so many `layers`, with those that gather its weights and reduce its
/// gradients.
pub(super) fn with_collectives(
    mut tasks: Vec<UnplacedTask>,
    buffers: &mut Buffers,
    layers: usize,
) -> Vec<UnplacedTask> {
    let windows = open_windows(&mut tasks, buffers);
    if windows.is_empty() {
        return tasks;
    }
    let (mut gradients, weights): (Vec<_>, Vec<_>) = windows.iter().partition(|x| x.sum.is_some());
    gradients.sort_by_key(|window| window.last_use);
    // By task, and for the end of the pass: the tasks to put before it.
    let mut before = vec![Vec::new(); tasks.len() + 1];
    let phase = |batch: &[&Window], phase| {
        Vec::from_iter(batch.iter().map(|x| x.collective(phase, &tasks[x.first_use])))
    };

    let mut start_at = 0;
    for batch in batches(&weights, layers) {
        before[start_at].extend(phase(batch, Phase::Start));
        start_at = batch[0].first_use;
        before[start_at].extend(phase(batch, Phase::Finish));
    }
    let reduced = batches(&gradients, layers);
    let complete_at = |batch: &[&Window]| batch[batch.len() - 1].last_use + 1;
    for (index, batch) in reduced.iter().enumerate() {
        before[complete_at(batch)].extend(phase(batch, Phase::Start));
        let finish_at = reduced.get(index + 1).map_or(tasks.len(), |next| complete_at(next));
        before[finish_at].extend(phase(batch, Phase::Finish));
        before[finish_at].extend(batch.iter().map(|x| x.add(&tasks[x.last_use])));
    }
    gradients.iter().for_each(|x| before[x.first_use].push(x.clear(&tasks[x.first_use])));

    let mut tasks = tasks.into_iter();
    before.into_iter().flat_map(|added| added.into_iter().chain(tasks.next())).collect()
}

/// Points the `tasks` at windows in place of shards, and lists those in the order of first use.
fn open_windows(tasks: &mut [UnplacedTask], buffers: &mut Buffers) -> Vec<Window> {
    let (mut windows, mut known) = (Vec::new(), FxHashMap::default());
    for (index, task) in tasks.iter_mut().enumerate() {
        for buffer in &mut task.buffers {
            let BufferRole::Sharded { shard, replicas } = buffers[*buffer].role else { continue };
            let number = *known.entry(shard).or_insert_with(|| {
                let is_gradient = shard.arena == Arena::Gradients;
                windows.push(Window {
                    shard,
                    replicas,
                    home: buffers.add(shard.bytes, BufferRole::Fixed(shard)),
                    whole: buffers.add(replicas * shard.bytes, BufferRole::Temporary),
                    sum: is_gradient.then(|| buffers.add(shard.bytes, BufferRole::Temporary)),
                    first_use: index,
                    last_use: index,
                });
                windows.len() - 1
            });
            windows[number].last_use = index;
            *buffer = windows[number].whole;
        }
    }
    windows
}

/// Runs of `windows` of about a layer's bytes at most, whose collectives start and finish together.
fn batches<'a, 'w>(windows: &'a [&'w Window], layers: usize) -> Vec<&'a [&'w Window]> {
    let most = windows.iter().map(|x| x.shard.bytes).sum::<usize>() / layers.max(2);
    let mut bytes = windows.first().map_or(0, |first| first.shard.bytes);
    let joins = |_: &&Window, next: &&Window| {
        let fits = bytes + next.shard.bytes <= most;
        bytes = next.shard.bytes + if fits { bytes } else { 0 };
        fits
    };
    windows.chunk_by(joins).collect()
}

impl Window {
    fn collective(&self, phase: Phase, user: &UnplacedTask) -> UnplacedTask {
        let (kind, dtype, input_bytes, buffers) = match self.sum {
            Some(sum) => {
                (CollectiveKind::ReduceScatter, DType::F32, self.whole_bytes(), [self.whole, sum])
            }
            None => (CollectiveKind::AllGather, WORD, self.shard.bytes, [self.home, self.whole]),
        };
        let settings = Collective { kind, axis: MeshAxis::Replicas, ranks: self.replicas };
        let elements = input_bytes / dtype.bytes();
        let work = CollectiveWork { settings, dtype, elements, phase: Some(phase) };
        user.for_replicas(Work::Collective(work), buffers.into())
    }

    fn clear(&self, writer: &UnplacedTask) -> UnplacedTask {
        let zero = Instruction::Constant(Scalar::Float(0.0));
        let elements = self.whole_bytes() / DType::F32.bytes();
        let clear = Kernel::over_vector(elements, vec![DType::F32], zero, Write::Overwrite);
        writer.for_replicas(Work::Kernel(clear), vec![self.whole])
    }

    fn add(&self, writer: &UnplacedTask) -> UnplacedTask {
        let add = Kernel::copy(self.shard.bytes / DType::F32.bytes(), [DType::F32; 2], Write::Add);
        writer.for_replicas(Work::Kernel(add), vec![self.sum.expect("it is a gradient"), self.home])
    }

    fn whole_bytes(&self) -> usize {
        self.replicas * self.shard.bytes
    }
}
