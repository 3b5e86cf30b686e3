//! One node as a formula sees it. The accessors check what a file could get wrong, and note what
//! was read: an input or attribute that no formula looked at is an error, not a quiet default.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;

use super::checks;
use super::error::{Result, fault, require};
use super::proto::{AttributeKind, AttributeProto};
use super::recorded::NodeRecord;
use crate::graph::{Graph, Op, Value};
use crate::tensor::{DType, Encoding, Scalar, Stored};

pub struct Node<'g> {
    pub graph: &'g Graph,
    pub opset: i64,
    /// The site of a dropout here, if dropout is on.
    pub dropout_site: Option<u32>,
    pub output_count: usize,
    /// The running statistics that move, if this is training.
    pub moving: Option<&'g BTreeSet<String>>,
    /// What the exporter recorded of the node, if this is training.
    pub record: Option<&'g NodeRecord>,
    inputs: Vec<Tracked<Option<Item<'g>>>>,
    attributes: Vec<(&'g str, Tracked<&'g AttributeProto>)>,
    produced: Cell<Option<Encoding>>,
}

/// What a name in the file stands for.
#[derive(Clone)]
pub enum Item<'g> {
    Tensor(Typed<'g>),
    /// Sequences exist only during import.
    Sequence(Rc<[Typed<'g>]>),
}

/// A value, with the element type that the file gives it. The graph has only one float type and
/// one integer type.
#[derive(Clone, Copy)]
pub struct Typed<'g> {
    pub value: Value<'g>,
    pub encoding: Encoding,
}

struct Tracked<T> {
    content: T,
    was_read: Cell<bool>,
}

impl<T> Tracked<T> {
    fn new(content: T) -> Self {
        Self { content, was_read: Cell::new(false) }
    }

    fn read(&self) -> &T {
        self.was_read.set(true);
        &self.content
    }
}

/// Inputs.
impl<'g> Node<'g> {
    pub fn new(
        graph: &'g Graph,
        opset: i64,
        dropout_site: Option<u32>,
        inputs: Vec<Option<Item<'g>>>,
        attributes: Vec<(&'g str, &'g AttributeProto)>,
        output_count: usize,
    ) -> Self {
        let inputs = inputs.into_iter().map(Tracked::new).collect();
        let attributes = attributes.into_iter().map(|(name, x)| (name, Tracked::new(x))).collect();
        let produced = Cell::new(None);
        Self {
            graph,
            opset,
            dropout_site,
            output_count,
            moving: None,
            record: None,
            inputs,
            attributes,
            produced,
        }
    }

    /// Whether `x` is a running statistic that moves.
    pub fn moves(&self, x: Value) -> bool {
        let is_in_eval = self.record.is_some_and(|record| record.is_in_eval);
        let statistic = x.unreshaped().leaf().filter(|_| !is_in_eval);
        statistic.zip(self.moving).is_some_and(|(leaf, moving)| moving.contains(leaf.name()))
    }

    fn item(&self, index: usize) -> Option<&Item<'g>> {
        self.inputs.get(index)?.read().as_ref()
    }

    pub fn has(&self, index: usize) -> bool {
        self.item(index).is_some()
    }

    /// An input that may be left out, through one of the other accessors.
    pub fn optional<T>(
        &self,
        index: usize,
        read: fn(&Self, usize) -> Result<T>,
    ) -> Result<Option<T>> {
        self.has(index).then(|| read(self, index)).transpose()
    }

    pub fn typed(&self, index: usize) -> Result<Typed<'g>> {
        match self.item(index) {
            Some(Item::Tensor(tensor)) => Ok(*tensor),
            Some(Item::Sequence(_)) => Err(fault!("input {index} must be a tensor")),
            None => Err(fault!("input {index} is missing")),
        }
    }

    pub fn sequence(&self, index: usize) -> Result<Vec<Value<'g>>> {
        match self.item(index) {
            Some(Item::Sequence(tensors)) => Ok(tensors.iter().map(|x| x.value).collect()),
            _ => Err(fault!("input {index} must be a sequence")),
        }
    }

    pub fn input(&self, index: usize) -> Result<Value<'g>> {
        Ok(self.typed(index)?.value)
    }

    fn input_of(&self, index: usize, dtypes: &[DType], kind: &str) -> Result<Value<'g>> {
        let x = self.input(index)?;
        require!(dtypes.contains(&x.dtype()), "input {index} must hold {kind}");
        Ok(x)
    }

    pub fn float(&self, index: usize) -> Result<Value<'g>> {
        self.input_of(index, &[DType::F32], "floats")
    }

    pub fn integer(&self, index: usize) -> Result<Value<'g>> {
        self.input_of(index, &[DType::I64], "integers")
    }

    pub fn number(&self, index: usize) -> Result<Value<'g>> {
        self.input_of(index, &[DType::F32, DType::I64], "numbers")
    }

    pub fn boolean(&self, index: usize) -> Result<Value<'g>> {
        self.input_of(index, &[DType::Bool], "booleans")
    }

    /// Every input, of which there is at least one, through one of the other accessors.
    pub fn all(&self, read: Accessor<'g>) -> Result<Vec<Value<'g>>> {
        (0..self.inputs.len().max(1)).map(|index| read(self, index)).collect()
    }

    /// The one element of an input, with no axes, in the type of `like`.
    pub fn single(&self, index: usize, like: Value) -> Result<Value<'g>> {
        let x = self.input_of(index, &[like.dtype()], "the type of input 0")?;
        require!(x.elements() == 1, "input {index} must be a single value");
        Ok(x.reshape(&[]))
    }

    /// The elements of an input that must be known at import, such as a shape.
    pub fn constants(&self, index: usize) -> Result<Vec<Scalar>> {
        let x = self.input(index)?;
        let is_fixed = !x.reads_input() && !x.reads_weight();
        require!(is_fixed, "input {index} must be a constant, but depends on data or weights");
        let values = checks::known(x).ok_or_else(|| fault!("input {index} is too large"))?;
        Ok(values.into_iter().collect())
    }

    pub fn constant(&self, index: usize) -> Result<Scalar> {
        match self.constants(index)?[..] {
            [only] => Ok(only),
            _ => Err(fault!("input {index} must be a single value")),
        }
    }

    pub fn constant_int(&self, index: usize) -> Result<i64> {
        self.integer(index)?;
        Ok(self.constant(index)?.as_i64())
    }

    pub fn constant_ints(&self, index: usize) -> Result<Vec<i64>> {
        self.integer(index)?;
        Ok(self.constants(index)?.into_iter().map(Scalar::as_i64).collect())
    }

    pub fn constant_floats(&self, index: usize) -> Result<Vec<f64>> {
        Ok(self.constants(index)?.into_iter().map(Scalar::as_f64).collect())
    }

    /// A list that older opsets give as the attribute `name`, and newer ones as an input.
    pub fn list(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        match self.ints(name)? {
            Some(list) => Ok(Some(list.into())),
            None => self.optional(index, Self::constant_ints),
        }
    }
}

pub type Accessor<'g> = fn(&Node<'g>, usize) -> Result<Value<'g>>;

/// Attributes.
impl<'g> Node<'g> {
    pub fn attribute(&self, name: &str, kind: AttributeKind) -> Result<Option<&'g AttributeProto>> {
        let found = self.attributes.iter().find(|(own, _)| *own == name).map(|(_, x)| *x.read());
        let fits = found.is_none_or(|attribute| attribute.kind == kind as i32);
        require!(fits, "the attribute `{name}` must be of type {kind:?}");
        Ok(found)
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, AttributeKind::Int)?.map(|attribute| attribute.i))
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        self.int(name)?.ok_or_else(|| fault!("the attribute `{name}` is missing"))
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    pub fn flag_or(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int_or(name, default.into())? != 0)
    }

    /// The attribute `axis`, among `rank` axes.
    pub fn axis_or(&self, default: i64, rank: usize) -> Result<usize> {
        checks::axis(self.int_or("axis", default)?, rank)
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'g [i64]>> {
        Ok(self.attribute(name, AttributeKind::Ints)?.map(|attribute| &attribute.ints[..]))
    }

    pub fn float_or(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.attribute(name, AttributeKind::Float)?.map_or(default, |x| x.f.into()))
    }

    pub fn floats(&self, name: &str) -> Result<Option<Vec<f64>>> {
        let attribute = self.attribute(name, AttributeKind::Floats)?;
        Ok(attribute.map(|attribute| attribute.floats.iter().map(|&x| x.into()).collect()))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let attribute = self.attribute(name, AttributeKind::String)?;
        Ok(attribute.map(|attribute| String::from_utf8_lossy(&attribute.s).into()))
    }

    pub fn texts(&self, name: &str) -> Result<Option<Vec<String>>> {
        let attribute = self.attribute(name, AttributeKind::Strings)?;
        Ok(attribute.map(|x| x.strings.iter().map(|s| String::from_utf8_lossy(s).into()).collect()))
    }

    /// One of `choices`, the first of which is the default.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let Some(text) = self.text(name)? else { return Ok(choices[0]) };
        let chosen = choices.iter().copied().find(|&choice| choice == text);
        chosen.ok_or_else(|| fault!("`{name}` is {text:?}, but must be one of {choices:?}"))
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Stored>> {
        let attribute = self.attribute(name, AttributeKind::Tensor)?;
        attribute.and_then(|attribute| attribute.t.as_ref()).map(|x| x.stored()).transpose()
    }

    /// Accepts attributes that make no difference to a graph that computes in f32.
    pub fn ignore(&self, names: &[&str]) {
        let ignored = self.attributes.iter().filter(|(name, _)| names.contains(name));
        ignored.for_each(|(_, attribute)| attribute.was_read.set(true));
    }

    pub fn check_all_read(&self) -> Result<()> {
        if let Some((name, _)) = self.attributes.iter().find(|(_, x)| !x.was_read.get()) {
            return Err(fault!("the attribute `{name}` is not supported"));
        }
        let extra = self.inputs.iter().position(|x| x.content.is_some() && !x.was_read.get());
        extra.map_or(Ok(()), |index| Err(fault!("input {index} is not supported")))
    }
}

/// Results.
impl<'g> Node<'g> {
    /// Gives the result `x` this element type. By default, a result has the element type of the
    /// first input of its kind: float, integer or boolean.
    pub fn produce(&self, x: Value<'g>, encoding: Encoding) -> Value<'g> {
        self.produced.set(Some(encoding));
        x.cast(encoding.dtype())
    }

    fn typed_result(&self, value: Value<'g>) -> Typed<'g> {
        let given = self.inputs.iter().filter_map(|input| match input.content.as_ref()? {
            Item::Tensor(tensor) => Some(tensor.encoding),
            Item::Sequence(tensors) => Some(tensors.first()?.encoding),
        });
        let mut candidates = self.produced.get().into_iter().chain(given);
        let encoding = candidates.find(|encoding| encoding.dtype() == value.dtype());
        Typed { value, encoding: encoding.unwrap_or(value.dtype().into()) }
    }

    /// `x` wrapped around into the range of the result's type, if that is a narrow integer.
    pub fn wrap(&self, x: Value<'g>) -> Value<'g> {
        match integer_range(self.typed_result(x).encoding) {
            Some((least, most)) => ((x - least) & (most - least)) + least,
            None => x,
        }
    }

    pub fn result(&self, value: Value<'g>) -> Result<Item<'g>> {
        checks::sized(value.shape())?;
        Ok(Item::Tensor(self.typed_result(value)))
    }

    pub fn sequence_result(&self, values: Vec<Value<'g>>) -> Result<Item<'g>> {
        require!(values.len() <= checks::PARTS, "a sequence of {} is too long", values.len());
        checks::same_type(&values)?;
        let encoding = values.first().map_or(Encoding::F32, |&x| self.typed_result(x).encoding);
        Ok(Item::Sequence(values.into_iter().map(|value| Typed { value, encoding }).collect()))
    }
}

/// The least and the greatest value of an integer type narrower than 64 bits.
pub fn integer_range(encoding: Encoding) -> Option<(i64, i64)> {
    let count = || 1i64 << (8 * encoding.bytes());
    match encoding {
        Encoding::I8 | Encoding::I16 | Encoding::I32 => Some((-count() / 2, count() / 2 - 1)),
        Encoding::U8 | Encoding::U16 | Encoding::U32 => Some((0, count() - 1)),
        _ => None,
    }
}

impl<'g> Typed<'g> {
    pub fn constant(graph: &'g Graph, stored: &Stored) -> Self {
        /// Above this size, a constant is not searched for a simpler form.
        const INSPECTED_BYTES: usize = 1 << 18;
        let encoding = stored.encoding();
        let value = if stored.bytes().len() <= INSPECTED_BYTES {
            graph.constant(&stored.decode())
        } else if encoding == Encoding::F32 || encoding == Encoding::I64 {
            graph.apply(Op::Constant(stored.clone()), &[])
        } else {
            graph.apply(Op::Constant(Stored::encode(&stored.decode())), &[])
        };
        Self { value, encoding }
    }
}

impl fmt::Display for Item<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => write!(f, "{}{:?}", tensor.encoding, tensor.value.shape()),
            Self::Sequence(tensors) => write!(f, "a sequence of {}", tensors.len()),
        }
    }
}
