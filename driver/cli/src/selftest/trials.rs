//! The trials of the self-test, from those that need the least of the card to those that need most.

use std::net::Ipv6Addr;

use mthca::{
    BufferList, Event, GlobalRoute, Inline, MigrationState, Path, PortState, ProtectionDomain,
    QueuePairEvent, QueuePairState, Request, Wake, WorkError, access,
};
use rustix::event::PollFlags;

use super::rig::{PATIENCE, Rig, compare, completion, contents, expect, pattern};
use crate::{Result, interrupt};

/// Many packets and pages, and a part of one more.
const LARGE: usize = 100_003;
const QKEY: u32 = 0x1111_1111;
const GROUP: (u16, Ipv6Addr) = (0xfffe, Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0, 0x7e57));

/// Its name, and a function that returns what it has shown.
type Trial = (&'static str, fn(&mut Rig) -> Result<String>);

/// If one of these fails, so would all that follow it.
pub const ESSENTIAL: &[Trial] =
    &[("firmware commands", commands), ("doorbell", doorbell), ("loopback", write)];

pub const FURTHER: &[Trial] = &[
    ("completion interrupt", completion_interrupt),
    ("send and receive", send),
    ("immediate data", immediate),
    ("RDMA read", read),
    ("registered memory", registration),
    ("atomics", atomics),
    ("unreliable connected", unreliable),
    ("datagram", |rig| datagram(rig, false)),
    ("multicast", |rig| datagram(rig, true)),
    ("shared receives", shared_receives),
    ("protection", protection),
    ("CQ resize", resize),
    ("drain", drain),
    ("path migration", migration),
    ("memory window", window),
];

fn commands(rig: &mut Rig) -> Result<String> {
    let (port, link) = (rig.port.info()?, rig.reliable_link()?);
    let context = link.tx.info()?;
    expect("the queue pair's state", context.state, QueuePairState::Ready)?;
    expect("its peer", context.peer_queue_pair, link.rx.queue_pair())?;
    let (number, state, lid) = (rig.port.number(), port.state, port.lid);
    Ok(format!("queues were made and read back; port {number} is {state}, with LID {lid}"))
}

/// Any completion will do, as a card that loops nothing back still gives up on the request.
fn doorbell(rig: &mut Rig) -> Result<String> {
    let (mut link, region) = (rig.reliable_link()?, rig.pd.region(8, access::Write)?);
    let first_psn = link.tx.info()?.send_psn;
    link.tx.write(Inline(b"doorbell"), region.remote(), 0)?;
    if completion(&mut rig.sent)?.is_some() {
        return Ok("the card took a request and completed it".into());
    }
    let context = link.tx.info()?;
    if context.send_psn == first_psn && context.state == QueuePairState::Ready {
        return Err(format!(
            "the card answers commands in BAR 0, but has not begun a request in {PATIENCE:?}: \
             suspect the doorbell path, the 64-bit writes to BAR 2, and the bridges' windows for it"
        )
        .into());
    }
    Err(format!("the card took a request, but wrote no completion in {PATIENCE:?}: {context:?}")
        .into())
}

fn write(rig: &mut Rig) -> Result<String> {
    let (mut link, data) = (rig.reliable_link()?, pattern(LARGE, 0));
    let region = rig.pd.region(LARGE, access::Write)?;
    link.tx.write(rig.buffer(&data)?, region.remote(), 0)?;
    let is_down = rig.port.info()?.state != PortState::Active;
    let hint = if is_down { "; this card may loop back only on an active port" } else { "" };
    rig.finish().map_err(|error| format!("{error}{hint}"))?;
    compare(&region.into_vec(), &data)?;
    Ok(format!("an RDMA write of {LARGE} bytes"))
}

/// Twice, as the second needs both queues to have been armed again.
fn completion_interrupt(rig: &mut Rig) -> Result<String> {
    let (mut link, notifier) = (rig.reliable_link()?, rig.received.notifier()?);
    for wake in [Wake::Any, Wake::Solicited] {
        link.rx.post(rig.pd.buffer(4)?, 0)?;
        expect("an early completion", rig.received.poll_or_arm(wake)?.is_some(), false)?;
        link.tx.post(Request::send(Inline(b"wake"), 0).solicited())?;
        if !interrupt::wait_ready(&notifier, PollFlags::IN, PATIENCE)? {
            return Err(format!("none came in {PATIENCE:?}; try --intx").into());
        }
        rig.deliver(b"wake")?;
    }
    Ok("for any completion, and for a solicited one".into())
}

fn send(rig: &mut Rig) -> Result<String> {
    const LENGTHS: [usize; 6] = [0, 1, 16, 1024, 1025, LARGE];
    let mut link = rig.reliable_link()?;
    // Several times round the rings.
    for (round, len) in LENGTHS.repeat(6).into_iter().enumerate() {
        let data = pattern(len, round);
        link.rx.post(rig.pd.buffer(len + 1)?, 0)?;
        if len <= 16 {
            link.tx.send_inline(&data, 0)?;
        } else {
            let (head, tail) = data.split_at(len / 3);
            link.tx.send(BufferList::from([rig.buffer(head)?, rig.buffer(tail)?]), 0)?;
        }
        rig.deliver(&data)?;
    }
    Ok(format!("0 to {LARGE} bytes, inline and gathered"))
}

fn immediate(rig: &mut Rig) -> Result<String> {
    const VALUES: [u32; 2] = [0x0102_0304, 0xa1a2_a3a4];
    let (mut link, region) = (rig.reliable_link()?, rig.pd.region(5, access::Write)?);
    link.rx.post(rig.pd.buffer(4)?, 0)?;
    link.rx.post(rig.pd.buffer(4)?, 0)?;
    link.tx.post(Request::send(Inline(b"send"), 0).immediate(VALUES[0]))?;
    link.tx.post(Request::write(Inline(b"write"), region.remote(), 0).immediate(VALUES[1]))?;
    for value in VALUES {
        rig.finish()?;
        expect("the immediate data", rig.receive()?.immediate, Some(value))?;
    }
    compare(&region.into_vec(), b"write")?;
    Ok("with a send and with a write".into())
}

fn read(rig: &mut Rig) -> Result<String> {
    let (mut link, data) = (rig.reliable_link()?, pattern(LARGE, 1));
    let mut region = rig.pd.region(LARGE, access::Read)?;
    region.write_at(0, &data)?;
    link.tx.read(rig.pd.buffer(LARGE)?, region.remote(), 0)?;
    compare(&contents(rig.finish()?), &data)?;
    Ok(format!("{LARGE} bytes"))
}

fn registration(rig: &mut Rig) -> Result<String> {
    let (mut link, data) = (rig.reliable_link()?, pattern(LARGE, 4));
    let source = rig.pd.register(data.clone()).map_err(mthca::Error::from)?;
    link.rx.post(rig.pd.buffer(LARGE)?, 0)?;
    link.tx.send(source, 0)?;
    rig.deliver(&data)?;
    Ok("a send from the process's own heap".into())
}

fn atomics(rig: &mut Rig) -> Result<String> {
    // Adding 1 carries, so a wrong byte order shows.
    const START: u64 = 0x0102_0304_0506_07ff;
    let (mut link, mut region) = (rig.reliable_link()?, rig.pd.region(8, access::Atomic)?);
    region.store_u64(0, START)?;
    link.tx.fetch_add(rig.pd.buffer(8)?, region.remote(), 1, 0)?;
    link.tx.compare_swap(rig.pd.buffer(8)?, region.remote(), START, 5, 0)?;
    link.tx.compare_swap(rig.pd.buffer(8)?, region.remote(), START + 1, 7, 0)?;
    for previous in [START, START + 1, START + 1] {
        expect("the previous value", rig.finish()?.previous_value(), Some(previous))?;
    }
    expect("the last value", region.load_u64(0)?, 7)?;
    Ok("fetch-and-add and compare-and-swap".into())
}

fn unreliable(rig: &mut Rig) -> Result<String> {
    let mut link = rig.link(ProtectionDomain::uc_queue_pair, |peer| peer)?;
    let (data, region) = (pattern(5000, 2), rig.pd.region(5000, access::Write)?);
    link.rx.post(rig.pd.buffer(data.len())?, 0)?;
    link.tx.write(rig.buffer(&data)?, region.remote(), 0)?;
    rig.finish()?;
    link.tx.send(rig.buffer(&data)?, 0)?;
    rig.deliver(&data)?;
    compare(&region.into_vec(), &data)?;
    Ok("a write and a send".into())
}

fn datagram(rig: &mut Rig, to_group: bool) -> Result<String> {
    let activate = |cq| rig.pd.ud_queue_pair(&rig.port, cq).qkey(QKEY).build()?.activate();
    let ((mut tx, _), (_, mut rx)) = (activate(&rig.sent)?, activate(&rig.received)?);
    // It fits any port's MTU.
    let data = pattern(256, 3);
    rx.post(rig.pd.buffer(data.len())?, 0)?;
    if to_group {
        let (lid, gid) = GROUP;
        let path = Path::to(lid).global_route(gid, GlobalRoute::default());
        rx.attach(gid)?;
        tx.send_to(rig.buffer(&data)?, rig.pd.address_handle(&rig.port, &path)?.group(QKEY), 0)?;
    } else {
        let handle = rig.pd.address_handle(&rig.port, &Path::loopback())?;
        tx.send_to(rig.buffer(&data)?, handle.recipient(rx.queue_pair(), QKEY), 0)?;
    }
    rig.finish()?;
    let done = rig.receive()?;
    expect("the sender", done.sender().map(|from| from.queue_pair), Some(tx.queue_pair()))?;
    compare(&contents(done), &data)?;
    Ok(format!("{} bytes, and their sender", data.len()))
}

fn shared_receives(rig: &mut Rig) -> Result<String> {
    let mut srq = rig.pd.rc_shared_receive_queue(8, 1)?;
    let mut link = rig.link(ProtectionDomain::rc_queue_pair, |qp| qp.shared_receive_queue(&srq))?;
    for _ in 0..4 {
        srq.post(rig.pd.buffer(1)?, 0)?;
    }
    srq.arm(2)?;
    for byte in 0..4 {
        link.tx.send_inline(&[byte], 0)?;
        rig.deliver(&[byte])?;
    }
    rig.expect_event(Event::SharedReceiveQueueLow { number: srq.number() })?;
    Ok("four messages, and the event of running low".into())
}

fn protection(rig: &mut Rig) -> Result<String> {
    let (mut link, region) = (rig.reliable_link()?, rig.pd.region(4, access::Read)?);
    for expected in [WorkError::RemoteAccess, WorkError::Flushed] {
        link.tx.write(Inline(b"nope"), region.remote(), 0)?;
        rig.expect_failure("a forbidden write's result", expected)?;
    }
    compare(region.as_slice(), &[0; 4])?;
    Ok("a write to read-only memory was refused, and the next flushed".into())
}

fn resize(rig: &mut Rig) -> Result<String> {
    let mut link = rig.reliable_link()?;
    for capacity in [2000, 300] {
        link.rx.post(rig.pd.buffer(4)?, 0)?;
        link.tx.send_inline(b"kept", 0)?;
        rig.finish()?;
        rig.received.resize(capacity)?;
        compare(&contents(rig.receive()?), b"kept")?;
    }
    Ok("up and down, with a completion inside".into())
}

fn drain(rig: &mut Rig) -> Result<String> {
    let mut link = rig.reliable_link()?;
    link.tx.drain()?;
    let (number, event) = (link.tx.queue_pair(), QueuePairEvent::Drained);
    rig.expect_event(Event::QueuePair { number, event })?;
    link.tx.resume()?;
    link.rx.post(rig.pd.buffer(5)?, 0)?;
    link.tx.send_inline(b"again", 0)?;
    rig.deliver(b"again")?;
    Ok("a send queue stopped, said so and went on".into())
}

fn migration(rig: &mut Rig) -> Result<String> {
    let (mut link, region) = (rig.reliable_link()?, rig.pd.region(4, access::Write)?);
    for end in [&link.tx, &link.peer_tx] {
        end.set_alternate_path(&rig.port, &Path::loopback())?;
    }
    // Each end is armed by a packet from the other.
    link.tx.write(Inline(b"here"), region.remote(), 0)?;
    rig.finish()?;
    link.peer_tx.write(Inline(b"here"), region.remote(), 0)?;
    rig.receive()?;
    link.tx.migrate()?;
    link.tx.write(Inline(b"away"), region.remote(), 0)?;
    rig.finish()?;
    expect("the peer's path", link.peer_tx.info()?.migration, MigrationState::Migrated)?;
    compare(&region.into_vec(), b"away")?;
    Ok("the peer followed to the alternate path".into())
}

fn window(rig: &mut Rig) -> Result<String> {
    let (mut link, region) = (rig.reliable_link()?, rig.pd.region(8, access::Windows)?);
    let lent = link.peer_tx.bind(rig.pd.window()?, &region, 4..8, access::Write, 0)?;
    let window = rig.receive()?.into_window().ok_or("a bind came back without its window")?;
    link.tx.write(Inline(b"lent"), lent, 0)?;
    rig.finish()?;
    link.peer_tx.unbind(window, 0)?;
    let _window = rig.receive()?;
    link.tx.write(Inline(b"late"), lent, 0)?;
    rig.expect_failure("a late write's result", WorkError::RemoteAccess)?;
    compare(&region.into_vec(), b"\0\0\0\0lent")?;
    Ok("bound, written through and unbound".into())
}
