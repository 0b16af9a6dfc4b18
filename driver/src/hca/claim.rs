//! Which cards this process has open, so that an open can take a failed card from its handles.
//!
//! A card that has failed and is cut off from memory has no more use for anything that its handles
//! own. So the next open detaches their platform, after which nothing that they do reaches the card.

use std::collections::BTreeMap;
use std::process;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::firmware::Firmware;
use super::handles::HandleCounts;
use crate::error::{Error, Finding, Result, Subject};
use crate::platform::sync::lock;
use crate::platform::{CardId, Platform};

/// The claim of each card's latest open.
static CLAIMS: Mutex<BTreeMap<CardId, Weak<Claim>>> = Mutex::new(BTreeMap::new());

/// The hold that one open has on its card. It does not keep the card open.
pub(super) struct Claim {
    /// Locked while the card is cut off, closed or detached, so that an open on another thread
    /// waits for the outcome.
    state: Mutex<State>,
    pub handles: Arc<HandleCounts>,
    firmware: OnceLock<Weak<Firmware>>,
    platform: Weak<dyn Platform>,
    /// A child of `fork` inherits its parent's claims, but not the registers or the DMA memory.
    process: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Working,
    /// The card has failed, and may still reach memory.
    NotCutOff,
    /// The card has failed, and can reach no memory.
    CutOff,
    Detached,
}

/// Opens `card` by calling `open`. If this process has handles of the card and the card has failed,
/// it is first taken from them. If they keep it, [`Error::Busy`] names them.
pub fn reopening<T>(card: &CardId, open: impl FnOnce() -> Result<T>) -> Result<T> {
    let latest = || {
        lock(&CLAIMS)
            .get(card)
            .and_then(Weak::upgrade)
            .filter(|claim| claim.process == process::id())
    };
    if let Some(claim) = latest() {
        claim.detach_if_failed()?;
    }
    open().map_err(|error| match error {
        Error::Busy { owner } => {
            Error::Busy { owner: latest().and_then(|claim| claim.finding()).or(owner) }
        }
        other => other,
    })
}

impl Claim {
    pub fn new(platform: &Arc<dyn Platform>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State::Working),
            handles: Arc::default(),
            firmware: OnceLock::new(),
            platform: Arc::downgrade(platform),
            process: process::id(),
        })
    }

    /// Lets later opens of the card find this claim.
    pub fn publish(self: &Arc<Self>, firmware: &Arc<Firmware>) {
        self.firmware.get_or_init(|| Arc::downgrade(firmware));
        let mut claims = lock(&CLAIMS);
        claims.retain(|_, claim| claim.strong_count() > 0);
        claims.insert(firmware.platform().card_id(), Arc::downgrade(self));
    }

    /// Calls `cut_off`, which must say whether the failed card can now reach no memory, and returns
    /// its answer.
    pub fn fail(&self, cut_off: impl FnOnce() -> bool) -> bool {
        let mut state = lock(&self.state);
        *state = if cut_off() { State::CutOff } else { State::NotCutOff };
        *state == State::CutOff
    }

    /// Calls `leave_idle` for a card whose last handle has gone, unless the card was taken from it.
    pub fn close(&self, leave_idle: impl FnOnce() -> Result<()>) -> Result<()> {
        let state = lock(&self.state);
        let result = if *state == State::Detached { Ok(()) } else { leave_idle() };
        drop(state);
        // The platform is dropped a moment after this claim. An open in that moment would find the
        // failed card busy, and no claim to take it from.
        result.and(self.detach_if_cut_off())
    }

    fn detach_if_failed(&self) -> Result<()> {
        // The service loop may not have seen a crash yet.
        let firmware = self.firmware.get().and_then(Weak::upgrade);
        if let Some(firmware) = firmware.filter(|firmware| firmware.stopped().is_none()) {
            firmware.check_error_buffer();
        }
        self.detach_if_cut_off()
    }

    fn detach_if_cut_off(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if *state != State::CutOff {
            return Ok(());
        }
        let service = self.platform.upgrade().map_or(Ok(None), |platform| platform.detach())?;
        *state = State::Detached;
        drop(state);
        // A stepped simulator will not run the old service loop again, and that loop may not have
        // told the handles of the failure yet. It calls wakers, so it must run outside the lock.
        service.inspect(|step| step());
        Ok(())
    }

    /// Why this claim keeps the card from being opened, if it does.
    fn finding(&self) -> Option<Box<Finding>> {
        let state = *lock(&self.state);
        let (reason, uncounted, remedy) = match state {
            State::Working => (
                "it has not failed",
                "a port, a connection, or a thread that is opening or closing it",
                "drop the device and everything that was made from it",
            ),
            // Posted buffers are leaked in this state, and they hold the card for good.
            State::NotCutOff => (
                "it has failed but could not be cut off from memory",
                "the buffers that it may still reach",
                "end this process, so that the kernel stops the card",
            ),
            State::CutOff => ("it failed during this open", "its dead handles", "open it again"),
            State::Detached => return None,
        };
        let holders = self.handles.describe().unwrap_or_else(|| uncounted.into());
        let detail = format!("{reason}, and this process holds it through {holders}");
        Some(Box::new(Subject::InUse.failed(detail, remedy)))
    }
}
