//! The activation functions that both the model families and the ONNX operators use.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use crate::graph::{Unary, Value};

impl Value<'_> {
    /// As in PyTorch, the gradient at zero is zero.
    pub fn relu(self) -> Self {
        self.less_or_equal(0).select(0, self)
    }

    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }

    /// SiLU with a `slope` inside its sigmoid.
    pub fn swish(self, slope: f64) -> Self {
        self * (self * slope).sigmoid()
    }

    /// `x · Φ(x)`, where Φ is the standard normal distribution function.
    pub fn gelu(self, form: Gelu) -> Self {
        self * 0.5 * (form.erf(self) + 1.0)
    }
}

/// How GELU computes the normal distribution function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gelu {
    Exact,
    Tanh,
}

impl Gelu {
    /// `erf(x / √2)`, or its approximation.
    pub fn erf(self, x: Value) -> Value {
        match self {
            Self::Exact => (x * FRAC_1_SQRT_2).unary(Unary::Erf),
            Self::Tanh => ((x + x * x * x * 0.044_715) * (2.0 / PI).sqrt()).tanh(),
        }
    }
}
