//! Puts each node after those whose results it reads. The standard asks for that order, but
//! converters append nodes wherever is easiest, and runtimes accept the result.

use rustc_hash::{FxHashMap, FxHashSet};

use super::error::{Result, fault};
use super::proto::{GraphProto, NodeProto};

/// Sorts the graph's nodes, at every depth. Returns the new place of each top-level node.
pub fn sort_graph(graph: &mut GraphProto) -> Result<Vec<usize>> {
    let given = given_names(graph).map(String::from).collect::<Vec<_>>();
    sort(&mut graph.node, &given)
}

/// As [`sort_graph`], for nodes to which the `given` names are known from the start. Nodes that are
/// in order stay as they are.
pub fn sort(nodes: &mut Vec<NodeProto>, given: &[String]) -> Result<Vec<usize>> {
    for attribute in nodes.iter_mut().flat_map(|node| &mut node.attribute) {
        attribute.g.as_deref_mut().map(sort_graph).transpose()?;
    }
    let places = places(nodes, given)?;
    let mut placed = Vec::from_iter(places.iter().zip(std::mem::take(nodes)));
    placed.sort_by_key(|(place, _)| **place);
    nodes.extend(placed.into_iter().map(|(_, node)| node));
    Ok(places)
}

/// Each node's place in a topological order. The depth-first search keeps its own stack, since a
/// chain of nodes can be very long.
fn places(nodes: &[NodeProto], given: &[String]) -> Result<Vec<usize>> {
    let mut producers = FxHashMap::default();
    for (index, node) in nodes.iter().enumerate().rev() {
        producers.extend(node.output.iter().map(|name| (name.as_str(), index)));
    }
    for name in given.iter().map(String::as_str).chain([""]) {
        producers.remove(name);
    }

    let mut places = vec![None; nodes.len()];
    let mut was_entered = vec![false; nodes.len()];
    let mut pending = Vec::from_iter((0..nodes.len()).rev());
    let mut placed = 0;
    while let Some(&index) = pending.last() {
        if std::mem::replace(&mut was_entered[index], true) {
            pending.pop();
            if places[index].is_none() {
                places[index] = Some(placed);
                placed += 1;
            }
            continue;
        }
        for name in outer_reads(&nodes[index]).into_iter().rev() {
            let Some(&producer) = producers.get(name) else { continue };
            if !was_entered[producer] {
                pending.push(producer);
            } else if places[producer].is_none() {
                let node = nodes[index].label();
                return Err(fault!(
                    "its nodes form a cycle: `{node}` reads `{name}`, which depends on its result"
                ));
            }
        }
    }
    Ok(places.into_iter().flatten().collect())
}

fn given_names(graph: &GraphProto) -> impl Iterator<Item = &str> {
    let inputs = graph.input.iter().map(|input| input.name.as_str());
    inputs.chain(graph.initializer.iter().map(|tensor| tensor.name.as_str()))
}

/// The node's inputs, and the names that its subgraphs read but do not define.
fn outer_reads(node: &NodeProto) -> Vec<&str> {
    let mut names = Vec::from_iter(node.input.iter().map(String::as_str));
    for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
        let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
        let own: FxHashSet<_> = given_names(graph).chain(computed).collect();
        let outputs = graph.output.iter().map(|output| output.name.as_str());
        let reads = graph.node.iter().flat_map(outer_reads).chain(outputs);
        names.extend(reads.filter(|name| !own.contains(name)));
    }
    names
}
