//! The loads and stores in the source of a generated kernel, such as
//! `store<true>(a2 + (8 + over(row, 4) * 64 + (column) * 1), …)`.

use super::report::{Rule, fail};

/// The bytes from the lowest to the highest that one load or store touches.
pub struct Span {
    /// From the argument's address.
    pub offset_bytes: isize,
    pub bytes: usize,
    pub writes: bool,
    pub is_f32: bool,
}

/// Whether a parameter has a name such as `a2`.
pub fn is_argument(variable: &str) -> bool {
    variable.strip_prefix('a').is_some_and(|number| number.parse::<usize>().is_ok())
}

/// The value of a `constexpr`.
pub fn constant(source: &str, name: &str) -> usize {
    let (_, rest) = source.split_once(&format!(" {name} = ")).expect("the source has the constant");
    integers(rest).next().unwrap() as usize
}

/// Each use of the argument `variable`, of the type `ty`, in a kernel's `body`.
pub fn spans(source: &str, body: &str, ty: &str, variable: &str) -> Vec<Span> {
    let ty = ty.trim_start_matches("const ");
    let element_bytes = match ty {
        "i64*" => 8,
        "float*" => 4,
        "bf16*" | "f16*" => 2,
        _ => 1,
    };
    let grid = ["ROWS", "COLUMNS"].map(|name| constant(source, name) as isize);
    let is_use = |line: &&str| line.split(|c: char| !c.is_alphanumeric()).any(|x| x == variable);
    let span = |line: &str| {
        let position = line.split_once(&format!("({variable} + ")).map(|(_, rest)| rest);
        let Some([lowest, highest]) = position.and_then(|text| bounds(bracketed(text)?, grid))
        else {
            fail(Rule::Usage, format_args!("the stand-in cannot read `{}`", line.trim()))
        };
        Span {
            offset_bytes: lowest * element_bytes,
            bytes: ((highest - lowest + 1) * element_bytes) as usize,
            writes: line.contains("store"),
            is_f32: ty == "float*",
        }
    };
    body.lines().filter(is_use).map(span).collect()
}

/// The least and the greatest value of a position, over a grid of so many rows and columns.
fn bounds(position: &str, [rows, columns]: [isize; 2]) -> Option<[isize; 2]> {
    // `i` moves within a vector of columns, so the range of `column` covers it.
    let position = position.replace("column + i", "column");
    let mut terms = position.split(" + ").filter(|term| !term.starts_with("Index(i)"));
    let mut bounds = [integers(terms.next()?).next()?; 2];
    for term in terms {
        let side = if term.contains("row") { rows } else { columns };
        let (size, stride) = match (term.split_once('(')?.0, &Vec::from_iter(integers(term))[..]) {
            ("", &[stride]) => (side, stride),
            ("over", &[inner, stride]) => (side / inner, stride),
            ("digit", &[_, size, stride]) => (size, stride),
            _ => return None,
        };
        bounds[usize::from(stride > 0)] += (size - 1) * stride;
    }
    Some(bounds)
}

/// What lies between the bracket that starts `text` and its partner.
fn bracketed(text: &str) -> Option<&str> {
    let (inside, mut depth) = (text.strip_prefix('(')?, 1);
    let end = inside.find(|c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        depth == 0
    })?;
    Some(&inside[..end])
}

fn integers(text: &str) -> impl Iterator<Item = isize> {
    text.split(|c: char| !c.is_ascii_digit() && c != '-').filter_map(|word| word.parse().ok())
}
