//! The queue of one type's messages from other processes.

use crossbeam::channel::{Receiver, RecvError};

use super::control_plane::RawMessage;
use super::error::{ClusterError, Result};
use crate::archive::Archivable;

/// The messages of type `M` that have arrived. Select on `messages`, then call [`Self::decode`].
pub struct Inbox<M> {
    pub messages: Receiver<RawMessage>,
    decode: fn(&[u8]) -> Option<M>,
}

impl<M> Inbox<M> {
    pub(super) fn new(messages: Receiver<RawMessage>) -> Self
    where
        M: Archivable,
    {
        Self { messages, decode: M::decode }
    }

    /// The sender's rank and the message, from what a receive on `messages` returned.
    pub fn decode(
        &self,
        received: std::result::Result<RawMessage, RecvError>,
    ) -> Result<(usize, M)> {
        let RawMessage { rank, bytes } =
            received.expect("the control plane keeps every inbox open");
        Ok((rank, (self.decode)(&bytes).ok_or(ClusterError::Malformed(rank))?))
    }
}
