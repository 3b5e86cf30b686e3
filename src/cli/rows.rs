//! `troupe plan --show-rows`.

use std::ops::Range;

use miette::miette;
use serde::Serialize;

use super::arguments::JobArguments;
use super::output::{Result, print};
use crate::console::say;
use crate::data::{Codec, Dataset};
use crate::objective::IGNORED;
use crate::runner::data_reports;
use crate::tensor::Tensor;

#[derive(Serialize)]
struct ShownRow {
    row: usize,
    input_ids: Vec<i64>,
    labels: Vec<i64>,
    position_ids: Vec<i64>,
    /// How many of the row's last tokens are padding.
    padding: usize,
}

/// Prints the first `count` rows that training reads, or one epoch's if that is fewer.
pub fn show(arguments: &JobArguments, count: usize, as_json: bool) -> Result {
    let job = arguments.resolve_for_data()?;
    let problem = job.problem();
    let data = &problem.training;
    if !data.is_text() {
        let file = data.files()[0].display();
        let help = "its columns reach the model as they are";
        return Err(miette!(
            help = help,
            "`--show-rows` is for a language model's text, which {file} is not"
        )
        .into());
    }
    data_reports(data, None).iter().for_each(|report| say(format_args!("note: {report}")));
    let order = data.order(job.train.seed, job.data.shuffle);
    let rows = (0..count.min(data.rows()) as u64).map(|at| ShownRow::new(data, order.row(at)));
    if as_json {
        return print(serde_json::json!({ "rows": Vec::from_iter(rows) }));
    }

    // Flat token files may come with no tokenizer, and are then shown as ids.
    let codec = Codec::open(&job.data, problem.model.signature().language.as_ref()).ok();
    print("Tokens within ⟦ ⟧ are trained on.")?;
    for row in rows {
        let real = row.input_ids.len() - row.padding;
        print(format_args!("\nrow {}: {real} tokens and {} of padding", row.row, row.padding))?;
        for document in runs(0..real, |at| row.position_ids[at] == 0) {
            let place = data.place(row.row, document.start);
            print(format_args!("  {place}:\n    {}", row.marked(document, codec.as_ref())))?;
        }
    }
    Ok(())
}

impl ShownRow {
    fn new(data: &Dataset, row: usize) -> Self {
        let [input_ids, labels, position_ids] =
            ["input_ids", "labels", "position_ids"].map(|name| {
                let Ok(Tensor::I64(values)) = data.gather(name, &[row], None) else {
                    unreachable!("it is text")
                };
                Vec::from_iter(values)
            });
        let padding = input_ids.len() - data.real_tokens(&[row]).expect("it is text");
        Self { row, input_ids, labels, position_ids, padding }
    }

    /// The text of one document of the row, with the tokens that are trained on in brackets.
    fn marked(&self, document: Range<usize>, codec: Option<&Codec>) -> String {
        let is_target = |at: usize| at > document.start && self.labels[at] != IGNORED;
        // A token's text depends on those before it, so each run is decoded along with them.
        let text_before = |end: usize| {
            let ids = self.input_ids[document.start..end].iter().map(|&id| id as u32);
            match codec {
                Some(codec) => codec.decode(&Vec::from_iter(ids)),
                None => Vec::from_iter(ids.map(|id| id.to_string())).join(" "),
            }
        };
        let whole = text_before(document.end);
        let show = |run: Range<usize>| {
            let [start, end] =
                [run.start, run.end].map(|at| whole.floor_char_boundary(text_before(at).len()));
            let text = escaped(&whole[start.min(end)..end]);
            if is_target(run.start) { format!("⟦{text}⟧") } else { text }
        };
        runs(document.clone(), |at| is_target(at) != is_target(at - 1))
            .into_iter()
            .map(show)
            .collect()
    }
}

/// `range`, cut before each later position that `starts` a run.
fn runs(range: Range<usize>, starts: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let inner = range.clone().skip(1).filter(|&at| starts(at));
    let cuts: Vec<_> = [range.start].into_iter().chain(inner).chain([range.end]).collect();
    cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// Shows white space, and keeps a file's text from steering the terminal.
fn escaped(text: &str) -> String {
    let turns_text = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let escape = |c: char| match c.is_control() || c == '\\' || turns_text(c) {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect()
}
