//! The protocol of the stock rping, as an example of connecting by address.
//!
//! The client names a source, which the server reads, and then a sink, to which the server writes
//! the same bytes. The server answers each with a message when it has finished.

use std::net::{SocketAddr, SocketAddrV4};
use std::time::Duration;

use mthca::{
    Buffer, BufferPool, Completion, CompletionKind, CompletionQueue, Connection, Listener,
    QueuePair, Rc, ReceiveQueue, RemoteAddress, SendQueue, WorkError, access,
};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::host::{Connected, Host, disconnect, wait_closed};
use crate::{Result, interrupt};

pub struct Tally {
    pub peer: SocketAddr,
    pub pings: u64,
    pub bytes: u64,
}

/// Every message. The server's are zeros.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Notice {
    address: U64,
    key: U32,
    len: U32,
}

struct Link {
    tx: SendQueue<Rc>,
    rx: ReceiveQueue<Rc>,
    connection: Connection,
    cq: CompletionQueue,
    notices: BufferPool,
    timeout: Duration,
}

impl Host {
    pub fn ping(&self, server: SocketAddrV4, count: u64, size: usize) -> Result<Tally> {
        let mut source = self.pd.region(size, access::Read)?;
        let sink = self.pd.region(size, access::Write)?;
        let mut link =
            self.link(|qp| self.finish(qp.start_connecting(server, &self.connect_options())?))?;
        let mut echo = vec![0; size];
        for ping in 0..count {
            source.write_at(0, &text_of(ping, size))?;
            for place in [source.remote(), sink.remote()] {
                link.send(&Notice::new(place, size))?;
                link.receive()?.ok_or(format!("the server left after {ping} pings"))?;
            }
            sink.read_at(0, &mut echo)?;
            if echo != source.as_slice() {
                return Err(format!("ping {ping} came back changed").into());
            }
        }
        disconnect((link.tx, link.rx), link.connection)?;
        Ok(Tally { peer: server.into(), pings: count, bytes: count * size as u64 })
    }

    /// Serves one client until it disconnects.
    pub fn serve(&self, mut listener: Listener<Rc>, largest: usize) -> Result<Tally> {
        let request = interrupt::wait(self.timeout, |nap| listener.wait(nap))?;
        let request = request.ok_or(format!("no client came in {:?}", self.timeout))?;
        let peer = request.peer_address().ok_or("the client has no IP address")?;
        let mut link =
            self.link(|qp| self.finish(request.start_accepting(qp, &self.connect_options())?))?;
        drop(listener);

        let (mut text, mut tally) = (self.pd.buffer(largest)?, Tally { peer, pings: 0, bytes: 0 });
        while let Some(source) = link.receive()? {
            text.set_len(source.len.get() as usize)?;
            link.tx.read(text, source.place(), 0)?;
            text = link.finish(CompletionKind::Read)?;
            link.send(&Notice::default())?;

            let sink = link.receive()?.ok_or("the client left in the middle of a ping")?;
            link.tx.write(text, sink.place(), 0)?;
            text = link.finish(CompletionKind::Write)?;
            link.send(&Notice::default())?;
            tally.pings += 1;
            tally.bytes += text.len() as u64;
        }
        Ok(tally)
    }

    fn link(&self, connect: impl FnOnce(QueuePair<Rc>) -> Connected) -> Result<Link> {
        let cq = self.device.completion_queue(128)?;
        let mut qp = self.pd.rc_queue_pair(&self.port, &cq).build()?;
        let mut notices = self.pd.buffer_pool(2, size_of::<Notice>())?;
        // The client may speak as soon as it is connected.
        qp.receive_queue().post(notices.take()?, 0)?;
        let (tx, rx, connection) = connect(qp)?;
        Ok(Link { tx, rx, connection, cq, notices, timeout: self.timeout })
    }
}

impl Link {
    fn send(&mut self, notice: &Notice) -> Result<()> {
        Ok(self.tx.send_inline(notice.as_bytes(), 0)?)
    }

    /// `None` once the peer has disconnected.
    fn receive(&mut self) -> Result<Option<Notice>> {
        let done = self.next(CompletionKind::Receive)?;
        if done.result == Err(WorkError::Flushed)
            && wait_closed(&mut self.connection, self.timeout)?
        {
            return Ok(None);
        }
        done.result?;
        self.rx.post(self.notices.take()?, 0)?;
        let notice = done.into_buffer().and_then(|bytes| Notice::read_from_bytes(&bytes).ok());
        Ok(Some(notice.ok_or("the peer does not speak rping")?))
    }

    /// Waits for a read or a write.
    fn finish(&mut self, kind: CompletionKind) -> Result<Buffer> {
        let done = self.next(kind)?;
        done.result?;
        Ok(done.into_buffer().ok_or("a request came back without its buffer")?)
    }

    /// Passes over our own sends.
    fn next(&mut self, kind: CompletionKind) -> Result<Completion> {
        loop {
            let done = interrupt::wait(self.timeout, |nap| self.cq.wait(nap))?;
            let done = done.ok_or_else(|| format!("the peer was silent for {:?}", self.timeout))?;
            match (done.kind, done.result) {
                (found, _) if found == kind => return Ok(done),
                // The peer may disconnect before it has acknowledged our last send.
                (_, Err(WorkError::Flushed)) | (CompletionKind::Send, Ok(())) => {}
                (_, Err(error)) => return Err(error.into()),
                (_, Ok(())) => return Err("the peer spoke out of turn".into()),
            }
        }
    }
}

impl Notice {
    fn new(RemoteAddress { address, key }: RemoteAddress, len: usize) -> Self {
        Self { address: address.into(), key: key.into(), len: (len as u32).into() }
    }

    fn place(&self) -> RemoteAddress {
        RemoteAddress { address: self.address.get(), key: self.key.get() }
    }
}

/// A C string of `size` bytes, as the stock server sends back only that much.
fn text_of(ping: u64, size: usize) -> Vec<u8> {
    let letters = (b'A'..=b'z').cycle().skip((ping % 58) as usize);
    format!("rdma-ping-{ping}: ").bytes().chain(letters).take(size - 1).chain([0]).collect()
}
