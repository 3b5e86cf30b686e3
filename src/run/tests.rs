use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use ndarray::Array;
use tempfile::TempDir;

use super::*;
use crate::tensor::file::Tensors;
use crate::tensor::{Stored, Tensor};

fn new_run() -> (TempDir, RunFolder, Run) {
    let temporary = TempDir::new().unwrap();
    let folder = RunFolder::new(temporary.path().join("runs/a"));
    let run = folder.claim().unwrap().begin().unwrap();
    (temporary, folder, run)
}

fn share(name: &str, step: u64) -> Tensors {
    let tensor = Tensor::F32(Array::from_elem([2, 2], step as f32).into_dyn());
    [(name.into(), Stored::encode(&tensor))].into()
}

fn save(run: &Run, step: u64) {
    let draft = run.draft(step, 3).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| draft.add(draft.folder().write(0, &share("weights/a", step)).unwrap()));
        scope.spawn(|| draft.add(draft.folder().write(1, &share("weights/b", step)).unwrap()));
        scope.spawn(|| draft.add(draft.folder().write(2, &Tensors::new()).unwrap()));
    });
    run.commit(&draft, &(step * 8), Standing::default()).unwrap();
}

fn prune(run: &Run, settings: &str, total_steps: u64) -> Vec<Damage> {
    run.prune(&toml::from_str(settings).unwrap(), total_steps, &Standings::default()).unwrap()
}

/// A run that saved at these steps, and whose trainer has left.
fn saved_run(steps: &[u64]) -> (TempDir, RunFolder) {
    let (temporary, folder, run) = new_run();
    steps.iter().for_each(|&step| save(&run, step));
    (temporary, folder)
}

fn record(step: u64) -> StepRecord {
    StepRecord {
        step,
        loss: 2.5,
        grad_norm: f64::NAN,
        lr: 0.1,
        step_seconds: 1.0,
        skipped: true,
        loss_scale: None,
        rows: 4,
        tokens: None,
    }
}

fn evaluation(step: u64) -> EvalRecord {
    EvalRecord { step, loss: 0.5, accuracy: Some(0.75), perplexity: None }
}

fn logged_steps(path: PathBuf) -> Vec<u64> {
    let step = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["step"].as_u64();
    fs::read_to_string(path).unwrap().lines().map(|line| step(line).unwrap()).collect()
}

fn names(folder: &Path) -> Vec<String> {
    let mut names = disk::names_in(folder).unwrap();
    names.sort();
    names
}

/// Every file below `folder`, with its content and time.
fn snapshot(folder: &Path) -> BTreeMap<PathBuf, (Vec<u8>, SystemTime)> {
    let within = |path: PathBuf| match fs::read(&path) {
        Ok(bytes) => [(path.clone(), (bytes, path.metadata().unwrap().modified().unwrap()))].into(),
        Err(_) => snapshot(&path),
    };
    names(folder).iter().flat_map(|name| within(folder.join(name))).collect()
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
}

fn flip_last_bit(folder: &RunFolder, step: u64) {
    let path = folder.checkpoint(step).join("share-1.safetensors");
    edit(&path, |bytes| *bytes.last_mut().unwrap() ^= 1);
}

#[test]
fn a_live_run_gives_its_tensors_by_name_even_once_they_are_retired() {
    let (_temporary, folder, run) = new_run();
    assert!(matches!(folder.open(None), Err(RunError::NoCheckpoint(_))));
    [5, 10].into_iter().for_each(|step| save(&run, step));
    assert_eq!(folder.open(None).unwrap().step(), 10);
    let saved = folder.open(Some(5)).unwrap();
    prune(&run, "keep = 1", 1000);

    assert!(saved.names().eq(["weights/a", "weights/b"]));
    assert_eq!(saved.tensor("weights/b").unwrap(), share("b", 5)["b"]);
    assert_eq!(saved.state::<u64>().unwrap(), 40);
    assert!(matches!(saved.tensor("weights/c"), Err(RunError::NoSuchTensor { .. })));
    assert!(matches!(folder.open(Some(5)), Err(RunError::NoSuchStep { .. })));
}

#[test]
fn reading_one_tensor_verifies_that_one() {
    let (_temporary, folder) = saved_run(&[1]);
    flip_last_bit(&folder, 1);
    let saved = folder.open(None).unwrap();
    assert!(saved.tensor("weights/a").is_ok());
    let message = saved.tensor("weights/b").unwrap_err().to_string();
    assert!(message.ends_with("`weights/b` in share-1.safetensors fails its checksum"));
}

#[test]
fn a_draft_is_invisible_and_leaves_nothing_unless_committed() {
    let (_temporary, folder, run) = new_run();
    let draft = run.draft(1, 2).unwrap();
    draft.add(draft.folder().write(0, &share("a", 1)).unwrap());
    assert!(matches!(
        run.commit(&draft, &(), Standing::default()),
        Err(RunError::Incomplete { share: 1, .. })
    ));
    assert!(folder.steps().unwrap().is_empty());
    drop(draft);
    assert!(names(&folder.checkpoints()).is_empty());
}

#[test]
fn a_failed_write_names_its_path_and_costs_no_checkpoint() {
    let (_temporary, folder, run) = new_run();
    save(&run, 1);
    let draft = run.draft(2, 1).unwrap();
    let partial = folder.checkpoints().join(&names(&folder.checkpoints())[0]);
    fs::create_dir(partial.join("share-0.safetensors")).unwrap();

    let message = draft.folder().write(0, &share("a", 2)).err().unwrap().to_string();
    assert!(message.contains("step-00000002") && message.contains("os error"), "{message}");
    assert!(run.commit(&draft, &(), Standing::default()).is_err());
    drop(draft);
    assert_eq!(names(&folder.checkpoints()), ["step-00000001"]);
}

#[test]
fn what_a_kill_leaves_in_a_save_or_a_deletion_is_swept_away() {
    let (_temporary, folder) = saved_run(&[1, 2, 3]);
    for (step, name) in [(1, ".partial-step-00000001"), (3, ".partial-x7Kq2a")] {
        fs::rename(folder.checkpoint(step), folder.checkpoints().join(name)).unwrap();
    }
    let claim = folder.claim().unwrap();
    assert_eq!((claim.checkpoint().unwrap().step(), claim.damaged().len()), (2, 0));
    claim.begin().unwrap();
    assert_eq!(names(&folder.checkpoints()), ["step-00000002"]);
}

#[test]
fn a_damaged_newest_checkpoint_is_set_aside_and_the_one_before_is_used() {
    let harms: [fn(&Path); 4] = [
        |file| edit(file, |bytes| bytes.truncate(bytes.len() - 1)),
        |file| edit(file, Vec::clear),
        |file| edit(file, |bytes| *bytes.iter_mut().nth_back(9).unwrap() ^= 1),
        |file| fs::remove_file(file).unwrap(),
    ];
    let (_temporary, folder) = saved_run(&[1, 2]);
    for harm in harms {
        for file in ["manifest.json", "share-0.safetensors"] {
            harm(&folder.checkpoint(2).join(file));
            let claim = folder.claim().unwrap();
            assert_eq!(claim.checkpoint().unwrap().step(), 1);
            assert!(claim.damaged()[0].why.contains(file), "{:?}", claim.damaged());
            save(&claim.begin().unwrap(), 2);
        }
    }
    assert!(folder.checkpoints().join("damaged-8-step-00000002").is_dir());
}

#[test]
fn no_flipped_bit_in_any_file_goes_unnoticed() {
    let (_temporary, folder) = saved_run(&[1]);
    for (path, (bytes, _)) in snapshot(&folder.checkpoint(1)) {
        for at in 0..bytes.len() {
            let flip = |bytes: &mut Vec<u8>| bytes[at] ^= 1 << (at % 8);
            edit(&path, flip);
            assert!(folder.open(None).and_then(|saved| saved.verify()).is_err(), "{path:?}:{at}");
            edit(&path, flip);
        }
    }
}

#[test]
fn a_checkpoint_under_another_steps_name_is_damaged() {
    let (_temporary, folder) = saved_run(&[1]);
    fs::rename(folder.checkpoint(1), folder.checkpoint(9)).unwrap();
    assert!(matches!(folder.open(None), Err(RunError::Damaged(_))));
}

#[test]
fn if_none_is_sound_nothing_is_moved() {
    let (_temporary, folder) = saved_run(&[1, 2]);
    [1, 2].into_iter().for_each(|step| flip_last_bit(&folder, step));
    let before = snapshot(folder.path());
    let message = folder.claim().err().unwrap().to_string();
    assert!(message.contains("step-00000001 is damaged") && message.contains("step-00000002"));
    assert_eq!(snapshot(folder.path()), before);
}

#[test]
fn a_newer_format_is_an_error_and_not_damage() {
    let (_temporary, folder) = saved_run(&[1, 2]);
    fs::write(folder.checkpoint(2).join("manifest.json"), r#"{"format": 2}"#).unwrap();
    assert!(matches!(folder.claim(), Err(RunError::NewerFormat { format: 2, .. })));
    assert_eq!(folder.steps().unwrap(), [1, 2]);
}

#[test]
fn the_newest_stay_and_so_do_the_milestones() {
    for (table, kept) in [
        ("every = 5\nkeep = 1", &[100][..]),
        ("every = 5\nkeep = 1\nmilestones = 1", &[50, 100]),
        ("every = 5\nkeep = 2\nmilestones = 3", &[25, 50, 75, 95, 100]),
    ] {
        let (_temporary, folder, run) = new_run();
        let settings: Settings = toml::from_str(table).unwrap();
        let mut most = 0;
        for step in (5..=100).step_by(5) {
            save(&run, step);
            most = most.max(folder.steps().unwrap().len() as u64);
            prune(&run, table, 100);
        }
        assert_eq!(most, settings.most_added(0..100, OnDisk::default(), 1.0));
        assert_eq!(folder.steps().unwrap(), kept);
        assert_eq!(names(&folder.checkpoints()).len(), kept.len());
    }
}

/// Opening all of them after each save would take quadratic time.
#[test]
fn pruning_opens_only_the_newest_few_of_the_checkpoints_that_it_knows() {
    let (_temporary, folder, run) = new_run();
    (1..=12).for_each(|step| save(&run, step));
    fs::remove_dir_all(folder.checkpoint(1)).unwrap();
    for step in [5, 11] {
        fs::remove_file(folder.checkpoint(step).join("manifest.json")).unwrap();
    }
    let damaged = prune(&run, "keep = 9", 100).into_iter().map(|damage| damage.path);
    assert!(damaged.eq([folder.checkpoint(11)]));
    assert_eq!(folder.steps().unwrap(), [3, 4, 5, 6, 7, 8, 9, 10, 12]);
}

#[test]
fn pruning_goes_by_step_and_counts_only_sound_checkpoints() {
    let (_temporary, folder) = saved_run(&[1, 2, 3]);
    let run = folder.claim().unwrap().begin().unwrap();
    save(&run, 100_000_000);
    fs::remove_file(folder.checkpoint(100_000_000).join("share-0.safetensors")).unwrap();
    flip_last_bit(&folder, 2);
    #[cfg(unix)]
    File::open(folder.checkpoint(3)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();

    assert_eq!(prune(&run, "keep = 1", 1 << 40).len(), 2);
    assert_eq!(folder.steps().unwrap(), [3]);
}

#[test]
fn logs_hold_each_step_once_after_a_crash() {
    let (_temporary, folder, run) = new_run();
    for step in 1..=4 {
        run.log_step(&record(step)).unwrap();
        run.log_evaluation(&evaluation(step)).unwrap();
    }
    save(&run, 2);
    drop(run);
    let mut metrics = File::options().append(true).open(folder.metrics()).unwrap();
    metrics.write_all(br#"{"step":5,"lo"#).unwrap();

    let run = folder.claim().unwrap().begin().unwrap();
    assert_eq!(run.last_evaluated_step(), Some(2));
    run.log_evaluation(&evaluation(2)).unwrap();
    run.log_step(&record(3)).unwrap();
    assert_eq!(logged_steps(folder.metrics()), [1, 2, 3]);
    assert_eq!(logged_steps(folder.evaluations()), [1, 2]);
}

#[test]
fn a_run_that_died_before_its_first_checkpoint_starts_its_logs_again() {
    let (_temporary, folder, run) = new_run();
    (1..=3).for_each(|step| run.log_step(&record(step)).unwrap());
    drop(run);
    folder.claim().unwrap().begin().unwrap().log_step(&record(1)).unwrap();
    let line = r#"{"step":1,"loss":2.5,"grad_norm":null,"lr":0.1,"step_seconds":1.0,"skipped":true,"rows":4}"#;
    assert_eq!(fs::read_to_string(folder.metrics()).unwrap(), format!("{line}\n"));
}

#[test]
fn beginning_a_finished_run_again_changes_no_file() {
    let (_temporary, folder, run) = new_run();
    let finish = |run: Run| {
        run.write_job("[train]").unwrap();
        run.write_plan("{}").unwrap();
        run.log_evaluation(&evaluation(1)).unwrap();
    };
    save(&run, 1);
    finish(run);
    let before = snapshot(folder.path());
    finish(folder.claim().unwrap().begin().unwrap());
    assert_eq!(snapshot(folder.path()), before);
    assert_eq!(folder.read_job().unwrap().as_deref(), Some("[train]"));
}

#[test]
fn a_users_own_project_is_not_taken_for_a_run() {
    let project = TempDir::new().unwrap();
    fs::write(project.path().join("job.toml"), "").unwrap();
    fs::create_dir(project.path().join("checkpoints")).unwrap();
    for path in [project.path(), &project.path().join("job.toml")] {
        assert!(matches!(RunFolder::new(path).claim(), Err(RunError::NotARun(_))));
    }
    assert_eq!(names(project.path()), ["checkpoints", "job.toml"]);
}

#[test]
fn a_second_trainer_is_kept_out_until_the_first_leaves() {
    let (_temporary, folder, run) = new_run();
    assert!(matches!(folder.claim(), Err(RunError::InUse { .. })));
    drop(run);
    assert!(folder.claim().is_ok());
}

#[test]
fn a_trainer_that_lost_its_lock_publishes_nothing() {
    let (_temporary, folder, run) = new_run();
    let draft = run.draft(1, 0).unwrap();
    fs::remove_file(folder.path().join("troupe.lease-0")).unwrap();
    assert!(matches!(run.commit(&draft, &(), Standing::default()), Err(RunError::LockLost(_))));
    assert!(matches!(run.log_step(&record(1)), Err(RunError::LockLost(_))));
    assert!(folder.steps().unwrap().is_empty());
}

#[test]
fn a_step_follows_the_last_at_sign() {
    for (text, path, step) in [
        ("a", "a", None),
        ("a@50", "a", Some(50)),
        ("me@lab/a@7", "me@lab/a", Some(7)),
        ("me@lab/a", "me@lab/a", None),
    ] {
        assert_eq!(text.parse(), Ok(RunAt { folder: RunFolder::new(path), step }));
    }
}

#[test]
fn room_is_measured_where_the_run_would_go() {
    let temporary = TempDir::new().unwrap();
    let run = temporary.path().join("runs/a");
    assert!(check_room(&run, 1).is_ok());
    assert!(matches!(check_room(&run, u64::MAX), Err(RunError::NoRoom { .. })));
    assert!(names(temporary.path()).is_empty());
}

#[test]
fn a_resumed_run_needs_room_only_for_what_it_adds() {
    let settings: Settings = toml::from_str("every = 10\nkeep = 2\nmilestones = 3").unwrap();
    for (steps, kept, added) in [
        (0..25, 0, 3),
        (0..1000, 0, 6),
        (500..1000, 4, 2),
        (500..1000, 9, 1),
        (995..1000, 2, 1),
        (995..1000, 0, 2),
        (1000..1000, 2, 0),
    ] {
        let on_disk = OnDisk { retirable: kept, needs_copy: kept == 0 && steps.start > 0 };
        assert_eq!(settings.most_added(steps.clone(), on_disk, 1.0), added, "{steps:?}");
    }
}

#[test]
fn a_short_run_needs_room_for_one_checkpoint() {
    let every_ten_minutes = Settings::default();
    assert_eq!(
        [10, 700, 70_000].map(|end| every_ten_minutes.most_added(0..end, OnDisk::default(), 1.0)),
        [1, 2, 4]
    );
}

#[test]
fn a_flipped_bit_in_the_version_is_damage_and_not_a_newer_format() {
    let (_temporary, folder) = saved_run(&[1, 2]);
    let path = folder.checkpoint(2).join("manifest.json");
    let flipped = fs::read_to_string(&path).unwrap().replace("\"format\": 1", "\"format\": 3");
    edit(&path, |bytes| *bytes = flipped.into());
    assert_eq!(folder.claim().unwrap().checkpoint().unwrap().step(), 1);
}

#[test]
fn a_fingerprint_follows_content_and_order_but_not_paths() {
    let of = |contents: &[&[u8]]| {
        let folder = TempDir::new().unwrap();
        let paths: Vec<_> =
            (0..contents.len()).map(|n| folder.path().join(n.to_string())).collect();
        paths.iter().zip(contents).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        fingerprint(&paths).unwrap()
    };
    assert_eq!(of(&[b"ab", b"c"]), of(&[b"ab", b"c"]));
    assert_ne!(of(&[b"ab", b"c"]), of(&[b"a", b"bc"]));
    assert_ne!(of(&[b"ab", b"c"]), of(&[b"c", b"ab"]));
    let long = |last| [vec![0; 5 << 20], vec![last]].concat();
    assert_ne!(of(&[&long(0)]), of(&[&long(1)]));
}

#[test]
fn every_is_a_duration_or_a_number_of_steps() {
    let parse = |value| toml::from_str::<Settings>(&format!("every = {value}"));
    assert_eq!(parse("'10m'").unwrap(), Settings::default());
    for settings in [parse("'1h 30m'").unwrap(), parse("50").unwrap()] {
        assert_eq!(toml::from_str(&toml::to_string(&settings).unwrap()), Ok(settings));
    }
    for bad in ["0", "-1", "1.5", "'0s'", "'often'"] {
        assert!(parse(bad).unwrap_err().to_string().contains("a duration such as"), "{bad}");
    }
    let is_due = |every, step, minutes: u64| {
        parse(every).unwrap().every.is_due(step, Duration::from_secs(60 * minutes))
    };
    assert!(is_due("50", 100, 0) && !is_due("50", 101, 99));
    assert!(is_due("'10m'", 1, 10) && !is_due("'10m'", 100, 9));
}
