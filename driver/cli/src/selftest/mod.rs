//! `mthca selftest`.

mod rig;
mod trials;

use std::process::ExitCode;

use mthca::host::Host;
use mthca::{Device, OpenOptions};
use serde_json::json;

use self::rig::Rig;
use self::trials::{ESSENTIAL, FURTHER};
use crate::cards::Target;
use crate::checklist::{Check, Checklist, Verdict, exit_code};
use crate::output::say;
use crate::{Result, info, interrupt};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca selftest --device 03:00.0
  mthca selftest --device sim:tavor --json")]
pub struct Args {
    /// The card, which is reset: a PCI address such as 03:00.0, sim[:MODEL] or unix:SOCKET
    #[arg(long, value_name = "DEV")]
    device: Target,
    /// Use the interrupt line even if MSI-X would work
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
    let (target, mut list) = (&args.device, Checklist::new(args.json));
    let card = match target {
        Target::Pci(address) => Some(Host::new().card(*address)?),
        _ => None,
    };
    let (version, system) = (env!("CARGO_PKG_VERSION"), rustix::system::uname());
    let kernel = system.release().to_string_lossy();
    let way = if card.is_some() { "through vfio-pci" } else { "simulated, not hardware" };
    list.note(format!("Self-test of {target}, {way}; mthca {version} on Linux {kernel}"))?;
    card.iter().flat_map(|card| card.check()).try_for_each(|found| list.add(found.into()))?;

    let mut identity = None;
    match target.open_alone(&OpenOptions::new().intx(args.intx)) {
        Err(error) => list.add(Verdict::Failed.on("opening", error))?,
        Ok(cards) => {
            identity = info::describe(&cards.names[0], &cards.devices[0]).ok();
            let outcome = test(&cards.devices[0], args.ib_port, &mut list);
            list.add(judge("closing", cards.close().map(|()| String::new())))?;
            outcome?;
        }
    }
    let passed = list.count(Verdict::Failed) == 0;
    list.note(list.summary())?;
    if args.json {
        say(json!({
            "simulated": card.is_none(),
            "device": target.to_string(),
            "version": version,
            "kernel": kernel,
            "passed": passed,
            "info": identity,
            "checks": list.to_json(),
        }))?;
    }
    Ok(exit_code(passed))
}

fn test(device: &Device, port: u8, list: &mut Checklist) -> Result<()> {
    let port = match device.port(port) {
        Ok(port) => port,
        Err(error) => return Ok(list.add(Verdict::Failed.on("opening", error))?),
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
    list.add(Verdict::Passed.on("opening", identity))?;
    let mut obstacle = None;
    for (index, &(name, run)) in ESSENTIAL.iter().chain(FURTHER).enumerate() {
        if let Some(failed) = obstacle {
            list.add(Verdict::Skipped.on(name, format!("it needs the {failed}")))?;
            continue;
        }
        let attempt = || run(&mut Rig::new(device, &port)?);
        let lid = || port.info().ok().map(|info| info.lid);
        let (lid_before, mut outcome) = (lid(), attempt());
        // On a cabled port, a subnet manager may have moved the address that we loop back to.
        if outcome.is_err() && lid() != lid_before {
            outcome = attempt();
        }
        interrupt::check()?;
        obstacle = (index < ESSENTIAL.len() && outcome.is_err()).then_some(name);
        list.add(judge(name, outcome))?;
    }
    Ok(())
}

fn judge(name: &str, outcome: Result<String>) -> Check {
    match outcome {
        Ok(detail) => Verdict::Passed.on(name, detail),
        Err(error) if matches!(error.downcast_ref(), Some(mthca::Error::PrivateMemory)) => {
            Verdict::Skipped.on(name, error)
        }
        Err(error) => Verdict::Failed.on(name, error),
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
            let mut list = Checklist::new(true);
            test(&device, 1, &mut list).unwrap();
            let [opening, commands, doorbell, rest @ ..] = &list.checks[..] else { panic!() };
            assert_eq!([opening.verdict, commands.verdict], [Verdict::Passed; 2]);
            assert_eq!((&*doorbell.name, doorbell.verdict), ("doorbell", Verdict::Failed));
            assert!(doorbell.detail.contains("writes to BAR 2"), "{doorbell:?}");
            assert!(!rest.is_empty() && rest.iter().all(|it| it.verdict == Verdict::Skipped));
        }
    }
}
