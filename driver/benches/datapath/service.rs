//! What the service thread and the status socket cost the data path's tail latency, and the service
//! thread's own CPU time when idle.
//!
//! Both simulated cards run on their own thread here. A mem-free card takes receives and consumer
//! indices from memory, so the timed post and poll never enter the simulator.

use std::thread::sleep;
use std::time::{Duration, Instant};

use mthca::OpenOptions;
use mthca::sim::{Fabric, Model};
use mthca::status::StatusSocket;
use mthca_abi::wire::header::PacketOperation;
use mthca_test_support::played::{Direction, PlayedCard};

use crate::rounds::{PAYLOAD, pin_to};

const TIMEOUT: Duration = Duration::from_secs(30);
/// How long one spell of measuring lasts.
const SPELL: Duration = Duration::from_millis(500);
const SPELLS: usize = 6;
const STATUS_INTERVAL: Duration = Duration::from_millis(100);

pub fn report() {
    // Every thread that starts from here on shares CPU 0.
    pin_to(0);
    let fabric = Fabric::builder().card(Model::Sinai).card(Model::Sinai).build().unwrap();
    let options = OpenOptions::new().subnet_manager(true).status_socket(true);
    let bench = PlayedCard::on(fabric.card(0).unwrap(), &options);
    let other = OpenOptions::new().open_simulated(&fabric.card(1).unwrap()).unwrap();
    let (own, asker) = (bench.device.port(1).unwrap(), other.port(1).unwrap());
    own.set_ip_address([192, 0, 2, 1].into(), TIMEOUT).unwrap();
    asker.wait_active(TIMEOUT).unwrap();

    let (before, start) = (service_time(), Instant::now());
    sleep(Duration::from_secs(5));
    let share = (service_time() - before).as_secs_f64() / start.elapsed().as_secs_f64();
    println!("Idle, both cards' service threads take {:.3}% of a core.", 100.0 * share);

    let gid = own.info().unwrap().gid;
    let is_ours = |socket: &StatusSocket| socket.process_id() == std::process::id();
    let socket = StatusSocket::all().unwrap().into_iter().find(is_ours).unwrap();
    let loads: [(&str, &dyn Fn() -> u32); 4] = [
        ("nothing", &|| {
            sleep(STATUS_INTERVAL);
            0
        }),
        ("path queries", &|| asker.path_record(gid, TIMEOUT).map(|_| 1).unwrap()),
        ("status reads", &|| {
            let start = Instant::now();
            socket.read(TIMEOUT).unwrap();
            sleep(STATUS_INTERVAL.saturating_sub(start.elapsed()));
            1
        }),
        ("status reads", &|| socket.read(TIMEOUT).map(|_| 1).unwrap()),
    ];
    let mut results = loads.map(|_| (Vec::new(), 0));
    // The loads take turns, so that all see the same drift in the machine's speed.
    for _ in 0..SPELLS {
        for ((_, load), (latencies, count)) in loads.iter().zip(&mut results) {
            std::thread::scope(|scope| {
                let measuring = scope.spawn(|| post_and_poll(&bench, latencies));
                let spell = Instant::now();
                while spell.elapsed() < SPELL {
                    *count += load();
                }
                measuring.join().unwrap();
            });
        }
    }
    println!("\nPost plus poll with two readings of the clock, in ns:");
    println!("{:<14} {:>8} {:>8} {:>8} {:>8}", "beside", "a second", "p50", "p99", "p99.9");
    for ((name, _), (mut latencies, count)) in loads.into_iter().zip(results) {
        latencies.sort_unstable();
        let [p50, p99, p999] = [500, 990, 999].map(|rank| latencies[latencies.len() * rank / 1000]);
        let rate = f64::from(count) / (SPELL * SPELLS as u32).as_secs_f64();
        println!("{name:<14} {rate:>8.0} {p50:>8} {p99:>8} {p999:>8}");
    }
}

/// Each sample is the poll of one receive and the post that replaces it.
fn post_and_poll(bench: &PlayedCard, latencies: &mut Vec<u32>) {
    const AHEAD: usize = 128;
    pin_to(1);
    let (mut queues, mut pool) =
        (bench.queues("recv"), bench.pd.buffer_pool(AHEAD, PAYLOAD.len()).unwrap());
    while let Ok(buffer) = pool.take() {
        queues.rx.post(buffer, 0).unwrap();
    }
    let spell = Instant::now();
    while spell.elapsed() < SPELL {
        queues.complete(
            Direction::Receive,
            PacketOperation::SendOnly.0,
            PAYLOAD.len() as u32,
            AHEAD,
        );
        for _ in 0..AHEAD {
            let start = Instant::now();
            let done = queues.cq.poll().unwrap().unwrap();
            assert!(done.result.is_ok() && queues.rx.post(done.into_buffer().unwrap(), 0).is_ok());
            latencies.push(start.elapsed().as_nanos() as u32);
        }
    }
}

/// The CPU time of every service thread so far.
fn service_time() -> Duration {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let read = |path: std::path::PathBuf| std::fs::read_to_string(path).unwrap();
    threads
        .filter(|thread| read(thread.join("comm")).trim() == "mthca-service")
        .map(|thread| read(thread.join("schedstat")).split(' ').next().unwrap().parse().unwrap())
        .map(Duration::from_nanos)
        .sum()
}
