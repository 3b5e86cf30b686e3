//! Which files a job reads, and what happens when they change under it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use troupe::run::RunFolder;

use super::holdout::{table, table_project, text_project, texts};
use crate::net::{classified, tower};
use crate::project::Project;

/// Runs an endless job, changes its data once it has taken a step, and gives its last words.
pub fn failure_after(project: &Project, change: impl FnOnce()) -> String {
    let stderr = File::create(project.path("stderr")).unwrap();
    let mut command = project.command("train job.toml --out run", &["train.steps=200000"]);
    let mut child = command.stdout(Stdio::null()).stderr(stderr).spawn().unwrap();
    while project.path("run/metrics.jsonl").metadata().map_or(0, |log| log.len()) == 0 {
        assert!(child.try_wait().unwrap().is_none(), "{}", project.read("stderr"));
        thread::sleep(Duration::from_millis(5));
    }
    change();
    assert_eq!(child.wait().unwrap().code(), Some(1), "{}", project.read("stderr"));
    RunFolder::new(project.path("run")).open(None).unwrap().verify().unwrap();
    project.read("stderr")
}

fn cached_files(project: &Project) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(project.path("cache")).unwrap().map(|file| file.unwrap().path())
}

fn truncate(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(0).unwrap();
}

#[test]
#[cfg(unix)]
fn arrays_that_are_truncated_or_rewritten_stop_the_run_with_a_checkpoint() {
    let overwrite = |path: &Path| {
        let file = File::options().write(true).open(path).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, &[0; 512], 4096).unwrap();
    };
    for change in [truncate, overwrite] {
        let project = Project::new(&tower(1).file(), &classified(1000));
        let said = failure_after(&project, || change(&project.path("train.safetensors")));
        assert!(said.contains("train.safetensors has changed"), "{said}");
    }
}

#[test]
#[cfg(unix)]
fn a_token_cache_that_is_truncated_stops_the_run_with_a_checkpoint() {
    let project = text_project();
    project.write("data/a.jsonl", texts(0..200));
    let said = failure_after(&project, || cached_files(&project).for_each(|file| truncate(&file)));
    assert!(said.contains("cache/") && said.contains("has changed"), "{said}");
}

#[test]
#[cfg(unix)]
fn only_its_owner_may_read_the_token_cache() {
    use std::os::unix::fs::PermissionsExt;

    let project = text_project();
    project.write("data/a.jsonl", texts(0..4));
    // The second round finds the files as open as they were once written.
    for _ in 0..2 {
        project.troupe("prepare job.toml", &[]);
        assert!(cached_files(&project).count() > 0);
        for file in cached_files(&project) {
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            fs::set_permissions(file, fs::Permissions::from_mode(0o644)).unwrap();
        }
    }
}

#[test]
fn a_glob_passes_over_runs() {
    let project = text_project().with(&["data.train=**/*.jsonl"]);
    project.write("data/a.jsonl", texts(0..8));
    project.troupe("train job.toml --stop-after 1", &[]);
    project.troupe("train job.toml", &[]);
    assert_eq!(project.log("runs/job/metrics.jsonl").len(), 3);
    assert!(project.troupe("prepare job.toml", &[]).stdout.contains("8 rows read"));
}

#[test]
fn a_folder_names_or_refuses_each_file_that_it_does_not_read() {
    let project = table_project();
    for name in ["a.csv", "b.CSV", "a.xlsx", "c.dat", "more/d.csv"] {
        project.write(&format!("data/{name}"), table(0..2));
    }
    let said = project.troupe("prepare job.toml", &[]).stdout;
    for words in ["4 rows", "not read", "data/a.xlsx", "data/c.dat", "more/d.csv"] {
        assert!(said.contains(words), "{said}");
    }
    for name in ["data/e.csv.xz", "data/e.arrow"] {
        project.write(name, "");
        project.assert_refused(&[], &[name, "not in a format that troupe reads"]);
        fs::remove_file(project.path(name)).unwrap();
    }
}

#[test]
fn there_may_be_more_shards_than_a_process_may_have_mappings() {
    let project = Project::new(&tower(1).file(), &classified(1));
    fs::create_dir(project.path("shards")).unwrap();
    // Links are quicker to make than files, but a file may have only so many.
    for copy in 0..7 {
        let shard = project.path(format!("{copy}.safetensors"));
        fs::copy(project.path("train.safetensors"), &shard).unwrap();
        for link in 0..10_000 {
            let name = format!("shards/{copy}-{link}.safetensors");
            fs::hard_link(&shard, project.path(name)).unwrap();
        }
    }
    project.troupe("train job.toml --out many", &["data.train=shards", "data.shuffle=true"]);
    project.troupe("train job.toml --out one", &[]);
    assert_eq!(project.weights("many/model.onnx"), project.weights("one/model.onnx"));
}
