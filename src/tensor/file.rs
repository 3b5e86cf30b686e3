//! safetensors files: a header's length in 8 bytes, the header in JSON, then the tensors' bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use miette::Diagnostic;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use thiserror::Error;

use super::mapping::map_file;
use super::stored::{Encoding, Stored};

/// Room for over 100,000 tensors, and a bound on what parsing a header can allocate.
pub const HEADER_LIMIT_BYTES: usize = 16 << 20;

/// The most axes that a tensor in a file may have.
pub const RANK_LIMIT: usize = 32;

/// A file's tensors, by name.
pub type Tensors = BTreeMap<String, Stored>;

/// Maps the file and reads only its header. The tensors share the mapping, and keep it alive.
pub fn read(path: &Path) -> Result<Tensors, FileError> {
    let tensors = map_file(path).map_err(Fault::Unreadable).and_then(|bytes| parse(&bytes));
    tensors.map_err(|fault| FileError { path: path.into(), fault })
}

/// Writes the file and syncs it. Equal tensors give equal bytes.
pub fn write(path: &Path, tensors: &Tensors) -> io::Result<()> {
    // A file of that name may be mapped, so it is unlinked rather than overwritten.
    if path.exists() {
        fs::remove_file(path)?;
    }
    let mut writer = BufWriter::new(File::create_new(path)?);
    write_to(&mut writer, tensors)?;
    writer.into_inner()?.sync_all()
}

/// Writes the bytes of a safetensors file, with no copy of the tensors.
pub fn write_to(writer: &mut impl Write, tensors: &Tensors) -> io::Result<()> {
    // With the widest elements first, every tensor is aligned and no padding lies between them.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.encoding().bytes()));

    let entries = tensors.iter().map(|&(name, x)| (name.as_str(), x.encoding(), x.shape()));
    writer.write_all(&header(entries, &[])?)?;
    tensors.iter().try_for_each(|(_, tensor)| writer.write_all(tensor.bytes()))
}

/// The header of a file whose tensors have these names, types and shapes, in this order. It is all
/// that precedes their bytes.
pub fn header<'a>(
    entries: impl Iterator<Item = (&'a str, Encoding, &'a [usize])>,
    notes: &[(&str, &str)],
) -> io::Result<Vec<u8>> {
    let mut end = 0;
    let entries = entries.map(|(name, encoding, shape)| {
        let data_offsets = (end, end + shape.iter().product::<usize>() * encoding.bytes());
        end = data_offsets.1;
        let known = ENCODINGS.iter().find(|row| row.0 == encoding);
        let dtype = known.expect("every encoding has a row").1;
        (name.to_owned(), TensorInfo { dtype, shape: shape.into(), data_offsets })
    });
    let notes = (!notes.is_empty())
        .then(|| notes.iter().map(|&(key, text)| (key.into(), text.into())).collect());
    let header = Metadata::new(notes, entries.collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > HEADER_LIMIT_BYTES {
        return Err(io::Error::other(Fault::LongHeader(header.len() as u64)));
    }
    Ok([&(header.len() as u64).to_le_bytes(), &header[..]].concat())
}

fn parse(file: &Bytes) -> Result<Tensors, Fault> {
    let truncated = |needed| Fault::Truncated { found: file.len(), needed };
    let (length, rest) = file.split_first_chunk().ok_or_else(|| truncated(8))?;
    if file.starts_with(b"version https://git-lfs") {
        return Err(Fault::Pointer);
    } else if rest.first().is_some_and(|&first| first != b'{') {
        return Err(Fault::Foreign);
    }
    let length = u64::from_le_bytes(*length);
    if length > HEADER_LIMIT_BYTES as u64 {
        return Err(Fault::LongHeader(length));
    }
    let start = 8 + length as usize;
    let header = file.get(8..start).ok_or_else(|| truncated(start))?;
    let header: Metadata =
        serde_json::from_slice(header).map_err(|error| Fault::Malformed(error.to_string()))?;

    let needed = start.saturating_add(header.data_len());
    if file.len() < needed {
        return Err(truncated(needed));
    }
    if file.len() > needed {
        let spare = file.len() - needed;
        return Err(Fault::Malformed(format!("{spare} bytes follow the last tensor")));
    }
    let data = file.slice(start..);
    let entries: BTreeMap<_, _> = header.tensors().into_iter().collect();
    entries.into_iter().map(|(name, info)| Ok((name.clone(), slice(&data, name, info)?))).collect()
}

fn slice(data: &Bytes, name: String, info: &TensorInfo) -> Result<Stored, Fault> {
    let Some(&(encoding, _)) = ENCODINGS.iter().find(|(_, dtype)| *dtype == info.dtype) else {
        return Err(Fault::UnsupportedType { name, dtype: info.dtype });
    };
    // One axis of size zero makes a tensor empty, whatever sizes its other axes claim.
    let span = info.shape.iter().try_fold(16usize, |bytes, &size| bytes.checked_mul(size.max(1)));
    if span.is_none() || info.shape.len() > RANK_LIMIT {
        let why = format!("`{name}` has over {RANK_LIMIT} axes, or an impossible size");
        return Err(Fault::Malformed(why));
    }
    let bytes = data.slice(info.data_offsets.0..info.data_offsets.1);
    Ok(Stored::new(encoding, info.shape.clone(), bytes).expect("the header's sizes were validated"))
}

const ENCODINGS: [(Encoding, Dtype); 13] = [
    (Encoding::F64, Dtype::F64),
    (Encoding::F32, Dtype::F32),
    (Encoding::F16, Dtype::F16),
    (Encoding::Bf16, Dtype::BF16),
    (Encoding::I64, Dtype::I64),
    (Encoding::I32, Dtype::I32),
    (Encoding::I16, Dtype::I16),
    (Encoding::I8, Dtype::I8),
    (Encoding::U64, Dtype::U64),
    (Encoding::U32, Dtype::U32),
    (Encoding::U16, Dtype::U16),
    (Encoding::U8, Dtype::U8),
    (Encoding::Bool, Dtype::BOOL),
];

#[derive(Debug, Error, Diagnostic)]
#[error("cannot read {}: {fault}", path.display())]
#[diagnostic(forward(fault))]
pub struct FileError {
    pub path: PathBuf,
    pub fault: Fault,
}

/// What is wrong with a file.
#[derive(Debug, Error, Diagnostic)]
pub enum Fault {
    #[error("{0}")]
    #[diagnostic(help("check the path, and that you may read the file"))]
    Unreadable(io::Error),

    #[error("it is not a safetensors file")]
    #[diagnostic(help("write it with `safetensors.numpy.save_file` or its PyTorch twin"))]
    Foreign,

    #[error("it is only a Git LFS pointer to the file")]
    #[diagnostic(help("run `git lfs pull` in its repository"))]
    Pointer,

    #[error("it is truncated: it has {found} bytes, and needs at least {needed}")]
    #[diagnostic(help("copy or write the file again"))]
    Truncated { found: usize, needed: usize },

    #[error("its header takes {0} bytes, and the limit is {HEADER_LIMIT_BYTES}")]
    #[diagnostic(help("if it is a sound safetensors file, spread its tensors over several"))]
    LongHeader(u64),

    #[error("it is not a valid safetensors file: {0}")]
    #[diagnostic(help("copy or write the file again"))]
    Malformed(String),

    #[error("`{name}` has the type {dtype}, which troupe does not read")]
    #[diagnostic(help("save it as floats of 16 bits or more, as integers or as booleans"))]
    UnsupportedType { name: String, dtype: Dtype },
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn one_of_each_encoding() -> Tensors {
        let tensor = |encoding: Encoding| {
            let bytes = (0..3 * encoding.bytes() as u8).collect();
            (encoding.to_string(), Stored::new(encoding, vec![1, 3], bytes).unwrap())
        };
        let empty = ("empty".into(), Stored::new(Encoding::F32, vec![0, 2], Bytes::new()).unwrap());
        ENCODINGS.iter().map(|&(encoding, _)| tensor(encoding)).chain([empty]).collect()
    }

    fn sound_file() -> Vec<u8> {
        let mut bytes = Vec::new();
        write_to(&mut bytes, &one_of_each_encoding()).unwrap();
        bytes
    }

    fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
    }

    #[test]
    fn tensors_come_back_aligned_and_outlive_their_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.safetensors");
        write(&path, &one_of_each_encoding()).unwrap();
        let tensors = read(&path).unwrap();
        write(&path, &Tensors::new()).unwrap();

        assert_eq!(tensors, one_of_each_encoding());
        assert_eq!(read(&path).unwrap(), Tensors::new());
        for tensor in tensors.values().filter(|tensor| !tensor.bytes().is_empty()) {
            assert_eq!(tensor.bytes().as_ptr().addr() % tensor.encoding().bytes(), 0);
        }
    }

    #[test]
    fn the_safetensors_crate_reads_what_is_written() {
        let file = sound_file();
        let theirs = safetensors::SafeTensors::deserialize(&file).unwrap();
        for (name, tensor) in one_of_each_encoding() {
            assert_eq!(theirs.tensor(&name).unwrap().data(), tensor.bytes());
        }
    }

    #[test]
    fn a_file_cut_at_any_length_is_called_truncated() {
        let file = Bytes::from(sound_file());
        for length in 0..file.len() {
            assert!(matches!(parse(&file.slice(..length)), Err(Fault::Truncated { .. })));
        }
    }

    #[test]
    fn errors_name_the_file_and_the_fault() {
        let tensor = |dtype: &str, shape: &str, end: usize| {
            let entry = format!(r#""dtype":"{dtype}","shape":{shape},"data_offsets":[0,{end}]"#);
            with_header(&format!(r#"{{"x":{{{entry}}}}}"#), &vec![0; end])
        };
        let nested = format!(r#"{{"x":{}"#, "[".repeat(100_000));
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.safetensors");
        assert!(matches!(read(&path).unwrap_err().fault, Fault::Unreadable(_)));
        for (bytes, expected) in [
            (Vec::new(), "truncated"),
            (b"height,mass\n1,2\n".to_vec(), "not a safetensors file"),
            (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS"),
            ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "the limit is 16777216"),
            (with_header("{}", b"abc"), "3 bytes follow"),
            (with_header(&nested, b""), "not a valid"),
            (tensor("F32", "[2]", 4), "not a valid"),
            (tensor("F32", "[0,18446744073709551615]", 0), "impossible size"),
            (tensor("F8_E4M3", "[2]", 2), "`x` has the type F8_E4M3"),
        ] {
            fs::write(&path, bytes).unwrap();
            let message = read(&path).unwrap_err().to_string();
            assert!(message.contains("a.safetensors") && message.contains(expected), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn a_changed_byte_never_causes_a_panic(at: prop::sample::Index, byte in b' '..b'~') {
            let mut file = sound_file();
            *at.get_mut(&mut file) = byte;
            for tensor in parse(&file.into()).unwrap_or_default().values() {
                tensor.decode();
            }
        }
    }
}
