//! The traced PyTorch call that dynamo records on each node, as text such as
//! `%add : [num_users=1] = call_function[target=torch.ops.aten.add.Tensor](args = (%x, 1), kwargs = {})`.

use super::proto::{NodeProto, lookup};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FxCall<'a>(&'a str);

impl<'a> FxCall<'a> {
    pub fn of(node: &'a NodeProto) -> Option<Self> {
        lookup(&node.metadata_props, "pkg.torch.onnx.fx_node").map(Self)
    }

    /// The name of the call's result in the traced program.
    pub fn name(self) -> &'a str {
        self.names().next().unwrap_or_default()
    }

    /// The ATen operator, without its overload: `add`. Empty for any other call.
    pub fn operator(self) -> &'a str {
        let target = self.0.split_once("aten.").map_or("", |(_, target)| target);
        target.split(['.', ']']).next().unwrap_or_default()
    }

    /// The names of the traced values that the call takes, in order.
    pub fn operands(self) -> impl Iterator<Item = &'a str> {
        self.names().skip(1)
    }

    /// The text of the argument at `position`, or else under `keyword`. No argument before it may
    /// be a list.
    pub fn argument(self, position: usize, keyword: &str) -> Option<&'a str> {
        let (_, arguments) = self.0.split_once("(args = (")?;
        let (positional, keywords) = arguments.split_once("), kwargs = {")?;
        let mut positional = positional.split(',').map(str::trim).filter(|text| !text.is_empty());
        positional.nth(position).or_else(|| {
            let mut pairs = keywords.split([',', '}']).filter_map(|pair| pair.split_once(':'));
            pairs.find(|(key, _)| key.trim() == keyword).map(|(_, value)| value.trim())
        })
    }

    fn names(self) -> impl Iterator<Item = &'a str> {
        let ends_name = |c: char| !c.is_alphanumeric() && c != '_';
        self.0.split('%').skip(1).filter_map(move |rest| rest.split(ends_name).next())
    }
}

/// Names the `torch.no_grad()` or `torch.autocast` block that the node was traced in. Export makes
/// each a generated function of ATen calls, which takes the place of the user's code in the stack
/// trace.
pub fn block(node: &NodeProto) -> Option<&str> {
    let trace = lookup(&node.metadata_props, "pkg.torch.onnx.stack_trace")?;
    let (_, frames) = trace.split_once("File \"<eval_with_key>")?;
    let (file, _) = frames.split_once('"')?;
    frames.lines().nth(1)?.contains(" = torch.ops.").then_some(file)
}
