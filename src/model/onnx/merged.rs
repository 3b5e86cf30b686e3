//! Separates parameters that an exporter stored once because their values were equal, as the ones
//! and zeros of a fresh model's norms are. Left merged, they would train as one.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use super::fx::FxCall;
use super::proto::{Entry, GraphProto, TensorProto};
use super::weights::{
    FOLDED_FROM, ModuleTensor, Provenance, as_weight, is_anonymous, is_uniform, sources,
};
use crate::graph::Origin;

/// Two weights that the exporter stored as one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Merged {
    /// The name under which the values are stored.
    pub survivor: String,
    /// The name that lost its own initializer.
    pub lost: String,
}

/// Appends an initializer for each lost name, and points its readers at it. Returns the pairs that
/// may instead have been tied.
pub fn separate(graph: &mut GraphProto, origins: &[Origin]) -> Vec<Merged> {
    let perhaps_tied = replace_identities(graph, origins);

    let mut copies = BTreeMap::new();
    for (node, slot, copy) in TracedCalls::of(graph).lost_reads(origins) {
        graph.node[node].input[slot] = copy.name.clone();
        copies.entry(copy.name.clone()).or_insert(copy);
    }
    graph.initializer.extend(copies.into_values());
    perhaps_tied
}

/// The legacy exporter leaves `Identity_7` from the survivor to each lost name. A copy takes that
/// name, after which nothing needs the node.
fn replace_identities(graph: &mut GraphProto, origins: &[Origin]) -> Vec<Merged> {
    let initializers = graph.initializers();
    let mut first_layer = FxHashMap::default();
    for (node, origin) in graph.node.iter().zip(origins).rev().filter(|(x, _)| !x.is("Identity")) {
        first_layer.extend(node.input.iter().map(|name| (name, &*origin.layer)));
    }
    let mut markers = Vec::new();
    let mut owners = FxHashMap::default();
    for (index, node) in graph.node.iter().enumerate().filter(|(_, node)| node.is("Identity")) {
        let ([survivor], [lost]) = (&node.input[..], &node.output[..]) else { continue };
        let Some(&tensor) = initializers.get(&**survivor) else { continue };
        let is_marker = node.name.strip_prefix("Identity_").is_some_and(is_number);
        let is_lost = is_marker && !is_number(lost) && !initializers.contains_key(&**lost);
        if is_lost && !tensor.dims.is_empty() && as_weight(tensor).is_some() {
            markers.push((index, tensor, lost));
            for name in [survivor, lost] {
                if let Some(&layer) = first_layer.get(name) {
                    owners.entry((survivor, layer)).or_insert(name);
                }
            }
        }
    }
    // Tied parameters have one name. So two names for the same varied values show that the module
    // was made by copying layers, as `nn.TransformerEncoder` is.
    let is_varied = |tensor| as_weight(tensor).is_some_and(|(_, values)| !is_uniform(&values));
    let has_copied_layers =
        markers.iter().any(|&(_, tensor, lost)| !is_anonymous(lost) && is_varied(tensor));
    let mut copies = Vec::new();
    let mut ties = Vec::new();
    let mut perhaps_tied = Vec::new();
    for (index, tensor, lost) in markers {
        // A weight that is used twice is transposed twice, into equal anonymous tensors.
        let layer = first_layer.get(lost).copied().filter(|_| is_anonymous(lost));
        let owner_in = |layer| owners.get(&(&tensor.name, layer)).filter(|&&owner| owner != lost);
        // A module's second call has the scope `query_1`, and shares the weight of `query`.
        let call = layer.and_then(|layer| layer.rsplit_once('_'));
        let first_call = call.filter(|(_, call)| is_number(call)).and_then(|(x, _)| owner_in(x));
        // One module's own parameters start equal only if they are filled with one number.
        let sibling = layer.and_then(owner_in);
        let is_varied = layer.is_some() && is_varied(tensor);
        if let Some(&owner) = first_call.or(sibling.filter(|_| is_varied)) {
            ties.push((index, owner.clone()));
        } else {
            if (is_varied && !has_copied_layers) || sibling.is_some() {
                perhaps_tied.push(Merged { survivor: tensor.name.clone(), lost: lost.clone() });
            }
            copies.push(TensorProto { name: lost.clone(), ..tensor.clone() });
        }
    }
    ties.into_iter().for_each(|(index, owner)| graph.node[index].input = vec![owner]);
    graph.initializer.extend(copies);
    perhaps_tied
}

fn is_number(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The calls that dynamo traced. It leaves no marker of a merge, but each node records the traced
/// call that it is part of, whose arguments still name the lost parameter.
struct TracedCalls<'a> {
    graph: &'a GraphProto,
    provenance: Provenance<'a>,
    /// Each call, with its reads of float initializers in file order.
    calls: BTreeMap<FxCall<'a>, Vec<InitializerRead<'a>>>,
    /// The names of the file's values, and of the tensors that initializers were folded from.
    kept: FxHashSet<&'a str>,
}

#[derive(Clone, Copy)]
struct InitializerRead<'a> {
    node: usize,
    slot: usize,
    tensor: &'a TensorProto,
    /// Only a tensor that is read more than once can stand for several.
    is_shared: bool,
}

impl<'a> TracedCalls<'a> {
    fn of(graph: &'a GraphProto) -> Self {
        let mut floats = graph.initializers();
        floats.retain(|_, tensor| as_weight(tensor).is_some());
        let mut readers = FxHashMap::<&str, usize>::default();
        for name in graph.node.iter().flat_map(|node| &node.input) {
            *readers.entry(name).or_default() += 1;
        }
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for (node, proto) in graph.node.iter().enumerate() {
            let Some(call) = FxCall::of(proto) else { continue };
            let reads = proto.input.iter().enumerate().filter_map(|(slot, name)| {
                Some(InitializerRead {
                    node,
                    slot,
                    tensor: floats.get(&**name)?,
                    is_shared: readers[&**name] > 1,
                })
            });
            calls.entry(call).or_default().extend(reads);
        }
        let computed = graph.node.iter().flat_map(|node| &node.output);
        let values = computed.chain(graph.input.iter().map(|input| &input.name));
        let kept = values.map(String::as_str).chain(graph.initializer.iter().flat_map(sources));
        Self { graph, provenance: Provenance::of(graph), calls, kept: kept.collect() }
    }

    /// Each node and slot that reads a survivor in place of something else, and what that was.
    fn lost_reads(&self, origins: &[Origin]) -> Vec<(usize, usize, TensorProto)> {
        let mut unnamed = self.never_named();
        let mut found = Vec::new();
        for (&call, reads) in &self.calls {
            let mut arguments: Vec<_> = call.operands().collect();
            if call.operator() == "addmm" && !arguments.is_empty() {
                // addmm(bias, x, weight) is Gemm(x, weight, bias).
                arguments.rotate_left(1);
            }
            let strays = reads.iter().filter(|read| !self.claim(read.tensor, &mut arguments));
            let strays: Vec<_> = strays.filter(|read| read.is_shared).collect();
            let is_placeholder = |name: &&str| self.provenance.placeholders.contains_key(name);
            let has_folded = arguments.iter().any(|x| !is_placeholder(x) && !self.kept.contains(x));
            let named = arguments.iter().filter_map(|name| self.provenance.placeholders.get(name));
            let mut lost: Vec<_> = named.filter(|x| !self.kept.contains(x.name)).collect();

            // The optimizer drops a bias that is all zeros, and that is the last argument.
            lost.truncate(strays.len());
            // From the end: an operation's own constants come before its scale and bias.
            for read in strays.into_iter().rev() {
                let is_parameter = self.provenance.is_parameter(read.tensor) == Some(true);
                let copy = if !is_parameter && read.tensor.dims.is_empty() {
                    None
                } else if let Some(source) = lost.pop() {
                    Some(restored(read.tensor, source.name))
                } else if !is_parameter {
                    None
                } else if has_folded {
                    // An argument such as `1 + weight` was folded, so only its module is known.
                    let module = unnamed.get_mut(&*origins[read.node].layer);
                    module.and_then(Vec::pop).map(|name| restored(read.tensor, name))
                } else {
                    self.as_constant(read, call)
                };
                found.extend(copy.map(|copy| (read.node, read.slot, copy)));
            }
        }
        found
    }

    /// Removes the argument that `tensor` stands for, if there is one.
    fn claim(&self, tensor: &TensorProto, arguments: &mut Vec<&str>) -> bool {
        let found = arguments.iter().position(|argument| self.stands_for(tensor, argument));
        found.map(|index| arguments.remove(index)).is_some()
    }

    fn stands_for(&self, tensor: &TensorProto, argument: &str) -> bool {
        let name =
            self.provenance.placeholders.get(argument).map_or(argument, |source| source.name);
        sources(tensor).any(|source| source == name)
    }

    /// A constant copy of the parameter that `read` reads, if that is no argument of the call: it
    /// has then replaced one of the operation's own constants.
    fn as_constant(&self, read: &InitializerRead, call: FxCall) -> Option<TensorProto> {
        let name = format!("{}_as_constant", read.tensor.name);
        let is_given = call.operands().any(|argument| self.stands_for(read.tensor, argument));
        let is_fused = self.graph.node[read.node].is("Gemm");
        (!is_given && !is_fused && !self.kept.contains(&*name)).then(|| TensorProto {
            name,
            metadata_props: vec![Entry::new(FOLDED_FROM, "[]")],
            ..read.tensor.clone()
        })
    }

    /// The parameters that neither an initializer nor a call names, by module.
    fn never_named(&self) -> FxHashMap<&'a str, Vec<&'a str>> {
        let named: BTreeSet<_> = self.calls.keys().flat_map(|call| call.operands()).collect();
        let mut modules = FxHashMap::<_, Vec<_>>::default();
        for (placeholder, &ModuleTensor { name, is_parameter }) in &self.provenance.placeholders {
            if is_parameter && !named.contains(placeholder) && !self.kept.contains(name) {
                let module = name.rsplit_once('.').map_or("", |(module, _)| module);
                modules.entry(module).or_default().push(name);
            }
        }
        modules
    }
}

/// A copy of `survivor` under the lost `name`. Its metadata tells a parameter from a buffer, here
/// and when the written file is read again.
fn restored(survivor: &TensorProto, name: &str) -> TensorProto {
    let metadata_props = vec![Entry::new(FOLDED_FROM, format!("['{name}']"))];
    TensorProto { name: name.into(), metadata_props, ..survivor.clone() }
}
