//! Documents to rows.

use std::io::{Seek, SeekFrom, Write};

use super::*;
use crate::data::Order;
use crate::data::content::Occurrence;

#[test]
fn packed_documents_restart_their_positions_and_never_predict_each_other() {
    let fixture = Fixture::new();
    fixture.write_rows("a.jsonl", texts([3, 7, 4]));
    let data = fixture.rows("a.jsonl", "", 9).unwrap();
    let (a, x) = (column(&data, "input_ids", 0)[1], IGNORED);
    assert_eq!(
        (data.rows(), data.documents(), data.real_tokens(&[0, 1, 0])),
        (2, Some(3), Some(21))
    );
    assert_eq!(Vec::from_iter(data.columns().into_keys()), ["input_ids", "labels", "position_ids"]);
    assert_eq!(column(&data, "input_ids", 0), [BOS, a, EOS, BOS, a, a, EOS, 0, 0]);
    assert_eq!(column(&data, "labels", 0), [x, a, EOS, x, a, a, EOS, x, x]);
    assert_eq!(column(&data, "position_ids", 0), [0, 1, 2, 0, 1, 2, 3, 0, 1]);
    assert_eq!([0, 2, 3, 8].map(|offset| data.place(0, offset).number), [1, 1, 3, 3]);
}

#[test]
fn an_end_that_shares_the_paddings_id_is_a_target_and_no_padding_is() {
    let fixture = Fixture::new();
    fixture.write("tokenizer_config.json", r#"{"eos_token": "<s>", "pad_token": "<s>"}"#);
    fixture.write_rows("a.jsonl", texts([3, 3]));
    let data = fixture.rows("a.jsonl", "pack = false", 6).unwrap();
    let (a, x) = (column(&data, "input_ids", 0)[1], IGNORED);
    assert_eq!((data.rows(), data.documents()), (2, None));
    assert_eq!(column(&data, "input_ids", 1), [0, a, 0, 0, 0, 0]);
    assert_eq!(column(&data, "labels", 1), [x, a, 0, x, x, x]);
    assert_eq!(column(&data, "attention_mask", 1), [1, 1, 1, 0, 0, 0]);
}

#[test]
fn packing_keeps_every_document_once_and_fills_its_rows() {
    let fixture = Fixture::new();
    let lengths = Order::new(1000, 0, true).rows(0..1000).into_iter().map(|n| 3 + n * n / 8100);
    let mut lengths = Vec::from_iter(lengths);
    fixture.write_rows("a.jsonl", texts(lengths.clone()));
    let data = fixture.rows("a.jsonl", "", 128).unwrap();
    let mut packed = Vec::new();
    for row in 0..data.rows() {
        let positions = column(&data, "position_ids", row);
        let real = &positions[..data.real_tokens(&[row]).unwrap()];
        packed.extend(real.chunk_by(|_, &next| next > 0).map(<[i64]>::len));
        assert!(positions.iter().filter(|&&at| at == 0).count() <= data.documents().unwrap());
    }
    lengths.sort();
    packed.sort();
    assert_eq!(packed, lengths);
    let report = data.report().unwrap();
    assert!(report.tokens as f64 > 0.99 * (report.rows * report.length) as f64, "{report}");
}

#[test]
fn a_long_text_is_split_unless_the_job_says_otherwise() {
    let fixture = Fixture::new();
    fixture.write_rows("a.jsonl", ["ab", "", "cdefghi"].map(|text| json!({"text": text, "id": 1})));
    let rows = |more: &str| fixture.rows("a.jsonl", &format!("pack = false\n{more}"), 4);
    for (more, expected, report) in [
        (
            "",
            &["<s>⟦ab</s>⟧", "<s>⟦cde⟧", "f⟦ghi⟧"][..],
            "3 rows read, 0 dropped as too long, 1 split, 1 left",
        ),
        ("too_long = 'truncate'", &["<s>⟦ab</s>⟧", "<s>⟦cde⟧"], "1 truncated"),
        ("too_long = 'drop'", &["<s>⟦ab</s>⟧"], "1 dropped"),
    ] {
        let data = rows(more).unwrap();
        assert_eq!(fixture.shown(&data), expected);
        assert!(data.report().unwrap().to_string().contains(report), "{}", data.report().unwrap());
    }
    fixture
        .assert_refused(rows("too_long = 'error'"), &["a.jsonl, line 3", "sequence_length = 9`"]);
}

#[test]
fn a_few_long_conversations_are_dropped_but_many_are_an_error() {
    let (fixture, long) = (Fixture::new(), "b".repeat(50));
    let write = |short| {
        let chats = [chat(&["a", &long]), chat(&["unanswered"])];
        fixture.write_rows("a.jsonl", vec![chat(&["a", "b"]); short].into_iter().chain(chats));
    };
    write(19);
    let report = fixture.rows("a.jsonl", "", 48).unwrap().report().unwrap();
    assert_eq!(
        (report.read, report.dropped, report.without_targets, report.targets),
        (21, 1, 1, 38)
    );
    write(18);
    fixture.assert_refused(fixture.rows("a.jsonl", "", 48), &["1 of 19", "line 19", "73 all"]);
    assert_eq!(fixture.rows("a.jsonl", "too_long = 'drop'", 48).unwrap().rows(), 9);
}

#[test]
fn an_answer_cut_short_gets_no_end_and_data_with_no_answer_left_is_refused() {
    let fixture = Fixture::new();
    fixture.write_rows("a.jsonl", [chat(&["a", "bcdef"])]);
    let cut = |length| fixture.rows("a.jsonl", "too_long = 'truncate'", length);
    assert_eq!(fixture.shown(&cut(23).unwrap()), ["<s>user: a<|end|>\nassistant: ⟦bc⟧"]);
    fixture.assert_refused(cut(21), &["no row of", "a.jsonl", "1 left without targets"]);
    fixture.write("a.jsonl", "\n");
    fixture.assert_refused(cut(21), &["0 rows read"]);
}

#[test]
fn the_usual_length_fits_all_but_outliers_and_very_long_texts() {
    let fixture = Fixture::new();
    for (usual, longest, expected) in [(10, 10, 64), (100, 180, 192), (100, 900, 128)] {
        fixture.write_rows("a.jsonl", texts([usual; 99].into_iter().chain([longest])));
        assert_eq!(fixture.corpus("a.jsonl", "").unwrap().wanted_length(), expected);
    }
    for (longest, expected) in [(900, 960), (5000, 1024)] {
        fixture.write_rows("a.jsonl", texts([10, 10, longest]));
        assert_eq!(fixture.corpus("a.jsonl", "").unwrap().wanted_length(), expected);
    }
}

#[test]
fn text_for_an_onnx_model_is_one_stream_and_its_conversations_get_a_row_each() {
    let fixture = Fixture::for_onnx();
    fixture.write("0.txt", "abcd");
    fixture.write("1.txt", "");
    fixture.write("2.txt", "\u{feff}efghi\n");
    let data = fixture.rows("*.txt", "", 3).unwrap();
    assert_eq!(fixture.shown(&data), ["⟦abc⟧", "⟦def⟧", "⟦ghi⟧"]);
    assert_eq!((data.documents(), data.report().unwrap().leftover), (None, 1));
    for (name, expected) in
        [("attention_mask", [1; 3]), ("position_ids", [0, 1, 2]), ("token_type_ids", [0; 3])]
    {
        assert_eq!(column(&data, name, 2), expected);
    }
    assert_eq!(
        [0, 1].map(|offset| data.place(1, offset).file),
        ["0.txt", "2.txt"].map(|x| fixture.path(x))
    );
    fixture.assert_refused(fixture.rows("*.txt", "", 11), &["0.txt and 2 more has 10 tokens"]);

    fixture.write_rows("a.jsonl", texts([3, 5]));
    assert_eq!(
        fixture.shown(&fixture.rows("a.jsonl", "", 4).unwrap()),
        ["⟦<s>a</s><s>⟧", "⟦aaa</s>⟧"]
    );
    fixture.write_rows("a.jsonl", vec![chat(&["a", "b"]); 2]);
    let data = fixture.rows("a.jsonl", "", 64).unwrap();
    assert_eq!((data.rows(), data.documents()), (2, None));
}

#[test]
fn flat_files_are_windows_of_their_ids() {
    let fixture = Fixture::new();
    fixture.write("0.bin", [1, 0, 2, 0, 3, 0, 0, 1]);
    fixture.write("1.bin", [4, 0, 255, 255]);
    let data = fixture.rows("*.bin", "token_type = 'u16'", 3).unwrap();
    assert_eq!((data.rows(), data.documents()), (2, None));
    assert_eq!(column(&data, "labels", 1), [256, 4, 65535]);
    assert_eq!(data.extremes("input_ids", None).unwrap()[1], Occurrence { value: 65535, row: 1 });
    assert!(data.place(1, 2).to_string().ends_with("1.bin, token 1"));
    let wide = fixture.rows("*.bin", "token_type = 'u32'", 3).unwrap();
    assert_eq!(column(&wide, "input_ids", 0), [0x2_0001, 0x100_0003, 0xffff_0004]);
    fixture.assert_refused(fixture.corpus("0.bin", ""), &["`data.token_type`"]);
    fixture.write("0.bin", [1, 0, 2]);
    fixture.assert_refused(fixture.corpus("0.bin", "token_type = 'u16'"), &["0.bin has 3 bytes"]);
}

#[test]
#[ignore = "needs time to read a sparse file of 8 GiB"]
fn tokens_past_two_to_the_32_are_reached() {
    let fixture = Fixture::new();
    let mut file = fs::File::create(fixture.path("a.bin")).unwrap();
    file.seek(SeekFrom::Start(2 << 32)).unwrap();
    file.write_all(&[1, 0, 2, 0, 9, 0, 4, 0]).unwrap();
    let data = fixture.rows("a.bin", "token_type = 'u16'", 4).unwrap();
    assert_eq!(data.rows(), (1 << 30) + 1);
    assert_eq!(column(&data, "input_ids", 1 << 30), [1, 2, 9, 4]);
    assert_eq!(data.extremes("input_ids", None).unwrap()[1], Occurrence { value: 9, row: 1 << 30 });
    assert_eq!(data.place(1 << 30, 2).number, (1 << 32) + 2);
}
