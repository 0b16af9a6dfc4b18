//! The bytes of a pcap file of ERF records. Without the `pcap` feature there are none.

pub use self::format::{file_header, record};

#[cfg(feature = "pcap")]
mod format {
    use std::io;
    use std::time::Duration;

    use pcap_file::DataLink;
    use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};

    use crate::error::{Error, Result};

    fn new_file() -> io::Result<PcapWriter<Vec<u8>>> {
        let header = PcapHeader { datalink: DataLink::ERF, ..PcapHeader::default() };
        PcapWriter::with_header(Vec::new(), header).map_err(io::Error::other)
    }

    pub fn file_header() -> Result<Vec<u8>> {
        new_file().map(PcapWriter::into_inner).map_err(Error::system("make a pcap header"))
    }

    /// What follows the file's header for one ERF record.
    pub fn record(time: Duration, erf: &[u8]) -> io::Result<Vec<u8>> {
        let packet = PcapPacket::new(time, erf.len() as u32, erf).map_err(io::Error::other)?;
        let mut file = new_file()?;
        let len = file.write_packet(&packet).map_err(io::Error::other)?;
        let mut bytes = file.into_inner();
        Ok(bytes.split_off(bytes.len().saturating_sub(len)))
    }
}

#[cfg(not(feature = "pcap"))]
mod format {
    use std::io;
    use std::time::Duration;

    use crate::error::{Error, Result};

    pub fn file_header() -> Result<Vec<u8>> {
        Err(Error::FeatureDisabled("pcap"))
    }

    pub fn record(_time: Duration, _erf: &[u8]) -> io::Result<Vec<u8>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
