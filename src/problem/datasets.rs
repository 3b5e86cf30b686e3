//! Opens a job's data, in rows of a length that its model takes.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use super::error::{ProblemError, unfit};
use super::probe::Probe;
use crate::data::{
    self, Codec, Corpus, Dataset, Evaluation, Files, Labelled, Needs, Opened, Overlap, Split,
    listed_files,
};
use crate::names::listed;
use crate::objective::{self, Kind, Target};
use crate::signature::Language;

/// The most tokens in a row: far more than any model takes, but few enough to fit in memory.
const LONGEST_ROW: usize = 1 << 24;

/// The length of the rows that show what a model makes of text.
const TRIAL_LENGTH: usize = 8;

/// A job's data, and what reading it has settled.
pub struct Datasets {
    pub training: Dataset,
    pub evaluation: Option<Dataset>,
    /// `[data]`, with all that it left to be worked out filled in.
    pub settings: data::Settings,
    /// `loss.target`, or else the column that a reader took for the target.
    pub target: Option<String>,
}

/// Reads a job's files for one model and loss. The first files that it reads settle what the job
/// left open, such as the classes and the rows' length, and later files must agree.
struct DataReader<'a> {
    settings: data::Settings,
    needs: Needs<'a>,
    loss_kind: Option<Kind>,
    probe: &'a Probe<'a>,
    /// A model with no `language` does not state its limit: it has a fixed length, or else it is
    /// tried on some rows.
    language: Option<&'a Language>,
}

/// The kind of data that a set of files is read as.
#[derive(Clone, Copy, PartialEq)]
enum DataKind {
    Memory,
    Arrays,
    Images,
    Table,
    Labelled,
    Text,
}

/// Opens the training and the evaluation data. `seed` picks the rows that a share holds out.
pub fn open(
    settings: &data::Settings,
    loss: &objective::Settings,
    probe: &Probe,
    seed: u64,
) -> Result<Datasets, ProblemError> {
    let mut settings = settings.clone();
    let separation = settings.separate_files()?;
    let sets = Vec::from_iter(settings.files().cloned());
    let has_own_loss = loss.kind.map_or(probe.output == "loss", |kind| kind == Kind::Output);
    let mut reader = DataReader {
        settings,
        needs: Needs::new(&probe.signature, loss.target.clone(), has_own_loss),
        loss_kind: loss.kind,
        probe,
        language: probe.signature.language.as_ref(),
    };
    let mut datasets = reader.read(&sets)?.into_iter();
    let training = datasets.next().expect("every job has training data");
    let evaluation = datasets.next();
    reader.confirm_target(&training)?;
    let DataReader { settings, needs, .. } = reader;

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
    Ok(Datasets { training, evaluation, settings, target: needs.target })
}

/// Names what lies in the folders of the data's `files`, and is in none of the job's `sets`.
fn noting_skipped(data: Dataset, files: &Files, sets: &[Files]) -> Dataset {
    match &files.skipped(sets)[..] {
        [] => data,
        skipped => data.noting(format!("not read: {}", listed_files(skipped))),
    }
}

impl DataReader<'_> {
    /// One dataset for each set of files.
    fn read(&mut self, sets: &[Files]) -> Result<Vec<Dataset>, ProblemError> {
        let kinds = Vec::from_iter(sets.iter().map(|files| self.kind_of(files)));
        check_keys(&self.settings, &kinds)?;
        check_values(&self.settings, self.language)?;
        let texts = sets.iter().zip(&kinds).filter(|(_, kind)| **kind == DataKind::Text);
        let texts = Vec::from_iter(texts.map(|(files, _)| files));
        let mut corpora = self.tokenise(&texts)?.into_iter();

        let datasets = sets.iter().zip(kinds).map(|(files, kind)| match kind {
            DataKind::Text => {
                let length = self.settings.sequence_length.expect("text has been given a length");
                corpora.next().expect("each text has a corpus").rows(length.get())
            }
            DataKind::Labelled => {
                let opened = Labelled::read(files, &self.settings, &mut self.needs)?;
                let labelled = self.settle(opened);
                let blank = |length| self.needs.blank(&files[0], length);
                let length = self.row_length(labelled.wanted_length(), blank);
                self.settings.sequence_length = NonZeroUsize::new(length);
                labelled.rows(length, self.settings.too_long)
            }
            DataKind::Memory => {
                Dataset::of_arrays(&files[0], self.settings.arrays.clone().unwrap_or_default())
            }
            _ => Dataset::read(files, &self.settings, &mut self.needs).map(|x| self.settle(x)),
        });
        Ok(datasets.collect::<Result<_, _>>()?)
    }

    /// Keeps what reading some files has inferred, so that later files must agree with it.
    fn settle<T>(&mut self, Opened { data, inferred }: Opened<T>) -> T {
        self.settings = self.settings.with_inferred(inferred);
        data
    }

    fn kind_of(&self, files: &Files) -> DataKind {
        let settings = &self.settings;
        let may_be_table = files.hold_rows() && self.language.is_none();
        match settings.tokenizer {
            _ if settings.arrays.is_some() && *files == settings.train => DataKind::Memory,
            _ if files.hold_arrays() => DataKind::Arrays,
            _ if files.hold_images() => DataKind::Images,
            None if may_be_table => DataKind::Table,
            Some(_) if may_be_table && self.judges_whole_texts(files) => DataKind::Labelled,
            _ => DataKind::Text,
        }
    }

    /// Refuses a target that was chosen for a classifier, if the model and the loss do not
    /// classify.
    fn confirm_target(&mut self, training: &Dataset) -> Result<(), ProblemError> {
        let Some(doubt) = self.needs.unless_classifier.take() else { return Ok(()) };
        let is_classifier = match self.loss_kind.and_then(Kind::target) {
            Some(Target::Classes | Target::Probabilities) => true,
            Some(Target::Numbers) => false,
            // A model that does not take the data is refused later, with the reason.
            _ => self
                .probe
                .output_shape(training)
                .is_none_or(|shape| matches!(shape[..], [_, outputs] if outputs > 1)),
        };
        if is_classifier { Ok(()) } else { Err(doubt.into()) }
    }

    /// Whether the model has one answer for a text, where a language model has one for each token.
    fn judges_whole_texts(&self, files: &Files) -> bool {
        if self.loss_kind == Some(Kind::CausalLm) || self.needs.label_rank().is_some_and(|x| x != 1)
        {
            return false;
        }
        if self.needs.target.as_deref().is_some_and(|x| !["labels", "input_ids"].contains(&x)) {
            return true;
        }
        let length = self.probe.signature.fixed_length().unwrap_or(TRIAL_LENGTH);
        let blank = self.needs.blank(&files[0], length);
        match self.probe.output_shape(&blank).map(|output| output.len()) {
            Some(1 | 2) => true,
            Some(0) => self.needs.label_rank().is_some(),
            Some(_) => false,
            None => Labelled::is_likely(files, &self.settings, &self.needs),
        }
    }

    /// Tokenises the `texts`, and settles the length of their rows and the other defaults of text.
    fn tokenise(&mut self, texts: &[&Files]) -> Result<Vec<Corpus>, ProblemError> {
        let settings = &self.settings;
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
        let length = self.row_length(wanted, |length| first.blank(length));
        let settings = &mut self.settings;
        settings.sequence_length = NonZeroUsize::new(length);
        if self.language.is_some() && !first.is_stream() {
            settings.pack.get_or_insert(true);
        }
        if corpora.iter().any(Corpus::has_prompts) {
            settings.date = codec.and_then(|codec| codec.date()).or(settings.date.take());
        }
        Ok(corpora)
    }

    /// The length of a row of text: the job's, or the model's fixed one, or else the nearest to
    /// `wanted` at which the model takes `blank` rows.
    fn row_length(&self, wanted: usize, blank: impl Fn(usize) -> Dataset) -> usize {
        let usual = || match self.language {
            Some(language) => wanted.min(language.position_limit),
            None => {
                longest_taken(wanted, |length| self.probe.output_shape(&blank(length)).is_some())
            }
        };
        let length =
            self.settings.sequence_length.map(usize::from).or(self.probe.signature.fixed_length());
        length.unwrap_or_else(usual).max(1)
    }
}

/// Refuses the keys that these kinds of data would ignore.
fn check_keys(settings: &data::Settings, kinds: &[DataKind]) -> Result<(), ProblemError> {
    use DataKind::{Arrays, Images, Labelled, Table, Text};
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
    let is_idle = |users: &[DataKind]| !kinds.iter().any(|kind| users.contains(kind));
    let Some((key, .., user)) = keys.iter().find(|(_, is_set, users, _)| *is_set && is_idle(users))
    else {
        return Ok(());
    };
    let file = settings.train[0].display();
    Err(match kinds[0] {
        Labelled => {
            unfit(format!("`data.{key}` has no use for the labelled text in {file}"), "remove it")
        }
        kind => unfit(
            format!("`data.{key}` is for {user}, which {file} is not"),
            match kind {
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
