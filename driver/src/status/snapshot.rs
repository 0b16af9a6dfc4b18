//! A snapshot, and how it is gathered from the layers below.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;
use std::{env, process};

use super::{
    CompletionQueueStatus, ConnectionStatus, GroupStatus, History, ListenerStatus, QueuePairStatus,
    Resources, SharedReceiveQueueStatus,
};
use crate::error::Result;
use crate::fabric::{GsiHandle, GsiStatus, ManagementInfo};
use crate::hca::{Hca, time_ms};
use crate::verbs::{Context, Inventory, Port, PortCounters, PortState};

/// What a card and its queues are doing.
///
/// The application goes on working while its parts are read, so they are not all of one instant. The
/// queues are the application's, in the order of their numbers. Its text is as the application gave
/// it, so escape that before showing it on a terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// A PCI address such as `0000:03:00.0`, `switch:` or `unix:` with an absolute path, or `sim:`
    /// with the model of a card that is simulated in its owner's process.
    pub device: String,
    /// Whether the card is simulated.
    pub simulated: bool,
    /// The card's chip.
    pub model: String,
    /// The version of the card's firmware.
    pub firmware: String,
    /// The card's node GUID, in hexadecimal.
    pub node_guid: String,
    /// The card's [name on the fabric](crate::OpenOptions::node_description).
    pub node_description: String,
    /// The process that owns the card. Read through a socket, it is the ID that the kernel gives.
    pub process_id: u32,
    /// The name that this process was started by.
    pub program: String,
    /// When the snapshot was taken, in milliseconds since 1970.
    pub time_ms: u64,
    /// For how many milliseconds the card has been open. Unlike the time of day this never jumps, so
    /// rates should be worked out from it.
    pub uptime_ms: u64,
    /// Why the card has failed, if it has.
    pub fault: Option<String>,
    /// What is in use, against its limits.
    pub resources: Resources,
    /// The ports.
    pub ports: Vec<PortStatus>,
    /// The queue pairs.
    pub queue_pairs: Vec<QueuePairStatus>,
    /// The completion queues.
    pub completion_queues: Vec<CompletionQueueStatus>,
    /// The shared receive queues.
    pub shared_receive_queues: Vec<SharedReceiveQueueStatus>,
    /// The card's [events](crate::Event), whether or not the application has read them.
    pub events: History,
    /// The failed completions that the application has polled. Flushed and cancelled requests are
    /// left out, as they are never the cause.
    pub failed_completions: History,
}

/// A port, in a [`Snapshot`]. Whatever takes a firmware command is `None` if the card does not answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct PortStatus {
    /// The port's number.
    pub port: u8,
    /// The port's logical state.
    pub state: Option<PortState>,
    /// The port's LID, or 0 until a subnet manager assigns one.
    pub lid: Option<u16>,
    /// The LID of the port's subnet manager.
    pub sm_lid: Option<u16>,
    /// The port's first GID.
    pub gid: Option<Ipv6Addr>,
    /// The link's signalling rate, in Mb/s.
    pub rate_mbps: Option<u32>,
    /// The port's [IP address](crate::Port::set_ip_address).
    pub ip_address: Option<Ipv4Addr>,
    /// The traffic and the errors since the card was opened.
    pub counters: Option<PortCounters>,
    /// The counts of management packets.
    pub management: ManagementInfo,
    /// The connections that were made by address.
    pub connections: Vec<ConnectionStatus>,
    /// The listeners and advertised datagram services.
    pub listeners: Vec<ListenerStatus>,
    /// The multicast groups.
    pub groups: Vec<GroupStatus>,
}

/// What a snapshot says of a card that the layers below do not know.
pub struct Identity {
    pub device: String,
    pub simulated: bool,
    pub node_guid: u64,
    pub node_description: String,
}

/// Takes snapshots. Holding it does not keep the service loop running.
pub struct Observer {
    identity: Identity,
    pub inventory: Arc<Inventory>,
    ports: Vec<(Port, Arc<GsiHandle>)>,
    opened: Duration,
    hca: Arc<Hca>,
}

impl Observer {
    /// `gsis` has a handle for each port.
    pub fn new(hca: &Arc<Hca>, identity: Identity, gsis: &[Arc<GsiHandle>]) -> Result<Arc<Self>> {
        let context = Context::new(hca, None, Arc::default());
        let port = |(number, gsi)| Ok((Port::new(&context, number)?, Arc::clone(gsi)));
        Ok(Arc::new(Self {
            identity,
            inventory: Arc::default(),
            ports: (1..).zip(gsis).map(port).collect::<Result<_>>()?,
            opened: hca.platform().now(),
            hca: Arc::clone(hca),
        }))
    }

    pub fn snapshot(&self) -> Snapshot {
        let Self { identity, inventory, hca, .. } = self;
        let mut resources = hca.resources();
        resources.pinned_bytes.limit.take_if(|_| identity.simulated);
        Snapshot {
            device: identity.device.clone(),
            simulated: identity.simulated,
            model: hca.model.to_string(),
            firmware: hca.firmware_version.to_string(),
            node_guid: format!("{:#018x}", identity.node_guid),
            node_description: identity.node_description.clone(),
            process_id: process::id(),
            program: env::args_os().next().unwrap_or_default().to_string_lossy().into(),
            time_ms: time_ms(),
            uptime_ms: hca.platform().now().saturating_sub(self.opened).as_millis() as u64,
            ports: self.ports.iter().map(|(port, gsi)| port_status(port, gsi)).collect(),
            resources,
            queue_pairs: inventory.queue_pairs(),
            completion_queues: inventory.completion_queues(),
            shared_receive_queues: inventory.shared_receive_queues(),
            failed_completions: inventory.failed_completions(),
            events: hca.subscribers.history(),
            // This comes last, as one of the commands above may be the first to find the card dead.
            fault: hca.stopped().map(|stopped| stopped.fault.to_string()),
        }
    }
}

fn port_status(port: &Port, gsi: &GsiHandle) -> PortStatus {
    let (counters, info) = (port.counters().ok(), port.info().ok());
    let mut status = gsi.status();
    if port.context.hca.stopped().is_some() {
        // The connection manager keeps its tables until the handles go, but none of that is live.
        status = GsiStatus { management: status.management, ..GsiStatus::default() };
    }
    let GsiStatus { ip_address, management, connections, listeners, groups } = status;
    let info = info.as_ref();
    PortStatus {
        port: port.number(),
        state: info.map(|info| info.state),
        lid: info.map(|info| info.lid),
        sm_lid: info.map(|info| info.sm_lid),
        gid: info.map(|info| info.gid),
        rate_mbps: info.map(|info| info.rate_mbps),
        ip_address,
        counters,
        management,
        connections,
        listeners,
        groups,
    }
}
