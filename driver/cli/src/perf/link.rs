//! One end of a connection: posting the plan's requests, and counting what has ended.

use mthca::{
    BufferPool, CompletionKind, CompletionQueue, ConnectOptions, Connecting, Connection, Inline,
    MemoryRegion, Payload, QueuePair, Rc, ReceiveQueue, RemoteAddress, Request, SendBatch,
    SendQueue, WorkError, access, op::Operation as Verb,
};
use zerocopy::IntoBytes;

use super::plan::{Greeting, Operation, Plan};
use crate::Result;
use crate::host::{Host, disconnect};

/// The longest message of a latency test that goes in its WQE. perftest's is the same.
const INLINE_LEN: u32 = 220;

/// What an end has before it is connected.
struct Memory {
    cq: CompletionQueue,
    pool: BufferPool,
    /// What the peer writes, reads and adds to.
    region: MemoryRegion<access::Atomic>,
}

pub struct Opening {
    connecting: Connecting<Rc>,
    memory: Memory,
    plan: Plan,
}

pub struct Link {
    tx: SendQueue<Rc>,
    rx: ReceiveQueue<Rc>,
    pub connection: Connection,
    memory: Memory,
    peer: RemoteAddress,
    pub plan: Plan,
    window: u64,
    pub posted: u64,
    pub completed: u64,
    /// The peer's sends, and its writes if they are echoed.
    pub arrived: u64,
    /// The connection has ended, and the card has given a request back.
    pub flushed: bool,
}

impl Opening {
    /// `start` connects or accepts.
    pub fn new(
        host: &Host,
        plan: Plan,
        start: impl FnOnce(QueuePair<Rc>, &ConnectOptions) -> mthca::Result<Connecting<Rc>>,
    ) -> Result<Self> {
        let (size, window) = (plan.size.get(), plan.window());
        // The second window covers the time that it takes to post a receive again.
        let receives = if plan.operation == Operation::Send { 2 * window } else { 0 };
        let cq = host.device.completion_queue(2 * (window + receives).next_power_of_two())?;
        let mut pool = host.pd.buffer_pool((window + receives) as usize, size as usize)?;
        let region = host.pd.region(size as usize, access::Atomic)?;
        let mut qp = (host.pd.rc_queue_pair(&host.port, &cq))
            .send_depth(window)
            .receive_depth(receives)
            .inline_len(if plan.goes_inline() { size } else { 0 })
            .build()?;
        for _ in 0..receives {
            qp.receive_queue().post(pool.take()?, 0)?;
        }
        let greeting = Greeting::new(plan, region.remote());
        let options = host.connect_options().private_data(greeting.as_bytes());
        Ok(Self { connecting: start(qp, &options)?, memory: Memory { cq, pool, region }, plan })
    }

    /// A server has heard the `peer`'s region already.
    pub fn finish(self, host: &Host, peer: Option<RemoteAddress>) -> Result<Link> {
        let Self { connecting, memory, plan } = self;
        let (tx, rx, connection) = host.finish(connecting)?;
        let peer = match peer {
            Some(peer) => peer,
            None => Greeting::parse(connection.private_data())?.region(),
        };
        let (window, posted, completed, arrived, flushed) = (plan.window().into(), 0, 0, 0, false);
        Ok(Link {
            tx,
            rx,
            connection,
            memory,
            peer,
            plan,
            window,
            posted,
            completed,
            arrived,
            flushed,
        })
    }
}

impl Plan {
    fn goes_inline(&self) -> bool {
        self.is_echoed() && self.size.get() <= INLINE_LEN
    }
}

impl Link {
    /// How many more requests may be posted now.
    pub fn room(&self) -> u64 {
        self.window - (self.posted - self.completed)
    }

    /// Posts `count` requests with one doorbell. Only the last is signalled.
    pub fn post(&mut self, count: u64) -> Result<()> {
        let (plan, peer, first) = (self.plan, self.peer, self.posted);
        self.posted += count;
        self.tx.batch(|batch| {
            for n in first..first + count {
                let (mut buffer, last) = (self.memory.pool.take()?, n + 1 == first + count);
                if let Some(end) = buffer.last_mut().filter(|_| plan.is_echoed()) {
                    *end = marker(n);
                }
                match (plan.operation, plan.goes_inline()) {
                    (Operation::Send, true) => add(batch, Request::send(Inline(&buffer), n), last),
                    (Operation::Send, false) => add(batch, Request::send(buffer, n), last),
                    (Operation::Write, true) => {
                        add(batch, Request::write(Inline(&buffer), peer, n), last)
                    }
                    (Operation::Write, false) => add(batch, Request::write(buffer, peer, n), last),
                    (Operation::Read, _) => add(batch, Request::read(buffer, peer, n), last),
                    (Operation::Atomic, _) => {
                        add(batch, Request::fetch_add(buffer, peer, 1, n), last)
                    }
                }?;
            }
            Ok(())
        })
    }

    /// Posts a write of no bytes, which fails if the peer has gone.
    pub fn probe(&mut self) -> Result<()> {
        self.posted += 1;
        self.tx.batch(|batch| add(batch, Request::write(Inline(&[]), self.peer, 0), true))
    }

    /// Counts all that has ended or arrived, and posts the receives again.
    pub fn poll(&mut self) -> Result<()> {
        let (Memory { cq, region, .. }, size) = (&mut self.memory, self.plan.size.get());
        self.rx.batch(|receives| -> Result<()> {
            while let Some(done) = cq.poll()? {
                match (done.result, done.kind) {
                    (Err(WorkError::Flushed), _) => self.flushed = true,
                    (Err(error), kind) => return Err(format!("a {kind:?} failed: {error}").into()),
                    (Ok(()), CompletionKind::Receive) if done.len != size => {
                        return Err(format!("a message has {} bytes, not {size}", done.len).into());
                    }
                    (Ok(()), CompletionKind::Receive) => {
                        self.arrived += 1;
                        receives.post(done.into_buffer().ok_or("a receive lost its buffer")?, 0)?;
                    }
                    (Ok(()), _) if done.previous_value().is_some_and(|sum| sum != done.tag) => {
                        return Err(format!("atomic {} found a wrong sum", done.tag).into());
                    }
                    (Ok(()), _) => self.completed += 1,
                }
            }
            Ok(())
        })?;
        if self.plan.operation == Operation::Write && self.plan.is_echoed() {
            let mut end = [0];
            region.read_at(size as usize - 1, &mut end)?;
            self.arrived += u64::from(end == [marker(self.arrived)]);
        }
        Ok(())
    }

    pub fn disconnect(self) -> Result<()> {
        disconnect((self.tx, self.rx), self.connection)
    }

    /// A server's whole job, without waiting.
    pub fn serve(&mut self) -> Result<()> {
        self.poll()?;
        if self.plan.is_echoed() && self.posted < self.arrived && self.room() > 0 {
            self.post(1)?;
        }
        Ok(())
    }
}

fn add<O: Verb<Rc>, P: Payload>(
    batch: &mut SendBatch<'_, Rc>,
    request: Request<O, P>,
    signaled: bool,
) -> Result<()> {
    let request = if signaled { request } else { request.unsignaled() };
    Ok(batch.post(request).map_err(|refused| refused.error)?)
}

/// The last byte of message `n`, by which a write is seen to have arrived. Memory starts as zeros.
fn marker(n: u64) -> u8 {
    (n % 255) as u8 + 1
}
