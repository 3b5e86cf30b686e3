use super::{Memory, assert_close};
use crate::compile::Instruction::{self, Cast, Constant, Index, Load, Reduce, Select};
use crate::compile::{Access, Extent, Kernel, Register, Store, Work, Write};
use crate::graph::Binary::*;
use crate::graph::Unary::*;
use crate::graph::{Binary, Reduction, Unary};
use crate::tensor::DType::{Bf16, Bool, F32, I64};
use crate::tensor::{Axis, DType, Scalar, View};

/// A kernel under construction, with its arguments.
struct Case {
    kernel: Kernel,
    memory: Memory,
}

/// Gives the view of an argument, from its numbers of rows and columns.
type Layout = fn(usize, usize) -> View;

const DENSE: Layout = |rows, columns| View::contiguous(&[rows, columns]);
const BY_ROW: Layout = |rows, columns| DENSE(rows, 1).expand(&[rows, columns]);
const BY_COLUMN: Layout = |rows, columns| DENSE(1, columns).expand(&[rows, columns]);
const LAYOUTS: [Layout; 5] = [
    DENSE,
    |rows, columns| DENSE(columns, rows).permute(&[1, 0]),
    |rows, columns| DENSE(rows, columns + 5).slice(1, 2, 1, columns),
    |rows, columns| DENSE(rows, columns).slice(1, columns - 1, -1, columns),
    // Both sides in several runs, with gaps between them.
    |rows, columns| {
        let [a, b] = [rows, columns].map(|size| if size % 3 == 0 { 3 } else { 1 });
        let padded = View::contiguous(&[a, rows / a + 1, b, columns / b + 1]);
        padded.slice(1, 0, 1, rows / a).slice(3, 0, 1, columns / b)
    },
];
const SHAPES: [[usize; 2]; 9] =
    [[1, 1], [3, 7], [1, 70_001], [9000, 1], [6000, 3], [99, 33], [75, 300], [3, 2049], [2, 9003]];

impl Case {
    fn new([rows, columns]: [usize; 2]) -> Self {
        let (arguments, instructions, stores) = Default::default();
        let kernel = Kernel { rows, columns, arguments, instructions, stores };
        Self { kernel, memory: Memory::default() }
    }

    fn push(&mut self, instruction: Instruction) -> Register {
        self.kernel.instructions.push(instruction);
        self.kernel.instructions.len() - 1
    }

    fn unary(&mut self, op: Unary, x: Register) -> Register {
        self.push(Instruction::Unary(op, x))
    }

    fn binary(&mut self, op: Binary, a: Register, b: Register) -> Register {
        self.push(Instruction::Binary(op, a, b))
    }

    fn argument(&mut self, dtype: DType, layout: Layout) -> (usize, Access) {
        let view = layout(self.kernel.rows, self.kernel.columns);
        let (rows, columns) = view.split(self.kernel.columns).unwrap();
        let access = Access { offset: view.offset, rows, columns };
        self.kernel.arguments.push(dtype);
        (self.memory.noise(dtype, view).argument, access)
    }

    fn load(&mut self, dtype: DType, layout: Layout) -> Register {
        let (argument, access) = self.argument(dtype, layout);
        self.push(Load(argument, access))
    }

    fn store(
        &mut self,
        value: Register,
        dtype: DType,
        layout: Layout,
        extent: Extent,
        write: Write,
    ) {
        let (argument, access) = self.argument(dtype, layout);
        self.kernel.stores.push(Store { value, argument, access, extent, write });
    }

    fn output(&mut self, value: Register, layout: Layout) {
        self.store(value, self.kernel.dtypes()[value], layout, Extent::Element, Write::Overwrite);
    }

    /// Stores `value` over what `load` reads.
    fn replace(&mut self, load: Register, value: Register) {
        let Load(argument, access) = self.kernel.instructions[load].clone() else { panic!() };
        let (extent, write) = (Extent::Element, Write::Overwrite);
        self.kernel.stores.push(Store { value, argument, access, extent, write });
    }

    fn check(&self) {
        let actual = self.memory.after(&Work::Kernel(self.kernel.clone()));
        for (index, expected) in self.reference().iter().enumerate() {
            let dtype = self.kernel.arguments[index];
            assert_close(&actual.values[index], expected, dtype, (index, &self.kernel));
        }
    }

    fn reference(&self) -> Vec<Vec<f64>> {
        let (kernel, mut after) = (&self.kernel, self.memory.values.clone());
        for row in 0..kernel.rows {
            let at = |access: &Access, row, column| {
                let shift = Axis::displacement(&access.rows, row);
                access
                    .offset
                    .wrapping_add_signed(shift + Axis::displacement(&access.columns, column))
            };
            let mut known: Vec<Vec<Scalar>> = Vec::new();
            for instruction in &kernel.instructions {
                let element = |i: usize| match *instruction {
                    Load(x, ref access) => Scalar::Float(self.memory.values[x][at(access, row, i)])
                        .cast(kernel.arguments[x]),
                    Index(ref access) => Scalar::Int(at(access, row, i) as i64),
                    Constant(x) => x,
                    Instruction::Unary(op, x) => op.apply(known[x][i]),
                    Instruction::Binary(op, a, b) => op.apply(known[a][i], known[b][i]),
                    Select(on, a, b) => known[if known[on][i].as_bool() { a } else { b }][i],
                    Cast(dtype, x) => known[x][i].cast(dtype),
                    Reduce(how, x) => {
                        known[x].iter().copied().reduce(|a, b| how.binary().apply(a, b)).unwrap()
                    }
                };
                known.push(match instruction {
                    Reduce(..) => vec![element(0); kernel.columns],
                    _ => (0..kernel.columns).map(element).collect(),
                });
            }
            for Store { value, argument, access, extent, write } in &kernel.stores {
                let adds = *write == Write::Add || (*extent == Extent::ColumnSum && row > 0);
                for column in 0..if *extent == Extent::Row { 1 } else { kernel.columns } {
                    let element = &mut after[*argument][at(access, row, column)];
                    *element = known[*value][column].as_f64() + if adds { *element } else { 0.0 };
                }
            }
        }
        after
    }
}

fn in_every_shape_and_layout(build: fn(&mut Case, Layout)) {
    for (shape, layout) in SHAPES.into_iter().flat_map(|shape| LAYOUTS.map(|x| (shape, x))) {
        let mut case = Case::new(shape);
        build(&mut case, layout);
        case.check();
    }
}

#[test]
fn reductions_broadcasts_and_column_sums_work_together() {
    in_every_shape_and_layout(|case, layout| {
        let (x, gain, shift) =
            (case.load(F32, layout), case.load(Bf16, BY_COLUMN), case.load(F32, BY_ROW));
        let peak = case.push(Reduce(Reduction::Max, x));
        let centred = case.binary(Sub, x, peak);
        let power = case.unary(Exp, centred);
        let total = case.push(Reduce(Reduction::Sum, power));
        let share = case.binary(Div, power, total);
        let scaled = case.binary(Mul, share, gain);
        let y = case.binary(Sub, shift, scaled);
        case.replace(x, y);
        case.store(power, Bf16, layout, Extent::Element, Write::Overwrite);
        case.store(total, F32, BY_ROW, Extent::Row, Write::Add);
        case.store(share, F32, BY_COLUMN, Extent::ColumnSum, Write::Add);
        case.store(peak, F32, BY_COLUMN, Extent::ColumnSum, Write::Overwrite);
    });
}

#[test]
fn integers_and_booleans_mix_with_floats() {
    in_every_shape_and_layout(|case, layout| {
        let (x, mask, key) =
            (case.load(F32, layout), case.load(Bool, layout), case.load(I64, BY_ROW));
        let (_, access) = case.argument(I64, layout);
        let index = case.push(Index(access));
        let draw = case.binary(Random, key, index);
        let small = case.binary(Less, draw, x);
        let either = case.binary(Xor, small, mask);
        let whole = case.push(Cast(I64, x));
        let chosen = case.push(Select(either, index, whole));
        let total = case.push(Reduce(Reduction::Sum, chosen));
        let count = case.push(Reduce(Reduction::Sum, key));
        case.output(either, layout);
        case.output(chosen, layout);
        case.output(count, DENSE);
        case.store(total, I64, BY_ROW, Extent::Row, Write::Overwrite);
    });
}

#[test]
fn stores_over_loads_come_after_every_use_of_them() {
    in_every_shape_and_layout(|case, layout| {
        let [a, b, c] = [(); 3].map(|()| case.load(F32, layout));
        let product = case.binary(Mul, a, c);
        let sum = case.binary(Add, product, b);
        case.replace(a, sum);
        case.replace(b, a);
        case.replace(c, b);
    });
}

#[test]
fn every_binary_operation_agrees_with_its_definition() {
    let shared = [Add, Sub, Mul, Div, Rem, Pow, Max, Min, Less, LessOrEqual, Equal];
    for dtype in [F32, I64, Bool] {
        let mut case = Case::new([1, 301]);
        let [a, b] = [(); 2].map(|()| case.load(dtype, DENSE));
        if dtype == F32 {
            case.memory.values[0][..4].copy_from_slice(&[f64::NAN, 1.0, f64::INFINITY, 0.5]);
            case.memory.values[1][..4].copy_from_slice(&[1.0, f64::NAN, f64::INFINITY, 0.5]);
        }
        for &op in shared.iter().chain(if dtype == F32 { &[][..] } else { &[And, Or, Xor] }) {
            let result = case.binary(op, a, b);
            case.output(result, DENSE);
        }
        case.check();
    }
}

#[test]
fn every_unary_operation_is_within_four_units_in_the_last_place() {
    let spread = (0..=u32::MAX).step_by(100_003).map(f32::from_bits);
    let dense = (-20_000..20_000).map(|i| i as f32 / 4000.0);
    let edges = [f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, -0.0, 88.72, 88.73, -86.9];
    let inputs: Vec<f64> = spread.chain(dense).chain(edges).map(f64::from).collect();
    let ops = [Neg, Abs, Exp, Expm1, Log, Log1p, Sqrt, Sin, Cos, Atan, Tanh, Sigmoid, Erf];
    for op in ops.into_iter().chain([Floor, Round]) {
        let mut case = Case::new([1, inputs.len()]);
        let x = case.load(F32, DENSE);
        let y = case.unary(op, x);
        case.replace(x, y);
        case.memory.values[0] = inputs.clone();
        let results = case.memory.after(&Work::Kernel(case.kernel)).values.remove(0);
        for (&x, y) in inputs.iter().zip(results) {
            let exact = op.apply(x.into()).as_f64() as f32;
            let units = exact.to_bits().abs_diff((y as f32).to_bits());
            let flushed = matches!(op, Exp | Sigmoid) && y == 0.0 && exact < 2e-38;
            let same = (exact.is_nan() && y.is_nan()) || (units <= 4 && exact != 0.0) || units == 0;
            assert!(same || flushed, "{op:?} of {x:e} is {y:e}, not {exact:e}");
        }
    }
}

#[test]
fn a_sum_over_millions_of_columns_keeps_its_digits() {
    let mut case = Case::new([1, 1]);
    let tenth = case.push(Constant(0.1.into()));
    let (_, access) = case.argument(F32, DENSE);
    let everywhere = Access { columns: vec![Axis { size: 1 << 24, stride: 1 }], ..access };
    let index = case.push(Index(everywhere));
    let always = case.binary(Equal, index, index);
    let terms = case.push(Select(always, tenth, tenth));
    let total = case.push(Reduce(Reduction::Sum, terms));
    case.store(total, F32, BY_ROW, Extent::Row, Write::Overwrite);
    case.kernel.columns = 1 << 24;
    let after = case.memory.after(&Work::Kernel(case.kernel));
    assert_close(&after.values[1], &[0.1 * f64::from(1 << 24)], F32, "a long row");
}
