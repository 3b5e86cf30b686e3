//! The types of a tensor's elements.

use std::fmt;

/// The element types that troupe computes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    F32,
    /// `Bf16` and `F16` are *narrow*: they are only storage formats, whose arithmetic is done in
    /// f32.
    Bf16,
    F16,
    /// A storage format for floats that are whole numbers from −127 to 127.
    I8,
    /// The two FP8 formats. Only products read them.
    E4m3,
    E5m2,
    I64,
    /// One byte, 0 or 1.
    Bool,
}

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::I64 => 8,
            Self::I8 | Self::E4m3 | Self::E5m2 | Self::Bool => 1,
        }
    }

    pub fn is_float(self) -> bool {
        self.widened() == Self::F32
    }

    pub fn is_narrow(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16)
    }

    pub fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3 | Self::E5m2)
    }

    /// The type that arithmetic on this one is done in.
    pub fn widened(self) -> Self {
        if matches!(self, Self::I64 | Self::Bool) { self } else { Self::F32 }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
