//! Carries transfer buffers between processes. A stage has the same end of such a link as of any other, but
//! behind it is a remote link: a thread that serves all the links of one lane.
//!
//! Both sides have a link's full set of transfer buffers. One that the sender has filled stays on its
//! remote link's shelf until the receiver has emptied its twin, so there is always room for what
//! arrives, and no link holds up another.
//!
//! ```text
//! stage ─► remote link ── label, and bytes by TCP or NCCL ──► remote link ─► stage
//!       ◄─         ◄────────────── label ──────────────           ◄─
//! ```

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::{io, net};

use crossbeam::channel::{Receiver, Sender, bounded};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::local::LinkMessage;
use crate::cluster::frame;
use crate::device::TransferBuffer;
use crate::device::cuda::NcclChannel;

const LABEL_LIMIT_BYTES: usize = 256;

/// It goes ahead of a transfer buffer, and comes back when there is room for the next.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Label {
    /// Among those of the lane.
    link: usize,
    tag: (u64, usize),
    bytes: usize,
}

pub struct RemoteLink {
    side: Side,
    /// The transfer buffers that the stage gives up, each after the number of its link.
    given: UnboundedReceiver<(usize, LinkMessage)>,
    give: UnboundedSender<(usize, LinkMessage)>,
}

/// What both directions of a lane's end share.
struct Side {
    sends: bool,
    /// Without one, the bytes follow their label.
    wire: Option<Arc<NcclChannel>>,
    /// By link.
    shelves: Vec<Shelf>,
}

struct Shelf {
    /// The transfer buffers that the stage has given up.
    transfer_buffers: RefCell<VecDeque<LinkMessage>>,
    transfer_buffer_bytes: usize,
    to_stage: Sender<LinkMessage>,
}

impl RemoteLink {
    pub fn new(sends: bool, wire: Option<Arc<NcclChannel>>) -> Self {
        let (give, given) = unbounded_channel();
        Self { side: Side { sends, wire, shelves: Vec::new() }, given, give }
    }

    /// Adds a link that has these transfer buffers. Its stage takes from the first result, and gives to the second.
    pub fn take_on(
        &mut self,
        transfer_buffers: Vec<TransferBuffer>,
        transfer_buffer_bytes: usize,
    ) -> (Receiver<LinkMessage>, impl Fn(LinkMessage) -> bool + use<>) {
        let ((to_stage, take), mut shelved) = (bounded(transfer_buffers.len()), VecDeque::new());
        for message in transfer_buffers.into_iter().map(LinkMessage::from) {
            match self.side.sends {
                true => to_stage.try_send(message).expect("the channel has room"),
                false => shelved.push_back(message),
            }
        }
        let (link, give) = (self.side.shelves.len(), self.give.clone());
        self.side.shelves.push(Shelf {
            transfer_buffers: shelved.into(),
            transfer_buffer_bytes,
            to_stage,
        });
        (take, move |message| give.send((link, message)).is_ok())
    }

    /// Until the lane breaks. It outlasts its stage, since the far side would take its going for that.
    pub fn serve(self, stream: net::TcpStream) -> io::Error {
        let Self { side, given, give: _keeps_it_open } = self;
        let both_ways = async {
            let mut stream = TcpStream::from_std(stream)?;
            let (from, to) = stream.split();
            let (mut outgoing, mut incoming) =
                (pin!(side.outgoing(given, to)), pin!(side.incoming(from)));
            poll_fn(|context| match outgoing.as_mut().poll(context) {
                Poll::Pending => incoming.as_mut().poll(context),
                failed => failed,
            })
            .await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
        let Err(error) = runtime.and_then(|runtime| runtime.block_on(both_ways));
        error
    }
}

impl Side {
    /// From the stage to the shelf, with word to the far side.
    async fn outgoing(
        &self,
        mut given: UnboundedReceiver<(usize, LinkMessage)>,
        mut to: WriteHalf<'_>,
    ) -> io::Result<Infallible> {
        loop {
            let (link, mut message) = given.recv().await.expect("the courier keeps it open");
            let LinkMessage { tag, bytes, ref mut transfer_buffer } = message;
            if let Some(wire) = self.wire.as_ref().filter(|_| self.sends) {
                wire.start_transfer(transfer_buffer, bytes).map_err(io::Error::other)?;
            }
            frame::write(&mut to, &Label { link, tag, bytes }).await?;
            if self.sends && self.wire.is_none() {
                to.write_all(&transfer_buffer.host_bytes().map_err(io::Error::other)?[..bytes])
                    .await?;
            }
            self.shelves[link].transfer_buffers.borrow_mut().push_back(message);
        }
    }

    /// From the shelf to the stage, on word from the far side.
    async fn incoming(&self, mut from: ReadHalf<'_>) -> io::Result<Infallible> {
        loop {
            let Label { link, tag, bytes } = frame::read(&mut from, LABEL_LIMIT_BYTES).await?;
            let shelf = self.shelves.get(link).filter(|shelf| bytes <= shelf.transfer_buffer_bytes);
            let taken = shelf.and_then(|x| Some((x, x.transfer_buffers.borrow_mut().pop_front()?)));
            let (shelf, LinkMessage { mut transfer_buffer, .. }) =
                taken.ok_or_else(frame::malformed)?;
            match &self.wire {
                _ if self.sends => {}
                Some(wire) => {
                    wire.start_transfer(&mut transfer_buffer, bytes).map_err(io::Error::other)?
                }
                None => {
                    let room = transfer_buffer.host_bytes().map_err(io::Error::other)?;
                    from.read_exact(&mut room[..bytes]).await?;
                }
            }
            _ = shelf.to_stage.try_send(LinkMessage { tag, bytes, transfer_buffer });
        }
    }
}
