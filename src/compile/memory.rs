//! Gives each buffer a place, sharing memory between those that are never alive together.

use std::cmp::Reverse;
use std::ops::Range;

use super::buffer::{BufferId, BufferRole, Buffers, Destination, UnplacedBuffer, UnplacedTask};
use super::{
    ALIGNMENT_BYTES, Access, Arena, Compiled, Extent, Instruction, Kernel, MatMul, Place,
    PortBinding, PortBindings, Program, Residence, SavedBuffer, Store, Task, Work, Write,
};
use crate::graph::{Op, Port, Value};
use crate::tensor::{DType, Format};

#[derive(Default)]
pub(super) struct MemoryPlanner {
    pub buffers: Buffers,
    constants: Vec<u8>,
}

/// Buffers that use one piece of memory one after another, and the ticks during which it is in use.
/// A tick is a task, or the start or end of a pass.
struct LiveRange {
    buffers: Vec<BufferId>,
    bytes: usize,
    ticks: Range<usize>,
}

impl MemoryPlanner {
    pub fn temporary(&mut self, value: Value) -> BufferId {
        self.buffers.add(value.bytes(), BufferRole::Temporary)
    }

    /// The buffer of a value that the programs are given, rather than compute.
    pub fn leaf(&mut self, value: Value, ports: &PortBindings) -> Option<BufferId> {
        let role = match value.op() {
            Op::Input(leaf) | Op::Weight(leaf) => {
                let PortBinding { pass, place, format, scales, shards, .. } =
                    binding(ports, &leaf.port);
                let dtype = leaf.dtype;
                match (place, format.filter(|&format| format != Format::Plain(dtype))) {
                    (Some(values), Some(format)) => {
                        BufferRole::Derived { values, scales, format, dtype, shards }
                    }
                    (Some(place), None) => BufferRole::held_at(place, shards),
                    (None, _) => BufferRole::Input(leaf.port, pass),
                }
            }
            Op::Cast(dtype) if dtype.is_narrow() => {
                let Op::Weight(leaf) = value.input(0).op() else { return None };
                let PortBinding { narrow_place, shards, .. } = binding(ports, &leaf.port);
                BufferRole::held_at(narrow_place?, shards)
            }
            Op::Constant(stored) => {
                let offset_bytes = self.constants.len().next_multiple_of(ALIGNMENT_BYTES);
                self.constants.resize(offset_bytes, 0);
                self.constants.extend_from_slice(stored.bytes());
                BufferRole::Fixed(Place::on_device(Arena::Constants, offset_bytes, value.bytes()))
            }
            _ => return None,
        };
        Some(self.buffers.add(value.bytes(), role))
    }

    pub fn output(&mut self, port: Port, value: Value, ports: &PortBindings) -> Destination {
        let PortBinding { pass, place, write, shards, .. } = binding(ports, &port);
        let role = place.map_or(BufferRole::Output(port, pass), |x| BufferRole::held_at(x, shards));
        let dtype = if write == Write::Add { DType::F32 } else { value.dtype() };
        let buffer = self.buffers.add(value.elements() * dtype.bytes(), role);
        Destination { dtype, write, pass, ..Destination::whole(buffer, value) }
    }

    pub fn plan(self, passes: [Vec<UnplacedTask>; 3]) -> Compiled {
        let mut end = 0;
        let ticks = passes.each_ref().map(|tasks| {
            end += tasks.len() + 2;
            end - tasks.len() - 2..end
        });
        let timed =
            || ticks.iter().zip(&passes).flat_map(|(ticks, tasks)| (ticks.start + 1..).zip(tasks));
        let lifetimes = self.lifetimes(timed(), &ticks);
        let outlives_a_pass = |x: &LiveRange| {
            ticks.iter().any(|pass| x.ticks.start < pass.end && pass.end < x.ticks.end)
        };
        let (kept, passing): (Vec<_>, _) =
            self.live_ranges(timed(), &lifetimes).into_iter().partition(outlives_a_pass);
        let saved = |x: &LiveRange| {
            let position = passes[0].get(x.ticks.start.checked_sub(1)?)?.position;
            Some(SavedBuffer { position, bytes: x.bytes })
        };
        let saved = kept.iter().filter_map(saved).collect();
        let is_offloaded =
            |x: &LiveRange| matches!(self.buffers[x.buffers[0]].role, BufferRole::Offloaded);
        let (offloaded, kept) = kept.into_iter().partition(is_offloaded);

        let fixed = |buffer: &UnplacedBuffer| {
            if let BufferRole::Fixed(at) = buffer.role { Some(at) } else { None }
        };
        let mut places: Vec<_> = self.buffers.iter().map(fixed).collect();
        for (arena, residence, live_ranges) in [
            (Arena::Slot, Residence::Device, kept),
            (Arena::Slot, Residence::Host, offloaded),
            (Arena::Scratch, Residence::Device, passing),
        ] {
            for (offset_bytes, LiveRange { buffers, bytes, .. }) in pack(live_ranges) {
                let place = Place { arena, residence, offset_bytes, bytes };
                buffers.into_iter().for_each(|buffer| places[buffer] = Some(place));
            }
        }

        let place = |buffer: BufferId| places[buffer].expect("every buffer in use is placed");
        let task = |UnplacedTask { mut work, buffers, layer, position, is_for_weights, .. }| {
            let mut arguments: Vec<_> = buffers.into_iter().map(place).collect();
            match &mut work {
                Work::Kernel(kernel) => skip_unused_starts(kernel, &mut arguments, 0),
                Work::MatMul(MatMul { epilogue: Some(x), .. }) => {
                    skip_unused_starts(&mut x.kernel, &mut arguments, x.product_arguments)
                }
                _ => {}
            }
            Task { work, arguments, layer, position, is_for_weights }
        };
        let idle = passes.each_ref().map(|tasks| {
            // A shard that lies on the host must still be fetched, and evicted.
            let is_sharded = tasks.iter().any(|x| x.is_for_replicas);
            let is_needed = |x: &&UnplacedTask| {
                x.is_for_replicas || (is_sharded && matches!(x.work, Work::Transfer(_)))
            };
            Program { tasks: tasks.iter().filter(is_needed).cloned().map(task).collect() }
        });
        let [forward, backward, weight_gradient] =
            passes.map(|tasks| Program { tasks: tasks.into_iter().map(task).collect() });
        let named = |(id, buffer): (_, &UnplacedBuffer)| match &buffer.role {
            BufferRole::Input(port, _) | BufferRole::Output(port, _) => {
                Some((port.clone(), place(id)))
            }
            _ => None,
        };
        let places = self.buffers.iter().enumerate().filter_map(named).collect();
        Compiled {
            forward,
            backward,
            weight_gradient,
            idle,
            saved,
            places,
            constants: self.constants,
        }
    }

    /// The ticks from each buffer's first use to its last, given the ticks of each pass.
    fn lifetimes<'a>(
        &self,
        tasks: impl Iterator<Item = (usize, &'a UnplacedTask)>,
        passes: &[Range<usize>; 3],
    ) -> Vec<Option<Range<usize>>> {
        let handed_over = |(id, buffer): (_, &UnplacedBuffer)| match buffer.role {
            BufferRole::Input(_, pass) => Some((id, passes[pass as usize].start)),
            BufferRole::Output(_, pass) => Some((id, passes[pass as usize].end - 1)),
            _ => None,
        };
        let used = tasks.flat_map(|(tick, task)| task.buffers.iter().map(move |&id| (id, tick)));
        let mut lifetimes = vec![None; self.buffers.len()];
        for (id, tick) in used.chain(self.buffers.iter().enumerate().filter_map(handed_over)) {
            let ticks: &mut Range<usize> = lifetimes[id].get_or_insert(tick..tick + 1);
            *ticks = ticks.start.min(tick)..ticks.end.max(tick + 1);
        }
        lifetimes
    }

    /// A live range for each planned buffer, except that a kernel's result takes over the memory of
    /// an input that dies there: so logits turn into their gradient in place.
    fn live_ranges<'a>(
        &self,
        tasks: impl Iterator<Item = (usize, &'a UnplacedTask)>,
        lifetimes: &[Option<Range<usize>>],
    ) -> Vec<LiveRange> {
        let own = |(id, buffer): (BufferId, &UnplacedBuffer)| {
            let ticks =
                lifetimes[id].clone().filter(|_| !matches!(buffer.role, BufferRole::Fixed(_)))?;
            Some(LiveRange { buffers: vec![id], bytes: buffer.bytes, ticks })
        };
        // Indexed by each range's latest buffer.
        let mut live_ranges: Vec<_> = self.buffers.iter().enumerate().map(own).collect();
        for (tick, UnplacedTask { work, buffers, .. }) in tasks {
            let Some(kernel) = work.kernel() else { continue };
            // Other tiles of a product still read its factors while its epilogue writes.
            let factors = (0..work.product_arguments()).filter(|&argument| !work.writes(argument));
            let factors = Vec::from_iter(factors.map(|argument| buffers[argument]));
            for store in &kernel.stores {
                let result = buffers[store.argument];
                let temporary = |id: BufferId| {
                    live_ranges[id]
                        .as_ref()
                        .filter(|_| matches!(self.buffers[id].role, BufferRole::Temporary))
                };
                let Some(new) = temporary(result).filter(|new| new.ticks.start == tick) else {
                    continue;
                };
                let dies = |old: &LiveRange| old.ticks.end == tick + 1 && old.bytes == new.bytes;
                let inputs = overwritable(kernel, store).map(|argument| buffers[argument]);
                let mut inputs = inputs.filter(|id| !factors.contains(id));
                if let Some(input) = inputs.find(|&id| temporary(id).is_some_and(dies)) {
                    let old = live_ranges[input].take().expect("it was just seen");
                    let new = live_ranges[result].as_mut().expect("it was just seen");
                    new.buffers.extend(old.buffers);
                    new.ticks.start = old.ticks.start;
                }
            }
        }
        live_ranges.into_iter().flatten().collect()
    }
}

fn binding(ports: &PortBindings, port: &Port) -> PortBinding {
    ports.get(port).copied().unwrap_or_default()
}

/// The arguments that the kernel reads only at the very place where `store` writes.
fn overwritable(kernel: &Kernel, store: &Store) -> impl Iterator<Item = usize> {
    (0..kernel.arguments.len()).filter(|&argument| {
        let mut accesses = kernel.instructions.iter().filter_map(|instruction| match instruction {
            Instruction::Load(from, access) if *from == argument => Some(access),
            _ => None,
        });
        store.extent == Extent::Element
            && kernel.arguments[argument] == kernel.arguments[store.argument]
            && accesses.next() == Some(&store.access)
            && accesses.next().is_none()
    })
}

/// Starts each planned argument near the first element that the kernel touches. The steps of a
/// recurrent layer, which differ only in their slices, then share one kernel's code. The first
/// `unmoved` arguments stay as they are.
fn skip_unused_starts(kernel: &mut Kernel, places: &mut [Place], unmoved: usize) {
    let dtypes = kernel.arguments.clone();
    let accesses: Vec<_> =
        kernel.accesses_mut().map(|(argument, access)| (*argument, access)).collect();
    let unused_bytes = |(argument, access): &(usize, &mut Access)| {
        let rises = access.rows.iter().chain(&access.columns).all(|axis| axis.stride >= 0);
        let is_planned = matches!(places[*argument].arena, Arena::Slot | Arena::Scratch);
        if rises && is_planned { access.offset * dtypes[*argument].bytes() } else { 0 }
    };
    // Arguments that share memory move together, so that equal accesses stay equal.
    let skip = |place: &Place| {
        let own = accesses.iter().filter(|(argument, _)| places[*argument] == *place);
        let least = own.map(unused_bytes).min().filter(|_| !places[..unmoved].contains(place));
        least.unwrap_or(0) / ALIGNMENT_BYTES * ALIGNMENT_BYTES
    };
    let skips: Vec<_> = places.iter().map(skip).collect();
    for (argument, access) in accesses {
        access.offset -= skips[argument] / dtypes[argument].bytes();
    }
    for (place, skip) in places.iter_mut().zip(skips) {
        (place.offset_bytes, place.bytes) = (place.offset_bytes + skip, place.bytes - skip);
    }
}

/// Gives each live range an offset: largest first, each at the lowest gap that is free while it
/// lasts.
fn pack(mut live_ranges: Vec<LiveRange>) -> Vec<(usize, LiveRange)> {
    live_ranges.sort_by_key(|range| Reverse(range.bytes));
    let mut packed: Vec<(usize, LiveRange)> = Vec::new();
    for range in live_ranges {
        let Range { start, end } = range.ticks;
        let mut offset = 0;
        for (at, other) in packed.iter().filter(|(_, t)| t.ticks.start < end && start < t.ticks.end)
        {
            if offset + range.bytes > *at {
                offset = offset.max((at + other.bytes).next_multiple_of(ALIGNMENT_BYTES));
            }
        }
        packed.insert(packed.partition_point(|(at, _)| *at <= offset), (offset, range));
    }
    packed
}
