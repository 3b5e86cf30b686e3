//! The public API, against the commands.

use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::thread;

use troupe::job::JobSource;
use troupe::ndarray::{Array1, Array2, Ix2, s};
use troupe::run::RunFolder;
use troupe::runner::{Controls, Outcome, RunRequest, Runner};
use troupe::{Batch, Options, Result, Trainer};

use crate::learn::{assert_close, numbers};
use crate::net::{classified, tangle};
use crate::project::Project;

fn project() -> Project {
    let project = Project::new(&tangle().file(), &classified(12));
    project.with(&[
        "optimizer.kind=adamw",
        "train.steps=6",
        "pipeline.stages=3",
        "train.micro_batch_size=2",
    ])
}

/// These rows of the project's data. The features lie column by column in memory.
fn rows(range: std::ops::Range<usize>) -> Batch {
    let [(_, x), (_, labels)] = &classified(12)[..] else { unreachable!() };
    let x = x.floats().into_dimensionality::<Ix2>().unwrap().t().as_standard_layout().into_owned();
    let labels = Array1::from_iter(numbers(labels).into_iter().map(|label| label as i32));
    Batch::new()
        .with("x", &x.t().slice(s![range.clone(), ..]))
        .with("labels", &labels.slice(s![range]))
}

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &str) {
    crate::file::assert_says(result.err().expect("it must be refused"), words);
}

#[test]
fn batches_of_arrays_train_as_the_same_rows_of_a_file_do() {
    for schedule in ["pipeline.schedule='1f1b'", "pipeline.schedule=async"] {
        let project = project().with(&[schedule, "train.batch_size=6"]);
        project.troupe("train job.toml --out run", &["data.eval=train.safetensors"]);
        std::fs::remove_file(project.path("train.safetensors")).unwrap();

        let mut trainer = Options::new().rows(rows(0..1)).load(project.path("job.toml")).unwrap();
        for (line, first) in project.log("run/metrics.jsonl").iter().zip([0, 6].repeat(3)) {
            let record = trainer.step(&rows(first..first + 6)).unwrap();
            assert_close(record.loss, line["loss"].as_f64().unwrap());
        }
        let want = project.log("run/eval.jsonl")[0]["loss"].as_f64().unwrap();
        assert_close(trainer.evaluate_on(&rows(0..12)).unwrap().loss, want);

        trainer.export(project.path("mine.onnx")).unwrap();
        let written = project.weights("run/model.onnx");
        assert!(project.weights("mine.onnx") == written);
        let written = written.iter().map(|(name, values)| (name.clone(), values.floats()));
        assert_eq!(trainer.weights().unwrap(), written.collect());
        assert_says(trainer.step(&rows(0..6)), "has 6 steps and has taken 6");
    }
}

#[test]
fn a_batch_from_outside_leaves_the_jobs_own_rows_where_they_were() {
    let job = project().with(&["optimizer.lr=0"]);
    let load = || Trainer::load(job.path("job.toml")).unwrap();
    let (mut mixed, mut given) = (load(), load());
    let losses =
        [mixed.train(1).unwrap()[0], mixed.step(&rows(8..12)).unwrap(), mixed.train(1).unwrap()[0]];
    for (got, range) in losses.into_iter().zip([0..4, 8..12, 4..8]) {
        assert_eq!(got.loss, given.step(&rows(range)).unwrap().loss);
    }
}

#[test]
fn the_library_and_the_command_resume_each_others_runs() {
    let project = project().with(&["data.shuffle=true"]);
    project.troupe("train job.toml --out straight", &[]);
    let options = Options::new().resume(project.path("run"));
    let take = |steps| {
        let mut trainer = options.clone().load(project.path("job.toml")).unwrap();
        for _ in 0..steps {
            trainer.train(1).unwrap();
            trainer.checkpoint(project.path("run")).unwrap();
        }
        assert_says(trainer.checkpoint(project.path("straight")), "holds another run");
        trainer.steps_done()
    };
    assert_eq!(take(2), 2);
    project.troupe("train job.toml --out run --stop-after 3", &[]);
    assert_eq!(take(2), 5);
    project.troupe("train job.toml --out run", &[]);
    assert!(project.checkpoint("run") == project.checkpoint("straight"));
    assert_eq!(project.log("run/metrics.jsonl").len(), 6);
    assert_says(options.set("optimizer.lr=1").load(project.path("job.toml")), "`optimizer.lr` was");
}

#[test]
fn a_run_on_rows_in_memory_resumes_and_exports() {
    let project = project();
    let load = |sample| {
        Options::new().rows(rows(sample)).resume(project.path("run")).load(project.path("job.toml"))
    };
    let mut trainer = load(0..1).unwrap();
    trainer.step(&rows(0..4)).unwrap();
    trainer.checkpoint(project.path("run")).unwrap();
    assert_eq!(load(5..7).unwrap().weights().unwrap(), trainer.weights().unwrap());
    project.troupe("export run --to out.onnx", &[]);
    assert_eq!(project.weights("out.onnx")["h.1.w"].floats(), trainer.weights().unwrap()["h.1.w"]);
}

#[test]
fn a_bad_batch_is_refused_by_name_and_changes_nothing() {
    let project = project();
    let mut trainer = Trainer::load(project.path("job.toml")).unwrap();
    let good = rows(0..4);
    for (bad, words) in [
        (Batch::new().with("x", &Array2::<f32>::zeros([4, 4])), "no column `labels`"),
        (rows(0..3), "has 3 rows, but `train.batch_size` is 4"),
        (
            good.clone().with("x", &Array2::<f64>::zeros([4, 5])),
            "rows of f32 [5], but the job's has f32 [4]",
        ),
        (good.clone().with("x", &Array2::<u8>::zeros([4, 4])), "rows of i64 [4]"),
        (good.clone().with("x", &Array2::from_elem([4, 4], f32::NAN)), "NaN"),
        (good.clone().with("labels", &Array1::from(vec![0, 1, 4, 2])), "the batch, row 2"),
    ] {
        assert_says(trainer.step(&bad), words);
    }
    assert_says(trainer.evaluate(), "no evaluation data");
    assert_says(Options::new().set("lr").load(project.path("job.toml")), "`lr` sets no key");
    assert_eq!(trainer.step(&good).unwrap().loss, project.learn(&[]).steps[0].loss);
}

#[test]
fn a_trainer_goes_on_where_it_was_on_another_thread() {
    let project = project();
    let job = project.path("job.toml");
    let mut unmoved = Trainer::load(&job).unwrap();
    unmoved.train(2).unwrap();
    unmoved.step(&rows(0..4)).unwrap();

    // The thread that loaded it has ended before the next one uses it.
    let mut trainer = thread::spawn(|| Trainer::load(job).unwrap()).join().unwrap();
    trainer.train(2).unwrap();
    let finish = move || {
        trainer.step(&rows(0..4)).unwrap();
        trainer.weights().unwrap()
    };
    assert_eq!(thread::spawn(finish).join().unwrap(), unmoved.weights().unwrap());
}

#[test]
fn a_job_in_memory_trains_as_its_file_does_and_the_command_resumes_it() {
    let project = project();
    project.troupe("train job.toml --out straight", &[]);
    let toml = project.read("job.toml");
    let load = |toml: &str| Options::new().load_toml(toml, project.path(""));

    let mut trainer = load(&toml).unwrap();
    trainer.train(2).unwrap();
    trainer.checkpoint(project.path("run")).unwrap();
    project.troupe("train job.toml --out run", &[]);
    assert!(project.checkpoint("run") == project.checkpoint("straight"));

    assert_says(load(&format!("colour = 1\n{toml}")), "the job: unknown key `colour`");
    assert_says(Options::new().load_toml(&toml, project.path("run")), "train.safetensors");
}

#[test]
fn a_runner_on_another_thread_shows_each_step_and_stops_when_it_is_told_to() {
    let project = project();
    project.troupe("train job.toml --out straight", &[]);
    let job = JobSource::table(&project.read("job.toml").parse().unwrap(), project.path(""));
    let request = RunRequest::new(job, RunFolder::new(project.path("run")));
    let (tell_step, steps) = mpsc::channel();
    let run = || {
        let mut controls = Controls::default();
        let signal = controls.stop.signal.clone();
        let tell_step = tell_step.clone();
        controls.observer = Some(Box::new(move |record| {
            tell_step.send(record.step).unwrap();
            if record.step == 2 {
                signal.store(15, Ordering::SeqCst);
            }
        }));
        let runner = Runner { request: request.clone(), controls };
        let outcome = thread::spawn(move || runner.run()).join().unwrap().unwrap();
        (outcome, Vec::from_iter(steps.try_iter()))
    };
    assert_eq!(run(), (Outcome::Signalled(15), vec![1, 2]));
    assert_eq!(run(), (Outcome::Finished, vec![3, 4, 5, 6]));
    assert_eq!(run(), (Outcome::Finished, vec![]));
    assert!(project.checkpoint("run") == project.checkpoint("straight"));
    assert!(project.weights("run/model.onnx") == project.weights("straight/model.onnx"));
}

#[test]
fn a_trainer_replaces_only_what_it_or_its_run_wrote_unless_told_to() {
    let project = project();
    let load =
        || Options::new().resume(project.path("run")).load(project.path("job.toml")).unwrap();
    let [mine, theirs] = ["mine.onnx", "theirs.onnx"].map(|name| project.path(name));
    std::fs::copy(project.path("model.onnx"), &theirs).unwrap();
    let mut trainer = load();
    trainer.export(&mine).unwrap();
    trainer.train(1).unwrap();
    trainer.export(&mine).unwrap();
    assert_says(trainer.export(&theirs), "theirs.onnx exists");
    assert!(project.weights("theirs.onnx") == project.weights("model.onnx"));
    assert_says(load().export(&mine), "mine.onnx exists");

    trainer.checkpoint(project.path("run")).unwrap();
    let mut resumed = load();
    resumed.train(1).unwrap();
    resumed.export(&mine).unwrap();
    resumed.export_overwriting(&theirs).unwrap();
    assert!(project.weights("theirs.onnx") == project.weights("mine.onnx"));
    project.troupe("export run --to mine.onnx", &[]);

    project.write("mine.onnx", "the user's own");
    assert_says(resumed.export(&mine), "mine.onnx exists");
}
