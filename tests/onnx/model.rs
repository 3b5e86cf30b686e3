//! What a model says of itself, and which of its nodes are imported.

use troupe::graph::Mode;
use troupe::model::onnx::OnnxModel;
use troupe::signature::{Dimension, Input};
use troupe::tensor::DType;

use crate::file::{File, array, assert_says, header, message, node};

#[test]
fn a_model_can_be_shared_between_threads() {
    fn shared<T: Send + Sync>() {}
    shared::<OnnxModel>();
}

#[test]
fn inputs_have_their_axes_and_are_not_initializers() {
    let axes = [message().field(2, "batch"), message().int(1, 3), message()];
    let shape = axes.iter().fold(message(), |shape, axis| shape.field(1, axis));
    let of_type = message().field(1, message().int(1, 6).field(2, shape));
    let file = File::new(21).with(11, message().field(1, "ids").field(2, of_type));
    let (model, _folder) = file.input("w", "[1.]").initializer("w", "[1.]").open();
    let axes = vec![Dimension::Named("batch".into()), Dimension::Fixed(3), Dimension::Unknown];
    assert_eq!(model.inputs(), [Input { name: "ids".into(), dtype: DType::I64, axes: Some(axes) }]);
}

#[test]
fn an_output_needs_only_its_own_inputs_and_operators() {
    let file = File::new(21).input("a", "[1.]").input("b", "[1.]").output("z");
    let file = file.node("z = Det b").node("y = Neg a");
    let (model, _folder) = file.open();
    assert_eq!(model.outputs(), ["y", "z"]);
    assert_eq!(model.inputs_of("y"), [&model.inputs()[0]]);
    let graph = file.import(Mode::Training).unwrap();
    assert_eq!((graph.origins().len(), graph.output("y").position()), (2, 1));
}

#[test]
fn a_quantised_side_output_does_not_stop_the_rest_from_training() {
    let file = File::new(21).input("x", "[1.]").output("z").node("y = Neg x");
    assert_eq!(file.node("z = QuantizeLinear y x").run(), array("[-1.]"));
}

#[test]
fn unsupported_operators_are_listed_together_with_their_nodes() {
    let file = File::new(21).input("x", "[1.]").named("first", "a = Det x").node("b = Det a");
    let error = file.node("c = vendor.Relu b").node("y = Add c x").error();
    for line in ["\n  Det: first, b", "\n  vendor.Relu: c"] {
        assert_says(&error, line);
    }
}

#[test]
fn an_error_names_the_node_its_layer_and_its_shapes() {
    let file = File::new(21).input("x", "[[1., 2.]]").named("/h.0/mlp/MatMul", "y = MatMul x x");
    assert_says(
        file.error(),
        "model.onnx: node `/h.0/mlp/MatMul` (MatMul in layer `h.0.mlp`, of f32[1, 2] and f32[1, 2]): ",
    );
}

fn layers(file: &File) -> Vec<String> {
    let origins = file.import(Mode::Training).unwrap().origins();
    origins.iter().map(|origin| origin.layer.clone()).collect()
}

#[test]
fn layers_come_from_the_legacy_exporters_node_names() {
    let file = File::new(21).named("Constant_0", "x = Constant value=1.");
    let file = file.named("/net/down/down.0/Neg", "a = Neg x").named("/Neg", "y = Neg a");
    assert_eq!(layers(&file), ["net.down.0", "net.down.0", ""]);
}

#[test]
fn layers_come_from_dynamos_metadata() {
    let scoped =
        node("a = Neg x").entry(9, "pkg.torch.onnx.name_scopes", "['', 'h.0', 'h.0.attn', 'neg']");
    let file = File::new(21).input("x", "1.").with(1, scoped).node("y = Neg a");
    assert_eq!(layers(&file), ["h.0.attn", "h.0.attn"]);
}

#[test]
fn values_may_be_in_the_typed_fields() {
    let half = header("half", 10, &[2]).int(5, 0x3c00).int(5, 0xc000);
    let file = File::new(21).with(5, half).with(5, header("byte", 3, &[]).int(5, -3));
    let file = file.node("t = CastLike byte half").node("y = Mul half t");
    assert_eq!(file.run(), array("[-3., 6.]"));
}

#[test]
fn nodes_may_come_in_any_order_at_any_depth() {
    let branch = message().field(1, node("b = Neg a")).field(1, node("a = Abs late"));
    let branch = branch.field(12, message().field(1, "b"));
    let choice =
        node("t = If yes").field(5, message().field(1, "then_branch").field(6, branch).int(20, 5));
    let function = message().field(1, "Twice").field(10, "own").field(4, "in").field(5, "out");
    let function =
        function.field(7, node("out = Add copy in")).field(7, node("copy = Identity in"));
    let file = File::new(21).input("x", "[1.]").initializer("yes", "true");
    let file = file.node("y = own.Twice t").with(1, choice).node("late = Add x x");
    let file = File { rest: file.rest.clone().field(25, function), ..file };
    assert_eq!(file.run(), array("[-4.]"));
}

#[test]
fn a_cycle_is_named() {
    let file = File::new(21).input("x", "[1.]").node("y = Add x t").node("t = Neg y");
    assert_says(file.error(), "its nodes form a cycle: `t` reads `y`");
}
