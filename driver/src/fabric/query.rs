//! Asking again until an answer comes, as any MAD may be lost.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use mthca_abi::wire::cm;
use mthca_abi::wire::mad::{Class, Mad, MadHeader, Method, status};
use mthca_abi::wire::sa::{self, SaMad};
use zerocopy::{Immutable, IntoBytes, transmute};

use super::local::LocalPort;
use crate::verbs::MadAddress;

/// The wait for each answer, as 4.096 µs shifted left by this: about half a second.
pub const TIMEOUT_CODE: u8 = 17;
const INTERVAL: Duration = Duration::from_nanos(4096 << TIMEOUT_CODE);
/// The most that a connection request can announce.
pub const RETRIES: u8 = 15;

/// When to ask. The first time is at once.
#[derive(Default)]
pub struct Retry {
    next: Duration,
    asked: u8,
}

#[derive(PartialEq, Eq)]
pub enum Turn {
    Wait,
    Ask,
    GiveUp,
}

/// A request that is under way for as long as this lives.
pub struct Query {
    request: Mad,
    answer: Arc<Answer>,
    retry: Retry,
}

pub struct Answer {
    /// `None` for the subnet administrator, which may move.
    from: Option<MadAddress>,
    expected: (Class, Method, u16),
    mad: OnceLock<Mad>,
}

/// Every try has gone unanswered.
pub struct Silence;

impl Retry {
    pub fn turn(&mut self, local: &mut LocalPort) -> Turn {
        if !local.has_reached(self.next) {
            return Turn::Wait;
        } else if self.asked > RETRIES {
            return Turn::GiveUp;
        }
        local.counts.repeated += u64::from(self.asked > 0);
        (self.next, self.asked) = (local.now + INTERVAL, self.asked + 1);
        local.has_reached(self.next);
        Turn::Ask
    }

    /// The other side is alive, but wants time.
    pub fn start_again(&mut self, local: &LocalPort) {
        (self.next, self.asked) = (local.now + 2 * INTERVAL, 1);
    }
}

impl Query {
    /// To the subnet administrator.
    pub fn about(
        record: &(impl IntoBytes + Immutable),
        (method, attribute): (Method, u16),
        components: u64,
        local: &mut LocalPort,
    ) -> Self {
        let header = local.begin(Class::SubnetAdministration, sa::CLASS_VERSION, method, attribute);
        let mut request = SaMad { header, components: components.into(), ..SaMad::default() };
        request.data[..size_of_val(record)].copy_from_slice(record.as_bytes());
        Self::new(transmute!(request), None, (header.class, method.response(), attribute), local)
    }

    pub fn look_up(lookup: cm::Lookup, to: MadAddress, local: &mut LocalPort) -> Self {
        let (class, method) = (Class::Communication, Method::Send);
        let header = local.begin(class, cm::CLASS_VERSION, method, cm::attribute::LOOKUP);
        let expected = (class, method, cm::attribute::LOOKUP_REPLY);
        Self::new(Mad { header, data: transmute!(lookup) }, Some(to), expected, local)
    }

    fn new(
        request: Mad,
        from: Option<MadAddress>,
        expected: (Class, Method, u16),
        local: &mut LocalPort,
    ) -> Self {
        let answer = Arc::new(Answer { from, expected, mad: OnceLock::new() });
        local.queries.insert(request.header.transaction.get(), Arc::downgrade(&answer));
        Self { request, answer, retry: Retry::default() }
    }

    /// Sends it whenever that is due. Nothing is while the port is not active.
    pub fn poll(&mut self, local: &mut LocalPort) -> Option<Result<Mad, Silence>> {
        if let Some(answer) = self.answer.mad.get() {
            return Some(Ok(*answer));
        }
        match local.is_active().then(|| self.retry.turn(local))? {
            Turn::Wait => {}
            Turn::Ask => local.send(self.request, self.answer.source(local)),
            Turn::GiveUp => return Some(Err(Silence)),
        }
        None
    }
}

impl Answer {
    fn source(&self, local: &LocalPort) -> MadAddress {
        self.from.unwrap_or_else(|| local.administrator())
    }
}

/// Gives `mad` to the query that waits for it, or counts it.
pub fn deliver(mad: &Mad, from: &MadAddress, local: &mut LocalPort) {
    let MadHeader { class, method, attribute_id, transaction, .. } = mad.header;
    let waiting = local.queries.get(&transaction.get()).and_then(Weak::upgrade).filter(|answer| {
        answer.expected == (class, method, attribute_id.get())
            && answer.source(local).route.lid() == from.route.lid()
    });
    // The second is what a port says whose manager has stopped, and another may take its place.
    let not_now = mad.header.status.get() & status::BUSY != 0
        || mad.header.status == status::UNSUPPORTED_ATTRIBUTE;
    if !waiting.is_some_and(|answer| not_now || answer.mad.set(*mad).is_ok()) {
        local.counts.unsolicited += 1;
    }
    local.has_news = true;
}
