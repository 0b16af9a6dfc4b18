//! Protection domains (PDs). The methods that create memory, queues and address handles in a domain
//! are beside the types that they create.

use std::fmt;
use std::sync::Arc;

use super::{Context, Inventory};
use crate::error::{Error, Result};
use crate::hca::{Counted, HandleKind, Hca, Id, MttPages};

/// A protection domain (PD): memory and queue pairs that belong together. A queue pair, and so its
/// peer, can reach only the memory of its own domain.
#[doc(alias("ibv_pd", "PD"))]
#[derive(Clone)]
pub struct ProtectionDomain(Arc<SharedPd>);

struct SharedPd {
    pdn: Id,
    /// The page size by which the card translates the memory that is registered in this domain.
    pages: MttPages,
    context: Arc<Context>,
    _counted: Option<Counted>,
}

impl ProtectionDomain {
    pub(crate) fn new(context: &Arc<Context>, pages: MttPages) -> Result<Self> {
        Ok(Self(Arc::new(SharedPd {
            pdn: context.hca.allocate_pd()?,
            pages,
            context: Arc::clone(context),
            _counted: context.count(HandleKind::ProtectionDomain),
        })))
    }

    pub(crate) fn number(&self) -> u32 {
        self.0.pdn.number()
    }

    /// A value that differs from that of every other live domain. The PD number would not do, as a
    /// domain of another card, or of this card before it failed, can have the same number.
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn pages(&self) -> MttPages {
        self.0.pages
    }

    pub(super) fn inventory(&self) -> &Inventory {
        &self.0.context.inventory
    }

    pub(crate) fn hca(&self) -> &Arc<Hca> {
        &self.0.context.hca
    }

    pub(super) fn count(&self, kind: HandleKind) -> Option<Counted> {
        self.0.context.count(kind)
    }

    /// Fails unless `other` is the context of this domain's card. `what` names the foreign object
    /// in the error.
    pub(super) fn check_device(&self, what: &'static str, other: &Context) -> Result<()> {
        if Arc::ptr_eq(&other.hca, self.hca()) { Ok(()) } else { Err(Error::WrongDevice(what)) }
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(&self.number()).finish()
    }
}
