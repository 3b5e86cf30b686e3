//! Einsum, as one batched matrix product for each operand after the first.

use crate::graph::Value;
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::Node;
use crate::tensor::Shape;

/// What an axis is called. Those under an ellipsis are numbered from the last, as they broadcast.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Dot(isize),
    Letter(char),
}

struct Term<'g> {
    value: Value<'g>,
    labels: Vec<Label>,
}

pub fn einsum<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let equation = node.text("equation")?.ok_or(fault!("`equation` is missing"))?.replace(' ', "");
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(l, r)| (l, Some(r)));
    let operands = node.all(Node::number)?;
    require!(operands.len() <= 64, "it has too many operands");
    require!(left.split(',').count() == operands.len(), "`{equation}` needs a term for each input");
    let mut terms = Vec::new();
    for (text, value) in left.split(',').zip(operands) {
        let letters = text.chars().filter(|&c| c != '.').count();
        let labels = labels(text, value.rank().saturating_sub(letters))?;
        require!(labels.len() == value.rank(), "`{text}` does not fit {:?}", value.shape());
        terms.push(Term { value, labels });
    }
    let output = output_labels(right, terms.iter().flat_map(|term| term.labels.clone()).collect())?;

    let mut terms: Vec<_> = terms.into_iter().rev().map(Term::diagonal).collect::<Result<_>>()?;
    let mut product = terms.pop().expect("there is an operand");
    while let Some(next) = terms.pop() {
        let later = terms.iter().flat_map(|term| &term.labels).chain(&output);
        product = product.times(next, &later.copied().collect::<Vec<_>>())?;
    }
    Ok(node.wrap(product.summed_to(&output).arranged(&output)))
}

fn labels(text: &str, dots: usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let is_valid = before.chars().chain(after.chars()).all(|c| c.is_ascii_alphabetic());
    require!(is_valid, "`{text}` is not a term of an equation");
    let dots = if text.contains("...") { -(dots as isize)..0 } else { 0..0 };
    let [before, after] = [before, after].map(|letters| letters.chars().map(Label::Letter));
    Ok(before.chain(dots.map(Label::Dot)).chain(after).collect())
}

/// With no `->`, the result has the ellipsis, then the letters that occur once, in order.
fn output_labels(text: Option<&str>, mut given: Vec<Label>) -> Result<Vec<Label>> {
    given.sort_unstable();
    let runs = || given.chunk_by(Label::eq);
    let is_dot = |run: &&[Label]| matches!(run[0], Label::Dot(_));
    let Some(text) = text else {
        return Ok(runs().filter(|run| is_dot(run) || run.len() == 1).map(|run| run[0]).collect());
    };
    let output = labels(text, runs().filter(is_dot).count())?;
    let is_sound = |(i, label)| given.contains(label) && !output[..i].contains(label);
    require!(output.iter().enumerate().all(is_sound), "`{text}` repeats or invents an index");
    Ok(output)
}

impl<'g> Term<'g> {
    /// Keeps the diagonal of the axes that share a label.
    fn diagonal(mut self) -> Result<Self> {
        for second in (0..self.labels.len()).rev() {
            let first = self.axis(self.labels[second]);
            if first < second {
                let x = self.value;
                require!(x.size(first) == x.size(second), "a repeated index has two sizes");
                let on_diagonal = x.index_along(first).equal(x.index_along(second));
                self.value = on_diagonal.select(x, 0).sum(&[second]).squeeze(second);
                self.labels.remove(second);
            }
        }
        Ok(self)
    }

    /// The product, summed over the labels that are not needed `later`.
    fn times(self, other: Self, later: &[Label]) -> Result<Self> {
        let a = self.summed_to(&[later, &other.labels].concat());
        let b = other.summed_to(&[later, &a.labels].concat());
        let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|x| b.labels.contains(x));
        let (batch, inner): (Vec<_>, Vec<_>) = shared.iter().partition(|x| later.contains(x));
        let columns: Vec<_> = b.labels.iter().copied().filter(|x| !shared.contains(x)).collect();

        let common = |labels| checks::common_shape(&a.sizes(labels), &b.sizes(labels));
        let stack = common(&batch)?;
        let depth = common(&inner)?;
        let (height, width) = (a.sizes(&rows), b.sizes(&columns));
        let matrices = |term: &Self, order: [&[Label]; 2], [m, n]: [&[usize]; 2]| -> Result<_> {
            let own = term.sizes(&batch);
            let x = term.arranged(&[&batch, order[0], order[1]].concat());
            let x = x.expand(&checks::sized([&own, m, n].concat())?);
            Ok(x.reshape(&[own, vec![m.iter().product(), n.iter().product()]].concat()))
        };
        let left = matrices(&a, [&rows, &inner], [&height, &depth])?;
        let right = matrices(&b, [&inner, &columns], [&depth, &width])?;
        let shape = checks::sized([stack, height, width].concat())?;
        let value = checks::matmul(left, right)?.reshape(&shape);
        Ok(Self { value, labels: [batch, rows, columns].concat() })
    }

    fn summed_to(self, kept: &[Label]) -> Self {
        let (labels, summed): (Vec<_>, Vec<_>) = self.labels.iter().partition(|x| kept.contains(x));
        let value = self.value.sum(&self.axes(&summed)).reshape(&self.sizes(&labels));
        Self { value, labels }
    }

    fn arranged(&self, order: &[Label]) -> Value<'g> {
        self.value.permute(&self.axes(order))
    }

    fn axis(&self, label: Label) -> usize {
        self.labels.iter().position(|&own| own == label).expect("the term has this label")
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().map(|&label| self.axis(label)).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Shape {
        labels.iter().map(|&label| self.value.size(self.axis(label))).collect()
    }
}
