//! Every row of the ONNX table: its gradients against finite differences, and its compiled form
//! against the evaluator.

use std::collections::{BTreeSet, HashSet};

use troupe::compile::{Arena, Residence};
use troupe::device::DeviceId::{self, Cpu};
use troupe::graph::{Graph, Mode, Op, Rows, evaluate};
use troupe::model::onnx::operator_names;

use crate::cases::{VALUES, cases};
use crate::file::{Feed, File, header, import, message, node};
use crate::gpu::{GPU, check_all};
use crate::gradients::checked_slopes;
use crate::harness::{Precision, assert_close, compile_with_gradients, run, with_gradients};
use crate::random::Dice;

/// The operators whose results are integers, booleans, steps or constants.
const WITHOUT_GRADIENTS: &str = "
    And ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Ceil
    Constant ConstantOfShape Equal EyeLike Floor Greater GreaterOrEqual HammingWindow HannWindow
    Hardmax IsInf IsNaN Less LessOrEqual Not Or Range Round SequenceLength Shape Sign Size Xor";

/// As in `cases.rs`, with `?2x3` for random floats of that shape.
const LARGER: &str = "
Resize mode=linear; ?2x3x5x4; _; _; [2, 3, 8, 9]
Resize mode=cubic antialias=1 axes=[1]; ?2x19x3; _; _; [4]
Resize axes=[2,1]; ?2x3x5; _; _; [7, 6]
GridSample; ?2x3x4x5; #?2x3x2x2
GridSample mode=cubic padding_mode=reflection; ?2x3x4; #?2x5x1
AffineGrid; ?2x2x3; [2, 1, 3, 4]
Conv pads=[0,2,1,0] strides=[2,1] group=2; ?2x4x5x3; #?6x2x2x3; #?6
Conv; ?2x3x4x2; #?5x3x1x1; #?5
ConvTranspose strides=[3,2] pads=[0,2,1,0]; ?2x3x2x4; #?3x2x2x3; #?2
MaxPool kernel_shape=[2,3] strides=[2,2] ceil_mode=1; ?2x3x5x4
AveragePool kernel_shape=[3,2] pads=[1,0,2,1]; ?2x3x4x3
BatchNormalization training_mode=1; ?3x2x4; ?2; ?2; [0., 0.]; [1., 1.]
RNN direction=reverse layout=1; ?2x5x3; #?1x4x3; #?1x4x4; #?1x8; $[5, 2]; ?2x1x4
GRU; ?4x2x3; #?1x18x3; #?1x18x6; #?1x36
GRU direction=bidirectional linear_before_reset=1; ?4x1x3; #?2x12x3; #?2x12x4; #?2x24
LSTM direction=bidirectional; ?3x2x3; #?2x16x3; #?2x16x4; #?2x32; $[1, 3]; ?2x2x4; ?2x2x4; #?2x12
LSTM layout=1 direction=bidirectional; ?2x4x3; #?2x8x3; #?2x8x2
LSTM; ?6x4x3; #?1x32x3; #?1x32x8
TopK axis=1; ?2x9x3; [4]
LRN size=4 alpha=2.; ?2x6x3
STFT; ?2x20x1; 3; #?8
DFT inverse=1 onesided=1; ?2x5x2
Col2Im pads=[1,0,0,1]; ?2x8x9; [3, 3]; [2, 2]
TensorScatter mode=circular; ?2x4x3; ?2x2x3; $[3, 1]
ReverseSequence batch_axis=0 time_axis=1; ?2x4x3; $[3, 2]
OneHot; $[0, 2]; 3; #?2
CumProd; ?2x5; 1
MeanVarianceNormalization; ?2x3x2x2
Cast to=10; ?2x3
Scatter; ?3x2; $[[2, 0]]; ?1x2
Gather; ?3x2; $[2, 0, 2]
GatherND; ?3x2; $[[2, 0]]
";

/// Arguments that are tried on every operator, which is enough for most of those with no settings.
const PLAIN: [&str; 3] = [
    "[[[0.2, 0.7, 0.4], [0.9, -0.3, 0.6]]]",
    "[[[1.2, 1.7, 1.4], [1.9, 1.3, 1.6]]]",
    "[[[1.2, 1.7, 1.4], [1.9, 1.3, 1.6]]]; [0.5, 1.5, 0.9]",
];

pub struct Sample {
    call: String,
    pub graph: Graph,
    leaves: Feed,
}

impl Sample {
    /// A sample from `file`, with its floats moved a little, off any kink or tie. `None` if the
    /// file is refused, or if finite differences would mean nothing.
    fn of(call: &str, file: &File) -> Option<Self> {
        let (model, _folder) = file.open();
        let graph = import(&model, &file.feed, "y", Mode::Evaluation).ok()?;
        let mut dice = Dice::new(0);
        let mut leaves = dice.leaves(&with_gradients(&graph));
        let weights =
            model.weights().iter().map(|(name, x)| (name.clone(), x.decode().to_scalars()));
        leaves.extend(weights.chain(file.feed.clone()));
        for x in leaves.values_mut().flatten().filter(|x| x.dtype().is_float()) {
            *x = f64::from((x.as_f64() + 0.01 * dice.number()) as f32).into();
        }
        let result = evaluate(&graph, &leaves);
        let is_tame =
            leaves.values().chain(result.values()).flatten().all(|x| x.as_f64().abs() < 1e5);
        is_tame.then(|| Self { call: call.into(), graph, leaves })
    }

    fn assert_agrees(&self, device: DeviceId, precision: Precision) {
        let wanted = evaluate(&with_gradients(&self.graph), &self.leaves);
        let tolerance = if precision == Precision::F32 { 1e-4 } else { 4e-2 };
        assert_close(&run(device, &self.graph, precision, &self.leaves), &wanted, tolerance);
    }
}

fn random_text(shape: &[&str], dice: &mut Dice) -> String {
    let Some((size, rest)) = shape.split_first() else { return format!("{:.3}", dice.number()) };
    let items: Vec<_> = (0..size.parse().unwrap()).map(|_| random_text(rest, dice)).collect();
    format!("[{}]", items.join(", "))
}

fn sample(line: &str) -> Option<Sample> {
    let mut dice = Dice::new(0);
    let filled = line.split("; ").map(|part| match part.split_once('?') {
        Some((mark, shape)) => {
            format!("{mark}{}", random_text(&Vec::from_iter(shape.split('x')), &mut dice))
        }
        None => part.into(),
    });
    let case = cases((Vec::from_iter(filled).join("; ") + " => _").leak()).next().unwrap();
    Sample::of(&case.call, &case.file())
}

pub fn larger_samples() -> impl Iterator<Item = Sample> {
    LARGER.trim().lines().map(|line| sample(line).expect(line))
}

/// Files for the operators that take more than one node or another opset, each with the names that
/// it covers.
fn special_samples() -> [(&'static str, File); 3] {
    let start = |opset| File::new(opset).input("x", "[1., 2., 3.]").initializer("one", "1");
    let sequences = "a = SplitToSequence x;b = SequenceErase a one;c = SequenceAt b one;\
                     d = SequenceConstruct c;e = SequenceAt d zero;f = SequenceEmpty;\
                     g = SequenceInsert f e;y = ConcatFromSequence g axis=0";
    let body = message().field(1, node("z = Mul x x")).field(12, message().field(1, "z"));
    let choice =
        node("y = If c").field(5, message().field(1, "then_branch").field(6, body).int(20, 5));
    [
        (
            "SplitToSequence SequenceErase SequenceAt SequenceConstruct SequenceEmpty \
             SequenceInsert ConcatFromSequence",
            sequences.split(';').fold(start(21).initializer("zero", "0"), File::node),
        ),
        ("If", start(21).initializer("c", "true").with(1, choice)),
        ("Upsample", start(9).initializer("s", "[2.5]").node("y = Upsample x s mode=linear")),
    ]
}

fn samples() -> impl Iterator<Item = Sample> {
    let plain = operator_names().flat_map(|name| PLAIN.map(|x| sample(&format!("{name}; {x}"))));
    let listed = cases(VALUES).map(|case| Sample::of(&case.call, &case.file()));
    let special = special_samples().map(|(call, file)| Sample::of(call, &file).expect(call));
    plain.chain(listed).flatten().chain(special).chain(larger_samples())
}

#[test]
fn each_operator_that_has_a_gradient_agrees_with_finite_differences() {
    let mut unchecked = BTreeSet::from_iter(operator_names());
    for Sample { call, graph, leaves } in samples() {
        if checked_slopes(&graph, leaves, Dice::new(1)).iter().any(|slope| slope.abs() > 1e-4) {
            unchecked.retain(|name| call.split(' ').all(|word| word != *name));
        }
    }
    let exempt = BTreeSet::from_iter(WITHOUT_GRADIENTS.split_whitespace());
    let odd = Vec::from_iter(unchecked.symmetric_difference(&exempt));
    assert!(odd.is_empty(), "{odd:?} need a case with a gradient, or are wrongly exempt");
}

/// An operator that seemed to mix rows would make the default micro-batch the whole batch.
#[test]
fn operators_keep_rows_apart_unless_they_are_meant_to_mix_them() {
    let mixes = |sample: &Sample| {
        let live = sample.graph.live();
        let mut inputs = live.iter().filter(|x| matches!(x.op(), Op::Input(_)));
        inputs.all(|x| x.size(0) == 2) && !Rows::follow(&live, 2).mixers.is_empty()
    };
    let mixers = Vec::from_iter(larger_samples().filter(mixes).map(|sample| sample.call));
    assert_eq!(mixers, ["MeanVarianceNormalization"]);
}

fn all_agree_on(device: DeviceId) {
    let calls = Vec::from_iter(LARGER.trim().lines());
    // Rounding can change which element is largest.
    check_all(calls.into_iter().filter(|line| !line.starts_with("TopK")), |line| {
        sample(line).unwrap().assert_agrees(device, Precision::Bf16);
    });
    for sample in samples() {
        println!("{}", sample.call);
        sample.assert_agrees(device, Precision::F32);
    }
}

#[test]
fn each_compiled_operator_agrees_with_the_evaluator() {
    all_agree_on(Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn each_operator_agrees_with_the_evaluator_on_a_gpu() {
    all_agree_on(GPU);
}

/// The counts of the different works, and of the bytes of scratch memory, in a long LSTM.
fn lstm_costs(steps: usize) -> (usize, usize) {
    let file = File::new(21).input("x", "0.").input("w", "0.").node("y = LSTM x w r");
    let shapes = [("x", vec![steps, 2, 8]), ("w", vec![1, 512, 8])];
    let recurrence = header("r", 1, &[1, 512, 128]).field(9, vec![0; 4 * 512 * 128]);
    let (model, _folder) = file.with(5, recurrence).open();
    let graph =
        model.graph(&shapes.map(|(name, shape)| (name.into(), shape)).into(), "y", Mode::Training);
    let (.., compiled) = compile_with_gradients(&graph.unwrap(), Precision::F32);
    let tasks = compiled.forward.tasks.iter().chain(&compiled.backward.tasks);
    (
        HashSet::<_>::from_iter(tasks.map(|task| &task.work)).len(),
        compiled.bytes_used(Arena::Scratch, Residence::Device),
    )
}

#[test]
fn the_steps_of_a_recurrent_layer_share_their_kernels_and_one_weight_gradient() {
    let ((few_works, _), (works, scratch_bytes)) = (lstm_costs(10), lstm_costs(300));
    assert_eq!(works, few_works);
    let gates_bytes = 300 * 2 * 512 * 4;
    assert!(scratch_bytes < 4 * gates_bytes, "{scratch_bytes}");
}
