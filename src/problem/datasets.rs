//! Opens a job's data, in rows of a length that its model takes.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use super::error::{ProblemError, unfit};
use crate::data::{
    self, Codec, Corpus, Dataset, Evaluation, Files, Labelled, Needs, Overlap, Split, listed_files,
};
use crate::names::listed;
use crate::objective::Kind;
use crate::signature::Language;
use crate::tensor::Shape;

/// Far past any model's, but short of a row that would not fit in memory.
const LONGEST_ROW: usize = 1 << 24;

/// The length of the rows that show what a model makes of text.
const TRIAL_LENGTH: usize = 8;

/// What is known of the model and the loss before there is any data.
pub struct Consumer<'a> {
    pub needs: Needs<'a>,
    pub kind: Option<Kind>,
    /// A model with no `language` does not state its limit: it has a `fixed_length`, or else it is
    /// tried on some rows.
    pub language: Option<&'a Language>,
    pub fixed_length: Option<usize>,
    /// The output's shape for a row or two, if the model takes this data.
    pub output_for: &'a dyn Fn(&Dataset) -> Option<Shape>,
}

/// What some files are taken for.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    Memory,
    Arrays,
    Images,
    Table,
    Labelled,
    Text,
}

/// The training and the evaluation data. Fills in what `settings` and the consumer's needs leave to
/// be worked out. `seed` picks the rows that a share holds out.
pub fn open(
    settings: &mut data::Settings,
    consumer: &mut Consumer,
    seed: u64,
) -> Result<(Dataset, Option<Dataset>), ProblemError> {
    let separation = settings.separate_files()?;
    let sets = Vec::from_iter(settings.files().cloned());
    let readings = Vec::from_iter(sets.iter().map(|files| consumer.reading(files, settings)));
    check_keys(settings, &readings)?;
    check_values(settings, consumer.language)?;
    let texts = sets.iter().zip(&readings).filter(|(_, reading)| **reading == Reading::Text);
    let texts = Vec::from_iter(texts.map(|(files, _)| files));
    let mut corpora = consumer.tokenise(&texts, settings)?.into_iter();

    let mut datasets = sets.iter().zip(readings).map(|(files, reading)| match reading {
        Reading::Text => {
            let length = settings.sequence_length.expect("text has been given a length");
            corpora.next().expect("each text has a corpus").rows(length.get())
        }
        Reading::Labelled => {
            let labelled = Labelled::read(files, settings, &mut consumer.needs)?;
            let blank = |length| consumer.needs.blank(&files[0], length);
            let length = consumer.length(settings, labelled.wanted_length(), blank);
            labelled.rows(length, settings.too_long)
        }
        Reading::Memory => {
            Dataset::of_arrays(&files[0], settings.arrays.clone().unwrap_or_default())
        }
        _ => Dataset::read(files, settings, &mut consumer.needs),
    });
    let training = datasets.next().expect("every job has training data")?;
    let evaluation = datasets.next().transpose()?;
    consumer.confirm_target(&training)?;

    let (mut training, mut evaluation) = match (&settings.eval, evaluation) {
        (&Some(Evaluation::Share(share)), _) => {
            let Split { training, evaluation } =
                training.mixed_as(&sets[0])?.split(share, seed, separation.overlap)?;
            (training, Some(evaluation))
        }
        (_, Some(evaluation)) => {
            // A program's only row just shows the shapes of the batches that it will bring.
            let is_sample = settings.arrays.is_some() && training.rows() == 1;
            let overlap = if is_sample { Overlap::Keep } else { separation.overlap };
            (training.without(&evaluation, overlap)?.mixed_as(&sets[0])?, Some(evaluation))
        }
        (_, None) => (training.mixed_as(&sets[0])?, None),
    };
    if !separation.held_out.is_empty() {
        let files = listed_files(&separation.held_out);
        training = training.noting(format!("left to `data.eval`: {files}"));
    }
    training = noting_skipped(training, &sets[0], &sets);
    if let Some(files) = sets.get(1) {
        evaluation = evaluation.map(|data| noting_skipped(data, files, &sets));
    }
    Ok((training, evaluation))
}

/// Names what lies in the folders of the data's `files`, and is in none of the job's `sets`.
fn noting_skipped(data: Dataset, files: &Files, sets: &[Files]) -> Dataset {
    match &files.skipped(sets)[..] {
        [] => data,
        skipped => data.noting(format!("not read: {}", listed_files(skipped))),
    }
}

impl Consumer<'_> {
    fn reading(&self, files: &Files, settings: &data::Settings) -> Reading {
        let may_be_table = files.hold_rows() && self.language.is_none();
        match settings.tokenizer {
            _ if settings.arrays.is_some() && *files == settings.train => Reading::Memory,
            _ if files.hold_arrays() => Reading::Arrays,
            _ if files.hold_images() => Reading::Images,
            None if may_be_table => Reading::Table,
            Some(_) if may_be_table && self.judges_whole_texts(files, settings) => {
                Reading::Labelled
            }
            _ => Reading::Text,
        }
    }

    /// Refuses a target that was chosen for a classifier, if the model and the loss are none.
    fn confirm_target(&mut self, training: &Dataset) -> Result<(), ProblemError> {
        let Some(doubt) = self.needs.unless_classifier.take() else { return Ok(()) };
        let is_classifier = match self.kind {
            Some(Kind::CrossEntropy | Kind::BceWithLogits) => true,
            Some(Kind::Mse) => false,
            // A model that does not take the data is refused later, with the reason.
            _ => (self.output_for)(training)
                .is_none_or(|shape| matches!(shape[..], [_, outputs] if outputs > 1)),
        };
        if is_classifier { Ok(()) } else { Err(doubt.into()) }
    }

    /// Whether the model has one answer for a text, where a language model has one for each token.
    fn judges_whole_texts(&self, files: &Files, settings: &data::Settings) -> bool {
        if self.kind == Some(Kind::CausalLm) || self.needs.label_rank().is_some_and(|x| x != 1) {
            return false;
        }
        if self.needs.target.as_deref().is_some_and(|x| !["labels", "input_ids"].contains(&x)) {
            return true;
        }
        let blank = self.needs.blank(&files[0], self.fixed_length.unwrap_or(TRIAL_LENGTH));
        match (self.output_for)(&blank).map(|output| output.len()) {
            Some(1 | 2) => true,
            Some(0) => self.needs.label_rank().is_some(),
            Some(_) => false,
            None => Labelled::is_likely(files, settings, &self.needs),
        }
    }

    /// Also settles the length of their rows, and the other defaults of text.
    fn tokenise(
        &self,
        texts: &[&Files],
        settings: &mut data::Settings,
    ) -> Result<Vec<Corpus>, ProblemError> {
        let needs_codec = texts.iter().any(|files| files.need_tokenizer());
        let codec = needs_codec.then(|| Codec::open(settings, self.language)).transpose()?;
        let open = |files: &&Files| Corpus::open(files, settings, codec.as_ref(), self.language);
        let corpora = texts.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let Some(first) = corpora.first() else { return Ok(corpora) };
        Corpus::require_columns(&corpora, settings)?;

        if settings.too_long.is_some() && corpora.iter().all(Corpus::is_stream) {
            return Err(unfit(
                "`data.too_long` has no use for text that is cut into windows",
                "remove it",
            ));
        }
        let documents = corpora.iter().filter(|corpus| !corpus.is_stream());
        let wanted = documents.map(Corpus::wanted_length).fold(first.wanted_length(), usize::max);
        self.length(settings, wanted, |length| first.blank(length));
        if self.language.is_some() && !first.is_stream() {
            settings.pack.get_or_insert(true);
        }
        if corpora.iter().any(Corpus::has_prompts) {
            settings.date = codec.and_then(|codec| codec.date()).or(settings.date.take());
        }
        Ok(corpora)
    }

    /// The job's, or the model's, or else the nearest to `wanted` at which it takes `blank` rows.
    fn length(
        &self,
        settings: &mut data::Settings,
        wanted: usize,
        blank: impl Fn(usize) -> Dataset,
    ) -> usize {
        let usual = || match self.language {
            Some(language) => wanted.min(language.position_limit),
            None => longest_taken(wanted, |length| (self.output_for)(&blank(length)).is_some()),
        };
        let length = settings.sequence_length.map(usize::from).or(self.fixed_length);
        let length = length.unwrap_or_else(usual).max(1);
        settings.sequence_length = NonZeroUsize::new(length);
        length
    }
}

/// Refuses the keys that these kinds of data would ignore.
fn check_keys(settings: &data::Settings, readings: &[Reading]) -> Result<(), ProblemError> {
    use Reading::{Arrays, Images, Labelled, Table, Text};
    let (text, any_text): (&[_], &[_]) = (&[Text], &[Text, Labelled]);
    let keys: [(_, _, &[_], _); 13] = [
        ("tokenizer", settings.tokenizer.is_some(), any_text, "text"),
        ("sequence_length", settings.sequence_length.is_some(), any_text, "text"),
        ("too_long", settings.too_long.is_some(), any_text, "text"),
        ("chat_template", settings.chat_template.is_some(), text, "text"),
        ("template_variables", settings.template_variables.is_some(), text, "text"),
        ("accept_dropped_answers", settings.accept_dropped_answers.is_some(), text, "text"),
        ("columns", settings.columns.is_some(), text, "a language model's text"),
        ("date", settings.date.is_some(), text, "text"),
        ("pack", settings.pack.is_some(), text, "text"),
        ("token_type", settings.token_type.is_some(), text, "text"),
        ("features", settings.features.is_some(), &[Table, Labelled], "a table"),
        (
            "classes",
            settings.classes.is_some(),
            &[Arrays, Images, Table, Labelled],
            "labelled data",
        ),
        ("image", settings.image.is_some(), &[Images], "an image folder"),
    ];
    let is_idle = |users: &[Reading]| !readings.iter().any(|reading| users.contains(reading));
    let Some((key, .., user)) = keys.iter().find(|(_, is_set, users, _)| *is_set && is_idle(users))
    else {
        return Ok(());
    };
    let file = settings.train[0].display();
    Err(match readings[0] {
        Labelled => {
            unfit(format!("`data.{key}` has no use for the labelled text in {file}"), "remove it")
        }
        reading => unfit(
            format!("`data.{key}` is for {user}, which {file} is not"),
            match reading {
                Arrays => "remove it: safetensors and NumPy columns are used as they are",
                Table => "remove it; text needs a `data.tokenizer`",
                _ => "remove it",
            },
        ),
    })
}

/// Refuses the values that this model would fail on.
fn check_values(
    settings: &data::Settings,
    language: Option<&Language>,
) -> Result<(), ProblemError> {
    for (key, names) in [("features", &settings.features), ("classes", &settings.classes)] {
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().flatten().find(|&name| !seen.insert(name)) {
            return Err(unfit(
                format!("`data.{key}` lists {} twice", listed([name])),
                "remove one",
            ));
        }
    }
    if settings.pack == Some(true) && language.is_none() {
        return Err(unfit(
            "`data.pack` is for Hugging Face models: an ONNX model's documents would see each other",
            "remove it: text is then cut into windows, and each conversation gets a row",
        ));
    }
    let limit = language.map_or(LONGEST_ROW, |language| language.position_limit.min(LONGEST_ROW));
    match settings.sequence_length.map(usize::from) {
        Some(length) if length > limit => Err(unfit(
            format!(
                "`data.sequence_length` is {length}, but the model takes at most {limit} positions"
            ),
            "lower it; `data.too_long` says what happens to longer documents",
        )),
        _ => Ok(()),
    }
}

/// The longest length up to `wanted` that a model takes.
fn longest_taken(wanted: usize, takes: impl Fn(usize) -> bool) -> usize {
    if takes(wanted) {
        return wanted;
    }
    let (mut taken, mut refused) = (2, wanted);
    while refused > taken + 1 {
        let next = taken.midpoint(refused);
        *(if takes(next) { &mut taken } else { &mut refused }) = next;
    }
    taken
}
