//! Copies a file by way of another card's memory: RDMA writes put it there, and RDMA reads fetch it
//! back.
//!
//!     cargo run --release --example rdma_copy -- IN OUT [PCI PCI]
//!
//! Without the PCI addresses of two cabled cards, it simulates them.

use std::error::Error;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use mthca::{
    Buffer, CompletionQueue, Device, OpenOptions, ProtectionDomain, QueuePair, Rc, access, sim,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CHUNK: usize = 1 << 20;
/// Chunks under way at once.
const WINDOW: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> ExitCode {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let copied = match &arguments[..] {
        [input, output] => copy_simulated(sim::Model::Sinai, input, output),
        [input, output, near, far] => copy_real([near, far], input, output),
        _ => Err("usage: rdma_copy IN OUT [PCI PCI]".into()),
    };
    match copied {
        Ok(summary) => println!("{summary}"),
        Err(error) => {
            eprintln!("rdma_copy: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn copy_simulated(model: sim::Model, input: &Path, output: &Path) -> Result<String> {
    let fabric = sim::Fabric::builder().card(model).card(model).build()?;
    let open = |index: usize| -> Result<Device> {
        let card = fabric.card(index).ok_or("no such card")?;
        Ok(OpenOptions::new().subnet_manager(true).open_simulated(&card)?)
    };
    let len = copy(&open(0)?, &open(1)?, input, output)?;
    match fabric.violations().first() {
        Some(violation) => Err(violation.to_string().into()),
        None => Ok(format!("Copied {len} bytes through two simulated cards")),
    }
}

fn copy_real([near, far]: [&Path; 2], input: &Path, output: &Path) -> Result<String> {
    let open =
        |address: &Path| OpenOptions::new().subnet_manager(true).open(&address.to_string_lossy());
    let len = copy(&open(near)?, &open(far)?, input, output)?;
    Ok(format!("Copied {len} bytes through {} and {}", near.display(), far.display()))
}

fn copy(near: &Device, far: &Device, input: &Path, output: &Path) -> Result<usize> {
    let data = fs::read(input).map_err(|error| format!("{}: {error}", input.display()))?;
    let ((near_pd, mut cq, near_qp), (far_pd, _, far_qp)) = (set_up(near)?, set_up(far)?);
    let (near_end, far_end) = (near_qp.endpoint()?, far_qp.endpoint()?);
    // The far side only has to stay connected. Its CPU takes no part in the copy.
    let ((mut tx, _), _far_halves) = (near_qp.connect(far_end)?, far_qp.connect(near_end)?);
    let region = far_pd.region(data.len(), access::ReadWrite)?;
    let place = |chunk: usize| region.remote().offset((chunk * CHUNK) as u64);
    let mut pool = near_pd.buffer_pool(WINDOW, CHUNK)?;
    let chunks: Vec<&[u8]> = data.chunks(CHUNK).collect();

    let write = |index: usize| {
        let mut buffer = pool.take()?;
        buffer.set_contents(chunks[index])?;
        Ok(tx.write(buffer, place(index), 0)?)
    };
    pipeline(&mut cq, chunks.len(), write, |_| Ok(()))?;

    let named = |error: std::io::Error| format!("{}: {error}", output.display());
    let mut file = File::create(output).map_err(named)?;
    let read = |index: usize| {
        let mut buffer = pool.take()?;
        buffer.set_len(chunks[index].len())?;
        Ok(tx.read(buffer, place(index), 0)?)
    };
    pipeline(&mut cq, chunks.len(), read, |buffer| Ok(file.write_all(&buffer).map_err(named)?))?;
    Ok(data.len())
}

fn set_up(device: &Device) -> Result<(ProtectionDomain, CompletionQueue, QueuePair<Rc>)> {
    let (port, pd, cq) =
        (device.port(1)?, device.protection_domain()?, device.completion_queue(128)?);
    port.wait_active(TIMEOUT)?;
    let qp = pd.rc_queue_pair(&port, &cq).build()?;
    Ok((pd, cq, qp))
}

/// Posts `count` requests, a window at a time, and passes their buffers to `finish` in order.
fn pipeline(
    cq: &mut CompletionQueue,
    count: usize,
    mut post: impl FnMut(usize) -> Result<()>,
    mut finish: impl FnMut(Buffer) -> Result<()>,
) -> Result<()> {
    for index in 0..count + WINDOW {
        if index >= WINDOW {
            let done = cq.wait(TIMEOUT)?.ok_or("the card did not answer")?;
            done.result?;
            finish(done.into_buffer().ok_or("a request came back without its buffer")?)?;
        }
        if index < count {
            post(index)?;
        }
    }
    Ok(())
}

#[test]
fn files_come_back_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    for len in [0, 1, 100_000_000] {
        let mut data = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut data);
        fs::write(&input, &data).unwrap();
        for &model in sim::Model::ALL {
            fs::write(&output, "stale").unwrap();
            copy_simulated(model, &input, &output).unwrap();
            assert!(fs::read(&output).unwrap() == data, "{len} bytes on {model}");
        }
    }
}
