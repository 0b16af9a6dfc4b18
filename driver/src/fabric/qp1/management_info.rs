//! The counters of a port's management traffic, which the application can read.

/// Counts of a port's management datagrams (MADs) since the card was opened, and of the
/// connections, services, groups and queries that the port has at present.
///
/// [`Port::management_info`](crate::Port::management_info) returns it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct ManagementInfo {
    /// MADs sent on QP1.
    pub sent: u64,
    /// MADs and ARP requests that were sent again because no response had come in time.
    pub repeated: u64,
    /// MADs that were dropped because they could not be queued for sending.
    pub discarded: u64,
    /// Datagrams received on QP1.
    pub received: u64,
    /// Datagrams on QP0 or QP1, and ARP frames, that were dropped for their size, version or
    /// contents.
    pub malformed: u64,
    /// MADs on QP0 or QP1 that were dropped because nothing was waiting for them.
    pub unsolicited: u64,
    /// Requests on QP1 that were answered as unsupported.
    pub unsupported: u64,
    /// Connection requests that were rejected because the listener's backlog was full.
    pub over_backlog: u64,
    /// Packets that are missing from the [capture](crate::OpenOptions::pcap), because its disk was
    /// full or slow, or its FIFO was not read.
    pub capture_drops: u64,
    /// Connections at present, including those being made and those that ended in the last 10 s.
    pub connections: usize,
    /// Listeners and advertised datagram services at present.
    pub services: usize,
    /// Multicast groups at present, including those being joined or left.
    pub groups: usize,
    /// Queries to the subnet administrator, and datagram service lookups, that are under way.
    pub queries: usize,
}
