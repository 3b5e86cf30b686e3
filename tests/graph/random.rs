//! Seeded random graphs over every primitive, and values for their leaves.

use std::collections::BTreeMap;

use troupe::graph::{Array, Binary, Graph, Op, Unary, Value, random};
use troupe::tensor::{DType, Scalar, Shape};

pub struct Dice {
    seed: i64,
    throws: i64,
}

impl Dice {
    pub fn new(seed: u32) -> Self {
        Self { seed: seed.into(), throws: 0 }
    }

    /// Uniform in [−1, 1), and exact in f32.
    pub fn number(&mut self) -> f64 {
        self.throws += 1;
        f64::from(random(self.seed, self.throws)) * 2.0 - 1.0
    }

    pub fn below(&mut self, limit: usize) -> usize {
        ((self.number() + 1.0) / 2.0 * limit as f64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut left: Vec<_> = (0..count).collect();
        (0..count).map(|_| left.remove(self.below(left.len()))).collect()
    }

    /// Values for every input and weight. Integers lie in 0..1000.
    pub fn leaves(&mut self, graph: &Graph) -> BTreeMap<String, Array> {
        let leaf = |value: Value| {
            let (Op::Input(leaf) | Op::Weight(leaf)) = value.op() else { return None };
            let array = Array::from_shape_simple_fn(leaf.shape, || match leaf.dtype {
                DType::I64 => Scalar::Int(self.below(1000) as i64),
                DType::Bool => Scalar::Bool(self.number() > -0.4),
                _ => Scalar::Float(self.number()),
            });
            Some((leaf.port.to_string(), array))
        };
        graph.live().into_iter().filter_map(leaf).collect()
    }
}

/// What a random graph may hold.
#[derive(Clone, Copy)]
pub struct Recipe {
    pub operations: usize,
    pub sizes: &'static [usize],
    pub most_elements: usize,
    /// Rounding can change which element is largest, so bf16 graphs go without.
    pub maxima: bool,
}

pub const SMALL: Recipe =
    Recipe { operations: 14, sizes: &[1, 2, 3, 4, 5, 6], most_elements: 400, maxima: true };
/// Sizes on both sides of vector widths, warps and strips.
pub const LARGE: Recipe = Recipe {
    operations: 10,
    sizes: &[1, 2, 3, 8, 16, 33, 64, 130, 768, 2100],
    most_elements: 40_000,
    maxima: true,
};

pub fn graph(seed: u32, recipe: Recipe) -> Graph {
    let graph = Graph::new();
    let mut builder = Builder { graph: &graph, dice: Dice::new(seed), recipe, pool: Vec::new() };
    let shape = builder.shape();
    let first = builder.leaf(&shape, DType::F32) * builder.weight(&shape);
    builder.pool.push(first);
    for _ in 0..recipe.operations {
        let value = builder.operation();
        if value.elements() <= recipe.most_elements {
            builder.pool.push(value);
        }
    }
    graph.set_output("last", builder.pool[builder.pool.len() - 1]);
    graph.set_output("other", builder.dice.pick(&builder.pool));
    graph
}

struct Builder<'g> {
    graph: &'g Graph,
    dice: Dice,
    recipe: Recipe,
    /// Floats with at least one axis, of about unit size.
    pool: Vec<Value<'g>>,
}

impl<'g> Builder<'g> {
    fn size(&mut self) -> usize {
        self.dice.pick(self.recipe.sizes)
    }

    fn shape(&mut self) -> Shape {
        let shape: Shape = (0..=self.dice.below(4)).map(|_| self.size()).collect();
        if shape.iter().product::<usize>() > self.recipe.most_elements {
            self.shape()
        } else {
            shape
        }
    }

    fn leaf(&mut self, shape: &[usize], dtype: DType) -> Value<'g> {
        self.graph.input(format!("x{}", self.graph.node_count()), shape, dtype)
    }

    fn weight(&mut self, shape: &[usize]) -> Value<'g> {
        self.graph.weight(&format!("w{}", self.graph.node_count()), shape)
    }

    /// A shape that broadcasts to that of `x`.
    fn narrower(&mut self, x: Value) -> Shape {
        x.shape().iter().map(|&size| if self.dice.below(3) == 0 { 1 } else { size }).collect()
    }

    /// Another value that broadcasts against `x`: an earlier one if any fits.
    fn partner(&mut self, x: Value<'g>) -> Value<'g> {
        let fits = |y: &Value| {
            let sizes = y.shape().into_iter().zip(x.shape());
            *y != x && y.rank() == x.rank() && sizes.into_iter().all(|(a, b)| a == b || a == 1)
        };
        let earlier: Vec<_> = self.pool.iter().copied().filter(fits).collect();
        if earlier.is_empty() || self.dice.below(3) == 0 {
            let shape = self.narrower(x);
            return self.weight(&shape);
        }
        self.dice.pick(&earlier)
    }

    /// Integers in `0..limit`, by way of integer arithmetic.
    fn integers(&mut self, shape: &[usize], limit: usize) -> Value<'g> {
        let n = self.leaf(shape, DType::I64);
        let mixed = match self.dice.below(5) {
            0 => n * 7 + n.index_along(0),
            1 => (n / 3).maximum(n & 255) | 1,
            2 => (500.0 - n).abs().minimum(n ^ 21).pow(2),
            3 => n.cumulative_sum(0) + n.largest(&[0]) + n.sum(&[0]),
            _ => n,
        };
        mixed % limit as i64
    }

    fn operation(&mut self) -> Value<'g> {
        let recent = self.pool.len() - 1 - self.dice.below(3.min(self.pool.len()));
        let x = self.pool[recent];
        let axis = self.dice.below(x.rank());
        let axes: Vec<_> =
            (0..x.rank()).filter(|&a| a == axis || self.dice.below(3) == 0).collect();
        match self.dice.below(20) {
            0..=2 => self.unary(x),
            3..=6 => self.binary(x),
            7..=9 => self.movement(x, axis),
            10 => {
                let shape = self.narrower(x);
                let condition = self.leaf(&shape, DType::Bool) ^ self.integers(&shape, 9).less(3);
                condition.select(x, self.partner(x))
            }
            11 if self.recipe.maxima => x.largest(&axes),
            11 | 12 => x.mean(&axes),
            13 => (x + self.partner(x)).standardise(&axes, 0.1) * self.weight(&x.shape()[axis..]),
            14 => x.softmax(axis) + x.log_sum_exp(&axes) * 0.1,
            15 => x.cumulative_sum(axis) / (x.size(axis) as f64).sqrt(),
            16 => {
                let count = self.size().min(8);
                x.gather(axis, self.integers(&[count], 2 * x.size(axis)) - x.size(axis) as i64)
            }
            17 => {
                let rows = self.size().min(8);
                x.scatter_add(self.integers(&[x.size(0)], rows), rows) / (x.size(0) as f64).sqrt()
            }
            _ => self.product(x),
        }
    }

    fn unary(&mut self, x: Value<'g>) -> Value<'g> {
        use Unary::*;
        let smooth = [Neg, Exp, Expm1, Log, Log1p, Sqrt, Sin, Cos, Atan, Tanh, Sigmoid, Erf];
        match self.dice.pick(&[&smooth[..], &[Abs, Floor, Round]].concat()) {
            op @ (Log | Log1p | Sqrt) => (x * x + 0.5).unary(op),
            op @ (Exp | Expm1) => x.tanh().unary(op),
            op @ (Abs | Floor | Round) => x + (self.weight(&x.shape()) * 2.0).unary(op) * 0.5,
            op => x.unary(op),
        }
    }

    fn binary(&mut self, x: Value<'g>) -> Value<'g> {
        let y = self.partner(x);
        match self.dice.below(10) {
            0 => x - y,
            1 => x / (y * y + 0.7),
            2 => (x.sigmoid() + 0.5).pow(y.tanh()),
            3 if self.recipe.maxima => x.maximum(y + 0.37) - x.minimum(y * 0.9 - 0.21),
            4 => x * ((self.weight(&x.shape()) * 4.0) % (self.weight(&[1]) + 2.0)),
            5 => {
                let counter = self.graph.iota(x.elements()).reshape(&x.shape());
                x * self.leaf(&[], DType::I64).binary(Binary::Random, counter)
            }
            6 | 7 => x * y.tanh(),
            _ => x + y,
        }
    }

    fn movement(&mut self, x: Value<'g>, axis: usize) -> Value<'g> {
        let size = x.size(axis);
        match self.dice.below(7) {
            0 | 1 => x.permute(&self.dice.shuffled(x.rank())),
            2 => {
                let divisors: Vec<_> =
                    (1..=64).filter(|n| x.elements().is_multiple_of(*n)).collect();
                let factor = self.dice.pick(&divisors);
                x.reshape(&[x.elements() / factor, factor])
            }
            3 => {
                let (start, step) =
                    (self.dice.below(size), self.dice.pick(&[1isize, 1, 2, -1, -3]));
                let room = if step > 0 { size - 1 - start } else { start };
                x.slice_by(axis, start, step, 1 + self.dice.below(room / step.unsigned_abs() + 1))
            }
            4 => {
                let halves = [-x.slice(axis, size / 2..size), x.slice(axis, 0..size / 2).tanh()];
                Value::concat(&halves, axis)
            }
            5 => Value::concat(&[self.partner(x).expand(&x.shape()), x], axis).pad(axis, 1, 0, 0.5),
            _ => {
                let mut shape = x.unsqueeze(axis).shape();
                shape[axis] = 2;
                x.unsqueeze(axis).expand(&shape)
            }
        }
    }

    fn product(&mut self, x: Value<'g>) -> Value<'g> {
        let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
        let (depth, width) = (x.size(x.rank() - 1), self.size().min(130));
        let scale = (depth as f64).powf(-0.5);
        match self.dice.below(3) {
            0 => x.matmul(self.partner(x).expand(&x.shape()).transpose()) * scale,
            1 => x.matmul(self.weight(&[width, depth]).transpose()) * scale,
            _ => (x.matmul(self.weight(&[depth, width])) + self.weight(&[width])) * scale,
        }
    }
}
