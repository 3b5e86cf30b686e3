//! Gathers anchors that cover the same grid into one kernel.
//!
//! Values are taken inputs first. Each joins an earlier kernel if all that it reads is ready by
//! then, and that saves traffic: the kernel computes one of its inputs, or loads one already.
//! Joining only ever moves work earlier, so no cycle can form.

use rustc_hash::FxHashMap;

use super::buffer::{BufferId, Destination, UnplacedTask};
use super::group::{KernelGroup, Root, RootKind};
use super::layout::{ValueLayout, is_full_load, is_in_memory};
use super::memory::MemoryPlanner;
use super::{Extent, emit};
use crate::graph::{Op, Value};

/// How many of the latest tasks are searched for a kernel that loads the same value.
const LOOK_BACK: usize = 6;

enum PendingTask<'g> {
    Kernel(KernelGroup<'g>),
    Call(Box<UnplacedTask>),
}

pub(super) struct Fuser<'a, 'g> {
    pub layout: &'a ValueLayout<'g>,
    memory: &'a mut MemoryPlanner,
    tasks: Vec<PendingTask<'g>>,
    pass_start: usize,
    /// The buffers of the computed values that another task reads.
    buffers: FxHashMap<Value<'g>, BufferId>,
    /// Contiguous copies of views that a library could not take.
    copies: FxHashMap<Value<'g>, BufferId>,
    kernel_of: FxHashMap<Value<'g>, usize>,
    /// The first task that may read each buffer.
    ready: FxHashMap<BufferId, usize>,
    /// The first task that may read each `Op::RecomputeBarrier`.
    read_again_at: FxHashMap<Value<'g>, usize>,
}

impl<'a, 'g> Fuser<'a, 'g> {
    pub fn new(layout: &'a ValueLayout<'g>, memory: &'a mut MemoryPlanner) -> Self {
        Self {
            layout,
            memory,
            tasks: Vec::new(),
            pass_start: 0,
            buffers: FxHashMap::default(),
            copies: FxHashMap::default(),
            kernel_of: FxHashMap::default(),
            ready: FxHashMap::default(),
            read_again_at: FxHashMap::default(),
        }
    }

    /// Begins a pass, and gives the index that its first task will have.
    pub fn start_pass(&mut self) -> usize {
        self.pass_start = self.tasks.len();
        self.pass_start
    }

    /// The tasks of all passes, in order.
    pub fn finish(self) -> Vec<UnplacedTask> {
        let Self { layout, buffers, tasks, .. } = self;
        let buffer = |value| layout.resident(value).or_else(|| buffers.get(&value).copied());
        let emit = |task| match task {
            PendingTask::Kernel(group) => emit::kernel(&group, layout, buffer),
            PendingTask::Call(call) => *call,
        };
        tasks.into_iter().map(emit).collect()
    }

    /// Appends a task that is not fused, and that fills the buffers `written`.
    pub fn push_call(&mut self, call: UnplacedTask, written: Vec<BufferId>) {
        self.tasks.push(PendingTask::Call(Box::new(call)));
        self.ready.extend(written.into_iter().map(|buffer| (buffer, self.tasks.len())));
    }

    /// Takes in a value that is not a call. If some kernel must compute it, it joins or starts one.
    pub fn visit(&mut self, value: Value<'g>) {
        let layout = self.layout;
        if let Op::Input(_) = value.op() {
            self.ready.extend(layout.resident(value).map(|buffer| (buffer, self.pass_start)));
        } else if value.op() == Op::RecomputeBarrier {
            let buffer = self.buffer(value.input(0));
            self.buffers.insert(value, buffer);
            self.read_again_at.insert(value, self.tasks.len());
        } else if layout.is_kernel_root(value) {
            self.schedule(Root::computing(value, layout));
        }
    }

    pub fn copy(&mut self, value: Value<'g>, to: Destination) {
        self.schedule(Root::new(RootKind::Copy, value, Some(to), self.layout));
    }

    /// The buffer that holds an anchor or a resident value.
    pub fn buffer(&mut self, base: Value<'g>) -> BufferId {
        let own = || *self.buffers.entry(base).or_insert_with(|| self.memory.temporary(base));
        self.layout.resident(base).unwrap_or_else(own)
    }

    /// A buffer that holds `value` contiguously.
    pub fn contiguous_copy(&mut self, value: Value<'g>) -> BufferId {
        if !self.copies.contains_key(&value) {
            let buffer = self.memory.temporary(value);
            self.copy(value, Destination::whole(buffer, value));
            self.copies.insert(value, buffer);
        }
        self.copies[&value]
    }

    fn schedule(&mut self, root: Root<'g>) {
        let earliest = root.reads.iter().map(|&(base, _)| self.ready_at(base)).max().unwrap_or(0);
        let recent = self.pass_start.max(self.tasks.len().saturating_sub(LOOK_BACK));
        let siblings = earliest.max(recent)..self.tasks.len();
        let fit = |index| Some((index, self.extent_in(index, &root)?));
        let found = earliest.checked_sub(1).into_iter().chain(siblings).find_map(fit);
        let (index, extent) = found.unwrap_or_else(|| {
            self.tasks.push(PendingTask::Kernel(KernelGroup::around(&root)));
            (self.tasks.len() - 1, root.natural_extent())
        });
        for &(base, _) in &root.reads {
            if is_in_memory(base) && self.kernel_of.get(&base) != Some(&index) {
                self.buffer(base);
            }
        }
        if let Some(to) = &root.to {
            let ready = self.ready.entry(to.buffer).or_default();
            *ready = (index + 1).max(*ready);
        } else {
            self.kernel_of.insert(root.value, index);
        }
        let PendingTask::Kernel(group) = &mut self.tasks[index] else {
            unreachable!("it is a kernel")
        };
        group.push(root, extent);
    }

    fn ready_at(&self, base: Value<'g>) -> usize {
        let buffer = self.layout.resident(base).or_else(|| self.buffers.get(&base).copied());
        let written = buffer.and_then(|buffer| self.ready.get(&buffer).copied());
        let computed = self.kernel_of.get(&base).map(|index| index + 1);
        self.read_again_at.get(&base).copied().or(computed).or(written).unwrap_or(0)
    }

    /// What `root` would cover in the task at `index`, if it can and should join it.
    fn extent_in(&self, index: usize, root: &Root<'g>) -> Option<Extent> {
        let PendingTask::Kernel(group) = &self.tasks[index] else { return None };
        let is_member = |base: Value<'g>| self.kernel_of.get(&base) == Some(&index);
        let mut bases = root.reads.iter().map(|&(base, _)| base);
        let in_time = bases.clone().all(|base| is_member(base) || self.ready_at(base) <= index);
        let saves =
            bases.any(|x| is_member(x) || (is_full_load(x, root.operand()) && group.reads(x)));
        (in_time && saves).then(|| group.admits(root))?
    }
}
