//! `mthca info`: prints each card's identity, limits and ports.

use std::io::{self, Write};

use mthca::{Device, Interrupt, OpenOptions};
use serde_json::{Value, json};

use crate::Result;
use crate::cards::DeviceArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca info --device sim:tavor
  mthca info --device 03:00.0 --json")]
pub struct Args {
    #[command(flatten)]
    cards: DeviceArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let cards = args.cards.open(OpenOptions::new())?;
    let described = cards.names.iter().zip(&cards.devices).map(|(name, card)| describe(name, card));
    let described: Vec<Value> = described.collect::<Result<_>>()?;
    let (heading, simulated) = (cards.heading(), cards.are_simulated());
    cards.close()?;

    let out = &mut io::stdout().lock();
    if args.json {
        return Ok(writeln!(out, "{}", json!({ "simulated": simulated, "cards": described }))?);
    }
    writeln!(out, "{heading}")?;
    for device in &described {
        writeln!(out)?;
        print_fields(out, device, 0)?;
    }
    Ok(())
}

pub fn interrupt_name(interrupt: Interrupt) -> &'static str {
    if interrupt == Interrupt::Intx { "INTx" } else { "MSI-X" }
}

pub fn describe(name: &str, device: &Device) -> Result<Value> {
    let (info, limits) = (device.info(), device.limits());
    let port = |number: u8| -> Result<Value> {
        let port = device.port(number)?.info()?;
        Ok(json!({
            "port": number,
            "state": port.state.to_string().to_lowercase(),
            "guid": format!("{:#018x}", port.guid),
            "gid": port.gid.to_string(),
            "lid": port.lid,
            "sm_lid": port.sm_lid,
            "mtu_bytes": port.mtu.bytes(),
            "max_mtu_bytes": port.max_mtu.bytes(),
            "lanes": port.lanes,
            "rate_mbps": port.rate_mbps,
        }))
    };
    Ok(json!({
        "device": name,
        "model": info.model.to_string(),
        "part_number": info.model.part_number(),
        "firmware": info.firmware_version.to_string(),
        "board_id": info.board_id,
        "node_guid": format!("{:#018x}", info.node_guid),
        "interrupt": interrupt_name(info.interrupt),
        "limits": {
            "queue_pairs": limits.queue_pairs,
            "completion_queues": limits.completion_queues,
            "shared_receive_queues": limits.shared_receive_queues,
            "protection_domains": limits.protection_domains,
            "memory_keys": limits.memory_keys,
            "queue_depth": limits.queue_depth,
            "shared_receive_depth": limits.shared_receive_depth,
            "completion_depth": limits.completion_depth,
            "segments": limits.segments,
            "inline_bytes": limits.inline_len,
            "message_bytes": limits.message_len,
            "read_depth": limits.read_depth,
            "responder_depth": limits.responder_depth,
            "multicast_groups": limits.multicast_groups,
            "multicast_members": limits.multicast_members,
        },
        "ports": (1..=limits.ports).map(port).collect::<Result<Vec<Value>>>()?,
    }))
}

/// Prints an object as an indented list, so that the text and the JSON never differ.
fn print_fields(out: &mut impl Write, object: &Value, indent: usize) -> io::Result<()> {
    const VALUE_COLUMN: usize = 24;
    for (key, value) in object.as_object().into_iter().flatten() {
        let label = format!("{:indent$}{}", "", key.replace('_', " "));
        match value {
            Value::Object(_) | Value::Array(_) => {
                writeln!(out, "{label}")?;
                let nested = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                nested.iter().try_for_each(|item| print_fields(out, item, indent + 2))?;
            }
            Value::String(text) => writeln!(out, "{label:VALUE_COLUMN$}{text}")?,
            _ => writeln!(out, "{label:VALUE_COLUMN$}{value}")?,
        }
    }
    Ok(())
}
