//! Gives each dropout a key and its rows' place in the whole batch.

use std::cell::LazyCell;

use ndarray::arr0;
use rustc_hash::FxHashMap;

use crate::graph::{Graph, Op, Rows, StepInput, Value};
use crate::tensor::{DType, Shape, Stored, Tensor};

impl Graph {
    /// Gives each dropout its key and its place in the whole batch, so that a row draws the same
    /// mask whichever micro-batch it is in. The graph was built for `count` rows. `grown` is the same
    /// model for more rows, and is asked for only if some dropout reads no input.
    pub fn with_keyed_dropout(&self, count: usize, grown: impl FnOnce() -> Option<Graph>) -> Graph {
        let rows = Rows::follow(&self.live(), count);
        let grown_shapes =
            LazyCell::new(|| grown().map(|x| x.dropout_shapes()).unwrap_or_default());
        // A weight that is repeated for each row has its rows on the axis that grows with them.
        let around_grown_axis = |x: Value, site: i64| {
            let shape = x.shape();
            let grown = (*grown_shapes).get(&site)?;
            let axis = shape.iter().zip(grown).position(|(size, grown)| size != grown)?;
            let before = shape[..axis].iter().product();
            shape[axis]
                .is_multiple_of(count)
                .then(|| [before, count, x.elements() / before / count])
        };
        self.rebuild(|graph, old, inputs| {
            let Some(site) = old.dropout_site() else { return graph.apply(old.op(), inputs) };
            let [key, first_row] =
                [StepInput::Key, StepInput::FirstRow].map(|x| graph.step_input(x));
            // A scalar would be part of a kernel's code. In memory, it lets layers share kernels.
            let salt = Tensor::from_scalars(&arr0((site << 40).into()).into_dyn(), DType::I64);
            let x = inputs[0];
            let key = key ^ graph.apply(Op::Constant(Stored::encode(&salt)), &[]);
            let Op::Dropout(dropout) = old.op() else {
                let first_sequence = first_row * (x.size(0) / count) as i64;
                let tensors = &inputs[..inputs.len() - 1];
                return graph.apply(old.op(), &[tensors, &[key, first_sequence]].concat());
            };
            let sizes = match old.reads_input() {
                true => rows.around(old),
                false => around_grown_axis(old, site),
            };
            let has_rows = old.reads_input() || sizes.is_some();
            let row_length = if has_rows { (x.elements() / count) as i64 } else { 0 };
            match sizes {
                Some(sizes @ [before, _, after]) if before > 1 => {
                    let x = x.reshape(&sizes);
                    let within_row = graph.iota(before * after).reshape(&[before, 1, after]);
                    let index = (first_row + x.index_along(1)) * row_length + within_row;
                    dropout.expand(x, key, index).reshape(&old.shape())
                }
                _ => graph.apply(old.op(), &[x, key, first_row * row_length]),
            }
        })
    }

    fn dropout_shapes(&self) -> FxHashMap<i64, Shape> {
        self.live().into_iter().filter_map(|x| Some((x.dropout_site()?, x.shape()))).collect()
    }
}
