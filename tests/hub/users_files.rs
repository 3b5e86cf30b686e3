//! A run removes and replaces only what it wrote.

use std::fs;

use crate::case::tensors;
use crate::chat::{self, TRAIN, assert_same_loss, loss_of, reported_loss};
use crate::project::Project;

const LONGER: &str = "train.steps=6";
const USERS_FILES: [&str; 4] = ["README.md", ".git/HEAD", "model-backup.safetensors", "vocab.json"];

fn finished() -> Project {
    let project = chat::base().with(&["lora.rank=4"]);
    project.troupe(TRAIN, &[]);
    project
}

fn extend(project: &Project) {
    project.troupe(&format!("{TRAIN} --accept-changes"), &[LONGER]);
}

fn users_files() -> impl Iterator<Item = String> {
    ["model", "adapter"].into_iter().flat_map(|x| USERS_FILES.map(|name| format!("run/{x}/{name}")))
}

#[test]
fn extending_a_run_leaves_the_users_files_in_its_outputs() {
    let project = finished();
    users_files().for_each(|name| project.write(&name, &name));
    project.write("run/model/generation_config.json", "{\"top_k\": 3}");
    extend(&project);
    users_files().for_each(|name| assert_eq!(project.read(&name), name));
    assert_eq!(project.read("run/model/generation_config.json.edited-1"), "{\"top_k\": 3}");
    assert_same_loss(loss_of(&project, &["model.path=run/model"]), reported_loss(&project));
}

#[test]
fn so_does_extending_one_that_has_no_record_of_what_it_wrote() {
    let project = finished();
    // As troupe 0.1 left it, with weights in shards and the source's other files.
    _ = fs::remove_file(project.path("run/written.txt"));
    _ = fs::remove_dir_all(project.path("run/source"));
    let shard = "run/model/model-00001-of-00001.safetensors";
    fs::rename(project.path("run/model/model.safetensors"), project.path(shard)).unwrap();
    project.write("run/model/model.safetensors.index.json", "{}");
    project.write("run/model/generation_config.json", project.read("model/generation_config.json"));
    project.write("run/model/README.md", "mine");
    extend(&project);

    let names = fs::read_dir(project.path("run/model")).unwrap().map(|x| x.unwrap().file_name());
    let added = Vec::from_iter(names.filter(|name| !project.path("model").join(name).exists()));
    assert_eq!(added, ["README.md"]);
}

#[test]
#[cfg(debug_assertions)]
fn a_kill_while_a_run_is_extended_loses_no_file_and_leaves_no_outdated_model() {
    for crash_at in 0.. {
        let project = finished();
        project.write("run/model/README.md", "mine");
        let mut command = project.command(&format!("{TRAIN} --accept-changes"), &[LONGER]);
        let status = command.env("TROUPE_CRASH_AT", crash_at.to_string()).output().unwrap().status;
        assert_eq!(project.read("run/model/README.md"), "mine");
        extend(&project);
        project.troupe("export run@6 --to last", &[]);
        assert_eq!(tensors(&project.path("run/model")), tensors(&project.path("last")));
        if status.success() {
            return assert!(crash_at > 0);
        }
    }
}

#[test]
fn an_export_replaces_another_model_only_if_told_to_and_never_other_files() {
    let project = finished();
    project.troupe("train job.toml --out other", &["optimizer.lr=0.1"]);
    for (option, output) in [("", "model"), (" --adapter", "adapter")] {
        let theirs = tensors(&project.path(format!("other/{output}")));
        let export = format!("export run{option} --to other/{output}");
        project.attempt(&export, &[]).assert_refusal(&["--overwrite"]);
        assert_eq!(tensors(&project.path(format!("other/{output}"))), theirs);

        project.write(&format!("other/{output}/README.md"), "mine");
        project.write("other/model/model-00002-of-00002.safetensors", "stale");
        project.troupe(&format!("{export} --overwrite"), &[]);
        project.troupe(&export, &[]);
        let ours = tensors(&project.path(format!("run/{output}")));
        assert_eq!(tensors(&project.path(format!("other/{output}"))), ours);
        assert_eq!(project.read(&format!("other/{output}/README.md")), "mine");
    }
    for (to, words) in [("model", "the source model"), ("run/adapter", "holds an adapter")] {
        project.attempt(&format!("export run --overwrite --to {to}"), &[]).assert_refusal(&[words]);
    }
}

#[test]
fn a_folder_is_not_given_the_name_of_a_file_format() {
    let project = finished();
    for name in ["out.onnx", "out.GGUF", "out.safetensors", "out.pt"] {
        project.attempt(&format!("export run --to {name}"), &[]).assert_refusal(&[name, "folder"]);
        assert!(!project.path(name).exists());
    }
    project.troupe("export run --to llama-3.2", &[]);
}

#[test]
fn a_run_goes_on_after_the_run_that_it_started_from_is_extended() {
    for start in ["model.path=run/model", "lora.from=run/adapter"] {
        let project = finished();
        project.troupe("train job.toml --out whole", &[start]);
        project.troupe("train job.toml --out second --stop-after 2", &[start]);
        extend(&project);
        project.troupe("train job.toml --out second", &[start]);
        project.troupe("export whole --to exported", &[]);
        for folder in ["second/model", "exported"] {
            assert_eq!(tensors(&project.path(folder)), tensors(&project.path("whole/model")));
        }
    }
}
