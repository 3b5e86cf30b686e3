//! Writes a model's folder as `save_pretrained` would, a tensor at a time.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::json;

use super::error::{FolderError, Result};
use super::weights::{INDEX, SINGLE};
use crate::model::families::Parameter;
use crate::tensor::{Encoding, Stored, file};

/// The most that a file holds, unless one tensor is larger.
pub const SHARD_BYTES: usize = 5_000_000_000;

/// A tensor's name, and the type and shape in which it is saved.
type Entry<'m> = (&'m str, Encoding, &'m [usize]);

pub fn weights(
    parameters: &BTreeMap<String, Parameter>,
    weight: &dyn Fn(&str) -> Stored,
    encoding: Encoding,
    to: &Path,
    shard_bytes: usize,
) -> Result<()> {
    let failed = |cause| FolderError::Write { path: to.into(), cause };
    let shards = shards(parameters, encoding, shard_bytes);
    for (file, entries) in &shards {
        let mut writer = BufWriter::new(File::create_new(to.join(file)).map_err(failed)?);
        // Some versions of transformers refuse a file that does not name its framework.
        let header = file::header(entries.iter().copied(), &[("format", "pt")]).map_err(failed)?;
        writer.write_all(&header).map_err(failed)?;
        for &(name, encoding, shape) in entries {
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
        }
        writer.flush().and_then(|()| writer.get_ref().sync_all()).map_err(failed)?;
    }
    if shards.len() > 1 {
        file(&to.join(INDEX), index(&shards).as_bytes())?;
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

/// Each file's name and tensors.
fn shards(
    parameters: &BTreeMap<String, Parameter>,
    encoding: Encoding,
    shard_bytes: usize,
) -> Vec<(String, Vec<Entry<'_>>)> {
    let entries = parameters.iter().map(|(name, x)| (&**name, encoding, &*x.shape));
    let (mut shards, mut room) = (Vec::<Vec<_>>::new(), 0);
    for entry in entries {
        if bytes(&entry) > room {
            shards.push(Vec::new());
            room = shard_bytes;
        }
        room = room.saturating_sub(bytes(&entry));
        shards.last_mut().expect("no tensor is empty").push(entry);
    }
    let count = shards.len();
    let name = |number| match count {
        1 => SINGLE.into(),
        _ => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    (1..).map(name).zip(shards).collect()
}

fn bytes((_, encoding, shape): &Entry) -> usize {
    shape.iter().product::<usize>() * encoding.bytes()
}

fn index(shards: &[(String, Vec<Entry>)]) -> String {
    let entries =
        || shards.iter().flat_map(|(file, entries)| entries.iter().map(move |x| (x, file)));
    let total: usize = entries().map(|(entry, _)| bytes(entry)).sum();
    let places: BTreeMap<_, _> = entries().map(|(entry, file)| (entry.0, file)).collect();
    format!("{:#}\n", json!({"metadata": {"total_size": total}, "weight_map": places}))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::CONFIG;
    use crate::model::folder::{Init, ModelFolder};

    #[test]
    fn shards_keep_to_their_size_and_come_back_through_their_index() {
        let folder = tempfile::tempdir().unwrap();
        let config =
            json!({"model_type": "gpt2", "vocab_size": 500, "n_embd": 12, "n_positions": 8});
        fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
        let model = ModelFolder::open(folder.path(), Init::Random { seed: 0 }).unwrap();
        let to = folder.path().to_owned();
        weights(&model.parameters, &|name| model.weight(name), Encoding::F32, &to, 10_000).unwrap();

        let written = ModelFolder::open(&to, Init::Pretrained).unwrap();
        assert!(model.parameters.keys().all(|name| written.weight(name) == model.weight(name)));
        for shard in &written.files()[2..] {
            let sizes =
                Vec::from_iter(file::read(shard).unwrap().into_values().map(|x| x.bytes().len()));
            assert!(sizes.len() == 1 || sizes.iter().sum::<usize>() <= 10_000);
        }
    }
}
