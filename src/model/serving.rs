//! Gives a model the tokenizer, the chat template and the tokens that its job names, so that the
//! saved model is served as it was trained.

use std::collections::BTreeSet;
use std::path::Path;

use super::error::{ModelError, unfit};
use super::source::Source;
use super::vocabulary::Vocabulary;
use super::{Model, peft};
use crate::data::{self, Codec};
use crate::signature::Language;

impl Model {
    /// Has the model served as it is trained: with the tokenizer and the template that `data`
    /// names, with `model.new_tokens`, and stopping where its texts end. An adapter to start `from`
    /// brings the new tokens that it was trained with.
    pub fn serve_with(
        &mut self,
        data: &data::Settings,
        from: Option<&Path>,
    ) -> Result<(), ModelError> {
        self.set_metadata(data.metadata());
        let language = self.signature().language;
        let settings = &mut self.settings;
        let (Source::Folder(model), Some(language)) = (&mut self.source, language) else {
            let advice = "add the tokens and their rows before exporting the model to ONNX";
            let refusal = unfit("`model.new_tokens` is for Hugging Face models", advice);
            return if settings.new_tokens.is_empty() { Ok(()) } else { Err(refusal) };
        };
        if let Some(name) = &data.tokenizer {
            model.set_tokenizer(&data::whole_tokenizer(name).map_err(Box::new)?)?;
        }
        if let Some(file) = &data.chat_template {
            model.set_template(file)?;
        }
        if settings.new_tokens.iter().any(String::is_empty) {
            return Err(unfit("`model.new_tokens` has an empty string", "remove it"));
        }
        let open = |new_tokens: &[String]| {
            Codec::open(data, Some(&Language { new_tokens: new_tokens.into(), ..language.clone() }))
        };
        if let Some(from) = from.filter(|_| !settings.kept.has_begun)
            && let Ok(codec) = open(&[])
        {
            let known = BTreeSet::from_iter(codec.added_tokens().into_values().map(|x| x.content));
            let mut tokens = peft::added_tokens(from)?;
            tokens.retain(|token| !known.contains(token));
            settings.new_tokens.retain(|token| !tokens.contains(token));
            settings.new_tokens.splice(..0, tokens);
        }
        let codec = match open(&settings.new_tokens) {
            Ok(codec) => codec,
            // Columns of token ids need no tokenizer, and text fails where it is read.
            Err(_) if settings.new_tokens.is_empty() => return Ok(()),
            Err(error) => return Err(Box::new(error).into()),
        };
        self.vocabulary = Vocabulary::give(model, &codec, &settings.new_tokens)?;
        self.shapes.extend(model.weight_shapes());
        self.shapes.retain(|name, _| self.ties.owner(name) == name);
        Ok(())
    }
}
