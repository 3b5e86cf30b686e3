//! Walks a model's nodes in order, and builds each one's formula. Function calls are inlined, and
//! an `If` is replaced by the branch that it takes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::error::{Fault, OnnxError, Result, fault, require};
use super::needed::{Functions, Needed};
use super::node::{Item, Node, Typed};
use super::operators::{self, Formula};
use super::proto::{self, AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto};
use super::training::TrainingImport;
use super::{OnnxModel, checks, tensors};
use crate::graph::{Graph, Mode, Origin, Unary};
use crate::tensor::{Shape, Stored};

/// How deep function calls and branches may nest.
const DEPTH: usize = 64;
/// The limit on the sum of the file's nodes once functions are inlined, their sequences' tensors,
/// and the primitives built for them.
const WORK: usize = 1 << 21;

pub fn import<'g>(
    model: &'g OnnxModel,
    shapes: &BTreeMap<String, Shape>,
    output: &'g str,
    mode: Mode,
    graph: &'g Graph,
) -> Result<(), OnnxError> {
    let main = &model.main;
    let path = || model.path.clone();
    if !main.output.iter().any(|known| known.name == output) {
        let name = output.into();
        let known = model.outputs();
        return Err(OnnxError::UnknownOutput { path: path(), name, known });
    }
    let needed = Needed::by([output], main);
    let functions = Functions::new(&model.functions);
    let training = (mode == Mode::Training).then(|| TrainingImport::new(model));
    training.iter().try_for_each(|training| training.check(&needed.nodes))?;
    let kept = main.node.iter().zip(&needed.nodes).filter(|(_, needed)| **needed);
    let nodes = functions.unsupported(kept.map(|(node, _)| node).collect(), model.opset);
    if !nodes.is_empty() {
        // What the exporter recorded may say which part of the module needs those operators.
        TrainingImport::new(model).check(&needed.nodes)?;
        return Err(OnnxError::Unsupported { path: path(), nodes });
    }

    let mut scope = Scope::new(model.opset, main.initializers());
    for info in main.input.iter().filter(|info| needed.values.contains(&*info.name)) {
        if !scope.stored.contains_key(&*info.name) {
            let leaf = input(graph, info, shapes.get(&info.name)).map_err(|Fault(problem)| {
                OnnxError::Input { path: path(), name: info.name.clone(), problem }
            })?;
            scope.values.insert(&info.name, Item::Tensor(leaf));
        }
    }
    let scopes = vec![scope];
    let mut importer =
        Importer { model, graph, training, functions, scopes, position: 0, site: 0, visited: 0 };
    for (position, (node, origin)) in main.node.iter().zip(&model.origins).enumerate() {
        graph.enter(origin.clone());
        if needed.nodes[position] {
            importer.position = position;
            importer.site = position as u32;
            importer.node(node).map_err(|Fault(problem)| {
                let node = importer.describe(node, origin);
                OnnxError::Node { path: path(), node, problem }
            })?;
        }
    }
    let problem = match importer.read(output) {
        Ok(Item::Tensor(result)) => {
            graph.set_output(output, result.value);
            return importer.training.map_or(Ok(()), |training| training.finish(result.value));
        }
        Ok(Item::Sequence(_)) => format!("its output `{output}` is a sequence, not a tensor"),
        Err(Fault(problem)) => problem,
    };
    Err(OnnxError::Invalid { path: path(), problem })
}

fn input<'g>(
    graph: &'g Graph,
    info: &proto::ValueInfoProto,
    shape: Option<&Shape>,
) -> Result<Typed<'g>> {
    let declared = info.tensor_type().ok_or(fault!("is not a tensor"))?;
    let refused = |Fault(why)| fault!("is refused: {why}");
    let encoding = tensors::encoding(declared.elem_type.into()).map_err(refused)?;
    let shape = checks::sized(shape.ok_or(fault!("has no data"))?.clone()).map_err(refused)?;
    let rank = declared.shape.as_ref().map_or(shape.len(), |declared| declared.dim.len());
    require!(rank == shape.len(), "has {rank} axes, but its data has the shape {shape:?}");
    Ok(Typed { value: graph.input(&info.name, &shape, encoding.dtype()), encoding })
}

fn weight<'g>(model: &OnnxModel, graph: &'g Graph, name: &str, values: &Stored) -> Typed<'g> {
    let encoding = values.encoding();
    let value = graph.weight(name, values.shape());
    let is_buffer = model.mutations.get(name).is_some_and(|mutation| !mutation.is_parameter);
    let value = match encoding.dtype() {
        dtype if dtype.is_float() && is_buffer => value.detach(),
        dtype if dtype.is_float() => value,
        // A stage holds only floats, so a counter is one too.
        dtype => value.unary(Unary::Round).cast(dtype),
    };
    Typed { value, encoding }
}

struct Importer<'g> {
    model: &'g OnnxModel,
    graph: &'g Graph,
    /// `None` in an import for evaluation.
    training: Option<TrainingImport<'g>>,
    functions: Functions<'g>,
    /// The main graph's scope, then a scope for each call and branch under way.
    scopes: Vec<Scope<'g>>,
    /// The place in the main graph of the node under way.
    position: usize,
    /// The next dropout's site.
    site: u32,
    /// How many nodes and tensors of sequences have been imported.
    visited: usize,
}

struct Scope<'g> {
    opset: i64,
    values: FxHashMap<&'g str, Item<'g>>,
    /// Initializers become values when first read, so that they take their reader's origin.
    stored: FxHashMap<&'g str, &'g TensorProto>,
    /// Present in a function's body, which sees nothing else of its caller.
    call: Option<FunctionCall<'g>>,
}

struct FunctionCall<'g> {
    attributes: FxHashMap<&'g str, &'g AttributeProto>,
    /// The optional inputs that the caller left out.
    absent: Vec<&'g str>,
}

impl<'g> Scope<'g> {
    fn new(opset: i64, stored: FxHashMap<&'g str, &'g TensorProto>) -> Self {
        Self { opset, values: FxHashMap::default(), stored, call: None }
    }
}

impl<'g> Importer<'g> {
    fn node(&mut self, proto: &'g NodeProto) -> Result<()> {
        self.visited += 1;
        let work = self.visited + self.graph.node_count();
        require!(work <= WORK, "the model has more than {WORK} operations");
        let inputs = proto.input.iter().map(|name| self.optional(name));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        let position = self.position;
        for (slot, input) in inputs.iter_mut().enumerate() {
            if let (Some(training), Some(Item::Tensor(input))) = (self.main_training(), input) {
                input.value = training.input(position, slot, input.value);
            }
        }
        let attributes = proto.attribute.iter().filter_map(|x| self.resolve(x)).collect();
        let outputs = match self.functions.called_by(proto) {
            Some(function) => self.call(function, inputs, attributes)?,
            None => self.operate(proto, inputs, attributes)?,
        };
        let mut outputs = outputs.into_iter();
        for name in &proto.output {
            match outputs.next() {
                _ if name.is_empty() => {}
                Some(mut item) => {
                    if let (Some(training), Item::Tensor(result)) =
                        (self.main_training(), &mut item)
                    {
                        result.value = training.result(position, name, result.value);
                    }
                    self.innermost().values.insert(name, item);
                }
                None => return Err(fault!("it has no result for its output `{name}`")),
            }
        }
        Ok(())
    }

    /// Present while a node of the main graph itself is imported for training.
    fn main_training(&mut self) -> Option<&mut TrainingImport<'g>> {
        self.training.as_mut().filter(|_| self.scopes.len() == 1)
    }

    fn operate(
        &mut self,
        proto: &'g NodeProto,
        inputs: Vec<Option<Item<'g>>>,
        attributes: Vec<(&'g str, &'g AttributeProto)>,
    ) -> Result<Vec<Item<'g>>> {
        let opset = self.innermost().opset;
        let operator = operators::find(proto, opset).map_err(|x| fault!("{x} is not supported"))?;
        let is_training = self.training.is_some();
        let site = is_training.then_some(self.site);
        if proto.is("Dropout") {
            // A function call may hold several dropouts at one position. Stepping by the number of
            // positions keeps their sites apart from those at every other position.
            self.site = self.site.wrapping_add(self.model.origins.len() as u32);
        }
        let mut node = Node::new(self.graph, opset, site, inputs, attributes, proto.output.len());
        node.moving = is_training.then_some(&self.model.moving);
        node.record = is_training.then(|| &self.model.records[self.position]);
        let outputs = match operator.formula {
            Formula::One(formula) => vec![node.result(formula(&node)?)?],
            Formula::Many(formula) => {
                formula(&node)?.into_iter().map(|x| node.result(x)).collect::<Result<_>>()?
            }
            Formula::Sequence(formula) => {
                let tensors = formula(&node)?;
                self.visited += tensors.len();
                vec![node.sequence_result(tensors)?]
            }
            Formula::Branch(formula) => self.branch(formula(&node)?)?,
        };
        node.check_all_read()?;
        Ok(outputs)
    }

    fn branch(&mut self, graph: &'g GraphProto) -> Result<Vec<Item<'g>>> {
        let scope = Scope::new(self.innermost().opset, graph.initializers());
        self.body(scope, &graph.node, graph.output.iter().map(|output| &output.name))
    }

    fn call(
        &mut self,
        function: &'g FunctionProto,
        inputs: Vec<Option<Item<'g>>>,
        attributes: Vec<(&'g str, &'g AttributeProto)>,
    ) -> Result<Vec<Item<'g>>> {
        require!(inputs.len() <= function.input.len(), "it has more inputs than its function");
        let opset = proto::standard_opset(&function.opset_import).unwrap_or(self.model.opset);
        let mut scope = Scope::new(opset, FxHashMap::default());
        let mut absent = Vec::new();
        let mut inputs = inputs.into_iter();
        for name in &function.input {
            match inputs.next().flatten() {
                Some(item) => drop(scope.values.insert(name, item)),
                None => absent.push(&**name),
            }
        }
        let defaults = function.attribute_proto.iter().map(|default| (&*default.name, default));
        scope.call =
            Some(FunctionCall { attributes: defaults.chain(attributes).collect(), absent });
        self.body(scope, &function.node, &function.output)
    }

    fn body(
        &mut self,
        scope: Scope<'g>,
        nodes: &'g [NodeProto],
        outputs: impl IntoIterator<Item = &'g String>,
    ) -> Result<Vec<Item<'g>>> {
        require!(self.scopes.len() < DEPTH, "calls and branches nest more than {DEPTH} deep");
        self.scopes.push(scope);
        let is_outermost = self.scopes.len() == 2;
        let done = nodes.iter().try_for_each(|node| {
            self.node(node).map_err(|Fault(problem)| match is_outermost {
                true => fault!("within it, at `{}` ({}): {problem}", node.label(), node.op_type),
                false => Fault(problem),
            })
        });
        let outputs = done.and_then(|()| outputs.into_iter().map(|name| self.read(name)).collect());
        self.scopes.pop();
        outputs
    }

    fn innermost(&mut self) -> &mut Scope<'g> {
        self.scopes.last_mut().expect("the main graph's scope stays")
    }

    fn current_call(&self) -> Option<&FunctionCall<'g>> {
        self.scopes.iter().rev().find_map(|scope| scope.call.as_ref())
    }

    /// An attribute's name and value; `None` if it refers to one that the caller did not set.
    fn resolve(&self, attribute: &'g AttributeProto) -> Option<(&'g str, &'g AttributeProto)> {
        let value = match &*attribute.ref_attr_name {
            "" => attribute,
            name => self.current_call()?.attributes.get(name)?,
        };
        Some((&attribute.name, value))
    }

    fn optional(&mut self, name: &'g str) -> Result<Option<Item<'g>>> {
        let is_absent = self.current_call().is_some_and(|call| call.absent.contains(&name));
        (!name.is_empty() && !is_absent).then(|| self.read(name)).transpose()
    }

    fn read(&mut self, name: &'g str) -> Result<Item<'g>> {
        for (depth, scope) in self.scopes.iter_mut().enumerate().rev() {
            if let Some(item) = scope.values.get(name) {
                return Ok(item.clone());
            } else if let Some(tensor) = scope.stored.get(name) {
                let item = Item::Tensor(match self.model.weights.get(name) {
                    Some(values) if depth == 0 => weight(self.model, self.graph, name, values),
                    _ => Typed::constant(self.graph, &tensor.stored()?),
                });
                scope.values.insert(name, item.clone());
                return Ok(item);
            } else if scope.call.is_some() {
                break;
            }
        }
        Err(fault!("`{name}` is not an input, an initializer or the result of a node"))
    }

    /// Describes a node for an error: ``node `add_3` (Add in layer `mlp`, of f32[8, 4] and
    /// f32[3])``.
    fn describe(&mut self, node: &'g NodeProto, origin: &Origin) -> String {
        let inputs = node.input.iter().take(8).filter_map(|name| self.read(name).ok());
        let inputs: Vec<_> = inputs.map(|item| item.to_string()).collect();
        let mut text = format!("node `{}` ({}", origin.node, node.op_type);
        if !origin.layer.is_empty() {
            text += &format!(" in layer `{}`", origin.layer);
        }
        if !inputs.is_empty() {
            text += &format!(", of {}", inputs.join(" and "));
        }
        text + ")"
    }
}
