//! The expression for each register, where `row`, `column` and the element `i` are in scope.

use super::access::{self, is_streamed, is_vector, stays_on_one_axis};
use super::expression::{self, Accuracy, position};
use crate::compile::{Access, Extent, Instruction, Kernel, Register, Varies};
use crate::graph::{Binary, Reduction, Unary};
use crate::tensor::DType;

pub struct RegisterValues<'k> {
    kernel: &'k Kernel,
    width: usize,
    accuracy: Accuracy,
    pub dtypes: Vec<DType>,
    pub varies: Vec<Varies>,
    pub passes: Vec<usize>,
    /// Whether positions need 64 bits.
    pub needs_64_bits: bool,
}

/// What a comparison gives for every element of a chunk that meets the condition.
pub struct KnownComparison {
    pub register: Register,
    pub value: bool,
    pub condition: String,
}

impl<'k> RegisterValues<'k> {
    pub fn new(kernel: &'k Kernel, width: usize) -> Self {
        Self {
            kernel,
            width,
            accuracy: accuracy(kernel),
            dtypes: kernel.dtypes(),
            varies: kernel.variation(),
            passes: kernel.passes(),
            needs_64_bits: needs_64_bits(kernel),
        }
    }

    pub fn expression(&self, r: Register) -> String {
        let name = |x: Register| format!("r{x}");
        // A value that is the same for the whole grid is too cheap to be worth approximating.
        let accuracy =
            if self.varies[r] == Varies::default() { Accuracy::Full } else { self.accuracy };
        match self.kernel.instructions[r] {
            Instruction::Load(_, ref access) if self.varies[r].by_column => {
                let chunk = if is_streamed(self.kernel, access) { "[u][k]" } else { "" };
                let within = if is_vector(access, self.width) { "" } else { "[0]" };
                format!("p{r}{chunk}[i]{within}")
            }
            Instruction::Load(argument, ref access) => {
                let unchanging = !access::is_overwritten(self.kernel, argument, access);
                format!("load<{unchanging}>(a{argument} + {})", position(access, "column"))
            }
            Instruction::Index(ref access) => self.element_position(access),
            Instruction::Constant(x) => expression::constant(x),
            Instruction::Unary(op, x) => expression::unary(op, self.dtypes[x], accuracy, &name(x)),
            // Fused into `x − max(x)`, a product would leave its rounding error there, and for a
            // mask of −1e30 that overflows `exp`.
            Instruction::Binary(Binary::Mul, a, b) if self.is_maximised_float(r) => {
                format!("__fmul_rn(r{a}, r{b})")
            }
            Instruction::Binary(op, a, b) => {
                let operand = |x| match self.compared_index(r) {
                    Some((index, ..)) if index == x => format!("int(r{x})"),
                    Some(_) => format!("clamped(r{x})"),
                    None => name(x),
                };
                expression::binary(op, self.dtypes[a], accuracy, &operand(a), &operand(b))
            }
            Instruction::Select(condition, a, b) => format!("r{condition} ? r{a} : r{b}"),
            Instruction::Cast(dtype, x) => expression::cast(self.dtypes[x], dtype, &name(x)),
            Instruction::Reduce(..) => unreachable!("a pass defines it"),
        }
    }

    /// The usual result of `register`, if it compares consecutive positions with a label or with a
    /// limit beyond them.
    pub fn known_comparison(&self, register: Register) -> Option<KnownComparison> {
        let (index, access, other) = self.compared_index(register)?;
        let Instruction::Binary(op, left, _) = self.kernel.instructions[register] else {
            return None;
        };
        let first = position(access, "column");
        let (value, condition) = match op {
            Binary::Equal => (false, format!("u32(clamped(r{other})) - u32({first}) >= WIDTH")),
            _ => (left == index, format!("{first} + WIDTH <= clamped(r{other})")),
        };
        let consecutive = access::inner_stride(&access.columns) == Some(1)
            && stays_on_one_axis(access, self.width);
        consecutive.then_some(KnownComparison { register, value, condition })
    }

    /// The position of element `i` of a chunk, sharing the chunk's divisions if it can.
    pub fn element_position(&self, access: &Access) -> String {
        if !stays_on_one_axis(access, self.width) {
            return position(access, "column + i");
        }
        match access::inner_stride(&access.columns) {
            None | Some(0) => position(access, "column"),
            Some(stride) => format!("({} + Index(i) * {stride})", position(access, "column")),
        }
    }

    /// The registers that vary along a row and that `results` need, in order.
    pub fn needed_by_column(&self, results: &[Register]) -> Vec<Register> {
        let mut needed = vec![false; self.varies.len()];
        results.iter().for_each(|&r| needed[r] = true);
        for (r, instruction) in self.kernel.instructions.iter().enumerate().rev() {
            needed[r] &= self.varies[r].by_column;
            if needed[r] {
                instruction.operands().into_iter().for_each(|x| needed[x] = true);
            }
        }
        (0..needed.len()).filter(|&r| needed[r]).collect()
    }

    pub fn identity(&self, r: Register, reduction: Reduction) -> String {
        expression::constant(reduction.identity(self.dtypes[r]))
    }

    /// If `r` compares a 32-bit position with what is the same along a row: the position's register
    /// and access, and the other register.
    fn compared_index(&self, r: Register) -> Option<(Register, &Access, Register)> {
        let Instruction::Binary(op, a, b) = self.kernel.instructions[r] else { return None };
        let ordered = |(index, other): (Register, Register)| match &self.kernel.instructions[index]
        {
            Instruction::Index(access) if !self.varies[other].by_column => {
                Some((index, access, other))
            }
            _ => None,
        };
        [(a, b), (b, a)]
            .into_iter()
            .find_map(ordered)
            .filter(|_| op.is_comparison() && !self.needs_64_bits)
    }

    fn is_maximised_float(&self, r: Register) -> bool {
        let maximum = Instruction::Reduce(Reduction::Max, r);
        self.dtypes[r].is_float() && self.kernel.instructions.contains(&maximum)
    }
}

/// `Quick` where bf16 goes in and only bf16 or FP8 elements come out, unless an instruction could turn an
/// error in the last place, such as that of 6 · (1 / 3), into a whole one. f16 keeps too many bits
/// for the approximations.
fn accuracy(kernel: &Kernel) -> Accuracy {
    let is_bf16 = |argument: usize| kernel.arguments[argument] == DType::Bf16;
    let mut elements = kernel.stores.iter().filter(|store| store.extent == Extent::Element);
    let truncates = |instruction: &Instruction| {
        matches!(
            instruction,
            Instruction::Unary(Unary::Floor | Unary::Round, _)
                | Instruction::Binary(Binary::RoundToBf16, ..)
                | Instruction::Cast(DType::I64, _)
        )
    };
    let is_quick = access::loads(kernel).any(|(argument, _)| is_bf16(argument))
        && elements.all(|x| is_bf16(x.argument) || kernel.arguments[x.argument].is_fp8())
        && !kernel.instructions.iter().any(truncates);
    if is_quick { Accuracy::Quick } else { Accuracy::Full }
}

/// Whether a position, or a counter that runs a block past the grid's edge, could overflow an int.
fn needs_64_bits(kernel: &Kernel) -> bool {
    let read = kernel.instructions.iter().filter_map(|instruction| match instruction {
        Instruction::Load(_, access) | Instruction::Index(access) => Some(access),
        _ => None,
    });
    let reach = |access: &Access| {
        let axes = access.rows.iter().chain(&access.columns);
        let lengths = axes.map(|axis| axis.size.saturating_mul(axis.stride.unsigned_abs()));
        lengths.fold(access.offset, usize::saturating_add)
    };
    let mut accesses = read.chain(kernel.stores.iter().map(|store| &store.access));
    let limit = (1 << 31) - (1 << 24);
    (2 * kernel.rows).max(kernel.columns) > limit || accesses.any(|access| reach(access) > limit)
}
