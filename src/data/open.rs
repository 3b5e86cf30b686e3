//! Opens each kind of data that is not text.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::arrays::{Columns, numpy};
use super::dataset::Dataset;
use super::error::DataError;
use super::files::{Files, Format, Place};
use super::images::Images;
use super::inferred::{Inferred, Opened};
use super::needs::Needs;
use super::settings::Settings;
use super::table::Table;
use crate::tensor::file::Tensors;
use crate::tensor::{DType, Shape, Stored, Tensor};

impl Dataset {
    /// Maps safetensors files, and checks their values.
    pub fn open(files: &[PathBuf]) -> Result<Self, DataError> {
        Self::new(files, Columns::read(files)?).checked()
    }

    /// A dataset of `columns` that are in memory, once they are checked. Messages call it `name`.
    pub fn of_arrays(name: &Path, columns: Tensors) -> Result<Self, DataError> {
        Self::new(&[name.into()], Columns::of_tensors(name, columns)?).checked()
    }

    /// Reads arrays, images or a table, for a model with these `needs`. Text is read by
    /// [`Corpus`](super::Corpus) or [`Labelled`](super::Labelled).
    pub fn read(
        files: &Files,
        settings: &Settings,
        needs: &mut Needs,
    ) -> Result<Opened<Self>, DataError> {
        Ok(match Format::shared_by(files)? {
            Format::Safetensors => {
                Opened { data: Self::open(files)?, inferred: Inferred::default() }
            }
            Format::Npy | Format::Npz => {
                let Opened { data, inferred } =
                    numpy::read(files, settings.classes.as_deref(), needs)?;
                Opened { data: Self::new(files, data).checked()?, inferred }
            }
            Format::Images => Images::open(files, settings, needs)?.map(|x| Self::new(files, x)),
            _ => Table::read(files, settings, needs)?.map(|table| Self::new(files, table)),
        })
    }

    /// Refuses a value that is not finite.
    fn checked(self) -> Result<Self, DataError> {
        for (column, _) in self.columns().into_iter().filter(|(_, column)| column.dtype.is_float())
        {
            let check = |block: Result<(Vec<usize>, Tensor), DataError>| {
                let (rows, block) = block?;
                let Tensor::F32(block) = block else { unreachable!("floats decode to f32") };
                let found = block.iter().enumerate().find(|(_, x)| !x.is_finite());
                let Some((index, &value)) = found else { return Ok(()) };
                let Place { file, number: row } =
                    self.place(rows[index / (block.len() / rows.len())], 0);
                Err(DataError::NotFinite { path: file.into(), column: column.clone(), row, value })
            };
            self.blocks(&column).map(check).find_first(Result::is_err).transpose()?;
        }
        Ok(self)
    }
}

impl Needs<'_> {
    /// A placeholder dataset to try a model on: one row of `length` tokens and one label, all zero.
    pub fn blank(&self, file: &Path, length: usize) -> Dataset {
        let zeros = |dtype: DType, shape: Shape| {
            let bytes = vec![0; shape.iter().product::<usize>() * dtype.bytes()];
            Stored::new(dtype.into(), shape, bytes.into()).expect("it fits")
        };
        let (name, dtype) = self.label_input.map_or(("labels", DType::I64), |x| (&x.name, x.dtype));
        let tokens = self.inputs.iter().map(|x| (x.name.clone(), zeros(x.dtype, vec![1, length])));
        let tensors = [(name.to_owned(), zeros(dtype, vec![1]))].into_iter().chain(tokens);
        let columns = Columns::of_tensors(file, tensors.collect());
        Dataset::new(&[file.into()], columns.expect("each column has one row"))
    }
}
