//! The loop for each elementwise operation. `graph/scalar.rs` defines what they compute.

use half::{bf16, f16};
use pulp::Simd;

use crate::compile::Write;
use crate::device::cpu::copy::copy;
use crate::device::cpu::grid::Grid;
use crate::device::cpu::lanes::vectorized;
use crate::device::cpu::loops::{each, generate, map};
use crate::graph::{Binary, Unary, binade, random, round_to_bf16};
use crate::tensor::DType;
use crate::tensor::Scalar::{Bool, Int};

/// An elementwise operation on up to three operands: `a`, `b` and `c`.
#[derive(Clone, Copy)]
pub enum VectorOp {
    Unary(Unary),
    Binary(Binary),
    /// A function of two booleans, as its results for `2a + b`.
    Logic([bool; 4]),
    /// `a·b + c`.
    MulAdd,
    /// `a·b − c`.
    MulSub,
    /// `c − a·b`.
    SubMul,
    Select,
    Cast(DType),
}

impl VectorOp {
    pub fn logic(op: Binary) -> Self {
        Self::Logic([0, 1, 2, 3].map(|i| op.apply(Bool(i >= 2), Bool(i % 2 == 1)).as_bool()))
    }
}

/// `out = formula`, an element at a time.
macro_rules! each {
    ($out:expr, |$a:ident: $A:ty| $formula:expr) => {
        each(
            [$a; 3],
            $out,
            #[inline(always)]
            |$a: $A, _: $A, _: $A| $formula,
        )
    };
    ($out:expr, |$a:ident, $b:ident: $A:ty| $formula:expr) => {
        each(
            [$a, $b, $b],
            $out,
            #[inline(always)]
            |$a: $A, $b: $A, _: $A| $formula,
        )
    };
}

#[inline(always)]
pub fn compute<S: Simd>(simd: S, operation: VectorOp, operands: [Grid; 3], out: Grid) {
    let [a, b, c] = operands;
    match operation {
        _ if c.dtype() == DType::I64 => of_integers(operation, operands, out),
        VectorOp::Unary(op) => unary(simd, op, a, out),
        VectorOp::Binary(op) => binary(simd, op, a, b, out),
        VectorOp::Logic(table) => {
            let [neither, second, first, both] = table.map(f32::from);
            map!(simd, out, |a, b| {
                let off = b.equal(0.0);
                a.equal(0.0).select(off.select(neither, second), off.select(first, both))
            });
        }
        VectorOp::MulAdd => map!(simd, out, |a, b, c| a.mul_add(b, c)),
        VectorOp::MulSub => map!(simd, out, |a, b, c| a.mul_add(b, -c)),
        VectorOp::SubMul => map!(simd, out, |a, b, c| (-a).mul_add(b, c)),
        VectorOp::Select => map!(simd, out, |a, b, c| a.equal(0.0).select(c, b)),
        VectorOp::Cast(DType::Bool) => map!(simd, out, |a| a.equal(0.0).select(0.0, 1.0)),
        VectorOp::Cast(DType::Bf16) => each!(out, |a: f32| bf16::from_f32(a).to_f32()),
        VectorOp::Cast(DType::F16) => each!(out, |a: f32| f16::from_f32(a).to_f32()),
        VectorOp::Cast(_) => copy(a, out, Write::Overwrite),
    }
}

#[inline(always)]
fn unary<S: Simd>(simd: S, op: Unary, x: Grid, out: Grid) {
    match op {
        Unary::Neg => map!(simd, out, |x| -x),
        Unary::Abs => map!(simd, out, |x| x.abs()),
        Unary::Exp => map!(simd, out, |x| x.exp()),
        Unary::Expm1 => map!(simd, out, |x| x.exp_m1()),
        Unary::Log => map!(simd, out, |x| x.ln()),
        Unary::Sqrt => map!(simd, out, |x| x.sqrt()),
        Unary::Tanh => map!(simd, out, |x| x.tanh()),
        Unary::Sigmoid => map!(simd, out, |x| x.sigmoid()),
        Unary::Erf => map!(simd, out, |x| x.erf()),
        Unary::Floor => each!(out, |x: f32| x.floor()),
        Unary::Round => each!(out, |x: f32| x.round_ties_even()),
        Unary::Binade => each!(out, |x: f32| binade(x)),
        Unary::Log1p => call(|x, _| x.ln_1p(), x, x, out),
        Unary::Sin => call(|x, _| x.sin(), x, x, out),
        Unary::Cos => call(|x, _| x.cos(), x, x, out),
        Unary::Atan => call(|x, _| x.atan(), x, x, out),
    }
}

#[inline(always)]
fn binary<S: Simd>(simd: S, op: Binary, a: Grid, b: Grid, out: Grid) {
    match op {
        Binary::Add => map!(simd, out, |a, b| a + b),
        Binary::Sub => map!(simd, out, |a, b| a - b),
        Binary::Mul => map!(simd, out, |a, b| a * b),
        Binary::Div => map!(simd, out, |a, b| a / b),
        Binary::Max => map!(simd, out, |a, b| a.max(b)),
        Binary::Min => map!(simd, out, |a, b| a.min(b)),
        Binary::Less => map!(simd, out, |a, b| a.less(b).select(1.0, 0.0)),
        Binary::LessOrEqual => map!(simd, out, |a, b| a.less_or_equal(b).select(1.0, 0.0)),
        Binary::Equal => map!(simd, out, |a, b| a.equal(b).select(1.0, 0.0)),
        Binary::RoundToBf16 => each!(out, |a, b: f32| round_to_bf16(a, b)),
        Binary::Rem => call(|a, b| a % b, a, b, out),
        Binary::Pow => call(f32::powf, a, b, out),
        Binary::And | Binary::Or | Binary::Xor | Binary::Random => panic!("{op:?} of floats"),
    }
}

/// Applies `function` an element at a time, for the rare functions that have no vector form here.
#[inline(never)]
fn call(function: fn(f32, f32) -> f32, a: Grid, b: Grid, out: Grid) {
    each!(out, |a, b: f32| function(a, b));
}

vectorized! {
    fn of_integers<S>(_simd, operation: VectorOp, operands: [Grid; 3], out: Grid) {
        let [a, b, _] = operands;
        match operation {
            VectorOp::Binary(Binary::Add) => each!(out, |a, b: i64| a.wrapping_add(b)),
            VectorOp::Binary(Binary::Less) => each!(out, |a, b: i64| f32::from(a < b)),
            VectorOp::Binary(Binary::LessOrEqual) => each!(out, |a, b: i64| f32::from(a <= b)),
            VectorOp::Binary(Binary::Equal) => each!(out, |a, b: i64| f32::from(a == b)),
            VectorOp::Binary(Binary::Random) => each!(out, |a, b: i64| random(a, b)),
            VectorOp::Binary(op) => each!(out, |a, b: i64| op.apply(Int(a), Int(b)).as_i64()),
            VectorOp::Unary(op) => each!(out, |a: i64| op.apply(Int(a)).as_i64()),
            VectorOp::Select => {
                each(operands, out, |a: f32, b: i64, c: i64| if a == 0.0 { c } else { b });
            }
            VectorOp::Cast(DType::Bool) => each!(out, |a: i64| f32::from(a != 0)),
            VectorOp::Cast(DType::Bf16) => each!(out, |a: i64| bf16::from_f32(a as f32).to_f32()),
            VectorOp::Cast(DType::F16) => each!(out, |a: i64| f16::from_f32(a as f32).to_f32()),
            VectorOp::Cast(_) => copy(a, out, Write::Overwrite),
            VectorOp::Logic(_) | VectorOp::MulAdd | VectorOp::MulSub | VectorOp::SubMul => {
                unreachable!("these take no integers")
            }
        }
    }
}

vectorized! {
    /// `out[row, column] = first + row·strides[0] + column·strides[1]`.
    pub fn count<S>(_simd, first: usize, strides: [isize; 2], out: Grid) {
        let [down, across] = strides.map(|stride| stride as i64);
        let (out, down, across) =
            if out.has_dense_rows() { (out, down, across) } else { (out.transposed(), across, down) };
        generate(out, |row, column| first as i64 + row as i64 * down + column as i64 * across);
    }
}
