//! Automatic path migration. Each packet says whether its sender is in the migrated state.

use mthca_abi::card::eq::EventType;
use mthca_abi::card::qp::Migration;

use super::{QueuePair, came_by};
use crate::chip::Core;
use crate::packet::Headers;

impl QueuePair {
    pub(super) fn follow_migration(
        &mut self,
        core: &mut Core,
        port: usize,
        headers: &Headers,
    ) -> Result<(), &'static str> {
        match (self.context.flags.migration(), headers.bth.operation.migrated()) {
            (Migration::Rearm, false) => {
                self.context.flags.set_migration(Migration::Armed);
                self.set_state(core, self.state());
            }
            (Migration::Armed, true) if came_by(&self.context.alternate_path, port, headers) => {
                self.migrate(core);
            }
            (Migration::Armed, true) => {
                self.post_event(core, EventType::PathMigrationFailed);
                return Err("it asks for migration, but did not come by the alternate path");
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes the alternate path the primary one.
    pub(super) fn migrate(&mut self, core: &mut Core) {
        let context = &mut self.context;
        // Linux gives an alternate path no RNR retry count of its own.
        let rnr_retries = context.path.destination.rnr_retries();
        context.path = context.alternate_path;
        context.path.destination.set_rnr_retries(rnr_retries);
        context.flags.set_migration(Migration::Migrated);
        self.requester.retries = 0;
        self.set_state(core, self.state());
        self.post_event(core, EventType::PathMigrated);
    }
}
