//! The end that measures.

use std::time::{Duration, Instant};

use super::link::Link;
use super::spin::spin;
use crate::Result;
use crate::latency::Latency;

/// The peak is that of the best of this many parts of a run.
const STRETCHES: u64 = 8;

pub enum Figures {
    Latency(Latency),
    /// In messages a second.
    Rate {
        average: f64,
        peak: f64,
    },
}

pub struct Client {
    pub link: Link,
    /// The other end, if it is in this process. One thread runs both.
    pub server: Option<Link>,
    pub timeout: Duration,
}

impl Client {
    pub fn measure(mut self, post_list: u32) -> Result<Figures> {
        let figures = if self.link.plan.bandwidth { self.rate(post_list) } else { self.latency() }?;
        self.wait_until(|link| link.completed == link.posted)?;
        self.link.disconnect()?;
        Ok(figures)
    }

    fn latency(&mut self) -> Result<Figures> {
        let (plan, mut latency) = (self.link.plan, Latency::new()?);
        for _ in 0..plan.iterations.get() {
            self.wait_until(|link| link.room() > 0)?;
            let start = Instant::now();
            self.link.post(1)?;
            if plan.is_echoed() {
                self.wait_until(|link| link.arrived == link.posted)?;
                latency.record(start.elapsed() / 2);
            } else {
                self.wait_until(|link| link.completed == link.posted)?;
                latency.record(start.elapsed());
            }
        }
        Ok(Figures::Latency(latency))
    }

    fn rate(&mut self, post_list: u32) -> Result<Figures> {
        let (total, window) = (self.link.plan.iterations.get(), self.link.plan.window());
        // Completions come in bursts of up to a window, which a shorter stretch would take for speed.
        let stretch = (total / STRETCHES).max(4 * u64::from(window));
        let per_second = |messages: u64, time: Duration| messages as f64 / time.as_secs_f64();
        let (start, mut peak) = (Instant::now(), 0f64);
        let mut mark = (0, start);
        while self.link.completed < total {
            let list = u64::from(post_list.min(window)).min(total - self.link.posted);
            if list > 0 && self.link.room() >= list {
                self.link.post(list)?;
                continue;
            }
            let before = self.link.completed;
            self.wait_until(|link| link.completed > before)?;
            if self.link.completed - mark.0 >= stretch {
                let now = Instant::now();
                peak = peak.max(per_second(self.link.completed - mark.0, now - mark.1));
                mark = (self.link.completed, now);
            }
        }
        let average = per_second(total, start.elapsed());
        Ok(Figures::Rate { average, peak: peak.max(average) })
    }

    fn wait_until(&mut self, done: impl Fn(&Link) -> bool) -> Result<()> {
        spin(self.timeout, || {
            self.server.as_mut().map_or(Ok(()), Link::serve)?;
            self.link.poll()?;
            if self.link.flushed { Err("the server has left".into()) } else { Ok(done(&self.link)) }
        })
    }
}
