//! Setting a channel up, and opening it.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use mthca_abi::wire::channel::{GREETING_MAGIC, GREETING_VERSION, Greeting, SPARE_RECEIVES};
use zerocopy::{FromBytes, IntoBytes};

use super::Channel;
use super::credits::Credits;
use super::incoming::Incoming;
use super::job::Cutter;
use super::link::Link;
use super::outgoing::Outgoing;
use crate::error::{Error, Result, within};
use crate::fabric::{Connecting, Connection, ToAddress};
use crate::verbs::{
    BufferPool, CompletionQueue, ConnectOptions, Port, ProtectionDomain, QueuePair, Rc,
    ReceiveQueue, SendQueue,
};

const BOUNCE_BUFFERS: usize = 8;

/// Sets up one end of a [`Channel`]. The two ends need not agree on anything here.
///
/// With the defaults a channel takes about 130 KiB of pinned memory, a queue pair, a completion
/// queue and three keys.
#[derive(Clone, Debug)]
#[must_use]
pub struct ChannelBuilder {
    queue_depth: u32,
    segments: u32,
    inline_len: u32,
    piece_len: u32,
    detached_limit: usize,
    receives: u16,
    receive_len: u32,
    message_len: u32,
    pub(super) pkey_index: u16,
    options: ConnectOptions,
    pub(super) port: Port,
    domain: ProtectionDomain,
}

/// A channel that is being connected. The service thread does the work: [`wait`](Self::wait) for the
/// result, or `.await` it. Dropping this withdraws it.
#[must_use]
pub struct Opening {
    connecting: Connecting<Rc>,
    /// `None` once the result has been taken.
    parts: Option<Parts>,
}

/// What a channel has apart from its connection.
struct Parts {
    cq: CompletionQueue,
    bounce: BufferPool,
    settings: ChannelBuilder,
}

impl ProtectionDomain {
    /// Begins a channel on `port`. Its transfers use this domain's buffers, and its peer can reach
    /// this domain's exposed memory.
    pub fn channel(&self, port: &Port) -> ChannelBuilder {
        ChannelBuilder {
            queue_depth: 64,
            segments: 8,
            inline_len: 220,
            piece_len: port.context.hca.limits.message_len,
            detached_limit: 1024,
            receives: 14,
            receive_len: 4096,
            message_len: 1 << 20,
            pkey_index: 0,
            options: ConnectOptions::default(),
            port: port.clone(),
            domain: self.clone(),
        }
    }
}

impl ChannelBuilder {
    /// At least this many requests are with the card at once. The default is 64.
    pub fn queue_depth(self, requests: u32) -> Self {
        Self { queue_depth: requests, ..self }
    }

    /// One request takes at least this many buffers. The default is 8.
    pub fn segments(self, buffers: u32) -> Self {
        Self { segments: buffers, ..self }
    }

    /// Sends and writes of up to at least this many bytes go inline. The default is 220.
    pub fn inline_len(self, bytes: u32) -> Self {
        Self { inline_len: bytes, ..self }
    }

    /// One request reads or writes at most this many bytes. The default is the card's 2 GiB.
    pub fn piece_len(self, bytes: u32) -> Self {
        Self { piece_len: bytes, ..self }
    }

    /// While this many [detached](super::Transfer::detach) transfers have not been collected, any
    /// more are refused as [`TooManyDetached`](super::TransferError::TooManyDetached). The default is 1024.
    pub fn detached_limit(self, transfers: usize) -> Self {
        Self { detached_limit: transfers, ..self }
    }

    /// The peer may send `count` parts of up to `len` bytes beyond the message that is next to be
    /// received. A message is one part or more. The default is 14 of 4096.
    pub fn receive_window(self, count: u16, len: u32) -> Self {
        Self { receives: count, receive_len: len, ..self }
    }

    /// The longest message that the peer may send. The default is 1 MiB.
    pub fn message_len(self, bytes: u32) -> Self {
        Self { message_len: bytes, ..self }
    }

    /// As [`QueuePairBuilder::pkey_index`](crate::QueuePairBuilder::pkey_index), for connecting. A
    /// listener takes the partition of each request.
    pub fn pkey_index(self, pkey_index: u16) -> Self {
        Self { pkey_index, ..self }
    }

    /// The connection's options. The channel needs the private data for itself.
    pub fn connect_options(self, options: ConnectOptions) -> Self {
        Self { options, ..self }
    }

    /// Begins to connect to a [`ChannelListener`](super::ChannelListener), and returns at once.
    ///
    /// # Errors
    /// [`Error::Invalid`] or [`Error::OverLimit`] for a setting out of range, and those of
    /// [`QueuePairBuilder::build`](crate::QueuePairBuilder::build) and
    /// [`QueuePair::start_connecting`].
    pub fn start_connecting(&self, address: impl ToAddress) -> Result<Opening> {
        self.open(|qp, options| qp.start_connecting(address, options))
    }

    pub(super) fn open(
        &self,
        start: impl FnOnce(QueuePair<Rc>, &ConnectOptions) -> Result<Connecting<Rc>>,
    ) -> Result<Opening> {
        let (mut qp, mut parts) = self.build()?;
        for _ in 0..self.receive_depth() {
            qp.receive_queue().post(parts.bounce.take()?, 0)?;
        }
        let greeting = Greeting {
            magic: GREETING_MAGIC,
            version: GREETING_VERSION,
            credits: self.receives.into(),
            part_len: self.receive_len.into(),
            message_len: self.message_len.into(),
        };
        let connecting = start(qp, &self.options.clone().private_data(greeting.as_bytes()))?;
        Ok(Opening { connecting, parts: Some(parts) })
    }

    /// Also a listener's way to find a bad setting before any peer does.
    pub(super) fn check(&self) -> Result<()> {
        self.build()?.0.terms(&self.options).map(drop)
    }

    fn build(&self) -> Result<(QueuePair<Rc>, Parts)> {
        let sizes = [self.queue_depth, self.piece_len, self.receives.into(), self.receive_len];
        if sizes.contains(&0) || self.detached_limit == 0 {
            return Err(Error::Invalid(
                "a channel's depth, piece, detached limit or receive window of 0",
            ));
        }
        if !self.options.private_data.is_empty() {
            return Err(Error::Invalid("private data for a channel"));
        }
        let limits = &self.port.context.hca.limits;
        within("a piece length", self.piece_len, limits.message_len)?;
        let depths = [self.queue_depth, self.receive_depth()].map(|depth| {
            within("a queue depth", depth, limits.queue_depth).map(u32::next_power_of_two)
        });
        let room = depths.into_iter().sum::<Result<u32>>()?;
        let cq = CompletionQueue::new(&self.port.context, room)?;
        let qp = (self.domain.rc_queue_pair(&self.port, &cq))
            .send_depth(self.queue_depth)
            .receive_depth(self.receive_depth())
            .send_segments(self.segments)
            .inline_len(self.inline_len)
            .pkey_index(self.pkey_index)
            .build()?;
        // The receives keep their share of the pool for good.
        let buffers = self.receive_depth() as usize + BOUNCE_BUFFERS;
        let bounce = self.domain.buffer_pool(buffers, self.receive_len as usize)?;
        Ok((qp, Parts { cq, bounce, settings: self.clone() }))
    }

    fn receive_depth(&self) -> u32 {
        u32::from(self.receives) + u32::from(SPARE_RECEIVES)
    }
}

pub(super) fn read_greeting(private_data: &[u8]) -> Result<Greeting> {
    let greeting = Greeting::read_from_prefix(private_data).ok().map(|(greeting, _)| greeting);
    let is_ours = |found: &Greeting| {
        (found.magic, found.version) == (GREETING_MAGIC, GREETING_VERSION)
            && found.credits != 0
            && found.part_len != 0
    };
    greeting.filter(is_ours).ok_or(Error::BadPeer("greeting for a channel"))
}

impl Parts {
    fn into_channel(
        self,
        (tx, rx, connection): (SendQueue<Rc>, ReceiveQueue<Rc>, Connection),
    ) -> Result<Channel> {
        let (Self { cq, bounce, settings }, capacity) = (self, tx.capacity());
        let peer = read_greeting(connection.private_data())?;
        let cutter = Cutter {
            inline_len: capacity.inline_len as usize,
            segment_count: capacity.send_segments as usize,
            piece_len: settings.piece_len as usize,
            part_len: peer.part_len.get().min(settings.port.context.hca.limits.message_len)
                as usize,
            bounce,
            segments: Vec::new(),
            gathered: Vec::new(),
        };
        Ok(Channel {
            capacity,
            detached_limit: settings.detached_limit,
            message_len: peer.message_len.get(),
            can_read: connection.read_depth() > 0,
            link: Link {
                halves: Ok((tx, rx)),
                cq,
                connection,
                credits: Credits::new(settings.receives, peer.credits.get()),
                outgoing: Outgoing::new(capacity.send_depth, cutter),
                incoming: Incoming::new(settings.receives, settings.message_len),
                has_gap: false,
            },
            domain: settings.domain,
            port: settings.port,
        })
    }
}

impl Opening {
    /// Sleeps until the channel is open or has failed to, which is within its
    /// [timeout](ConnectOptions::timeout).
    ///
    /// # Errors
    /// Those of [`Connecting::wait`], and [`Error::BadPeer`] if the other end is not a channel.
    pub fn wait(self) -> Result<Channel> {
        let connected = self.connecting.wait()?;
        self.parts.expect("they go only with the connection").into_channel(connected)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.connecting.is_finished()
    }
}

impl Future for Opening {
    type Output = Result<Channel>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Channel>> {
        let connected = ready!(Pin::new(&mut self.connecting).poll(context))?;
        Poll::Ready(self.parts.take().expect("a connection comes once").into_channel(connected))
    }
}

impl fmt::Debug for Opening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Opening").finish_non_exhaustive()
    }
}
