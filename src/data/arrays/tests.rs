use ndarray::{Array, array};
use tempfile::TempDir;

use crate::data::content::Occurrence;
use crate::data::files::Place;
use crate::data::{Column, DataError, Dataset};
use crate::tensor::{DType, Encoding, Stored, Tensor, file};

type Table<'a> = &'a [(&'a str, Stored)];

fn floats(shape: &[usize], values: impl IntoIterator<Item = f32>) -> Stored {
    Stored::encode(&Tensor::F32(Array::from_iter(values).into_shape_with_order(shape).unwrap()))
}

fn integers(values: impl IntoIterator<Item = i64>) -> Stored {
    Stored::encode(&Tensor::I64(Array::from_iter(values).into_dyn()))
}

/// Writes the tables as 0.safetensors, 1.safetensors, … and opens them.
fn open_tables(folder: &TempDir, tables: &[Table]) -> Result<Dataset, DataError> {
    let write = |(index, table): (usize, &Table)| {
        let path = folder.path().join(format!("{index}.safetensors"));
        let tensors = table.iter().map(|(name, tensor)| (name.to_string(), tensor.clone()));
        file::write(&path, &tensors.collect()).unwrap();
        path
    };
    Dataset::open(&tables.iter().enumerate().map(write).collect::<Vec<_>>())
}

fn place(dataset: &Dataset, row: usize) -> (&str, u64) {
    let Place { file, number } = dataset.place(row, 0);
    (file.file_name().unwrap().to_str().unwrap(), number)
}

#[test]
fn files_join_end_to_end_whatever_their_encodings() {
    let folder = TempDir::new().unwrap();
    let bytes = Stored::new(Encoding::U8, vec![1], vec![200].into()).unwrap();
    let first = [("x", floats(&[2, 2], [0.0, 1.0, 2.0, 3.0])), ("y", integers([7, 8]))];
    let second = [("x", floats(&[1, 2], [4.0, 5.0])), ("y", bytes)];
    let data = open_tables(&folder, &[&first, &second]).unwrap();

    assert_eq!((data.rows(), data.is_text()), (3, false));
    assert_eq!(data.columns()["x"], Column { dtype: DType::F32, row_shape: vec![2] });
    assert_eq!(
        data.gather("x", &[2, 0], None).unwrap(),
        Tensor::F32(array![[4.0, 5.0], [0.0, 1.0]].into_dyn())
    );
    assert_eq!(
        data.gather("y", &[1, 2, 0, 0], None).unwrap(),
        Tensor::I64(array![8, 200, 7, 7].into_dyn())
    );
    assert_eq!(data.gather("x", &[], None).unwrap().shape(), [0, 2]);
    assert_eq!(place(&data, 2), ("1.safetensors", 0));
}

#[test]
fn unusable_columns_are_reported_by_file_column_and_row() {
    let x = |rows: usize| ("x", floats(&[rows, 2], vec![0.0; 2 * rows]));
    let last = |value| ("x", floats(&[40_000, 2], vec![0.0; 79_999].into_iter().chain([value])));
    let huge = Stored::new(Encoding::F64, vec![1], 1e300f64.to_le_bytes().to_vec().into()).unwrap();
    let cases: [(&[Table], &str); 10] = [
        (&[&[x(2), ("y", integers([1]))]], "0.safetensors, column `x` has 2 rows but `y` has 1"),
        (&[&[x(1)], &[x(0)]], "`x` of 1.safetensors has the shape [0, 2]"),
        (&[&[("x", floats(&[], [1.0]))]], "has the shape []"),
        (&[&[("x", floats(&[1 << 40, 0], []))]], "no rows of values"),
        (&[&[]], "0.safetensors holds no tensors"),
        (&[&[x(1)], &[x(1), ("y", integers([1]))]], "`y`: 0.safetensors lacks it, but 1."),
        (&[&[x(1)], &[("x", integers([1]))]], "f32[2], but 1.safetensors has rows of i64[]"),
        (&[&[x(3)], &[last(f32::NAN)]], "row 39999 of 1.safetensors holds NaN in column `x`"),
        (&[&[last(f32::NEG_INFINITY)]], "row 39999 of 0.safetensors holds -inf"),
        (&[&[("x", huge)]], "row 0 of 0.safetensors holds inf"),
    ];
    for (tables, expected) in cases {
        let folder = TempDir::new().unwrap();
        let message = open_tables(&folder, tables).err().unwrap().to_string();
        let message = message.replace(folder.path().join("").to_str().unwrap(), "");
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_id_out_of_range_in_the_last_row_is_found_with_its_place() {
    let folder = TempDir::new().unwrap();
    let ids = (0..200_000).map(|row| if row == 0 { -100 } else { row % 50 });
    let data =
        open_tables(&folder, &[&[("y", integers(ids))], &[("y", integers([3, 50]))]]).unwrap();
    let [least, greatest] = data.extremes("y", Some(-100)).unwrap();
    assert_eq!(least, Occurrence { value: 0, row: 50 });
    assert_eq!((greatest.value, place(&data, greatest.row)), (50, ("1.safetensors", 1)));
    assert_eq!(data.extremes("y", None).unwrap()[0], Occurrence { value: -100, row: 0 });
}

#[test]
fn a_column_of_ignored_values_has_no_extremes() {
    let folder = TempDir::new().unwrap();
    let data = open_tables(&folder, &[&[("y", integers([-100, -100]))]]).unwrap();
    assert_eq!(data.extremes("y", Some(-100)), None);
}
