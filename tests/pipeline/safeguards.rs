//! Inputs and destinations that would cost a user disk, files or a right result without a word.

use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::file::{File, node, stored};
use crate::holdout::{table, table_project, text_project, texts};
use crate::project::Project;

fn language_model() -> Project {
    let project = text_project().with(&["train.steps=1"]);
    project.write("data/a.jsonl", texts(0..8));
    project
}

#[test]
fn a_parquet_file_whose_dictionary_expands_without_end_is_refused() {
    let schema = parse_message_type("message m { required binary text (UTF8); }").unwrap();
    let properties = Arc::new(WriterProperties::default());
    let mut file = SerializedFileWriter::new(Vec::new(), schema.into(), properties).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let rows = vec![ByteArray::from("ab ".repeat(10_000).as_str()); 1000];
    column.typed::<ByteArrayType>().write_batch(&rows, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    let project = language_model();
    project.write("a.parquet", file.into_inner().unwrap());
    // 839 rows of 30,000 bytes are the first to pass 24 MiB.
    let words = ["a.parquet, row 838", "500 times its size", "dictionary"];
    project.assert_refused(&["data.train=a.parquet"], &words);
}

#[test]
fn a_file_that_expands_too_far_is_told_to_be_decompressed() {
    let project = language_model();
    let text = "a ".repeat(1 << 19);
    for (name, header, row) in [
        ("a.jsonl.zst", "", format!("{{\"text\": \"{text}\"}}\n")),
        ("a.csv.zst", "text\nfirst\n", format!("{text}\n")),
    ] {
        let [header, row] = [header, &row].map(|x| zstd::encode_all(x.as_bytes(), 1).unwrap());
        project.write(name, [header, row.repeat(64)].concat());
        let refused = project.attempt("prepare job.toml", &[&format!("data.train={name}")]);
        refused.assert_refusal(&[name, "500 times its size", "decompress it"]);
        assert!(!refused.stderr.contains("UTF-8"));
    }
}

#[test]
fn a_hidden_data_file_is_named_as_not_read() {
    let project = table_project();
    for name in ["a.csv", ".c.csv", "._a.csv", ".DS_Store", ".gitignore"] {
        project.write(&format!("data/{name}"), table(0..4));
    }
    let said = project.troupe("prepare job.toml", &[]).stdout;
    assert!(said.contains("4 rows") && said.contains("not read: `data/.c.csv`\n"), "{said}");
}

#[test]
fn an_instance_norm_whose_running_statistics_were_dropped_is_refused() {
    let project = |statistics: &str| {
        let call = format!(
            "%n : [num_users=1] = call_function[target=torch.ops.aten.instance_norm.default]\
             (args = (%x, %p_w, %p_b, {statistics}, True, 0.1, 1e-05, False), kwargs = {{}})"
        );
        let norm =
            node("n = InstanceNormalization x w b").entry(9, "pkg.torch.onnx.fx_node", &call);
        let file = File::new(21).input("x", "[[1., 3.]]").initializer("w", "[2.]");
        let file = file.initializer("b", "[1.]").with(1, norm).node("y = Flatten n");
        let graph = file.graph.entry(
            16,
            "pkg.torch.export.ExportedProgram.graph_signature",
            "b_i_running_mean: BUFFER target='i.running_mean' persistent=True",
        );
        let columns = [("x", stored("[[[1., 3.]]]")), ("labels", stored("[[0., 0.]]"))];
        Project::new(&File { graph, ..file }, &columns).with(&["loss.kind=mse"])
    };
    let words = ["the node `n`", "`i.running_mean`", "`track_running_stats=False`"];
    project("%b_i_running_mean, %b_i_running_var").assert_refused(&[], &words);

    // The outputs are -1 and 3.
    let loss = crate::exports::losses(&project("None, None"), "run", &[])[0];
    assert!((loss - 5.0).abs() < 1e-3, "{loss}");
}

#[test]
fn an_export_keeps_out_of_a_runs_own_folders_and_of_another_models() {
    let project = language_model();
    project.troupe("train job.toml --out run", &[]);
    for to in ["run/checkpoints", "run/source", "run/source/files", "data/../run/checkpoints/a/b"] {
        let refused = project.attempt(&format!("export run --overwrite --to {to}"), &[]);
        refused.assert_refusal(&[to, "a run keeps its own files"]);
        assert!(!project.path(to).join("model.safetensors").exists());
    }
    project.troupe("export run --to run/best", &[]);

    for (folder, name) in [("a", "pytorch_model.bin"), ("b", "llama.Q4.GGUF")] {
        let theirs = format!("{folder}/{name}");
        project.write(&theirs, "another model");
        let export = format!("export run --to {folder}");
        project.attempt(&export, &[]).assert_refusal(&[&theirs, "--overwrite"]);
        assert!(!project.path(folder).join("config.json").exists());
        project.troupe(&format!("{export} --overwrite"), &[]);
        project.troupe(&export, &[]);
        assert_eq!(project.read(&theirs), "another model");
    }
}

#[test]
fn a_run_with_an_adapter_says_how_peft_is_made_to_stop() {
    let project = language_model();
    let said = project.troupe("train job.toml --out run", &["lora.rank=2"]).stderr;
    let line = "model.generation_config = GenerationConfig.from_pretrained(\"run/adapter\")";
    assert!(said.contains(line), "{said}");
    assert!(project.read("run/adapter/generation_config.json").contains("eos_token_id"));
}
