//! The state machine of a queue pair that has started sending.

use std::sync::Arc;

use mthca_abi::card::qp::{Migration, Optional, PathPort, QpState};
use mthca_abi::card::query::Capabilities;
use mthca_firmware_cmds::commands::Transition;

use super::shared::SharedQp;
use super::wiring::check_unicast;
use super::{QueuePair, ReceiveQueue, SendQueue};
use crate::error::{Error, Refused, Result};
use crate::verbs::{Connected, Mtu, Path, Port, Transport};

/// A queue pair's state on the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QueuePairState {
    /// It is not yet connected or activated.
    Init,
    /// It sends and receives.
    Ready,
    /// It is finishing the requests that it had begun when it was told to [drain](SendQueue::drain).
    Draining,
    /// It receives, and holds its other requests until it is [resumed](SendQueue::resume).
    Drained,
    /// A send on an unreliable transport has failed. It receives, and flushes its other requests
    /// until it is [resumed](SendQueue::resume).
    SendError,
    /// It flushes all requests until it is [reset](SendQueue::reset).
    Error,
}

/// Whether a connection can move to an alternate path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MigrationState {
    /// It has none, or has moved to it.
    Migrated,
    /// It has one, and waits for a packet that shows that the peer has too.
    Rearming,
    /// It moves when its path fails, or when the peer does.
    Armed,
}

/// A queue pair as the card has it at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuePairInfo {
    /// Its state.
    pub state: QueuePairState,
    /// The port that it sends from.
    pub port: u8,
    /// Its entry in the port's P_Key table.
    pub pkey_index: u16,
    /// The largest payload of its packets.
    pub mtu: Mtu,
    /// The sequence number of its next packet.
    pub send_psn: u32,
    /// Of a connection: the sequence number that it expects.
    pub receive_psn: u32,
    /// Of a connection: the LID that it sends to.
    pub peer_lid: u16,
    /// Of a connection: the number of the peer's queue pair.
    pub peer_queue_pair: u32,
    /// Of a connection: whether it has an alternate path.
    pub migration: MigrationState,
    /// Of a datagram queue pair: its Q_Key.
    pub qkey: u32,
}

impl SharedQp {
    pub fn query(&self) -> Result<QueuePairInfo> {
        let context = self.hardware.query()?;
        Ok(QueuePairInfo {
            state: match context.flags.state() {
                QpState::Init => QueuePairState::Init,
                QpState::ReadyToSend => QueuePairState::Ready,
                QpState::Draining => QueuePairState::Draining,
                QpState::Drained => QueuePairState::Drained,
                QpState::SendQueueError => QueuePairState::SendError,
                QpState::Error => QueuePairState::Error,
                _ => return Err(Error::BadFirmwareReply("queue pair state")),
            },
            port: context.path.port.number(),
            pkey_index: context.path.port.pkey_index().into(),
            mtu: Mtu::from_code(context.sizes.mtu()),
            send_psn: context.send_psn.value(),
            receive_psn: context.receive.psn(),
            peer_lid: context.path.destination.lid(),
            peer_queue_pair: context.remote_qp.value(),
            migration: match context.flags.migration() {
                Migration::Armed => MigrationState::Armed,
                Migration::Rearm => MigrationState::Rearming,
                _ => MigrationState::Migrated,
            },
            qkey: context.qkey.get(),
        })
    }

    pub fn modify(&self, transition: Transition) -> Result<()> {
        self.hardware.modify(transition, &self.context, Optional::empty())
    }

    fn require_ready(&self, action: &'static str) -> Result<QueuePairInfo> {
        match self.query()? {
            info if info.state == QueuePairState::Ready => Ok(info),
            QueuePairInfo { state, .. } => Err(Error::WrongState { action, state }),
        }
    }
}

impl<T: Transport> SendQueue<T> {
    /// Asks the card about the queue pair.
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

    /// Has the card begin no more of this queue's requests. Once those under way have finished,
    /// there is a [`QueuePairEvent::Drained`](crate::QueuePairEvent::Drained).
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(_pd, tx, _rx, _cq);
    /// tx.drain()?;
    /// assert_eq!(tx.state()?, mthca::QueuePairState::Drained);
    /// tx.resume()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongState`] unless it is [ready](QueuePairState::Ready).
    pub fn drain(&self) -> Result<()> {
        self.shared.require_ready("drain")?;
        self.shared.modify(Transition::Drain)
    }

    /// Goes on sending after it has [drained](QueuePairState::Drained), or after a
    /// [send error](QueuePairState::SendError) whose flushed requests have been polled.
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
    /// [`Error::WrongState`] in any other state, and [`Error::Outstanding`].
    pub fn resume(&self) -> Result<()> {
        match (self.state()?, self.ring.outstanding()) {
            (QueuePairState::Drained, _) => self.shared.modify(Transition::ResumeAfterDrain),
            (QueuePairState::SendError, 0) => self.shared.modify(Transition::ResumeAfterError),
            (QueuePairState::SendError, requests) => Err(Error::Outstanding { requests }),
            (state, _) => Err(Error::WrongState { action: "resume", state }),
        }
    }

    /// Puts the queue pair in the error state, so that all its requests complete as
    /// [flushed](crate::WorkError::Flushed).
    ///
    /// [Unsignalled](crate::Request::unsignaled) requests that have succeeded leave nothing to
    /// flush. If the last one posted was such, post any other afterwards to bring them back.
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    pub fn fail(&self) -> Result<()> {
        self.shared.modify(Transition::Fail)
    }

    /// Makes the queue pair as it was when built, with the same number and a new starting PSN.
    /// Every request must have been polled, for which [`fail`](Self::fail) flushes them.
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
    /// [`Error::Outstanding`], or [`Error::Invalid`] if `receive` is another queue pair's. The halves
    /// come back with either, as they were. If firmware fails, the queue pair has been dropped.
    #[allow(clippy::result_large_err, clippy::type_complexity, reason = "it has the halves")]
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
                return whole.restart().map_err(|error| Refused::new(error, None));
            }
        };
        Err(Refused::new(refusal, Some((self, receive))))
    }
}

impl<T: Connected> SendQueue<T> {
    /// Gives the connection a second path, from `port`. Once the peer has one too, and a packet has
    /// gone each way, the card moves to it if the first one fails.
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
    /// [`Error::WrongState`] unless it is [ready](QueuePairState::Ready), [`Error::WrongDevice`],
    /// [`Error::OverLimit`] or [`Error::Invalid`] for an attribute out of range, and
    /// [`Error::Unsupported`] if firmware has no path migration.
    pub fn set_alternate_path(&self, port: &Port, path: &Path) -> Result<()> {
        let shared = &self.shared;
        shared.domain.check_device("port", &port.context)?;
        shared.domain.hca().limits.require(Capabilities::PATH_MIGRATION, "path migration")?;
        shared.require_ready("set an alternate path of")?;
        let (first, mut context) = (shared.hardware.query()?.path, shared.context);
        let mut second = check_unicast(path)?.encode(port, &port.info()?)?;
        second.port = PathPort::new().with_number(port.number()).with_pkey_index(shared.pkey_index);
        second.timing.set_ack_timeout(first.timing.ack_timeout());
        second.destination.set_rnr_retries(first.destination.rnr_retries());
        context.alternate_path = second;
        context.flags.set_migration(Migration::Rearm);
        shared.hardware.modify(
            Transition::Amend,
            &context,
            Optional::ALTERNATE_PATH | Optional::MIGRATION,
        )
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
    /// // The peer does likewise. A request and its acknowledgement then arm both ends.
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
    /// [`Error::WrongState`] unless it is [ready](QueuePairState::Ready), and [`Error::Invalid`]
    /// unless it is [armed](MigrationState::Armed).
    pub fn migrate(&self) -> Result<()> {
        if self.shared.require_ready("migrate")?.migration != MigrationState::Armed {
            return Err(Error::Invalid("a migration before the alternate path is armed"));
        }
        self.shared.hardware.modify(Transition::Amend, &self.shared.context, Optional::MIGRATION)
    }
}
