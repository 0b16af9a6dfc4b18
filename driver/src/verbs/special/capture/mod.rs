//! The capture of `OpenOptions::pcap`: the packets that the driver itself sends and receives.
//!
//! The card shows software neither the headers of a received packet nor the LID that it puts into a
//! sent one, so this file rebuilds each packet. `writer` takes it to the disk on its own thread.

mod file;
mod pcap;
mod writer;

use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

use mthca_abi::wire::header::{DEFAULT_PKEY, FIRST_MULTICAST_LID, ICRC_SIZE, VCRC_SIZE};

use self::writer::{Record, Writer};
use super::UdHeaders;
use crate::error::{Error, Result};
use crate::platform::sync::lock;
use crate::verbs::{PkeyTable, Port, PortInfo};

/// One card's capture. Dropping it waits briefly for the last packets to be written.
pub struct Capture {
    writer: Writer,
    ports: [Mutex<PortAddresses>; 2],
}

/// A copy of what the subnet manager has set, so that recording a packet need not ask firmware.
#[derive(Default)]
struct PortAddresses {
    lid: u16,
    lmc: u8,
    pkeys: Option<PkeyTable>,
}

/// One port's way into its card's capture.
pub struct Tap<'a> {
    writer: &'a Writer,
    addresses: &'a Mutex<PortAddresses>,
    port_index: usize,
}

impl Capture {
    /// Creates the file at `path`, or empties it.
    pub fn create(path: &Path) -> Result<Self> {
        let header = pcap::file_header()?;
        let writer = file::open(path).and_then(|file| Writer::start(path, file, header));
        let writer = writer.map_err(|cause| Error::Capture { path: path.into(), cause })?;
        Ok(Self { writer, ports: Default::default() })
    }

    /// Records nothing more, and lets go of the file once the packets so far have been written.
    pub fn finish(&self) {
        self.writer.finish();
    }
}

impl Port {
    /// `None` unless the card has a capture and this is the service loop's handle of the port.
    pub(crate) fn tap(&self) -> Option<Tap<'_>> {
        let (capture, port_index) = (self.context.capture.get()?, usize::from(self.number() - 1));
        Some(Tap { writer: &capture.writer, addresses: capture.ports.get(port_index)?, port_index })
    }
}

impl Tap<'_> {
    pub fn set_addresses(&self, info: &PortInfo, pkeys: &PkeyTable) {
        let pkeys = Some(pkeys.clone());
        *lock(self.addresses) = PortAddresses { lid: info.lid, lmc: info.lmc, pkeys };
    }

    /// The port's own P_Key at `index`. A completion does not say whether the sender's was that of
    /// a full member.
    pub fn pkey(&self, index: u16) -> u16 {
        lock(self.addresses).pkeys.as_ref().map_or(DEFAULT_PKEY, |table| table.pkey(index))
    }

    /// Records a packet that the port sends. A unicast `headers.slid` need only have the path bits.
    pub fn sent(&self, headers: UdHeaders, payload: &[u8]) {
        self.record(0, UdHeaders { slid: self.own_lid(headers.slid), ..headers }, payload);
    }

    /// Records a packet that has arrived. A unicast `headers.dlid` need only have the path bits.
    pub fn received(&self, headers: UdHeaders, payload: &[u8]) {
        self.record(1, UdHeaders { dlid: self.own_lid(headers.dlid), ..headers }, payload);
    }

    /// How many of the port's packets could not be written.
    pub fn drops(&self) -> u64 {
        (0..2).map(|direction| self.writer.drops(self.interface(direction))).sum()
    }

    /// Completes path bits to one of the port's LIDs. A multicast or permissive LID stays as it is.
    fn own_lid(&self, path_bits: u16) -> u16 {
        let addresses = lock(self.addresses);
        match path_bits {
            FIRST_MULTICAST_LID.. => path_bits,
            _ => addresses.lid | (path_bits % (1 << addresses.lmc)),
        }
    }

    /// Directed-route SMPs have no LIDs that would show their direction, so each direction of each
    /// port is a capture interface of its own.
    fn interface(&self, direction: usize) -> usize {
        2 * self.port_index + direction
    }

    fn record(&self, direction: usize, headers: UdHeaders, payload: &[u8]) {
        // Only the card sees the CRCs, so they are recorded as zeros. Wireshark does not check
        // them.
        let padding = payload.len().next_multiple_of(4) - payload.len();
        let mut packet = headers.encode(payload.len());
        packet.extend(payload);
        packet.resize(packet.len() + padding + ICRC_SIZE + VCRC_SIZE, 0);
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.writer.offer(Record { time, interface: self.interface(direction), packet });
    }
}
