//! A queue pair's state.

/// A queue pair's state on the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "status-socket", serde(rename_all = "snake_case"))]
#[non_exhaustive]
#[doc(alias = "ibv_qp_state")]
pub enum QueuePairState {
    /// Init: the queue pair is not yet connected or activated.
    #[doc(alias = "IBV_QPS_INIT")]
    Init,
    /// Ready to send (RTS): the queue pair sends and receives.
    #[doc(alias = "IBV_QPS_RTS")]
    Ready,
    /// Send queue drain (SQD): the queue pair is finishing the requests that it had begun when it
    /// was told to [drain](crate::SendQueue::drain).
    #[doc(alias = "IBV_QPS_SQD")]
    Draining,
    /// SQD, with the drain complete: the queue pair receives, and holds its send queue's requests
    /// until it is [resumed](crate::SendQueue::resume).
    Drained,
    /// Send queue error (SQE): a send on an unreliable transport has failed. The queue pair
    /// receives, and flushes its send queue's requests until it is
    /// [resumed](crate::SendQueue::resume).
    #[doc(alias = "IBV_QPS_SQE")]
    SendError,
    /// Error: the queue pair flushes all requests until it is [reset](crate::SendQueue::reset).
    #[doc(alias = "IBV_QPS_ERR")]
    Error,
    /// Reset, which only a [snapshot](crate::status) of a libibverbs program shows.
    #[doc(alias = "IBV_QPS_RESET")]
    Reset,
    /// Ready to receive (RTR), but not to send. Only a [snapshot](crate::status) tells this from
    /// [`Init`](Self::Init).
    #[doc(alias = "IBV_QPS_RTR")]
    ReadyToReceive,
}
