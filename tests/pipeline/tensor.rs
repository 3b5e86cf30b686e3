//! Devices that share each layer give the answer of one.

use serde_json::{Value, json};
use troupe::compile::Work;
use troupe::plan::{EntryId, GRANULE, Plan};

use crate::learn::{assert_close, assert_same_weights, weights};
use crate::memory::llama;
use crate::net::{Layout, Net, classified, floats, integers, tangle, tokens, transformer};
use crate::project::Project;

const TWO: &str = "pipeline.tensor=2";

/// It has dropout everywhere, and neither its batch nor its evaluation fills the last micro-batch.
pub fn language_model(vocabulary: usize, layout: Layout) -> Project {
    let project = Project::new(&transformer(vocabulary, layout).file(), &tokens(23, vocabulary));
    project.write_columns("eval.safetensors", &tokens(7, vocabulary));
    project.with(&[
        "loss.kind=causal_lm",
        "data.eval=eval.safetensors",
        "train.batch_size=7",
        "train.micro_batch_size=2",
        "optimizer.momentum=0.9",
        "optimizer.clip_norm=0.5",
    ])
}

/// Three MLPs and a head, whose matrices are many granules each, and divide by 2, 3 and 4.
pub fn mlps() -> Project {
    let nodes = "h = MatMul x up:96x768; h = Add h b:768; h = Tanh h; h = Dropout h 0.1
                 h = MatMul h down:768x96; h = Mul h 0.05; x = Add x h";
    let net = (0..3).fold(Net::of_x(), |net, index| net.layer(&format!("h.{index}"), nodes));
    let net = net.layer("head", "x = Mul x 0.1; x = MatMul x w:96x384");
    let columns = [("x", floats("x", &[12, 96])), ("labels", integers("labels", &[12], 384))];
    let project = Project::new(&net.file(), &columns);
    project.with(&[
        "loss.kind=cross_entropy",
        "data.eval=train.safetensors",
        "optimizer.momentum=0.9",
    ])
}

/// [`mlps`], for five steps of this optimizer.
pub fn with_optimizer(kind: &str) -> Project {
    // With a small `eps`, Adam would make a whole step of the rounding in a gradient near zero.
    let project = mlps().with(&["optimizer.lr=0.01", "optimizer.eps=1e-3", "train.steps=5"]);
    let job = project.read("job.toml").replace("momentum = 0.9\n", "");
    project.write("job.toml", job.replace("\"sgd\"", &format!("{kind:?}")));
    project
}

pub fn mesh([stages, tensor, replicas]: [usize; 3]) -> [String; 3] {
    let keys = [("stages", stages), ("tensor", tensor), ("replicas", replicas)];
    keys.map(|(key, count)| format!("pipeline.{key}={count}"))
}

/// The newest checkpoints of two runs have the same weights and state, to rounding.
#[track_caller]
pub fn assert_same_checkpoints(project: &Project, runs: [&str; 2]) {
    let [got, want] = runs.map(|run| project.checkpoint(run));
    assert!(got.keys().eq(want.keys()), "{:?}", got.keys());
    for (name, want) in want {
        let (got, want) = (got[&name].floats(), want.floats());
        let [gap, size] = [&(got - &want), &want].map(|x| x.pow2().sum().sqrt());
        assert!(gap <= 1e-4 * size, "`{name}` is {gap} from {size}");
    }
}

fn repeated(plan: &Value) -> Vec<&str> {
    plan["repeated"].as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect()
}

/// Those of the first chunk's forward and backward passes.
fn collectives(plan: &Plan) -> [Vec<String>; 2] {
    let compiled = plan.chunk(0).compiled(EntryId::MAIN);
    [&compiled.forward, &compiled.backward].map(|program| {
        let works = program.tasks.iter().map(|task| &task.work);
        works.filter(|work| matches!(work, Work::Collective(_))).map(Work::to_string).collect()
    })
}

#[test]
fn a_transformer_is_divided_by_heads_columns_and_vocabulary_and_by_tokens_between_layers() {
    for layout in [Layout::BatchFirst, Layout::SequenceFirst] {
        let project = language_model(257, layout);
        let plan = project.plan(&[TWO]);
        assert_eq!(plan["tensor"], 2);
        let norms = ["h.0.attn.b", "h.0.attn.gain", "h.1.attn.b", "h.1.attn.gain"];
        assert_eq!(repeated(&plan), [&["embed.places"], &norms[..]].concat());

        // Five tokens cannot be divided. So the lookup and each branch end in an all-reduce, as do the
        // loss's maximum, its sum and its target's score.
        let [stream, per_token] = ["all-reduce [40]", "all-reduce [5]"];
        let odd = project.setup(&[TWO, "train.micro_batch_size=1"]).unwrap();
        let [forward, backward] = collectives(&odd.plan);
        assert_eq!(forward, [&[stream; 5][..], &[per_token; 3]].concat());
        assert_eq!(backward, [stream; 5]);
    }

    let plan = language_model(257, Layout::BatchFirst).setup(&[TWO]).unwrap().plan;
    let [forward, mut backward] = collectives(&plan);
    let between_layers = ["reduce-scatter [80]", "all-gather [40]"].repeat(5);
    assert_eq!(forward, [&between_layers[..], &["all-reduce [10]"; 3]].concat());
    // Those of the weights that are read between layers: the norms' and the positions.
    let mut of_weights = Vec::from_iter(backward.extract_if(.., |x| x.starts_with("all-reduce")));
    of_weights.sort();
    assert_eq!(backward, between_layers);
    assert_eq!(of_weights, ["all-reduce [8]"; 4]);
}

#[test]
fn dropout_padding_and_uneven_batches_change_nothing() {
    for layout in [Layout::BatchFirst, Layout::SequenceFirst] {
        let project = language_model(257, layout).with(&["loss.label_smoothing=0.1"]);
        let whole = project.learn(&[]);
        // Eight ranks cannot divide the heads, and the last one's rows of the table are all padding.
        for sizes in [[1, 2, 1], [2, 2, 2], [1, 2, 5], [2, 8, 1]] {
            let [stages, tensor, replicas] = mesh(sizes);
            project.learn(&[&stages, &tensor, &replicas]).assert_same_as(&whole);
        }
    }
}

#[test]
fn dropout_in_fused_attention_draws_the_masks_of_one_device() {
    fused_attention_draws_the_same_masks("pipeline.devices=['cpu']");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_dropout_in_cudnns_attention_draws_the_masks_of_one_device() {
    fused_attention_draws_the_same_masks("pipeline.devices=['cuda:0']");
}

/// The rows are long enough for cuDNN. After one step the momentum is the gradient, and that of the
/// norm before attention comes through every head.
fn fused_attention_draws_the_same_masks(devices: &str) {
    let gradient = |rate: f64, tensor: &str| {
        let config = json!({
            "vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1,
            "num_attention_heads": 4, "attention_dropout": rate,
        });
        let project = llama(config, [2, 256]).with(&["train.steps=1", "optimizer.momentum=0.9"]);
        let settings = [devices, tensor, "train.precision=bf16", "train.micro_batch_size=2"];
        project.troupe("train job.toml --out run", &settings);
        let mut saved = project.checkpoint("run").into_iter();
        saved
            .find(|(name, _)| name.contains("momentum") && name.contains("input_layernorm"))
            .unwrap()
            .1
            .floats()
    };
    let whole = gradient(0.5, "pipeline.tensor=1");
    let [divided, undropped] = [gradient(0.5, TWO), gradient(0.0, "pipeline.tensor=1")]
        .map(|other| ((other - &whole).pow2().sum() / whole.pow2().sum()).sqrt());
    assert!(divided < 0.03 && undropped > 0.3, "{divided} and {undropped}");
}

#[test]
fn every_schedule_and_every_remedy_for_memory_takes_a_tensor_group() {
    let project = language_model(40, Layout::BatchFirst);
    for schedule in ["gpipe", "interleaved", "zero_bubble", "zbv", "async"] {
        let schedule = format!("pipeline.schedule='{schedule}'");
        let whole = project.learn(&[&schedule]);
        for remedy in ["pipeline.recompute=always", "pipeline.offload=always"] {
            project.learn(&[&schedule, remedy, TWO, "pipeline.stages=2"]).assert_same_as(&whole);
        }
    }
}

#[test]
fn a_divided_head_is_tiled_to_fit() {
    let project = language_model(4096, Layout::BatchFirst);
    let project =
        project.with(&["train.batch_size=64", "train.micro_batch_size=64", "train.steps=1"]);
    let job = project.read("job.toml").replace("eval = \"eval.safetensors\"\n", "");
    project.write("job.toml", job);
    let roomy = project.plan(&[TWO])["stages"][0]["memory_bytes"].as_u64().unwrap();
    let limit = format!("pipeline.memory_limit={}", 2 * roomy * 3 / 4);
    let tiled = project.learn(&[TWO, &limit, "pipeline.recompute=never"]);
    assert!(tiled.setup.plan.stages[0].tile_bytes.is_some());
    tiled.assert_same_as(&project.learn(&[]));
}

#[test]
fn rings_of_three_and_four_ranks_give_the_same_result_and_accuracy() {
    let project = mlps();
    let whole = project.learn(&[]);
    for ranks in ["pipeline.tensor=3", "pipeline.tensor=4"] {
        let split = project.learn(&[ranks]);
        split.assert_same_as(&whole);
        let [got, want] = [&split, &whole].map(|x| x.evaluation.as_ref().unwrap().accuracy);
        assert_eq!(got, want);
    }
}

#[test]
fn weights_gradients_and_state_fall_in_proportion() {
    let project = mlps();
    let sizes = [&[96 * 768; 6][..], &[768; 3], &[96 * 384]].concat();
    for ranks in 1..=4 {
        let plan = project.plan(&[&format!("pipeline.tensor={ranks}")]);
        let piece_bytes = |size: &usize| 4 * (size / ranks).next_multiple_of(GRANULE) as u64;
        let bytes: u64 = sizes.iter().map(piece_bytes).sum();
        let memory = |kind: &str| plan["stages"][0]["memory"][kind].as_u64().unwrap();
        assert_eq!([memory("weights"), memory("gradients")], [bytes; 2]);
        // A step's sums and coefficients lie beside the momentum.
        assert!((bytes..bytes + 4096).contains(&memory("optimizer")), "{plan}");
    }
}

#[test]
fn what_cannot_be_divided_is_repeated_and_the_plan_says_so() {
    let project = Project::new(&tangle().file(), &classified(17));
    let whole = project.learn(&[]);
    for ranks in [TWO, "pipeline.tensor=5"] {
        project.learn(&[ranks, "pipeline.stages=2"]).assert_same_as(&whole);
    }
    let plan = project.plan(&["pipeline.tensor=5"]);
    assert_eq!(plan["repeated"], plan["trained"]);
    let said = project.troupe("plan job.toml", &["pipeline.tensor=5"]).stdout;
    assert!(said.contains("5 devices do not divide") && said.contains("h.1.w"), "{said}");
}

#[test]
fn every_optimizer_resumes_on_any_other_mesh() {
    for kind in ["adamw", "lamb", "muon"] {
        let project = with_optimizer(kind);
        for (step, sizes) in (1..).zip([[1, 1, 3], [1, 2, 3], [2, 3, 1], [1, 4, 2], [1, 1, 1]]) {
            let [stages, tensor, replicas] = mesh(sizes);
            let line = format!("train job.toml --out run --stop-after {step}");
            project.troupe(&line, &[&stages, &tensor, &replicas]);
        }
        project.troupe("train job.toml --out whole", &[]);
        assert_same_checkpoints(&project, ["run", "whole"]);
    }
}

#[test]
fn a_checkpoint_in_pieces_is_exported_evaluated_and_kept_where_a_later_job_freezes_it() {
    let project = language_model(257, Layout::BatchFirst);
    let whole = project.learn(&[]);
    project.troupe("train job.toml --out run", &["pipeline.tensor=8"]);
    assert_same_weights(&weights(&project.weights("run/model.onnx")), &whole.weights);
    let evaluated = project.troupe("eval run", &[TWO]).json();
    assert_close(evaluated["loss"].as_f64().unwrap(), whole.evaluation.unwrap().loss);

    let line = "train job.toml --out later --weights-from run";
    project.troupe(line, &["model.freeze=['embed.table']"]);
    let table = |model| project.weights(model)["embed.table"].clone();
    assert_eq!(table("later/model.onnx"), table("run/model.onnx"));
}

#[test]
fn a_profile_and_a_measured_plan_need_only_one_rank() {
    let project = language_model(40, Layout::BatchFirst);
    assert!(project.troupe("profile job.toml", &[TWO]).stdout.contains("h.1.attn"));
    project.learn(&[TWO, "pipeline.measure=true"]).assert_same_as(&project.learn(&[]));
}

#[test]
fn a_number_that_is_not_finite_is_traced_to_its_layer_on_any_rank() {
    let net = Net::of_x()
        .weight("floor", "[9., 9., 9., 9., 9., -9.]")
        .layer("up", "x = MatMul x w:4x6")
        .layer("root", "x = Add x floor; x = Sqrt x")
        .layer("down", "x = MatMul x w:6x4");
    let project = Project::new(&net.file(), &classified(8));
    assert_eq!(repeated(&project.plan(&[TWO])), [""; 0]);
    let failed = project.attempt("train job.toml", &[TWO]);
    assert!(failed.status == Some(1) && failed.stderr.contains("`root`"), "{}", failed.stderr);
}

#[test]
fn a_group_takes_neighbouring_devices_and_the_rest_make_replicas() {
    let settings = ["pipeline.tensor=4", "pipeline.stages=2", "train.batch_size=64"];
    let plan = mlps().troupe("plan job.toml --json --devices 16x80GiB", &settings).json();
    assert_eq!(plan["replicas"], 2);
    for stage in plan["stages"].as_array().unwrap() {
        for group in stage["sites"].as_array().unwrap().chunks(4) {
            assert!(group.iter().all(|site| site["rank"] == group[0]["rank"]), "{group:?}");
            assert!(group.windows(2).all(|x| x[0]["device"] != x[1]["device"]), "{group:?}");
        }
    }
}

#[test]
fn formats_whose_rounding_would_follow_the_division_are_refused() {
    let project = mlps().with(&[TWO]);
    project.assert_refused(&["train.precision=fp8"], &["pipeline.tensor", "fp8"]);
    project.assert_refused(&["optimizer.state='8bit'"], &["pipeline.tensor", "8bit"]);
    project.assert_refused(&["optimizer.master=bf16"], &["pipeline.tensor", "optimizer.master"]);
    project.assert_refused(&["pipeline.tensor=0"], &["pipeline.tensor"]);
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_programs_of_a_whole_mesh() {
    let project = language_model(257, Layout::BatchFirst);
    let settings = [TWO, "pipeline.replicas=2", "pipeline.shard=weights", "train.precision=bf16"];
    let plan = project.setup(&settings).unwrap().plan;
    troupe::device::cuda::check_kernels(&plan.stages[1].programs(), 90).unwrap();
}
