//! Writes a model back with other weights. It edits the file field by field, so whatever troupe
//! does not know of keeps its bits.

mod retyping;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use prost::Message;
use retyping::Retyping;
use rustc_hash::FxHashMap;
use tempfile::NamedTempFile;

use super::error::{Fault, OnnxError, Result, fault, require};
use super::proto::{AttributeProto, Entry, NodeProto, TensorProto, ValueInfoProto};
use super::wire::{MessageKind, Rope, fields};
use super::{OnnxModel, tensors};
use crate::tensor::{Encoding, Stored, release_pages};

/// Protobuf readers refuse a larger message.
const LARGEST_FILE_BYTES: usize = i32::MAX as usize;
/// Smaller tensors stay in the model file, where shape inference expects to find them.
const SMALLEST_MOVED_BYTES: usize = 1024;

/// The tags of a tensor's values, in each of their forms, and of their location.
const VALUE_TAGS: [u32; 8] = [4, 5, 7, 9, 10, 11, 13, 14];
const RAW_DATA: u32 = 9;
const DATA_TYPE: u32 = 2;
const ATTRIBUTE_INT: u32 = 3;
const NODE: u32 = 1;
const INITIALIZER: u32 = 5;
const NODE_INPUT: u32 = 1;
const NODE_OUTPUT: u32 = 2;
const NODE_ATTRIBUTE: u32 = 5;
const METADATA: u32 = 14;

/// What the keys that troupe adds to the metadata start with.
const OWN_KEYS: &str = "troupe.";

impl OnnxModel {
    /// As [`OnnxModel::write`], with its weights in `encoding` if one is given.
    pub fn write_as(
        &self,
        trained: &BTreeMap<String, Stored>,
        encoding: Option<Encoding>,
        to: &Path,
    ) -> Result<(), OnnxError> {
        let retyping = encoding.map(|encoding| Retyping::new(self, encoding)).transpose();
        let invalid = |Fault(problem)| OnnxError::Invalid { path: self.path.clone(), problem };
        write_retyped(self, trained, &retyping.map_err(invalid)?.unwrap_or_default(), to)
    }
}

fn write_retyped(
    model: &OnnxModel,
    trained: &BTreeMap<String, Stored>,
    retyping: &Retyping,
    to: &Path,
) -> Result<(), OnnxError> {
    for (name, values) in trained {
        require_fit(values, model.weights.get(name)).map_err(|Fault(problem)| {
            OnnxError::Trained { path: to.into(), name: name.clone(), problem }
        })?;
    }
    let data_path = to.with_added_extension("data");
    let location = data_path.file_name().unwrap_or_default().to_string_lossy();
    let edit = |moves_all| {
        let mut editor = Editor {
            model,
            stored: model.main.initializers(),
            trained,
            retyping,
            location: &location,
            data: Rope::default(),
            moves_all,
            is_in_function: false,
            nodes: 0,
            tensors: 0,
        };
        let file = editor.model();
        let invalid = |Fault(problem)| OnnxError::Invalid { path: model.path.clone(), problem };
        Ok((file.map_err(invalid)?, editor.data))
    };
    let (file, data) = match edit(false)? {
        (file, _) if file.length > LARGEST_FILE_BYTES => edit(true)?,
        edited => edited,
    };
    // The data goes first, so that a model file never lacks it.
    let data = (!data.pieces.is_empty()).then(|| (data_path.clone(), data));
    save(model, data.into_iter().chain([(to.into(), file)]).collect())
}

/// Fails unless `trained` can take the place of the `original`.
fn require_fit(trained: &Stored, original: Option<&Stored>) -> Result<()> {
    let original = original.ok_or(fault!("the model has no such weight"))?;
    let fits = trained.shape() == original.shape() && trained.encoding().dtype().is_float();
    require!(fits, "it is {trained:?}, where f32{:?} is needed", original.shape());
    Ok(())
}

/// The bytes of `values` in this `TensorProto.DataType`.
fn converted(values: &Stored, data_type: i32) -> Result<Bytes> {
    Ok(values.converted(tensors::encoding(data_type.into())?).bytes().clone())
}

fn encoded(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

/// Copies a file's messages, and changes those that differ in the saved model.
struct Editor<'a> {
    model: &'a OnnxModel,
    stored: FxHashMap<&'a str, &'a TensorProto>,
    trained: &'a BTreeMap<String, Stored>,
    retyping: &'a Retyping,
    /// The external data file's name.
    location: &'a str,
    /// The external data file's content so far.
    data: Rope,
    /// Whether initializers go to the data file even if the source held them itself.
    moves_all: bool,
    /// Whether the message under way lies in a function, whose values have names of their own.
    is_in_function: bool,
    /// How many of the main graph's nodes have been edited.
    nodes: usize,
    /// How many of the main graph's initializers have been edited.
    tensors: usize,
}

impl Editor<'_> {
    fn model(&mut self) -> Result<Rope> {
        let fields: Vec<_> = fields(&self.model.bytes).collect::<Result<_>>()?;
        let is_graph = |tag| MessageKind::Model.child(tag) == Some(MessageKind::Graph);
        let last_graph = fields.iter().rposition(|field| is_graph(field.tag));
        let mut edited = Rope::default();
        for (index, field) in fields.into_iter().enumerate() {
            match MessageKind::Model.child(field.tag) {
                Some(MessageKind::Graph) => {
                    self.is_in_function = false;
                    let mut graph = self.main_graph(&field.body)?;
                    if Some(index) == last_graph {
                        self.append_separated(&mut graph)?;
                    }
                    edited.push_field(field.tag, graph);
                }
                Some(kind) => {
                    self.is_in_function = kind == MessageKind::Function;
                    edited.push_field(field.tag, self.nested(kind, &field.body)?);
                }
                None if field.tag == METADATA && self.is_outdated(&field.body)? => {}
                None => edited.push(field.whole),
            }
        }
        for (key, value) in &self.model.metadata {
            let entry =
                Entry { key: format!("{OWN_KEYS}{key}").into(), value: value.clone().into() };
            edited.push_field(METADATA, Bytes::from(entry.encode_to_vec()).into());
        }
        Ok(edited)
    }

    fn is_outdated(&self, entry: &Bytes) -> Result<bool> {
        Ok(!self.model.metadata.is_empty()
            && Entry::decode(entry.clone())?.key.starts_with(OWN_KEYS.as_bytes()))
    }

    fn main_graph(&mut self, graph: &Bytes) -> Result<Rope> {
        let main = &self.model.main;
        let mut edited = Rope::default();
        for field in fields(graph) {
            let field = field?;
            match MessageKind::Graph.child(field.tag) {
                Some(MessageKind::Node) => {
                    if self.nodes == 0 {
                        push_nodes(&mut edited, &self.retyping.leading);
                    }
                    let node = &main.node[self.model.places[self.nodes]];
                    self.nodes += 1;
                    // A parameter that was merged has its own initializer in place of this node.
                    let is_replaced = |name: &String| self.stored.contains_key(&**name);
                    if !(node.is("Identity") && node.output.iter().any(is_replaced)) {
                        edited.push_field(field.tag, self.node(&field.body, node)?);
                    }
                }
                Some(MessageKind::Tensor) => {
                    let tensor = &main.initializer[self.tensors];
                    self.tensors += 1;
                    edited.push_field(field.tag, self.initializer(&field.body, tensor)?);
                }
                Some(MessageKind::ValueInfo) => {
                    let info =
                        self.model.head.redeclared(ValueInfoProto::decode(field.body.clone())?);
                    let message = info.map_or(field.body, |info| encoded(&info));
                    edited.push_field(field.tag, self.nested(MessageKind::ValueInfo, &message)?);
                }
                _ => edited.push(field.whole),
            }
        }
        Ok(edited)
    }

    /// Adds the initializers that `merged.rs` and `head.rs` made, and the last Casts.
    fn append_separated(&mut self, graph: &mut Rope) -> Result<()> {
        for tensor in &self.model.main.initializer[self.tensors..] {
            graph.push_field(INITIALIZER, self.new_initializer(tensor, tensor.is_external)?);
        }
        push_nodes(graph, &self.retyping.trailing);
        Ok(())
    }

    /// Encodes an initializer that the file lacks, or has in another shape.
    fn new_initializer(&mut self, tensor: &TensorProto, is_external: bool) -> Result<Rope> {
        let header = TensorProto { raw_data: Bytes::new(), ..tensor.clone() };
        let data_type = self.retyping.of_initializer(tensor);
        let values = self.new_values(tensor)?.unwrap_or_else(|| tensor.raw_data.clone());
        self.tensor(&encoded(&header), values, data_type, is_external)
    }

    fn initializer(&mut self, message: &Bytes, tensor: &TensorProto) -> Result<Rope> {
        let is_large = tensor.raw_data.len() >= SMALLEST_MOVED_BYTES;
        let is_external = tensor.is_external || (self.moves_all && is_large);
        if self.model.head.weights.contains(&tensor.name) {
            return self.new_initializer(tensor, is_external);
        }
        let data_type = self.retyping.of_initializer(tensor);
        match self.new_values(tensor)? {
            Some(values) => self.tensor(message, values, data_type, is_external),
            None if is_external => self.tensor(message, tensor.raw_data.clone(), None, true),
            None => Ok(message.clone().into()),
        }
    }

    /// An initializer's bytes, if its values or its type have changed.
    fn new_values(&self, tensor: &TensorProto) -> Result<Option<Bytes>> {
        let data_type = self.retyping.of_initializer(tensor);
        let values = match self.trained.get(&tensor.name) {
            Some(trained) => trained.clone(),
            None if data_type.is_some() => tensor.stored()?,
            None => return Ok(None),
        };
        converted(&values, data_type.unwrap_or(tensor.data_type)).map(Some)
    }

    /// Edits any message below the main graph's nodes, or in a function.
    fn nested(&mut self, kind: MessageKind, message: &Bytes) -> Result<Rope> {
        match kind {
            MessageKind::Node => self.node(message, &NodeProto::decode(message.clone())?),
            MessageKind::Tensor => self.constant(message),
            MessageKind::Attribute => {
                let attribute = AttributeProto::decode(message.clone())?;
                let Some(data_type) = self.retyping.of_attribute(&attribute) else {
                    return self.children(kind, message, Rope::default(), &[]);
                };
                let value = encoded(&AttributeProto { i: data_type.into(), ..Default::default() });
                self.children(kind, message, value.into(), &[ATTRIBUTE_INT])
            }
            MessageKind::ValueInfo => {
                // Protobuf merges two messages that lie end to end, and the later one wins.
                let change =
                    self.retyping.of_declaration(&ValueInfoProto::decode(message.clone())?);
                let mut edited = Rope::from(message.clone());
                change.inspect(|change| edited.push(encoded(change)));
                Ok(edited)
            }
            MessageKind::Graph | MessageKind::Function => {
                self.children(kind, message, Rope::default(), &[])
            }
            _ => Ok(message.clone().into()),
        }
    }

    /// Edits a tensor that is not an initializer of the main graph.
    fn constant(&mut self, message: &Bytes) -> Result<Rope> {
        let mut tensor = TensorProto::decode(message.clone())?;
        let data_type = self.retyping.of_constant(&tensor);
        if !tensor.is_external && data_type.is_none() {
            return Ok(message.clone().into());
        }
        self.model.data.fill(&mut tensor)?;
        let values = match data_type {
            Some(data_type) => converted(&tensor.stored()?, data_type)?,
            None => tensor.raw_data,
        };
        self.tensor(message, values, data_type, tensor.is_external)
    }

    /// Appends the message's fields to `edited`, but for those with a `dropped` tag.
    fn children(
        &mut self,
        kind: MessageKind,
        message: &Bytes,
        mut edited: Rope,
        dropped: &[u32],
    ) -> Result<Rope> {
        for field in fields(message) {
            let field = field?;
            match kind.child(field.tag) {
                _ if dropped.contains(&field.tag) => {}
                Some(child) => edited.push_field(field.tag, self.nested(child, &field.body)?),
                None => edited.push(field.whole),
            }
        }
        Ok(edited)
    }

    /// The node's message, with the inputs that `node` has. A Dropout loses its third input,
    /// `training_mode`, without which it does nothing. A BatchNormalization with running statistics
    /// loses that attribute, and the outputs that only training has.
    fn node(&mut self, message: &Bytes, node: &NodeProto) -> Result<Rope> {
        let kept = if node.is("Dropout") { 2 } else { usize::MAX };
        let mut edited = Rope::default();
        for name in node.input.iter().take(kept) {
            edited.push_field(NODE_INPUT, self.value_name(name));
        }
        let is_training_norm = self.is_training_norm(node);
        for name in node.output.iter().take(if is_training_norm { 1 } else { usize::MAX }) {
            edited.push_field(NODE_OUTPUT, self.value_name(name));
        }
        if !is_training_norm {
            return self.children(MessageKind::Node, message, edited, &[NODE_INPUT, NODE_OUTPUT]);
        }
        for attribute in node.attribute.iter().filter(|x| x.name != "training_mode") {
            edited.push_field(NODE_ATTRIBUTE, Bytes::from(attribute.encode_to_vec()).into());
        }
        self.children(
            MessageKind::Node,
            message,
            edited,
            &[NODE_INPUT, NODE_OUTPUT, NODE_ATTRIBUTE],
        )
    }

    /// What a node calls a value.
    fn value_name(&self, name: &str) -> Rope {
        let name = if self.is_in_function { name } else { self.retyping.inner_name(name) };
        Bytes::from(name.to_owned()).into()
    }

    fn is_training_norm(&self, node: &NodeProto) -> bool {
        let is_flagged = node.attribute.iter().any(|x| x.name == "training_mode" && x.i != 0);
        node.is("BatchNormalization")
            && node.input.get(3).is_some_and(|mean| self.model.weights.contains_key(mean))
            && node.output.len() > usize::from(!is_flagged)
    }

    /// The tensor's message, with these values, and with a new `data_type` if one is given.
    fn tensor(
        &mut self,
        message: &Bytes,
        values: Bytes,
        data_type: Option<i32>,
        is_external: bool,
    ) -> Result<Rope> {
        let mut edited = Rope::default();
        for field in fields(message) {
            let field = field?;
            match data_type.filter(|_| field.tag == DATA_TYPE) {
                Some(data_type) => {
                    edited.push(encoded(&TensorProto { data_type, ..Default::default() }))
                }
                None if VALUE_TAGS.contains(&field.tag) => {}
                None => edited.push(field.whole),
            }
        }
        if !is_external {
            edited.push_field(RAW_DATA, values.into());
            return Ok(edited);
        }
        // Runtimes map a large tensor in place if it starts on a boundary that every system allows.
        let alignment = if values.len() >= 1 << 20 { 1 << 16 } else { 64 };
        let offset = self.data.length.next_multiple_of(alignment);
        let external_data = vec![
            Entry::new("location", self.location),
            Entry::new("offset", offset),
            Entry::new("length", values.len()),
        ];
        edited
            .push(TensorProto { external_data, is_external, ..Default::default() }.encode_to_vec());
        self.data.push(vec![0; offset - self.data.length]);
        self.data.push(values);
        Ok(edited)
    }
}

fn push_nodes(graph: &mut Rope, nodes: &[NodeProto]) {
    nodes.iter().for_each(|node| graph.push_field(NODE, encoded(node).into()));
}

/// Writes and syncs all the files under temporary names, then renames them in order.
fn save(model: &OnnxModel, files: Vec<(PathBuf, Rope)>) -> Result<(), OnnxError> {
    let sources: Vec<_> = model.files().iter().filter_map(|x| x.canonicalize().ok()).collect();
    let is_source = |path: &Path| path.canonicalize().is_ok_and(|path| sources.contains(&path));
    if let Some((path, _)) = files.iter().find(|(path, _)| is_source(path)) {
        return Err(OnnxError::Overwrite { path: path.clone() });
    }
    let failed = |path: &Path, source| OnnxError::Write { path: path.into(), source };
    let mut drafts = Vec::new();
    for (path, content) in &files {
        drafts.push(draft(path, content).map_err(|error| failed(path, error))?);
    }
    for (draft, (path, _)) in drafts.into_iter().zip(&files) {
        publish(draft, path).map_err(|error| failed(path, error))?;
    }
    Ok(())
}

fn draft(path: &Path, content: &Rope) -> io::Result<NamedTempFile> {
    // `create_new` gives the usual permissions, where a temporary file would be private.
    let create = |path: &Path| std::fs::File::create_new(path);
    // A run folder sweeps away what has this prefix, should a kill leave it there.
    let draft =
        tempfile::Builder::new().prefix(".partial-").make_in(path.with_file_name("."), create)?;
    let mut writer = BufWriter::new(draft.as_file());
    for piece in &content.pieces {
        writer.write_all(piece)?;
        release_pages(piece);
    }
    writer.into_inner()?.sync_all()?;
    Ok(draft)
}

fn publish(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.persist(path)?;
    #[cfg(unix)]
    std::fs::File::open(path.with_file_name("."))?.sync_all()?;
    Ok(())
}
