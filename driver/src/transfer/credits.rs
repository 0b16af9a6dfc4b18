//! Credit-based flow control for messages. A credit stands for one receive that the peer has
//! posted, and each part of a message spends one. Credits come back in the immediate data of the
//! peer's sends ([`PartHeader`]).

use mthca_abi::wire::channel::PartHeader;

/// The credits of both directions of a channel.
pub struct Credits {
    /// How many parts we may send now.
    available: u16,
    /// The receives that the peer keeps for our parts, which is the most that `available` can be.
    peer_window: u16,
    /// How many more parts the peer may send, by the credits that we have given it.
    granted: u16,
    /// The receives that we have posted again and whose credits we have not returned yet.
    owed: u16,
    /// The receives that we keep for the peer's parts.
    window: u16,
    /// Whether both ends know short updates, which return fewer than half of the credits.
    has_short_updates: bool,
    /// How many more parts must arrive to show that the peer has taken our last short update.
    until_short_update: u32,
}

impl Credits {
    pub fn new(window: u16, peer_window: u16, has_short_updates: bool) -> Self {
        Self {
            available: peer_window,
            peer_window,
            granted: window,
            owed: 0,
            window,
            has_short_updates,
            until_short_update: 0,
        }
    }

    pub fn available_of_window(&self) -> (u16, u16) {
        (self.available, self.peer_window)
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.available > 0
    }

    /// Spends a credit on the part with `header`, and returns the part's immediate data. That also
    /// returns all the credits that we owe.
    #[inline(always)]
    pub fn spend_on_part(&mut self, header: PartHeader) -> u32 {
        self.available -= 1;
        self.attach_owed_credits(header)
    }

    /// Whether we owe enough credits to return them in a send of their own, a *credit update*,
    /// instead of with our next part. An update returns at least half the window, so at most two
    /// can be waiting at the peer, which posts `SPARE_RECEIVES` for them.
    #[inline]
    pub fn update_is_due(&self) -> bool {
        self.owed >= self.window.div_ceil(2)
    }

    /// Whether an update would be due once `count` more receives had been posted again.
    pub fn update_is_due_after(&self, count: usize) -> bool {
        usize::from(self.owed) + count >= self.window.div_ceil(2).into()
    }

    /// Whether we may return the credits that we owe though they are fewer than half. Only one such
    /// update is under way at a time, and with it the credits suffice for only one other update.
    #[inline]
    pub fn may_update_early(&self) -> bool {
        self.has_short_updates && self.owed > 0 && self.until_short_update == 0
    }

    /// Returns the immediate data of a credit update, and counts the owed credits as granted.
    pub fn take_update_header(&mut self) -> u32 {
        if !self.update_is_due() {
            self.until_short_update = u32::from(self.granted) + 1;
        }
        self.attach_owed_credits(PartHeader::new())
    }

    /// Puts the credits that we owe into `header`, and counts them as granted.
    #[inline]
    fn attach_owed_credits(&mut self, header: PartHeader) -> u32 {
        self.granted += self.owed;
        header.returning(std::mem::take(&mut self.owed)).into_bits()
    }

    /// Records that the receive which one of the peer's parts used has been posted again.
    #[inline]
    pub fn replenish(&mut self) {
        self.owed += 1;
    }

    /// Does what [`receive_header`](Self::receive_header) does for a part that returns `credits`.
    /// Returns false, having changed nothing, if that would be an error.
    #[inline(always)]
    pub fn try_receive_part(&mut self, credits: u16) -> bool {
        let is_allowed = credits <= self.peer_window - self.available && self.granted > 0;
        if is_allowed {
            self.available += credits;
            self.granted -= 1;
            self.until_short_update = self.until_short_update.saturating_sub(1);
        }
        is_allowed
    }

    /// Updates the credits by the header of a part or of a credit update, or says how the header
    /// breaks the protocol.
    #[inline]
    pub fn receive_header(&mut self, header: PartHeader) -> Result<(), &'static str> {
        let least = || if self.has_short_updates { 1 } else { self.peer_window.div_ceil(2) };
        if !header.is_part() && header.credits() < least() {
            return Err("an unknown header");
        }
        if header.credits() > self.peer_window - self.available {
            return Err("credits that it did not owe");
        }
        if !header.is_part() {
            self.available += header.credits();
        } else if !self.try_receive_part(header.credits()) {
            return Err("more than it had credits for");
        }
        Ok(())
    }
}
