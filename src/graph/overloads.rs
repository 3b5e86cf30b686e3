//! Rust's operators on values, so that formulas read as formulas.

use std::ops;

use super::{Binary, IntoValue, Unary, Value};
use crate::tensor::DType;

macro_rules! binary_operators {
    ($($operator:ident $method:ident $op:ident,)*) => {$(
        impl<'g, T: IntoValue<'g>> ops::$operator<T> for Value<'g> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        impl<'g> ops::$operator<Value<'g>> for f64 {
            type Output = Value<'g>;

            fn $method(self, other: Value<'g>) -> Value<'g> {
                self.beside(other).binary(Binary::$op, other)
            }
        }
    )*};
}

binary_operators! {
    Add add Add,
    Sub sub Sub,
    Mul mul Mul,
    Div div Div,
    Rem rem Rem,
    BitAnd bitand And,
    BitOr bitor Or,
    BitXor bitxor Xor,
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

/// Logical on booleans, bitwise on integers.
impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self ^ if self.dtype() == DType::Bool { 1 } else { -1 }
    }
}
