//! Where datagrams go, and where they came from.

use std::fmt;
use std::net::Ipv6Addr;

use mthca_abi::card::cq::Source;
use mthca_abi::card::wqe::{AddressDestination, AddressOwner, AddressRoute, AddressVector};
use mthca_abi::wire::header::Grh;

use super::{GlobalRoute, Path, Port, ProtectionDomain};
use crate::error::Result;

/// The card's code for messages of up to 2048 bytes.
const MESSAGE_SIZE: u8 = 3;
/// What the card wants in place of a GID when there is no GRH.
const NO_GID: Ipv6Addr = Ipv6Addr::from_bits(2);

/// A [`Path`] that is ready for sending datagrams along.
///
/// Each send takes its own copy, so a handle can be dropped as soon as the send is posted.
#[derive(Clone)]
pub struct AddressHandle {
    pub(super) vector: AddressVector,
    /// That of `_domain`, one load nearer.
    pub(super) domain: usize,
    _domain: ProtectionDomain,
}

/// A datagram's destination. See [`AddressHandle::recipient`].
#[derive(Clone, Copy, Debug)]
pub struct Recipient<'a> {
    pub(super) handle: &'a AddressHandle,
    pub(super) queue_pair: u32,
    pub(super) qkey: u32,
}

/// Where a datagram came from. See [`Completion::sender`](crate::Completion::sender).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sender {
    /// The LID of its port.
    pub lid: u16,
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// The service level that the datagram came by.
    pub service_level: u8,
    /// Which of our port's LIDs it was sent to.
    pub path_bits: u8,
    /// Its global route header, if it had one.
    pub global: Option<GlobalHeader>,
}

/// A received global route header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GlobalHeader {
    /// The sender's GID.
    pub source: Ipv6Addr,
    /// One of our port's GIDs, or a multicast group's.
    pub destination: Ipv6Addr,
    /// As in IPv6.
    pub traffic_class: u8,
    /// As in IPv6, with 20 bits.
    pub flow_label: u32,
    /// The hops that it had left.
    pub hop_limit: u8,
}

impl ProtectionDomain {
    /// A handle with which this domain's [`Ud`](crate::Ud) queue pairs on `port` can send along
    /// `path`.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// use mthca::{GlobalRoute, Inline, Path, Request, StaticRate};
    ///
    /// # let (mut tx, mut rx) = pd.ud_queue_pair(&port, &cq).qkey(42).build()?.activate()?;
    /// # rx.post(pd.buffer(4)?, 1)?;
    /// # let (peer, queue_pair) = (port.info()?, tx.queue_pair());
    /// let path = Path::to(peer.lid)
    ///     .service_level(3)
    ///     .static_rate(StaticRate::Gbps2_5)
    ///     .source_path_bits(0)
    ///     .global_route(peer.gid, GlobalRoute::new().flow_label(7));
    /// let handle = pd.address_handle(&port, &path)?;
    /// tx.post(Request::send_to(Inline(b"ping"), handle.recipient(queue_pair, 42), 2).unsignaled())?;
    /// # let sender = cq.wait(TIMEOUT)?.unwrap().sender().unwrap();
    /// # assert_eq!((sender.service_level, sender.global.unwrap().flow_label), (3, 7));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::OverLimit`](crate::Error::OverLimit) or [`Error::Invalid`](crate::Error::Invalid)
    /// for an attribute out of range, and [`Error::WrongDevice`](crate::Error::WrongDevice).
    pub fn address_handle(&self, port: &Port, path: &Path) -> Result<AddressHandle> {
        self.check_device("port", &port.context)?;
        let way = path.encode(port, &port.info()?)?;
        let has_grh = way.destination.has_grh();
        let earlier_gids = (port.number() - 1) * self.hca().limits.gids as u8;
        let vector = AddressVector {
            owner: AddressOwner::new().with_pd(self.number()).with_port(port.number()),
            destination: AddressDestination::new()
                .with_lid(way.destination.lid())
                .with_source_path_bits(way.destination.source_path_bits())
                .with_has_grh(has_grh),
            route: AddressRoute::new()
                .with_message_size(MESSAGE_SIZE)
                .with_static_rate(way.timing.static_rate())
                .with_hop_limit(way.timing.hop_limit())
                .with_gid_index(if has_grh { earlier_gids + way.timing.gid_index() } else { 0 }),
            class: way.class,
            remote_gid: if has_grh { way.remote_gid } else { NO_GID.octets() },
        };
        Ok(AddressHandle { vector, domain: self.identity(), _domain: self.clone() })
    }

    /// A handle for answering a datagram that arrived on `port`.
    ///
    /// # Errors
    /// As for [`address_handle`](Self::address_handle).
    pub fn reply_handle(&self, port: &Port, sender: &Sender) -> Result<AddressHandle> {
        let path = Path::to(sender.lid).service_level(sender.service_level);
        let Some(GlobalHeader { source, destination, traffic_class, flow_label, .. }) =
            sender.global
        else {
            return self.address_handle(port, &path.source_path_bits(sender.path_bits));
        };
        // A group's datagram is answered from the port's first GID and LID.
        let (gid_index, path_bits) =
            match port.gids()?.iter().position(|&gid| gid == Some(destination)) {
                Some(index) => (index as u8, sender.path_bits),
                None => (0, 0),
            };
        let route = GlobalRoute { gid_index, traffic_class, flow_label, hop_limit: u8::MAX };
        self.address_handle(port, &path.source_path_bits(path_bits).global_route(source, route))
    }
}

impl AddressHandle {
    /// The queue pair of this number at the path's end, which takes only datagrams with its Q_Key.
    #[inline]
    pub fn recipient(&self, queue_pair: u32, qkey: u32) -> Recipient<'_> {
        Recipient { handle: self, queue_pair, qkey }
    }

    /// Every queue pair that is attached to the multicast group at the path's end.
    #[inline]
    pub fn group(&self, qkey: u32) -> Recipient<'_> {
        self.recipient(mthca_abi::card::Number::MASK, qkey)
    }
}

impl Sender {
    pub(super) fn new(source: Source, queue_pair: u32, grh: Option<&Grh>) -> Self {
        let global = grh.filter(|_| source.has_grh()).map(|grh| GlobalHeader {
            source: grh.source_gid.into(),
            destination: grh.destination_gid.into(),
            traffic_class: grh.class.traffic_class(),
            flow_label: grh.class.flow_label(),
            hop_limit: grh.hop_limit,
        });
        let (service_level, path_bits) = (source.service_level(), source.path_bits());
        Self { lid: source.lid(), queue_pair, service_level, path_bits, global }
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lid = self.vector.destination.lid();
        f.debug_struct("AddressHandle").field("lid", &lid).finish_non_exhaustive()
    }
}
