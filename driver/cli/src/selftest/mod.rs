//! `mthca selftest`: runs the trials and the probes on one card, in loopback, and reports them.

mod readings;
mod rig;
mod trials;

use std::process::ExitCode;

use mthca::host::Host;
use mthca::{Device, OpenOptions};
use serde_json::{Value, json};

use self::readings::{Answer, Observation, PROBES};
use self::rig::{Rig, hex};
use self::trials::{ESSENTIAL, FURTHER};
use crate::cards::DeviceSpec;
use crate::checklist::{Check, CheckResult, Checklist, exit_code};
use crate::output::say;
use crate::{Result, info, signal};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca selftest --device 03:00.0
  mthca selftest --device sim:tavor --json")]
pub struct Args {
    /// The card, which is reset: a PCI address such as 03:00.0, sim[:MODEL], switch:SOCKET or
    /// unix:SOCKET
    #[arg(long, value_name = "DEV")]
    device: DeviceSpec,
    /// Use the INTx interrupt line even if MSI-X would work
    #[arg(long)]
    intx: bool,
    /// The InfiniBand port to loop back through
    #[arg(long, default_value_t = 1)]
    ib_port: u8,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (spec, mut checklist) = (&args.device, Checklist::new(args.json));
    let card = match spec {
        DeviceSpec::Pci(address) => Some(Host::new().card(*address)?),
        _ => None,
    };
    let (version, system) = (env!("CARGO_PKG_VERSION"), rustix::system::uname());
    let kernel = system.release().to_string_lossy();
    let way = if card.is_some() { "through vfio-pci" } else { "simulated, not hardware" };
    checklist.note(format!("Self-test of {spec}, {way}; mthca {version} on Linux {kernel}"))?;
    card.iter().flat_map(|card| card.check()).try_for_each(|found| checklist.add(found.into()))?;

    let (mut identity, mut behaviour) = (None, None);
    match spec.open_alone(&OpenOptions::new().intx(args.intx)) {
        Err(error) => checklist.add(CheckResult::Failed.on("opening", error))?,
        Ok(cards) => {
            identity = info::describe(&cards.names[0], &cards.devices[0]).ok();
            let outcome = run_trials(&cards.devices[0], args.ib_port, &mut checklist)
                .and_then(|()| run_probes(&cards.devices[0], args.ib_port, &checklist));
            checklist.add(judge("closing", cards.close().map(|()| String::new())))?;
            behaviour = outcome?;
        }
    }
    let passed = checklist.count(CheckResult::Failed) == 0;
    checklist.note(checklist.summary())?;
    if args.json {
        say(json!({
            "simulated": card.is_none(),
            "device": spec.to_string(),
            "version": version,
            "kernel": kernel,
            "passed": passed,
            "info": identity,
            "checks": checklist.to_json(),
            "readings": behaviour.as_ref().map(|seen| &seen.readings),
            "replies": behaviour.as_ref().map(|seen| &seen.replies),
        }))?;
    }
    Ok(exit_code(passed))
}

fn run_trials(device: &Device, port: u8, checklist: &mut Checklist) -> Result<()> {
    let port = match device.port(port) {
        Ok(port) => port,
        Err(error) => return Ok(checklist.add(CheckResult::Failed.on("opening", error))?),
    };
    let card = device.info();
    let identity = format!(
        "{} ({}), firmware {}, board {}; a test interrupt came by {}",
        card.model.part_number(),
        card.model,
        card.firmware_version,
        card.board_id,
        info::interrupt_name(card.interrupt),
    );
    checklist.add(CheckResult::Passed.on("opening", identity))?;
    let mut failed_essential = None;
    for (index, &(name, run)) in ESSENTIAL.iter().chain(FURTHER).enumerate() {
        if let Some(failed) = failed_essential {
            checklist.add(CheckResult::Skipped.on(name, format!("it needs the {failed}")))?;
            continue;
        }
        let attempt = || run(&mut Rig::new(device, &port)?);
        let lid = || port.info().ok().map(|info| info.lid);
        let (lid_before, mut outcome) = (lid(), attempt());
        // On a cabled port, a subnet manager may have changed the LID that the trial loops back to.
        if outcome.is_err() && lid() != lid_before {
            outcome = attempt();
        }
        signal::check()?;
        failed_essential = (index < ESSENTIAL.len() && outcome.is_err()).then_some(name);
        checklist.add(judge(name, outcome))?;
    }
    Ok(())
}

/// What the card does where no source says, and its raw replies to QUERY_FW and QUERY_DEV_LIM, as
/// JSON.
struct Behaviour {
    readings: Vec<Value>,
    replies: Value,
}

/// Runs and prints each probe of the card's behaviour. Returns `None` if the card has no such port.
fn run_probes(device: &Device, port: u8, checklist: &Checklist) -> Result<Option<Behaviour>> {
    let Ok(port) = device.port(port) else { return Ok(None) };
    checklist.note("Where no source says what a card does, this one takes these readings:")?;
    let mut readings = Vec::new();
    for (reading, probe) in PROBES {
        let found = Rig::new(device, &port).and_then(|mut rig| probe(&mut rig));
        signal::check()?;
        let Observation { answer, evidence } =
            found.unwrap_or_else(|error| Observation::unseen(error.to_string()));
        let (answer, taken) = match answer {
            Answer::Yes => ("yes", json!(true)),
            Answer::No => ("no", json!(false)),
            Answer::Unseen => ("unseen", Value::Null),
        };
        checklist.note(format!("{answer:9}{reading:25}{evidence}"))?;
        readings.push(json!({ "name": reading.to_string(), "taken": taken, "evidence": evidence }));
    }
    let diagnostics = device.diagnostics();
    let [query_fw, query_dev_lim] =
        [diagnostics.query_fw, diagnostics.query_dev_lim].map(|reply| {
            let len = reply.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            hex(&reply[..len.next_multiple_of(4)])
        });
    checklist.note(format!("QUERY_FW: {query_fw}\nQUERY_DEV_LIM: {query_dev_lim}"))?;
    let replies = json!({ "query_fw": query_fw, "query_dev_lim": query_dev_lim });
    Ok(Some(Behaviour { readings, replies }))
}

fn judge(name: &str, outcome: Result<String>) -> Check {
    match outcome {
        Ok(detail) => CheckResult::Passed.on(name, detail),
        Err(error) if matches!(error.downcast_ref(), Some(mthca::Error::PrivateMemory)) => {
            CheckResult::Skipped.on(name, error)
        }
        Err(error) => CheckResult::Failed.on(name, error),
    }
}

#[cfg(test)]
mod tests {
    use mthca::sim::{Fabric, Model};

    use super::*;

    #[test]
    fn a_card_that_drops_its_doorbells_fails_and_the_doorbell_path_is_blamed() {
        for model in [Model::Sinai, Model::Tavor] {
            let fabric = Fabric::builder().card(model).stepped().plain_doorbells().build().unwrap();
            let device = OpenOptions::new().open_simulated(&fabric.card(0).unwrap()).unwrap();
            let json = true;
            let mut checklist = Checklist::new(json);
            run_trials(&device, 1, &mut checklist).unwrap();
            let [opening, commands, doorbell, rest @ ..] = &checklist.checks[..] else { panic!() };
            assert_eq!([opening.verdict, commands.verdict], [CheckResult::Passed; 2]);
            assert_eq!((&*doorbell.name, doorbell.verdict), ("doorbell", CheckResult::Failed));
            assert!(doorbell.detail.contains("writes to BAR 2"), "{doorbell:?}");
            assert!(!rest.is_empty() && rest.iter().all(|it| it.verdict == CheckResult::Skipped));
        }
    }
}
