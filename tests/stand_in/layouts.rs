//! troupe's layouts, schedules and ways of saving memory break none of the stand-in's rules.

use troupe::plan::ScheduleKind;

use crate::harness::{Machine, Variables, assert_has, fixture};
use crate::net::{Net, classified, floats, integers, tangle};
use crate::project::{Finished, Project};
use crate::tolerance::for_all;

const OFFLOAD: &str = "pipeline.offload=always";
const BF16: &str = "train.precision=bf16";

/// Stages and replicas, with a GPU for each stage of each replica.
const LAYOUTS: [[usize; 2]; 9] =
    [[2, 1], [1, 2], [3, 1], [2, 2], [1, 5], [2, 3], [8, 1], [4, 2], [1, 8]];

/// How tensors get from one GPU to another.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Links {
    PeerAccess,
    /// The driver stages each peer copy through the host.
    NoPeerAccess,
    /// Pinned memory, and TCP between processes.
    NoPeerCopy,
}

const LINKS: [Links; 3] = [Links::PeerAccess, Links::NoPeerAccess, Links::NoPeerCopy];

#[derive(Clone, Copy, Debug)]
struct Case {
    layout: [usize; 2],
    schedule: ScheduleKind,
    links: Links,
    offloads: bool,
    processes: usize,
}

impl Case {
    fn check(&self) {
        let Self { layout: [stages, replicas], schedule, links, offloads, processes } = *self;
        let gpus = stages * replicas;
        let machine =
            Machine::new(&[("GPUS", gpus), ("PEER", usize::from(links != Links::NoPeerAccess))]);
        let project = deep_tangle().with(&[
            &devices(gpus),
            &format!("pipeline.stages={stages}"),
            &format!("pipeline.replicas={replicas}"),
            &format!("pipeline.schedule='{schedule}'"),
            &format!("pipeline.peer_copy={}", links != Links::NoPeerCopy),
        ]);
        let saving = [OFFLOAD, "pipeline.recompute=always", BF16, "pipeline.reduce_in=bf16"];
        machine.train(&project, if offloads { &saving } else { &[] }, processes);

        assert_every_step_applied(&project);
        let notes = machine.notes();
        let count = |ending: &str| notes.iter().filter(|note| note.ends_with(ending)).count();
        assert_eq!(count("ran the kernel `fused`"), gpus, "{notes:#?}");
        assert_eq!(count("a graph with branches"), if offloads { gpus } else { 0 }, "{notes:#?}");
        let ran = |ending: &str| count(ending) > 0;
        let has_nccl = links != Links::NoPeerCopy;
        // Neighbouring GPUs may hold a stage's replicas, so only the whole pipeline is sure to be near.
        let is_near = stages > 1 && processes == 1;
        assert!(!is_near || ran("was direct") == (links == Links::PeerAccess), "{notes:#?}");
        assert!(!is_near || ran("was staged") == (links == Links::NoPeerAccess), "{notes:#?}");
        let routes = ["ran ncclReduce", "ran ncclBroadcast", "ran ncclSend"].map(ran);
        let exchanges = has_nccl && replicas > 1;
        let expected = [exchanges, exchanges, has_nccl && stages > gpus / processes];
        assert_eq!(routes, expected, "{notes:#?}");
    }
}

/// A model with all that is awkward at a cut, and layers enough for two chunks on each of 8 stages.
/// Its job has more micro-batches than stages, and evaluates and saves between steps.
fn deep_tangle() -> Project {
    let layer = "x = MatMul x w:4x4; x = Tanh x";
    let net = (6..18).fold(tangle(), |net, index| net.layer(&format!("h.{index}"), layer));
    Project::new(&net.file(), &classified(40)).with(&[
        "data.eval=train.safetensors",
        "train.batch_size=20",
        "train.micro_batch_size=2",
        "train.eval_every=2",
        "checkpoint.every=2",
        "optimizer.momentum=0.5",
    ])
}

fn devices(gpus: usize) -> String {
    format!("pipeline.devices={:?}", Vec::from_iter((0..gpus).map(|gpu| format!("cuda:{gpu}"))))
}

/// A skipped step would leave the update unchecked.
fn assert_every_step_applied(project: &Project) {
    let steps = project.log("run/metrics.jsonl");
    assert!(steps.len() >= 3 && steps.iter().all(|step| step["skipped"] != true), "{steps:?}");
}

/// Each layout with each schedule. Along either, the links and offloading go through all six of their
/// combinations.
fn cases(layouts: &[([usize; 2], usize)]) -> Vec<Case> {
    let mut cases = Vec::new();
    for (first, &(layout, processes)) in layouts.iter().enumerate() {
        cases.extend((first..).zip(ScheduleKind::ALL).map(|(turn, schedule)| Case {
            layout,
            schedule,
            links: LINKS[turn % 3],
            offloads: turn % 2 == 1,
            processes,
        }));
    }
    cases
}

#[test]
fn every_layout_and_schedule_keeps_the_rules_in_one_process() {
    for_all(&cases(&LAYOUTS.map(|layout| (layout, 1))), Case::check);
}

#[test]
fn every_schedule_keeps_the_rules_between_processes() {
    for_all(&cases(&[([2, 1], 2), ([1, 3], 3), ([2, 2], 4), ([4, 2], 4)]), Case::check);
}

#[test]
fn real_architectures_keep_the_rules_while_they_stream() {
    let cases = [
        ("zoo/gpt2", "the kernel `key_gradients`"),
        ("zoo/t5", "the kernel `add_rows`"),
        ("zoo/resnet", "a cuDNN plan"),
        ("hub/cases/lora_llama", "the kernel `product`"),
        ("hub/cases/nf4_llama", "the kernel `decode`"),
    ];
    for_all(&cases, |(name, work)| {
        let (project, machine) = (fixture(name), Machine::new(&[("GPUS", 4)]));
        let layout = ["pipeline.stages=2", "pipeline.replicas=2", "optimizer.kind=sgd"];
        machine.train(&project, &[&layout[..], &[OFFLOAD, BF16]].concat(), 1);
        assert_every_step_applied(&project);
        let notes = machine.notes();
        assert!(notes.iter().any(|note| note.ends_with(work)), "{notes:#?}");
    });
}

/// A step has two micro-batches, so one of three replicas is idle.
#[test]
fn collectives_within_a_pass_keep_the_rules() {
    let sharded = "pipeline.shard=weights";
    let meshes: [(&[&str], usize, usize); 6] = [
        (&["pipeline.stages=1", "pipeline.tensor=2"], 2, 1),
        (&["pipeline.stages=2", "pipeline.tensor=2", "pipeline.peer_copy=false"], 4, 1),
        (&["pipeline.stages=1", "pipeline.tensor=4"], 4, 4),
        (&["pipeline.stages=1", "pipeline.replicas=3", sharded], 3, 3),
        (&["pipeline.stages=2", "pipeline.replicas=3", sharded, OFFLOAD], 6, 1),
        (
            &["pipeline.stages=2", "pipeline.replicas=2", "pipeline.tensor=2", sharded, OFFLOAD],
            8,
            2,
        ),
    ];
    for name in ["hub/cases/gpt2", "hub/cases/nf4_llama"] {
        for_all(&meshes, |&(mesh, gpus, processes)| {
            let project = fixture(name).with(&["train.steps=3", "train.batch_size=4"]);
            let machine = Machine::new(&[("GPUS", gpus)]);
            machine.train(&project, &[mesh, &[BF16, &devices(gpus)]].concat(), processes);
            assert_every_step_applied(&project);
            let notes = machine.notes();
            let count = |ending: &str| notes.iter().filter(|note| note.ends_with(ending)).count();
            // A stage may have no weight that trains, and its idle replica then computes nothing.
            assert!(count("ran the kernel `fused`") >= gpus - gpus / 6, "{notes:#?}");
            let has = |setting| mesh.iter().any(|x| x.starts_with(setting));
            assert_eq!(
                count("ran ncclReduceScatter") > 0,
                !has("pipeline.peer_copy"),
                "{notes:#?}"
            );
        });
    }
}

/// Links between processes, a tensor group and replicas make up to four communicators on a GPU. The
/// third replica has no micro-batch in the last round, and the model's embedding is tied to its head.
#[test]
fn all_the_communicators_of_a_mesh_keep_one_order_under_every_schedule() {
    let ways = [
        ("pipeline.shard=optimizer", "ncclReduce"),
        ("pipeline.shard=weights", "ncclReduceScatter"),
        ("train.deterministic=true", "ncclSend"),
    ];
    let turns = (0..).zip(ScheduleKind::ALL);
    let cases =
        Vec::from_iter(turns.flat_map(|(turn, kind)| [0, 1].map(|x| (kind, ways[(turn + x) % 3]))));
    for_all(&cases, |&(schedule, (way, call))| {
        let project = fixture("zoo/gpt2").with(&[
            "train.steps=3",
            "train.batch_size=4",
            "train.micro_batch_size=1",
            "data.eval=train.safetensors",
            &format!("pipeline.schedule='{schedule}'"),
            "pipeline.host_memory_limit='32 GiB'",
            &devices(12),
        ]);
        let machine = Machine::new(&[("GPUS", 12)]);
        machine.train(
            &project,
            &["pipeline.stages=2", "pipeline.tensor=2", "pipeline.replicas=3", way],
            12,
        );
        assert_every_step_applied(&project);
        machine.assert_noted(&format!("cuda:11 ran {call}"));
        let has_collectives = machine.notes().iter().any(|note| note.ends_with("ncclAllReduce"));
        assert_eq!(has_collectives, call != "ncclSend");
    });
}

/// Values that skip stages, with fewer and with more micro-batches than stages.
#[test]
fn a_long_pipeline_of_processes_keeps_one_order_under_every_schedule() {
    let cases = Vec::from_iter(
        ScheduleKind::ALL.into_iter().flat_map(|x| [20, 10, 3].map(|rows| (x, rows))),
    );
    for_all(&cases, |(schedule, rows)| {
        let settings =
            [format!("pipeline.schedule='{schedule}'"), format!("train.micro_batch_size={rows}")];
        let project = deep_tangle().with(&[
            &devices(5),
            "train.steps=5",
            "train.eval_every=4",
            "checkpoint.every=4",
        ]);
        let machine = Machine::new(&[("GPUS", 5)]);
        machine.train(&project, &["pipeline.stages=5", &settings[0], &settings[1]], 5);
        assert_every_step_applied(&project);
        machine.assert_noted("cuda:4 ran ncclRecv");
    });
}

#[test]
fn a_replica_that_fails_ends_the_job_though_the_others_wait_in_a_collective() {
    let (project, machine) = (deep_tangle().with(&[&devices(3)]), Machine::new(&[("GPUS", 3)]));
    let mut command = machine.troupe(&project, "train job.toml", &["pipeline.stages=1"]);
    let ended = Finished::from(
        command.env("TROUPE_FAULT", "error:1:the update of step 2").output().unwrap(),
    );
    assert_eq!(ended.status, Some(1), "{}", ended.stderr);
    assert_has(&ended.stderr, &["stage 0 of replica 1 on cuda:1 failed"]);
    machine.assert_noted("cuda:0 ran ncclBroadcast");
}

#[test]
fn the_plan_says_what_performs_its_collectives() {
    let project = deep_tangle().with(&[&devices(2), "pipeline.stages=1"]);
    let said = |variables: &Variables, settings| {
        Machine::new(variables).run(&project, "plan job.toml", settings).stdout
    };
    assert_has(&said(&[("GPUS", 2)], &[]), &["collectives are NCCL's"]);
    assert_has(&said(&[("GPUS", 2)], &["train.deterministic=true"]), &["collectives are a ring"]);
    // This driver cannot run the stand-in's NCCL.
    assert_has(&said(&[("GPUS", 2), ("DRIVER", 12040)], &[]), &["collectives are a ring"]);
}

#[test]
fn stages_that_share_a_gpu_within_a_process_do_without_nccl() {
    let (project, machine) = (deep_tangle().with(&[&devices(2)]), Machine::new(&[("GPUS", 2)]));
    machine.train(&project, &["pipeline.stages=2", "pipeline.replicas=2"], 2);
    assert_every_step_applied(&project);
    assert!(!machine.notes().iter().any(|note| note.contains("nccl")), "{:#?}", machine.notes());
}

#[test]
fn cudnns_attention_over_long_rows_keeps_the_rules() {
    let (project, machine) = (fixture("hub/cases/llama2"), Machine::new(&[("GPUS", 2)]));
    project.write_columns("train.safetensors", &[("input_ids", integers("tokens", &[8, 160], 40))]);
    machine.train(&project, &["pipeline.stages=2", OFFLOAD, BF16], 1);
    assert_every_step_applied(&project);
    machine.assert_noted("cuda:1 ran a cuDNN plan");
}

/// Inputs of 8 MiB go through a prefetch stream, and five of them go round its ring.
#[test]
fn prefetched_images_keep_the_rules() {
    let net = Net::of_x().layer("a", "x = Conv x w:4x2x3x3; x = GlobalAveragePool x");
    let net = net.layer("b", "x = Flatten x; x = MatMul x w:4x4");
    let columns =
        [("x", floats("x", &[5, 2, 1024, 1024])), ("labels", integers("labels", &[5], 4))];
    let project = Project::new(&net.file(), &columns).with(&[&devices(2)]);
    let machine = Machine::new(&[("GPUS", 2)]);
    let settings = ["pipeline.stages=2", "train.batch_size=5", "train.micro_batch_size=1"];
    machine.train(&project, &settings, 1);
    assert_every_step_applied(&project);
    machine.assert_noted("cuda:0 ran a copy from cuda:0 to cuda:0");
}

#[test]
fn stages_that_share_gpus_or_neighbour_a_cpu_keep_the_rules() {
    let devices = "pipeline.devices=['cuda:0','cpu','cuda:1','cuda:0','cuda:1']";
    let (project, machine) = (deep_tangle(), Machine::new(&[("GPUS", 2)]));
    machine.train(&project, &[devices, "pipeline.stages=5"], 1);
    assert_every_step_applied(&project);
    machine.assert_noted("cuda:1 ran a copy from cuda:1 to cuda:0");
}

#[test]
fn measuring_and_resuming_on_another_layout_keep_the_rules() {
    let (project, machine) = (deep_tangle().with(&[&devices(4)]), Machine::new(&[("GPUS", 4)]));
    machine.train(&project, &["pipeline.stages=4", "pipeline.measure=true"], 1);
    machine.assert_noted("cuda:3 ran an event");
    machine.train(&project, &["pipeline.stages=2", "pipeline.replicas=2", "train.steps=5"], 1);
    assert_eq!(project.log("run/metrics.jsonl").len(), 5);
}

#[test]
fn a_plan_that_must_save_memory_stays_within_its_gpus() {
    let layer = "x = MatMul x up:4x2048; x = Tanh x; x = MatMul x down:2048x4";
    let net = (0..8).fold(Net::of_x(), |net, index| net.layer(&format!("h.{index}"), layer));
    let sizes = ["train.batch_size=16384", "train.micro_batch_size=8192", "pipeline.stages=2"];
    let project = Project::new(&net.file(), &classified(16384)).with(&sizes).with(&[&devices(2)]);
    let roomy = Machine::new(&[("GPUS", 2)]).run(&project, "plan job.toml --json", &[]).json();
    let stages = roomy["stages"].as_array().unwrap();
    assert!(stages.iter().all(|stage| stage["memory_bytes"].as_u64() > Some(960 << 20)), "{roomy}");
    let machine = Machine::new(&[("GPUS", 2), ("MIB", 960)]);
    machine.train(&project, &["pipeline.memory_limit='960 MiB'"], 1);
    assert_every_step_applied(&project);
}

#[test]
fn a_job_that_takes_more_than_its_gpu_has_breaks_a_rule() {
    let project = deep_tangle().with(&[&devices(2), "pipeline.memory_limit='2 GiB'"]);
    let ended = Machine::new(&[("GPUS", 2), ("MIB", 616)]).run(&project, "train job.toml", &[]);
    assert_has(&ended.stderr, &["Overrun violation in cuMemAlloc_v2"]);
}
