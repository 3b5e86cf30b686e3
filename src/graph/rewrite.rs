//! The one driver of every pass: copy a graph node by node, replacing some on the way.

use rustc_hash::FxHashMap;

use super::{Graph, Port, Value};

impl Value<'_> {
    /// A graph that computes only this value, as the output `port`.
    pub fn extract(self, port: impl Into<Port>) -> Graph {
        let graph = self.graph().clone();
        graph.outputs.take();
        graph.set_output(port, self);
        graph.rewrite(|_| None)
    }
}

impl Graph {
    /// A copy of what the outputs need. `rule` sees each node once its inputs have been
    /// rewritten, and may give a replacement of the same shape and kind.
    pub fn rewrite(&self, rule: impl for<'g> FnMut(Value<'g>) -> Option<Value<'g>>) -> Graph {
        self.rewrite_in(self.empty_like(), rule)
    }

    /// As [`Graph::rewrite`], for a model that is still being built: if it keeps sums, so does the copy.
    pub fn amend(&self, rule: impl for<'g> FnMut(Value<'g>) -> Option<Value<'g>>) -> Graph {
        let mut empty = self.empty_like();
        empty.keeps_sums = self.keeps_sums;
        self.rewrite_in(empty, rule)
    }

    fn rewrite_in(
        &self,
        empty: Graph,
        mut rule: impl for<'g> FnMut(Value<'g>) -> Option<Value<'g>>,
    ) -> Graph {
        self.rebuild_in(empty, |graph, old, inputs| {
            let copy = graph.apply(old.op(), inputs);
            rule(copy).unwrap_or(copy)
        })
    }

    /// As [`Graph::rewrite`], for a pass that knows something about the nodes of `self`: `build`
    /// gets the new graph, an old node and its new inputs, and returns the new node.
    pub fn rebuild<'s>(
        &'s self,
        build: impl for<'g> FnMut(&'g Graph, Value<'s>, &[Value<'g>]) -> Value<'g>,
    ) -> Graph {
        self.rebuild_in(self.empty_like(), build)
    }

    fn rebuild_in<'s>(
        &'s self,
        graph: Graph,
        mut build: impl for<'g> FnMut(&'g Graph, Value<'s>, &[Value<'g>]) -> Value<'g>,
    ) -> Graph {
        let mut copies = FxHashMap::default();
        for old in self.live() {
            graph.resume_at(old);
            let inputs: Vec<_> = old.inputs().iter().map(|x| copies[x]).collect();
            let new = build(&graph, old, &inputs);
            let kept = |x: Value| (x.shape(), x.dtype().widened());
            assert_eq!(kept(new), kept(old), "a pass changed the type of {:?}", old.op());
            copies.insert(old, new);
        }
        for (port, old) in self.outputs() {
            graph.set_output(port, copies[&old]);
        }
        graph
    }
}
