mod cache;
mod chats;
mod files;
mod rows;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use miette::Diagnostic;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::{Codec, Corpus};
use crate::data::{DataError, Dataset, Settings};
use crate::objective::IGNORED;
use crate::signature::Language;

const BOS: i64 = 0;
const EOS: i64 = 1;

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}\
    {{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";

/// A model's tokenizer files, some data and a cache, in a temporary folder.
struct Fixture {
    folder: TempDir,
    language: Option<Language>,
}

impl Fixture {
    /// The tokenizer has a token for each byte, and one for a space with a `y` after it. It adds a
    /// BOS, and its file asks for truncation and padding.
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().canonicalize().unwrap();
        let language = Some(Language {
            folder: path,
            position_limit: 512,
            end_tokens: Vec::new(),
            new_tokens: Vec::new(),
        });
        let fixture = Self { folder, language };

        let special = ["<s>", "</s>", "<|end|>"];
        let mut bytes = Vec::from_iter(ByteLevel::alphabet().into_iter().map(String::from));
        bytes.sort();
        let words = special.map(String::from).into_iter().chain(bytes).chain(["Ġy".into()]);
        let vocab: Value = words.zip(0..).map(|(word, id)| (word, json!(id))).collect();
        let added = special.map(|token| {
            json!({"id": vocab[token], "content": token, "special": true, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        });
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
        let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let start = json!({"type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}});
        let tokenizer = json!({
            "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
            "padding": {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0,
                        "pad_type_id": 0, "pad_token": "<s>"},
            "added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes,
            "post_processor": {"type": "Sequence", "processors": [bytes, start]},
            "model": {"type": "BPE", "vocab": vocab, "merges": ["Ġ y"]},
        });
        fixture.write("tokenizer.json", tokenizer.to_string());
        fixture.configure(json!(TEMPLATE));
        fixture
    }

    fn for_onnx() -> Self {
        Self { language: None, ..Self::new() }
    }

    fn configure(&self, template: Value) {
        let config = json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template});
        self.write("tokenizer_config.json", config.to_string());
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    /// The file system's own clock may not tick between two writes of a test.
    fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let mut file = fs::File::create(self.path(name)).unwrap();
        file.write_all(content.as_ref()).unwrap();
        file.set_modified(SystemTime::now()).unwrap();
    }

    fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
    }

    /// `more` is further lines of `[data]`.
    fn settings(&self, files: &str, more: &str) -> Settings {
        let table = format!("train = '{files}'\ntokenizer = '.'\ncache = 'cache'\n{more}");
        toml::from_str::<Settings>(&table).unwrap().resolve(self.folder.path()).unwrap()
    }

    fn codec(&self, more: &str) -> Codec {
        Codec::open(&self.settings("tokenizer.json", more), self.language.as_ref()).unwrap()
    }

    fn corpus(&self, files: &str, more: &str) -> Result<Corpus, DataError> {
        let (settings, language) = (self.settings(files, more), self.language.as_ref());
        Corpus::open(&settings.train, &settings, Some(&Codec::open(&settings, language)?), language)
    }

    fn rows(&self, files: &str, more: &str, length: usize) -> Result<Dataset, DataError> {
        self.corpus(files, more)?.rows(length)
    }

    /// Each document as text, with its targets in ⟦ ⟧.
    #[track_caller]
    fn documents(&self, files: &str, more: &str) -> Vec<String> {
        self.shown(&self.rows(files, &format!("pack = false\n{more}"), 512).unwrap())
    }

    /// Each row as text, less its padding, with its targets in ⟦ ⟧.
    fn shown(&self, data: &Dataset) -> Vec<String> {
        let codec = self.codec("");
        let show = |row: usize| {
            let tokens =
                column(data, "input_ids", row).into_iter().zip(column(data, "labels", row));
            let tokens = Vec::from_iter(tokens.take(data.real_tokens(&[row]).unwrap()));
            let runs = tokens.chunk_by(|a, b| (a.1 == IGNORED) == (b.1 == IGNORED)).map(|run| {
                let text = codec.decode(&Vec::from_iter(run.iter().map(|&(id, _)| id as u32)));
                if run[0].1 == IGNORED { text } else { format!("⟦{text}⟧") }
            });
            runs.collect()
        };
        (0..data.rows()).map(show).collect()
    }

    /// The error and its help must hold all of `words`.
    #[track_caller]
    fn assert_refused<T>(&self, result: Result<T, DataError>, words: &[&str]) {
        let error = result.err().unwrap_or_else(|| panic!("no error says {words:?}"));
        let message = format!("{error}\n{}", error.help().unwrap());
        assert!(words.iter().all(|word| message.contains(word)), "{words:?}: {message}");
    }
}

fn column(data: &Dataset, name: &str, row: usize) -> Vec<i64> {
    data.gather(name, &[row], None).unwrap().to_scalars().iter().map(|x| x.as_i64()).collect()
}

/// A conversation in which the user and the assistant take turns.
fn chat(turns: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages =
        roles.zip(turns).map(|(role, content)| json!({"role": role, "content": content}));
    json!({"messages": Vec::from_iter(messages)})
}

/// Rows of `text` with these `lengths` in tokens, counting their BOS and EOS.
fn texts(lengths: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Value> {
    lengths.into_iter().map(|length| json!({"text": "a".repeat(length - 2)}))
}
