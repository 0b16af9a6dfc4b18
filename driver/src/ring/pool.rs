//! A pool of values, such as buffers, that one owner lends out and that return by being dropped on
//! any thread.
//!
//! Dropping a value pushes it on a lock-free stack. The owner never pops single nodes but takes the
//! whole stack at once, so the stack has no ABA problem.
//!
//! A lent value can be turned into shares, and then returns when the last share is dropped.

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
    /// The top of the pool's stack of returned nodes, or [`closed`] if there is no pool to return
    /// to.
    returns: Arc<AtomicPtr<PoolNode<T>>>,
    /// How many [`Share`]s point to the node. It means nothing while the node is not shared.
    shares: AtomicU32,
    /// The value's place among those that the pool was made of.
    index: u32,
}

/// The owner's end of a pool.
pub struct Pool<T> {
    /// The list of nodes to lend next. Nothing else points to them.
    ready: *mut PoolNode<T>,
    /// The top of the stack of nodes that have been returned since `ready` was last refilled.
    returns: Arc<AtomicPtr<PoolNode<T>>>,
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

impl<T> Pool<T> {
    /// Makes a pool of `values`, of which the last is lent first.
    pub fn new(values: impl IntoIterator<Item = T>) -> Self {
        let mut pool = Self { ready: ptr::null_mut(), returns: Arc::new(AtomicPtr::default()) };
        for (index, value) in (0..).zip(values) {
            let (next, returns) = (pool.ready, Arc::clone(&pool.returns));
            let node = PoolNode { value, next, returns, shares: AtomicU32::new(0), index };
            pool.ready = Box::into_raw(Box::new(node));
        }
        pool
    }

    /// The [index](Lent::index) of each value that is not on loan.
    pub fn available(&self) -> impl Iterator<Item = u32> {
        let lists = [self.ready, self.returns.load(Acquire)];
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
            self.ready = self.returns.swap(ptr::null_mut(), Acquire);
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
        let has_returns = !self.returns.load(Relaxed).is_null();
        let mut list =
            if has_returns { self.returns.swap(ptr::null_mut(), Acquire) } else { ptr::null_mut() };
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
        for mut list in [self.ready, self.returns.swap(closed(), Acquire)] {
            while !list.is_null() {
                // SAFETY: every node came from a `Box`. The pool owns the `ready` list, and the
                // swap has given it the returned nodes and closed the stack to further pushes.
                list = unsafe { Box::from_raw(list) }.next;
            }
        }
    }
}

impl<T> Lent<T> {
    /// Wraps a value that belongs to no pool, and is freed when it is dropped.
    pub fn without_pool(value: T) -> Self {
        let returns = Arc::new(AtomicPtr::new(closed()));
        let (next, shares) = (ptr::null_mut(), AtomicU32::new(0));
        Self(Box::leak(Box::new(PoolNode { value, next, returns, shares, index: 0 })).into())
    }

    /// The value's place among those that its pool was made of.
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
        // SAFETY: this `Lent` still owns the node, whose `Arc` keeps the stack alive. The exchange
        // that gives the node away is the last use here of either the node or the stack.
        let returns: &AtomicPtr<PoolNode<T>> = unsafe { &(*node).returns };
        let mut top = returns.load(Relaxed);
        while top != closed() {
            // SAFETY: no other thread can reach the node until the exchange below succeeds.
            unsafe { (*node).next = top };
            match returns.compare_exchange_weak(top, node, Release, Relaxed) {
                Ok(_) => return,
                Err(newer) => top = newer,
            }
        }
        // SAFETY: the node came from a `Box`, and was not pushed, so this `Lent` is still its only
        // owner.
        free(unsafe { Box::from_raw(node) });
    }
}

/// Keeps a value's own drop out of line, so that the return to a pool is short enough to inline.
#[cold]
#[inline(never)]
fn free<T>(node: Box<PoolNode<T>>) {
    drop(node);
}
