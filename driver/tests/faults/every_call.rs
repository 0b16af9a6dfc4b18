//! A fault at the first firmware command or DMA mapping in a card's life, then at the second, and
//! so on to the last.

use std::time::Duration;

use mthca::sim::{CardFault, Fabric, Model, Opcode, Status, Usage};
use mthca::{CommandFailure, Error, Event, Fault, PortState};
use mthca_test_support::*;

use crate::life::Life;
use crate::trial::{GENERATIONS, Trial, in_own_process, seeds};

/// Runs `test` with 0 occasions to skip before the fault, then with 1, and so on, for as long as
/// `test` says that the fault happened. Fails if there are fewer than `at_least` occasions.
pub fn sweep(model: Model, fault: CardFault, at_least: usize, test: impl Fn(&Fabric, u64) -> bool) {
    for seed in seeds() {
        let strikes = |&skip: &u64| {
            Trial::new(model).named((fault, skip)).run_seed(seed, |fabric| test(fabric, skip))
        };
        let occasions = (0..).take_while(strikes).count();
        println!("{fault:?} on {model}: {occasions} occasions");
        assert!(occasions >= at_least);
    }
}

/// Puts `fault` at each occasion in a [`Life`]. Checks that the first error names the cause, that
/// no fault goes unreported, and that the card opens again.
fn sweep_life(fault: CardFault, at_least: usize, names_cause: fn(&Error) -> bool) {
    let objects = |usage: Usage| {
        (usage.queue_pairs, usage.shared_receive_queues, usage.completion_queues, usage.memory_keys)
    };
    let is_passing = matches!(fault, CardFault::CommandFails | CardFault::MappingFails);
    let sweep_on = |model| {
        sweep(model, fault, at_least, |fabric, skip| {
            let card = &card(fabric, 0);
            card.plan_fault(fault, skip);
            let life = Life::begin(card, |retry, before| {
                let after = card.usage();
                match retry() {
                    Ok(_) => assert!(is_passing && objects(after) == objects(before)),
                    Err(Error::DeviceFailed(cause)) => {
                        assert!(!is_passing || is_refusal_to_let_go(cause), "{cause}");
                        assert_eq!(after.dma_mappings, 0);
                    }
                    Err(other) => panic!("{other}"),
                }
            });
            assert_eq!(life.errors.is_empty(), card.pending_faults() == 1);
            assert!(life.errors.first().is_none_or(names_cause), "{:?}", life.errors);
            assert!(
                fault != CardFault::MappingFails
                    || !life.errors.iter().any(Error::is_device_failure)
            );
            drop(life);
            let struck = card.pending_faults() == 0;
            if struck {
                card.set_present(true);
                with_manager().open_simulated(card).unwrap();
            }
            struck
        });
    };
    in_own_process(|| GENERATIONS.into_iter().for_each(sweep_on));
}

/// Whether the card has refused to let go of a resized CQ's old ring, or of a queue pair that is
/// being reset.
fn is_refusal_to_let_go(fault: Fault) -> bool {
    let taking_back = [Opcode::HW2SW_MPT, Opcode::ERR2RST_QP];
    matches!(fault, Fault::Command(error) if taking_back.contains(&Opcode(error.opcode())))
}

pub fn command_failure(error: &Error) -> Option<CommandFailure> {
    match error {
        Error::Command(error) | Error::DeviceFailed(Fault::Command(error)) => Some(error.failure),
        _ => None,
    }
}

#[test]
fn any_command_can_fail() {
    sweep_life(CardFault::CommandFails, 150, |error| {
        command_failure(error) == Some(CommandFailure::Status(Status::InternalError.0))
    });
}

#[test]
fn any_command_can_stall() {
    // If the NOP that tests the interrupt stalls, the next command finds the HCR busy.
    sweep_life(CardFault::CommandStalls, 150, |error| {
        matches!(
            command_failure(error),
            Some(CommandFailure::TimedOut(_) | CommandFailure::RegisterBusy(_))
        )
    });
}

#[test]
fn the_card_can_crash_at_any_command() {
    // Until QUERY_FW has said where the error buffer is, a crash shows only as a timeout.
    sweep_life(CardFault::CrashesAtCommand, 150, |error| {
        matches!(error, Error::DeviceFailed(Fault::Catastrophic(_)))
            || matches!(
                command_failure(error),
                Some(CommandFailure::Crashed | CommandFailure::TimedOut(_))
            )
    });
}

#[test]
fn the_card_can_vanish_at_any_command() {
    sweep_life(CardFault::VanishesAtCommand, 150, |error| {
        matches!(error, Error::DeviceFailed(Fault::Gone))
            || command_failure(error) == Some(CommandFailure::CardGone)
    });
}

#[test]
fn any_mapping_can_fail() {
    sweep_life(CardFault::MappingFails, 5, |error| matches!(error, Error::Pin { .. }));
}

#[test]
fn a_port_becomes_active_whichever_of_the_service_loops_commands_fails() {
    for (model, is_manager) in GENERATIONS.into_iter().zip([true, false]) {
        sweep(model, CardFault::CommandFails, 5, |fabric, skip| {
            let open = |index, manages| {
                let options = with_manager().subnet_manager(manages).early_events(true);
                options.open_simulated(&card(fabric, index)).unwrap()
            };
            let (device, peer) = (open(0, is_manager), open(1, !is_manager));
            card(fabric, 0).plan_fault(CardFault::CommandFails, skip);
            let mut events = device.events().unwrap();
            let heard: Vec<_> = std::iter::from_fn(|| events.wait(TIMEOUT))
                .take_while(|event| *event != Event::PortActive { port: 1 })
                .collect();
            if card(fabric, 0).pending_faults() == 1 {
                return false;
            }
            fabric.advance(Duration::from_secs(20));
            for device in [&device, &peer] {
                assert_eq!(port(device).info().unwrap().state, PortState::Active);
            }
            assert!(heard.contains(&Event::LidChanged { port: 1 }), "{heard:?}");
            true
        });
    }
}
