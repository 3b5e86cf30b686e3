//! Losses on tokens: the model must not see the token that it is to predict.

use std::path::absolute;

use crate::exports::losses;
use crate::file::stored;
use crate::inputs::text_project;
use crate::net::{Net, integers};
use crate::project::Project;

const NOT_CAUSAL: [&str; 2] = ["is not causal", "`input_ids`"];
const ATTENTION: &str =
    "k = Transpose x perm=[0,2,1]; s = MatMul x k; @; p = Softmax s; x = MatMul p x";
const CONVOLUTION: &str =
    "x = Transpose x perm=[0,2,1]; x = Conv x w:4x4x3 pads=@; x = Transpose x perm=[0,2,1]";
/// Whether a query may see a key, in rows of six.
const SEEN: &str =
    "keys = Range 0 6 1; queries = Unsqueeze keys [1]; seen = LessOrEqual keys queries";

/// A language model with these nodes between its embedding and its head.
fn net(inputs: &[(&str, &str)], nodes: &str) -> Net {
    let net = Net::new(inputs).weight("zero", "[0.]");
    let net = net.layer("embed", &format!("x = Gather table:9x4 {}", inputs[0].0));
    net.layer("mix", nodes).layer("head", "x = MatMul x w:4x9")
}

fn language_model(nodes: &str) -> Project {
    let columns = [("input_ids", integers("ids", &[4, 6], 9))];
    Project::new(&net(&[("input_ids", "0")], nodes).file(), &columns).with(&["loss.kind=causal_lm"])
}

#[test]
fn a_model_that_reads_later_tokens_is_no_causal_lm() {
    for nodes in [
        ATTENTION.replace('@', ""),
        CONVOLUTION.replace('@', "[1,1]"),
        "m = ReduceMean x [1]; x = Add x m".into(),
        "x = CumSum x 1 reverse=1".into(),
        // The path is closed at first, and training would open it.
        "m = ReduceMean x [1]; m = Mul m zero; x = Add x m".into(),
    ] {
        language_model(&nodes).assert_refused(&[], &NOT_CAUSAL);
    }
}

#[test]
fn a_bidirectional_model_on_text_is_refused() {
    let project = text_project("1 2 3 4 5 6 7 8 1 2 3 4").with(&["data.sequence_length=6"]);
    net(&[("input_ids", "0")], &ATTENTION.replace('@', "")).file().save(&project.path(""));
    project.assert_refused(&[], &NOT_CAUSAL);
}

#[test]
fn every_way_of_being_causal_is_accepted() {
    for nodes in [
        ATTENTION.replace('@', &format!("{SEEN}; s = Where seen s -3e38")),
        ATTENTION.replace('@', &format!("{SEEN}; b = Where seen 0. -10000.; s = Add s b")),
        "k = Transpose x perm=[0,2,1]; s = MatMul x k; s = Trilu s upper=0; x = MatMul s x".into(),
        CONVOLUTION.replace('@', "[2,0]"),
        "x = CumSum x 1".into(),
    ] {
        assert_eq!(losses(&language_model(&nodes), "run", &[]).len(), 3, "{nodes}");
    }
}

#[test]
fn an_encoder_and_a_prefix_with_no_targets_may_be_read_both_ways() {
    let ids = integers("ids", &[4, 6], 9);
    let inputs = [("decoder_input_ids", "0"), ("input_ids", "0")];
    let encoder = "e = Gather table input_ids; e = ReduceMean e [1]; x = Add x e";
    let columns = inputs.map(|(name, _)| (name, ids.clone()));
    let settings = ["loss.kind=causal_lm", "loss.target=decoder_input_ids"];
    assert_eq!(
        losses(&Project::new(&net(&inputs, encoder).file(), &columns), "run", &settings).len(),
        3
    );

    let prefix =
        format!("{SEEN}; early = Less keys 3; seen = Or seen early; s = Where seen s -3e38");
    let project = language_model(&ATTENTION.replace('@', &prefix));
    project.assert_refused(&[], &NOT_CAUSAL);
    let columns = [
        ("input_ids", stored("[[1, 2, 3, 4, 5, 6]]")),
        ("labels", stored("[[-100, -100, -100, 4, 5, 6]]")),
    ];
    project.write_columns("train.safetensors", &columns);
    assert_eq!(losses(&project, "run", &[]).len(), 3);
}

#[test]
fn labels_that_are_shifted_already_are_not_shifted_again() {
    let project = language_model("x = Tanh x");
    let columns = [("input_ids", stored("[[1, 2, 3, 4]]")), ("labels", stored("[[2, 3, 4, 5]]"))];
    project.write_columns("train.safetensors", &columns);
    project.assert_refused(&[], &["already holds each next token", "\"cross_entropy\""]);
    assert_eq!(losses(&project, "run", &["loss.kind=cross_entropy"]).len(), 3);
}

#[test]
fn only_causal_lm_trains_on_chats_and_text() {
    let model = format!("model.path={}", absolute("tests/fixtures/chat-model").unwrap().display());
    let text = text_project("1 2 3 4 5 6 7 8 9 10").with(&["data.sequence_length=5"]);
    let ids = language_model("x = Tanh x").with(&[&model, "loss.target=input_ids"]);
    let chats =
        language_model("x = Tanh x").with(&[&model, "data.train=chats.jsonl", "data.cache=cache"]);
    chats.write(
        "chats.jsonl",
        r#"{"messages": [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At six."}]}"#,
    );
    let advice = "`loss.kind = \"causal_lm\"`";
    ids.assert_refused(&["loss.kind=cross_entropy"], &[advice]);
    for project in [text, chats] {
        for kind in ["cross_entropy", "mse", "bce_with_logits"] {
            project.assert_refused(&[&format!("loss.kind={kind}")], &[kind, advice]);
        }
    }
}
