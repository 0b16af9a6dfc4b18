//! The simulated switch of `mthca sim --switch SOCKET` and `mthca run`, with its subnet manager.

use std::path::{Path, PathBuf};
use std::time::Duration;

use mthca::{Device, OpenOptions};
use mthca_sim::{Model, ProcessViolation, Reading, SwitchOptions, SwitchServer, UnknownReading};
use serde_json::{Value, json};

use crate::Result;

/// How long the subnet manager gets to activate its own port.
const START_DEADLINE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct SwitchArgs {
    /// The model of each process's card: sinai, arbel, tavor or arbel-compat [default: sinai]
    #[arg(long)]
    model: Option<Model>,

    /// Record the packets on the cables, for Wireshark. With `mthca run --device`, record that
    /// card's management packets and ARP
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,

    /// Make the switch lose this share of the packets, such as 0.01 or 1%. Management packets are
    /// spared
    #[arg(long, value_name = "SHARE", value_parser = parse_share, allow_negative_numbers = true)]
    lose: Option<f64>,

    /// Seed the switch's losses, and the choices of its cards and their drivers [default: 0]
    #[arg(long, value_name = "NUMBER")]
    seed: Option<u64>,

    /// Where no source says what a card does, behave as these named readings say, such as
    /// slow-flush,late-events, or all of them [default: none]
    #[arg(long, value_name = "NAMES", value_parser = parse_readings)]
    readings: Vec<ReadingList>,
}

#[derive(Clone)]
struct ReadingList(Vec<Reading>);

fn parse_readings(text: &str) -> std::result::Result<ReadingList, UnknownReading> {
    let mut readings = Vec::new();
    for name in text.split([',', ' ']).filter(|name| !name.is_empty()) {
        match &*name.to_lowercase() {
            "all" => readings.extend(Reading::ALL),
            "none" => {}
            _ => readings.push(name.parse()?),
        }
    }
    Ok(ReadingList(readings))
}

/// Parses a fraction or a percentage, with a decimal point or comma.
fn parse_share(text: &str) -> std::result::Result<f64, String> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |it| (it, 100.0));
    let number = number.trim();
    match number.replace(',', ".").parse::<f64>() {
        Ok(part) if (0.0..=whole).contains(&part) => Ok(part / whole),
        Ok(part) if (0.0..=100.0).contains(&part) => {
            Err(format!("a share is at most 1; for a percentage, write {number}%"))
        }
        Ok(part) if part.is_finite() => Err("a share lies between 0 and 1, or 0% and 100%".into()),
        _ => Err("expected a share, such as 0.01 or 1%".into()),
    }
}

impl SwitchArgs {
    pub fn model(&self) -> Model {
        self.model.unwrap_or(Model::Sinai)
    }

    pub fn readings(&self) -> impl Iterator<Item = Reading> {
        self.readings.iter().flat_map(|list| list.0.iter().copied())
    }

    /// The names of the options that were given.
    pub fn given(&self) -> impl Iterator<Item = &'static str> {
        let options = [
            ("--model", self.model.is_some()),
            ("--pcap", self.pcap.is_some()),
            ("--lose", self.lose.is_some()),
            ("--seed", self.seed.is_some()),
            ("--readings", !self.readings.is_empty()),
        ];
        options.into_iter().filter_map(|(name, is_given)| is_given.then_some(name))
    }

    /// Starts the switch, and returns once its subnet manager is at work.
    pub fn start(&self, socket: &Path) -> Result<ManagedSwitch> {
        let options = SwitchOptions {
            model: self.model(),
            readings: self.readings().collect(),
            seed: self.seed.unwrap_or(0),
            lose: self.lose.unwrap_or(0.0),
            pcap: self.pcap.clone(),
        };
        let server = SwitchServer::start(socket, &options)?;
        let options = OpenOptions::new().subnet_manager(true).node_description("subnet manager");
        let manager = options.open_simulated(&server.manager_card())?;
        manager.port(1)?.wait_active(START_DEADLINE)?;
        Ok(ManagedSwitch { server, _manager: manager })
    }
}

pub struct ManagedSwitch {
    pub server: SwitchServer,
    _manager: Device,
}

impl ManagedSwitch {
    pub fn flush_capture(&self) -> Result<()> {
        let flushed = self.server.flush_capture();
        Ok(flushed.map_err(|error| format!("cannot write the capture: {error}"))?)
    }
}

pub fn describe(violation: &ProcessViolation) -> Value {
    let ProcessViolation { card, process, program, rule, detail } = violation;
    json!({ "card": card, "rule": rule, "detail": detail, "process": process, "program": program })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_a_fraction_or_a_percentage() {
        for text in ["0.01", ".01", "0,01", "1e-2", "1%", "1 %", " 1.0% "] {
            assert_eq!(parse_share(text), Ok(0.01), "{text}");
        }
        assert_eq!(["0", "1", "100%"].map(parse_share), [Ok(0.0), Ok(1.0), Ok(1.0)]);
        for (text, reason) in [
            ("5", "write 5%"),
            ("101%", "between 0 and 1"),
            ("-0.1", "between 0 and 1"),
            ("NaN", "such as"),
            ("inf", "such as"),
            ("%", "such as"),
            ("", "such as"),
        ] {
            assert!(parse_share(text).unwrap_err().contains(reason), "{text}");
        }
    }
}
