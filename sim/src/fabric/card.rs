//! The handle through which a test inspects a card and injects faults into it.

use std::sync::Arc;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::command::{Opcode, Status};
use mthca_abi::card::cq::CqContext;
use mthca_abi::card::qp::QpContext;

use super::world::{PciSlot, ServiceHook};
use super::{Fabric, Function};
use crate::Model;
use crate::chip::faults::{CardFault, CommandFault, CountedFault};
use crate::chip::memory::{TptAccess, TptError};
use crate::model::CardSpec;

/// The card has an owner already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the simulated card is in use")]
pub struct Busy;

/// Why a region could not be reached.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RegionError(String);

impl From<TptError> for RegionError {
    fn from(fault: TptError) -> Self {
        Self(fault.to_string())
    }
}

/// What a card and its IOMMU hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Mappings in the IOMMU.
    pub dma_mappings: usize,
    /// The total size of the mappings in the IOMMU.
    pub pinned_bytes: u64,
    /// Mapped context memory (ICM), without the firmware area and the auxiliary ICM.
    pub context_bytes: u64,
    /// Queue pairs that are not in the reset state.
    pub queue_pairs: usize,
    /// Shared receive queues.
    pub shared_receive_queues: usize,
    /// Completion queues.
    pub completion_queues: usize,
    /// Event queues.
    pub event_queues: usize,
    /// Memory regions and windows (MPT entries).
    pub memory_keys: usize,
    /// True from RUN_FW to UNMAP_FA, or from SYS_EN to SYS_DIS.
    pub firmware_loaded: bool,
}

/// What has crossed a card's PCI bus since the fabric was built. A reset does not clear the counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transactions {
    /// Stores to the doorbell (UAR) pages.
    pub doorbells: u64,
    /// Loads from any BAR. Each stalls a processor for a round trip.
    pub register_reads: u64,
    /// The card's reads of host memory: one for each WQE, address vector, MTT entry that is not
    /// cached, doorbell record of a receive or completion queue, and data buffer of each packet.
    pub dma_reads: u64,
}

/// One card of a [`Fabric`]. `mthca::OpenOptions::open_simulated` opens it, and tests can watch it
/// and make it fail.
#[derive(Clone, Debug)]
pub struct Card {
    pub(super) fabric: Fabric,
    pub(super) index: usize,
}

impl Card {
    pub(super) fn new(fabric: Fabric, index: usize) -> Self {
        Self { fabric, index }
    }

    pub(super) fn inspect<T>(&self, at: impl FnOnce(&PciSlot) -> T) -> T {
        at(&self.fabric.runner.lock().slots[self.index])
    }

    pub(crate) fn operate<T>(&self, action: impl FnOnce(&mut PciSlot) -> T) -> T {
        self.fabric.runner.operate(|world| action(&mut world.slots[self.index]))
    }

    /// Makes the caller the card's only owner, until [`release`](Self::release).
    pub(crate) fn claim(&self) -> Result<(), Busy> {
        let taken = self.operate(|slot| std::mem::replace(&mut slot.attached, true));
        if taken { Err(Busy) } else { Ok(()) }
    }

    /// Ends DMA and interrupts, and lets another owner come. Returns the service hook, which must
    /// be dropped outside the lock, as its destructor may use the fabric.
    pub(crate) fn release(&self) -> Option<ServiceHook> {
        self.operate(|slot| {
            slot.chip.disconnect();
            slot.forget_interrupts();
            slot.attached = false;
            slot.hook.take()
        })
    }

    /// Two numbers that no other card has while this one exists.
    #[doc(hidden)]
    pub fn identity(&self) -> (usize, usize) {
        (Arc::as_ptr(&self.fabric.runner).addr(), self.index)
    }

    /// The card's model.
    pub fn model(&self) -> Model {
        self.spec().model
    }

    pub(crate) fn spec(&self) -> CardSpec {
        self.inspect(|slot| slot.chip.spec())
    }

    /// Opens the card, as a process opens a vfio device. The card stays as its last owner left it.
    #[doc(hidden)]
    pub fn attach(&self) -> Result<Function, Busy> {
        self.claim().map(|()| Function::open(self.clone()))
    }

    /// What the card holds now.
    pub fn usage(&self) -> Usage {
        self.inspect(|slot| slot.chip.usage())
    }

    /// What has crossed the card's PCI bus so far.
    pub fn transactions(&self) -> Transactions {
        self.inspect(|slot| slot.chip.transactions())
    }

    /// The largest MTT page size of any region.
    #[doc(hidden)]
    pub fn largest_page(&self) -> Option<u64> {
        self.inspect(|slot| slot.chip.core.memory.largest_page())
    }

    /// The context of a queue pair that is not in the reset state.
    #[doc(hidden)]
    pub fn qp_context(&self, qpn: u32) -> Option<QpContext> {
        self.inspect(|slot| slot.chip.qp_context(qpn))
    }

    /// The context of a completion queue, with its current producer index.
    #[doc(hidden)]
    pub fn cq_context(&self, cqn: u32) -> Option<CqContext> {
        self.inspect(|slot| slot.chip.cq_context(cqn))
    }

    /// The context of a shared receive queue as QUERY_SRQ gives it: an `SrqContext`, or on Tavor a
    /// `TavorSrqContext` and some zeros.
    #[doc(hidden)]
    pub fn srq_context(&self, srqn: u32) -> Option<Vec<u8>> {
        self.inspect(|slot| slot.chip.srq_context(srqn))
    }

    /// Reads configuration space as the card holds it, which a [`Function`] partly hides.
    #[doc(hidden)]
    pub fn read_config(&self, offset: u16, out: &mut [u8]) {
        self.inspect(|slot| slot.chip.config.read(offset, out));
    }

    /// Reads through a region's MPT and MTT entries, whatever its access rights. `key` is the lkey
    /// as a WQE would hold it.
    #[doc(hidden)]
    pub fn read_region(&self, key: u32, address: u64, out: &mut [u8]) -> Result<(), RegionError> {
        Ok(self.inspect(|slot| {
            let memory = &slot.chip.core.memory;
            memory.bus.uncounted(|| memory.read(TptAccess::Inspection, key, address, out))
        })?)
    }

    /// Writes through a region's MPT and MTT entries, whatever its access rights, so that a test or
    /// a benchmark can play the card. The last dword is written last.
    ///
    /// # Safety
    ///
    /// The driver must be prepared for the card to write those bytes: nobody holds a slice of them.
    #[allow(unsafe_code, reason = "the contract is the caller's")]
    #[doc(hidden)]
    pub unsafe fn write_region(
        &self,
        key: u32,
        address: u64,
        data: &[u8],
    ) -> Result<(), RegionError> {
        Ok(self.inspect(|slot| {
            slot.chip.core.memory.write(TptAccess::Inspection, key, address, data)
        })?)
    }

    /// Where a byte of a region lies in this process, so that a benchmark can evict it from the
    /// processor's cache.
    #[doc(hidden)]
    pub fn host_address(&self, key: u32, address: u64) -> Option<*const u8> {
        self.inspect(|slot| slot.chip.core.memory.host_address(key, address))
    }

    /// A doorbell record, if its page is mapped.
    #[doc(hidden)]
    pub fn doorbell_record(&self, uar: u32, index: u32) -> Option<[u8; 8]> {
        self.inspect(|slot| slot.chip.doorbell_record(uar, index))
    }

    /// What was last stored at `offset` in a UAR page, if the fabric has [plain
    /// doorbells](crate::FabricBuilder::plain_doorbells).
    #[doc(hidden)]
    pub fn plain_doorbell(&self, uar: u32, offset: usize) -> Option<[u8; 8]> {
        let offset = (uar as usize * PAGE_SIZE).checked_add(offset)?;
        let mut bytes = [0; 8];
        let inside = offset <= crate::chip::limits::UAR_BAR_SIZE - bytes.len();
        self.inspect(|slot| {
            slot.plain_doorbells.as_ref().filter(|_| inside)?.read(offset, &mut bytes);
            Some(bytes)
        })
    }

    /// Makes `fault` happen once, after `skip` occasions for it have passed. A planned fault
    /// outlives a reset and a change of owner.
    ///
    /// ```
    /// use mthca_sim::{CardFault, Fabric, Model};
    ///
    /// let card = Fabric::builder().card(Model::Sinai).build()?.card(0).unwrap();
    /// card.plan_fault(CardFault::CommandStalls, 2); // The third command from now.
    /// assert_eq!(card.pending_faults(), 1);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn plan_fault(&self, fault: CardFault, skip: u64) {
        self.operate(|slot| slot.chip.core.faults.by_count.push(CountedFault { fault, skip }));
    }

    /// How many planned faults have yet to happen, including those of
    /// [`fail_command`](Self::fail_command) and [`stall_command`](Self::stall_command).
    pub fn pending_faults(&self) -> usize {
        self.inspect(|slot| slot.chip.core.faults.pending())
    }

    /// Makes the next command with this opcode do nothing and end with `status`.
    pub fn fail_command(&self, opcode: Opcode, status: Status) {
        self.operate(|slot| {
            slot.chip.core.faults.by_opcode.push((opcode, CommandFault::Fail(status)))
        });
    }

    /// Makes the next command with this opcode hold the command register until a reset.
    pub fn stall_command(&self, opcode: Opcode) {
        self.operate(|slot| slot.chip.core.faults.by_opcode.push((opcode, CommandFault::Stall)));
    }

    /// Makes a shared receive queue fail and raise its catastrophic error event, and returns
    /// whether there is such a queue. Each of its queue pairs fails when it next needs a receive.
    #[must_use]
    pub fn fail_shared_receive_queue(&self, number: u32) -> bool {
        self.operate(|slot| slot.chip.fail_srq(number))
    }

    /// Advances a port's counters as traffic and errors would, and returns whether there is such a
    /// port. `amounts` are in the order of the bits of PortCounters' CounterSelect, from
    /// SymbolErrorCounter to PortRcvPkts. Each counter stops at its maximum.
    #[doc(hidden)]
    #[must_use]
    pub fn add_to_counters(&self, port: u8, amounts: [u64; 16]) -> bool {
        self.operate(|slot| slot.chip.add_to_counters(port, amounts))
    }

    /// Makes firmware refuse every request to clear the port counters, or accept them again.
    #[doc(hidden)]
    pub fn refuse_counter_clears(&self, refuse: bool) {
        self.operate(|slot| slot.chip.core.faults.refuses_counter_clears = refuse);
    }

    /// Fills the catastrophic-error buffer. Until a reset, links are down and no command ends.
    pub fn raise_fatal_error(&self) {
        self.operate(|slot| slot.chip.raise_fatal_error());
    }

    /// Asks the driver to close the card, as the kernel does when somebody unbinds it from
    /// vfio-pci. The card goes on working. Only a driver in this process hears the request. The
    /// driver reports each request as `Event::RemovalRequested`, though requests that come before
    /// it has looked count as one.
    pub fn request_removal(&self) {
        self.operate(PciSlot::raise_request);
    }

    /// Takes the card off the bus, or puts it back as it is at power-on. While it is gone, reads
    /// give all ones, writes are lost and its links are down.
    pub fn set_present(&self, present: bool) {
        self.operate(|slot| slot.chip.set_present(present));
    }
}
