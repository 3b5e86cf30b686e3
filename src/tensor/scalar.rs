//! One number of any type, at full precision.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::dtype::DType;

/// A float, an integer or a Boolean. Equality is by bits, so NaN equals itself and a scalar can be
/// part of a hash key.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    Float(f64),
    Int(i64),
    Bool(bool),
}

impl Scalar {
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Float(x) => x,
            Self::Int(x) => x as f64,
            Self::Bool(x) => x.into(),
        }
    }

    /// Floats round towards zero and saturate; NaN gives 0.
    pub fn as_i64(self) -> i64 {
        match self {
            Self::Float(x) => x as i64,
            Self::Int(x) => x,
            Self::Bool(x) => x.into(),
        }
    }

    pub fn as_bool(self) -> bool {
        self.as_f64() != 0.0
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::Float(_) => DType::F32,
            Self::Int(_) => DType::I64,
            Self::Bool(_) => DType::Bool,
        }
    }

    /// Converts between kinds of number. A float keeps all its digits.
    pub fn cast(self, dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::Bf16 | DType::F16 | DType::I8 | DType::E4m3 | DType::E5m2 => {
                Self::Float(self.as_f64())
            }
            DType::I64 => Self::Int(self.as_i64()),
            DType::Bool => Self::Bool(self.as_bool()),
        }
    }

    fn identity(self) -> (DType, u64) {
        match self {
            Self::Float(x) => (DType::F32, x.to_bits()),
            other => (other.dtype(), other.as_i64() as u64),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Float(x) => write!(f, "{:?}", *x as f32),
            Self::Int(x) => write!(f, "{x}"),
            Self::Bool(x) => write!(f, "{x}"),
        }
    }
}

impl From<f64> for Scalar {
    fn from(x: f64) -> Self {
        Self::Float(x)
    }
}

impl From<i64> for Scalar {
    fn from(x: i64) -> Self {
        Self::Int(x)
    }
}

impl From<bool> for Scalar {
    fn from(x: bool) -> Self {
        Self::Bool(x)
    }
}
