//! Added tokens, which a tokenizer never splits: those that a job brings, and those that end a text.

use std::collections::BTreeMap;

use tokenizers::{AddedToken, Tokenizer};

use super::Codec;

/// Gives the tokenizer those of the `tokens` that it would split. One that a template writes is a
/// special token. The others are words of an answer, which decoding must not skip.
pub(super) fn add_new_tokens(
    tokenizer: &mut Tokenizer,
    tokens: &[String],
    templates: &BTreeMap<String, String>,
) {
    for token in tokens {
        if !tokenizer.get_added_vocabulary().get_vocab().contains_key(token) {
            let is_special = templates.values().any(|source| source.contains(token));
            tokenizer.add_tokens(&[AddedToken::from(token, is_special).normalized(false)]);
        }
    }
}

impl Codec {
    /// The added tokens, by id.
    pub fn added_tokens(&self) -> BTreeMap<u32, AddedToken> {
        self.tokenizer.get_added_tokens_decoder().into_iter().collect()
    }

    /// The token that ends a document, then the one that ends the assistant's turn.
    pub fn stop_tokens(&self) -> Vec<u32> {
        self.ends.first().copied().into_iter().chain(self.turn_end()).collect()
    }

    /// The first special token that the template writes after an answer, or else the first added
    /// one. A turn that ends in ordinary text has none.
    fn turn_end(&self) -> Option<u32> {
        let ending = self.ids(self.template.as_ref()?.endings()[0]).ok()?;
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let is_marker = |id: &&u32| added.get(id).is_some_and(|x| !x.content.trim().is_empty());
        let special = ending.iter().find(|&&id| self.is_special(id));
        special.or_else(|| ending.iter().find(is_marker)).copied()
    }
}
