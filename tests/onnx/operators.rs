use troupe::graph::{Bounds, Mode, Op, evaluate, gradients};

use crate::cases::{GRADIENTS, REFUSED, VALUES, cases};
use crate::file::{File, agree, array, assert_says, message, node};

#[test]
fn operators_compute_what_the_standard_says() {
    for case in cases(VALUES) {
        let got = case.file().run();
        assert!(agree(&got, &array(case.expected), 1e-6, 1e-15), "{} gave {got}", case.call);
    }
}

#[test]
fn gradients_at_kinks_and_extremes_are_pytorchs() {
    for case in cases(GRADIENTS) {
        let file = case.file();
        let graph = file.import(Mode::Training).unwrap();
        let y = graph.take_output("y").unwrap();
        let is_first = |x: troupe::graph::Value| matches!(x.op(), Op::Input(x) if x.name() == "x0");
        let (_, gradient) = gradients(&[(y, y.full_like(1.0))], is_first).pop_first().unwrap();
        graph.set_output("dx", gradient);
        let got = &evaluate(&graph, &file.feed)["dx"];
        assert!(agree(got, &array(case.expected), 1e-6, 1e-15), "{} gave {got}", case.call);
    }
}

#[test]
fn a_node_that_breaks_the_standard_is_refused() {
    cases(REFUSED).for_each(|case| assert_says(case.file().error(), case.expected));
}

#[test]
fn older_opsets_keep_their_own_meanings() {
    let softmax =
        |opset| File::new(opset).input("x", "[[[0., 0.], [0., 0.]]]").node("y = Softmax x");
    assert_eq!(softmax(11).run(), array("[[[0.25, 0.25], [0.25, 0.25]]]"));
    assert_eq!(softmax(13).run(), array("[[[0.5, 0.5], [0.5, 0.5]]]"));
    let file = File::new(11).input("x", "[1., 2.]").node("t = Unsqueeze x axes=[0]");
    assert_eq!(file.node("y = ReduceSum t axes=[1]").run(), array("[[3.]]"));
}

#[test]
fn a_narrow_integer_keeps_its_type_from_node_to_node() {
    let file = File::new(21).input("x", "[200]").node("a = Cast x to=2").node("b = Transpose a");
    assert_eq!(file.clone().node("y = Add b b").run(), array("[144]"));
    let widened = file.node("size = Shape b").node("c = CastLike b size");
    assert_eq!(widened.node("y = Add c c").run(), array("[400]"));
}

#[test]
fn sequences_are_resolved_at_import() {
    let file =
        File::new(21).input("x", "[1., 2., 3.]").initializer("two", "2").initializer("at", "-1");
    let file = file.node("s = SplitToSequence x two").node("last = SequenceAt s at");
    let file = file.node("t = SequenceInsert s last").node("y = ConcatFromSequence t axis=0");
    assert_eq!(file.run(), array("[1., 2., 3., 3.]"));
}

#[test]
fn only_the_branch_that_is_taken_is_imported() {
    let branch = |name, text| {
        let graph = message().field(1, node(text)).field(12, message().field(1, "z"));
        message().field(1, name).field(6, graph).int(20, 5)
    };
    let (then, otherwise) =
        (branch("then_branch", "z = Neg x"), branch("else_branch", "z = Det x"));
    let choice = node("y = If c").field(5, then).field(5, otherwise);
    let file = |c| File::new(21).input("x", "[1.]").initializer("c", c).with(1, choice.clone());
    assert_eq!(file("true").run(), array("[-1.]"));
    assert_says(file("false").error(), "Det is not supported");
}

fn with_function(mut file: File, body: &[&str]) -> File {
    let function =
        message().field(1, "F").field(10, "own").field(4, "a").field(4, "b").field(5, "c");
    let function = body.iter().fold(function, |function, text| function.field(7, node(text)));
    file.rest = file.rest.field(25, function);
    file
}

#[test]
fn a_function_takes_its_callers_attributes_and_may_lack_an_input() {
    let file = File::new(21).input("x", "[-2.]").node("t = own.F x slope=0.5").node("y = own.F t");
    let got = with_function(file, &["d = LeakyRelu a alpha=@slope", "c = Clip d b"]).run();
    assert!(agree(&got, &array("[-0.01]"), 1e-6, 0.0), "{got}");
}

#[test]
fn a_function_that_calls_itself_is_refused() {
    let file = File::new(21).input("x", "[1.]").node("y = own.F x");
    assert_says(with_function(file, &["c = own.F a"]).error(), "nest more than");
}

fn dropout_sites(file: &File, mode: Mode) -> Vec<i64> {
    let graph = file.import(mode).unwrap();
    graph.live().into_iter().filter_map(|x| x.dropout_site()).collect()
}

#[test]
fn every_dropout_is_on_in_training_unless_the_file_turns_it_off() {
    let file = File::new(21).input("x", "[1.]").initializer("p", "0.5");
    let file =
        file.initializer("on", "true").initializer("off", "false").node("a = Dropout x p on");
    let file = file.node("b = Dropout a p off").node("y = Dropout b p");
    assert_eq!(dropout_sites(&file, Mode::Training), [0, 2]);
    assert!(dropout_sites(&file, Mode::Evaluation).is_empty());
}

#[test]
fn dropouts_within_functions_have_sites_of_their_own() {
    let file = File::new(21).input("x", "[1.]").node("t = own.F x").node("y = own.F t");
    let file = with_function(file, &["d = Dropout a", "c = Dropout d"]);
    assert_eq!(dropout_sites(&file, Mode::Training), [0, 2, 1, 3]);
}

#[test]
fn an_embedding_declares_the_ids_that_it_takes() {
    let file = File::new(21).input("ids", "[[1]]").initializer("table", "[[1.], [2.], [3.]]");
    let graph = file.node("y = Gather table ids").import(Mode::Training).unwrap();
    assert!(graph.live().iter().any(|x| x.op() == Op::Within(Bounds { count: 3, ignored: None })));
}

#[test]
fn a_run_of_positions_is_a_slice_of_their_table() {
    let file =
        File::new(21).initializer("table", "[[1.], [2.], [3.]]").initializer("at", "[[1, 2]]");
    let graph = file.node("y = Gather table at").import(Mode::Training).unwrap();
    assert!(matches!(graph.output("y").unmoved().op(), Op::Weight(_)));
}

#[test]
fn the_forms_of_opsets_7_to_10_are_read() {
    let by_place = "BatchNormalization spatial=0 epsilon=0.; [[[3., 3.]]]; \
                    [[1., 2.]]; [[0., 1.]]; [[1., 0.]]; [[4., 1.]] => [[[1., 7.]]]";
    let table = [
        (7, "Sum; [1.]; [2.] => [3.]"),
        (7, "Mean; [1.]; [2.] => [1.5]"),
        (7, "Max; [1.]; [2.] => [2.]"),
        (7, "Min; [1.]; [2.] => [1.]"),
        (7, "Pad pads=[1,2]; [1.] => [0., 1., 0., 0.]"),
        (10, "Pad pads=[1,0] mode=reflect; [1., 2.] => [2., 1., 2.]"),
        (7, "BatchNormalization spatial=1 epsilon=0.; [[3.]]; [2.]; [1.]; [1.]; [4.] => [[3.]]"),
        (8, by_place),
        (10, "Resize; [1., 2., 3., 4., 5.]; #[0.6] => [1., 3., 5.]"),
    ];
    for (opset, case) in
        table.iter().flat_map(|&(opset, line)| cases(line).map(move |x| (opset, x)))
    {
        let (file, names) = case.operands_in(File::new(opset));
        let got = file.node(&format!("y = {} {}", case.call, names.join(" "))).run();
        assert_eq!(got, array(case.expected), "{}", case.call);
    }
}
