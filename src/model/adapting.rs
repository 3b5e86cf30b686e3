//! Gives a model adapters, and chooses what else must train beside them: the weights that it has
//! yet to learn, which no adapter could make up for.

use std::path::Path;

use super::layers::{HeadLayer, classifier_head};
use super::token_rows::TokenRows;
use super::{Adapters, LoraSettings, Model, ModelError, Source, peft, unfit};
use crate::data::Dataset;
use crate::graph::Value;
use crate::names::any_matches;
use crate::objective::Kind;
use crate::tensor::file::Tensors;

impl Model {
    /// Adds adapters to the linear layers that `output`, of any graph of this model, depends on, for
    /// training on `data` with a loss of this `kind`. Fills in the defaults that `settings` leaves out.
    pub fn adapt(
        &mut self,
        settings: &mut LoraSettings,
        output: Value,
        data: &Dataset,
        kind: Kind,
    ) -> Result<(), ModelError> {
        self.given = settings.from.as_deref().map(|from| self.read_adapter(from)).transpose()?;
        if let Some(given) = &self.given {
            given.complete(settings)?;
            self.trained_whole = given.trained_whole();
        }
        let mut adapters = Adapters::choose(settings, output)?;

        // A regression on whole rows has a head too. One that gives an image or a sequence has not.
        let is_classifier = kind != Kind::CausalLm && (kind != Kind::Mse || output.rank() <= 2);
        if *settings.train_head.get_or_insert(true) && is_classifier && !self.is_language_model() {
            let is_adapted = |weight: &str| adapters.layers.contains_key(weight);
            let head = classifier_head(output, is_adapted, |layer| self.is_fresh(layer));
            self.trained_whole.extend(head);
        }
        if settings.train_tokens.is_none() {
            settings.train_tokens = Some(self.untrained_tokens(data)?);
        }
        let tokens = settings.train_tokens.as_deref().unwrap_or_default();
        adapters.tokens = self.token_rows(&adapters, tokens)?;
        if let Some(model) = self.source.as_folder().filter(|_| !tokens.is_empty()) {
            // The norm bounds every score, and no adapter before it can lift that bound.
            self.trained_whole.extend(model.final_norm());
        }
        self.install(adapters, settings)
    }

    /// Adds the adapters that [`Model::adapt`] once chose with these `settings`, for a checkpoint
    /// that holds the `trained` weights. Those that it lacks come from `lora.from`.
    pub fn adopt(
        &mut self,
        adapters: Adapters,
        settings: &LoraSettings,
        trained: &Tensors,
    ) -> Result<(), ModelError> {
        let has_all = adapters.shapes(&self.shapes).all(|(name, _)| trained.contains_key(&name));
        let is_needed = self.settings.kept.adapter.is_some() || !has_all;
        let from = settings.from.as_deref().filter(|_| is_needed);
        self.given = from.map(|from| self.read_adapter(from)).transpose()?;
        self.install(adapters, settings)
    }

    fn install(&mut self, adapters: Adapters, settings: &LoraSettings) -> Result<(), ModelError> {
        if let Source::Onnx(model) = &mut self.source {
            model.hold_statistics(|name| !any_matches(&self.settings.unfreeze, name));
        }
        self.shapes.extend(Vec::from_iter(adapters.shapes(&self.shapes)));
        if let Some(given) = &self.given {
            given.require_fit(&adapters, &self.shapes)?;
        }
        self.adapters = Some(adapters);
        self.adapter_dropout = settings.dropout.unwrap_or_default();
        Ok(())
    }

    fn read_adapter(&self, from: &Path) -> Result<peft::Adapter, ModelError> {
        let kept = &self.settings.kept;
        let adapter =
            peft::Adapter::read(kept.adapter.as_deref().unwrap_or(from), self.source.as_folder())?;
        if !kept.has_begun {
            adapter.require_implemented()?;
        }
        Ok(adapter)
    }

    fn is_language_model(&self) -> bool {
        self.source.as_folder().is_some()
    }

    /// The rows to train: those of the adapter to start from, then the `chosen` and the new tokens'
    /// in each table that has no other way to learn them.
    fn token_rows(&self, adapters: &Adapters, chosen: &[u32]) -> Result<TokenRows, ModelError> {
        let vocabulary = self.source.as_folder().map_or(0, |model| model.vocabulary());
        if let Some(id) = chosen.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(unfit(
                format!("`lora.train_tokens` has {id}, for which the model has no row"),
                "it lists ids in the vocabulary of a Hugging Face model",
            ));
        }
        let mut rows = self.given.as_ref().map(peft::Adapter::token_rows).unwrap_or_default();
        for table in self.token_tables() {
            if !self.trains_whole(&table) && !adapters.layers.contains_key(&table) {
                rows.add(&table, &[chosen, &self.vocabulary.new].concat());
            } else if rows.0.contains_key(&table) {
                return Err(unfit(
                    format!("`lora.from` trains some rows of `{table}`, and the job all of them"),
                    "leave it out of `model.unfreeze` and `lora.targets`",
                ));
            }
        }
        Ok(rows)
    }

    /// Whether a layer has the values that it was made with: transformers starts a bias at zero, and
    /// PyTorch draws weights evenly within ±1/√inputs.
    fn is_fresh(&self, layer: &HeadLayer) -> bool {
        let largest =
            |name: &str| self.weight(name).floats().fold(0f32, |most, x| most.max(x.abs()));
        let reach = largest(&layer.weight) * (layer.inputs as f32).sqrt();
        layer.bias.as_deref().is_some_and(|bias| largest(bias) == 0.0)
            || (0.9..1.001).contains(&reach)
    }
}
