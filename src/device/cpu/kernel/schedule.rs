//! Orders a kernel's instructions into loops, and gives each result room in scratch memory.

use std::ops::Range;

use super::arithmetic::Operation;
use super::tiling::Tiling;
use crate::compile::{Access, Extent, Instruction, Kernel, Register, Varies, Write};
use crate::device::cpu::memory::LINE_FLOATS;
use crate::graph::{Binary, Reduction};
use crate::tensor::{DType, Scalar};

const EVERYWHERE: Varies = Varies { by_row: true, by_column: true };

pub struct Schedule {
    /// Once for each job.
    pub setup: Vec<Step>,
    /// In turn, for each tile's worth of rows.
    pub passes: Vec<Pass>,
    pub scratch_bytes: usize,
}

/// One walk along some rows.
#[derive(Default)]
pub struct Pass {
    /// What does not vary along them.
    pub before: Vec<Step>,
    pub each_tile: Vec<Step>,
}

#[derive(Clone)]
pub struct Step {
    pub action: Action,
    pub register: Register,
    /// The last is repeated to make up three.
    pub operands: [Register; 3],
    pub dtype: DType,
    pub varies: Varies,
    /// Its bytes of scratch memory.
    pub room: Range<usize>,
}

#[derive(Clone)]
pub enum Action {
    /// If `in_place`, the register may be the argument itself, rather than a copy.
    Load {
        argument: usize,
        access: Access,
        in_place: bool,
    },
    Index(Access),
    Constant(Scalar),
    /// Also makes the store `into`, if possible by computing the result where that puts it.
    Compute {
        operation: Operation,
        into: Option<usize>,
    },
    /// Folds a tile into the register, which a `Constant` has started.
    Reduce(Reduction),
    Store(usize),
}

impl Schedule {
    pub fn new(kernel: &Kernel, tiling: &Tiling) -> Self {
        let mut builder = Builder {
            definitions: definitions(kernel),
            one_tile: tiling.tile[1] >= kernel.columns,
            ready: vec![false; kernel.instructions.len()],
            schedule: Self { setup: Vec::new(), passes: Vec::new(), scratch_bytes: 0 },
        };
        let passes = kernel.passes();
        for pass in 1..=passes.iter().copied().max().unwrap_or(0) {
            builder.start_pass();
            (0..passes.len()).filter(|&x| passes[x] == pass).for_each(|x| builder.reduce(x));
        }
        builder.start_pass();
        builder.store(kernel);
        let mut schedule = builder.schedule;
        schedule.allocate(tiling.tile);
        schedule
    }

    /// Registers that vary everywhere share rooms, the last freed first. The rest are small, and
    /// outlive loops, so each has its own.
    fn allocate(&mut self, [rows, columns]: [usize; 2]) {
        let passes = self.passes.iter_mut();
        let passes = passes.flat_map(|pass| pass.before.iter_mut().chain(&mut pass.each_tile));
        let mut steps: Vec<_> = self.setup.iter_mut().chain(passes).collect();
        let registers = steps.iter().map(|step| step.register + 1).max().unwrap_or(0);

        // Backwards: a register takes a room at its last use, and gives it up where it is defined.
        let mut held: Vec<Option<Range<usize>>> = vec![None; registers];
        let mut sizes = vec![(0, false); registers];
        for step in steps.iter().filter(|step| !matches!(step.action, Action::Store(_))) {
            let Varies { by_row, by_column } = step.varies;
            let grids = if matches!(step.action, Action::Reduce(_)) { 2 } else { 1 };
            let elements = if by_row { rows } else { 1 } * if by_column { columns } else { 1 };
            // Rounding the count keeps the types' rooms unequal, so that they never share one.
            let bytes = (grids * elements).next_multiple_of(LINE_FLOATS) * step.dtype.bytes();
            sizes[step.register] = (bytes, step.varies == EVERYWHERE);
        }
        let mut free: Vec<Range<usize>> = Vec::new();
        let mut take = |free: &mut Vec<Range<usize>>, (bytes, shared): (usize, bool)| {
            let found = free.iter().rposition(|room| shared && room.len() == bytes);
            found.map(|index| free.remove(index)).unwrap_or_else(|| {
                self.scratch_bytes += bytes;
                self.scratch_bytes - bytes..self.scratch_bytes
            })
        };
        for step in steps.iter_mut().rev() {
            let size = sizes[step.register];
            step.room = held[step.register].get_or_insert_with(|| take(&mut free, size)).clone();
            if step.defines() && size.1 {
                free.extend(held[step.register].take());
            }
            for &operand in step.reads() {
                held[operand].get_or_insert_with(|| take(&mut free, sizes[operand]));
            }
        }
    }
}

impl Step {
    fn defines(&self) -> bool {
        !matches!(self.action, Action::Reduce(_) | Action::Store(_))
    }

    fn reads(&self) -> &[Register] {
        match self.action {
            Action::Compute { .. } | Action::Reduce(_) | Action::Store(_) => &self.operands,
            _ => &[],
        }
    }
}

struct Builder {
    definitions: Vec<Step>,
    /// Whether a tile holds whole rows, so that its registers last from one pass to the next.
    one_tile: bool,
    ready: Vec<bool>,
    schedule: Schedule,
}

impl Builder {
    fn start_pass(&mut self) {
        self.schedule.passes.push(Pass::default());
        for (ready, definition) in self.ready.iter_mut().zip(&self.definitions) {
            *ready &= self.one_tile || !definition.varies.by_column;
        }
    }

    fn pass(&mut self) -> &mut Pass {
        self.schedule.passes.last_mut().expect("a pass was started")
    }

    /// Computes `register` and all that it needs, each in the outermost loop that it can be.
    fn require(&mut self, register: Register) {
        let mut pending = vec![register];
        while let Some(&next) = pending.last() {
            let step = &self.definitions[next];
            if let Some(&missing) =
                step.reads().iter().find(|&&x| !self.ready[x] && !self.ready[next])
            {
                pending.push(missing);
                continue;
            }
            pending.pop();
            if !std::mem::replace(&mut self.ready[next], true) {
                let step = step.clone();
                match step.varies {
                    Varies { by_row: false, by_column } if !by_column || self.one_tile => {
                        self.schedule.setup.push(step);
                    }
                    Varies { by_column: false, .. } => self.pass().before.push(step),
                    _ => self.pass().each_tile.push(step),
                }
            }
        }
    }

    /// Adds `register` to this pass, if it is a reduction.
    fn reduce(&mut self, register: Register) {
        let step = self.definitions[register].clone();
        let Action::Reduce(reduction) = step.action else { return };
        let start = Action::Constant(reduction.identity(step.dtype));
        self.require(step.operands[0]);
        self.pass().before.push(Step { action: start, ..step.clone() });
        self.pass().each_tile.push(step);
        self.ready[register] = true;
    }

    /// Any store may overwrite what a load reads, so all come after the last computation.
    fn store(&mut self, kernel: &Kernel) {
        let step = |index: usize| {
            let (register, extent) = (kernel.stores[index].value, kernel.stores[index].extent);
            let varies = Varies { by_row: true, by_column: extent != Extent::Row };
            let (action, operands) = (Action::Store(index), [register; 3]);
            Step { action, register, operands, dtype: DType::F32, varies, room: 0..0 }
        };
        let stores = |extent| {
            (0..kernel.stores.len()).filter(move |&i| kernel.stores[i].extent == extent).map(step)
        };
        stores(Extent::Row).for_each(|store| self.require(store.register));
        for sum in stores(Extent::ColumnSum) {
            self.require(sum.register);
            self.pass().each_tile.push(sum);
        }
        stores(Extent::Element).for_each(|store| self.require(store.register));
        for store in stores(Extent::Element) {
            let steps = &mut self.pass().each_tile;
            if !steps.last_mut().is_some_and(|last| absorb(kernel, last, &store)) {
                steps.push(store);
            }
        }
        self.schedule
            .passes
            .push(Pass { before: stores(Extent::Row).collect(), each_tile: vec![] });
    }
}

/// Has `last` make the store itself, if it computes just what that writes.
fn absorb(kernel: &Kernel, last: &mut Step, store: &Step) -> bool {
    let (Action::Compute { into: into @ None, .. }, &Action::Store(index)) =
        (&mut last.action, &store.action)
    else {
        return false;
    };
    let fits = last.register == store.register
        && last.varies == EVERYWHERE
        && kernel.stores[index].write == Write::Overwrite
        && kernel.arguments[kernel.stores[index].argument] == last.dtype;
    *into = fits.then_some(index);
    fits
}

/// The step that computes each register.
fn definitions(kernel: &Kernel) -> Vec<Step> {
    let (dtypes, variation) = (kernel.dtypes(), kernel.variation());
    let mut uses = vec![0; dtypes.len()];
    let stored = || kernel.stores.iter().map(|store| store.value);
    let operands = kernel.instructions.iter().flat_map(Instruction::operands);
    operands.chain(stored()).for_each(|register| uses[register] += 1);

    // The factors of `x`, if it is a product that is computed only for the sake of `sum`.
    let factors = |x: Register, sum: Register| match kernel.instructions[x] {
        Instruction::Binary(Binary::Mul, a, b)
            if uses[x] == 1 && dtypes[x] == DType::F32 && variation[x] == variation[sum] =>
        {
            Some((a, b))
        }
        _ => None,
    };
    let fused = |sum: Register| {
        let (x, y, first, second) = match kernel.instructions[sum] {
            Instruction::Binary(Binary::Add, x, y) => (x, y, Operation::MulAdd, Operation::MulAdd),
            Instruction::Binary(Binary::Sub, x, y) => (x, y, Operation::MulSub, Operation::SubMul),
            _ => return None,
        };
        let left = factors(x, sum).map(|(a, b)| (first, [a, b, y]));
        left.or_else(|| factors(y, sum).map(|(a, b)| (second, [a, b, x])))
    };
    let define = |(register, instruction): (Register, &Instruction)| {
        let compute = |(operation, operands)| (Action::Compute { operation, into: None }, operands);
        let dtype = held_as(dtypes[register]);
        let (action, operands) = match *instruction {
            Instruction::Load(argument, ref access) => {
                // Another store could overwrite it before its own store has read it.
                let at_risk = kernel.stores.len() > 1 && stored().any(|x| x == register);
                let in_place = kernel.arguments[argument] == dtype && !at_risk;
                (Action::Load { argument, access: access.clone(), in_place }, [register; 3])
            }
            Instruction::Index(ref access) => (Action::Index(access.clone()), [register; 3]),
            Instruction::Constant(value) => (Action::Constant(value), [register; 3]),
            Instruction::Reduce(reduction, x) => (Action::Reduce(reduction), [x; 3]),
            Instruction::Unary(op, x) => compute((Operation::Unary(op), [x; 3])),
            Instruction::Cast(dtype, x) => compute((Operation::Cast(dtype), [x; 3])),
            Instruction::Select(condition, a, b) => compute((Operation::Select, [condition, a, b])),
            Instruction::Binary(op, a, b) if dtypes[a] == DType::Bool => {
                compute((Operation::logic(op), [a, b, b]))
            }
            Instruction::Binary(op, a, b) => {
                compute(fused(register).unwrap_or((Operation::Binary(op), [a, b, b])))
            }
        };
        Step { action, register, operands, dtype, varies: variation[register], room: 0..0 }
    };
    kernel.instructions.iter().enumerate().map(define).collect()
}

/// How a register of this type is held. Booleans are the floats 0 and 1, so that they share the
/// lanes of the floats that they come from and choose between.
fn held_as(dtype: DType) -> DType {
    if dtype == DType::I64 { dtype } else { DType::F32 }
}
