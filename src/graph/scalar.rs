//! The exact meaning of each elementwise operation. Every device must agree with this file.

use super::{Binary, Reduction, Unary};
use crate::tensor::DType;
use crate::tensor::Scalar::{self, Bool, Float, Int};

impl Unary {
    pub fn apply(self, x: Scalar) -> Scalar {
        match (self, x) {
            (Self::Neg, Int(x)) => Int(x.wrapping_neg()),
            (Self::Abs, Int(x)) => Int(x.wrapping_abs()),
            (_, Float(x)) => Float(self.of_float(x)),
            _ => panic!("{self:?} of {x:?}"),
        }
    }

    fn of_float(self, x: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Exp => x.exp(),
            Self::Expm1 => x.exp_m1(),
            Self::Log => x.ln(),
            Self::Log1p => x.ln_1p(),
            Self::Sqrt => x.sqrt(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Atan => x.atan(),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Erf => libm::erf(x),
            Self::Floor => x.floor(),
            Self::Round => x.round_ties_even(),
            Self::Binade => binade(x as f32).into(),
        }
    }
}

impl Binary {
    #[inline]
    pub fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        match (a, b) {
            (Float(a), Float(b)) => self.of_floats(a, b),
            (Int(a), Int(b)) => self.of_integers(a, b),
            (Bool(a), Bool(b)) => self.of_integers(a.into(), b.into()).cast(DType::Bool),
            _ => panic!("{self:?} of {a:?} and {b:?}"),
        }
    }

    #[inline]
    fn of_floats(self, a: f64, b: f64) -> Scalar {
        match self {
            Self::Add => Float(a + b),
            Self::Sub => Float(a - b),
            Self::Mul => Float(a * b),
            Self::Div => Float(a / b),
            Self::Rem => Float(a % b),
            Self::Pow => Float(a.powf(b)),
            Self::Max => Float(if a > b || a.is_nan() { a } else { b }),
            Self::Min => Float(if a < b || a.is_nan() { a } else { b }),
            Self::RoundToBf16 => Float(round_to_bf16(a as f32, b as f32).into()),
            Self::Less => Bool(a < b),
            Self::LessOrEqual => Bool(a <= b),
            Self::Equal => Bool(a == b),
            Self::And | Self::Or | Self::Xor | Self::Random => panic!("{self:?} of floats"),
        }
    }

    /// Never traps: overflow wraps, and division by zero gives zero.
    #[inline]
    fn of_integers(self, a: i64, b: i64) -> Scalar {
        match self {
            Self::Add => Int(a.wrapping_add(b)),
            Self::Sub => Int(a.wrapping_sub(b)),
            Self::Mul => Int(a.wrapping_mul(b)),
            Self::Div => Int(a.checked_div(b).unwrap_or(0)),
            Self::Rem => Int(a.checked_rem(b).unwrap_or(0)),
            Self::Pow if b < 0 && a.unsigned_abs() != 1 => Int(0),
            Self::Pow => Int(a.wrapping_pow(b.unsigned_abs() as u32)),
            Self::Max => Int(a.max(b)),
            Self::Min => Int(a.min(b)),
            Self::Less => Bool(a < b),
            Self::LessOrEqual => Bool(a <= b),
            Self::Equal => Bool(a == b),
            Self::And => Int(a & b),
            Self::Or => Int(a | b),
            Self::Xor => Int(a ^ b),
            Self::Random => Float(random(a, b).into()),
            Self::RoundToBf16 => panic!("{self:?} of integers"),
        }
    }
}

impl Reduction {
    /// The operation that folds two values into one.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max => Binary::Max,
        }
    }

    /// The result of reducing nothing.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Int(0).cast(dtype),
            Self::Max => Float(f64::NEG_INFINITY).cast(dtype),
        }
    }
}

/// [`Unary::Binade`]: clears the sign and the mantissa.
#[inline(always)]
pub fn binade(x: f32) -> f32 {
    f32::from_bits(x.to_bits() & f32::INFINITY.to_bits())
}

/// [`Binary::RoundToBf16`]: adds `draw` of a bf16's last place to the magnitude, and truncates.
#[inline(always)]
pub fn round_to_bf16(x: f32, draw: f32) -> f32 {
    let rounded = f32::from_bits(x.to_bits().wrapping_add((draw * 65536.0) as u32) & 0xffff_0000);
    if x.is_nan() { x } else { rounded }
}

/// [`Binary::Random`]: two keyed rounds of MurmurHash3's finaliser. It uses only 32-bit
/// multiplications, which vector units and GPUs do at full speed.
#[inline(always)]
pub fn random(key: i64, counter: i64) -> f32 {
    #[inline(always)]
    fn mix(x: u32) -> u32 {
        let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
        let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
        x ^ (x >> 16)
    }
    let low = mix(counter as u32 ^ key as u32);
    let high = ((counter >> 32) as u32 ^ (key >> 32) as u32).wrapping_mul(0x9e37_79b9);
    (mix(low.wrapping_add(high)) >> 8) as f32 / (1 << 24) as f32
}
