//! Values as `rkyv` bytes, for the token cache and for messages between processes.

use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;

/// What `rkyv` can write, and read back with validation.
pub trait Archivable: Sized {
    fn encode(&self) -> AlignedVec;

    /// `None` if the bytes are malformed. They must be aligned as those from [`Self::encode`] are.
    fn decode(bytes: &[u8]) -> Option<Self>;
}

impl<T> Archivable for T
where
    T: for<'a> rkyv::Serialize<HighSerializer<AlignedVec, ArenaHandle<'a>, rancor::Error>>,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, rancor::Error>>
        + rkyv::Deserialize<T, HighDeserializer<rancor::Error>>,
{
    fn encode(&self) -> AlignedVec {
        rkyv::to_bytes(self).expect("plain data has an archived form")
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        rkyv::from_bytes(bytes).ok()
    }
}
