//! The data that a run's weights have been trained on, by the run itself and by its ancestors, so
//! that a run which starts from those weights does not evaluate on it.
//!
//! An ancestor is a run that `--from`, `--weights-from`, `model.path` or `lora.from` leads to.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use std::{fs, io};

use miette::{IntoDiagnostic, Result, WrapErr, bail};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::resolved::ResolvedJob;
use super::settings::Job;
use super::source::JobSource;
use crate::data::{Dataset, Overlap, RowSample, SharedRows};
use crate::model::OutputSettings;
use crate::run::RunFolder;
use crate::runtime::{Fingerprints, Saved};

/// Each set of data that some weights may have been trained on.
#[derive(Default, Serialize, Deserialize)]
pub struct Lineage {
    trainings: Vec<TrainingData>,
}

/// The training data of one job.
#[derive(PartialEq, Serialize, Deserialize)]
struct TrainingData {
    rows: RowSample,
    /// False if the data was gone or changed by the time that `rows` was worked out.
    has_true_rows: bool,
    /// Hashes of all the data's content and of each file's identity. They recognise data whose
    /// rows cannot be compared, as under another chat template.
    sources: BTreeSet<u64>,
    held_out: Option<HeldOutShare>,
}

/// How a share of the training data was drawn.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct HeldOutShare {
    /// In billionths, since JSON may not give a float back exactly.
    size: u64,
    seed: u64,
    /// A hash of the data, and of the settings that cut it into rows.
    population: u64,
}

impl Lineage {
    /// What the run in `folder` has recorded. troupe 0.1.0 recorded nothing, so the
    /// data of such a run's job is opened again, for the model of the `descendant` job.
    pub fn of_run(folder: &RunFolder, descendant: &Job) -> Result<Self> {
        let mut lineage = Self::default();
        let mut pending = vec![folder.clone()];
        let mut visited = BTreeSet::new();
        while let Some(run) = pending.pop() {
            if !visited.insert(run.path().canonicalize().ok()) {
                continue;
            }
            if let Some(recorded) = Self::recorded_in(&run)? {
                lineage.merge(recorded);
            } else if let Ok(job) = Job::of_run(&run) {
                lineage.trainings.extend(TrainingData::of_stored_job(&run, &job, descendant));
                pending.extend(job.parent_runs());
            }
        }
        Ok(lineage)
    }

    fn recorded_in(folder: &RunFolder) -> Result<Option<Self>> {
        let path = folder.lineage();
        let recorded = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json.and_then(|json| Ok(serde_json::from_slice(&json)?)),
        };
        recorded.into_diagnostic().wrap_err_with(|| format!("cannot read {}", path.display()))
    }

    /// Adds the data that `job` trains on.
    pub fn add_data_of(&mut self, job: &ResolvedJob) -> Result<()> {
        let rows = job.problem().training.sample()?;
        self.merge(Self { trainings: vec![TrainingData::new(job, job.fingerprints()?, rows)] });
        Ok(())
    }

    pub fn merge(&mut self, other: Self) {
        for training in other.trainings {
            if !self.trainings.contains(&training) {
                self.trainings.push(training);
            }
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is plain data")
    }

    /// Fails if the job would evaluate on data of this lineage, which is that of `run`, and has not
    /// asked for that. Returns how many rows it shares all the same, as duplicates by chance.
    pub fn require_unseen_evaluation(&self, job: &ResolvedJob, run: &RunFolder) -> Result<usize> {
        let evaluation = job.problem().evaluation.as_ref();
        let Some(evaluation) = evaluation.filter(|_| !job.data.asks_for_overlap()) else {
            return Ok(0);
        };
        let fingerprints = job.fingerprints()?;
        let rows = evaluation.sample()?;
        let files = job.data.files().last().expect("every job has data");
        let sources = sources(files, content_of(fingerprints, "data.eval"));
        let share = HeldOutShare::of(job, fingerprints);
        let mut duplicates = 0;
        for training in &self.trainings {
            let alike = training.held_out.zip(share).filter(|(old, new)| old.includes(new));
            if alike.is_some_and(|(old, new)| old.population == new.population) {
                continue;
            }
            let SharedRows { shared, compared } = rows.shared_with(&training.rows);
            let may_be_held_out = alike.is_some() && training.has_true_rows;
            let shares_a_source = !sources.is_disjoint(&training.sources);
            let by_chance =
                if shares_a_source { 0 } else { chance_duplicates(evaluation, compared) };
            let what = if shared > by_chance {
                let noun = if evaluation.is_text() { "documents" } else { "rows" };
                format!("{shared} of the {compared} {noun} compared")
            } else if shares_a_source && !may_be_held_out {
                "a file, and not only the rows that were held out of it".into()
            } else {
                duplicates = duplicates.max(shared);
                continue;
            };
            bail!(
                help = "keep that run's `data.train`, `data.eval` and `train.holdout_seed`, or name \
                        data that it never read in `data.eval`; `--accept-changes` or \
                        `data.overlap = \"keep\"` evaluates on these rows anyway",
                "`data.eval` has data that {} or a run before it was trained on: {what}",
                run.path().display()
            )
        }
        Ok(duplicates)
    }
}

impl TrainingData {
    fn new(job: &Job, fingerprints: &Fingerprints, rows: RowSample) -> Self {
        Self {
            rows,
            has_true_rows: true,
            sources: sources(&job.data.train, content_of(fingerprints, "data.train")),
            held_out: HeldOutShare::of(job, fingerprints),
        }
    }

    fn of_stored_job(folder: &RunFolder, job: &Job, descendant: &Job) -> Option<Self> {
        let reopen = || -> Result<(RowSample, Fingerprints)> {
            let mut job = JobSource::file(folder.job()).load()?;
            // The run's own base model may be gone, or take a download, and reads data as this does.
            job.model = descendant.model.clone();
            job.model.quantize = None;
            job.lora = None;
            job.output = OutputSettings::default();
            let job = job.resolve()?;
            Ok((job.problem().training.sample()?, job.fingerprints()?.clone()))
        };
        let (rows, found) = reopen().ok().unzip();
        let saved = folder.open(None).and_then(|checkpoint| checkpoint.state::<Saved>()).ok();
        let trained = saved.map(|saved| saved.fingerprints).or(found.clone())?;
        let has_true_rows = found
            .is_some_and(|found| found.data.get("data.train") == trained.data.get("data.train"));
        Some(Self { has_true_rows, ..Self::new(job, &trained, rows.unwrap_or_default()) })
    }
}

impl HeldOutShare {
    fn of(job: &Job, fingerprints: &Fingerprints) -> Option<Self> {
        let data = &job.data;
        let share = job.held_out_share()?;
        let content = content_of(fingerprints, "data.train");
        let is_of_rows = data.overlap == Some(Overlap::Keep);
        Some(Self {
            size: (share * 1e9) as u64,
            seed: job.train.seed_for_holdout(),
            population: hash(&(
                content,
                is_of_rows,
                data.sequence_length,
                data.pack,
                data.too_long,
            )),
        })
    }

    /// Of one population and under one seed, a smaller share is a part of a larger one.
    fn includes(&self, other: &Self) -> bool {
        self.seed == other.seed && other.size <= self.size
    }
}

/// How many of the `compared` rows of `evaluation` may equal training rows by chance. Short rows of
/// numbers do so far more often than documents or images.
fn chance_duplicates(evaluation: &Dataset, compared: usize) -> usize {
    match evaluation.is_text() || evaluation.is_decoded() {
        true => compared / 100,
        false => (compared / 20).max((compared / 5).min(3)),
    }
}

/// The hash of all the data under `key`, without what a fingerprint adds for a share of its rows.
fn content_of<'a>(fingerprints: &'a Fingerprints, key: &str) -> Option<&'a str> {
    fingerprints.data.get(key)?.split('/').next()
}

fn sources(files: &[PathBuf], content: Option<&str>) -> BTreeSet<u64> {
    let files = files.iter().filter_map(|file| identity(file));
    files.chain(content.map(|content| hash(&content))).collect()
}

/// A hash that changes when the file is rewritten.
fn identity(file: &Path) -> Option<u64> {
    let metadata = file.metadata().ok().filter(fs::Metadata::is_file)?;
    let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(hash(&(file.to_str(), metadata.len(), modified)))
}

/// Run folders hold these hashes, so they must be the same in every version.
fn hash(value: &impl Serialize) -> u64 {
    xxh3_64(&serde_json::to_vec(value).expect("it is plain data"))
}
