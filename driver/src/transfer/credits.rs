//! Flow control: a part of a message is sent only when the peer has a receive posted for it.

use mthca_abi::wire::channel::PartHeader;

pub struct Credits {
    /// Parts that we may send now, and when the peer has taken all that we sent.
    available: u16,
    peer_window: u16,
    /// Parts that the peer may send, as far as it has been told.
    granted: u16,
    /// Receives that are posted again, of which it has not been told.
    owed: u16,
    window: u16,
}

impl Credits {
    pub fn new(window: u16, peer_window: u16) -> Self {
        Self { available: peer_window, peer_window, granted: window, owed: 0, window }
    }

    pub fn can_send(&self) -> bool {
        self.available > 0
    }

    /// Spends a credit, and gives the part's immediate data.
    pub fn header_of_part(&mut self, is_last: bool) -> u32 {
        self.available -= 1;
        self.granting(PartHeader::new().with_is_part(true).with_is_last(is_last))
    }

    /// Whether the peer is to be told now, and not with our next part. This threshold is what bounds
    /// the spare receives.
    pub fn are_due(&self) -> bool {
        self.owed >= self.window.div_ceil(2)
    }

    /// The immediate data of a send that only tells it.
    pub fn grant(&mut self) -> u32 {
        self.granting(PartHeader::new())
    }

    fn granting(&mut self, header: PartHeader) -> u32 {
        self.granted += self.owed;
        header.with_credits(std::mem::take(&mut self.owed)).into_bits().get()
    }

    /// The receive that a part used has been posted again.
    pub fn replenish(&mut self) {
        self.owed += 1;
    }

    /// Takes in the immediate data of the peer's send, or says what is wrong with it.
    pub fn account(&mut self, immediate: u32) -> Result<PartHeader, &'static str> {
        let header = PartHeader::from_bits(immediate.into());
        let is_idle = !header.is_part() && header.credits() < self.peer_window.div_ceil(2);
        if is_idle || header.reserved() != 0 {
            return Err("an unknown header");
        }
        let available = self.available.checked_add(header.credits());
        self.available = available
            .filter(|&sum| sum <= self.peer_window)
            .ok_or("credits that it did not owe")?;
        let granted = self.granted.checked_sub(header.is_part().into());
        self.granted = granted.ok_or("more than it had credits for")?;
        Ok(header)
    }
}
