//! The elementwise operations, and the reductions that fold with them.

/// The operations on one input. All take floats; `Neg` and `Abs` also take integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sqrt,
    Sin,
    Cos,
    Atan,
    Tanh,
    Sigmoid,
    Erf,
    Floor,
    /// Ties go to the even neighbour.
    Round,
    /// The power of two that a normal f32's exponent stands for. NaN gives infinity.
    Binade,
}

/// The operations on two inputs, which are both floats, both integers or both booleans.
/// `graph/scalar.rs` defines each exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// The remainder has the sign of the dividend.
    Rem,
    Pow,
    /// NaN wins, here and in `Min`.
    Max,
    Min,
    Less,
    LessOrEqual,
    Equal,
    /// Logical on booleans and bitwise on integers, like `Or` and `Xor`.
    And,
    Or,
    Xor,
    /// A float in [0, 1) that depends only on two integers: a key and a counter.
    Random,
    /// One of the two bf16s around the first input. The second is in [0, 1), and if it is drawn
    /// evenly, the result has no bias.
    RoundToBf16,
}

impl Binary {
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Less | Self::LessOrEqual | Self::Equal)
    }
}

/// The ways to reduce an axis. Both take floats or integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Max,
}
