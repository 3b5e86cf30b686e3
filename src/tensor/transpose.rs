//! Transposes a stored matrix without decoding it.

use rayon::prelude::*;

use super::stored::Stored;

/// The rows of the result that are filled together, so that each cache line is read once.
const BAND_ROWS: usize = 32;

impl Stored {
    /// This matrix with its two axes swapped, in the same encoding.
    pub fn transposed(&self) -> Self {
        let &[rows, columns] = self.shape() else { panic!("{self:?} is not a matrix") };
        let transpose = match self.encoding().bytes() {
            1 => transpose::<1>,
            2 => transpose::<2>,
            4 => transpose::<4>,
            _ => transpose::<8>,
        };
        let bytes = transpose(self.bytes(), rows, columns).into();
        Self::new(self.encoding(), vec![columns, rows], bytes).expect("it has as many elements")
    }
}

fn transpose<const ELEMENT_BYTES: usize>(bytes: &[u8], rows: usize, columns: usize) -> Vec<u8> {
    let source = bytes.as_chunks::<ELEMENT_BYTES>().0;
    let mut result = vec![[0; ELEMENT_BYTES]; source.len()];
    result.par_chunks_mut(BAND_ROWS * rows.max(1)).enumerate().for_each(|(index, band)| {
        for (row, elements) in source.chunks(columns).enumerate() {
            let places = band[row..].iter_mut().step_by(rows);
            places.zip(&elements[index * BAND_ROWS..]).for_each(|(place, x)| *place = *x);
        }
    });
    result.into_flattened()
}
