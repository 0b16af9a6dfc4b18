//! Packet captures: pcap files of ERF records, which is how Wireshark reads InfiniBand.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;
use std::time::Duration;

use mthca_abi::wire::erf::ErfHeader;
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use zerocopy::IntoBytes;

pub(super) struct Capture {
    writer: PcapWriter<BufWriter<File>>,
    /// The first failure to write, after which nothing more is written.
    failure: Option<String>,
}

impl Capture {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::create(path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot create {}: {error}", path.display()))
        })?;
        let header = PcapHeader { datalink: DataLink::ERF, ..PcapHeader::default() };
        let writer = PcapWriter::with_header(BufWriter::new(file), header);
        Ok(Self { writer: writer.map_err(io::Error::other)?, failure: None })
    }

    /// Appends a packet. `sender` is the index of the card that sent it, or for the switch the
    /// number of cards. Sockets follow the switch. That index, modulo 4, becomes the record's
    /// capture interface.
    pub fn record(&mut self, time: Duration, sender: usize, packet: &[u8]) {
        if self.failure.is_none() {
            self.failure = self.write(time, sender, packet).err().map(|error| error.to_string());
        }
    }

    fn write(&mut self, time: Duration, sender: usize, packet: &[u8]) -> io::Result<()> {
        let record =
            [ErfHeader::infiniband(time, sender, packet.len()).as_bytes(), packet].concat();
        let record =
            PcapPacket::new(time, record.len() as u32, record).map_err(io::Error::other)?;
        self.writer.write_packet(&record).map(drop).map_err(io::Error::other)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        match &self.failure {
            Some(failure) => Err(io::Error::other(failure.clone())),
            None => self.writer.flush().map_err(io::Error::other),
        }
    }
}
