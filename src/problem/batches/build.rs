//! Rows to micro-batches: the values of all a graph's inputs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ndarray::{ArrayD, arr0};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::data::{AugmentationSeed, DataError, Dataset};
use crate::graph::{Array, FIRST_ROW, Graph, KEY, Mode, evaluate};
use crate::objective::REAL_ROWS;
use crate::problem::inputs::InputBinding;
use crate::tensor::{Shape, Stored, Tensor};

type Result<T> = std::result::Result<T, DataError>;

pub struct Batch {
    /// The inputs of each, by name. Every stage takes those that it reads.
    pub micro_batches: Vec<BTreeMap<String, Stored>>,
    /// The number of the length that its rows are padded to: 0 for the longest.
    pub length: usize,
}

impl From<Vec<BTreeMap<String, Stored>>> for Batch {
    fn from(micro_batches: Vec<BTreeMap<String, Stored>>) -> Self {
        Self { micro_batches, length: 0 }
    }
}

/// Makes the micro-batches of one step.
#[derive(Clone, Copy)]
pub struct BatchBuilder<'a> {
    pub data: &'a Dataset,
    pub binding: &'a InputBinding,
    /// The rows in a micro-batch.
    pub size: usize,
    pub key: i64,
    /// Only training sees images cropped and flipped at random.
    pub mode: Mode,
}

/// What dropout and random crops draw from. Resumed runs rely on it being the same in every version.
pub fn key(seed: u64, step: u64) -> i64 {
    xxh3_64_with_seed(&step.to_le_bytes(), seed) as i64
}

/// The counts that a model's own loss divides by, as a graph of one micro-batch's parts of them. The
/// lock only lets threads share a graph.
#[derive(Clone)]
pub struct CountGraph(Arc<Mutex<Graph>>);

/// The values of [`CountGraph`], by the names of the inputs that take them.
#[derive(Clone, Default, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct BatchCounts(BTreeMap<String, (Shape, Vec<f32>)>);

impl BatchCounts {
    fn get(&self, name: &str) -> Option<Tensor> {
        let (shape, values) = self.0.get(name)?.clone();
        Some(Tensor::F32(ArrayD::from_shape_vec(shape, values).expect("the sizes agree")))
    }
}

impl CountGraph {
    /// Takes these outputs out of `graph`.
    pub fn take<'a>(graph: &Graph, names: impl Iterator<Item = &'a str>) -> Self {
        let (counts, names) = (graph.clone(), Vec::from_iter(names));
        for name in graph.outputs().into_keys() {
            if names.contains(&&*name) { graph } else { &counts }.take_output(&name);
        }
        Self(Arc::new(Mutex::new(counts.rewrite(|_| None))))
    }

    /// For a batch of `batch_rows` that are the average of `rows`.
    pub fn tally(
        &self,
        builder: BatchBuilder,
        rows: &[usize],
        batch_rows: usize,
    ) -> Result<BatchCounts> {
        let graph = self.0.lock().expect("no reader panics");
        let mut sums = BTreeMap::<_, ArrayD<f64>>::new();
        for (index, part) in rows.chunks(builder.size).enumerate() {
            for (name, count) in
                builder.evaluate(&graph, part, index * builder.size, &BatchCounts::default())?
            {
                let sum = sums.entry(name).or_insert_with(|| ArrayD::zeros(count.shape()));
                *sum += &count.mapv(|x| x.as_f64());
            }
        }
        let share = batch_rows as f64 / rows.len() as f64;
        let scaled = |sum: ArrayD<f64>| {
            (sum.shape().into(), sum.iter().map(|x| (x * share) as f32).collect())
        };
        Ok(BatchCounts(sums.into_iter().map(|(name, sum)| (name, scaled(sum))).collect()))
    }
}

impl BatchBuilder<'_> {
    /// It leaves an input out of a micro-batch unless `is_read` holds for their number and name.
    pub fn batch(
        self,
        rows: &[usize],
        tally: &BatchCounts,
        is_read: impl Fn(usize, &str) -> bool + Sync,
    ) -> Result<Batch> {
        let columns = self.binding.0.keys().chain(tally.0.keys()).map(String::as_str);
        let names = columns.chain([KEY, FIRST_ROW, REAL_ROWS]);
        let micro_batch = |(index, rows): (usize, &[usize])| {
            let input = |name: &str| {
                let encode =
                    || self.input(name, rows, index * self.size, tally).map(|x| Stored::encode(&x));
                Ok((name.to_owned(), self.copied(name, rows)?.map_or_else(encode, Ok)?))
            };
            names.clone().filter(|name| is_read(index, name)).map(input).collect()
        };
        let batch: Vec<_> = match self.data.is_decoded() {
            true => rows.par_chunks(self.size).enumerate().map(micro_batch).collect(),
            false => rows.chunks(self.size).enumerate().map(micro_batch).collect(),
        };
        batch.into_iter().collect::<Result<Vec<_>>>().map(Batch::from)
    }

    /// The outputs of a graph that reads no weight, for one micro-batch.
    pub fn evaluate(
        self,
        graph: &Graph,
        rows: &[usize],
        first_row: usize,
        tally: &BatchCounts,
    ) -> Result<BTreeMap<String, Array>> {
        let input = |name: String| {
            let values = self.input(&name, rows, first_row, tally)?;
            Ok((name, values.to_scalars()))
        };
        let leaves = graph.live().into_iter().filter_map(|x| x.leaf());
        Ok(evaluate(graph, &leaves.map(|x| input(x.name.to_string())).collect::<Result<_>>()?))
    }

    /// An input that needs no decoding, for a full micro-batch.
    fn copied(self, name: &str, rows: &[usize]) -> Result<Option<Stored>> {
        match self.binding.0.get(name) {
            Some(source) if source.dtype.is_float() && rows.len() == self.size => {
                self.data.copy_floats(&source.column, rows)
            }
            _ => Ok(None),
        }
    }

    /// One input, for a micro-batch of `rows` that follows `first_row` others in its batch. A short
    /// one is filled with repeats, which the loss leaves out: unlike zeros, they are valid input.
    fn input(
        self,
        name: &str,
        rows: &[usize],
        first_row: usize,
        tally: &BatchCounts,
    ) -> Result<Tensor> {
        if let Some(count) = tally.get(name) {
            return Ok(count);
        }
        let number = match name {
            KEY => self.key,
            FIRST_ROW => first_row as i64,
            REAL_ROWS => rows.len() as i64,
            _ => {
                let filled: Vec<_> = rows.iter().copied().cycle().take(self.size).collect();
                let chance = AugmentationSeed { key: self.key as u64, first_row };
                let chance = (self.mode == Mode::Training).then_some(chance);
                return self.binding.0[name].gather(self.data, &filled, chance);
            }
        };
        Ok(Tensor::I64(arr0(number).into_dyn()))
    }
}

#[derive(Clone, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct BatchSpec {
    pub mode: Mode,
    pub(crate) key: i64,
    /// The number of the length that its rows are padded to.
    pub(crate) length: usize,
    pub(crate) rows: Vec<usize>,
    pub(crate) tally: BatchCounts,
}
