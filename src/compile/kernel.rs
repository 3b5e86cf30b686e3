//! The one description of a fused loop, which every device runs in its own way.

use crate::graph::{Binary, Reduction, Unary};
use crate::tensor::{Axis, DType, Scalar, View};

/// Straight-line code over a grid of `rows × columns` elements.
///
/// Rows are independent. Either size may be 1 or huge, but only a kernel with a `Reduce` needs a
/// whole row in one place. Two arguments may be the same memory if they have the same access, so
/// an element is stored only after its last load: in the final pass over a row, stores last.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub rows: usize,
    pub columns: usize,
    /// The element type of each of the task's arguments.
    pub arguments: Vec<DType>,
    /// Each defines the register of its own index, from earlier ones.
    pub instructions: Vec<Instruction>,
    pub stores: Vec<Store>,
}

/// An index into [`Kernel::instructions`]. It holds an f32, an i64 or a bool for each element.
pub type Register = usize;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// Reads an argument, widening a narrow one.
    Load(usize, Access),
    /// The position that a load would read, as an integer.
    Index(Access),
    Constant(Scalar),
    Unary(Unary, Register),
    Binary(Binary, Register, Register),
    Select(Register, Register, Register),
    /// As [`Scalar::cast`]; but to a narrow type it rounds an f32 to the nearest such value.
    Cast(DType, Register),
    /// Reduces all columns of each row, in an order that depends only on the kernel and the device.
    Reduce(Reduction, Register),
}

/// The element at `(row, column)` lies at `offset`, plus [`Axis::displacement`] of `row` over
/// `rows`, plus that of `column` over `columns`. Axes of size one are left out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub offset: usize,
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
}

/// Writes a register of the argument's kind, rounding to nearest even for a narrow type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub value: Register,
    pub argument: usize,
    pub access: Access,
    pub extent: Extent,
    pub write: Write,
}

/// What a store does to the values that are in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Write {
    #[default]
    Overwrite,
    /// Adds to the values that are there, which are f32 but for a product's updates.
    Add,
}

/// How many values a store writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extent {
    /// One value for each element.
    Element,
    /// One for each row, from a register that does not vary along it. Ignores `access.columns`.
    Row,
    /// One for each column: the f32 sum over all rows, in a fixed order. Ignores `access.rows`.
    ColumnSum,
}

/// Along which sides of the grid a register's value can change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Varies {
    pub by_row: bool,
    pub by_column: bool,
}

impl Instruction {
    pub fn operands(&self) -> Vec<Register> {
        match *self {
            Self::Load(..) | Self::Index(_) | Self::Constant(_) => vec![],
            Self::Unary(_, x) | Self::Cast(_, x) | Self::Reduce(_, x) => vec![x],
            Self::Binary(_, a, b) => vec![a, b],
            Self::Select(condition, a, b) => vec![condition, a, b],
        }
    }

    /// The instruction with each operand replaced by what `renamed` gives for it.
    pub fn with_operands(self, renamed: impl Fn(Register) -> Register) -> Self {
        match self {
            Self::Load(..) | Self::Index(_) | Self::Constant(_) => self,
            Self::Unary(op, x) => Self::Unary(op, renamed(x)),
            Self::Cast(dtype, x) => Self::Cast(dtype, renamed(x)),
            Self::Reduce(reduction, x) => Self::Reduce(reduction, renamed(x)),
            Self::Binary(op, a, b) => Self::Binary(op, renamed(a), renamed(b)),
            Self::Select(condition, a, b) => {
                Self::Select(renamed(condition), renamed(a), renamed(b))
            }
        }
    }
}

impl Access {
    /// Consecutive elements, as the columns of a kernel that has one row.
    pub(super) fn vector(offset: usize, elements: usize) -> Self {
        Self { offset, rows: Vec::new(), columns: View::contiguous(&[elements]).merged().axes }
    }
}

impl Kernel {
    /// Writes one instruction's value to so many elements of the last argument.
    pub(super) fn over_vector(
        elements: usize,
        arguments: Vec<DType>,
        value: Instruction,
        write: Write,
    ) -> Self {
        let (argument, access) = (arguments.len() - 1, Access::vector(0, elements));
        let stores = vec![Store { value: 0, argument, access, extent: Extent::Element, write }];
        Self { rows: 1, columns: elements, arguments, instructions: vec![value], stores }
    }

    /// From the first argument to the second.
    pub(super) fn copy(elements: usize, dtypes: [DType; 2], write: Write) -> Self {
        let load = Instruction::Load(0, Access::vector(0, elements));
        Self::over_vector(elements, dtypes.into(), load, write)
    }

    /// The argument and the access of each load and store.
    pub fn accesses_mut(&mut self) -> impl Iterator<Item = (&mut usize, &mut Access)> {
        let loads = self.instructions.iter_mut().filter_map(|instruction| match instruction {
            Instruction::Load(argument, access) => Some((argument, access)),
            _ => None,
        });
        loads.chain(self.stores.iter_mut().map(|store| (&mut store.argument, &mut store.access)))
    }

    pub fn writes(&self, argument: usize) -> bool {
        self.stores.iter().any(|store| store.argument == argument)
    }

    /// Each register's type, which is never narrow.
    pub fn dtypes(&self) -> Vec<DType> {
        self.derive(|instruction, known: &[DType]| match *instruction {
            Instruction::Load(argument, _) => self.arguments[argument].widened(),
            Instruction::Index(_) => DType::I64,
            Instruction::Constant(x) => x.dtype(),
            Instruction::Cast(dtype, _) => dtype.widened(),
            Instruction::Binary(op, ..) if op.is_comparison() => DType::Bool,
            Instruction::Binary(Binary::Random, ..) => DType::F32,
            Instruction::Unary(_, x)
            | Instruction::Binary(_, x, _)
            | Instruction::Select(_, x, _)
            | Instruction::Reduce(_, x) => known[x],
        })
    }

    /// How each register varies, so that a device can compute it no more often than it changes.
    pub fn variation(&self) -> Vec<Varies> {
        let moves = |axes: &[Axis]| axes.iter().any(|axis| axis.stride != 0);
        self.derive(|instruction, known: &[Varies]| match instruction {
            Instruction::Load(_, access) | Instruction::Index(access) => {
                Varies { by_row: moves(&access.rows), by_column: moves(&access.columns) }
            }
            Instruction::Reduce(..) => Varies { by_row: true, by_column: false },
            _ => instruction.operands().iter().fold(Varies::default(), |all, &x| Varies {
                by_row: all.by_row || known[x].by_row,
                by_column: all.by_column || known[x].by_column,
            }),
        })
    }

    /// For each register, how many passes over the row must end before it can be computed.
    pub fn passes(&self) -> Vec<usize> {
        self.derive(|instruction, known: &[usize]| {
            let ready = instruction.operands().iter().map(|&x| known[x]).max().unwrap_or(0);
            ready + usize::from(matches!(instruction, Instruction::Reduce(..)))
        })
    }

    fn derive<T>(&self, rule: impl Fn(&Instruction, &[T]) -> T) -> Vec<T> {
        let mut known = Vec::with_capacity(self.instructions.len());
        for instruction in &self.instructions {
            known.push(rule(instruction, &known));
        }
        known
    }
}
