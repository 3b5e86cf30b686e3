//! A model file as protobuf fields, which are measured before decoding and kept whole on writing.

use bytes::{Buf, Bytes};
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use super::error::{Result, fault, require};
use super::proto;

/// The memory that all but the tensors' values may take, once decoded. A node takes about 1 KiB.
const HEADER_BYTES: usize = 512 << 20;
/// How deep messages may lie. Each subgraph adds three levels.
const NESTING: usize = 64;

/// The kinds of message in `proto.rs`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MessageKind {
    Model,
    Graph,
    Function,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// A dimension or an operator set.
    Leaf,
    Entry,
}

impl MessageKind {
    /// The kind of message that the field `tag` holds.
    pub fn child(self, tag: u32) -> Option<Self> {
        use MessageKind::*;
        Some(match (self, tag) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph, 5) | (Attribute, 5) => Tensor,
            (Graph, 11..=13) => ValueInfo,
            (ValueInfo, 2) => Type,
            (Type, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Model, 8) | (Function, 9) | (Shape, 1) => Leaf,
            (Graph, 16) | (Node, 9) | (Tensor, 13 | 16) | (ValueInfo, 4) => Entry,
            _ => return None,
        })
    }

    /// An upper bound on the memory that `field` decodes to, nested fields aside.
    fn decoded_bytes(self, field: &Field) -> usize {
        use MessageKind::*;
        match (self.child(field.tag), self, field.tag) {
            (Some(Graph | Function | Node | Attribute | Tensor), ..) => {
                size_of::<proto::TensorProto>()
            }
            (Some(_), ..) => size_of::<proto::ValueInfoProto>(),
            // Values and free text are skipped, stay in the file, or are no larger in memory.
            (_, Tensor, 4 | 9 | 10 | 12) | (_, Node, 6) | (_, Entry, _) => 0,
            // A one-byte varint becomes eight bytes.
            (_, Tensor, 1 | 5 | 7 | 11) | (_, Attribute, 8) => 8 * field.body.len().max(1),
            _ => size_of::<String>() + field.body.len(),
        }
    }
}

/// Refuses a file that would be costly to decode, without allocating.
pub fn check_limits(file: &Bytes) -> Result<()> {
    fn measure(kind: MessageKind, message: &Bytes, depth: usize, total: &mut usize) -> Result<()> {
        require!(depth <= NESTING, "its messages are nested more than {NESTING} deep");
        for field in fields(message) {
            let field = field?;
            *total += kind.decoded_bytes(&field);
            let limit = HEADER_BYTES >> 20;
            require!(*total <= HEADER_BYTES, "its graph, weights aside, needs over {limit} MiB");
            if let Some(child) = kind.child(field.tag) {
                measure(child, &field.body, depth + 1, total)?;
            }
        }
        Ok(())
    }
    measure(MessageKind::Model, file, 0, &mut 0)
}

pub struct Field {
    pub tag: u32,
    /// All the field's bytes, from its key on.
    pub whole: Bytes,
    /// What follows the field's length; empty for a varint.
    pub body: Bytes,
}

/// The fields of a message, in order. An error is the last item.
pub fn fields(message: &Bytes) -> impl Iterator<Item = Result<Field>> {
    let mut rest = message.clone();
    std::iter::from_fn(move || {
        rest.has_remaining().then(|| split_field(&mut rest).inspect_err(|_| rest.clear()))
    })
}

fn split_field(message: &mut Bytes) -> Result<Field> {
    let mut rest = &message[..];
    let (tag, wire_type) = decode_key(&mut rest)?;
    let length = match wire_type {
        WireType::Varint => decode_varint(&mut rest).map(|_| 0)?,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::LengthDelimited => decode_varint(&mut rest)?,
        WireType::StartGroup | WireType::EndGroup => {
            return Err(fault!("it is not in ONNX's format"));
        }
    };
    require!(length <= rest.len() as u64, "it ends part-way through a field");
    let start = message.len() - rest.len();
    let whole = message.split_to(start + length as usize);
    Ok(Field { tag, body: whole.slice(start..), whole })
}

/// Bytes in pieces, so that nesting one message in another copies no weights.
#[derive(Default)]
pub struct Rope {
    pub pieces: Vec<Bytes>,
    pub length: usize,
}

impl Rope {
    pub fn push(&mut self, piece: impl Into<Bytes>) {
        let piece = piece.into();
        self.length += piece.len();
        self.pieces.push(piece);
    }

    /// Appends `body` as the length-delimited field `tag`.
    pub fn push_field(&mut self, tag: u32, body: Self) {
        let mut head = Vec::new();
        encode_key(tag, WireType::LengthDelimited, &mut head);
        encode_varint(body.length as u64, &mut head);
        self.push(head);
        self.length += body.length;
        self.pieces.extend(body.pieces);
    }
}

impl From<Bytes> for Rope {
    fn from(bytes: Bytes) -> Self {
        Self { length: bytes.len(), pieces: vec![bytes] }
    }
}
