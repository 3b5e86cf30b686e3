//! `docs/reference/operators.md`: the table of operators, and then the counts from `standard.rs`.

use troupe::model::onnx::reference;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/operators.md");
const COUNTS: &str = "\n## ONNX's own tests\n\n";

/// Without new `counts`, the page keeps its own.
pub fn assert_current(counts: Option<&str>) {
    let old = std::fs::read_to_string(PATH).unwrap().replace("\r\n", "\n");
    let counts = counts.or(old.split_once(COUNTS).map(|(_, counts)| counts)).unwrap_or_default();
    let new = [&reference(), COUNTS, counts].concat();
    match std::env::var_os("UPDATE_DOCS") {
        Some(_) => std::fs::write(PATH, new).unwrap(),
        None => assert!(old == new, "{PATH} is out of date: run this test with UPDATE_DOCS=1"),
    }
}

#[test]
fn the_reference_page_is_current() {
    assert_current(None);
}
