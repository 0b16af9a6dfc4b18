//! Values that are lent out by one owner and come back by being dropped, on any thread.
//!
//! A drop pushes on an atomic stack. The owner takes the whole stack at once, so no node is ever
//! popped from under a push.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::platform::sync::{Arc, AtomicPtr};

/// The start of its value is in one cache line.
#[repr(C, align(64))]
struct Node<T> {
    value: T,
    next: *mut Node<T>,
    /// The top of its pool's stack, or [`closed`] if there is no pool to return to.
    returns: Arc<AtomicPtr<Node<T>>>,
}

pub struct Pool<T> {
    /// A list of nodes that nothing else points to.
    ready: *mut Node<T>,
    returns: Arc<AtomicPtr<Node<T>>>,
}

/// A lent value. It is one pointer, and owns its node as a `Box` would.
pub struct Lent<T>(NonNull<Node<T>>);

// SAFETY: each node has one owner at a time, and the stack passes it on with release and acquire.
unsafe impl<T: Send> Send for Pool<T> {}
// SAFETY: `&Pool` offers nothing.
unsafe impl<T: Send> Sync for Pool<T> {}
// SAFETY: as for `Box<T>`.
unsafe impl<T: Send> Send for Lent<T> {}
// SAFETY: as for `Box<T>`.
unsafe impl<T: Sync> Sync for Lent<T> {}

/// An address that no node has.
fn closed<T>() -> *mut Node<T> {
    ptr::without_provenance_mut(1)
}

impl<T> Pool<T> {
    /// The last of `values` is lent first.
    pub fn new(values: impl IntoIterator<Item = T>) -> Self {
        let mut pool = Self { ready: ptr::null_mut(), returns: Arc::new(AtomicPtr::default()) };
        for value in values {
            let node = Node { value, next: pool.ready, returns: Arc::clone(&pool.returns) };
            pool.ready = Box::into_raw(Box::new(node));
        }
        pool
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<Lent<T>> {
        if self.ready.is_null() {
            self.ready = self.returns.swap(ptr::null_mut(), Acquire);
        }
        let node = NonNull::new(self.ready)?;
        // SAFETY: the nodes of `ready` are live and ours.
        self.ready = unsafe { node.as_ref() }.next;
        Some(Lent(node))
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        for mut list in [self.ready, self.returns.swap(closed(), Acquire)] {
            while !list.is_null() {
                // SAFETY: both lists are ours now, and every node came from a `Box`.
                list = unsafe { Box::from_raw(list) }.next;
            }
        }
    }
}

impl<T> Lent<T> {
    /// A value that belongs to no pool.
    pub fn alone(value: T) -> Self {
        let returns = Arc::new(AtomicPtr::new(closed()));
        Self(Box::leak(Box::new(Node { value, next: ptr::null_mut(), returns })).into())
    }
}

impl<T> Deref for Lent<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: we own the node.
        unsafe { &self.0.as_ref().value }
    }
}

impl<T> DerefMut for Lent<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: we own the node.
        unsafe { &mut self.0.as_mut().value }
    }
}

impl<T> Drop for Lent<T> {
    #[inline]
    fn drop(&mut self) {
        let node = self.0.as_ptr();
        // SAFETY: the node keeps the stack alive until it is pushed, which is our last use of both.
        let returns: &AtomicPtr<Node<T>> = unsafe { &(*node).returns };
        let mut top = returns.load(Relaxed);
        while top != closed() {
            // SAFETY: we own the node until the exchange succeeds.
            unsafe { (*node).next = top };
            match returns.compare_exchange_weak(top, node, Release, Relaxed) {
                Ok(_) => return,
                Err(newer) => top = newer,
            }
        }
        // SAFETY: we own the node, which came from a `Box`.
        drop(unsafe { Box::from_raw(node) });
    }
}
