//! The table of all that a stage holds between steps. Every size and place of a weight, a gradient
//! or a moment is read from it.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::compile::{ALIGNMENT_BYTES, Arena, Place, Residence};
use crate::tensor::Format;

/// What a segment holds for its elements of the stage's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// The trained weights, as the optimizer updates them.
    Master,
    /// Those weights in the narrow type that products read. Each update renews it.
    ComputeCopy,
    Gradient,
    /// One of the optimizer's states.
    Moment(usize),
    Frozen,
}

impl Content {
    fn arena(self) -> Arena {
        match self {
            Self::Master => Arena::Weights,
            Self::ComputeCopy => Arena::NarrowWeights,
            Self::Gradient => Arena::Gradients,
            Self::Moment(_) => Arena::State,
            Self::Frozen => Arena::FrozenWeights,
        }
    }
}

/// A run of whole granules that has one content, format and residence. Its scales follow its values.
#[derive(Clone, Debug)]
pub struct Segment {
    pub content: Content,
    pub span: Range<usize>,
    pub format: Format,
    pub place: Place,
}

impl Segment {
    /// Where the values of some of its elements lie.
    pub fn values(&self, span: &Range<usize>) -> Place {
        let offset_bytes = self.format.value_bytes(span.start - self.span.start);
        self.place.part(offset_bytes, self.format.value_bytes(span.len()))
    }

    /// Where their scales lie, if the format has any. The elements must start a block.
    pub fn scales(&self, span: &Range<usize>) -> Option<Place> {
        let skipped = span.start - self.span.start;
        assert!(skipped.is_multiple_of(self.format.block()?), "{span:?} starts within a block");
        let offset_bytes =
            self.format.value_bytes(self.span.len()) + self.format.scale_bytes(skipped);
        Some(self.place.part(offset_bytes, self.format.scale_bytes(span.len())))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Segments {
    list: Vec<Segment>,
    /// What the device's state arena holds before its first segment.
    header_bytes: usize,
}

impl Segments {
    pub fn after_header(header_bytes: usize) -> Self {
        Self { list: Vec::new(), header_bytes }
    }

    /// Adds a span, as part of the last segment if it carries that on.
    pub fn push(
        &mut self,
        content: Content,
        span: Range<usize>,
        format: Format,
        residence: Residence,
    ) {
        let carries_on = |last: &&mut Segment| {
            (last.content, last.format, last.place.residence) == (content, format, residence)
                && last.span.end == span.start
        };
        if let Some(last) = self.list.last_mut().filter(carries_on) {
            last.span.end = span.end;
            last.place.bytes = format.bytes(last.span.len());
        } else if !span.is_empty() {
            let arena = content.arena();
            let offset_bytes = self.arena_bytes(arena, residence).next_multiple_of(ALIGNMENT_BYTES);
            let place = Place { arena, residence, offset_bytes, bytes: format.bytes(span.len()) };
            self.list.push(Segment { content, span, format, place });
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.list.iter()
    }

    /// The segments that hold `content` for some of `span`, each with that part of it.
    pub fn within(
        &self,
        content: Content,
        span: &Range<usize>,
    ) -> impl Iterator<Item = (&Segment, Range<usize>)> {
        let own = self.iter().filter(move |segment| segment.content == content);
        own.map(|segment| (segment, overlap(span, &segment.span))).filter(|(_, x)| !x.is_empty())
    }

    /// The segment that holds `content` for all of `span`, if one does.
    pub fn find(&self, content: Content, span: &Range<usize>) -> Option<&Segment> {
        self.within(content, span).find(|(_, part)| part == span).map(|(segment, _)| segment)
    }

    /// `span`, cut wherever a segment of any content starts or ends.
    pub fn pieces(&self, span: &Range<usize>) -> Vec<Range<usize>> {
        let edges = self.iter().flat_map(|segment| [segment.span.start, segment.span.end]);
        let edges = edges.filter(|edge| span.contains(edge)).chain([span.start, span.end]);
        Vec::from_iter(BTreeSet::from_iter(edges)).windows(2).map(|x| x[0]..x[1]).collect()
    }

    /// How large one part of an arena must be.
    pub fn arena_bytes(&self, arena: Arena, residence: Residence) -> usize {
        let is_there = |x: &Place| (x.arena, x.residence) == (arena, residence);
        let has_header = (arena, residence) == (Arena::State, Residence::Device);
        let last = self.list.iter().map(|segment| segment.place).rfind(is_there);
        last.map_or(if has_header { self.header_bytes } else { 0 }, Place::end)
    }
}

/// The part of `span` that lies `within` another. If there is none, it is empty and still within.
pub fn overlap(span: &Range<usize>, within: &Range<usize>) -> Range<usize> {
    let [start, end] = [span.start, span.end].map(|at| at.clamp(within.start, within.end));
    start..end
}
