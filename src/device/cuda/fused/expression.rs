//! Operations and positions as CUDA expressions, over the functions of `kernels/scalar.cuh`.

use crate::compile::Access;
use crate::graph::{Binary, Unary};
use crate::tensor::{Axis, DType, Scalar};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Accuracy {
    /// Correct to the last place or two of an f32.
    Full,
    /// The hardware's approximations, for a result that is rounded to bf16.
    Quick,
}

pub fn unary(op: Unary, dtype: DType, accuracy: Accuracy, x: &str) -> String {
    let quick = accuracy == Accuracy::Quick;
    let function = match op {
        Unary::Neg if dtype == DType::I64 => return format!("subtract(0, {x})"),
        Unary::Abs if dtype == DType::I64 => "magnitude",
        Unary::Sigmoid if quick => return format!("quick_reciprocal(1 + quick_exp(-{x}))"),
        Unary::Sigmoid => return format!("1 / (1 + expf(-{x}))"),
        Unary::Exp if quick => "quick_exp",
        Unary::Sqrt if quick => "quick_sqrt",
        Unary::Tanh if quick => "quick_tanh",
        Unary::Erf if quick => "quick_erf",
        Unary::Neg => "-",
        Unary::Abs => "fabsf",
        Unary::Exp => "expf",
        Unary::Expm1 => "expm1f",
        Unary::Log => "logf",
        Unary::Log1p => "log1pf",
        Unary::Sqrt => "sqrtf",
        Unary::Sin => "sinf",
        Unary::Cos => "cosf",
        Unary::Atan => "atanf",
        Unary::Tanh => "tanhf",
        Unary::Erf => "erff",
        Unary::Floor => "floorf",
        Unary::Round => "rintf",
        Unary::Binade => "binade",
    };
    format!("{function}({x})")
}

/// The expression for `a op b`, whose operands have `dtype`. Booleans are worked on as the integers
/// 0 and 1.
pub fn binary(op: Binary, dtype: DType, accuracy: Accuracy, a: &str, b: &str) -> String {
    let infix = |symbol| format!("{a} {symbol} {b}");
    let call = |function| match dtype {
        DType::Bool => format!("{function}(i64({a}), i64({b}))"),
        _ => format!("{function}({a}, {b})"),
    };
    let either = |symbol, function| if dtype.is_float() { infix(symbol) } else { call(function) };
    match op {
        Binary::Div if dtype.is_float() && accuracy == Accuracy::Quick => {
            format!("{a} * quick_reciprocal({b})")
        }
        Binary::Add => either("+", "add"),
        Binary::Sub => either("-", "subtract"),
        Binary::Mul => either("*", "multiply"),
        Binary::Div => either("/", "divide"),
        Binary::Rem => call(if dtype.is_float() { "fmodf" } else { "modulo" }),
        Binary::Pow => call(if dtype.is_float() { "powf" } else { "power" }),
        Binary::Max => call("larger"),
        Binary::Min => call("smaller"),
        Binary::Less => infix("<"),
        Binary::LessOrEqual => infix("<="),
        Binary::Equal => infix("=="),
        Binary::And => infix("&"),
        Binary::Or => infix("|"),
        Binary::Xor => infix("^"),
        Binary::Random => call("uniform"),
        Binary::RoundToBf16 => call("rounded_to_bf16"),
    }
}

pub fn cast(from: DType, to: DType, x: &str) -> String {
    match to {
        DType::F32 | DType::I8 | DType::E4m3 | DType::E5m2 => format!("float({x})"),
        DType::Bf16 | DType::F16 => format!("rounded_to_{to}({x})"),
        DType::I64 if from.is_float() => format!("truncated({x})"),
        DType::I64 => format!("i64({x})"),
        DType::Bool => format!("{x} != 0"),
    }
}

pub fn constant(x: Scalar) -> String {
    match x {
        Scalar::Float(x) if (x as f32).is_normal() || x == 0.0 => format!("{:e}f", x as f32),
        Scalar::Float(x) => format!("__uint_as_float({:#x})", (x as f32).to_bits()),
        // C++ has no literal for it: the minus sign is an operator.
        Scalar::Int(i64::MIN) => "i64(1ull << 63)".into(),
        Scalar::Int(x) => format!("{x}ll"),
        Scalar::Bool(x) => x.to_string(),
    }
}

/// Where the element at `row` and this column lies.
pub fn position(Access { offset, rows, columns }: &Access, column: &str) -> String {
    format!("({offset}{}{})", displacement(rows, "row"), displacement(columns, column))
}

/// [`Axis::displacement`], as terms that each start with a plus sign.
pub fn displacement(axes: &[Axis], index: &str) -> String {
    let term = |(position, axis): (usize, &Axis)| {
        let inner = axes[position + 1..].iter().map(|axis| axis.size).product::<usize>();
        let coordinate = match (position, inner) {
            (0, 1) => format!("({index})"),
            (0, _) => format!("over({index}, {inner})"),
            _ => format!("digit({index}, {inner}, {})", axis.size),
        };
        format!(" + {coordinate} * {}", axis.stride)
    };
    axes.iter().enumerate().filter(|(_, axis)| axis.stride != 0).map(term).collect()
}
