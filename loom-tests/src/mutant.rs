//! What `mutate` puts around each ordering and barrier in its copy of the driver's source. The
//! variable `MUTANT` has the number of the one site to weaken.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

static CHOSEN: LazyLock<Option<u32>> = LazyLock::new(|| std::env::var("MUTANT").ok()?.parse().ok());

std::thread_local! {
    static REACHED: RefCell<BTreeSet<u32>> = RefCell::default();
}

loom::thread_local! {
    static IN_CHOSEN_CALL: Cell<bool> = Cell::new(false);
}

/// Also tells the script, once, that this model reaches the site.
pub fn is_chosen(site: u32) -> bool {
    if REACHED.with_borrow_mut(|reached| reached.insert(site)) {
        eprintln!("reached site {site}");
    }
    *CHOSEN == Some(site)
}

pub fn ordering(site: u32, written: Ordering, weaker: Ordering) -> Ordering {
    if IN_CHOSEN_CALL.with(Cell::take) {
        Ordering::Relaxed
    } else if is_chosen(site) {
        weaker
    } else {
        written
    }
}

/// Wraps the last argument of a call such as `Entry::publish`, to relax the ordering inside it for
/// this caller alone.
pub fn call<T>(site: u32, argument: T) -> T {
    if is_chosen(site) {
        IN_CHOSEN_CALL.with(|flag| flag.set(true));
    }
    argument
}
