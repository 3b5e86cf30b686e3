//! Rows to micro-batches: the values of all a graph's inputs.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};

use ndarray::{ArrayD, arr0};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::data::{AugmentationSeed, DataError, Dataset};
use crate::graph::{Array, Graph, Mode, Port, StepInput, evaluate_ports};
use crate::problem::inputs::InputBinding;
use crate::tensor::{Shape, Stored, Tensor};

type Result<T> = std::result::Result<T, DataError>;

/// One core copies a smaller micro-batch in about a millisecond.
const WORTH_A_CORE_ELEMENTS: usize = 1 << 20;

/// The threads that make the next batch while the stages upload this one. An upload needs the global
/// pool and a few idle cores, or else it waits for the whole batch to be made.
static GATHERERS: LazyLock<ThreadPool> = LazyLock::new(|| {
    let cores = rayon::current_num_threads();
    let builder = ThreadPoolBuilder::new().thread_name(|_| "gatherer".into());
    builder.num_threads(cores - cores / 8).build().expect("threads can be started")
});

/// The inputs of one pass.
pub type MicroBatch = BTreeMap<Port, Stored>;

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

/// The value of each [`Port::BatchCount`], by its number.
#[derive(Clone, Default, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct BatchCounts(Vec<BatchCount>);

#[derive(Clone, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct BatchCount {
    shape: Shape,
    values: Vec<f32>,
}

impl CountGraph {
    /// Takes the counts out of the outputs of `graph`.
    pub fn take(graph: &Graph) -> Self {
        let counts = graph.clone();
        for port in graph.outputs().into_keys() {
            if matches!(port, Port::BatchCount(_)) { graph } else { &counts }.take_output(port);
        }
        Self(Arc::new(Mutex::new(counts.rewrite(|_| None))))
    }

    /// The counts of a batch of `batch_rows` that are the average of `rows`.
    pub fn for_batch(
        &self,
        builder: BatchBuilder,
        rows: &[usize],
        batch_rows: usize,
    ) -> Result<BatchCounts> {
        let graph = self.0.lock().expect("no reader panics");
        let mut sums = BTreeMap::<Port, ArrayD<f64>>::new();
        for (index, part) in rows.chunks(builder.size).enumerate() {
            let first_row = index * builder.size;
            for (port, count) in
                builder.evaluate(&graph, part, first_row, &BatchCounts::default())?
            {
                let sum = sums.entry(port).or_insert_with(|| ArrayD::zeros(count.shape()));
                *sum += &count.mapv(|x| x.as_f64());
            }
        }
        let share = batch_rows as f64 / rows.len() as f64;
        let scaled = |sum: ArrayD<f64>| BatchCount {
            shape: sum.shape().into(),
            values: sum.iter().map(|x| (x * share) as f32).collect(),
        };
        Ok(BatchCounts(sums.into_values().map(scaled).collect()))
    }
}

impl BatchBuilder<'_> {
    /// A micro-batch gets an input only if `is_read` holds for its number and the input's port.
    pub fn micro_batches(
        self,
        rows: &[usize],
        counts: &BatchCounts,
        is_read: impl Fn(usize, &Port) -> bool + Sync,
    ) -> Result<Vec<MicroBatch>> {
        let mut ports = Vec::from_iter(self.binding.0.keys().cloned());
        ports.extend((0..counts.0.len()).map(Port::BatchCount));
        ports.extend([StepInput::Key, StepInput::FirstRow, StepInput::RealRows].map(Port::Step));
        let micro_batch = |(index, rows): (usize, &[usize])| {
            let input = |port: &Port| {
                let values = match self.copied(port, rows, index * self.size)? {
                    Some(values) => values,
                    None => self.input(port, rows, index * self.size, counts)?.into(),
                };
                Ok((port.clone(), values))
            };
            ports.iter().filter(|port| is_read(index, port)).map(input).collect()
        };
        let row_elements = self.binding.0.values().map(|x| x.row_shape.iter().product::<usize>());
        let is_large = self.size * row_elements.sum::<usize>() >= WORTH_A_CORE_ELEMENTS;
        // Gathered first, so that of several errors it is always the earliest that is reported.
        let batch: Vec<Result<MicroBatch>> = match is_large || self.data.is_decoded() {
            true => GATHERERS
                .install(|| rows.par_chunks(self.size).enumerate().map(micro_batch).collect()),
            false => rows.chunks(self.size).enumerate().map(micro_batch).collect(),
        };
        batch.into_iter().collect()
    }

    /// The outputs of a graph that reads no weight, for one micro-batch.
    pub fn evaluate(
        self,
        graph: &Graph,
        rows: &[usize],
        first_row: usize,
        counts: &BatchCounts,
    ) -> Result<BTreeMap<Port, Array>> {
        let mut inputs = BTreeMap::new();
        for leaf in graph.live().into_iter().filter_map(|x| x.leaf()) {
            let values = self.input(&leaf.port, rows, first_row, counts)?;
            inputs.insert(leaf.port, values.to_scalars());
        }
        Ok(evaluate_ports(graph, |port| inputs[port].clone()))
    }

    fn augmentation(self, first_row: usize) -> Option<AugmentationSeed> {
        (self.mode == Mode::Training)
            .then_some(AugmentationSeed { key: self.key as u64, first_row })
    }

    /// An input that needs no conversion, for a full micro-batch.
    fn copied(self, port: &Port, rows: &[usize], first_row: usize) -> Result<Option<Stored>> {
        let Some(source) = self.binding.0.get(port).filter(|_| rows.len() == self.size) else {
            return Ok(None);
        };
        let copy = self.data.copy_stored(&source.column, rows, self.augmentation(first_row))?;
        Ok(copy
            .filter(|x| x.encoding() == source.dtype.into() && x.shape()[1..] == source.row_shape))
    }

    /// One input, for a micro-batch of `rows` that follows `first_row` others in its batch. A short
    /// one is filled with repeats, which the loss leaves out: unlike zeros, they are valid input.
    fn input(
        self,
        port: &Port,
        rows: &[usize],
        first_row: usize,
        counts: &BatchCounts,
    ) -> Result<Tensor> {
        let integer = |number: i64| Ok(Tensor::I64(arr0(number).into_dyn()));
        match *port {
            Port::Step(StepInput::Key) => integer(self.key),
            Port::Step(StepInput::FirstRow) => integer(first_row as i64),
            Port::Step(StepInput::RealRows) => integer(rows.len() as i64),
            Port::BatchCount(number) => {
                let BatchCount { shape, values } = counts.0[number].clone();
                Ok(Tensor::F32(ArrayD::from_shape_vec(shape, values).expect("the sizes agree")))
            }
            _ => {
                let filled: Vec<_> = rows.iter().copied().cycle().take(self.size).collect();
                self.binding.0[port].gather(self.data, &filled, self.augmentation(first_row))
            }
        }
    }
}
