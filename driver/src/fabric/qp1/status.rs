//! A port's connections, listeners and multicast groups, as a snapshot shows them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};

use super::gsi_handle::GsiHandle;
use super::management_info::ManagementInfo;
use crate::error::Service;

/// How many connections are read under the port's lock at a time, as the service loop needs it too.
const CONNECTIONS_AT_A_TIME: usize = 128;

/// A connection of the connection manager's, from its first message until it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct ConnectionStatus {
    /// How far the connection has come.
    pub state: ConnectionState,
    /// What the listener, at this end or the other, answers to.
    pub service: Service,
    /// The number of this end's queue pair, unless the request has yet to be accepted.
    pub queue_pair: Option<u32>,
    /// The peer's LID, once its path has been found.
    pub peer_lid: Option<u16>,
    /// The peer's IP address and port number, as it claims them.
    pub peer_address: Option<SocketAddrV4>,
}

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "status-socket", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum ConnectionState {
    /// This end is looking for the peer's port, or for the path to it.
    Resolving,
    /// This end has sent its request (REQ), and the handshake is not over.
    Connecting,
    /// The peer's request waits for the application.
    Requested,
    /// The application has accepted, and the peer has yet to confirm.
    Accepting,
    /// The handshake is over.
    Established,
    /// This end has disconnected, and the peer has yet to confirm.
    Disconnecting,
}

/// A listener, or an advertised datagram service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct ListenerStatus {
    /// What it answers to.
    pub service: Service,
    /// `rc`, `uc` or `ud`.
    pub transport: String,
    /// How many requests the application has not taken yet.
    pub waiting: usize,
    /// How many may wait, or 0 if the driver answers them itself.
    pub backlog: usize,
}

/// A multicast group that the port has joined, or is joining or leaving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct GroupStatus {
    /// The group's multicast GID.
    pub mgid: Ipv6Addr,
    /// The group's multicast LID, once the subnet administrator has granted the join.
    pub mlid: Option<u16>,
    /// How many joins in this process share the membership.
    pub joins: usize,
}

#[derive(Default)]
pub struct GsiStatus {
    pub ip_address: Option<Ipv4Addr>,
    pub management: ManagementInfo,
    pub connections: Vec<ConnectionStatus>,
    pub listeners: Vec<ListenerStatus>,
    pub groups: Vec<GroupStatus>,
}

impl GsiHandle {
    /// Is empty if the card is closing.
    pub fn status(&self) -> GsiStatus {
        let status = self.serve(|gsi| GsiStatus {
            ip_address: gsi.ip_address(),
            management: gsi.management_info(),
            connections: Vec::new(),
            listeners: gsi.cm.services.status(),
            groups: gsi.multicast.status(),
        });
        let (mut status, mut next_id) = (status.unwrap_or_default(), Some(0));
        while let Some(first_id) = next_id {
            let read = self.serve(|gsi| {
                let mut rest = gsi.cm.connections_from(first_id);
                let some = rest.by_ref().take(CONNECTIONS_AT_A_TIME);
                status.connections.extend(some.filter_map(|(_, connection)| connection));
                rest.next().map(|(id, _)| id)
            });
            next_id = read.flatten();
            std::thread::yield_now();
        }
        status
    }
}
