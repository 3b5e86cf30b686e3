//! Whatever is done to a sound file, the result is a graph or an error, never a panic.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tempfile::TempDir;
use troupe::graph::Mode;
use troupe::model::onnx::{OnnxModel, operator_names};

use crate::cases::{Case, VALUES, cases};
use crate::file::{Feed, File, import, run};

/// Imports the file; and if that works, runs it unless it is huge.
fn exercise(path: &Path, feed: &Feed) {
    let Ok(model) = OnnxModel::open(path) else { return };
    model.untied();
    let Ok(graph) = import(&model, feed, "y", Mode::Training) else { return };
    let is_fed = |input: &troupe::signature::Input| {
        feed.get(&input.name).is_some_and(|x| x.iter().all(|x| x.dtype() == input.dtype))
    };
    let is_small =
        |x: &troupe::graph::Value| x.shape().iter().all(|&n| n < 999) && x.elements() < 9999;
    if model.inputs().iter().all(is_fed) && graph.live().iter().all(is_small) {
        run(&model, feed, "y").unwrap();
    }
}

const NUMBERS: &[i64] = &[0, 1, 2, 3, 4, -1, -2, -3, 1 << 20, 1 << 40, i64::MAX, i64::MIN];
const SHAPES: &[&str] = &[
    "[]",
    "[0]",
    "[1]",
    "[2]",
    "[1, 1]",
    "[2, 2]",
    "[0, 2]",
    "[2, 0]",
    "[1, 2, 2]",
    "[1, 0, 2]",
    "[1, 2, 0]",
    "[1, 2, 2, 2]",
    "[0, 1, 2, 2]",
    "[1, 0, 2, 2]",
    "[1, 1, 0, 2]",
    "[1, 1, 2, 0]",
    "[1099511627776]",
    "[1099511627776, 1]",
    "[0, 1099511627776]",
    "[1, 1, 1048576, 1048576]",
    "[1, 1099511627776, 1, 1]",
    "[1, 1, 1099511627776, 1]",
    "[1, 1099511627776, 1]",
];

#[derive(Clone, Debug)]
enum Change {
    Operator(String),
    Attribute(String),
    /// An operand becomes these integers.
    List(Index, Vec<i64>),
    /// An operand becomes this number, spread over this shape.
    Spread(Index, &'static str, &'static str),
}

fn change() -> impl Strategy<Value = Change> {
    let names = operator_names().map(String::from);
    let attributes = "axis k group blocksize num_groups batch_dims p to keepdims q_num_heads \
                      rotary_embedding_dim ignore_index allowzero";
    let attributes = select(attributes.split(' ').collect::<Vec<_>>());
    let (number, fills) = (|| select(NUMBERS), select(&["$1", "1", "-1", "1.", "true"][..]));
    prop_oneof![
        1 => select(names.collect::<Vec<String>>()).prop_map(Change::Operator),
        1 => (attributes, number()).prop_map(|(name, x)| Change::Attribute(format!("{name}={x}"))),
        1 => (any::<Index>(), prop::collection::vec(number(), 0..5)).prop_map(|(i, x)| Change::List(i, x)),
        3 => (any::<Index>(), fills, select(SHAPES)).prop_map(|(i, x, to)| Change::Spread(i, x, to)),
    ]
}

fn changed(case: &Case, changes: &[Change]) -> File {
    let mut call: Vec<_> = case.call.split(' ').map(String::from).collect();
    let (mut file, mut names) = case.operands_in(File::new(29));
    for (step, change) in changes.iter().enumerate() {
        let (name, count) = (format!("changed{step}"), names.len());
        match change {
            Change::Operator(operator) => call = vec![operator.clone()],
            Change::Attribute(text) => call.insert(1, text.clone()),
            Change::List(slot, list) => {
                file = file.initializer(&name, &format!("{list:?}"));
                names[slot.index(count)] = name;
            }
            Change::Spread(slot, fill, shape) => {
                file = file.operand(&format!("fill{step}"), fill);
                file = file.initializer(&format!("shape{step}"), shape);
                file = file.node(&format!("{name} = Expand fill{step} shape{step}"));
                names[slot.index(count)] = name;
            }
        }
    }
    file.node(&format!("y = {} {}", call.join(" "), names.join(" ")))
}

fn case(index: Index) -> Case {
    cases(VALUES).nth(index.index(cases(VALUES).count())).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: ProptestConfig::default().cases * 8,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn changed_operands_and_attributes_never_panic(
        index: Index,
        changes in prop::collection::vec(change(), 1..5),
    ) {
        let (case, folder) = (case(index), TempDir::new().unwrap());
        let file = changed(&case, &changes);
        exercise(&file.save(folder.path()), &file.feed);
    }

    #[test]
    fn changed_bytes_never_panic(index: Index, changes: [(Index, u8); 2]) {
        let (file, folder) = (case(index).file(), TempDir::new().unwrap());
        let (mut bytes, path) = (file.bytes(), folder.path().join("model.onnx"));
        for (place, byte) in changes {
            *place.get_mut(&mut bytes) = byte % 32;
        }
        std::fs::write(&path, bytes).unwrap();
        exercise(&path, &file.feed);
        if let Ok(model) = OnnxModel::open(&path) {
            // The folder is absent, so this stops short of the disk.
            model.write(&BTreeMap::new(), &folder.path().join("absent/out")).unwrap_err();
        }
    }
}
