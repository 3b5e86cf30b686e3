//! NumPy's files: an .npy is one column, and an .npz a zip file of them.
//!
//! An array that is little-endian, in C order and not compressed stays in its mapped file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use ndarray::{ArrayViewD, IxDyn, ShapeBuilder};
use npyz::{DType, Endianness, NpyFile, NpyHeader, Order, TypeChar};
use zip::{CompressionMethod, ZipArchive};

use super::columns::{ArrayShard, Columns, ShardColumn};
use crate::data::classes::Classes;
use crate::data::error::{DataError, Flaw};
use crate::data::files::{Files, Format};
use crate::data::inferred::{Inferred, Opened};
use crate::data::needs::{Needs, is_label_name};
use crate::data::phrases::quoted;
use crate::data::read::{Allowance, FREE_ARRAY_BYTES};
use crate::panics::catch_panic;
use crate::tensor::file::RANK_LIMIT;
use crate::tensor::{Encoding, Shape, Stored, map_file};

/// The words that tell `x_train.npy` from `x_test.npy`, which are the same column.
const SPLITS: [&str; 7] = ["train", "test", "val", "valid", "validation", "eval", "dev"];

/// The memory that a class's name takes, apart from its characters.
const NAME_BYTES: u64 = 56;

enum NumpyArray {
    Numbers(ShardColumn),
    Names(Vec<String>),
}

type Arrays = BTreeMap<String, NumpyArray>;

/// An [`ArrayShard`] whose labels may still be names.
struct NumpyShard {
    path: PathBuf,
    first_file: usize,
    arrays: Arrays,
}

/// Reads .npy or .npz files as columns. Infers the classes if the labels are names.
pub fn read(
    files: &Files,
    classes: Option<&[String]>,
    needs: &mut Needs,
) -> Result<Opened<Columns>, DataError> {
    let mut allowance = Allowance::new(files, FREE_ARRAY_BYTES);
    let mut parts = Vec::new();
    for weighted in files.parts() {
        let first_file = weighted.files.start;
        for (path, mut arrays) in arrays_by_shard(&files[weighted.files], &mut allowance)? {
            rename(&mut arrays, needs);
            parts.push(NumpyShard { path, first_file, arrays });
        }
    }

    let mut naming = Classes::new(classes);
    let mut named_column = None;
    for NumpyShard { path, arrays, .. } in &parts {
        for (column, array) in arrays {
            let NumpyArray::Names(names) = array else { continue };
            if *named_column.get_or_insert(column) != column {
                let what = format!("`{}` is a second array of strings", quoted(column));
                return Err(DataError::at(path.display(), what, "only the labels may be names"));
            }
            for (row, name) in names.iter().enumerate() {
                let place = format_args!("{}, row {row}", path.display());
                naming.push(name.trim()).map_err(|flaw| flaw.at(place))?;
            }
        }
    }
    let (names, labels) = naming.finish();
    let inferred = Inferred { classes: named_column.map(|_| names), ..Inferred::default() };
    let mut unused = labels.bytes().clone();
    let mut numbered = |array| match array {
        NumpyArray::Numbers(values) => values,
        NumpyArray::Names(names) => {
            let own = unused.split_to(names.len() * labels.encoding().bytes());
            Stored::new(labels.encoding(), vec![names.len()], own).expect("each has a label").into()
        }
    };
    let shards = parts.into_iter().map(|NumpyShard { path, first_file, arrays }| {
        let columns = arrays.into_iter().map(|(name, array)| (name, numbered(array))).collect();
        ArrayShard { path, first_file, columns }
    });
    Ok(Opened { data: Columns::new(shards.collect())?, inferred })
}

/// The sets of columns that join end to end: each .npz file, and the .npy files of each folder.
fn arrays_by_shard(
    files: &[PathBuf],
    allowance: &mut Allowance,
) -> Result<BTreeMap<PathBuf, Arrays>, DataError> {
    let mut parts = BTreeMap::<PathBuf, Arrays>::new();
    for path in files {
        let bytes = map_file(path).map_err(DataError::unreadable(path))?;
        let in_file = |flaw: Flaw| flaw.at(path.display());
        if Format::of(path) == Some(Format::Npz) {
            parts.insert(path.clone(), archive(&bytes, allowance).map_err(in_file)?);
            continue;
        }
        let column = column_of(path);
        let part = parts.entry(path.with_file_name("*.npy")).or_default();
        if part.insert(column.clone(), array(bytes, allowance).map_err(in_file)?).is_some() {
            return Err(in_file(Flaw::new(
                format!("another file in its folder is also the column `{column}`"),
                "name those to train on in `data.train`, and the others in `data.eval`",
            )));
        }
    }
    Ok(parts)
}

/// The column that an .npy file holds: the file's name, less any word for a split.
fn column_of(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let is_split = |word: &str| SPLITS.contains(&&*word.to_lowercase());
    match (stem.split_once(['_', '-', '.']), stem.rsplit_once(['_', '-', '.'])) {
        (Some((split, name)), _) | (_, Some((name, split))) if is_split(split) => name.into(),
        _ => stem.into(),
    }
}

/// Gives a pair of arrays, such as `X` and `y`, the names of the model's only input and of the
/// target. Any other set of arrays keeps its names.
fn rename(arrays: &mut Arrays, needs: &mut Needs) {
    let [input] = needs.inputs[..] else { return };
    let is_target = |name: &String| match &needs.target {
        Some(target) => name == target,
        None => is_label_name(name) && *name != input.name,
    };
    let (targets, others): (Vec<_>, Vec<_>) = arrays.keys().cloned().partition(is_target);
    if let ([target], [other]) = (&targets[..], &others[..]) {
        let names = [(other, input.name.clone()), (target, needs.name_target(target))];
        let renamed = names.map(|(old, new)| (new, arrays.remove(old).expect("it is a key")));
        arrays.extend(renamed);
    }
}

/// The arrays of an .npz file, by name.
fn archive(bytes: &Bytes, allowance: &mut Allowance) -> Result<Arrays, Flaw> {
    let mut zip = ZipArchive::new(Cursor::new(&bytes[..])).map_err(damaged)?;
    // Every array's size is counted before any is expanded, so that a refusal is quick.
    for index in 0..zip.len() {
        let entry = zip.by_index_raw(index).map_err(damaged)?;
        if entry.compression() != CompressionMethod::Stored && entry.name_raw().ends_with(b".npy") {
            allowance.take(entry.size())?;
        }
    }
    let mut arrays = Arrays::new();
    for index in 0..zip.len() {
        let mut entry = zip.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let Some(name) = name.strip_suffix(".npy") else { continue };
        let content = match (entry.compression(), entry.data_start()) {
            (CompressionMethod::Stored, Some(start)) => {
                let end = start.saturating_add(entry.size()).min(bytes.len() as u64);
                bytes.slice(start.min(end) as usize..end as usize)
            }
            _ => {
                let size = entry.size();
                let mut content = Vec::with_capacity(size as usize);
                // The zip crate verifies the checksum only on a read past the end.
                (&mut entry).take(size + 1).read_to_end(&mut content).map_err(damaged)?;
                content.into()
            }
        };
        let array =
            array(content, allowance).map_err(|flaw| flaw.within(format!("`{}`", quoted(name))))?;
        arrays.insert(name.into(), array);
    }
    Ok(arrays)
}

/// The array that the bytes of an .npy file hold.
fn array(file: Bytes, allowance: &mut Allowance) -> Result<NumpyArray, Flaw> {
    let mut rest = &file[..];
    // The library's arithmetic overflows on an absurd shape.
    let header = catch_panic(|| NpyHeader::from_reader(&mut rest)).map_err(damaged)?;
    let header = header.map_err(damaged)?;
    let shape = Shape::from_iter(header.shape().iter().map(|&size| size as usize));
    let unsupported = || {
        Flaw::new(
            format!("it has the type {}, which troupe does not read", header.dtype().descr()),
            "save floats, integers or booleans, or labels with `astype(str)`; objects need pickle, \
             which is never run",
        )
    };
    let DType::Plain(kind) = header.dtype() else { return Err(unsupported()) };
    let width = kind.num_bytes().filter(|_| !kind.uses_pickled_array()).ok_or_else(unsupported)?;
    let needed = shape.iter().try_fold(width, |bytes, &size| bytes.checked_mul(size));
    if needed != Some(rest.len()) || width == 0 || shape.len() > RANK_LIMIT {
        let found = rest.len();
        return Err(damaged(format!("{found} bytes of values do not make the shape {shape:?}")));
    }
    if kind.type_char() == TypeChar::UnicodeStr && shape.iter().skip(1).all(|&size| size == 1) {
        allowance.take((rest.len() / width) as u64 * NAME_BYTES)?;
        return NpyFile::with_header(header, rest)
            .into_vec()
            .map(NumpyArray::Names)
            .map_err(damaged);
    }
    let encoding = encoding(kind.type_char(), width).ok_or_else(unsupported)?;
    let mut values = file.slice_ref(rest);
    let is_big = kind.endianness() == Endianness::Big;
    let order = header.order();
    if (is_big || order == Order::Fortran) && !values.is_empty() {
        let reorder = match width {
            1 => reordered::<1>,
            2 => reordered::<2>,
            4 => reordered::<4>,
            _ => reordered::<8>,
        };
        let mut copy = reorder(&values, &shape, order);
        if is_big {
            copy.chunks_mut(width).for_each(<[u8]>::reverse);
        }
        values = copy.into();
    }
    let stored = Stored::new(encoding, shape, values);
    stored
        .map(|stored| NumpyArray::Numbers(stored.into()))
        .ok_or_else(|| damaged("its shape is impossible"))
}

fn encoding(kind: TypeChar, bytes: usize) -> Option<Encoding> {
    use Encoding::{Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let family: &[_] = match kind {
        TypeChar::Float => &[F16, F32, F64],
        TypeChar::Int => &[I8, I16, I32, I64],
        TypeChar::Uint => &[U8, U16, U32, U64],
        TypeChar::Bool => &[Bool],
        _ => &[],
    };
    family.iter().copied().find(|encoding| encoding.bytes() == bytes)
}

/// A copy of `values`, which have `N` bytes each, in C order.
fn reordered<const N: usize>(values: &[u8], shape: &[usize], order: Order) -> Vec<u8> {
    let shape = IxDyn(shape).set_f(order == Order::Fortran);
    let view = ArrayViewD::from_shape(shape, values.as_chunks::<N>().0);
    Vec::from_iter(view.expect("the length was checked").iter().copied()).into_flattened()
}

fn damaged(cause: impl Display) -> Flaw {
    Flaw::new(
        format!("it is not a whole NumPy file: {cause}"),
        "copy it again, or write it with `numpy.save` or `numpy.savez`",
    )
}
