//! `mthca list`, `mthca bind` and `mthca unbind`, which wrap [`mthca::host`].

use std::path::PathBuf;

use mthca::host::{Card, Host, PciAddress, Step};
use serde_json::{Value, json};

use crate::output::{merge, say};
use crate::{Result, signal};

pub const NO_CARD: &str =
    "This machine has no InfiniHost card. The simulator needs none: try mthca pingpong.";

#[derive(clap::Args)]
pub struct SysrootArg {
    /// A tree that stands in for the machine's /sys, /dev, /proc and /etc, for tests
    #[arg(long, hide = true)]
    sysroot: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  mthca list\n  mthca list --json")]
pub struct ListArgs {
    #[command(flatten)]
    root: SysrootArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca bind 03:00.0 --dry-run
  sudo mthca bind 03:00.0 --user $USER
  sudo mthca bind 03:00.0 --user $USER --persistent")]
pub struct BindArgs {
    #[command(flatten)]
    rebind: RebindArgs,
    /// Let this user, by name or number, open the card without root
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Bind the card at every boot too, and lift the user's locked-memory limit from the next login
    #[arg(long)]
    persistent: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  mthca unbind 03:00.0 --dry-run\n  sudo mthca unbind 03:00.0")]
pub struct UnbindArgs {
    #[command(flatten)]
    rebind: RebindArgs,
}

/// The arguments that `bind` and `unbind` share.
#[derive(clap::Args)]
struct RebindArgs {
    /// The card's PCI address, such as 03:00.0
    #[arg(value_name = "DEV")]
    address: PciAddress,
    /// Say what would be done, but change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    root: SysrootArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl SysrootArg {
    pub fn host(&self) -> Host {
        self.sysroot.as_ref().map_or_else(Host::new, Host::rooted_at)
    }

    pub fn is_mock(&self) -> bool {
        self.sysroot.is_some()
    }
}

pub fn list(args: &ListArgs) -> Result<()> {
    let host = args.root.host();
    let (cards, mut absent) = (host.cards()?, host.persistent_bindings());
    absent.retain(|&address| cards.iter().all(|card| card.address() != address));
    let cards: Vec<Value> = cards.iter().map(|card| describe(&host, card)).collect();
    if args.json {
        let absent: Vec<String> = absent.iter().map(PciAddress::to_string).collect();
        return Ok(say(json!({ "cards": cards, "persistent_without_card": absent }))?);
    }
    print_table(cards)?;
    for address in absent {
        say(format!(
            "{address} has a persistent binding but no card; sudo mthca unbind {address} ends it."
        ))?;
    }
    Ok(())
}

fn print_table(cards: Vec<Value>) -> Result<()> {
    if cards.is_empty() {
        return Ok(say(NO_CARD)?);
    }
    let row = |[address, part, model, driver, group, node, persistent]: [String; 7]| {
        say(format!("{address:14}{part:9}{model:15}{driver:10}{group:13}{node:11}{persistent}"))
    };
    let heads = ["ADDRESS", "CHIP", "MODEL", "DRIVER", "IOMMU GROUP", "NUMA NODE", "PERSISTENT"];
    row(heads.map(String::from))?;
    for mut card in cards {
        if card["recovery_mode"] == true {
            card["model"] = "flash-recovery".into();
        }
        let keys =
            ["device", "part_number", "model", "driver", "iommu_group", "numa_node", "persistent"];
        row(keys.map(|key| match &card[key] {
            Value::Null => "-".into(),
            Value::Bool(is_so) => if *is_so { "yes" } else { "no" }.into(),
            Value::String(text) => text.clone(),
            number => number.to_string(),
        }))?;
    }
    Ok(())
}

fn is_persistent(host: &Host, address: PciAddress) -> bool {
    host.persistent_bindings().contains(&address)
}

fn describe(host: &Host, card: &Card) -> Value {
    let model = card.model().ok();
    json!({
        "device": card.address().to_string(),
        "part_number": model.map(|model| model.part_number()),
        "model": model.map(|model| model.to_string()),
        "recovery_mode": model.is_none(),
        "driver": card.driver(),
        "interfaces": card.interfaces(),
        "iommu_group": card.iommu_group(),
        "numa_node": card.numa_node(),
        "persistent": is_persistent(host, card.address()),
    })
}

pub fn bind(args: &BindArgs) -> Result<()> {
    let plan = if args.persistent { Card::steps_to_bind_persistently } else { Card::steps_to_bind };
    args.rebind.apply(|host, address| plan(&host.card(address)?, args.user.as_deref()))
}

pub fn unbind(args: &UnbindArgs) -> Result<()> {
    args.rebind.apply(Host::steps_to_unbind)
}

impl RebindArgs {
    /// Prints the steps that `plan` gives for the card, and carries them out unless this is a dry
    /// run.
    fn apply(
        &self,
        plan: impl FnOnce(&Host, PciAddress) -> mthca::Result<Vec<Step>>,
    ) -> Result<()> {
        // Ending at Ctrl-C could leave the card between two drivers, so the signal is caught and
        // ignored.
        signal::catch()?;
        let (host, address) = (self.root.host(), self.address);
        let steps = plan(&host, address)?;
        // `unbind` also serves an address whose card has been taken out.
        let card = host.card(address).ok();
        let before = (card.as_ref())
            .map(|card| json!({ "driver": card.driver(), "interfaces": card.interfaces() }));
        let texts: Vec<String> = steps.iter().map(Step::to_string).collect();
        if !self.json {
            let heading = match (steps.is_empty(), self.dry_run) {
                (true, _) => "There is nothing to do.",
                (false, true) => "Without --dry-run, this would:",
                (false, false) => "This will:",
            };
            say(heading)?;
            texts.iter().try_for_each(|text| say(format!("  {text}")))?;
        }
        if !self.dry_run {
            steps.iter().try_for_each(Step::apply)?;
        }
        let now = match &card {
            Some(card) => describe(&host, card),
            None => {
                json!({ "device": address.to_string(), "persistent": is_persistent(&host, address) })
            }
        };
        if self.json {
            let change = json!({ "dry_run": self.dry_run, "steps": texts, "before": before });
            return Ok(say(merge(now, change))?);
        }
        let holder = match card {
            Some(card) => card.driver().unwrap_or_else(|| "no driver".into()),
            None => "no InfiniHost card".into(),
        };
        let lasting = if now["persistent"] == true { ", and a persistent binding" } else { "" };
        Ok(say(format!("{address} has {holder}{lasting}."))?)
    }
}
