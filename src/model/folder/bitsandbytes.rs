//! Weights that bitsandbytes has quantised to 4 bits, as transformers saves them.
//!
//! | tensor | what it holds |
//! | --- | --- |
//! | `NAME` | the codes, as bytes, whatever type the file gives them |
//! | `NAME.quant_state.bitsandbytes__nf4` or `…__fp4` | JSON, with the shape and the sizes of blocks |
//! | `NAME.absmax` | each block's scale: an f32, or a byte if the scales are *nested* |
//! | `NAME.nested_quant_map`, `NAME.nested_absmax` | what those bytes stand for, and a scale for each block of them |
//! | `NAME.quant_map` | the codebook, which follows from the format |

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use serde::Deserialize;

use super::error::{FolderError, Result};
use crate::tensor::file::Tensors;
use crate::tensor::{Encoding, Quantization, Quantized, QuantizedWeight, Stored};

/// What lies between a weight's name and its format's, in the name of its state.
const STATE: &str = ".quant_state.bitsandbytes__";

/// A 4-bit weight in its mapped file.
pub struct PackedMatrix {
    pub format: QuantizedWeight,
    /// `[out, in]`, even if the model has the weight the other way round.
    shape: [usize; 2],
    codes: Bytes,
    /// The number of elements that share a scale: a multiple of [`Quantization::BLOCK`].
    block: usize,
    scales: Stored,
    nesting: Option<Nesting>,
}

/// How the scales are themselves quantised to bytes.
struct Nesting {
    codebook: Stored,
    scales: Stored,
    block: usize,
    offset: f32,
}

/// The JSON of a weight's state.
#[derive(Deserialize)]
struct QuantState {
    quant_type: Quantization,
    shape: [usize; 2],
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// Takes the tensors of each 4-bit weight out of the `tensors` of the model in `folder`.
pub fn take_packed(tensors: &mut Tensors, folder: &Path) -> Result<BTreeMap<String, PackedMatrix>> {
    let states = Vec::from_iter(tensors.extract_if(.., |name, _| name.contains(STATE)));
    let take = |(state_name, state): (String, Stored)| {
        let name = state_name.split_once(STATE).expect("it was chosen for that").0.to_owned();
        match PackedMatrix::take(&name, &state, tensors) {
            Ok(matrix) => Ok((name, matrix)),
            Err(problem) => Err(FolderError::Packed { folder: folder.into(), name, problem }),
        }
    };
    states.into_iter().map(take).collect()
}

impl PackedMatrix {
    fn take(name: &str, state: &Stored, tensors: &mut Tensors) -> Result<Self, String> {
        let QuantState { quant_type, shape, blocksize: block, nested_blocksize, nested_offset } =
            serde_json::from_slice(state.bytes())
                .map_err(|cause| format!("its `quant_state` is not valid: {cause}"))?;
        if quant_type.bits() != 4 {
            return Err(format!("its `quant_type` is {quant_type}, and not nf4 or fp4"));
        } else if block == 0 || !block.is_multiple_of(Quantization::BLOCK) {
            let needed = Quantization::BLOCK;
            return Err(format!("its `blocksize` is {block}, and not a multiple of {needed}"));
        }

        let elements = shape[0].saturating_mul(shape[1]);
        let code_bytes = quant_type.code_bytes(elements);
        let codes = tensors.remove(name).ok_or("its codes are missing")?;
        if codes.bytes().len().checked_sub(code_bytes).is_none_or(|x| x >= codes.encoding().bytes())
        {
            return Err(format!(
                "its codes are {codes:?}, which does not fit its shape, {shape:?}"
            ));
        }
        tensors.remove(&format!("{name}.quant_map"));

        let mut vector = |part: &str, encoding: Encoding, length: usize| {
            let found = tensors.remove(&format!("{name}.{part}"));
            match found.ok_or_else(|| format!("its `{part}` is missing"))? {
                found if found.encoding() == encoding && found.shape() == [length] => Ok(found),
                found => Err(format!("its `{part}` is {found:?}, and not {encoding}[{length}]")),
            }
        };
        let blocks = elements.div_ceil(block);
        let nesting = match (nested_blocksize, nested_offset) {
            (None, None) => None,
            (Some(block @ 1..), Some(offset)) => Some(Nesting {
                codebook: vector("nested_quant_map", Encoding::F32, 256)?,
                scales: vector("nested_absmax", Encoding::F32, blocks.div_ceil(block))?,
                block,
                offset,
            }),
            _ => return Err("it lacks a valid `nested_blocksize` or `nested_offset`".into()),
        };
        let encoding = if nesting.is_some() { Encoding::U8 } else { Encoding::F32 };
        Ok(Self {
            format: QuantizedWeight { quantization: quant_type, is_transposed: false },
            shape,
            codes: codes.bytes().slice(..code_bytes),
            block,
            scales: vector("absmax", encoding, blocks)?,
            nesting,
        })
    }

    /// The weight's shape in the model.
    pub fn shape(&self) -> [usize; 2] {
        let [outputs, inputs] = self.shape;
        if self.format.is_transposed { [inputs, outputs] } else { self.shape }
    }

    /// The file's own codes, with a plain scale for each block of troupe's size.
    pub fn quantized(&self) -> Quantized {
        let stored = match &self.nesting {
            Some(nesting) => nesting.decode(self.scales.bytes()),
            None => floats(&self.scales),
        };
        let blocks = (self.shape[0] * self.shape[1]).div_ceil(Quantization::BLOCK);
        let repeats = self.block / Quantization::BLOCK;
        let scales = (0..blocks).map(|block| stored[block / repeats].to_le_bytes());
        let scales = Vec::from_iter(scales).into_flattened().into();
        Quantized::from_parts(
            self.format.quantization,
            self.shape.into(),
            self.codes.clone(),
            scales,
        )
        .expect("the sizes were checked")
    }
}

impl Nesting {
    fn decode(&self, codes: &[u8]) -> Vec<f32> {
        let codebook = &floats(&self.codebook);
        let blocks = codes.chunks(self.block).zip(floats(&self.scales));
        let values = blocks.flat_map(|(codes, scale)| {
            codes.iter().map(move |&code| codebook[usize::from(code)] * scale + self.offset)
        });
        values.collect()
    }
}

fn floats(vector: &Stored) -> Vec<f32> {
    vector.floats().into_raw_vec_and_offset().0
}
