//! A pool of values, such as buffers, that one owner lends out and that return by being dropped on
//! any thread.
//!
//! Dropping a value pushes it on a lock-free stack. The owner never pops single nodes but takes the
//! whole stack at once, so the stack has no ABA problem.
//!
//! A lent value can be turned into shares, and then returns when the last share is dropped.
//!
//! A [`Pool`] has a fixed set of values. A [`GrowingPool`] puts new values into reused nodes.

#![allow(unsafe_code)]

use std::iter;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::platform::sync::{Arc, AtomicPtr, AtomicU32};

/// A value and its place in a list. The alignment keeps the first 64 bytes of the value in one
/// cache line.
#[repr(C, align(64))]
struct PoolNode<T> {
    value: T,
    next: *mut PoolNode<T>,
    returns: Arc<Returns<T>>,
    /// How many [`Share`]s point to the node. It means nothing while the node is not shared.
    shares: AtomicU32,
    /// The node's number in its pool.
    index: u32,
}

/// Where a dropped node goes.
struct Returns<T> {
    /// The top of a stack of returned nodes, or [`closed`] if no plain pool takes them.
    top: AtomicPtr<PoolNode<T>>,
    /// Only a drop that finds the stack closed looks here, so a plain pool pays nothing for it.
    detour: Option<Detour<T>>,
}

/// The way back to a [`GrowingPool`]. Its nodes point to a stack that is always closed, so each drop
/// takes the slow path, which clears the value and pushes the node on the pool's real stack.
struct Detour<T> {
    clear: fn(&mut T),
    returns: Arc<Returns<T>>,
}

/// The owner's end of a pool.
pub struct Pool<T> {
    /// The list of nodes to lend next. Nothing else points to them.
    ready: *mut PoolNode<T>,
    /// The stack of nodes that have been returned since `ready` was last refilled.
    returns: Arc<Returns<T>>,
}

/// A pool that is given a new value for each loan, and reuses only the nodes. A dropped value is
/// cleared at once, on the thread that drops it, so it keeps nothing alive while it waits.
pub struct GrowingPool<T> {
    dropped: Pool<T>,
    /// The nodes whose return [`reclaim`](Self::reclaim) has reported. It has room for all nodes.
    spare: Vec<Lent<T>>,
    detour: Arc<Returns<T>>,
    node_count: u32,
}

/// A value on loan from a [`Pool`]. It is one pointer, and owns its node as a `Box` would.
pub struct Lent<T>(NonNull<PoolNode<T>>);

/// One of several owners of a value on loan, as an `Arc` would be. It needs no allocation, because
/// the count is in the node.
pub struct Share<T>(NonNull<PoolNode<T>>);

// SAFETY: each node has one owner at a time. A borrower's last use of a node comes before the
// release that pushes it, and the pool's next use comes after the acquire that takes the stack.
unsafe impl<T: Send> Send for Pool<T> {}
// SAFETY: a shared reference gives only the links and indices of nodes, and none of their values.
unsafe impl<T: Send> Sync for Pool<T> {}
// SAFETY: a `Lent` is the only owner of its value, as a `Box<T>` is, and the stack that it returns
// to is atomic.
unsafe impl<T: Send> Send for Lent<T> {}
// SAFETY: `&Lent<T>` gives access to nothing but `&T`.
unsafe impl<T: Sync> Sync for Lent<T> {}
// SAFETY: as for an `Arc<T>`, shares give `&T` to several threads, and any of them may be the last.
unsafe impl<T: Send + Sync> Send for Share<T> {}
// SAFETY: `&Share<T>` gives access to `&T` and to another share, which the bounds allow for.
unsafe impl<T: Send + Sync> Sync for Share<T> {}

/// The top of a stack whose pool is gone. No node has this address.
fn closed<T>() -> *mut PoolNode<T> {
    ptr::without_provenance_mut(1)
}

impl<T> PoolNode<T> {
    fn allocate(value: T, index: u32, returns: Arc<Returns<T>>) -> NonNull<Self> {
        let (next, shares) = (ptr::null_mut(), AtomicU32::new(0));
        Box::leak(Box::new(Self { value, next, returns, shares, index })).into()
    }
}

impl<T> Returns<T> {
    fn new(top: *mut PoolNode<T>, detour: Option<Detour<T>>) -> Arc<Self> {
        Arc::new(Self { top: AtomicPtr::new(top), detour })
    }
}

/// Pushes `node` on the stack whose top is `stack`. Returns false if that stack is closed.
///
/// # Safety
/// The caller must own `node`. After a successful push it must use neither the node nor the stack,
/// as the pool may free both.
#[inline(always)]
unsafe fn push<T>(stack: &AtomicPtr<PoolNode<T>>, node: *mut PoolNode<T>) -> bool {
    let mut top = stack.load(Relaxed);
    while top != closed() {
        // SAFETY: no other thread can reach the node until the exchange below succeeds.
        unsafe { (*node).next = top };
        match stack.compare_exchange_weak(top, node, Release, Relaxed) {
            Ok(_) => return true,
            Err(newer) => top = newer,
        }
    }
    false
}

impl<T> Pool<T> {
    /// Makes a pool of `values`, of which the last is lent first.
    pub fn new(values: impl IntoIterator<Item = T>) -> Self {
        let mut pool =
            Self { ready: ptr::null_mut(), returns: Returns::new(ptr::null_mut(), None) };
        for (index, value) in (0..).zip(values) {
            let node = PoolNode::allocate(value, index, Arc::clone(&pool.returns)).as_ptr();
            // SAFETY: the node is new, so nothing else points to it.
            unsafe { (*node).next = pool.ready };
            pool.ready = node;
        }
        pool
    }

    /// The [index](Lent::index) of each value that is not on loan.
    pub fn available(&self) -> impl Iterator<Item = u32> {
        let lists = [self.ready, self.returns.top.load(Acquire)];
        // SAFETY: only `&mut self` takes a node out of either list or changes it there. A returned
        // node was last written before its push, which the load above has acquired.
        let node_at = |node: *mut PoolNode<T>| unsafe { node.as_ref() };
        let list = move |first| iter::successors(node_at(first), move |node| node_at(node.next));
        lists.into_iter().flat_map(list).map(|node| node.index)
    }

    /// Lends a value, or returns `None` if all are on loan.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Lent<T>> {
        if self.ready.is_null() {
            self.ready = self.returns.top.swap(ptr::null_mut(), Acquire);
        }
        let node = NonNull::new(self.ready)?;
        // SAFETY: the nodes of the `ready` list are allocated, and only this pool points to them.
        self.ready = unsafe { node.as_ref() }.next;
        Some(Lent(node))
    }

    /// Like [`take`](Self::take), but first passes `on_return` the [index](Lent::index) of each
    /// value that has come back since the last call.
    #[inline]
    pub fn reclaim_and_take(&mut self, mut on_return: impl FnMut(u32)) -> Option<Lent<T>> {
        // The load spares most calls the swap, which is a locked instruction.
        let has_returns = !self.returns.top.load(Relaxed).is_null();
        let mut list = if has_returns {
            self.returns.top.swap(ptr::null_mut(), Acquire)
        } else {
            ptr::null_mut()
        };
        // SAFETY: the swap has made this pool the only owner of the returned nodes.
        while let Some(node) = unsafe { list.as_mut() } {
            on_return(node.index);
            let next = std::mem::replace(&mut node.next, self.ready);
            (self.ready, list) = (list, next);
        }
        // `take` would lend a node that has come back since the swap, unseen by `on_return`.
        (!self.ready.is_null()).then(|| self.take())?
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        for mut list in [self.ready, self.returns.top.swap(closed(), Acquire)] {
            while !list.is_null() {
                // SAFETY: every node came from a `Box`. The pool owns the `ready` list, and the
                // swap has given it the returned nodes and closed the stack to further pushes.
                list = unsafe { Box::from_raw(list) }.next;
            }
        }
    }
}

impl<T> GrowingPool<T> {
    /// An empty pool, which passes each dropped value to `clear`.
    pub fn new(clear: fn(&mut T)) -> Self {
        let dropped = Pool::new([]);
        let detour = Detour { clear, returns: Arc::clone(&dropped.returns) };
        let detour = Returns::new(closed(), Some(detour));
        Self { dropped, spare: Vec::new(), detour, node_count: 0 }
    }

    /// Lends `value`. This allocates only if no node is spare, and a new node has the next
    /// [index](Lent::index) from 0.
    pub fn lend(&mut self, value: T) -> Lent<T> {
        if let Some(mut lent) = self.spare.pop() {
            *lent = value;
            return lent;
        }
        let index = self.node_count;
        self.node_count += 1;
        self.spare.reserve(self.node_count as usize);
        Lent(PoolNode::allocate(value, index, Arc::clone(&self.detour)))
    }

    /// Makes the node of one dropped value spare, and returns its [index](Lent::index).
    pub fn reclaim(&mut self) -> Option<u32> {
        // The load spares most calls the swap in `take`, which is a locked instruction.
        if self.dropped.ready.is_null() && self.dropped.returns.top.load(Relaxed).is_null() {
            return None;
        }
        Some(self.spare.push_mut(self.dropped.take()?).index())
    }
}

impl<T> Lent<T> {
    /// Wraps a value that belongs to no pool, and is freed when it is dropped.
    pub fn without_pool(value: T) -> Self {
        Self(PoolNode::allocate(value, 0, Returns::new(closed(), None)))
    }

    /// The node's number in its pool. A [`Pool`] numbers its values in the order that it got them.
    #[inline]
    pub fn index(&self) -> u32 {
        // SAFETY: a `Lent` is the only owner of its node.
        unsafe { self.0.as_ref() }.index
    }

    /// Turns the loan into its first share.
    #[inline]
    pub fn share(self) -> Share<T> {
        let share = Share(ManuallyDrop::new(self).0);
        share.count().store(1, Relaxed);
        share
    }
}

impl<T> Share<T> {
    #[inline]
    fn count(&self) -> &AtomicU32 {
        // SAFETY: the node stays allocated while it has a share.
        unsafe { &(*self.0.as_ptr()).shares }
    }

    /// Turns the last share back into a loan. Any other share comes back as the error.
    #[inline]
    pub fn into_lent(self) -> Result<Lent<T>, Self> {
        // The acquire orders the other shares' last reads before the new owner's writes.
        if self.count().load(Acquire) == 1 {
            Ok(Lent(ManuallyDrop::new(self).0))
        } else {
            Err(self)
        }
    }
}

impl<T> Clone for Share<T> {
    #[inline]
    fn clone(&self) -> Self {
        // A count that wrapped around would free the value under its owners. Like `Arc`, this
        // aborts long before that, which only a program that leaks shares can reach.
        if self.count().fetch_add(1, Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
        Self(self.0)
    }
}

impl<T> Deref for Share<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the node stays allocated while it has a share, and no share changes the value.
        unsafe { &(*self.0.as_ptr()).value }
    }
}

impl<T> Drop for Share<T> {
    #[inline]
    fn drop(&mut self) {
        // Each share releases its reads of the value, and the last one acquires them all.
        if self.count().fetch_sub(1, AcqRel) == 1 {
            drop(Lent(self.0));
        }
    }
}

impl<T> Deref for Lent<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a `Lent` is the only owner of its node, which stays allocated until it is
        // dropped.
        unsafe { &self.0.as_ref().value }
    }
}

impl<T> DerefMut for Lent<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: a `Lent` is the only owner of its node, and this one is borrowed mutably.
        unsafe { &mut self.0.as_mut().value }
    }
}

impl<T> Drop for Lent<T> {
    #[inline]
    fn drop(&mut self) {
        let node = self.0.as_ptr();
        // SAFETY: this `Lent` still owns the node, whose `Arc` keeps the stack alive. It goes on
        // owning the node only if the push fails.
        unsafe {
            let returns: &Returns<T> = &(*node).returns;
            if !push(&returns.top, node) {
                detour_or_free(node);
            }
        }
    }
}

/// The rest of a drop. It is out of line, so that the return to a pool is short enough to inline.
///
/// # Safety
/// The caller must own `node`, and use it no more.
#[cold]
#[inline(never)]
unsafe fn detour_or_free<T>(node: *mut PoolNode<T>) {
    // SAFETY: the caller owns the node, which came from a `Box` and keeps both stacks alive. Nothing
    // is used after a successful push.
    unsafe {
        let returns: &Returns<T> = &(*node).returns;
        if let Some(detour) = &returns.detour {
            (detour.clear)(&mut (*node).value);
            if push(&detour.returns.top, node) {
                return;
            }
        }
        drop(Box::from_raw(node));
    }
}
