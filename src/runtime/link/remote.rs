//! Links between processes, over TCP. A stage has the same end of such a link as of any other, but behind it
//! is a thread that serves all the links of one data connection.
//!
//! Both sides have a link's full set of transfer buffers. One that the sender has filled is held back
//! until the receiver has emptied its counterpart, so there is always room for what arrives, and no
//! link holds up another.
//!
//! ```text
//! stage ─► remote link ── label and bytes ──► remote link ─► stage
//!       ◄─         ◄─────── label ───────           ◄─
//! ```

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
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

const LABEL_LIMIT_BYTES: usize = 256;

/// It goes ahead of a transfer buffer, and comes back when there is room for the next.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Label {
    /// Its number among the connection's links.
    link: usize,
    tag: (u64, usize),
    bytes: usize,
}

pub struct RemoteLink {
    end: ConnectionEnd,
    /// The transfer buffers that the stage gives up, each after the number of its link.
    given: UnboundedReceiver<(usize, LinkMessage)>,
    give: UnboundedSender<(usize, LinkMessage)>,
}

/// What both directions of a connection's end share.
struct ConnectionEnd {
    sends: bool,
    /// By link.
    pools: Vec<BufferPool>,
}

struct BufferPool {
    /// The transfer buffers that the stage has given up.
    transfer_buffers: RefCell<VecDeque<LinkMessage>>,
    transfer_buffer_bytes: usize,
    to_stage: Sender<LinkMessage>,
}

impl RemoteLink {
    pub fn new(sends: bool) -> Self {
        let (give, given) = unbounded_channel();
        Self { end: ConnectionEnd { sends, pools: Vec::new() }, given, give }
    }

    /// Adds a link that has these transfer buffers. Its stage takes from the first result, and gives to the second.
    pub fn add_link(
        &mut self,
        transfer_buffers: Vec<TransferBuffer>,
        transfer_buffer_bytes: usize,
    ) -> (Receiver<LinkMessage>, impl Fn(LinkMessage) -> bool + use<>) {
        let ((to_stage, take), mut held) = (bounded(transfer_buffers.len()), VecDeque::new());
        for message in transfer_buffers.into_iter().map(LinkMessage::from) {
            match self.end.sends {
                true => to_stage.try_send(message).expect("the channel has room"),
                false => held.push_back(message),
            }
        }
        let (link, give) = (self.end.pools.len(), self.give.clone());
        self.end.pools.push(BufferPool {
            transfer_buffers: held.into(),
            transfer_buffer_bytes,
            to_stage,
        });
        (take, move |message| give.send((link, message)).is_ok())
    }

    /// Runs until the connection breaks. It outlives its stage, or the far side would see a break.
    pub fn serve(self, stream: net::TcpStream) -> io::Error {
        let Self { end, given, give: _keeps_it_open } = self;
        let both_ways = async {
            let mut stream = TcpStream::from_std(stream)?;
            let (from, to) = stream.split();
            let (mut outgoing, mut incoming) =
                (pin!(end.outgoing(given, to)), pin!(end.incoming(from)));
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

impl ConnectionEnd {
    /// Holds each buffer that the stage gives up, and tells the far side.
    async fn outgoing(
        &self,
        mut given: UnboundedReceiver<(usize, LinkMessage)>,
        mut to: WriteHalf<'_>,
    ) -> io::Result<Infallible> {
        loop {
            let (link, mut message) = given.recv().await.expect("`serve` keeps it open");
            let LinkMessage { tag, bytes, ref mut transfer_buffer } = message;
            frame::write(&mut to, &Label { link, tag, bytes }).await?;
            if self.sends {
                to.write_all(&transfer_buffer.host_bytes().map_err(io::Error::other)?[..bytes])
                    .await?;
            }
            self.pools[link].transfer_buffers.borrow_mut().push_back(message);
        }
    }

    /// Gives a held buffer to the stage whenever the far side sends a label.
    async fn incoming(&self, mut from: ReadHalf<'_>) -> io::Result<Infallible> {
        loop {
            let Label { link, tag, bytes } = frame::read(&mut from, LABEL_LIMIT_BYTES).await?;
            let pool = self.pools.get(link).filter(|pool| bytes <= pool.transfer_buffer_bytes);
            let taken = pool.and_then(|x| Some((x, x.transfer_buffers.borrow_mut().pop_front()?)));
            let (pool, LinkMessage { mut transfer_buffer, .. }) =
                taken.ok_or_else(frame::malformed)?;
            if !self.sends {
                let room = transfer_buffer.host_bytes().map_err(io::Error::other)?;
                from.read_exact(&mut room[..bytes]).await?;
            }
            _ = pool.to_stage.try_send(LinkMessage { tag, bytes, transfer_buffer });
        }
    }
}
