//! A key-value store whose lookups take no part of the server's CPU. The server exposes a hash
//! table, and a client finds a key with one RDMA read. Only changes go by message.
//!
//!     cargo run --release --example kv [PCI PCI]
//!
//! Without the PCI addresses of two cabled cards, it simulates them.

#![forbid(unsafe_code)]

mod cards;

use mthca::transfer::{Channel, Descriptor};
use mthca::{BufferPool, Exposure, access};

use self::cards::{Cards, PORT, Result, SERVER, TIMEOUT};

/// A slot holds a checksum, two lengths, a key and its value. One that is all zeros is free.
const SLOT: usize = 128;
const HEADER: usize = 10;
const SLOTS: usize = 4096;
/// A key is in one of this many slots, from its home on.
const REACH: usize = 8;
const KEYS: usize = 1000;

fn main() -> Result<()> {
    run(Cards::open(&std::env::args().skip(1).collect::<Vec<_>>())?)
}

fn run(cards: Cards) -> Result<()> {
    let memory = cards.server.pd.buffer((SLOTS + REACH) * SLOT)?;
    let table = cards.server.pd.expose(memory, access::Read)?;
    let mut listener = cards.server.channel().listen(PORT)?;
    let server =
        std::thread::spawn(move || serve(listener.wait(TIMEOUT)?.ok_or("no client came")?, table));

    let mut channel = cards.client.channel().start_connecting(SERVER)?.wait()?;
    let table = Descriptor::from_bytes(&reply(&mut channel)?)?;
    let mut client = Client { channel, table, pool: cards.client.pd.buffer_pool(1, REACH * SLOT)? };
    for n in 0..KEYS {
        client.put(&format!("square of {n}"), &(n * n).to_string())?;
    }
    client.put("square of 0", "nought")?;
    for n in 1..2 * KEYS {
        let expected = (n < KEYS).then(|| (n * n).to_string());
        assert_eq!(client.get(&format!("square of {n}"))?, expected);
    }
    assert_eq!(client.get("square of 0")?.as_deref(), Some("nought"));
    drop(client);

    let messages = server.join().map_err(|_| "the server panicked")??;
    println!(
        "{} lookups through {}; the server saw only {messages} changes",
        2 * KEYS,
        cards.close()?
    );
    Ok(())
}

/// Stores each slot that the client sends, and returns how many there were.
fn serve(mut channel: Channel, mut table: Exposure<access::Read>) -> Result<usize> {
    channel.send(&table.descriptor().to_bytes()).wait(TIMEOUT)?;
    let mut messages = 0;
    while let Some(slot) = channel.receive().wait(TIMEOUT)? {
        let (key, _) = decode(&slot).ok_or("a malformed entry")?;
        let mut slots = table.as_slice()[home(key)..].chunks(SLOT).take(REACH);
        let fits = |old: &[u8]| decode(old).is_none_or(|(old_key, _)| old_key == key);
        let place = slots.position(fits).map(|index| home(key) + index * SLOT);
        if let Some(offset) = place {
            table.write_at(offset, &slot)?;
        }
        channel.send(if place.is_some() { "stored" } else { "full" }).wait(TIMEOUT)?;
        messages += 1;
    }
    Ok(messages)
}

struct Client {
    channel: Channel,
    table: Descriptor,
    pool: BufferPool,
}

impl Client {
    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        let slot = encode(key.as_bytes(), value.as_bytes()).ok_or("the entry is too long")?;
        self.channel.send(slot).wait(TIMEOUT)?;
        if reply(&mut self.channel)? == b"stored" {
            Ok(())
        } else {
            Err("the table is full".into())
        }
    }

    fn get(&mut self, key: &str) -> Result<Option<String>> {
        let offset = home(key.as_bytes()) as u64;
        for _ in 0..1000 {
            let done = self.channel.read(self.pool.take()?, &self.table, offset).wait(TIMEOUT)?;
            let slots = done.into_buffer().ok_or("the buffer did not come back")?;
            let used = slots.chunks(SLOT).filter(|slot| slot != &[0; SLOT]);
            // A slot that the server was changing fails its checksum, and is read again.
            if let Some(entries) = used.map(decode).collect::<Option<Vec<_>>>() {
                let found = entries.into_iter().find(|&(found, _)| found == key.as_bytes());
                return Ok(found.map(|(_, value)| String::from_utf8_lossy(value).into_owned()));
            }
        }
        Err("the table never holds still".into())
    }
}

fn reply(channel: &mut Channel) -> Result<Vec<u8>> {
    Ok(channel.receive().wait(TIMEOUT)?.ok_or("the server has gone")?)
}

fn encode(key: &[u8], value: &[u8]) -> Option<Vec<u8>> {
    let padding = vec![0; (SLOT - HEADER).checked_sub(key.len() + value.len())?];
    let body = [&[key.len() as u8, value.len() as u8], key, value, &padding].concat();
    Some([&hash(&body).to_le_bytes(), &body[..]].concat())
}

/// The key and the value, if the slot is whole.
fn decode(slot: &[u8]) -> Option<(&[u8], &[u8])> {
    let (checksum, body) = <&[u8; SLOT]>::try_from(slot).ok()?.split_first_chunk()?;
    let (&[key_len, value_len], text) = body.split_first_chunk()?;
    let (key, rest) = text.split_at_checked(key_len.into())?;
    (hash(body) == u64::from_le_bytes(*checksum)).then_some((key, rest.get(..value_len.into())?))
}

/// The offset of the first slot that may hold `key`.
fn home(key: &[u8]) -> usize {
    hash(key) as usize % SLOTS * SLOT
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
fn hash(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

#[test]
fn every_lookup_is_right_on_every_model() {
    for &model in mthca::sim::Model::ALL {
        run(Cards::simulate(model).unwrap()).unwrap();
    }
}
