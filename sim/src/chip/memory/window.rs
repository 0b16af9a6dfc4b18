//! Binding memory windows.

use mthca_abi::card::memory::MptEntry;
use mthca_abi::card::wqe::BindSegment;

use super::{Access, Fault, Memory};
use crate::violation::Checked;

impl Memory {
    /// Binds, rebinds or unbinds the window that the new key's index names.
    pub(in crate::chip) fn bind(&mut self, pd: u32, request: &BindSegment) -> Result<(), Fault> {
        let key = self.table_key(request.new_key.get());
        self.require_sinai_rule(key)?;
        let window = self.regions.get(self.tables.mpts.index(key)).map(|window| window.entry);
        let old = window.filter(|entry| !entry.flags.region() && entry.pd.value() == pd);
        let old = old.ok_or(Fault::Denied("the key names no window of this protection domain"))?;

        let region_key = self.table_key(request.region_key.get());
        if request.length != 0 {
            let stays = old.length != 0 && old.region_key == region_key;
            self.check_binding(pd, request, stays)?;
        } else if self
            .find(region_key)
            .is_none_or(|region| !region.entry.flags.region() || region.entry.pd.value() != pd)
        {
            return Err(Fault::Denied(
                "even an unbind must name a region of this protection domain",
            ));
        }
        self.detach_window(&old)?;
        if request.length != 0 {
            self.edit(region_key, |region| region.window_count += 1)?;
        }
        Ok(self.edit(key, |window| {
            (window.key, window.region_key) = (key.into(), region_key.into());
            (window.start, window.length) = (request.address, request.length);
            window.flags.set_remote_read(request.access.remote_read());
            window.flags.set_remote_write(request.access.remote_write());
            window.flags.set_atomic(request.access.atomic());
        })?)
    }

    /// `stays` if the window is bound to that region already.
    fn check_binding(&self, pd: u32, request: &BindSegment, stays: bool) -> Result<(), Fault> {
        let writes = request.access.remote_write() || request.access.atomic();
        let access = if writes { Access::LocalWrite(pd) } else { Access::LocalRead(pd) };
        let (key, address) = (request.region_key.get(), request.address.get());
        let region = self.region(access, key, address, request.length.get())?.entry;
        let (count, limit) = (region.window_count.get(), region.window_limit.get());
        if !region.flags.bindable() {
            Err(Fault::Denied("the region does not allow windows"))
        } else if !stays && limit != 0 && count >= limit {
            Err(Fault::Denied("the region has all the windows that it allows"))
        } else {
            Ok(())
        }
    }

    /// If `entry` is a bound window's, takes it off its region's count.
    pub(super) fn detach_window(&mut self, entry: &MptEntry) -> Checked {
        if entry.flags.region() || entry.length == 0 {
            return Ok(());
        }
        self.edit(entry.region_key.get(), |region| region.window_count -= 1)
    }

    fn edit(&mut self, table_key: u32, change: impl FnOnce(&mut MptEntry)) -> Checked {
        let index = self.tables.mpts.index(table_key);
        let Some(region) = self.regions.get_mut(index) else { return Ok(()) };
        change(&mut region.entry);
        let entry = region.entry;
        self.store(self.tables.mpts.entry(index).start, &entry)
    }
}
