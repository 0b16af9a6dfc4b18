//! Opens a failed card again while handles of every kind remain from before the failure.

use std::io::Read;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use mthca::transfer::{Channel, SharedCompletionQueue, Stream, TransferError};
use mthca::{
    Buffer, BufferPool, Device, Error, Event, EventStream, Listener, MemoryRegion, PollError,
    PostError, Rc, SharedReceiveQueue, WorkError, access,
};

use crate::{Cards, End, TIMEOUT, pass_a_message, port};

/// Handles of every kind, all made from card `a`.
pub struct Leftovers {
    pub device: Device,
    pub events: EventStream,
    pub end: End,
    pool: BufferPool,
    buffer: Option<Buffer>,
    region: MemoryRegion<access::Write>,
    srq: SharedReceiveQueue<Rc>,
    shared_cq: SharedCompletionQueue,
    listener: Listener<Rc>,
    channel: Channel,
    stream: Stream,
    /// The other ends, which keep the connections up until the failure.
    peers: (End, Channel, Stream),
}

impl Leftovers {
    pub fn new(cards: &Cards) -> Self {
        let (mut end, mut peer) = cards.connect();
        pass_a_message(&mut end, &mut peer);
        let (channels, streams) = (cards.channels(|it| it), cards.streams(|it| it));
        let mut srq = end.pd.rc_shared_receive_queue(4, 1).unwrap();
        srq.post(end.buffer(b"shared"), 1).unwrap();
        Self {
            device: cards.a.clone(),
            events: cards.a.events().unwrap(),
            pool: end.pd.buffer_pool(1, 8).unwrap(),
            buffer: Some(end.buffer(b"leftover")),
            region: end.pd.region(64, access::Write).unwrap(),
            srq,
            shared_cq: cards.a.shared_completion_queue(128).unwrap(),
            listener: end.port.listen(1).unwrap(),
            channel: channels.0.channel,
            stream: streams.0.stream,
            end,
            peers: (peer, channels.1.channel, streams.1.stream),
        }
    }

    /// Drops every handle of card `a`, and returns the other ends.
    pub fn into_peers(self) -> impl Sized {
        self.peers
    }

    pub fn wait_for_the_failure(&mut self) {
        let mut coming = std::iter::from_fn(|| self.events.wait(TIMEOUT));
        assert!(coming.any(|event| matches!(event, Event::DeviceFailed(_))));
    }

    /// Posts a send and a receive on the dead queue pair, which rings its doorbells. Both requests
    /// must come back cancelled.
    pub fn post_and_poll(&mut self) {
        self.end.rx.post(self.pool.take().unwrap(), 1).unwrap();
        self.end.tx.send_inline(b"ghost", 2).unwrap();
        let mut results = Vec::new();
        let last = self.end.cq.poll_each(9, |done| results.push(done.result));
        assert_eq!(last, Err(PollError::DeviceFailed));
        assert_eq!(results, [Err(WorkError::Cancelled); 2]);
    }

    /// Checks that each handle reports the failure.
    pub fn assert_dead(&mut self) {
        self.post_and_poll();
        let stream_error = self.stream.read(&mut [0]).unwrap_err();
        for error in [
            self.device.protection_domain().unwrap_err(),
            self.device.completion_queue(1).unwrap_err(),
            self.end.port.info().unwrap_err(),
            self.end.pd.buffer(8).unwrap_err(),
            self.end.rx.state().unwrap_err(),
            self.end.cq.wait(TIMEOUT).unwrap_err(),
            self.srq.arm(1).unwrap_err(),
            self.listener.wait(TIMEOUT).unwrap_err(),
            self.channel.receive().wait(TIMEOUT).unwrap_err().into(),
            stream_error.downcast().unwrap(),
        ] {
            assert!(error.is_device_failure(), "{error:?}");
        }
    }

    /// Checks that the new device in `cards.a` takes none of these handles for its own. `new` must
    /// be its first end, whose objects then have the same numbers as the dead end's.
    pub fn assert_foreign(&mut self, cards: &Cards, new: &mut End) {
        let refused = new.tx.send(self.buffer.take().unwrap(), 1).unwrap_err();
        assert_eq!(refused.error, PostError::WrongDomain);
        let refused = new.rx.post(refused.returned, 1).unwrap_err();
        assert_eq!(refused.error, PostError::WrongDomain);
        let refused = new.pd.expose(refused.returned, access::Read).unwrap_err();
        assert!(matches!(refused.error, Error::Post(PostError::WrongDomain)));
        assert_eq!(&refused.returned[..], b"leftover");
        let refused_slice = new.rx.post(self.region.slice(..).unwrap(), 1).unwrap_err();
        assert_eq!(refused_slice.error, PostError::WrongDomain);
        let on_dead_queue = self.end.tx.send(new.buffer(b"new"), 1).unwrap_err();
        assert_eq!(on_dead_queue.error, PostError::WrongDomain);

        let (mut near, _far) = cards.channels(|it| it);
        let failure = near.channel.send(refused.returned).wait(TIMEOUT).unwrap_err();
        assert!(matches!(failure.error, TransferError::Post(PostError::WrongDomain)));

        let on_dead_cq = new.pd.channel(&new.port).shared_completion_queue(&self.shared_cq);
        for error in [
            new.pd.rc_queue_pair(&new.port, &self.end.cq).build().unwrap_err(),
            new.pd.rc_queue_pair(&self.end.port, &new.cq).build().unwrap_err(),
            on_dead_cq.start_connecting(crate::channels::channel_address(&cards.b)).unwrap_err(),
        ] {
            assert!(matches!(error, Error::WrongDevice(_)), "{error:?}");
        }
        let on_dead_srq = new.pd.rc_queue_pair(&new.port, &new.cq).shared_receive_queue(&self.srq);
        assert!(matches!(on_dead_srq.build(), Err(Error::Invalid(_))));
    }
}

/// Crashes card 0 and opens it again, while another thread posts and polls on its dead queues. The
/// new device must work before and after the dead handles are dropped.
pub fn reopen_under_dead_traffic(
    open: impl Fn(usize) -> mthca::Result<Device>,
    crash: impl FnOnce(),
) {
    let Cards { a, b } = Cards::activate(open(0).unwrap(), open(1).unwrap());
    let mut dead = Leftovers::new(&Cards { a, b: b.clone() });
    let refusal = open(0).unwrap_err().to_string();
    assert!(
        refusal.contains("1 device handle, 1 event stream, 1 listener, 3 queue pairs"),
        "{refusal}"
    );
    crash();
    dead.wait_for_the_failure();

    let must_stop = AtomicBool::new(false);
    let (cards, (mut near, mut far)) = thread::scope(|scope| {
        scope.spawn(|| {
            while !must_stop.load(Relaxed) {
                dead.post_and_poll();
                thread::sleep(Duration::from_micros(200));
            }
        });
        let _stop = SetOnDrop(&must_stop);
        let cards = Cards::activate(open(0).unwrap(), b);
        let (mut near, mut far) = cards.connect();
        (0..20).for_each(|_| pass_a_message(&mut near, &mut far));
        (cards, (near, far))
    });
    dead.assert_dead();
    dead.assert_foreign(&cards, &mut near);
    drop(dead);
    pass_a_message(&mut far, &mut near);
    port(&cards.a).info().unwrap();
    assert!(matches!(open(0), Err(Error::Busy { .. })));
}

/// Stops the posting thread even if the test panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
