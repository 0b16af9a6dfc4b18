//! Context memory (ICM): the card's own address space for its tables, backed by host memory.
//!
//! A chunk is mapped when an entry in it is first needed and stays until the card is closed.
//! Numbers are handed out from the bottom of each table, so this costs no more than the peak use.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::init::PageMapping;
use mthca_firmware_cmds::commands::{MapIcm, MapIcmAux, SetIcmSize, UnmapIcm, UnmapIcmAux};

use super::Firmware;
use super::profile::{Profile, Table};
use crate::error::{Error, Fault, Result};
use crate::platform::DmaMemory;
use crate::platform::sync::lock;

/// The largest chunk and the largest block, as with Linux's driver.
const CHUNK_SIZE: u64 = 256 * 1024;

pub struct Icm {
    chunks: Mutex<BTreeMap<u64, Chunk>>,
    _auxiliary: Auxiliary,
    firmware: Arc<Firmware>,
}

/// Host memory that backs part of ICM for as long as this lives.
pub struct Chunk {
    address: u64,
    pub memory: Arc<DmaMemory>,
    firmware: Arc<Firmware>,
}

/// The card's own page tables for ICM.
struct Auxiliary {
    _memory: DmaMemory,
    firmware: Arc<Firmware>,
}

impl Icm {
    /// Maps what firmware needs before INIT_HCA.
    pub fn new(firmware: &Arc<Firmware>, profile: &Profile) -> Result<Self> {
        let pages = firmware.run(&SetIcmSize { bytes: profile.icm_size })?;
        if pages > profile.icm_size / PAGE_SIZE as u64 {
            return Err(Error::BadFirmwareReply("size of auxiliary memory"));
        }
        let memory = firmware.allocate(pages as usize * PAGE_SIZE)?;
        lend(firmware, &memory, None, |blocks| firmware.run(&MapIcmAux { blocks }))?;
        let icm = Self {
            chunks: Mutex::default(),
            _auxiliary: Auxiliary { _memory: memory, firmware: Arc::clone(firmware) },
            firmware: Arc::clone(firmware),
        };
        for table in [&profile.eqs, &profile.multicast] {
            icm.back(table, 0..table.entries)?;
        }
        let p = profile;
        for table in [&p.mtt_segments, &p.mpts, &p.qps, &p.extended_qps, &p.cqs, &p.srqs] {
            icm.back(table, 0..table.reserved)?;
        }
        Ok(icm)
    }

    /// Makes sure that these entries of `table` are backed.
    pub fn back(&self, table: &Table, entries: Range<u32>) -> Result<()> {
        let chunk_size = table.len().min(CHUNK_SIZE);
        let first = table.address(entries.start) / chunk_size * chunk_size;
        let mut chunks = lock(&self.chunks);
        for address in (first..table.address(entries.end)).step_by(chunk_size as usize) {
            if let Entry::Vacant(place) = chunks.entry(address) {
                place.insert(Chunk::map(&self.firmware, address, chunk_size as usize)?);
            }
        }
        Ok(())
    }

    /// Writes into a backed part of ICM, within one chunk.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let chunks = lock(&self.chunks);
        let (start, chunk) = chunks.range(..=address).next_back().expect("it is backed");
        chunk.memory.write((address - start) as usize, bytes)
    }
}

impl Chunk {
    pub fn map(firmware: &Arc<Firmware>, address: u64, len: usize) -> Result<Self> {
        let memory = firmware.allocate(len)?;
        lend(firmware, &memory, Some(address), |blocks| firmware.run(&MapIcm { blocks }))?;
        Ok(Self { address, memory: Arc::new(memory), firmware: Arc::clone(firmware) })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let pages = (self.memory.len() / PAGE_SIZE) as u32;
        self.firmware.reclaim(&UnmapIcm { address: self.address, pages });
    }
}

impl Drop for Auxiliary {
    fn drop(&mut self) {
        self.firmware.reclaim(&UnmapIcmAux);
    }
}

/// Gives zeroed `memory` to the card through `command`. The card takes only naturally aligned
/// blocks.
pub fn lend(
    firmware: &Firmware,
    memory: &DmaMemory,
    icm_address: Option<u64>,
    command: impl Fn(&[PageMapping]) -> Result<()>,
) -> Result<()> {
    let blocks = blocks(memory.iova(), memory.len() as u64, icm_address);
    for (index, batch) in blocks.chunks(PageMapping::PER_COMMAND).enumerate() {
        command(batch).inspect_err(|error| {
            // The card holds the earlier batches of memory that the caller will now free.
            if let (Error::Command(error), 1..) = (error, index) {
                firmware.stop(Fault::Command(*error));
            }
        })?;
    }
    Ok(())
}

fn blocks(iova: u64, len: u64, icm_address: Option<u64>) -> Vec<PageMapping> {
    let mut blocks = Vec::new();
    let mut done = 0;
    while done < len {
        let icm = icm_address.map_or(0, |start| start + done);
        let aligned_to = ((iova + done) | icm | CHUNK_SIZE).trailing_zeros();
        let log_size = aligned_to.min((len - done).ilog2());
        blocks.push(PageMapping::new(icm, iova + done, log_size - PAGE_SIZE.ilog2()));
        done += 1 << log_size;
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_to_their_size_on_both_sides() {
        let sizes = |blocks: Vec<PageMapping>| -> Vec<u32> {
            blocks.iter().map(|block| 1 << block.log_pages()).collect()
        };
        assert_eq!(sizes(blocks(1 << 32, 133 * 4096, None)), [64, 64, 4, 1]);
        assert_eq!(sizes(blocks(0x3000, 9 * 4096, None)), [1, 4, 4]);
        assert_eq!(sizes(blocks(0x8000, 8 * 4096, Some(0x2000))), [2, 2, 2, 2]);
        assert_eq!(blocks(0x8000, 0x4000, Some(0x2000))[1], PageMapping::new(0x4000, 0xa000, 1));
    }
}
