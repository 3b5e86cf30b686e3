//! Writing trained weights back.

use std::collections::BTreeMap;
use std::fs;

use tempfile::TempDir;
use troupe::model::onnx::OnnxModel;
use troupe::tensor::Stored;

use crate::bad_files::external;
use crate::file::{File, array, assert_says, header, message, node, run, stored, tensor};

fn trained(text: &str) -> BTreeMap<String, Stored> {
    BTreeMap::from([("w".into(), stored(text))])
}

fn written(file: &File, trained: &BTreeMap<String, Stored>) -> Vec<u8> {
    let (model, folder) = file.open();
    model.write(trained, &folder.path().join("out.onnx")).unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2, "only the two models are there");
    fs::read(folder.path().join("out.onnx")).unwrap()
}

#[test]
fn only_the_trained_values_change_even_among_unknown_fields() {
    let file = |values| {
        let mut file = File::new(21).with(5, tensor("w", values)).with(99, message().int(1, 7));
        file.rest = file.rest.entry(14, "author", "someone").float(98, 1.5);
        file.initializer("frozen", "[NaN]").with(1, node("y = Add w frozen").field(97, "note"))
    };
    assert_eq!(written(&file("[1., 2.]"), &trained("[3., 4.]")), file("[3., 4.]").bytes());
}

#[test]
fn a_weight_keeps_its_element_type() {
    let file = |values| File::new(21).with(5, header("w", 10, &[1]).then(values)).node("y = Neg w");
    let (typed, raw) = (message().int(5, 0x3c00), message().field(9, [0x00, 0xc0]));
    assert_eq!(written(&file(typed), &trained("[-2.]")), file(raw).bytes());
}

#[test]
fn dropout_is_turned_off() {
    let file = |text| File::new(21).initializer("p", "0.5").initializer("on", "true").node(text);
    assert_eq!(
        written(&file("y = Dropout x p on"), &BTreeMap::new()),
        file("y = Dropout x p").bytes()
    );
}

#[test]
fn external_data_comes_back_beside_the_new_file() {
    let (source, target) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    fs::write(source.path().join("values"), stored("[1., 2., 10., 20.]").bytes()).unwrap();
    let value = message().field(1, "value").field(5, external("", "values", 8)).int(20, 4);
    let file = File::new(21).with(5, external("w", "values", 0));
    let file = file.with(1, node("c = Constant").field(5, value)).node("y = Add w c");
    let path = target.path().join("out.onnx");
    OnnxModel::open(&file.save(source.path())).unwrap().write(&trained("[3., 4.]"), &path).unwrap();
    drop(source);
    let model = OnnxModel::open(&path).unwrap();
    assert_eq!(model.files(), [path, target.path().join("out.onnx.data")]);
    assert_eq!(run(&model, &file.feed, "y").unwrap(), array("[13., 24.]"));
}

#[test]
fn the_source_and_its_data_are_never_overwritten() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("out.data"), [0; 8]).unwrap();
    let file = File::new(21).with(5, external("w", "out.data", 0)).node("y = Neg w");
    let model = OnnxModel::open(&file.save(folder.path())).unwrap();
    for name in ["./model.onnx", "out.data", "out"] {
        let error = model.write(&trained("[3., 4.]"), &folder.path().join(name)).unwrap_err();
        assert_says(error, "would overwrite the source model");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn values_for_another_model_are_refused() {
    let (model, folder) = File::new(21).initializer("w", "[1.]").node("y = Neg w").open();
    let error = model.write(&trained("[1., 2.]"), &folder.path().join("out.onnx")).unwrap_err();
    assert_says(error, "it is f32[2], where f32[1] is needed");
}
