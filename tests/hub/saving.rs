//! The saved model is the one that was reported, whatever becomes of the files that it came from.

use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use serde_json::json;
use troupe::Trainer;
use troupe::tensor::{Encoding, Stored, Tensor, file};

use crate::case::tensors;
use crate::chat::{
    self, TEXT_END, TRAIN, TURN_END, assert_same_loss, edit_json, edit_weights, loss_of, read_json,
    reported_loss,
};
use crate::project::{Finished, Project};

const LORA: &str = "lora.rank=4";
const TEMPLATE: &str = "model/chat_template.jinja";
const WEIGHTS: &str = "model/model.safetensors";

fn assert_saved_in(project: &Project, folder: &str, encoding: Encoding, name: &str) {
    assert!(tensors(&project.path(folder)).values().all(|x| x.encoding() == encoding));
    assert_eq!(read_json(project, &format!("{folder}/config.json"))["torch_dtype"], name);
}

/// Other values of the same size.
fn other_weights(project: &Project) -> Vec<u8> {
    let mut bytes = fs::read(project.path(WEIGHTS)).unwrap();
    let half = bytes.len() / 8 * 4;
    bytes[half..].fill(0);
    bytes
}

#[test]
fn updates_that_bf16_would_lose_are_saved() {
    for settings in [&[][..], &[LORA]] {
        let project = chat::base().with(&["optimizer.lr=2e-4"]).with(settings);
        chat::store_in_bf16(&project);
        project.troupe(TRAIN, &[]);
        project.troupe("export run --to exported", &[]);
        for folder in ["run/model", "exported"] {
            let saved = loss_of(&project, &[&format!("model.path={folder}")]);
            assert_same_loss(saved, reported_loss(&project));
            assert_saved_in(&project, folder, Encoding::F32, "float32");
        }
    }
}

#[test]
fn a_run_that_computes_in_the_type_of_its_source_is_saved_in_it() {
    let project = chat::base().with(&["train.precision=bf16"]);
    chat::store_in_bf16(&project);
    project.troupe(TRAIN, &[]);
    project.troupe("export run --to exported", &[]);
    for folder in ["run/model", "exported"] {
        assert_saved_in(&project, folder, Encoding::Bf16, "bfloat16");
    }
}

#[test]
fn a_finished_run_takes_another_output_without_training_again() {
    let project = chat::base().with(&[LORA]);
    project.troupe(TRAIN, &[]);
    let steps = project.read("run/metrics.jsonl");
    project.troupe(TRAIN, &["output.dtype=f16"]);
    assert_saved_in(&project, "run/model", Encoding::F16, "float16");

    project.troupe(TRAIN, &["output.merge=false"]);
    assert!(!project.path("run/model").exists());
    assert_same_loss(loss_of(&project, &["lora.from=run/adapter"]), reported_loss(&project));
    assert!(project.troupe(TRAIN, &["output.merge=false"]).stderr.contains("nothing to do"));
    assert_eq!(project.read("run/metrics.jsonl"), steps);
}

#[test]
fn an_output_that_cannot_be_written_is_refused() {
    let project = chat::base();
    project.assert_refused(&["output.merge=false"], &["`output.merge`", "[lora]"]);
    edit_weights(&project, |all| {
        let huge = all["model.norm.weight"].floats() * 1e5;
        let huge = Stored::encode(&Tensor::F32(huge));
        all.insert("model.norm.weight".into(), huge);
    });
    project.troupe(TRAIN, &[]);
    let refused = project.attempt("export run --to half", &["output.dtype=f16"]);
    refused.assert_refusal(&["model.norm.weight", "`output.dtype`"]);
    assert!(!project.path("half").exists());
}

#[test]
fn the_disk_estimate_allows_for_the_saved_type() {
    let project = chat::base();
    chat::store_in_bf16(&project);
    let [wide, narrow] = ["auto", "bf16"].map(|dtype| {
        project.plan(&[&format!("output.dtype={dtype}")])["disk_bytes"].as_u64().unwrap()
    });
    let stored: usize = tensors(&project.path("model")).values().map(|x| x.bytes().len()).sum();
    assert_eq!(wide - narrow, stored as u64);
}

#[test]
fn the_end_of_a_turn_is_a_stop_token_in_what_is_saved() {
    for has_generation_config in [true, false] {
        let project = chat::base().with(&[LORA]);
        if !has_generation_config {
            fs::remove_file(project.path("model/generation_config.json")).unwrap();
        }
        project.troupe(TRAIN, &[]);
        for folder in ["model", "adapter"] {
            let saved = read_json(&project, &format!("run/{folder}/generation_config.json"));
            assert_eq!(saved, json!({"bos_token_id": 256, "eos_token_id": [TEXT_END, TURN_END]}));
        }
    }
}

#[test]
fn a_turn_may_end_in_an_added_token_that_is_not_special() {
    let project = chat::base().with(&["train.steps=80"]);
    edit_json(&project, "model/tokenizer.json", |x| x["added_tokens"][4]["special"] = json!(false));
    project.troupe(TRAIN, &[]);
    assert_eq!(project.troupe("sample run When?", &[]).stdout, "At six.\n");
    let saved = read_json(&project, "run/model/generation_config.json");
    assert_eq!(saved["eos_token_id"], json!([TEXT_END, TURN_END]));
}

#[test]
fn a_token_that_ends_a_turn_of_calls_is_a_stop_token_but_not_one_that_ends_a_call() {
    const CALLS_END: u32 = 261;
    for (after_call, stops) in [
        ("<|turn|>", &[TEXT_END, TURN_END, CALLS_END][..]),
        ("{{ '<|end|>' if not loop.first }}", &[TEXT_END, TURN_END]),
    ] {
        let project = chat::base();
        let template = [
            "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}\
             <tool_call>{{ c.function | tojson }}</tool_call>",
            after_call,
            "{% else %}<|end|>{% endfor %}{% endfor %}",
        ];
        project.write(TEMPLATE, template.concat());
        project.troupe(TRAIN, &[]);
        let saved = read_json(&project, "run/model/generation_config.json");
        assert_eq!(saved["eos_token_id"], json!(stops));
    }
}

/// Runs the job, and holds it still for `change` once it has taken a step.
fn train_through(project: &Project, change: impl FnOnce()) -> Finished {
    let mut command = project.command(TRAIN, &["train.steps=400"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    while project.path("run/metrics.jsonl").metadata().map_or(0, |log| log.len()) == 0 {
        assert!(child.try_wait().unwrap().is_none(), "the run ended before its first step");
        thread::sleep(Duration::from_millis(1));
    }
    // SAFETY: the child has not been waited for, so the id is still its own.
    let signal = |number| unsafe { libc::kill(child.id() as i32, number) };
    signal(libc::SIGSTOP);
    let is_in_time = !project.path("run/model").exists();
    change();
    signal(libc::SIGCONT);
    let finished = child.wait_with_output().unwrap().into();
    assert!(is_in_time, "the run ended before the change");
    finished
}

#[test]
fn the_command_ships_the_template_that_it_began_with() {
    let project = chat::base();
    let before = project.read(TEMPLATE);
    let finished = train_through(&project, || project.write(TEMPLATE, "edited"));
    assert_eq!(finished.status, Some(0), "{}", finished.stderr);
    assert_eq!(project.read("run/model/chat_template.jinja"), before);
}

#[test]
fn the_command_merges_no_base_weights_that_were_overwritten() {
    let project = chat::base().with(&[LORA]);
    let other = other_weights(&project);
    let finished = train_through(&project, || project.write(WEIGHTS, other));
    assert!(!project.path("run/model").exists(), "{}", finished.stderr);
    assert!(finished.stderr.contains(WEIGHTS), "{}", finished.stderr);
}

#[test]
fn the_command_outlives_base_weights_that_are_truncated() {
    let project = chat::base().with(&[LORA]);
    let finished = train_through(&project, || project.write(WEIGHTS, ""));
    assert!(finished.status.is_some() && finished.stderr.contains(WEIGHTS), "{}", finished.stderr);
}

#[test]
fn side_files_that_are_edited_during_a_run_are_saved_as_they_were() {
    let project = chat::base();
    let mut trainer = Trainer::load(project.path("job.toml")).unwrap();
    trainer.train(1).unwrap();
    let names = ["chat_template.jinja", "config.json", "tokenizer.json", "tokenizer_config.json"];
    let before = names.map(|name| project.read(&format!("model/{name}")));
    names.iter().for_each(|name| project.write(&format!("model/{name}"), "{}"));
    trainer.export(project.path("out")).unwrap();
    assert_eq!(names.map(|name| project.read(&format!("out/{name}"))), before);
}

#[test]
fn a_template_that_is_edited_later_is_named_on_resuming_and_never_exported() {
    for (file, settings) in [(TEMPLATE, &[][..]), ("own.jinja", &["data.chat_template=own.jinja"])]
    {
        let project = chat::base().with(settings);
        let template = project.read(TEMPLATE);
        project.write(file, &template);
        project.troupe(&format!("{TRAIN} --stop-after 2"), &[]);
        let loss = project.troupe("eval run", &[]).json();

        project.write(file, template.replace("assistant:{% endif", "robot:{% endif"));
        project.attempt(TRAIN, &[]).assert_refusal(&[file]);
        project.write(file, "{{ raise_exception('edited') }}");
        project.troupe("export run --to exported", &[]);
        assert_eq!(project.read("exported/chat_template.jinja"), template);
        assert_eq!(project.troupe("eval run", &[]).json()["loss"], loss["loss"]);
    }
}

#[test]
fn base_weights_that_are_overwritten_during_a_run_are_never_merged() {
    let project = chat::base().with(&[LORA]);
    let original = fs::read(project.path(WEIGHTS)).unwrap();
    let mut trainer = Trainer::load(project.path("job.toml")).unwrap();
    trainer.train(4).unwrap();
    trainer.checkpoint(project.path("run")).unwrap();
    trainer.export(project.path("before")).unwrap();

    project.write(WEIGHTS, other_weights(&project));
    let error = trainer.export(project.path("after")).unwrap_err();
    assert!(error.to_string().contains(WEIGHTS), "{error}");
    assert!(!project.path("after").exists());
    for command in ["export run --to after", "eval run", "sample run When?", TRAIN] {
        let refused = project.attempt(command, &[]);
        assert!(
            refused.status == Some(2) && refused.stderr.contains(WEIGHTS),
            "{}",
            refused.stderr
        );
    }
    project.write(WEIGHTS, original);
    project.troupe("export run --to after", &[]);
    assert_eq!(tensors(&project.path("after")), tensors(&project.path("before")));
}

#[test]
fn base_weights_that_are_replaced_by_a_rename_are_not_taken_for_those_that_trained() {
    let project = chat::base().with(&[LORA]);
    let mut trainer = Trainer::load(project.path("job.toml")).unwrap();
    trainer.train(4).unwrap();
    project.write("other", other_weights(&project));
    fs::rename(project.path("other"), project.path(WEIGHTS)).unwrap();

    trainer.export(project.path("out")).unwrap();
    let reported = trainer.evaluate().unwrap().loss;
    assert_same_loss(loss_of(&project, &["model.path=out"]), reported);
    trainer.checkpoint(project.path("run")).unwrap();
    project.attempt("export run --to later", &[]).assert_refusal(&[WEIGHTS]);
}

#[test]
fn a_frozen_part_of_the_first_adapter_outlives_its_file() {
    let project = chat::base();
    project.troupe("train job.toml --out first", &[LORA]);
    project.troupe("export first --adapter --to start", &[]);
    let project = project.with(&["lora.from=start", "model.freeze=['*mlp*']"]);
    project.troupe("train job.toml --out whole", &[]);
    project.troupe(&format!("{TRAIN} --stop-after 2"), &[]);

    let mut zeros = tensors(&project.path("start"));
    zeros.values_mut().for_each(|x| {
        *x = Stored::encode(&Tensor::F32(x.floats() * 0.0));
    });
    file::write(&project.path("start/adapter_model.safetensors"), &zeros).unwrap();
    project.troupe(TRAIN, &[]);
    project.troupe("export run --to exported", &[]);
    for folder in ["run/model", "exported"] {
        assert_eq!(tensors(&project.path(folder)), tensors(&project.path("whole/model")));
    }
}
