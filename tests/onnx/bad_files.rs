//! Files that are damaged, too large, or point outside their folder.

use std::fs;

use tempfile::TempDir;
use troupe::model::onnx::OnnxModel;

use crate::file::{File, Message, assert_says, header, message, node};

/// Two floats in another file.
pub fn external(name: &str, location: &str, offset: u64) -> Message {
    let tensor = header(name, 1, &[2]).entry(13, "location", location);
    tensor.entry(13, "offset", &offset.to_string()).entry(13, "length", "8").int(14, 1)
}

fn reading(location: &str, offset: u64) -> File {
    File::new(21).with(5, external("w", location, offset)).node("y = Neg w")
}

#[test]
fn a_missing_file_or_a_folder_is_named() {
    let folder = TempDir::new().unwrap();
    for path in [folder.path().join("absent.onnx"), folder.path().into()] {
        assert_says(
            OnnxModel::open(&path).err().unwrap(),
            &format!("cannot read {}", path.display()),
        );
    }
}

#[test]
fn a_file_cut_short_anywhere_is_refused() {
    let folder = TempDir::new().unwrap();
    let bytes = File::new(21).initializer("w", "[1., 2.]").node("y = Neg w").bytes();
    for length in 0..bytes.len() {
        let path = folder.path().join(length.to_string());
        fs::write(&path, &bytes[..length]).unwrap();
        assert_says(OnnxModel::open(&path).err().unwrap(), "is not a usable ONNX file");
    }
}

#[test]
fn a_tensor_must_fill_its_shape() {
    let file = File::new(21).with(5, header("w", 1, &[1 << 30]).field(9, [0; 4]));
    assert_says(file.error(), "the tensor `w` is f32[1073741824], but has 4 bytes");
}

#[test]
fn a_node_must_read_something_that_the_file_defines() {
    let file = File::new(21).node("y = Neg t");
    assert_says(file.error(), "`t` is not an input, an initializer or the result of a node");
}

#[test]
fn deep_nesting_is_refused() {
    let wrap = |inner, _| node("y = If c").field(5, message().field(6, message().field(1, inner)));
    assert_says(File::new(21).with(1, (0..1000).fold(message(), wrap)).error(), "nested more than");
}

#[test]
fn a_small_file_that_would_decode_to_gigabytes_is_refused() {
    let mut file = File::new(21);
    file.graph = file.graph.then(message().field(1, "").0.repeat(3_000_000));
    assert_says(file.error(), "weights aside, needs over 512 MiB");
}

#[test]
fn a_huge_constant_is_never_computed() {
    let file =
        File::new(21).initializer("n", "[100000000000]").node("c = ConstantOfShape n value=[1]");
    assert_says(file.node("y = Reshape n c").error(), "input 1 is too large");
}

#[test]
fn external_data_must_be_present_and_whole() {
    assert_says(reading("absent", 0).error(), "cannot read");
    assert_says(reading("model.onnx", u64::MAX).error(), "lies past the end of model.onnx");
}

#[test]
fn external_data_cannot_lie_outside_the_models_folder() {
    let root = TempDir::new().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, [0; 8]).unwrap();
    let mut locations = vec!["../outside", outside.to_str().unwrap()];
    #[cfg(unix)]
    locations.extend(std::os::unix::fs::symlink(&outside, folder.join("link")).map(|()| "link"));
    for location in locations {
        let error = OnnxModel::open(&reading(location, 0).save(&folder)).err().unwrap();
        assert_says(error, "outside the model's folder");
    }
}

#[cfg(unix)]
#[test]
fn a_model_and_its_data_may_both_be_links_into_another_folder() {
    let root = TempDir::new().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshot"));
    [&blobs, &snapshot].map(fs::create_dir).into_iter().for_each(Result::unwrap);
    let links = [snapshot.join("model.onnx"), snapshot.join("model.data")];
    let contents = [("1a", reading("model.data", 0).bytes()), ("2b", vec![0; 8])];
    for (link, (blob, bytes)) in links.iter().zip(contents) {
        fs::write(blobs.join(blob), bytes).unwrap();
        std::os::unix::fs::symlink(format!("../blobs/{blob}"), link).unwrap();
    }
    assert_eq!(OnnxModel::open(&links[0]).unwrap().files(), links);
}
