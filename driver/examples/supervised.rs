//! A server that survives a crashed card and a pulled cable. Its clients pay into accounts, and each
//! payment counts exactly once.
//!
//!     cargo run --release --example supervised
//!
//! The server opens its card again when it fails, and the clients connect again. A client cannot
//! know whether a request without a reply was applied. So it numbers its requests and repeats the
//! last one, and the server answers a number that it has seen without applying it again.
//!
//! The example runs on simulated cards of every model. Both faults strike at the worst moment: after
//! a payment is applied, and before its reply is sent.

#![forbid(unsafe_code)]

mod simulated;

use std::net::SocketAddrV4;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use mthca::sim::{Card, Fabric};
use mthca::transfer::{Channel, ChannelBuilder};
use mthca::{ConnectOptions, Device, OpenOptions, Port, ProtectionDomain};

use self::simulated::{Node, PORT, Result, SERVER, TIMEOUT, on_every_model};

const CLIENTS: usize = 3;
const PAYMENTS: u64 = 100;
/// The server's card crashes, and its cable is pulled, after this many payments of all clients.
const CRASH_AT: u64 = 100;
const PULL_AT: u64 = 200;
/// An end that waits probes its peer this often. Without probes it would wait for a dead peer for
/// ever.
const KEEP_ALIVE: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(50);

fn main() -> Result<()> {
    on_every_model(Fabric::builder(), |fabric, [first, clients]| {
        let card = fabric.card(0).ok_or("no such card")?;
        let server = Server::new(Saboteur { fabric, card: &card, payments: AtomicU64::new(0) });
        let reopen = || OpenOptions::new().open_simulated(&card);
        let reopened = thread::scope(|scope| -> Result<u32> {
            // `first` keeps its handles of the failed card, which does not hinder the next open.
            let serving = scope.spawn(|| server.supervise(first.device.clone(), reopen));
            let paying: Vec<_> =
                (0..CLIENTS).map(|client| scope.spawn(move || pay_all(clients, client))).collect();
            let paid: Vec<_> = paying.into_iter().map(|thread| thread.join()).collect();
            server.must_stop.store(true, Relaxed);
            let reopened = serving.join().map_err(|_| "the server panicked")??;
            paid.into_iter().try_for_each(|paid| paid.map_err(|_| "a client panicked")?)?;
            Ok(reopened)
        })?;

        for (client, account) in server.accounts.into_iter().enumerate() {
            let total = (1..=PAYMENTS).map(|number| amount(client, number)).sum();
            assert_eq!(account.into_inner()?, Account { last_number: PAYMENTS, balance: total });
        }
        let repeats = server.repeats.into_inner();
        assert!(reopened == 1 && repeats > 0, "the crash has not interrupted a payment");
        Ok(format!(
            "{} payments counted once each through a crash and a pulled cable; {repeats} came twice",
            server.saboteur.payments.into_inner()
        ))
    })
}

/// The server's state. None of it is in the card's memory, so it outlives the card.
struct Server<'a> {
    accounts: [Mutex<Account>; CLIENTS],
    /// How many requests had been applied before.
    repeats: AtomicU64,
    must_stop: AtomicBool,
    saboteur: Saboteur<'a>,
}

#[derive(Debug, Default, PartialEq)]
struct Account {
    last_number: u64,
    balance: u64,
}

impl<'a> Server<'a> {
    fn new(saboteur: Saboteur<'a>) -> Self {
        let (accounts, repeats, must_stop) = Default::default();
        Self { accounts, repeats, must_stop, saboteur }
    }

    /// Serves until told to stop, and returns how often the card had to be opened again.
    fn supervise(
        &self,
        mut device: Device,
        reopen: impl Fn() -> mthca::Result<Device>,
    ) -> Result<u32> {
        let address = SERVER.parse()?;
        thread::scope(|scope| {
            let mut reopened = 0;
            loop {
                match self.listen(&device, address, scope) {
                    // The threads of the old channels end by themselves, and need not be waited for.
                    Err(error) if error.is_device_failure() => device = reopen()?,
                    result => return Ok(result.map(|()| reopened)?),
                }
                reopened += 1;
            }
        })
    }

    /// Gives each client a thread. A pulled cable ends the channels, but the listener outlives it.
    fn listen<'scope>(
        &'scope self,
        device: &Device,
        address: SocketAddrV4,
        scope: &'scope Scope<'scope, '_>,
    ) -> mthca::Result<()> {
        // A card that has been opened again remembers nothing, not even its IP address.
        let port = device.port(1)?;
        port.wait_active(TIMEOUT)?;
        port.set_ip_address(*address.ip(), TIMEOUT)?;
        let mut listener = channel(&device.protection_domain()?, &port).listen(PORT)?;
        while !self.must_stop.load(Relaxed) {
            if let Some(channel) = listener.wait(PAUSE)? {
                scope.spawn(|| self.answer(channel).inspect_err(|_| self.saboteur.plug_in()));
            }
        }
        Ok(())
    }

    /// Answers each request with its number and the account's balance.
    fn answer(&self, mut channel: Channel) -> Result<()> {
        while let Some(request) = channel.receive().wait(TIMEOUT)? {
            let [client, number, amount] = decode(&request)?;
            let account = self.accounts.get(usize::try_from(client)?).ok_or("no such account")?;
            // The check and the change share one lock, because the thread of a client's old channel
            // may still have the request that its new channel repeats.
            let mut account = account.lock().unwrap_or_else(PoisonError::into_inner);
            if number > account.last_number {
                *account = Account { last_number: number, balance: account.balance + amount };
                self.saboteur.strike_if_due()?;
            } else {
                self.repeats.fetch_add(1, Relaxed);
            }
            let reply = encode([account.last_number, account.balance]);
            drop(account);
            channel.send(reply).wait(TIMEOUT)?;
        }
        Ok(())
    }
}

/// Runs one client, which checks the balance in each reply.
fn pay_all(node: &Node, client: usize) -> Result<()> {
    let (builder, mut connected, mut balance) = (channel(&node.pd, &node.port), None, 0);
    for number in 1..=PAYMENTS {
        let (request, start) = ([client as u64, number, amount(client, number)], Instant::now());
        let reply = loop {
            match call(&builder, &mut connected, encode(request)) {
                Ok(reply) => break reply,
                Err(error) if start.elapsed() > TIMEOUT => return Err(error),
                Err(_) => thread::sleep(PAUSE),
            }
        };
        balance += amount(client, number);
        if decode(&reply)? != [number, balance] {
            return Err(format!("client {client} has a wrong balance at payment {number}").into());
        }
    }
    Ok(())
}

/// Sends a request and waits for its reply. It connects first if there is no channel, and leaves
/// none after an error.
fn call(
    builder: &ChannelBuilder,
    connected: &mut Option<Channel>,
    request: Vec<u8>,
) -> Result<Vec<u8>> {
    let mut channel = match connected.take() {
        Some(channel) => channel,
        None => builder.start_connecting(SERVER)?.wait()?,
    };
    channel.send(request).wait(TIMEOUT)?;
    let reply = channel.receive().wait(TIMEOUT)?.ok_or("the server has closed the channel")?;
    *connected = Some(channel);
    Ok(reply)
}

fn channel(pd: &ProtectionDomain, port: &Port) -> ChannelBuilder {
    let options = ConnectOptions::new().timeout(CONNECT_TIMEOUT);
    pd.channel(port).keep_alive(KEEP_ALIVE).connect_options(options)
}

/// Causes the faults, which a real server would not have to do itself.
struct Saboteur<'a> {
    fabric: &'a Fabric,
    card: &'a Card,
    payments: AtomicU64,
}

impl Saboteur<'_> {
    /// Counts a payment that has been applied.
    fn strike_if_due(&self) -> Result<()> {
        match self.payments.fetch_add(1, Relaxed) + 1 {
            CRASH_AT => self.card.raise_fatal_error(),
            PULL_AT => self.fabric.set_cable(0, 1, false)?,
            _ => {}
        }
        Ok(())
    }

    /// Called when the server loses a channel, so the cable stays out until it has broken one.
    fn plug_in(&self) {
        self.fabric.set_cable(0, 1, true).expect("the server's port has a cable");
    }
}

fn amount(client: usize, number: u64) -> u64 {
    1 + (number * 7919 + client as u64 * 104_729) % 1000
}

fn encode<const N: usize>(words: [u64; N]) -> Vec<u8> {
    words.map(u64::to_be_bytes).concat()
}

fn decode<const N: usize>(message: &[u8]) -> Result<[u64; N]> {
    let (words, []) = message.as_chunks() else { return Err("a malformed message".into()) };
    Ok(<[[u8; 8]; N]>::try_from(words)?.map(u64::from_be_bytes))
}

#[test]
fn every_payment_counts_once_on_every_model() {
    main().unwrap();
}
