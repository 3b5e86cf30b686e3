//! How a run of numbers lies in a device's memory: a type for its elements, and scales for its
//! blocks.

use super::{DType, Quantization};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Plain(DType),
    /// A frozen weight, which is decoded for each pass that reads it.
    Quantized(Quantization),
    /// An optimizer's moment, as a byte for each element. The optimizer's formulas define it.
    Companded,
}

impl Format {
    /// The elements that share a scale in [`Self::Companded`].
    pub const COMPANDED_BLOCK: usize = 256;

    /// The elements that share one f32 scale, if there are scales.
    pub fn block(self) -> Option<usize> {
        match self {
            Self::Plain(_) => None,
            Self::Quantized(_) => Some(Quantization::BLOCK),
            Self::Companded => Some(Self::COMPANDED_BLOCK),
        }
    }

    /// The type in which a kernel loads an element. A quantised one has none.
    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::Plain(dtype) => Some(dtype),
            Self::Quantized(_) => None,
            Self::Companded => Some(DType::I8),
        }
    }

    /// The size of so many elements, without their scales.
    pub fn value_bytes(self, elements: usize) -> usize {
        match self {
            Self::Plain(dtype) => elements * dtype.bytes(),
            Self::Quantized(quantization) => (elements * quantization.bits()).div_ceil(8),
            Self::Companded => elements,
        }
    }

    pub fn scale_bytes(self, elements: usize) -> usize {
        self.block().map_or(0, |block| elements.div_ceil(block) * size_of::<f32>())
    }

    pub fn bytes(self, elements: usize) -> usize {
        self.value_bytes(elements) + self.scale_bytes(elements)
    }
}
