//! Puts a model's files in their place, among whatever else the user keeps there.
//!
//! The files are written whole in a hidden folder, and then renamed. One of them is the *marker*,
//! without which nothing loads the others. The old marker is removed first and the new one renamed
//! last, so a place that has a marker has a whole model.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::error::{ModelError, unfit, unwritable};
use super::folder::is_weights_file;
use super::ledger::{FileMove, Ledger};
use super::peft;
use crate::hub;

/// The extensions of formats that a path could be meant to ask for.
const FORMATS: &str = "onnx safetensors gguf ggml pt pth pt2 ptl pte bin ckpt pkl pickle joblib h5 \
    hdf5 keras pb tflite ort engine plan trt mlmodel mlpackage msgpack nemo npy npz json jsonl toml \
    yaml yml xml html csv tsv parquet txt md zip tar gz tgz xz zst";

/// The extensions of the files in which other tools keep a model's weights.
const WEIGHT_FORMATS: &str =
    "safetensors bin pt pth pt2 ckpt gguf ggml onnx h5 hdf5 keras msgpack pb tflite nemo";

/// The names of a run's outputs in its folder.
pub const MODEL_FILE: &str = "model.onnx";
pub const MODEL_FOLDER: &str = "model";
pub const ADAPTER_FOLDER: &str = "adapter";

/// Where a model is written.
pub struct Destination<'a> {
    pub path: &'a Path,
    /// Says which files at `path` the run wrote itself, and records the new ones.
    pub ledger: &'a Ledger,
    pub foreign: Foreign,
}

/// What becomes of a file that is in the way, and that the ledger does not list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Foreign {
    Refused,
    Replaced,
    /// The file is renamed, since a run must be able to finish.
    SetAside,
}

/// The form in which a model is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SavedForm {
    /// A file, perhaps with its data beside it.
    Onnx,
    Folder,
    Adapter,
}

impl Destination<'_> {
    /// Publishes what `write` puts at the path that it is given: a file's, or an empty folder's.
    pub(super) fn fill(
        &self,
        form: SavedForm,
        write: impl FnOnce(&Path) -> Result<(), ModelError>,
    ) -> Result<(), ModelError> {
        self.require_suited(form)?;
        let failed = || unwritable(self.path);
        let (own, mut foreign): (Vec<_>, Vec<_>) =
            form.files_at(self.path).into_iter().partition(|path| self.is_own(path));
        let marker = form.marker(self.path);
        // An ONNX file's data is in the way only if the new model has any.
        self.refuse(foreign.iter().find(|path| form != SavedForm::Onnx || **path == marker))?;
        if form != SavedForm::Onnx && !self.is_own(&marker) {
            self.refuse(self.foreign_weights().as_ref())?;
        }

        let workspace = self.workspace(form).map_err(failed())?;
        let draft = workspace.path().join(self.path.file_name().unwrap_or("model".as_ref()));
        if form != SavedForm::Onnx {
            fs::create_dir(&draft).map_err(failed())?;
        }
        write(&draft)?;
        let (from, to) = (form.folder(&draft), form.folder(self.path));
        let target = |path: &Path| to.join(path.strip_prefix(&from).expect("it is in the draft"));
        let mut moves = Vec::from_iter(
            form.files_at(&draft).into_iter().map(|from| FileMove { to: target(&from), from }),
        );
        moves.sort_by_key(|file| file.to == marker);

        // Any file of a model that is replaced would be loaded with the new ones. A run's own
        // folder may have gained side files, which stay.
        let is_written = |path: &Path| moves.iter().any(|file| file.to == path);
        let replaces_all = form != SavedForm::Onnx && self.foreign != Foreign::SetAside;
        foreign.retain(|path| replaces_all || is_written(path) || holds_weights(path));
        self.refuse(foreign.first())?;
        let recorded = self.ledger.record(&moves);
        // Only a run must update its ledger. An export may have no right to write to the run.
        if self.foreign == Foreign::SetAside {
            recorded.map_err(failed())?;
        }

        let publish = || {
            if form != SavedForm::Onnx && !self.path.exists() {
                fs::rename(&draft, self.path)?;
                return sync_folder(&self.path.with_file_name("."));
            }
            clear(&marker, &own, &foreign, self.foreign)?;
            moves.iter().try_for_each(|FileMove { from, to }| {
                let folder = to.with_file_name(".");
                fs::create_dir_all(to.with_file_name(""))?;
                fs::rename(from, to)?;
                sync_folder(&folder)
            })
        };
        publish().map_err(failed())
    }

    fn is_own(&self, path: &Path) -> bool {
        self.ledger.lists(path)
    }

    /// A file of weights, in any format, that shows the folder to be another model's.
    fn foreign_weights(&self) -> Option<PathBuf> {
        let is_weights = |path: &PathBuf| {
            let extension = path.extension().unwrap_or_default();
            WEIGHT_FORMATS.split(' ').any(|format| extension.eq_ignore_ascii_case(format))
        };
        let paths = fs::read_dir(self.path).ok()?.flatten().map(|entry| entry.path());
        paths.filter(|path| is_weights(path) && !self.is_own(path)).min()
    }

    fn refuse(&self, foreign: Option<&PathBuf>) -> Result<(), ModelError> {
        match foreign.filter(|_| self.foreign == Foreign::Refused) {
            Some(path) => Err(unfit(
                format!("{} exists, and is not as this run wrote it", path.display()),
                "choose another path, or replace it with `--overwrite` (in the library, `export_overwriting`)",
            )),
            None => Ok(()),
        }
    }

    /// Fails unless the path could be that of a model in this form.
    fn require_suited(&self, form: SavedForm) -> Result<(), ModelError> {
        let path = self.path.display();
        let extension = self.path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let names_format = FORMATS.split(' ').any(|format| format == extension);
        let advice = match form {
            SavedForm::Onnx => "name the file to write, such as `trained.onnx`",
            _ => "name the folder to write, such as `trained`",
        };
        let holds = |name| self.foreign != Foreign::SetAside && self.path.join(name).exists();
        let mixed = "transformers would add the adapter to the model whenever it loads that \
                     folder, so choose another";
        let (problem, advice) = match form {
            SavedForm::Onnx if self.path.is_dir() => ("is a folder, and not an .onnx file", advice),
            SavedForm::Onnx if extension == "onnx" => return Ok(()),
            SavedForm::Onnx if self.path.exists() => ("exists, and is not an .onnx file", advice),
            SavedForm::Onnx if names_format => {
                ("names another format, but the model is ONNX", advice)
            }
            SavedForm::Onnx => return Ok(()),
            _ if names_format && !self.path.is_dir() => {
                ("names a file's format, but the model is a Hugging Face folder", advice)
            }
            _ if self.path.is_file() => ("is a file, but the model is a folder", advice),
            SavedForm::Adapter if holds(hub::CONFIG) => ("holds a whole model", mixed),
            SavedForm::Folder if holds(peft::CONFIG) => ("holds an adapter", mixed),
            _ => return Ok(()),
        };
        Err(unfit(format!("{path} {problem}"), advice))
    }

    /// A hidden folder on the destination's disk, which is removed when dropped. Any that killed
    /// runs left are removed first.
    fn workspace(&self, form: SavedForm) -> io::Result<tempfile::TempDir> {
        let is_within = form != SavedForm::Onnx && self.path.exists();
        let parent = if is_within { self.path.into() } else { self.path.with_file_name(".") };
        // A run folder also sweeps away what starts with `.partial-`.
        let name = self.path.file_name().unwrap_or_default().display();
        let prefix = format!(".partial-{name}.troupe-");
        for entry in fs::read_dir(&parent)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        tempfile::Builder::new().prefix(&prefix).tempdir_in(parent)
    }
}

impl Ledger {
    /// Removes what the run wrote of the model or the adapter at `path`, so that nothing loads it.
    pub fn withdraw(&self, path: &Path) -> io::Result<()> {
        let form = SavedForm::of_output(path);
        let marker = form.marker(path);
        let (own, mut foreign): (Vec<_>, Vec<_>) =
            form.files_at(path).into_iter().partition(|path| self.lists(path));
        foreign.retain(|path| *path == marker);
        clear(&marker, &own, &foreign, Foreign::SetAside)?;
        // A folder stays if anything is left in it.
        for file in own.iter().rev().filter(|_| form != SavedForm::Onnx) {
            let folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(path));
            folders.for_each(|folder| _ = fs::remove_dir(folder));
        }
        Ok(())
    }
}

impl SavedForm {
    /// The form of one of a run's own outputs.
    pub fn of_output(path: &Path) -> Self {
        match path.file_name().and_then(|name| name.to_str()) {
            Some(MODEL_FOLDER) => Self::Folder,
            Some(ADAPTER_FOLDER) => Self::Adapter,
            _ => Self::Onnx,
        }
    }

    /// The files at `path` that have the name of a part of such a model.
    pub fn files_at(self, path: &Path) -> Vec<PathBuf> {
        let mut files = vec![self.marker(path)];
        match self {
            Self::Onnx => files.push(path.with_added_extension("data")),
            Self::Adapter => files.push(path.join(peft::TENSORS)),
            Self::Folder => {
                let entries = fs::read_dir(path).into_iter().flatten().flatten();
                files.extend(entries.map(|entry| entry.path()).filter(|path| holds_weights(path)));
            }
        }
        if self != Self::Onnx {
            files.extend(hub::COMPANIONS.map(|name| path.join(name)));
        }
        files.retain(|file| file.symlink_metadata().is_ok());
        files.sort();
        files
    }

    fn marker(self, path: &Path) -> PathBuf {
        match self {
            Self::Onnx => path.into(),
            Self::Folder => path.join(hub::CONFIG),
            Self::Adapter => path.join(peft::CONFIG),
        }
    }

    /// The folder that holds the files of the model at `path`.
    fn folder(self, path: &Path) -> PathBuf {
        if self == Self::Onnx { path.with_file_name("") } else { path.into() }
    }
}

fn holds_weights(path: &Path) -> bool {
    path.file_name().is_some_and(|name| is_weights_file(&name.to_string_lossy()))
}

/// Takes files out of the way, the `marker` first and durably.
fn clear(marker: &Path, own: &[PathBuf], foreign: &[PathBuf], fate: Foreign) -> io::Result<()> {
    let mut files = Vec::from_iter(own.iter().chain(foreign));
    files.sort_by_key(|path| *path != marker);
    for path in files {
        if fate == Foreign::SetAside && foreign.contains(path) {
            let aside = |number| path.with_added_extension(format!("edited-{number}"));
            let free = (1..u32::MAX).map(aside).find(|path| path.symlink_metadata().is_err());
            let free = free.expect("some number is free");
            fs::rename(path, &free)?;
            let (path, free) = (path.display(), free.display());
            _ = writeln!(
                io::stderr(),
                "note: {path} is not as the run wrote it, and is kept as {free}"
            );
        } else {
            fs::remove_file(path)?;
        }
        if path == marker {
            sync_folder(&path.with_file_name("."))?;
        }
    }
    Ok(())
}

/// Makes a folder's list of names durable, on systems that have a way to ask for that.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    let synced = if cfg!(unix) { fs::File::open(folder)?.sync_all() } else { Ok(()) };
    match synced {
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported) => Ok(()),
        other => other,
    }
}
