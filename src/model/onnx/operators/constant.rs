//! Operators whose result depends only on attributes and shapes.

use ndarray::{arr0, arr1};

use super::row::{Operator, one};
use crate::graph::Value;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::{Node, Typed};
use crate::model::onnx::proto::AttributeKind;
use crate::model::onnx::{checks, tensors};
use crate::tensor::{DType, Encoding, Stored, Tensor};

pub const OPERATORS: &[Operator] = &[
    one("Constant", 1, constant).only("dense numbers or booleans"),
    one("ConstantOfShape", 9, constant_of_shape),
    one("Shape", 1, shape),
    one("Size", 1, size),
    one("Range", 11, range).only("constant inputs"),
    one("EyeLike", 9, eye_like),
];

fn literal<'g>(node: &Node<'g>, stored: &Stored) -> Value<'g> {
    let Typed { value, encoding } = Typed::constant(node.graph, stored);
    node.produce(value, encoding)
}

fn constant<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    use AttributeKind::{Float, Floats, Int, Ints};
    let plain = if let Some(stored) = node.tensor("value")? {
        return Ok(literal(node, &stored));
    } else if let Some(x) = node.attribute("value_float", Float)? {
        Tensor::F32(arr0(x.f).into_dyn())
    } else if let Some(x) = node.attribute("value_floats", Floats)? {
        Tensor::F32(arr1(&x.floats).into_dyn())
    } else if let Some(x) = node.attribute("value_int", Int)? {
        Tensor::I64(arr0(x.i).into_dyn())
    } else if let Some(x) = node.attribute("value_ints", Ints)? {
        Tensor::I64(arr1(&x.ints).into_dyn())
    } else {
        return Err(fault!("its value must be dense numbers or booleans"));
    };
    Ok(node.graph.constant(&plain))
}

fn constant_of_shape<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let shape = checks::shape(&node.constant_ints(0)?)?;
    let fill = node.tensor("value")?.map_or(node.graph.scalar(0.0), |x| literal(node, &x));
    require!(fill.elements() == 1, "`value` must be a single value");
    Ok(fill.reshape(&[]).expand(&shape))
}

fn shape<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let sizes: Vec<_> = node.input(0)?.shape().into_iter().map(|size| size as i64).collect();
    let rank = sizes.len() as i64;
    let clamp = |axis: i64| if axis < 0 { axis + rank } else { axis }.clamp(0, rank) as usize;
    let (start, end) = (clamp(node.int_or("start", 0)?), clamp(node.int_or("end", rank)?));
    let sizes = Tensor::I64(arr1(&sizes[start..end.max(start)]).into_dyn());
    Ok(node.produce(node.graph.constant(&sizes), Encoding::I64))
}

fn size<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    Ok(node.produce(node.graph.scalar(node.input(0)?.elements() as i64), Encoding::I64))
}

fn range<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    node.ignore(&["stash_type"]);
    checks::same_type(&node.all(Node::number)?)?;
    let start = node.constant(0)?;
    let limit = node.constant(1)?;
    let step = node.constant(2)?;
    require!(step.as_bool(), "its step is zero");
    let count = if start.dtype() == DType::I64 {
        let [start, limit, step] = [start, limit, step].map(|x| i128::from(x.as_i64()));
        ((limit - start + step - step.signum()) / step).clamp(0, i64::MAX.into()) as i64
    } else {
        ((limit.as_f64() - start.as_f64()) / step.as_f64()).ceil().max(0.0) as i64
    };
    Ok(node.graph.iota(checks::size(count)?).cast(start.dtype()) * step + start)
}

fn eye_like<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let Typed { value: x, encoding } = node.typed(0)?;
    checks::sizes::<2>(x)?;
    let encoding = node.int("dtype")?.map_or(Ok(encoding), tensors::encoding)?;
    let on_diagonal = (x.index_along(1) - x.index_along(0)).equal(node.int_or("k", 0)?);
    Ok(node.produce(on_diagonal, encoding))
}
