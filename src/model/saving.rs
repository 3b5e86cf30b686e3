//! Writes a model back with trained values: in the form that it came in, or as a peft adapter.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::destination::{
    ADAPTER_FOLDER, Destination, Foreign, MODEL_FILE, MODEL_FOLDER, SavedForm,
};
use super::error::{ModelError, unfit, unwritable};
use super::ledger::FileMove;
use super::{Ledger, Model, OutputSettings, Source, peft};
use crate::hub;
use crate::tensor::file::Tensors;
use crate::tensor::{DType, Encoding, Stored};

impl Model {
    /// Has the model written as `output` says. `has_lora` is whether the job gives it adapters.
    pub fn set_output(&mut self, output: OutputSettings, has_lora: bool) -> Result<(), ModelError> {
        if !output.merge && (!has_lora || self.source.as_folder().is_none()) {
            return Err(unfit(
                "`output.merge` is false, but the run has no peft adapter to write",
                "remove it: only a Hugging Face model that is trained with `[lora]` has one",
            ));
        }
        self.output = output;
        Ok(())
    }

    /// Whether the model has adapters that peft can load, which takes a Hugging Face model.
    pub fn has_peft_adapter(&self) -> bool {
        self.adapters.is_some() && self.source.as_folder().is_some()
    }

    /// Writes what a finished run leaves in its folder `run`: the model, its adapter, or both.
    pub fn write_outputs(
        &self,
        trained: &Tensors,
        precision: DType,
        run: &Path,
    ) -> Result<(), ModelError> {
        let ledger = &Ledger::of(run);
        let to = |path| Destination { path, ledger, foreign: Foreign::SetAside };
        let adapter = run.join(ADAPTER_FOLDER);
        let whole =
            run.join(if self.saved_form() == SavedForm::Onnx { MODEL_FILE } else { MODEL_FOLDER });
        if self.has_peft_adapter() {
            self.write_adapter(trained, &to(&adapter))?;
        }
        if self.is_merged() {
            self.write(trained, precision, &to(&whole))?;
        }
        Ok(())
    }

    fn saved_form(&self) -> SavedForm {
        if self.source.as_folder().is_some() { SavedForm::Folder } else { SavedForm::Onnx }
    }

    /// Whether the run's output is the whole model, and not only an adapter.
    pub fn is_merged(&self) -> bool {
        self.output.merge
    }

    /// About how many bytes saving the model takes, if the run computes in `precision`.
    pub fn written_bytes(&self, precision: DType) -> u64 {
        let elements = |name: &str| self.shapes[name].iter().product::<usize>();
        let width = self.saved_encoding(precision).bytes();
        let sides = self.source.as_folder().into_iter().flat_map(|model| model.side_files().iter());
        // Side files are written three times: the run keeps them, and they go with the model and
        // the adapter.
        let sides = 3 * sides.map(|(_, file)| file.bytes.len()).sum::<usize>();
        let in_adapter = self.shapes.keys().filter(|name| {
            self.has_peft_adapter() && (self.is_adapter_weight(name) || self.trains_whole(name))
        });
        let adapter = 4 * in_adapter.map(|name| elements(name)).sum::<usize>();
        let model = match &self.source {
            _ if !self.output.merge => 0,
            Source::Folder(model) => {
                width * model.weight_shapes().keys().map(|x| elements(x)).sum::<usize>()
            }
            Source::Onnx(model) => {
                let added = |x: &Stored| {
                    x.shape().iter().product::<usize>() * width.saturating_sub(x.encoding().bytes())
                };
                let files = self.contents.iter().map(|content| content.len());
                files.chain(model.weights().values().map(added)).sum()
            }
        };
        (sides + adapter + model) as u64
    }

    /// Writes the model in the form that it came in, with adapters merged, and with the values that
    /// were `trained` in this `precision`. If `output.merge` is false, writes only its adapter.
    pub fn write(
        &self,
        trained: &Tensors,
        precision: DType,
        to: &Destination,
    ) -> Result<(), ModelError> {
        if !self.output.merge {
            return self.write_adapter(trained, to);
        }
        self.refuse_source(to.path)?;
        let encoding = self.saved_encoding(precision);
        let latest = |name: &str| self.latest(name, trained);
        let changed = |name: &str| {
            let merged = self.adapters.as_ref().and_then(|x| x.merged(name, latest));
            merged.or_else(|| self.is_changed(name, trained).then(|| latest(name)))
        };
        let value = |name: &str| changed(name).unwrap_or_else(|| self.weight(name));
        let overflow = Overflow::default();
        let saved = |name: &str| {
            self.release_pages();
            let values = self.ties.view(name, value).unwrap_or_else(|| value(name));
            overflow.watch(name, values, encoding)
        };
        to.fill(self.saved_form(), |draft| {
            let written = match &self.source {
                Source::Folder(model) => {
                    model.write(&saved, encoding, draft).map_err(ModelError::from)
                }
                Source::Onnx(model) => {
                    let values = model.weights().keys().map(|name| (name.clone(), saved(name)));
                    // Unchanged weights keep their bits, and their places in the file.
                    let values = values.filter(|(name, values)| *values != model.weights()[name]);
                    model
                        .write_as(&values.collect(), Some(encoding), draft)
                        .map_err(ModelError::from)
                }
            };
            self.require_unchanged().and(written).and(overflow.require_none())
        })
    }

    /// Writes just the adapter, with the `trained` values, as peft does.
    pub fn write_adapter(&self, trained: &Tensors, to: &Destination) -> Result<(), ModelError> {
        let Some((adapters, base)) = self.adapters.as_ref().zip(self.source.as_folder()) else {
            let advice = "only a Hugging Face model that was trained with `[lora]` has one";
            return Err(unfit("the run has no peft adapter", advice));
        };
        // `output.dtype` is the merged model's, if there is one.
        let encoding = self.output.dtype.encoding().filter(|_| !self.output.merge);
        let encoding = encoding.unwrap_or(Encoding::F32);
        // A head that has an adapter has no trained rows, so only the whole of it can hold new
        // ones.
        let has_new_rows = |name: &str| {
            let is_head = name == base.head() && adapters.layers.contains_key(name);
            is_head && !self.vocabulary.new.is_empty()
        };
        let names = self.shapes.keys().map(String::as_str).filter(|name| {
            adapters.owns(name) || self.is_changed(name, trained) || has_new_rows(name)
        });
        let overflow = Overflow::default();
        let value = |name: &str| overflow.watch(name, self.latest(name, trained), encoding);
        let contents = peft::AdapterContents {
            base,
            base_name: self.name(),
            base_commit: self.settings.commit.as_deref(),
            adapters,
            dropout: self.adapter_dropout,
            names: names.collect(),
            values: &|name| value(name).converted(encoding),
        };
        to.fill(SavedForm::Adapter, |draft| {
            contents.write(draft).map_err(unwritable(to.path))?;
            base.write_companions(draft)?;
            self.require_unchanged().and(overflow.require_none())
        })
    }

    /// Opens the ledger of a run that has none, with what troupe 0.1 wrote at its `outputs`: the
    /// weights and the adapter's config, and side files that are copies of this model's.
    pub fn open_ledger(&self, ledger: &Ledger, outputs: &[PathBuf]) -> std::io::Result<()> {
        if ledger.exists() {
            return Ok(());
        }
        let is_own = |output: &Path, file: &Path| {
            let name = file.strip_prefix(output).ok().and_then(Path::to_str).unwrap_or_default();
            let source = self.source.as_folder().and_then(|model| model.side_files().get(name));
            let is_side_file = name == hub::CONFIG || hub::COMPANIONS.contains(&name);
            let is_copy =
                || source.zip(std::fs::read(file).ok()).is_some_and(|(x, bytes)| x.bytes == bytes);
            file.is_file() && (!is_side_file || is_copy())
        };
        let own = outputs.iter().flat_map(|output| {
            SavedForm::of_output(output)
                .files_at(output)
                .into_iter()
                .filter(|file| is_own(output, file))
        });
        ledger.record(&Vec::from_iter(own.map(|file| FileMove { from: file.clone(), to: file })))
    }

    /// The type of the saved weights. Rounding loses small updates, so the default is f32. The
    /// exception is a run whose forward pass rounds its weights to the type of the source: its
    /// losses are those of the rounded ones.
    fn saved_encoding(&self, precision: DType) -> Encoding {
        let stored = self.source.encodings();
        let is_stored_so = !stored.is_empty() && stored.iter().all(|&x| x == precision.into());
        let is_rounded = self.adapters.is_none() && is_stored_so;
        let usual = if is_rounded { precision.into() } else { Encoding::F32 };
        self.output.dtype.encoding().unwrap_or(usual)
    }

    fn refuse_source(&self, to: &Path) -> Result<(), ModelError> {
        let Ok(target) = to.canonicalize() else { return Ok(()) };
        let files = self.source.files();
        let folders = files.iter().filter(|_| self.source.as_folder().is_some());
        let mut sources = files.iter().map(|x| &**x).chain(folders.filter_map(|x| x.parent()));
        match sources.any(|source| source.canonicalize().is_ok_and(|source| source == target)) {
            true => Err(unfit(
                format!("writing {} would overwrite the source model", to.display()),
                "choose another path",
            )),
            false => Ok(()),
        }
    }

    fn is_adapter_weight(&self, name: &str) -> bool {
        self.adapters.as_ref().is_some_and(|adapters| adapters.owns(name))
    }

    /// Whether a weight's values come from a checkpoint or an adapter, and not from the source.
    fn is_changed(&self, name: &str, trained: &Tensors) -> bool {
        trained.contains_key(name)
            || self.starting_adapter.as_ref().is_some_and(|x| x.tensor(name).is_some())
    }

    fn latest(&self, name: &str, trained: &Tensors) -> Stored {
        trained.get(name).cloned().unwrap_or_else(|| self.weight(name))
    }
}

/// The first weight that was seen to be too large for f16, the only type whose range is narrower
/// than f32's.
#[derive(Default)]
struct Overflow(OnceLock<String>);

impl Overflow {
    fn watch(&self, name: &str, values: Stored, encoding: Encoding) -> Stored {
        let overflows = |x: &f32| x.is_finite() && half::f16::from_f32(*x).is_infinite();
        if encoding == Encoding::F16 && values.floats().iter().any(overflows) {
            _ = self.0.set(name.into());
        }
        values
    }

    fn require_none(&self) -> Result<(), ModelError> {
        self.0.get().map_or(Ok(()), |name| {
            let advice = "set `output.dtype` to \"f32\" or \"bf16\"";
            Err(unfit(format!("`{name}` has values that are too large for f16"), advice))
        })
    }
}
