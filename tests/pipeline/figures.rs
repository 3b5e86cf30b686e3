//! What a run says of itself is true: its series, its status, its trace and its summary.

use std::net::TcpListener;
use std::time::Instant;

use serde_json::Value;
use troupe::observe::{Metrics, Scope, Settings};
use troupe::plan::ScheduleKind;
use troupe::run::{Occupation, RunFolder, State, Status};
use troupe::runtime::Start;
use troupe::train::{Engine, Setup};

use crate::learn::cut_at;
use crate::net::{LENGTH, Net, classified, floats, integers, tokens, tower};
use crate::project::Project;

/// Long enough that a thread's wait for a core is a small part of it.
const LEAST_SECONDS: f64 = 4.0;

struct Observed {
    trainer: Engine,
    metrics: Metrics,
}

/// The text that a scraper gets.
struct Page(String);

impl Observed {
    fn new(setup: Setup) -> Self {
        let scope = Scope::of(&setup.plan);
        let metrics = Metrics::start(&Settings::unobserved(), "test", scope).unwrap();
        Self { trainer: Engine::start(setup, Start::default(), &metrics).unwrap(), metrics }
    }

    fn after(&self, steps: u64) -> Page {
        self.trainer.steps(steps).unwrap();
        self.page()
    }

    fn page(&self) -> Page {
        // A stage counts its time after it answers a command, and before it takes the next.
        (0..2).for_each(|_| self.trainer.with_weights(|_| ()).unwrap());
        Page(self.metrics.render())
    }
}

impl Page {
    /// Of the samples that have all these parts.
    fn sum(&self, parts: &[&str]) -> f64 {
        let samples = self.0.lines().filter(|line| !line.starts_with('#'));
        let samples = samples.filter(|line| parts.iter().all(|part| line.contains(part)));
        let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {parts:?} in\n{}", self.0))
    }
}

impl Project {
    fn status(&self) -> Status {
        serde_json::from_str(&self.read("runs/job/status.json")).unwrap()
    }
}

/// Nearly all its work is in the layer `heavy`, which lies between `h.1` and `head`.
fn lopsided(rows: usize, n: usize) -> Project {
    let heavy = format!(
        "x = MatMul x up:4x{n}; x = Tanh x; x = MatMul x w:{n}x{n}; x = MatMul x down:{n}x4"
    );
    let net = tower(2).layer("heavy", &heavy).layer("head", "x = MatMul x w:4x4");
    let sizes =
        [format!("train.batch_size={rows}"), format!("train.micro_batch_size={}", rows / 8)];
    Project::new(&net.file(), &classified(rows)).with(&[&sizes[0], &sizes[1], "optimizer.lr=1e-4"])
}

fn time_adds_up(device: &str, project: &Project, schedule: ScheduleKind) {
    let mut settings = cut_at(device, &["heavy", "head"]).to_vec();
    settings.extend([format!("pipeline.schedule={schedule}"), "train.steps=1000000".into()]);
    let run = Observed::new(project.setup(&settings).unwrap());
    run.trainer.steps(1).unwrap();
    let (asked, before, began) = (Instant::now(), run.page(), Instant::now());
    // A page is true of some moment while it was fetched, which on a busy GPU is a long while.
    let seconds = LEAST_SECONDS.max(25.0 * (began - asked).as_secs_f64());
    while began.elapsed().as_secs_f64() < seconds {
        run.trainer.steps(4).unwrap();
    }
    let (after, wall) = (run.after(1), began.elapsed().as_secs_f64());

    let shares = [0, 1, 2].map(|stage| {
        ["troupe_stage_busy", "troupe_stage_wait"].map(|name| {
            let parts = [name, &format!("stage=\"{stage}\"")];
            (after.sum(&parts) - before.sum(&parts)) / wall
        })
    });
    eprintln!("{schedule}: busy and waiting, as shares of {wall:.2} s: {shares:.3?}");
    assert!(shares.iter().all(|[busy, wait]| *busy > 0.0 && (busy + wait - 1.0).abs() < 0.05));
    let [first, heavy, last] = shares.map(|[busy, _]| busy);
    assert!(heavy > 2.0 * first.max(last), "the light stages should mostly wait");
}

#[test]
fn busy_and_waiting_add_up_to_wall_time() {
    for schedule in [ScheduleKind::OneFOneB, ScheduleKind::Async] {
        time_adds_up("cpu", &lopsided(256, 512), schedule);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn busy_and_waiting_add_up_to_wall_time_on_a_gpu() {
    for schedule in [ScheduleKind::OneFOneB, ScheduleKind::ZeroBubble, ScheduleKind::Async] {
        time_adds_up("cuda:0", &lopsided(1 << 18, 4096), schedule);
    }
}

#[test]
fn a_lopsided_split_names_its_slow_stage_and_the_setting() {
    for (cuts, slow) in [(["heavy", "head"], 1), (["h.1", "heavy"], 2)] {
        let (project, [pipeline, stages]) = (lopsided(2048, 512), cut_at("cpu", &cuts));
        let said = project.troupe("train job.toml", &[&pipeline, &stages]).stderr;
        let cause = project.status().bottleneck.unwrap();
        assert!(cause.starts_with(&format!("stage {slow} is the slowest")), "{cause}");
        assert!(cause.contains("`stage.starts_at`"));
        let end = format!("\nbottleneck: {cause}\ndone: the model is runs/job/model.onnx\n");
        assert!(said.contains("\ntrained 3 steps in ") && said.ends_with(&end), "{said}");
    }
}

/// A language model of two layers, with 8 features between them and 11 tokens.
fn two_layers() -> Project {
    let net = Net::new(&[("input_ids", "0")]).layer("embed", "x = Gather table:11x8 input_ids");
    let net = net.layer("head", "x = MatMul x w:8x11");
    let settings = ["pipeline.stages=2", "train.batch_size=4", "train.micro_batch_size=2"];
    Project::new(&net.file(), &tokens(10, 11)).with(&settings).with(&["loss.kind=causal_lm"])
}

#[test]
fn bytes_tokens_and_flops_match_a_count_by_hand() {
    let project = two_layers();
    let page = Observed::new(project.setup(&["train.steps=3"]).unwrap()).after(3);
    for ends in [r#"from="0",to="1""#, r#"from="1",to="0""#] {
        assert_eq!(page.sum(&["troupe_link_bytes_total", ends]), (3 * 4 * LENGTH * 8 * 4) as f64);
        assert_eq!(page.sum(&["troupe_link_queued_parcels", ends]), 0.0);
    }

    project.troupe("train job.toml", &[]);
    let (status, log) = (project.status(), project.log("runs/job/metrics.jsonl"));
    let seconds: f64 = log.iter().map(|line| line["step_seconds"].as_f64().unwrap()).sum();
    let rates =
        [status.rows_per_second, status.tokens_per_second.unwrap(), status.flops_per_second];
    // The head's product, and those for its two gradients.
    let flops = 3 * 2 * 8 * 11;
    let counts = [3 * 4, 3 * 4 * LENGTH, 3 * 4 * LENGTH * flops];
    assert_eq!(rates.map(|rate| (rate * seconds).round() as usize), counts);
    assert_eq!(status.utilisation, None);
}

#[test]
fn batches_that_take_longer_than_steps_count_as_waiting_for_data() {
    let net = Net::of_x().layer("head", "x = Slice x [0] [4] [1]; x = MatMul x w:4x4");
    let columns = [("x", floats("x", &[4, 1 << 19])), ("labels", integers("labels", &[4], 4))];
    let setup = Project::new(&net.file(), &columns).setup(&["train.steps=30"]).unwrap();
    let page = Observed::new(setup).after(30);
    let data = page.sum(&["troupe_data_wait_seconds_total"]);
    assert!(data > 0.0 && data < page.sum(&["troupe_stage_wait_seconds_total"]), "{}", page.0);
}

#[test]
fn the_status_says_how_a_run_ended_and_shows_its_last_step() {
    let project = two_layers().with(&["train.steps=5"]);
    project.troupe("train job.toml --stop-after 2", &[]);
    let Status { state, step, total_steps, seconds_left, .. } = project.status();
    assert_eq!((state, step, total_steps, seconds_left > 0.0), (State::Stopped, 2, 5, true));

    project.troupe("train job.toml", &[]);
    let Status { state, step, seconds_left, stages, timeline, .. } = project.status();
    assert_eq!((state, step, seconds_left), (State::Finished, 5, 0.0));
    assert_eq!((&*stages[1].device, &*stages[1].starts_at), ("cpu", "head"));
    assert!(stages.iter().all(|stage| stage.memory_bytes.weights >= 11 * 8 * 4));
    let is_pass = |kind| matches!(kind, Occupation::Forward | Occupation::Backward);
    let passes = |stage| timeline.iter().filter(move |x| x.stage == stage && is_pass(x.kind));
    let order = [0, 1].map(|stage| {
        let names =
            passes(stage).map(|x| format!("{}{}", &x.kind.name()[..1], x.micro_batch.unwrap()));
        Vec::from_iter(names).join(" ")
    });
    assert_eq!(order, ["f0 f1 b0 b1", "f0 b0 f1 b1"]);
    assert!(passes(0).next().unwrap().end_seconds <= passes(1).next().unwrap().start_seconds);
    assert!(!project.path("runs/job/trace.json").exists());

    let diverging = lopsided(8, 512).with(&["optimizer.lr=1e30", "train.steps=30"]);
    assert_eq!(diverging.attempt("train job.toml", &[]).status, Some(1));
    assert_eq!(diverging.status().state, State::Failed);
}

#[test]
fn a_trace_has_a_track_for_each_stage_with_no_gap_or_overlap() {
    let project = two_layers().with(&["data.eval=train.safetensors"]);
    let said = project.troupe("train job.toml --trace", &[]).stderr;
    assert!(said.contains("the trace is runs/job/trace.json\n"), "{said}");
    let trace: Value = serde_json::from_str(&project.read("runs/job/trace.json")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let tracks = Vec::from_iter(events.iter().filter(|x| x["name"] == "thread_name"));
    let names = Vec::from_iter(tracks.iter().map(|track| &track["args"]["name"]));
    assert_eq!(names, ["stage 0 (cpu)", "stage 1 (cpu)"]);
    for track in tracks {
        let own =
            Vec::from_iter(events.iter().filter(|x| x["ph"] == "X" && x["tid"] == track["tid"]));
        let count = |name: &str| own.iter().filter(|x| x["name"] == name).count();
        // 3 steps of 2 micro-batches, and 10 rows to evaluate.
        assert_eq!(["forward", "backward", "evaluate", "transfer"].map(count), [6, 6, 5, 17]);
        assert!(count("wait") > 0 && count("update") > 0);
        let end = |x: &Value| x["ts"].as_u64().unwrap() + x["dur"].as_u64().unwrap();
        assert!(own.windows(2).all(|pair| pair[1]["ts"] == end(pair[0])));
    }
}

#[test]
fn a_status_or_trace_that_cannot_be_written_costs_one_warning_each() {
    let project = two_layers();
    project.troupe("train job.toml --stop-after 1", &[]);
    std::fs::remove_file(project.path("runs/job/status.json")).unwrap();
    project.write("runs/job/status.json/in-the-way", "");
    project.write("runs/job/trace.json/in-the-way", "");
    let said = project.troupe("train job.toml --trace", &[]).stderr;
    assert_eq!(said.matches("warning: cannot write").count(), 2, "{said}");
    assert!(!said.contains("the trace is"));
}

#[test]
fn running_a_finished_job_again_corrects_the_status_that_a_kill_left() {
    let project = two_layers();
    project.troupe("train job.toml", &[]);
    let (finished, log) = (project.status(), project.read("runs/job/metrics.jsonl"));
    let left = Status { state: State::Running, step: 1, seconds_left: 9.0, ..finished };
    project.write("runs/job/status.json", serde_json::to_vec(&left).unwrap());
    assert!(project.troupe("train job.toml", &[]).stderr.contains("nothing to do"));
    let Status { state, step, seconds_left, .. } = project.status();
    assert_eq!((state, step, seconds_left), (State::Finished, 3, 0.0));
    assert_eq!(project.read("runs/job/metrics.jsonl"), log);
}

#[test]
fn a_run_is_named_for_its_folder_however_the_path_ends() {
    let project = Project::empty();
    project.write("mine/within/file", "");
    for path in ["mine", "mine/within/..", "absent/mine/"] {
        assert_eq!(RunFolder::new(project.path(path)).name(), "mine");
    }
}

#[test]
fn a_busy_address_that_the_job_chose_is_refused_before_training() {
    let neighbour = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = neighbour.local_addr().unwrap().to_string();
    let project = two_layers();
    let refused = project.attempt("train job.toml", &[&format!("metrics.listen={address}")]);
    assert_eq!(refused.status, Some(2));
    assert!(refused.stderr.contains(&format!("error: cannot serve metrics at {address}")));
    assert!(!project.path("runs").exists());
}

/// The address that it prints is the socket's own.
#[test]
fn the_default_address_is_loopback_only() {
    let said = two_layers().troupe("train job.toml", &["metrics={}"]).stderr;
    assert!(said.contains("metrics at http://127.0.0.1:"), "{said}");
}
