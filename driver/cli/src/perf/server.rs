//! The end that is measured against. It does as each connection's plan says.

use std::time::Duration;

use mthca::{Listener, Rc};

use super::link::{Link, Opening};
use super::plan::{Greeting, Operation, Plan};
use super::spin::spin;
use crate::host::Host;
use crate::{Result, interrupt};

pub fn accept(host: &Host, listener: &mut Listener<Rc>, operation: Operation) -> Result<Link> {
    let request = interrupt::wait(host.timeout, |nap| listener.wait(nap))?;
    let request = request.ok_or(format!("no client came in {:?}", host.timeout))?;
    let greeting = Greeting::parse(request.private_data())?;
    let asked = greeting.plan.operation;
    if asked != operation {
        return Err(format!("the client runs `perf {}`, not this test", asked.name()).into());
    }
    Opening::new(host, greeting.plan, |qp, options| request.start_accepting(qp, options))?
        .finish(host, Some(greeting.region()))
}

/// Serves a client in another process, until it disconnects.
pub fn serve(mut link: Link, timeout: Duration) -> Result<Plan> {
    let plan = link.plan;
    let sees_messages = plan.operation == Operation::Send || plan.is_echoed();
    let expected = if sees_messages { plan.iterations.get() } else { 0 };
    let served = |link: &Link| if plan.is_echoed() { link.posted } else { link.arrived };
    while served(&link) < expected {
        let before = served(&link);
        spin(timeout, || {
            link.serve()?;
            if link.flushed && served(&link) == before {
                return Err(format!("the client left after {before} messages").into());
            }
            Ok(served(&link) > before)
        })?;
    }
    // The card may be doing all the work, for any length of time. A probe ends the wait if the
    // client has died.
    interrupt::wait(Duration::MAX, |nap| -> Result<_> {
        if link.connection.wait_closed(nap)? {
            return Ok(Some(()));
        }
        link.poll()?;
        if link.completed == link.posted {
            link.probe()?;
        }
        Ok(None)
    })?;
    Ok(plan)
}
