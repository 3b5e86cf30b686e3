//! Orders a kernel's instructions into loops, and gives each result room in scratch memory.

use std::ops::Range;

use super::arithmetic::VectorOp;
use super::tiling::Tiling;
use crate::compile::{Access, Extent, Instruction, Kernel, Register, Varies, Write};
use crate::device::cpu::memory::LINE_FLOATS;
use crate::graph::{Binary, Reduction};
use crate::tensor::{DType, Scalar};

const EVERYWHERE: Varies = Varies { by_row: true, by_column: true };

pub struct LoopNest {
    /// The statements that run once for each job.
    pub setup: Vec<Statement>,
    /// The passes that run in turn over each tile's worth of rows.
    pub passes: Vec<RowPass>,
    pub scratch_bytes: usize,
}

/// One walk along some rows.
#[derive(Default)]
pub struct RowPass {
    /// The statements that do not vary along a row.
    pub before: Vec<Statement>,
    pub each_tile: Vec<Statement>,
}

#[derive(Clone)]
pub struct Statement {
    pub kind: StatementKind,
    pub register: Register,
    /// The registers that the statement reads. The last is repeated to make up three.
    pub operands: [Register; 3],
    pub dtype: DType,
    pub varies: Varies,
    /// The bytes of scratch memory that hold the result.
    pub room: Range<usize>,
}

#[derive(Clone)]
pub enum StatementKind {
    /// If `in_place`, the register may be the argument itself, rather than a copy.
    Load {
        argument: usize,
        access: Access,
        in_place: bool,
    },
    Index(Access),
    Constant(Scalar),
    /// Computes `operation`, and also performs the store with index `into`: if possible by
    /// computing the result straight into that memory.
    Compute {
        operation: VectorOp,
        into: Option<usize>,
    },
    /// Folds a tile into the register, which a `Constant` has started.
    Reduce(Reduction),
    Store(usize),
}

impl LoopNest {
    pub fn new(kernel: &Kernel, tiling: &Tiling) -> Self {
        let mut builder = LoopNestBuilder {
            definitions: definitions(kernel),
            one_tile: tiling.tile[1] >= kernel.columns,
            ready: vec![false; kernel.instructions.len()],
            loop_nest: Self { setup: Vec::new(), passes: Vec::new(), scratch_bytes: 0 },
        };
        let passes = kernel.passes();
        for pass in 1..=passes.iter().copied().max().unwrap_or(0) {
            builder.start_pass();
            (0..passes.len()).filter(|&x| passes[x] == pass).for_each(|x| builder.reduce(x));
        }
        builder.start_pass();
        builder.store(kernel);
        let mut loop_nest = builder.loop_nest;
        loop_nest.allocate(tiling.tile);
        loop_nest
    }

    /// Registers that vary everywhere share rooms, the last freed first. The rest are small, and
    /// outlive loops, so each has its own.
    fn allocate(&mut self, [rows, columns]: [usize; 2]) {
        let passes = self.passes.iter_mut();
        let passes = passes.flat_map(|pass| pass.before.iter_mut().chain(&mut pass.each_tile));
        let mut statements: Vec<_> = self.setup.iter_mut().chain(passes).collect();
        let registers =
            statements.iter().map(|statement| statement.register + 1).max().unwrap_or(0);

        // Backwards: a register takes a room at its last use, and gives it up where it is defined.
        let mut held: Vec<Option<Range<usize>>> = vec![None; registers];
        let mut sizes = vec![RoomSize::default(); registers];
        for statement in
            statements.iter().filter(|statement| !matches!(statement.kind, StatementKind::Store(_)))
        {
            let Varies { by_row, by_column } = statement.varies;
            let grids = if matches!(statement.kind, StatementKind::Reduce(_)) { 2 } else { 1 };
            let elements = if by_row { rows } else { 1 } * if by_column { columns } else { 1 };
            // Rounding the count keeps the types' rooms unequal, so that they never share one.
            let bytes = (grids * elements).next_multiple_of(LINE_FLOATS) * statement.dtype.bytes();
            sizes[statement.register] = RoomSize { bytes, shared: statement.varies == EVERYWHERE };
        }
        let mut free: Vec<Range<usize>> = Vec::new();
        let mut take = |free: &mut Vec<Range<usize>>, RoomSize { bytes, shared }| {
            let found = free.iter().rposition(|room| shared && room.len() == bytes);
            found.map(|index| free.remove(index)).unwrap_or_else(|| {
                self.scratch_bytes += bytes;
                self.scratch_bytes - bytes..self.scratch_bytes
            })
        };
        for statement in statements.iter_mut().rev() {
            let size = sizes[statement.register];
            statement.room =
                held[statement.register].get_or_insert_with(|| take(&mut free, size)).clone();
            if statement.defines() && size.shared {
                free.extend(held[statement.register].take());
            }
            for &operand in statement.reads() {
                held[operand].get_or_insert_with(|| take(&mut free, sizes[operand]));
            }
        }
    }
}

/// The scratch memory that a register needs.
#[derive(Clone, Copy, Default)]
struct RoomSize {
    bytes: usize,
    /// Whether another register may use the same memory while this one is dead.
    shared: bool,
}

impl Statement {
    fn defines(&self) -> bool {
        !matches!(self.kind, StatementKind::Reduce(_) | StatementKind::Store(_))
    }

    fn reads(&self) -> &[Register] {
        match self.kind {
            StatementKind::Compute { .. } | StatementKind::Reduce(_) | StatementKind::Store(_) => {
                &self.operands
            }
            _ => &[],
        }
    }
}

struct LoopNestBuilder {
    definitions: Vec<Statement>,
    /// Whether a tile holds whole rows, so that its registers last from one pass to the next.
    one_tile: bool,
    ready: Vec<bool>,
    loop_nest: LoopNest,
}

impl LoopNestBuilder {
    fn start_pass(&mut self) {
        self.loop_nest.passes.push(RowPass::default());
        for (ready, definition) in self.ready.iter_mut().zip(&self.definitions) {
            *ready &= self.one_tile || !definition.varies.by_column;
        }
    }

    fn pass(&mut self) -> &mut RowPass {
        self.loop_nest.passes.last_mut().expect("a pass was started")
    }

    /// Computes `register` and all that it needs, each in the outermost loop that it can be.
    fn require(&mut self, register: Register) {
        let mut pending = vec![register];
        while let Some(&next) = pending.last() {
            let statement = &self.definitions[next];
            if let Some(&missing) =
                statement.reads().iter().find(|&&x| !self.ready[x] && !self.ready[next])
            {
                pending.push(missing);
                continue;
            }
            pending.pop();
            if !std::mem::replace(&mut self.ready[next], true) {
                let statement = statement.clone();
                match statement.varies {
                    Varies { by_row: false, by_column } if !by_column || self.one_tile => {
                        self.loop_nest.setup.push(statement);
                    }
                    Varies { by_column: false, .. } => self.pass().before.push(statement),
                    _ => self.pass().each_tile.push(statement),
                }
            }
        }
    }

    /// Adds `register` to this pass, if it is a reduction.
    fn reduce(&mut self, register: Register) {
        let statement = self.definitions[register].clone();
        let StatementKind::Reduce(reduction) = statement.kind else { return };
        let start = StatementKind::Constant(reduction.identity(statement.dtype));
        self.require(statement.operands[0]);
        self.pass().before.push(Statement { kind: start, ..statement.clone() });
        self.pass().each_tile.push(statement);
        self.ready[register] = true;
    }

    /// Adds the kernel's stores. Any of them may overwrite what a load reads, so all come after the
    /// last computation.
    fn store(&mut self, kernel: &Kernel) {
        let statement = |index: usize| {
            let (register, extent) = (kernel.stores[index].value, kernel.stores[index].extent);
            let varies = Varies { by_row: true, by_column: extent != Extent::Row };
            let kind = StatementKind::Store(index);
            let operands = [register; 3];
            Statement { kind, register, operands, dtype: DType::F32, varies, room: 0..0 }
        };
        let stores = |extent| {
            (0..kernel.stores.len())
                .filter(move |&i| kernel.stores[i].extent == extent)
                .map(statement)
        };
        stores(Extent::Row).for_each(|store| self.require(store.register));
        for sum in stores(Extent::ColumnSum) {
            self.require(sum.register);
            self.pass().each_tile.push(sum);
        }
        stores(Extent::Element).for_each(|store| self.require(store.register));
        for store in stores(Extent::Element) {
            let statements = &mut self.pass().each_tile;
            if !statements.last_mut().is_some_and(|last| absorb(kernel, last, &store)) {
                statements.push(store);
            }
        }
        self.loop_nest
            .passes
            .push(RowPass { before: stores(Extent::Row).collect(), each_tile: vec![] });
    }
}

/// Merges `store` into the statement `last`, if that computes exactly what the store writes.
fn absorb(kernel: &Kernel, last: &mut Statement, store: &Statement) -> bool {
    let (StatementKind::Compute { into: into @ None, .. }, &StatementKind::Store(index)) =
        (&mut last.kind, &store.kind)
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

/// The statement that computes each register.
fn definitions(kernel: &Kernel) -> Vec<Statement> {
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
            Instruction::Binary(Binary::Add, x, y) => (x, y, VectorOp::MulAdd, VectorOp::MulAdd),
            Instruction::Binary(Binary::Sub, x, y) => (x, y, VectorOp::MulSub, VectorOp::SubMul),
            _ => return None,
        };
        let left = factors(x, sum).map(|(a, b)| (first, [a, b, y]));
        left.or_else(|| factors(y, sum).map(|(a, b)| (second, [a, b, x])))
    };
    let define = |(register, instruction): (Register, &Instruction)| {
        let compute =
            |(operation, operands)| (StatementKind::Compute { operation, into: None }, operands);
        let dtype = held_as(dtypes[register]);
        let (kind, operands) = match *instruction {
            Instruction::Load(argument, ref access) => {
                // Another store could overwrite it before its own store has read it.
                let at_risk = kernel.stores.len() > 1 && stored().any(|x| x == register);
                let in_place = kernel.arguments[argument] == dtype && !at_risk;
                (StatementKind::Load { argument, access: access.clone(), in_place }, [register; 3])
            }
            Instruction::Index(ref access) => (StatementKind::Index(access.clone()), [register; 3]),
            Instruction::Constant(value) => (StatementKind::Constant(value), [register; 3]),
            Instruction::Reduce(reduction, x) => (StatementKind::Reduce(reduction), [x; 3]),
            Instruction::Unary(op, x) => compute((VectorOp::Unary(op), [x; 3])),
            Instruction::Cast(dtype, x) => compute((VectorOp::Cast(dtype), [x; 3])),
            Instruction::Select(condition, a, b) => compute((VectorOp::Select, [condition, a, b])),
            Instruction::Binary(op, a, b) if dtypes[a] == DType::Bool => {
                compute((VectorOp::logic(op), [a, b, b]))
            }
            Instruction::Binary(op, a, b) => {
                compute(fused(register).unwrap_or((VectorOp::Binary(op), [a, b, b])))
            }
        };
        Statement { kind, register, operands, dtype, varies: variation[register], room: 0..0 }
    };
    kernel.instructions.iter().enumerate().map(define).collect()
}

/// How a register of this type is held. Booleans are the floats 0 and 1, so that they share the
/// lanes of the floats that they come from and choose between.
fn held_as(dtype: DType) -> DType {
    if dtype == DType::I64 { dtype } else { DType::F32 }
}
