//! Checks a batch that a program brings, as a job's own data is checked before its first step.

use std::path::Path;

use super::planning::{Graphs, Purpose};
use super::setup::Setup;
use crate::data::{Column, Dataset};
use crate::graph::Mode;
use crate::names::listed;
use crate::problem::{ProblemError, unfit};
use crate::tensor::DType;
use crate::tensor::file::Tensors;

pub struct BatchValidator {
    setup: Setup,
    graphs: Graphs,
}

impl BatchValidator {
    pub fn new(setup: &Setup) -> Result<Self, ProblemError> {
        if setup.problem.training.documents().is_some() {
            return Err(unfit(
                "the job packs documents into rows, which a batch of arrays cannot describe",
                "set `data.pack = false`",
            ));
        }
        let graphs = setup.planning().graphs(setup.micro_batch_size, Purpose::Training)?;
        Ok(Self { setup: setup.clone(), graphs })
    }

    pub fn admit(&self, mode: Mode, columns: Tensors) -> Result<Dataset, ProblemError> {
        let Setup { problem, batch_size, .. } = &self.setup;
        let batch = Dataset::of_arrays(Path::new("the batch"), columns)?;
        let (given, (own, binding)) = (batch.columns(), problem.data(mode).expect("it has both"));
        for name in binding.0.values().map(|source| &source.column) {
            let Some(Column { dtype, row_shape }) = given.get(name) else {
                let needed = listed(binding.0.values().map(|source| &source.column));
                return Err(unfit(
                    format!("the batch has no column `{name}`"),
                    format!("it needs {needed}"),
                ));
            };
            let wanted = &own.columns()[name];
            let is_alike = dtype.is_float() == wanted.dtype.is_float() || *dtype == DType::Bool;
            if !is_alike || *row_shape != wanted.row_shape {
                return Err(unfit(
                    format!(
                        "the batch's column `{name}` has rows of {dtype} {row_shape:?}, but the job's has {} {:?}",
                        wanted.dtype, wanted.row_shape
                    ),
                    "a trainer is compiled for the shapes of the data that it was loaded with",
                ));
            }
        }
        if mode == Mode::Training && batch.rows() != *batch_size {
            return Err(unfit(
                format!(
                    "the batch has {} rows, but `train.batch_size` is {batch_size}",
                    batch.rows()
                ),
                "every step takes a full batch",
            ));
        }
        self.graphs.check(problem, mode, &batch)?;
        Ok(batch)
    }
}
