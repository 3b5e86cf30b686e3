//! Which initializers train, and parameters that an exporter merged or untied.

use std::collections::BTreeMap;

use troupe::model::onnx::OnnxModel;

use crate::file::{File, array, message, node, run, stored};

fn names(model: &OnnxModel) -> Vec<&str> {
    model.weights().keys().map(String::as_str).collect()
}

#[test]
fn without_metadata_floats_with_axes_train_if_a_gradient_can_reach_them() {
    let file = File::new(21).initializer("w", "[1.]").initializer("scalar", "2.");
    let file =
        file.initializer("ids", "[0]").initializer("like", "[1.]").initializer("unused", "[1.]");
    let file = file.node("a = Mul w scalar").node("b = CastLike ids like").node("y = Add a b");
    let (mut model, _folder) = file.open();
    assert_eq!(names(&model), ["w"]);
    model.unfreeze(|name| name == "scalar" || name == "ids");
    assert_eq!(names(&model), ["scalar", "w"]);
}

/// A dynamo export, in which the module has these parameters and a buffer, `table`.
fn dynamo(parameters: &[&str]) -> File {
    let line = |name: &&str| format!("p_{}: PARAMETER target='{name}'\n", name.replace('.', "_"));
    let signature =
        parameters.iter().map(line).collect::<String>() + "b_table: BUFFER target='table'";
    let mut file = File::new(20).input("x", "[1.]");
    file.graph =
        file.graph.entry(16, "pkg.torch.export.ExportedProgram.graph_signature", &signature);
    file
}

impl File {
    fn declared(self, name: &str, kind: &str, text: &str) -> Self {
        let key = "pkg.torch.export.graph_signature.InputSpec.kind";
        self.initializer(name, text).with(13, message().field(1, name).entry(4, key, kind))
    }

    fn folded(self, name: &str, sources: &str, text: &str) -> Self {
        let key = "pkg.onnxscript.optimizer.folded_from";
        self.initializer(name, text).with(13, message().field(1, name).entry(4, key, sources))
    }

    fn traced(self, module: &str, text: &str, arguments: &str) -> Self {
        let call = format!("%{} : call_function[target=aten.op](args = ({arguments}))", &text[..1]);
        let scopes = format!("['', '{module}', 'op']");
        let node = node(text).entry(9, "pkg.torch.onnx.name_scopes", &scopes);
        self.with(1, node.entry(9, "pkg.torch.onnx.fx_node", &call))
    }
}

#[test]
fn dynamos_metadata_tells_parameters_from_buffers() {
    let file = dynamo(&["scale", "fc.weight"]).declared("scale", "PARAMETER", "1.");
    let file =
        file.declared("table", "BUFFER", "[1.]").folded("val_1", "['val_0', 'fc.weight']", "[2.]");
    let file = file.folded("val_2", "['table']", "[3.]").node("y = Sum scale table val_1 val_2");
    assert_eq!(names(&file.open().0), ["scale", "val_1"]);
}

/// The result once `name` alone has been trained to 5, and the model written and read again.
fn after_training(file: &File, name: &str) -> troupe::graph::Array {
    let (model, folder) = file.open();
    let path = folder.path().join("trained.onnx");
    model.write(&BTreeMap::from([(name.into(), stored("[5.]"))]), &path).unwrap();
    let trained = OnnxModel::open(&path).unwrap();
    assert_eq!(names(&trained), names(&model));
    run(&trained, &file.feed, "y").unwrap()
}

#[test]
fn parameters_that_the_legacy_exporter_merged_train_apart() {
    let file = File::new(17).input("x", "[1.]").initializer("a.weight", "[1.]");
    let file = file.named("Identity_0", "b.weight = Identity a.weight");
    let file = file.node("t = Mul x a.weight").node("y = Add t b.weight");
    assert_eq!(names(&file.open().0), ["a.weight", "b.weight"]);
    assert_eq!(after_training(&file, "a.weight"), array("[6.]"));
    assert_eq!(after_training(&file, "b.weight"), array("[6.]"));
}

#[test]
fn a_module_that_is_called_twice_keeps_one_weight() {
    let file = File::new(17).input("x", "[[1.]]").initializer("onnx::MatMul_1", "[[1.]]");
    let file = file.named("Identity_0", "onnx::MatMul_2 = Identity onnx::MatMul_1");
    let file = file.named("/fc/MatMul", "t = MatMul x onnx::MatMul_1");
    let file = file.named("/fc_1/MatMul", "y = MatMul t onnx::MatMul_2");
    assert_eq!(names(&file.open().0), ["onnx::MatMul_1"]);
}

#[test]
fn a_merged_module_that_is_called_twice_shares_its_own_weight() {
    let file = File::new(17).input("x", "[1.]").initializer("onnx::Mul_1", "[1.]");
    let file = file.named("Identity_0", "onnx::Mul_2 = Identity onnx::Mul_1");
    let file = file.named("Identity_1", "onnx::Mul_3 = Identity onnx::Mul_1");
    let file =
        file.named("/a/Mul", "s = Mul x onnx::Mul_1").named("/b/Mul", "t = Mul s onnx::Mul_2");
    let file = file.named("/b_1/Mul", "y = Mul t onnx::Mul_3");
    assert_eq!(after_training(&file, "onnx::Mul_2"), array("[25.]"));
}

fn two_readers(second: &str) -> File {
    let file = dynamo(&["a.weight", "b.weight"]).declared("a.weight", "PARAMETER", "[1.]");
    let file = file.traced("a", "t = Mul x a.weight", "%x, %p_a_weight");
    file.traced("b", "y = Add t a.weight", &format!("%t, {second}"))
}

#[test]
fn parameters_that_dynamo_merged_train_apart() {
    // The second was either read directly, or first folded into another value.
    for file in [two_readers("%p_b_weight"), two_readers("%add_3")] {
        assert_eq!(names(&file.open().0), ["a.weight", "b.weight"]);
        assert_eq!(after_training(&file, "b.weight"), array("[6.]"));
    }
}

#[test]
fn a_buffer_or_constant_that_dynamo_merged_into_a_parameter_stays_fixed() {
    for file in [two_readers("%b_table"), two_readers("1.0")] {
        assert_eq!(names(&file.open().0), ["a.weight"]);
        assert_eq!(after_training(&file, "a.weight"), array("[6.]"));
    }
}

#[test]
fn a_merged_weight_does_not_take_the_name_of_a_dropped_bias() {
    let file =
        dynamo(&["a.weight", "b.weight", "b.bias"]).declared("a.weight", "PARAMETER", "[[1.]]");
    let file = file.traced("a", "t = Gemm x a.weight", "%x, %p_a_weight");
    let file = file.traced("b", "y = Gemm t a.weight", "%t, %p_b_weight, %p_b_bias");
    assert_eq!(names(&file.open().0), ["a.weight", "b.weight"]);
}

#[test]
fn a_true_tie_stays_one_weight() {
    let file = two_readers("%p_a_weight");
    assert_eq!(names(&file.open().0), ["a.weight"]);
    assert_eq!(after_training(&file, "a.weight"), array("[10.]"));
}

#[test]
fn a_transposed_copy_of_an_embedding_is_pointed_out() {
    let untied = |head| {
        let file = File::new(17)
            .input("ids", "[0]")
            .initializer("table", "[[1., 2.], [3., 4.], [5., 6.]]");
        let file = file.initializer("head", head).node("t = Gather table ids");
        file.node("y = MatMul t head").open().0.untied()
    };
    assert_eq!(untied("[[1., 3., 5.], [2., 4., 6.]]"), [("table".into(), "head".into())]);
    assert_eq!(untied("[[1., 3., 5.], [2., 4., 7.]]"), []);
}

#[test]
fn a_transposed_copy_of_any_varied_matrix_is_pointed_out() {
    let untied = |w, copy| {
        let file = File::new(17).input("x", "[[1., 1.]]").initializer("w", w);
        let file = file.initializer("val_0", copy).node("t = MatMul x w");
        file.node("y = MatMul t val_0").open().0.untied()
    };
    let pair = [("w".into(), "val_0".into())];
    assert_eq!(untied("[[1., 2.], [3., 4.]]", "[[1., 3.], [2., 4.]]"), pair);
    assert_eq!(untied("[[1.], [2.]]", "[[1., 2.]]"), pair);
    assert_eq!(untied("[[1., 2.], [3., 4.]]", "[[1., 2.], [3., 4.]]"), []);
    assert_eq!(untied("[[1., 0.], [0., 1.]]", "[[1., 0.], [0., 1.]]"), []);
    assert_eq!(untied("[[0.], [0.]]", "[[0., 0.]]"), []);
}

/// A legacy export in which nodes of these names read one anonymous matrix.
fn read_twice(matrix: &str, first: &str, second: &str) -> OnnxModel {
    let file = File::with_merged_matrices(matrix);
    let file = file.named(first, "t = MatMul x onnx::MatMul_1");
    file.named(second, "y = MatMul t onnx::MatMul_2").open().0
}

#[test]
fn a_weight_that_one_module_uses_twice_stays_one_weight() {
    for (first, second) in [("/MatMul", "/MatMul_1"), ("/a/MatMul", "/a/MatMul_1")] {
        let model = read_twice("[[1., 2.], [3., 4.]]", first, second);
        assert_eq!(names(&model), ["onnx::MatMul_1"]);
        assert!(model.perhaps_tied().is_empty());
    }
}

#[test]
fn weights_that_may_be_tied_or_copied_are_kept_apart_and_listed() {
    let (varied, zeros) = ("[[1., 2.], [3., 4.]]", "[[0., 0.], [0., 0.]]");
    for (matrix, second) in [(varied, "/b/MatMul"), (zeros, "/a/MatMul_1")] {
        let model = read_twice(matrix, "/a/MatMul", second);
        assert_eq!(names(&model), ["onnx::MatMul_1", "onnx::MatMul_2"]);
        assert_eq!(model.perhaps_tied()[0].lost, "onnx::MatMul_2");
    }
    assert!(read_twice(zeros, "/a/MatMul", "/b/MatMul").perhaps_tied().is_empty());
}

#[test]
fn a_bias_that_was_merged_too_shows_that_layers_were_copied() {
    let file = File::with_merged_matrices("[[1., 2.], [3., 4.]]").initializer("a.bias", "[1., 2.]");
    let file = file.named("Identity_1", "b.bias = Identity a.bias");
    let file = file.named("/a/Gemm", "t = Gemm x onnx::MatMul_1 a.bias");
    let (model, _folder) = file.named("/b/Gemm", "y = Gemm t onnx::MatMul_2 b.bias").open();
    assert_eq!((names(&model).len(), model.perhaps_tied()), (4, &[][..]));
}
