//! A port's IP address, its paths, and the state of its management.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use mthca_abi::wire::sa;

use crate::error::{Error, Result};
use crate::fabric::member::Member;
use crate::fabric::route::{Route, Search};
use crate::fabric::{Address, ManagementInfo, SubnetManagerInfo};
use crate::platform::Deadline;
use crate::verbs::{Mtu, Path, Port, PortInfo, PortState};

const STATE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The way to another port, as the subnet administrator gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathRecord {
    /// With its LID, service level and rate.
    pub path: Path,
    /// The largest packet payload that every link on the way carries.
    pub mtu: Mtu,
    /// The rate of the slowest link in Mb/s, unless that is newer than these cards.
    pub rate_mbps: Option<u32>,
    /// The longest that a packet may be on its way.
    pub packet_life: Duration,
}

impl Port {
    /// Waits until a subnet manager has made the port active.
    ///
    /// # Errors
    /// [`Error::LinkDown`] or [`Error::NoSubnetManager`] after `timeout`. The latter is
    /// [`Error::NeedsOpenSm`], here and in other calls, if the port's built-in manager has found a
    /// fabric that is too large for it.
    pub fn wait_active(&self, timeout: Duration) -> Result<PortInfo> {
        let member = Member::of(self);
        let deadline = Deadline::after(member.hca.platform(), timeout);
        loop {
            let info = self.info()?;
            match (info.state, deadline.remaining()) {
                (PortState::Active, _) => return Ok(info),
                (_, Some(left)) => member.hca.platform().wait(&[], left.min(STATE_POLL_INTERVAL)),
                (_, None) => return Err(member.visit(|node| node.local.no_administrator(timeout))),
            }
        }
    }

    /// Gives the port an IPv4 address in its default partition, in place of any that it had. It then
    /// answers ARP as an IPoIB interface does, so that programs on Linux's rdma_cm can connect to it
    /// and it to them. It carries no IP traffic, and does not answer `ping`.
    ///
    /// This waits until the port has joined the IPoIB broadcast group. It takes a queue pair, a
    /// completion queue and four keys of the card's [`Limits`](crate::Limits).
    ///
    /// # Errors
    /// [`Error::Invalid`] for an address that no interface can have, [`Error::LinkDown`] or
    /// [`Error::NoSubnetManager`] after `timeout`, and [`Error::Administrator`] if the subnet has no
    /// such group. The port then has no address.
    pub fn set_ip_address(&self, address: Ipv4Addr, timeout: Duration) -> Result<()> {
        if address.is_unspecified() || address.is_broadcast() || address.is_multicast() {
            return Err(Error::Invalid("an unspecified, broadcast or multicast IP address"));
        }
        let member = Member::of(self);
        member.visit(|node| node.set_ip_address(Some(address)));
        let joined = member.wait_for(
            timeout,
            &mut (),
            |(), node| match &mut node.arp {
                Some(arp) => {
                    let is_open = arp.open(&node.groups, &mut node.local);
                    is_open.map(|is_open| is_open.then_some(())).transpose()
                }
                None => Some(Err(Error::NoIpAddress { port: self.number() })),
            },
            |(), node| node.local.no_administrator(timeout),
        );
        joined.inspect_err(|_| self.clear_ip_address())
    }

    /// Takes its IP address away. Connections stay open.
    pub fn clear_ip_address(&self) {
        Member::of(self).visit(|node| node.set_ip_address(None));
    }

    /// What [`set_ip_address`](Self::set_ip_address) gave it.
    pub fn ip_address(&self) -> Option<Ipv4Addr> {
        Member::of(self).visit(|node| node.ip_address())
    }

    /// Asks the subnet administrator for the way to the port with `gid`, in the default partition.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, _cq);
    /// # let gid = port.info()?.gid;
    /// let record = port.path_record(gid, TIMEOUT)?;
    /// let handle = pd.address_handle(&port, &record.path)?;
    /// # assert_eq!(record.path.lid(), port.info()?.lid);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::UnknownGid`], [`Error::Administrator`] if it refuses the path, and [`Error::LinkDown`]
    /// or [`Error::NoSubnetManager`] by `timeout`.
    pub fn path_record(&self, gid: Ipv6Addr, timeout: Duration) -> Result<PathRecord> {
        let route = self.route(Address::Gid { gid, service_id: 0 }, 0, timeout)?;
        Ok(PathRecord {
            path: route.path,
            mtu: route.mtu,
            rate_mbps: sa::rate_mbps(route.record.rate.value()),
            packet_life: Duration::from_nanos(4096 << route.record.packet_life.value().min(31)),
        })
    }

    /// Its management traffic so far, and the connections and groups that it has now.
    pub fn management_info(&self) -> ManagementInfo {
        Member::of(self).visit(|node| node.info())
    }

    /// What its [built-in subnet manager](crate::OpenOptions::subnet_manager) is doing, if it has one.
    pub fn subnet_manager_info(&self) -> Option<SubnetManagerInfo> {
        Member::of(self).visit(|node| node.local.manager_status)
    }

    pub(super) fn route(&self, to: Address, service_id: u64, timeout: Duration) -> Result<Route> {
        let member = Member::of(self);
        let mut search = member.visit(|node| {
            Search::new(to, service_id, node.local.default_pkey_index(), &node.local)
        });
        member.wait_for(
            timeout,
            &mut search,
            |search, node| search.poll(&mut node.arp, &mut node.local),
            |search, node| search.failure(&node.local),
        )
    }
}
