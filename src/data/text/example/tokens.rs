//! Rows that were tokenised already.

use minijinja::Value;
use serde::Serialize;

use super::row::TrackedRow;
use crate::data::error::Flaw;
use crate::data::read::{MASKS, flag};
use crate::objective::IGNORED;

const ADVICE: &str = "mend the column, or set `data.columns = { input_ids = \"\" }` to have the \
    row's text tokenised instead";

/// An example's tokens.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Encoded {
    pub ids: Vec<u32>,
    /// Which tokens are trained on. `None` if all are.
    pub targets: Option<Vec<bool>>,
}

/// A row's `input_ids` less their padding, with the targets that its labels and masks all allow.
pub fn read(row: &TrackedRow) -> Result<Encoded, Flaw> {
    let as_id = |value: &Value| u32::try_from(i32::try_from(integer(value)?).ok()?).ok();
    let ids = values(row, "input_ids", "token ids", as_id)?;
    let for_each_token = |name: &str, length: usize| {
        if length == 0 || length == ids.len() {
            return Ok(());
        }
        let what = format!("`{name}` has {length} values, but `input_ids` has {}", ids.len());
        Err(Flaw::new(what, ADVICE))
    };
    let mask = |name: &str| {
        let mask = values(row, name, "zeros and ones", flag)?;
        for_each_token(name, mask.len()).map(|()| mask)
    };

    let attended = mask("attention_mask")?;
    let start = attended.iter().take_while(|&&is_real| !is_real).count();
    let end = ids.len() - attended[start..].iter().rev().take_while(|&&is_real| !is_real).count();
    if attended.get(start..end).is_some_and(|real| real.contains(&false)) {
        return Err(Flaw::new("`attention_mask` hides tokens within the text", ADVICE));
    }
    let positions = values(row, "position_ids", "integers", integer)?;
    for_each_token("position_ids", positions.len())?;
    let restarts =
        |real: &[i64]| real.windows(2).any(|pair| pair[1].checked_sub(1) != Some(pair[0]));
    if positions.get(start..end).is_some_and(restarts) || row.list("seq_lengths")?.len() > 1 {
        return Err(Flaw::new(
            "`position_ids` or `seq_lengths` says that the row holds several documents",
            "give each document a row of its own, and troupe will pack them",
        ));
    }

    let labels = values(row, "labels", "integers", integer)?;
    for_each_token("labels", labels.len())?;
    let is_other =
        |&at: &usize| labels.get(at).is_some_and(|x| ![IGNORED, ids[at].into()].contains(x));
    if let Some(at) = (start..end).find(is_other) {
        return Err(Flaw::new(
            format!("`labels` has {} where `input_ids` has {}, at index {at}", labels[at], ids[at]),
            "a label is the token at its own position, or -100; the loss shifts the labels itself",
        ));
    }
    let masks = MASKS.iter().map(|name| mask(name)).collect::<Result<Vec<_>, _>>()?;
    let is_target = |at: usize| {
        labels.get(at) != Some(&IGNORED) && masks.iter().all(|mask| mask.get(at) != Some(&false))
    };
    let targets = Vec::from_iter((start..end).map(is_target));
    // No first token is a target, so masking only that one leaves a plain document.
    let has_prompt = targets.iter().skip(1).any(|is_target| !is_target);
    Ok(Encoded { ids: ids[start..end].into(), targets: has_prompt.then_some(targets) })
}

fn values<T>(
    row: &TrackedRow,
    name: &str,
    expected: &str,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<Vec<T>, Flaw> {
    let converted: Option<_> = row.list(name)?.iter().map(convert).collect();
    converted.ok_or_else(|| Flaw::new(format!("`{name}` is not a list of {expected}"), ADVICE))
}

fn integer(value: &Value) -> Option<i64> {
    value.as_i64().filter(|_| value.is_number())
}
