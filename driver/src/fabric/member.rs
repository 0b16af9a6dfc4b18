//! A port's [`Node`], shared between the service loop and the application's threads.

use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use super::node::Node;
use super::promise::block_on;
use crate::error::{Error, Result};
use crate::hca::{Hca, wake_all};
use crate::platform::sync::lock;
use crate::verbs::Port;

pub struct Member {
    /// `None` once the card is closing.
    node: Mutex<Option<Node>>,
    pub hca: Arc<Hca>,
}

/// Those of all a card's ports.
pub struct Members(pub(super) Vec<Arc<Member>>);

impl Member {
    pub fn new(node: Node) -> Arc<Self> {
        Arc::new(Self { hca: Arc::clone(&node.local.hca), node: Mutex::new(Some(node)) })
    }

    pub fn of(port: &Port) -> &Arc<Self> {
        let services = port.context.services.as_ref();
        let members = services.and_then(|services| services.fabric.downcast_ref::<Members>());
        &members.expect("an application's port has services").0[usize::from(port.number()) - 1]
    }

    /// For the service loop. Sends what `action` has posted, and wakes whom it has news for.
    pub fn serve<R>(&self, action: impl FnOnce(&mut Node) -> R) -> Option<R> {
        let mut guard = lock(&self.node);
        let node = guard.as_mut()?;
        node.local.now = self.hca.platform().now();
        let result = action(node);
        if self.hca.firmware.stopped().is_none() {
            node.flush();
        }
        let wakers = std::mem::take(&mut node.local.wakers);
        drop(guard);
        wake_all(wakers);
        Some(result)
    }

    /// For the application, whose `action` may give the service loop an earlier deadline.
    pub fn visit<R>(&self, action: impl FnOnce(&mut Node) -> R) -> R {
        let visit = |node: &mut Node| {
            let (due, result) = (node.local.due, action(node));
            if node.local.due < due {
                self.hca.firmware.interrupt.raise();
            }
            result
        };
        self.serve(visit).expect("the card stays open for as long as the application has a handle")
    }

    /// Likewise, unless the card has failed. If it fails later, `action` is seen by the clean-up.
    pub fn with<R>(&self, action: impl FnOnce(&mut Node) -> Result<R>) -> Result<R> {
        self.visit(|node| self.hca.firmware.check_health().and_then(|()| action(node)))
    }

    /// Calls `poll` whenever there may be news, until it has a result. After `timeout`,
    /// `late` names the failure.
    pub fn wait_for<S, T>(
        &self,
        timeout: Duration,
        state: &mut S,
        mut poll: impl FnMut(&mut S, &mut Node) -> Option<Result<T>>,
        late: impl FnOnce(&S, &Node) -> Error,
    ) -> Result<T> {
        let result = block_on(self.hca.platform(), timeout, |waker| {
            let polled = self.with(|node| {
                let result = poll(state, node).transpose()?;
                if result.is_none() {
                    node.wake_to_poll(waker);
                }
                Ok(result)
            });
            polled.transpose().map_or(Poll::Pending, Poll::Ready)
        })?;
        result.unwrap_or_else(|| {
            self.with(|node| {
                node.tidy_up();
                Err(late(state, node))
            })
        })
    }

    pub fn close(&self) {
        let node = lock(&self.node).take();
        node.into_iter().for_each(Node::close);
    }
}
