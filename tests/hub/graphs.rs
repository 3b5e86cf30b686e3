//! What a model's graph and fresh weights promise, by the reference evaluator.

use std::collections::{BTreeMap, BTreeSet};

use ndarray::Array2;
use serde_json::json;
use troupe::graph::{Graph, Mode, Rows, evaluate};
use troupe::model::families::{TokenBatch, TokenLayout};
use troupe::model::folder::{ModelFolder, WeightInit};
use troupe::signature::{INPUT_IDS, LOGITS, POSITION_IDS};
use troupe::tensor::Scalar;

use crate::case::{FAMILIES, configured, floats, folder};

fn model(case: &str) -> ModelFolder {
    ModelFolder::open(&folder(case).join("model"), WeightInit::Pretrained).unwrap()
}

/// For one row.
fn logits(model: &ModelFolder, layout: TokenLayout, ids: &[i64], positions: &[i64]) -> Vec<f64> {
    let names = model.weight_shapes().into_keys();
    let weights = names.map(|name| (name.clone(), model.weight(&name).decode().to_scalars()));
    let row =
        |x: &[i64]| Array2::from_shape_fn((1, x.len()), |(_, i)| Scalar::Int(x[i])).into_dyn();
    let inputs = [(INPUT_IDS.into(), row(ids)), (POSITION_IDS.into(), row(positions))];
    let leaves: BTreeMap<_, _> = weights.chain(inputs).collect();
    let tokens = TokenBatch { rows: 1, length: ids.len(), layout };
    let outputs = evaluate(&model.graph(Graph::new(), tokens, Mode::Evaluation), &leaves);
    outputs[LOGITS].iter().map(|x| x.as_f64()).collect()
}

#[test]
fn packed_documents_get_the_logits_that_they_get_alone() {
    let documents: [&[i64]; 3] = [&[3, 1, 4, 1, 5, 9, 2], &[6], &[5, 3, 5, 8, 9, 7]];
    let positions = Vec::from_iter(documents.iter().flat_map(|ids| 0..ids.len() as i64));
    for case in FAMILIES {
        let model = model(case);
        let alone = documents.map(|ids| logits(&model, TokenLayout::Plain, ids, &[])).concat();
        let packed =
            logits(&model, TokenLayout::Packed { documents: 4 }, &documents.concat(), &positions);
        assert_eq!(alone.len(), packed.len());
        // Short rotary tables fold into f32 constants, unless positions are an input.
        assert!(alone.iter().zip(packed).all(|(a, b)| (a - b).abs() < 1e-5), "{case}");
    }
}

#[test]
fn origins_are_the_same_for_any_shape_and_mode_and_rows_never_mix() {
    for case in FAMILIES {
        let model = model(case);
        let build = |rows, length, layout, mode| {
            model.graph(Graph::new(), TokenBatch { rows, length, layout }, mode)
        };
        let origins = build(1, 1, TokenLayout::Plain, Mode::Evaluation).origins();
        let nodes = BTreeSet::from_iter(origins.iter().map(|origin| &origin.node));
        assert_eq!(nodes.len(), origins.len(), "{case} gives two nodes one name");
        for layout in
            [TokenLayout::Plain, TokenLayout::Padded, TokenLayout::Packed { documents: 2 }]
        {
            let graph = build(3, 7, layout, Mode::Training);
            assert_eq!(graph.origins(), origins, "{case}");
            assert!(Rows::follow(&graph.live(), 3).mixers.is_empty(), "{case} {layout:?}");
        }
    }
}

#[test]
fn fresh_weights_have_the_distributions_of_transformers() {
    let fresh = |case, keys| {
        ModelFolder::open(&configured(case, keys).path("model"), WeightInit::Random { seed: 7 })
            .unwrap()
    };
    let gpt2 = fresh("gpt2", json!({"n_embd": 256, "n_layer": 8}));
    let llama = fresh("llama2", json!({"hidden_size": 256, "initializer_range": 0.1}));
    for (model, name, deviation) in [
        (&gpt2, "transformer.h.0.mlp.c_fc.weight", 0.02),
        (&gpt2, "transformer.h.0.mlp.c_proj.weight", 0.02 / 4.0),
        (&gpt2, "transformer.h.0.attn.c_proj.weight", 0.02 / 4.0),
        (&llama, "model.layers.1.self_attn.o_proj.weight", 0.1),
    ] {
        let values = floats(&model.weight(name));
        let standard = || values.iter().map(|&x| f64::from(x) / deviation);
        let moment = |power| standard().map(|x| x.powi(power)).sum::<f64>() / values.len() as f64;
        assert!(moment(1).abs() < 0.02 && (moment(2) - 1.0).abs() < 0.03, "{name}");
        assert!((moment(4) - 3.0).abs() < 0.2, "{name} is not normal");
    }
    assert_eq!(floats(&gpt2.weight("transformer.ln_f.weight")), [1.0; 256]);
    assert_eq!(floats(&gpt2.weight("transformer.ln_f.bias")), [0.0; 256]);

    let table = floats(&llama.weight("model.embed_tokens.weight"));
    let zero_rows = table.chunks(256).enumerate().filter(|(_, row)| *row == [0.0; 256]);
    assert_eq!(Vec::from_iter(zero_rows.map(|(index, _)| index)), [2], "only the padding token's");

    let matrices = Vec::from_iter(gpt2.weight_shapes().into_iter().filter(|(_, x)| x.len() == 2));
    let starts = matrices.iter().map(|(name, _)| gpt2.weight(name).bytes()[..16].to_vec());
    assert_eq!(BTreeSet::from_iter(starts).len(), matrices.len(), "two matrices start alike");
}
