//! The manager's requests: their order, their retries, and matching responses to them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use mthca_abi::wire::mad::{Attribute, Method, Smp};

use crate::fabric::directed;

const RESPONSE_DEADLINE: Duration = Duration::from_millis(100);
const TRIES: u8 = 8;
/// The management lane has no flow control, so a switch drops what it has no room for. A request
/// that has missed a deadline no longer counts, or silent nodes would hold up the rest.
const WINDOW: usize = 4;

/// Where a node is, seen from our port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Own,
    /// The other end of our cable.
    Neighbour,
    /// At this port of the switch.
    Beyond(u8),
}

/// An attribute of a node. One request at a time is under way for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub place: Place,
    attribute: u16,
    pub modifier: u32,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub subject: Subject,
    /// What to set. A Get has nothing.
    pub change: Option<[u8; 64]>,
}

pub struct Exchange {
    port: u8,
    queued: VecDeque<Request>,
    sent: Vec<Sent>,
    /// Of all that are queued or sent.
    subjects: BTreeSet<Subject>,
    /// Transactions that were under way at the last `abandon`.
    abandoned: Vec<u64>,
    last_transaction: u64,
}

struct Sent {
    request: Request,
    /// The same for each try, so that a late response counts.
    transaction: u64,
    tries: u8,
    deadline: Duration,
}

impl Place {
    pub fn subject(self, attribute: Attribute, modifier: impl Into<u32>) -> Subject {
        Subject { place: self, attribute: attribute.0, modifier: modifier.into() }
    }
}

impl Subject {
    pub fn attribute(self) -> Attribute {
        Attribute(self.attribute)
    }

    pub fn get(self) -> Request {
        Request { subject: self, change: None }
    }

    pub fn set(self, data: [u8; 64]) -> Request {
        Request { subject: self, change: Some(data) }
    }
}

impl Exchange {
    pub fn new(port: u8) -> Self {
        let (queued, sent, subjects, abandoned) = Default::default();
        Self { port, queued, sent, subjects, abandoned, last_transaction: 0 }
    }

    /// Returns false, and drops it, if another with its subject is under way.
    pub fn push(&mut self, request: Request) -> bool {
        let is_new = self.subjects.insert(request.subject);
        self.queued.extend(is_new.then_some(request));
        is_new
    }

    pub fn has_sent_all(&self) -> bool {
        self.queued.is_empty()
    }

    pub fn under_way(&self) -> impl Iterator<Item = &Request> {
        self.queued.iter().chain(self.sent.iter().map(|sent| &sent.request))
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.sent.iter().map(|sent| sent.deadline).min()
    }

    /// A request whose last try has expired.
    pub fn take_lost(&mut self, now: Duration) -> Option<Request> {
        self.take(|sent| sent.tries == TRIES && sent.deadline <= now)
    }

    /// The request that `response` answers.
    pub fn take_answered(&mut self, response: &Smp) -> Option<Request> {
        let answers = (response.header.transaction.get(), response.header.attribute());
        self.take(|sent| (sent.transaction, sent.request.subject.attribute()) == answers)
    }

    pub fn abandon(&mut self) {
        self.abandoned = self.sent.drain(..).map(|sent| sent.transaction).collect();
        self.queued.clear();
        self.subjects.clear();
    }

    pub fn was_abandoned(&self, response: &Smp) -> bool {
        self.abandoned.contains(&response.header.transaction.get())
    }

    /// A retry that is due, or a new request if there is room.
    pub fn next_packet(&mut self, now: Duration) -> Option<Smp> {
        let is_due = |sent: &Sent| sent.tries < TRIES && sent.deadline <= now;
        if !self.sent.iter().any(is_due)
            && self.sent.iter().filter(|sent| sent.tries == 1).count() < WINDOW
        {
            let request = self.queued.pop_front()?;
            self.last_transaction += 1;
            let transaction = self.last_transaction;
            self.sent.push(Sent { request, transaction, tries: 0, deadline: now });
        }
        let sent = self.sent.iter_mut().find(|sent| is_due(sent))?;
        sent.tries += 1;
        sent.deadline = now + RESPONSE_DEADLINE;
        Some(sent.packet(self.port))
    }

    fn take(&mut self, is_meant: impl Fn(&Sent) -> bool) -> Option<Request> {
        let request = self.sent.remove(self.sent.iter().position(is_meant)?).request;
        self.subjects.remove(&request.subject);
        Some(request)
    }
}

impl Sent {
    fn packet(&self, port: u8) -> Smp {
        let Request { subject, change } = self.request;
        let route: &[u8] = match subject.place {
            Place::Own => &[],
            Place::Neighbour => &[port],
            Place::Beyond(exit) => &[port, exit],
        };
        let method = if change.is_some() { Method::Set } else { Method::Get };
        let mut smp = directed::request(route, method, subject.attribute(), subject.modifier);
        smp.header.transaction = self.transaction.into();
        smp.data = change.unwrap_or([0; 64]);
        smp
    }
}
