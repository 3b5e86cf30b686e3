//! Writes a model's folder as `save_pretrained` would, a tensor at a time.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::json;

use super::error::{FolderError, Result};
use super::weights::{INDEX, SINGLE};
use crate::model::families::Parameter;
use crate::tensor::release_pages;
use crate::tensor::{Encoding, Stored, file};

/// The most bytes that a file holds, unless one tensor is larger.
pub const SHARD_BYTES: usize = 5_000_000_000;

/// One safetensors file of a model.
struct WeightShard<'m> {
    file_name: String,
    /// The name and the shape of each tensor.
    tensors: Vec<(&'m str, &'m [usize])>,
}

/// Writes the `parameters` into the folder `to`, with the values that `weight` gives.
pub fn weights(
    parameters: &BTreeMap<String, Parameter>,
    weight: &dyn Fn(&str) -> Stored,
    encoding: Encoding,
    to: &Path,
    shard_bytes: usize,
) -> Result<()> {
    let failed = |cause| FolderError::Write { path: to.into(), cause };
    let shards = shards(parameters, encoding, shard_bytes);
    for WeightShard { file_name, tensors } in &shards {
        let mut writer = BufWriter::new(File::create_new(to.join(file_name)).map_err(failed)?);
        let entries = tensors.iter().map(|&(name, shape)| (name, encoding, shape));
        // Some versions of transformers refuse a file that does not name its framework.
        let header = file::header(entries, &[("format", "pt")]).map_err(failed)?;
        writer.write_all(&header).map_err(failed)?;
        for &(name, shape) in tensors {
            let tensor = weight(name);
            if tensor.shape() != shape || !tensor.encoding().dtype().is_float() {
                let found = format!("{tensor:?}");
                let needed = shape.into();
                return Err(FolderError::Trained {
                    path: to.into(),
                    name: name.into(),
                    found,
                    needed,
                });
            }
            writer.write_all(tensor.converted(encoding).bytes()).map_err(failed)?;
            release_pages(tensor.bytes());
        }
        writer.flush().and_then(|()| writer.get_ref().sync_all()).map_err(failed)?;
    }
    if shards.len() > 1 {
        file(&to.join(INDEX), index(&shards, encoding).as_bytes())?;
    }
    Ok(())
}

/// Writes a new file, and syncs it.
pub fn file(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::create_new(path)?;
        file.write_all(bytes)?;
        file.sync_all()
    };
    write().map_err(|cause| FolderError::Write { path: path.into(), cause })
}

/// Deals the `parameters` out, in order, to files of at most `shard_bytes`.
fn shards(
    parameters: &BTreeMap<String, Parameter>,
    encoding: Encoding,
    shard_bytes: usize,
) -> Vec<WeightShard<'_>> {
    let mut groups = Vec::<Vec<_>>::new();
    let mut room = 0;
    for (name, Parameter { shape, .. }) in parameters {
        if bytes(shape, encoding) > room {
            groups.push(Vec::new());
            room = shard_bytes;
        }
        room = room.saturating_sub(bytes(shape, encoding));
        groups.last_mut().expect("no tensor is empty").push((&**name, &**shape));
    }
    let count = groups.len();
    let file_name = |number| match count {
        1 => SINGLE.into(),
        _ => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    let shard = |(number, tensors)| WeightShard { file_name: file_name(number), tensors };
    (1..).zip(groups).map(shard).collect()
}

fn bytes(shape: &[usize], encoding: Encoding) -> usize {
    shape.iter().product::<usize>() * encoding.bytes()
}

/// The text of the index, which says which file holds each tensor.
fn index(shards: &[WeightShard], encoding: Encoding) -> String {
    let mut total = 0;
    let mut places = BTreeMap::new();
    for shard in shards {
        for &(name, shape) in &shard.tensors {
            total += bytes(shape, encoding);
            places.insert(name, &shard.file_name);
        }
    }
    format!("{:#}\n", json!({"metadata": {"total_size": total}, "weight_map": places}))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::CONFIG;
    use crate::model::folder::{ModelFolder, WeightInit};

    #[test]
    fn shards_keep_to_their_size_and_come_back_through_their_index() {
        let folder = tempfile::tempdir().unwrap();
        let config =
            json!({"model_type": "gpt2", "vocab_size": 500, "n_embd": 12, "n_positions": 8});
        fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
        let model = ModelFolder::open(folder.path(), WeightInit::Random { seed: 0 }).unwrap();
        let to = folder.path().to_owned();
        weights(&model.parameters, &|name| model.weight(name), Encoding::F32, &to, 10_000).unwrap();

        let written = ModelFolder::open(&to, WeightInit::Pretrained).unwrap();
        assert!(model.parameters.keys().all(|name| written.weight(name) == model.weight(name)));
        for shard in &written.files()[2..] {
            let sizes =
                Vec::from_iter(file::read(shard).unwrap().into_values().map(|x| x.bytes().len()));
            assert!(sizes.len() == 1 || sizes.iter().sum::<usize>() <= 10_000);
        }
    }
}
