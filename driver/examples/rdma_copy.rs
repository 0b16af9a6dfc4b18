//! Copies a file of any size from one card to another. The sender exposes each chunk and sends its
//! descriptor; the receiver reads the chunk by RDMA, and says when the sender can have it back.
//!
//!     cargo run --release --example rdma_copy -- IN OUT [PCI PCI]
//!
//! Without the PCI addresses of two cabled cards, it simulates them.

mod cards;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::ExitCode;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use mthca::transfer::{Channel, Descriptor};
use mthca::{ProtectionDomain, access};

use self::cards::{Cards, PORT, Result, SERVER, TIMEOUT};

const CHUNK: usize = 4 << 20;
/// Chunks that are exposed at once.
const WINDOW: usize = 4;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [input, output, addresses @ ..] = &arguments[..] else {
        eprintln!("usage: rdma_copy IN OUT [PCI PCI]");
        return ExitCode::FAILURE;
    };
    let addresses: Vec<String> = addresses.iter().map(|text| text.display().to_string()).collect();
    match Cards::open(&addresses).and_then(|cards| copy(cards, input.as_ref(), output.as_ref())) {
        Ok(summary) => println!("{summary}"),
        Err(error) => {
            eprintln!("rdma_copy: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn copy(cards: Cards, input: &Path, output: &Path) -> Result<String> {
    let source = File::open(input).map_err(about(input))?;
    let facts = source.metadata()?;
    if facts.is_dir() {
        return Err(about(input)(io::ErrorKind::IsADirectory.into()).into());
    }
    if fs::metadata(output).is_ok_and(|out| (out.dev(), out.ino()) == (facts.dev(), facts.ino())) {
        return Err("IN and OUT are the same file".into());
    }
    let sink = File::create(output).map_err(about(output))?;

    let mut listener = cards.server.channel().listen(PORT)?;
    let opening = cards.client.channel().start_connecting(SERVER)?;
    let accepted = listener.wait(TIMEOUT)?.ok_or("the sender did not connect")?;
    let (sent, received) = std::thread::scope(|scope| {
        let receiver =
            scope.spawn(|| receive(accepted, &cards.server.pd, sink, output, facts.len()));
        let sent = send(opening.wait()?, &cards.client.pd, source, input);
        Result::Ok((sent, receiver.join().map_err(|_| "the receiver panicked")?))
    })?;
    // If the receiver failed, that is why the sender did.
    let len = received.and_then(|len| sent.map(|()| len))?;
    drop(listener);
    Ok(format!("Copied {len} bytes through {}", cards.close()?))
}

fn send(mut channel: Channel, pd: &ProtectionDomain, mut file: File, path: &Path) -> Result<()> {
    let (mut pool, mut exposed) = (pd.buffer_pool(WINDOW, CHUNK)?, VecDeque::new());
    let mut has_more = true;
    loop {
        while has_more && let Ok(mut chunk) = pool.take() {
            let len = io::copy(&mut (&mut file).take(CHUNK as u64), &mut &mut chunk[..]);
            chunk.set_len(len.map_err(about(path))? as usize)?;
            has_more = chunk.len() == CHUNK;
            let exposure = pd.expose(chunk, access::Read)?;
            channel.send(&exposure.descriptor().to_bytes()).wait(TIMEOUT)?;
            exposed.push_back(exposure);
        }
        let Some(oldest) = exposed.pop_front() else { return Ok(()) };
        channel.receive().wait(TIMEOUT)?.ok_or("the receiver has gone")?;
        oldest.revoke()?;
    }
}

fn receive(
    mut channel: Channel,
    pd: &ProtectionDomain,
    mut file: File,
    path: &Path,
    total: u64,
) -> Result<u64> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}")?;
    let (bar, mut pool) = (ProgressBar::new(total).with_style(style), pd.buffer_pool(1, CHUNK)?);
    while let Some(message) = channel.receive().wait(TIMEOUT)? {
        let (place, mut chunk) = (Descriptor::from_bytes(&message)?, pool.take()?);
        chunk.set_len(place.len().try_into()?)?;
        for chunk in channel.read(chunk, &place, 0).wait(TIMEOUT)?.buffers {
            file.write_all(&chunk).map_err(about(path))?;
        }
        // The sender may close before its card has acknowledged this.
        channel.send(b"got it").detach()?;
        if channel.detached() > WINDOW {
            channel.oldest().map(|mut notice| notice.wait(TIMEOUT)).transpose()?;
        }
        advance(&bar, place.len(), total);
    }
    bar.finish_and_clear();
    Ok(bar.position())
}

/// Where there is no terminal to draw the bar on, it prints a line for each tenth.
fn advance(bar: &ProgressBar, bytes: u64, total: u64) {
    let tenths = || bar.position() * 10 / total.max(bar.position()).max(1);
    let before = tenths();
    bar.inc(bytes);
    if bar.is_hidden() && tenths() > before {
        eprintln!("{} of {}", HumanBytes(bar.position()), HumanBytes(total));
    }
}

fn about(path: &Path) -> impl Fn(io::Error) -> String {
    move |error| format!("{}: {error}", path.display())
}

#[test]
fn files_come_back_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    for len in [0, 1, CHUNK, 100_000_000] {
        let mut data = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut data);
        fs::write(&input, &data).unwrap();
        for &model in mthca::sim::Model::ALL {
            fs::write(&output, "stale").unwrap();
            copy(Cards::simulate(model).unwrap(), &input, &output).unwrap();
            assert!(fs::read(&output).unwrap() == data, "{len} bytes on {model}");
        }
    }
    assert!(copy(Cards::open(&[]).unwrap(), &input, &input).is_err());
    let full = copy(Cards::open(&[]).unwrap(), &input, "/dev/full".as_ref()).unwrap_err();
    assert!(full.to_string().starts_with("/dev/full: No space"), "{full}");
    assert_eq!(fs::metadata(&input).unwrap().len(), 100_000_000);
}
