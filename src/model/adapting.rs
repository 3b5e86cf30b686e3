//! Gives a model adapters, and chooses what else must train beside them: the weights that it has
//! yet to learn, which no adapter could make up for.

use std::collections::BTreeSet;
use std::path::Path;

use super::error::{ModelError, unfit};
use super::layers::{HeadLayer, classifier_head};
use super::token_rows::TokenRows;
use super::vocabulary::{occurring, untrained_rows};
use super::{Adapters, LoraSettings, Model, Source, peft};
use crate::data::Dataset;
use crate::graph::Value;
use crate::names::any_matches;
use crate::objective::{Kind, Target};
use crate::tensor::file::Tensors;

impl Model {
    /// Adds adapters to the linear layers that `output`, of any graph of this model, depends on,
    /// for training on `data` with a loss of this `kind`. Returns `settings` with its defaults
    /// filled in.
    pub fn adapt(
        &mut self,
        settings: &LoraSettings,
        output: Value,
        data: &Dataset,
        kind: Kind,
    ) -> Result<LoraSettings, ModelError> {
        let mut settings = settings.clone();
        self.starting_adapter =
            settings.from.as_deref().map(|from| self.read_adapter(from)).transpose()?;
        if let Some(given) = &self.starting_adapter {
            settings = given.complete(settings)?;
            self.trained_whole = given.trained_whole();
        }
        let mut settings = settings.with_defaults();
        let mut adapters = Adapters::choose(&settings, output)?;

        // A regression with a few outputs a row has a head too. One that gives an image or a
        // sequence has none.
        let is_classifier = match kind.target() {
            Some(Target::NextTokens) => false,
            Some(Target::Numbers) => output.rank() <= 2,
            Some(Target::Classes | Target::Probabilities) | None => true,
        };
        if settings.train_head == Some(true)
            && is_classifier
            && !self.signature().is_language_model()
        {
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
            // The final norm bounds every score, and no adapter before it can lift that bound.
            self.trained_whole.extend(model.final_norm());
        }
        let mut adapted = adapters.layers.keys().filter(|_| adapters.dora);
        if let Some(weight) = adapted.find(|weight| self.trains_whole(weight)) {
            return Err(unfit(
                format!(
                    "`lora.dora` needs a frozen weight under each adapter, and `{weight}` trains"
                ),
                "leave it out of `model.unfreeze`, or its layer out of `lora.targets`",
            ));
        }
        self.install(adapters, &settings)?;
        Ok(settings)
    }

    /// Adds the adapters that [`Model::adapt`] once chose with these `settings`, for a checkpoint
    /// that holds the `trained` weights. The adapter weights that it lacks come from `lora.from`.
    pub fn adopt(
        &mut self,
        adapters: Adapters,
        settings: &LoraSettings,
        trained: &Tensors,
    ) -> Result<(), ModelError> {
        let is_known = |name: &str| trained.contains_key(name) || adapters.derives(name);
        let has_all = adapters.shapes(&self.shapes).all(|(name, _)| is_known(&name));
        let is_needed = self.settings.kept.adapter.is_some() || !has_all;
        let from = settings.from.as_deref().filter(|_| is_needed);
        self.starting_adapter = from.map(|from| self.read_adapter(from)).transpose()?;
        self.install(adapters, settings)
    }

    fn install(&mut self, adapters: Adapters, settings: &LoraSettings) -> Result<(), ModelError> {
        if let Source::Onnx(model) = &mut self.source {
            model.hold_statistics(|name| !any_matches(&self.settings.unfreeze, name));
        }
        self.shapes.extend(Vec::from_iter(adapters.shapes(&self.shapes)));
        if let Some(given) = &self.starting_adapter {
            given.require_fit(&adapters, &self.shapes)?;
        }
        self.adapters = Some(adapters);
        self.adapter_dropout = settings.dropout.unwrap_or_default();
        Ok(())
    }

    fn read_adapter(&self, from: &Path) -> Result<peft::PeftAdapter, ModelError> {
        let kept = &self.settings.kept;
        let adapter = peft::PeftAdapter::read(
            kept.adapter.as_deref().unwrap_or(from),
            self.source.as_folder(),
        )?;
        if !kept.has_begun {
            adapter.require_implemented()?;
        }
        Ok(adapter)
    }

    /// The weights that have a row for each token.
    fn token_tables(&self) -> Vec<String> {
        let names = self.source.as_folder().into_iter().flat_map(|x| [x.embedding(), x.head()]);
        names.filter(|name| self.shapes.contains_key(name)).collect()
    }

    /// The added tokens in the `data` that the model has never learned to read or to write.
    fn untrained_tokens(&self, data: &Dataset) -> Result<Vec<u32>, ModelError> {
        let Some(model) = self.source.as_folder() else { return Ok(Vec::new()) };
        let added = self.vocabulary.added.range(..model.vocabulary() as u32).copied();
        let added = Vec::from_iter(added);
        let used = occurring(&added, data).map_err(Box::new)?;
        if used.is_empty() {
            return Ok(Vec::new());
        }
        let mut untrained = BTreeSet::from_iter(self.vocabulary.unknown_stops.iter().copied());
        for table in self.token_tables() {
            untrained.extend(untrained_rows(&self.weight(&table), &used, &added));
        }
        Ok(used.into_iter().filter(|id| untrained.contains(id)).collect())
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
        let mut rows =
            self.starting_adapter.as_ref().map(peft::PeftAdapter::token_rows).unwrap_or_default();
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

    /// Whether a layer has the values that it was made with: transformers starts a bias at zero,
    /// and PyTorch draws weights evenly within ±1/√inputs.
    fn is_fresh(&self, layer: &HeadLayer) -> bool {
        let largest =
            |name: &str| self.weight(name).floats().fold(0f32, |most, x| most.max(x.abs()));
        let reach = largest(&layer.weight) * (layer.inputs as f32).sqrt();
        layer.bias.as_deref().is_some_and(|bias| largest(bias) == 0.0)
            || (0.9..1.001).contains(&reach)
    }
}
