//! FP8 products against exact products of operands that are rounded here, by the definition.

use std::collections::BTreeMap;

use half::bf16;
use ndarray::{Array2, Axis, Ix2};
use troupe::device::{DeviceId, cuda};
use troupe::graph::{Array, Graph};
use troupe::tensor::{DType, Fp8, Scalar};

use crate::gpu::{GPU, check_all};
use crate::harness::{Precision, compile_with_gradients, run};
use crate::random::Dice;

const INPUTS: usize = 784;
const OUTPUTS: usize = 848;

#[derive(Clone, Copy, Debug)]
struct Layer {
    rows: usize,
    /// Whether the weight lies as `[outputs, inputs]`.
    is_transposed: bool,
}

const LAYERS: [Layer; 4] = [
    Layer { rows: 2, is_transposed: true },
    Layer { rows: 37, is_transposed: false },
    Layer { rows: 64, is_transposed: true },
    Layer { rows: 137, is_transposed: true },
];

impl Layer {
    fn graph(self) -> Graph {
        let graph = Graph::new();
        let x = graph.input("x", &[self.rows, INPUTS], DType::F32);
        let weight = match self.is_transposed {
            true => graph.weight("w", &[OUTPUTS, INPUTS]).transpose(),
            false => graph.weight("w", &[INPUTS, OUTPUTS]),
        };
        graph.set_output("y", x.matmul(weight));
        graph
    }

    /// Rows differ in size by up to 1,000 times, and one of each is all zeros.
    fn assert_follows_the_definition(self, device: DeviceId, tolerance: f64) {
        let mut dice = Dice::new(1);
        let mut random = |rows: usize, columns: usize, size: &dyn Fn(usize) -> f64| {
            Array2::from_shape_fn([rows, columns], |(row, _)| {
                bf16::from_f64(dice.number() * size(row)).to_f64()
            })
        };
        let x = random(self.rows, INPUTS, &|row| [3.0, 0.003, 0.2, 0.0, 1.0][row % 5]);
        let dy = random(self.rows, OUTPUTS, &|row| [1e-9, 1e-6, 0.0, 3e-8][row % 4]);
        let w = random(INPUTS, OUTPUTS, &|_| 0.05);
        let held = |x: Array2<f64>| if self.is_transposed { x.reversed_axes() } else { x };
        let array =
            |x: &Array2<f64>| x.mapv(Scalar::Float).into_dyn().as_standard_layout().into_owned();
        let leaves = [("x", &x), ("∂y", &dy), ("w", &held(w.clone()))];
        let leaves: BTreeMap<String, Array> =
            leaves.map(|(name, x)| (name.into(), array(x))).into();
        let got = run(device, &self.graph(), Precision::Fp8, &leaves);

        let (x, dy) = (rounded_rows::<3>(x, 128.0), rounded_rows::<2>(dy, 16384.0));
        let whole = w.into_shape_with_order([1, INPUTS * OUTPUTS]).unwrap();
        let w = rounded_rows::<3>(whole, 128.0).into_shape_with_order([INPUTS, OUTPUTS]).unwrap();
        let wanted = [("y", x.dot(&w)), ("∂x", dy.dot(&w.t())), ("∂w", held(x.t().dot(&dy)))];
        for (name, want) in wanted {
            let got = got[name].mapv(Scalar::as_f64).into_dimensionality::<Ix2>().unwrap();
            for (got, want) in got.rows().into_iter().zip(want.rows()) {
                let [error, size] = [&got - &want, want.to_owned()].map(|x| x.dot(&x).sqrt());
                assert!(error <= tolerance * size, "{name} is off by {:.1e}", error / size);
            }
        }
    }
}

/// Each row in FP8, scaled by the power of two that puts its largest value just above `binade`.
fn rounded_rows<const BITS: u32>(mut matrix: Array2<f64>, binade: f64) -> Array2<f64> {
    for mut row in matrix.axis_iter_mut(Axis(0)) {
        let largest = row.fold(1e-14, |largest, x| x.abs().max(largest));
        let scale = largest.log2().floor().exp2() / binade;
        row.mapv_inplace(|x| f64::from(Fp8::<BITS>::from_f32((x / scale) as f32).to_f32()) * scale);
    }
    matrix
}

/// Results are rounded to bf16, by up to 0.004 and typically 0.002. FP8 itself is off by 0.04.
#[test]
fn products_follow_the_definition() {
    LAYERS.iter().for_each(|layer| layer.assert_follows_the_definition(DeviceId::Cpu, 3e-3));
}

/// Tensor cores add FP8's products in about 14 bits.
#[test]
#[ignore = "needs a GPU with FP8"]
fn gpu_products_follow_the_definition() {
    check_all(LAYERS, |layer| layer.assert_follows_the_definition(GPU, 5e-3));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_kernels_of_fp8() {
    let compiled = LAYERS.map(|layer| compile_with_gradients(&layer.graph(), Precision::Fp8).2);
    let programs = Vec::from_iter(compiled.iter().flat_map(|x| [&x.forward, &x.backward]));
    for architecture in [89, 90, 100, 120] {
        cuda::check_kernels(&programs, architecture).unwrap_or_else(|error| panic!("{error}"));
    }
}
