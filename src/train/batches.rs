//! Batches by description. The coordinator says which rows a batch has, and each process reads
//! just what its own stages take, so no data passes between machines.

use super::setup::Setup;
use crate::cluster::Cluster;
use crate::data::{DataError, Dataset};
use crate::graph::Mode;
use crate::problem::{self, Batch, BatchBuilder, BatchSpec};

type Result<T> = std::result::Result<T, DataError>;

impl Setup {
    /// For a step on these `rows`, at the length with this number.
    pub(crate) fn spec(
        &self,
        data: &Dataset,
        rows: Vec<usize>,
        length: usize,
        step: u64,
    ) -> Result<BatchSpec> {
        let (mode, key) = (Mode::Training, problem::key(self.seed, step));
        let tally = self.counts.0.tally(self.builder(data, mode, key), &rows, rows.len())?;
        Ok(BatchSpec { mode, key, length, rows, tally })
    }

    /// Between them they have every row once.
    pub(crate) fn evaluation_specs(
        &self,
        data: &Dataset,
    ) -> Result<impl Iterator<Item = BatchSpec> + use<>> {
        let (mode, count) = (Mode::Evaluation, data.rows());
        let counts = self.counts.1.as_ref().expect("the plan evaluates");
        let builder = self.builder(data, mode, 0);
        let tally = counts.tally(builder, &Vec::from_iter(0..count), self.batch_size)?;
        let round = self.micro_batch_size * self.plan.micro_batches;
        let rows = (0..count).step_by(round).map(move |first| first..count.min(first + round));
        Ok(rows.map(move |rows| BatchSpec {
            mode,
            key: 0,
            length: 0,
            rows: rows.collect(),
            tally: tally.clone(),
        }))
    }

    /// This process's part of a batch.
    pub(crate) fn batch(&self, data: &Dataset, spec: &BatchSpec) -> Result<Batch> {
        let BatchSpec { mode, key, length, ref rows, ref tally } = *spec;
        let builder = self.builder(data, mode, key);
        let binding = self.shorter(length).map(|tokens| builder.binding.shortened(tokens));
        let builder =
            BatchBuilder { binding: binding.as_ref().unwrap_or(builder.binding), ..builder };
        let (plan, rank) = (&*self.plan, self.cluster.as_ref().map(Cluster::rank));
        let is_read = |micro_batch: usize, input: &str| {
            let mut takers = plan.takers_of(micro_batch).iter();
            rank.is_none_or(|rank| takers.any(|stage| stage.rank == rank && stage.reads(input)))
        };
        Ok(Batch { length, ..builder.batch(rows, tally, is_read)? })
    }

    fn builder<'a>(&'a self, data: &'a Dataset, mode: Mode, key: i64) -> BatchBuilder<'a> {
        let (_, binding) = self.problem.data(mode).expect("the mode has data");
        BatchBuilder { data, binding, size: self.micro_batch_size, key, mode }
    }
}
