//! Querying a queue pair, and changing its state once it has reached RTS: draining, failing,
//! resetting and path migration.

use std::sync::Arc;

use mthca_abi::card::query::DevLimFlags;

use super::modifier::check_unicast;
use super::shared::SharedQp;
use super::{QueuePair, ReceiveQueue, SendQueue};
use crate::error::{Error, QueuePairState, Refused, Result};
use crate::hca::{AltPath, MigrationState, QpChanges, Transition};
use crate::verbs::{Connected, Mtu, Path, Port, Transport};

/// The attributes of a queue pair, as the card reports them at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_attr")]
pub struct QueuePairInfo {
    /// The queue pair's state.
    #[doc(alias = "qp_state")]
    pub state: QueuePairState,
    /// The port that the queue pair sends from.
    #[doc(alias = "port_num")]
    pub port: u8,
    /// The queue pair's entry in the port's P_Key table.
    pub pkey_index: u16,
    /// The largest payload of a packet: the path MTU.
    #[doc(alias = "path_mtu")]
    pub mtu: Mtu,
    /// The packet sequence number (PSN) of the next packet to be sent.
    #[doc(alias = "sq_psn")]
    pub send_psn: u32,
    /// For a connection, the PSN that the peer's next packet should have.
    #[doc(alias = "rq_psn")]
    pub receive_psn: u32,
    /// For a connection, the LID that packets are sent to.
    #[doc(alias = "dlid")]
    pub peer_lid: u16,
    /// For a connection, the number of the peer's queue pair.
    #[doc(alias = "dest_qp_num")]
    pub peer_queue_pair: u32,
    /// For a connection, whether it can move to an alternate path.
    #[doc(alias = "path_mig_state")]
    pub migration: MigrationState,
    /// For a datagram queue pair, the Q_Key that a datagram must carry to be received.
    pub qkey: u32,
}

impl SharedQp {
    pub fn query(&self) -> Result<QueuePairInfo> {
        let queried = self.state_machine().query()?;
        Ok(QueuePairInfo {
            state: queried.public_state()?,
            port: queried.primary_path.port,
            pkey_index: queried.primary_path.pkey_index.into(),
            mtu: Mtu::from_code(queried.path_mtu),
            send_psn: queried.sq_psn,
            receive_psn: queried.rq_psn,
            peer_lid: queried.primary_path.dlid,
            peer_queue_pair: queried.dest_qpn,
            migration: queried.migration,
            qkey: queried.qkey,
        })
    }

    /// Queries the QP, and refuses `action` unless the state is RTS.
    fn require_rts(&self, action: &'static str) -> Result<QueuePairInfo> {
        match self.query()? {
            info if info.state == QueuePairState::Ready => Ok(info),
            QueuePairInfo { state, .. } => Err(Error::WrongState { action, state }),
        }
    }
}

impl<T: Transport> SendQueue<T> {
    /// Asks the card for the queue pair's attributes.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(_pd, tx, _rx, _cq);
    /// let info = tx.info()?;
    /// assert_eq!((info.state, info.port), (mthca::QueuePairState::Ready, 1));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    #[doc(alias = "ibv_query_qp")]
    pub fn info(&self) -> Result<QueuePairInfo> {
        self.shared.query()
    }

    /// Asks the card for the queue pair's state.
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    pub fn state(&self) -> Result<QueuePairState> {
        Ok(self.info()?.state)
    }

    /// Tells the card to start no more of this queue's requests, which is the send queue drained
    /// (SQD) state. Once the requests that are under way have finished, there is a
    /// [`QueuePairEvent::Drained`](crate::QueuePairEvent::Drained).
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(_pd, tx, _rx, _cq);
    /// tx.drain()?;
    /// // Or wait for the event.
    /// while tx.state()? == mthca::QueuePairState::Draining {}
    /// tx.resume()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongState`] unless the queue pair is [ready](QueuePairState::Ready).
    #[doc(alias("ibv_modify_qp", "IBV_QPS_SQD"))]
    pub fn drain(&self) -> Result<()> {
        self.shared.require_rts("drain")?;
        self.shared.state_machine().run(Transition::Rts2Sqd)
    }

    /// Returns the queue pair to the ready-to-send (RTS) state after it has
    /// [drained](QueuePairState::Drained), or after a [send error](QueuePairState::SendError) whose
    /// flushed requests have been polled.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// use mthca::{Inline, Path, QueuePairState, WorkError};
    ///
    /// let (mut tx, _rx) = pd.ud_queue_pair(&port, &cq).build()?.activate()?;
    /// let handle = pd.address_handle(&port, &Path::to(port.info()?.lid))?;
    /// let to = handle.recipient(tx.queue_pair(), 42);
    /// tx.send_to(pd.buffer(4096)?, to, 1)?; // Longer than a packet.
    /// tx.send_to(Inline(b"next"), to, 2)?;
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().result, Err(WorkError::LocalLength));
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().result, Err(WorkError::Flushed));
    /// assert_eq!(tx.state()?, QueuePairState::SendError);
    ///
    /// tx.resume()?;
    /// tx.send_to(Inline(b"next"), to, 2)?;
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().result, Ok(()));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongState`] in any other state, and [`Error::Outstanding`] if flushed requests
    /// have not been polled yet.
    #[doc(alias = "ibv_modify_qp")]
    pub fn resume(&self) -> Result<()> {
        match (self.state()?, self.ring.outstanding()) {
            (QueuePairState::Drained, _) => self.shared.state_machine().run(Transition::Sqd2Rts),
            (QueuePairState::SendError, 0) => {
                self.shared.state_machine().run(Transition::SqErr2Rts)
            }
            (QueuePairState::SendError, requests) => Err(Error::Outstanding { requests }),
            (state, _) => Err(Error::WrongState { action: "resume", state }),
        }
    }

    /// Puts the queue pair in the error state, so that all its requests complete as
    /// [flushed](crate::WorkError::Flushed).
    ///
    /// The completions may come a moment after this returns. Requests that are posted later are
    /// flushed too, a receive within about 30 ms.
    ///
    /// An [unsignalled](crate::Request::unsignaled) request that has already succeeded is not
    /// flushed, and comes back only with a later completion. If the last request posted was
    /// unsignalled, post any other request after this call to bring the earlier ones back.
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    #[doc(alias("ibv_modify_qp", "IBV_QPS_ERR"))]
    pub fn fail(&self) -> Result<()> {
        self.shared.state_machine().run(Transition::Any2Err)
    }

    /// Resets the queue pair, and returns it as it was when built, with the same number and a new
    /// starting PSN. Every request must have been polled first. Use [`fail`](Self::fail) to flush
    /// those that have not completed.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, tx, rx, cq);
    /// rx.post(pd.buffer(64)?, 1)?;
    /// tx.fail()?;
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().result, Err(mthca::WorkError::Flushed));
    /// let number = tx.queue_pair();
    /// assert_eq!(tx.reset(rx)?.number(), number);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Outstanding`] if a request has not been polled, or [`Error::Invalid`] if `receive`
    /// belongs to another queue pair. With either error both halves come back unchanged. If
    /// firmware fails, the queue pair has been dropped.
    #[allow(clippy::result_large_err, clippy::type_complexity, reason = "it has the halves")]
    #[doc(alias("ibv_modify_qp", "IBV_QPS_RESET"))]
    pub fn reset(
        self,
        receive: ReceiveQueue<T>,
    ) -> Result<QueuePair<T>, Refused<Option<(Self, ReceiveQueue<T>)>, Error>> {
        let shared = Arc::clone(&self.shared);
        let refusal = match (Arc::ptr_eq(&shared, &receive.shared), shared.outstanding()) {
            (false, _) => Error::Invalid("a reset with halves of two queue pairs"),
            (true, requests @ 1..) => Error::Outstanding { requests },
            (true, 0) => {
                drop((self, receive));
                let whole = Arc::into_inner(shared).expect("only its halves hold a queue pair");
                return QueuePair::restart(whole).map_err(|error| Refused::new(error, None));
            }
        };
        Err(Refused::new(refusal, Some((self, receive))))
    }
}

impl<T: Connected> SendQueue<T> {
    /// Gives the connection an alternate path from `port`, for automatic path migration (APM). Once
    /// the peer has an alternate path too, and a packet has gone each way, the card moves to the
    /// alternate path if the primary one fails.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// # let qp = pd.rc_queue_pair(&port, &cq).build()?;
    /// # let peer = qp.endpoint()?;
    /// # let (tx, _rx) = qp.connect(peer)?;
    /// tx.set_alternate_path(&port, &mthca::Path::to(peer.lid).service_level(1))?;
    /// assert_eq!(tx.info()?.migration, mthca::MigrationState::Rearming);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongState`] unless the queue pair is [ready](QueuePairState::Ready),
    /// [`Error::WrongDevice`], [`Error::OverLimit`] or [`Error::Invalid`] for an attribute out of
    /// range, [`Error::NotInPartition`] if `port` is not in the connection's partition, and
    /// [`Error::Unsupported`] if firmware has no path migration.
    #[doc(alias("ibv_modify_qp", "alt_ah_attr"))]
    pub fn set_alternate_path(&self, port: &Port, path: &Path) -> Result<()> {
        let shared = &self.shared;
        shared.domain.check_device("port", &port.context)?;
        shared.domain.hca().limits.require(DevLimFlags::AUTO_PATH_MIG, "path migration")?;
        shared.require_rts("set an alternate path of")?;
        let primary = shared.state_machine().query()?.primary_path;
        let path = check_unicast(path)?.ah_attrs(port, &port.info()?)?;
        let mut pkey_index = primary.pkey_index;
        if port.number() != primary.port {
            // The other port may have the same partition at another index.
            let pkey =
                Port::new(&port.context, primary.port)?.partitions()?.pkey(pkey_index.into());
            pkey_index = port.partitions()?.index_of(pkey)? as u8;
        }
        let alt_path = Some(AltPath {
            path,
            port: port.number(),
            pkey_index,
            ack_timeout: primary.ack_timeout,
            rnr_retry: primary.rnr_retry,
        });
        let migration = Some(MigrationState::Rearming);
        let changes = QpChanges { alt_path, migration, ..QpChanges::default() };
        shared.state_machine().modify(Transition::Rts2Rts, &changes)
    }

    /// Moves to the alternate path now. The peer follows at the next packet.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// use mthca::{Inline, MigrationState, Path, access};
    ///
    /// # let qp = pd.rc_queue_pair(&port, &cq).build()?;
    /// # let peer = qp.endpoint()?;
    /// # let (mut tx, _rx) = qp.connect(peer)?;
    /// # let region = pd.region(4, access::Write)?;
    /// tx.set_alternate_path(&port, &Path::to(peer.lid).service_level(1))?;
    /// // The peer sets one too. A request and its acknowledgement then arm both ends.
    /// tx.write(Inline(b"ping"), region.remote(), 1)?;
    /// cq.wait(TIMEOUT)?;
    /// assert_eq!(tx.info()?.migration, MigrationState::Armed);
    ///
    /// tx.migrate()?;
    /// assert_eq!(tx.info()?.migration, MigrationState::Migrated);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongState`] unless the queue pair is [ready](QueuePairState::Ready), and
    /// [`Error::Invalid`] unless its alternate path is [armed](MigrationState::Armed).
    #[doc(alias = "ibv_modify_qp")]
    pub fn migrate(&self) -> Result<()> {
        if self.shared.require_rts("migrate")?.migration != MigrationState::Armed {
            return Err(Error::Invalid("a migration before the alternate path is armed"));
        }
        let changes =
            QpChanges { migration: Some(MigrationState::Migrated), ..QpChanges::default() };
        self.shared.state_machine().modify(Transition::Rts2Rts, &changes)
    }
}
