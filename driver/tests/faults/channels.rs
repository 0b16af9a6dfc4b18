//! Injects a fault at each firmware command and DMA mapping in the life of a channel, at either
//! end.

use std::time::Duration;

use mthca::sim::{CardFault, Fabric, Usage};
use mthca::transfer::{ChannelBuilder, TransferError};
use mthca::{Device, Error, Event, PollError, ProtectionDomain, Result, WorkError, access};
use mthca_test_support::channels::{SERVICE, channel_address, count_free_buffers};
use mthca_test_support::*;

use crate::every_call::{command_failure, sweep};
use crate::trial::{GENERATIONS, in_own_process};

/// A timeout that outlasts the driver's wait for a stalled firmware command.
const PATIENCE: Duration = Duration::from_secs(100);

/// A channel whose receive buffers are large enough for a DMA mapping of their own.
fn builder(pd: &ProtectionDomain, device: &Device) -> Result<ChannelBuilder> {
    Ok(pd.channel(&device.port(1)?).receive_window(2, 200_000))
}

/// Opens a channel, makes a transfer of each kind, and closes it.
fn live(cards: &Cards, server: mthca::Address) -> Result<()> {
    let (a, b) = (cards.a.protection_domain()?, cards.b.protection_domain()?);
    let mut listener = builder(&b, &cards.b)?.listen(SERVICE)?;
    let opening = builder(&a, &cards.a)?.start_connecting(server)?;
    let served = listener.wait(PATIENCE)?;
    let mut client = opening.wait()?;
    let mut served = served.ok_or(TransferError::TimedOut)?;
    let exposure = b.expose(b.buffer(8)?, access::ReadWrite)?;

    let (descriptor, mut pool) = (exposure.descriptor(), a.buffer_pool(1, 8)?);
    let mut transfer = || -> Result<()> {
        client.write(b"8 bytes!", &descriptor, 0).wait(PATIENCE)?;
        let read = client.read(pool.take()?, &descriptor, 0).wait(PATIENCE)?;
        client.send(read.buffers).wait(PATIENCE)?;
        assert_eq!(served.receive().wait(PATIENCE)?.unwrap(), b"8 bytes!");
        Ok(())
    };
    let transferred = transfer();
    drop(client);
    assert_eq!(count_free_buffers(&mut pool), 1);
    transferred?;
    assert_eq!(&exposure.revoke()?[..], b"8 bytes!");
    assert_eq!(served.receive().wait(PATIENCE)?, None);
    Ok(())
}

/// How many QPs, CQs and MPT entries each card holds.
fn objects(fabric: &Fabric) -> [(usize, usize, usize); 2] {
    let count = |held: Usage| (held.queue_pairs, held.completion_queues, held.memory_keys);
    [0, 1].map(|index| count(card(fabric, index).usage()))
}

/// Whether an end may get this error from a fault of its own card or of its peer's.
fn follows_from_a_fault(error: &Error) -> bool {
    command_failure(error).is_some()
        || matches!(
            error,
            Error::Pin { .. }
                | Error::DeviceFailed(_)
                | Error::Rejected { .. }
                | Error::PeerLost { .. }
                | Error::NoSubnetManager { .. }
                | Error::Transfer(
                    TransferError::Poll(PollError::DeviceFailed)
                        | TransferError::Failed(WorkError::RetryExceeded)
                        | TransferError::Aborted(WorkError::RetryExceeded)
                )
        )
}

fn sweep_channel(fault: CardFault, at_least: usize) {
    for (model, end) in GENERATIONS.into_iter().flat_map(|model| [(model, 0), (model, 1)]) {
        sweep(model, fault, at_least, |fabric, skip| {
            let (cards, victim) = (Cards::open(fabric), card(fabric, end));
            let (server, before) = (channel_address(&cards.b), objects(fabric));
            let mut events = [&cards.a, &cards.b][end].events().unwrap();
            victim.plan_fault(fault, skip);
            let lived = live(&cards, server);
            if victim.pending_faults() == 1 {
                lived.unwrap();
                return false;
            }
            assert!(lived.as_ref().err().is_none_or(follows_from_a_fault), "{lived:?}");

            fabric.advance(Duration::from_secs(2));
            let heard = std::iter::from_fn(|| events.poll());
            match heard.filter(|event| matches!(event, Event::DeviceFailed(_))).count() {
                0 => {
                    assert!(matches!(fault, CardFault::CommandFails | CardFault::MappingFails));
                    assert_eq!(objects(fabric), before);
                    live(&cards, server).unwrap();
                }
                fatal => assert_eq!((fatal, victim.usage().dma_mappings), (1, 0)),
            }
            drop((cards, events));
            victim.set_present(true);
            with_manager().open_simulated(&victim).unwrap();
            true
        });
    }
}

#[test]
fn any_command_of_a_channel_can_fail() {
    in_own_process(|| sweep_channel(CardFault::CommandFails, 15));
}

#[test]
fn any_command_of_a_channel_can_stall() {
    in_own_process(|| sweep_channel(CardFault::CommandStalls, 15));
}

#[test]
fn the_card_can_crash_or_vanish_at_any_command_of_a_channel() {
    in_own_process(|| {
        sweep_channel(CardFault::CrashesAtCommand, 15);
        sweep_channel(CardFault::VanishesAtCommand, 15);
    });
}

#[test]
fn any_mapping_of_a_channel_can_fail() {
    sweep_channel(CardFault::MappingFails, 1);
}
