//! Where a tensor's values are: in the model file, in one of several forms, or in a file beside it.

use std::collections::BTreeMap;
use std::io;
use std::mem::take;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;

use super::checks;
use super::error::{Fault, OnnxError, Result, fault};
use super::proto::{TensorProto, lookup};
use crate::tensor::{Encoding, Stored, map_file};

/// A model's external data files, by the location that the model gives.
pub struct DataFiles {
    model: PathBuf,
    mapped: BTreeMap<PathBuf, Bytes>,
}

impl DataFiles {
    pub fn beside(model: &Path) -> Self {
        Self { model: model.into(), mapped: BTreeMap::new() }
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.mapped.keys().map(|location| self.model.with_file_name(location))
    }

    /// Brings the tensor's values into `raw_data`, and checks that they fill its shape.
    pub fn load(&mut self, tensor: &mut TensorProto) -> Result<(), OnnxError> {
        if tensor.is_external {
            self.map_file_of(tensor)?;
        }
        self.fill(tensor).map_err(|Fault(problem)| OnnxError::Invalid {
            path: self.model.clone(),
            problem: format!("the tensor `{}` {problem}", tensor.name),
        })
    }

    /// As [`DataFiles::load`], for a tensor that has been loaded before.
    pub fn fill(&self, tensor: &mut TensorProto) -> Result<()> {
        if tensor.is_external {
            tensor.raw_data = self.read(tensor)?;
        }
        // A type that troupe cannot compute with matters only if a needed node reads it.
        let Ok(encoding) = encoding(tensor.data_type.into()) else { return Ok(()) };
        if tensor.raw_data.is_empty() {
            tensor.raw_data = take_typed_data(tensor, encoding).into();
        }
        tensor.stored().map(|_| ())
    }

    /// The bytes of an external tensor that has been loaded before.
    pub fn read(&self, tensor: &TensorProto) -> Result<Bytes> {
        let location = location(tensor);
        let file = self.mapped.get(Path::new(location)).ok_or(fault!("has no data file"))?;
        let number = |key| {
            let parsed = lookup(&tensor.external_data, key).map(str::parse::<usize>);
            parsed.transpose().map_err(|_| fault!("has a {key} that is not a number"))
        };
        let start = number("offset")?.unwrap_or(0);
        let length = number("length")?;
        let end = length.map_or(file.len(), |length| start.saturating_add(length));
        let bytes = file.get(start..end).map(|bytes| file.slice_ref(bytes));
        bytes.ok_or_else(|| fault!("lies past the end of {location}, of {} bytes", file.len()))
    }

    fn map_file_of(&mut self, tensor: &TensorProto) -> Result<(), OnnxError> {
        let location = Path::new(location(tensor));
        if self.mapped.contains_key(location) {
            return Ok(());
        }
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let path = self.model.with_file_name(location);
        if !location.components().all(descends) || !self.is_within_reach(&path)? {
            let path = self.model.clone();
            let location = location.display().to_string();
            return Err(OnnxError::Escapes { path, tensor: tensor.name.clone(), location });
        }
        self.mapped.insert(location.into(), map(&path)?);
        Ok(())
    }

    /// Whether links leave `path` under the model's folder. If the model is itself a link, as in
    /// the Hugging Face cache, its target's folder counts too.
    fn is_within_reach(&self, path: &Path) -> Result<bool, OnnxError> {
        let resolve = |path: &Path| {
            path.canonicalize().map_err(|source| OnnxError::Read { path: path.into(), source })
        };
        let target = resolve(path)?;
        let folder = resolve(&self.model.with_file_name("."))?;
        let model = resolve(&self.model)?;
        Ok(target.starts_with(folder) || model.parent().is_some_and(|up| target.starts_with(up)))
    }
}

fn location(tensor: &TensorProto) -> &str {
    lookup(&tensor.external_data, "location").unwrap_or_default()
}

/// Maps a regular file. Opening anything else, such as a pipe, could wait for ever.
pub fn map(path: &Path) -> Result<Bytes, OnnxError> {
    let mapped = path.metadata().and_then(|metadata| match metadata.is_file() {
        true => map_file(path),
        false => Err(io::Error::other("it is not a file")),
    });
    mapped.map_err(|source| OnnxError::Read { path: path.into(), source })
}

/// The values of the field for this type, as `raw_data` would hold them.
fn take_typed_data(tensor: &mut TensorProto, encoding: Encoding) -> Vec<u8> {
    fn low_bytes<T, const N: usize>(values: Vec<T>, bytes: fn(T) -> [u8; N], n: usize) -> Vec<u8> {
        values.into_iter().flat_map(|x| bytes(x).into_iter().take(n)).collect()
    }
    let width = encoding.bytes();
    match encoding {
        Encoding::F32 => low_bytes(take(&mut tensor.float_data), f32::to_le_bytes, width),
        Encoding::F64 => low_bytes(take(&mut tensor.double_data), f64::to_le_bytes, width),
        Encoding::I64 => low_bytes(take(&mut tensor.int64_data), i64::to_le_bytes, width),
        Encoding::U32 | Encoding::U64 => {
            low_bytes(take(&mut tensor.uint64_data), u64::to_le_bytes, width)
        }
        _ => low_bytes(take(&mut tensor.int32_data), i32::to_le_bytes, width),
    }
}

impl TensorProto {
    /// The tensor's values, once [`DataFiles::load`] has seen it.
    pub fn stored(&self) -> Result<Stored> {
        let encoding = encoding(self.data_type.into())?;
        let shape = checks::shape(&self.dims).map_err(|_| fault!("has an impossible shape"))?;
        Stored::new(encoding, shape, self.raw_data.clone()).ok_or_else(|| {
            fault!("is {encoding}{:?}, but has {} bytes", self.dims, self.raw_data.len())
        })
    }
}

/// The element type with this `TensorProto.DataType` number.
pub fn encoding(data_type: i64) -> Result<Encoding> {
    Ok(match data_type {
        1 => Encoding::F32,
        2 => Encoding::U8,
        3 => Encoding::I8,
        4 => Encoding::U16,
        5 => Encoding::I16,
        6 => Encoding::I32,
        7 => Encoding::I64,
        9 => Encoding::Bool,
        10 => Encoding::F16,
        11 => Encoding::F64,
        12 => Encoding::U32,
        13 => Encoding::U64,
        16 => Encoding::Bf16,
        _ => {
            return Err(fault!(
                "element type {data_type} is not supported: troupe has no strings, complex \
                 numbers, 8-bit floats or types narrower than a byte"
            ));
        }
    })
}
