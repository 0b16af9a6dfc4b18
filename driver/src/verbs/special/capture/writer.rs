//! Writes a capture on a thread of its own, so that no disk and no reader can hold up the card.
//!
//! A packet that finds the queue full, or that cannot be written, is dropped and counted.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mthca_abi::wire::erf::ErfHeader;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::IntoBytes;

use super::pcap;
use crate::platform::background;
use crate::platform::sync::lock;

/// The most packets that wait for the disk. As MADs they take about 1.5 MiB.
const QUEUE_DEPTH: usize = 4096;
/// How long a closing card waits for the queue to be written.
const CLOSE_PATIENCE: Duration = Duration::from_secs(1);
/// A FIFO that stays full for this long is given up, if the card is closing.
const FIFO_PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 750_000_000 };

pub struct Record {
    /// The time since 1970.
    pub time: Duration,
    /// ERF's capture interface, from 0 to 3.
    pub interface: usize,
    pub packet: Vec<u8>,
}

pub struct Writer {
    /// Each record, with the number that found the queue full just before it. It is `None` once the
    /// capture has been finished.
    queue: Mutex<Option<SyncSender<(Record, u64)>>>,
    /// The records that have found the queue full since the last one that did not.
    overflowed: AtomicU64,
    /// Is disconnected when the thread ends. Unlike a join, waiting for that can time out.
    ended: Mutex<Receiver<()>>,
    shared: Arc<Shared>,
}

struct Shared {
    path: PathBuf,
    /// The dropped packets of each interface.
    drops: [AtomicU64; 4],
    has_warned: AtomicBool,
    is_finishing: AtomicBool,
}

/// The thread's end of the capture.
struct Output {
    file: File,
    /// The file's header, until it has been written.
    header: Vec<u8>,
    /// The length of the file up to its last whole record.
    len: u64,
    /// Whether a FIFO has stayed full while the card was closing, so that it is no longer waited
    /// for.
    is_abandoned: bool,
    shared: Arc<Shared>,
}

impl Writer {
    pub fn start(path: &Path, file: File, header: Vec<u8>) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            path: path.into(),
            drops: Default::default(),
            has_warned: AtomicBool::new(false),
            is_finishing: AtomicBool::new(false),
        });
        let output = Output { file, header, len: 0, is_abandoned: false, shared: shared.clone() };
        let ((queue, records), (running, ended)) =
            (mpsc::sync_channel(QUEUE_DEPTH), mpsc::channel());
        background::spawn("mthca-capture", move || {
            output.run(&records);
            drop(running);
        })?;
        let (queue, ended) = (Mutex::new(Some(queue)), Mutex::new(ended));
        Ok(Self { queue, overflowed: AtomicU64::new(0), ended, shared })
    }

    /// Queues `record` or drops it, and never waits for the file.
    pub fn offer(&self, record: Record) {
        let (interface, lost) = (record.interface, self.overflowed.swap(0, Relaxed));
        let is_queued = lock(&self.queue).as_ref().map(|it| it.try_send((record, lost)).is_ok());
        if is_queued == Some(false) {
            self.overflowed.fetch_add(lost + 1, Relaxed);
            self.shared.count_drop(interface, &"its disk or its reader is too slow");
        }
    }

    pub fn drops(&self, interface: usize) -> u64 {
        self.shared.drops[interface].load(Relaxed)
    }

    /// Lets the thread end once it has written what is queued.
    pub fn finish(&self) {
        self.shared.is_finishing.store(true, Relaxed);
        *lock(&self.queue) = None;
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.finish();
        let waited = lock(&self.ended).recv_timeout(CLOSE_PATIENCE);
        let path = self.shared.path.display();
        if waited == Err(mpsc::RecvTimeoutError::Timeout) {
            log!(WARN, %path, "the card has closed, but its capture is still being written");
        }
        let dropped: u64 = self.shared.drops.iter().map(|count| count.load(Relaxed)).sum();
        if dropped > 0 {
            log!(WARN, %path, dropped, "packets are missing from the capture");
        }
    }
}

impl Shared {
    fn count_drop(&self, interface: usize, cause: &dyn Display) {
        self.drops[interface].fetch_add(1, Relaxed);
        if !self.has_warned.swap(true, Relaxed) {
            log!(WARN, path = %self.path.display(), %cause, "the capture is dropping packets");
        }
    }
}

impl Output {
    fn run(mut self, records: &Receiver<(Record, u64)>) {
        // A capture without packets is still a pcap file. If this fails, each record tries again.
        let _ = self.append(&[]);
        let mut lost = 0;
        for (Record { time, interface, packet }, overflowed) in records {
            lost += overflowed;
            let erf = ErfHeader {
                loss_counter: u16::try_from(lost).unwrap_or(u16::MAX).into(),
                ..ErfHeader::infiniband(time, interface, packet.len())
            };
            let record = pcap::record(time, &[erf.as_bytes(), &packet].concat());
            match record.and_then(|record| self.append(&record)) {
                Ok(()) => lost = 0,
                Err(error) => {
                    lost += 1;
                    self.shared.count_drop(interface, &error);
                }
            }
        }
        // Closing the file would not unlock it while a child of `fork` has a copy.
        let _ = self.file.unlock();
    }

    /// Appends all of `record` or none of it, with no buffer in this process. So the file can be
    /// read at any time, also after the process has been killed.
    fn append(&mut self, record: &[u8]) -> io::Result<()> {
        let bytes = [&self.header, record].concat();
        // A record is shorter than PIPE_BUF, so a FIFO takes it whole or not at all (pipe(7)).
        while let Err(error) = self.file.write_all(&bytes) {
            if error.kind() != ErrorKind::WouldBlock || self.is_abandoned {
                // A disk that fills may have taken a part of the record.
                let _ = self.file.set_len(self.len);
                return Err(error);
            }
            let ready = poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], Some(&FIFO_PATIENCE));
            self.is_abandoned = ready != Ok(1) && self.shared.is_finishing.load(Relaxed);
        }
        self.len += bytes.len() as u64;
        self.header.clear();
        Ok(())
    }
}
