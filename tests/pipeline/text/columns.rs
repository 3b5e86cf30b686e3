//! The columns and files of a language model's text: each is honoured, refused or named.

use std::fs;
use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::json;

use super::chats::{EXCHANGE, TOOL_USE, exchange, project, says, show, with};

/// `Q: 2+2? 4`.
const IDS: [i64; 9] = [48, 25, 220, 17, 10, 17, 30, 220, 19];

#[test]
fn tokenised_rows_train_on_what_their_labels_and_masks_allow() {
    let labels = [&[-100; 8][..], &[19]].concat();
    let mask = [0, 0, 0, 0, 0, 0, 0, 0, 1];
    let padded = [&[0][..], &IDS, &[0]].concat();
    let project = project([
        json!({"text": "Q: 2+2? 4", "input_ids": IDS, "labels": labels}),
        json!({"input_ids": IDS, "labels": labels}),
        json!({"input_ids": IDS, "completion_mask": mask}),
        json!({"input_ids": IDS, "labels": IDS, "assistant_masks": mask}),
        json!({"input_ids": padded, "attention_mask": [0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0]}),
    ]);
    let shown = show(&project, &[]).documents;
    assert_eq!(shown[..4], ["Q: 2+2? ⟦4⟧"; 4]);
    assert_eq!(shown[4], "Q⟦: 2+2? 4⟧");
    project.write("a.csv", format!("input_ids,labels\n\"{IDS:?}\",\"{labels:?}\"\n"));
    assert_eq!(show(&project, &["data.train=a.csv"]).documents, ["Q: 2+2? ⟦4⟧"]);
}

#[test]
fn a_row_or_a_turn_that_is_switched_off_is_not_trained_on() {
    let answered = |answer, label| json!({"prompt": [says("user", "When?")], "completion": [says("assistant", answer)], "label": label});
    let project = project([
        answered("At six.", true),
        answered("Never.", false),
        with(exchange(), json!({"train": "False"})),
        with(exchange(), json!({"weight": 0.0})),
    ]);
    let shown = show(&project, &[]);
    assert_eq!(shown.documents, [EXCHANGE]);
    assert!(shown.notes.contains("1 row not trained on, as `label` says"), "{}", shown.notes);

    for switch in [json!({"loss": false}), json!({"train": 0}), json!({"masked": true})] {
        let mut row = exchange();
        let context = [says("user", "a"), with(says("assistant", "b"), switch)];
        row["messages"].as_array_mut().unwrap().splice(0..0, context);
        project.write("data.jsonl", row.to_string());
        let expected = format!("<|turn|>user:a<|end|><|turn|>assistant:b<|end|>{EXCHANGE}");
        assert_eq!(show(&project, &[]).documents, [expected]);
    }
}

#[test]
fn a_known_column_or_key_that_cannot_be_honoured_is_refused() {
    let turn =
        |role, keys| json!({"messages": [with(says(role, "a"), keys), says("assistant", "b")]});
    for (row, words) in [
        (json!({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}), "`labels` has 2"),
        (json!({"input_ids": [1, 2, 3], "loss_mask": [1]}), "`loss_mask` has 1 values"),
        (json!({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}), "`attention_mask`"),
        (json!({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}), "several documents"),
        (json!({"text": "ab", "labels": [1, 2]}), "`labels`, but no `input_ids`"),
        (json!({"text": "ab", "label": 0}), "`label` is `0`"),
        (with(exchange(), json!({"weight": 0.5})), "`weight` is `0.5`"),
        (with(exchange(), json!({"images": ["a.png"]})), "`images`"),
        (json!({"text": "ab", "chosen": "b", "rejected": "c"}), "`chosen`"),
        (turn("assistant", json!({"weight": 2})), "`weight` is `2`"),
        (
            turn("assistant", json!({"function_call": {"name": "f", "arguments": "{'a'"}})),
            "valid JSON",
        ),
        (json!({"prompt": "a ".repeat(1 << 22), "completion": "b"}), "limit of 8 MiB"),
        (turn("user", json!({"train": true})), "`train` asks"),
    ] {
        project([row]).assert_refused(&[], &["data.jsonl, line 1", words]);
    }
}

#[test]
fn the_job_says_which_column_is_which() {
    let project = project([json!({"Question": "a", "answer": "b", "text": "c", "label": 3})]);
    project.write("a.csv", "Title\nquestion;answer;prompt\na;b;c\n");
    project.write("b.jsonl", exchange().to_string());
    let columns = "data.columns={ prompt = 'question', completion = 'answer', label = '' }";
    let shown = show(&project, &[columns, "data.train=['a.csv', 'b.jsonl', 'data.jsonl']"]);
    assert_eq!(shown.documents, ["a⟦b<|end|>⟧", EXCHANGE, "a⟦b<|end|>⟧"]);
    assert!(shown.notes.contains("unused columns: `label`, `prompt`, `text`"), "{}", shown.notes);

    project.assert_refused(&["data.columns={ question = 'prompt' }"], &["called `question`"]);
    project.assert_refused(&["data.columns={ text = 'txet', label = '' }"], &["called `txet`"]);
}

/// datasets 5.2 wrote the file. It stores objects whose keys differ in Parquet's JSON type.
#[test]
fn parquets_json_type_is_parsed() {
    let project = project([]);
    project.write("a.parquet", fs::read("tests/fixtures/chats/json-type.parquet").unwrap());
    let second = TOOL_USE.replace(r#""port": "Brest""#, r#""day": 2"#);
    assert_eq!(show(&project, &["data.train=a.parquet"]).documents, [TOOL_USE, &second]);
}

#[test]
fn zstandard_is_read_in_a_folder_and_by_name() {
    let project = project([]);
    let compressed = |text: &str| zstd::encode_all(text.as_bytes(), 1).unwrap();
    project.write("data/a.jsonl", r#"{"text": "a"}"#);
    project.write(
        "data/b.jsonl.zst",
        [r#"{"text": "b"}"#, r#"{"text": "c"}"#].map(compressed).concat(),
    );
    project.write("data/c.csv.zst", compressed("text\nd\n"));
    project.write("data/d.txt.zst", compressed("e"));
    let expected = ["a", "b", "c", "d", "e"].map(|text| format!("{text}⟦<|end|>⟧"));
    assert_eq!(show(&project, &["data.train=data"]).documents, expected);
    assert_eq!(show(&project, &["data.train=data/b.jsonl.zst"]).documents, expected[1..3]);
}

#[test]
fn a_small_file_that_expands_without_end_is_refused() {
    let project = project([]);
    let rows = format!("{{\"text\": \"{}\"}}\n", "a ".repeat(1 << 19));
    project.write("a.jsonl.zst", zstd::encode_all(rows.as_bytes(), 1).unwrap().repeat(64));
    project.assert_refused(&["data.train=a.jsonl.zst"], &["a.jsonl.zst", "500 times its size"]);

    let mut blank = GzEncoder::new(Vec::new(), flate2::Compression::default());
    blank.write_all(&vec![b' '; 1 << 20]).unwrap();
    project.write("b.jsonl.gz", blank.finish().unwrap().repeat(17));
    project.assert_refused(&["data.train=b.jsonl.gz"], &["b.jsonl.gz", "limit of 16 MiB"]);
}
