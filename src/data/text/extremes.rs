//! The least and the greatest of some token ids, which are checked against the model's vocabulary.

#[derive(Clone, Copy, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct IdExtremes {
    pub least: FirstUse,
    pub greatest: FirstUse,
}

/// A token id, and where it first occurs.
#[derive(Clone, Copy, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct FirstUse {
    pub id: u32,
    /// The index of a token in a shard, or of a row in a packing or a dataset.
    pub at: u64,
}

impl IdExtremes {
    /// The extremes of a single token.
    pub fn single(id: u32, at: u64) -> Self {
        let only = FirstUse { id, at };
        Self { least: only, greatest: only }
    }

    /// The extremes of `tokens`, by position. `None` if there are no tokens.
    pub fn of<T>(tokens: &[T], id_of: impl Fn(&T) -> u32) -> Option<Self> {
        let ids = || tokens.iter().map(&id_of);
        let first_use = |id: u32| Some(FirstUse { id, at: ids().position(|x| x == id)? as u64 });
        let (least, greatest) = ids().fold((u32::MAX, 0), |(a, b), id| (a.min(id), b.max(id)));
        Some(Self { least: first_use(least)?, greatest: first_use(greatest)? })
    }

    /// The extremes of these tokens and some `later` ones together. The earlier token wins a tie.
    pub fn merge(self, later: Self) -> Self {
        Self {
            least: if later.least.id < self.least.id { later.least } else { self.least },
            greatest: if later.greatest.id > self.greatest.id {
                later.greatest
            } else {
                self.greatest
            },
        }
    }

    /// The same ids, with their indices converted.
    pub fn map_at(self, convert: impl Fn(u64) -> u64) -> Self {
        let moved = |first: FirstUse| FirstUse { at: convert(first.at), ..first };
        Self { least: moved(self.least), greatest: moved(self.greatest) }
    }
}
