//! Addressing for unreliable datagrams (UD): address handles for sending, and the sender of a
//! received datagram.

use std::fmt;
use std::net::Ipv6Addr;

use mthca_abi::card::cq::CqeSource;
use mthca_abi::card::wqe::AddressVector;
use mthca_abi::wire::header::Grh;

use super::{GlobalRoute, Path, Port, ProtectionDomain};
use crate::error::Result;

/// An address handle (AH): a [`Path`] in the form that the card needs to send datagrams along it.
///
/// Each send takes its own copy of the address, so a handle can be dropped as soon as the send is
/// posted.
#[doc(alias("ibv_ah", "AH"))]
#[derive(Clone)]
pub struct AddressHandle {
    pub(super) vector: AddressVector,
    /// The `ProtectionDomain::identity` of the handle's domain, copied here to save each post a
    /// load.
    pub(super) domain: usize,
    /// Keeps the domain alive, so that no other domain can get the same identity or PD number.
    _domain: ProtectionDomain,
}

/// A datagram's destination: an address handle, a remote queue pair and a Q_Key. See
/// [`AddressHandle::recipient`].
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
    /// The LID of the sender's port (SLID).
    #[doc(alias = "slid")]
    pub lid: u16,
    /// The number of the sender's queue pair.
    #[doc(alias = "src_qp")]
    pub queue_pair: u32,
    /// The service level (SL) that the datagram was sent with.
    #[doc(alias = "sl")]
    pub service_level: u8,
    /// The path bits of the destination LID, which say which of the local port's LIDs the datagram
    /// was sent to. They are 0 if it was sent to a multicast group.
    #[doc(alias = "dlid_path_bits")]
    pub path_bits: u8,
    /// The datagram's global route header, if it had one.
    #[doc(alias = "IBV_WC_GRH")]
    pub global: Option<GlobalHeader>,
}

/// The global route header (GRH) of a received datagram.
#[doc(alias("ibv_grh", "GRH"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GlobalHeader {
    /// The sender's GID.
    #[doc(alias = "sgid")]
    pub source: Ipv6Addr,
    /// The GID that the datagram was sent to: one of the local port's, or a multicast group's.
    #[doc(alias = "dgid")]
    pub destination: Ipv6Addr,
    /// The traffic class, as in IPv6.
    pub traffic_class: u8,
    /// The flow label, which has 20 bits as in IPv6.
    pub flow_label: u32,
    /// How many more routers the datagram could have crossed.
    pub hop_limit: u8,
}

impl ProtectionDomain {
    /// Creates an address handle with which this domain's [`Ud`](crate::Ud) queue pairs on `port`
    /// can send along `path`.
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
    #[doc(alias = "ibv_create_ah")]
    pub fn address_handle(&self, port: &Port, path: &Path) -> Result<AddressHandle> {
        self.check_device("port", &port.context)?;
        let attrs = path.ah_attrs(port, &port.info()?)?;
        let vector = attrs.address_vector(self.hca(), self.number(), port.number());
        Ok(AddressHandle { vector, domain: self.identity(), _domain: self.clone() })
    }

    /// Creates an address handle for answering a datagram that arrived on `port`.
    ///
    /// # Errors
    /// As for [`address_handle`](Self::address_handle).
    #[doc(alias("ibv_create_ah_from_wc", "ibv_init_ah_from_wc"))]
    pub fn reply_handle(&self, port: &Port, sender: &Sender) -> Result<AddressHandle> {
        let path = Path::to(sender.lid).service_level(sender.service_level);
        let Some(GlobalHeader { source, destination, traffic_class, flow_label, .. }) =
            sender.global
        else {
            return self.address_handle(port, &path.source_path_bits(sender.path_bits));
        };
        // Answer from the GID that the datagram was sent to. A multicast GID is not in the port's
        // table, so a multicast is answered from the port's first GID and base LID.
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
    /// Addresses the queue pair with the number `queue_pair` at the end of the path. That queue
    /// pair accepts a datagram only if `qkey` is its Q_Key.
    ///
    /// If the top bit of `qkey` is set, the card sends the sending queue pair's own Q_Key instead.
    #[doc(alias("remote_qpn", "remote_qkey"))]
    #[inline]
    pub fn recipient(&self, queue_pair: u32, qkey: u32) -> Recipient<'_> {
        Recipient { handle: self, queue_pair, qkey }
    }

    /// Addresses every queue pair that is attached to the multicast group at the end of the path,
    /// by the multicast QPN 0xffffff. `qkey` is as for [`recipient`](Self::recipient).
    #[inline]
    pub fn group(&self, qkey: u32) -> Recipient<'_> {
        self.recipient(mthca_abi::card::Number::MASK, qkey)
    }
}

impl Sender {
    pub(super) fn new(source: CqeSource, queue_pair: u32, grh: Option<&Grh>) -> Self {
        let global = grh.filter(|_| source.has_grh()).map(|grh| GlobalHeader {
            source: grh.sgid.into(),
            destination: grh.dgid.into(),
            traffic_class: grh.class.tclass(),
            flow_label: grh.class.flow_label(),
            hop_limit: grh.hop_limit,
        });
        // The CQE's path bits are not valid for a multicast (`completion_queue_entry.ml_path` in
        // the PRMs).
        let is_multicast = global.is_some_and(|global| global.destination.is_multicast());
        let path_bits = if is_multicast { 0 } else { source.ml_path() };
        let service_level = source.sl();
        Self { lid: source.rlid(), queue_pair, service_level, path_bits, global }
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lid = self.vector.destination.rlid();
        f.debug_struct("AddressHandle").field("lid", &lid).finish_non_exhaustive()
    }
}
