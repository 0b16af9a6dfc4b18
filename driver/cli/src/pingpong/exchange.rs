//! Swapping addresses over TCP, in the protocol of ibv_rc_pingpong and its UC and UD siblings.
//!
//! The client sends its address, the server connects and answers with its own, and the client
//! connects and says `done`. An address is `LID:QPN:PSN:GID` in fixed-width hex, and a NUL.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use mthca::Endpoint;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::host::Role;
use crate::output::remark;
use crate::{Result, interrupt};

const DEFAULT_PORT: u16 = 18515;
const ADDRESS_LEN: usize = 52;
const DONE: &[u8; 5] = b"done\0";
const CONNECT_INTERVAL: Duration = Duration::from_millis(100);
/// Of one attempt, before the host's next address gets its turn.
const CONNECT_TIME: Duration = Duration::from_secs(2);

pub enum Rendezvous {
    Server(TcpListener),
    Client(Vec<SocketAddr>),
}

impl Rendezvous {
    /// Binds or resolves at once, so that a mistake shows before the card is reset.
    pub fn new(host: Option<&str>, port: Option<u16>) -> Result<Self> {
        let port = port.unwrap_or(DEFAULT_PORT);
        let any =
            [(Ipv6Addr::UNSPECIFIED, port).into(), SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
        Ok(match host {
            Some(host) => (host, port)
                .to_socket_addrs()
                .map(|addresses| Self::Client(addresses.collect()))
                .map_err(|error| format!("cannot resolve {host}: {error}"))?,
            None => TcpListener::bind(&any[..])
                .map(Self::Server)
                .map_err(|error| format!("cannot listen on TCP port {port}: {error}"))?,
        })
    }

    pub fn role(&self) -> Role {
        match self {
            Self::Server(_) => Role::Server,
            Self::Client(_) => Role::Client,
        }
    }

    /// Gives `connect` the peer's address at the moment that the protocol calls for.
    pub fn swap<T>(
        self,
        own: Endpoint,
        timeout: Duration,
        connect: impl FnOnce(Endpoint) -> Result<T>,
    ) -> Result<(T, TcpStream)> {
        let role = self.role();
        let mut socket = self.meet(timeout)?;
        let mut peer = [0; ADDRESS_LEN];
        if role == Role::Client {
            socket.write_all(encode(own).as_bytes()).map_err(failed)?;
        }
        receive(&mut socket, &mut peer, timeout)?;
        let connected = connect(decode(&peer).ok_or("the peer is not a pingpong")?)?;
        match role {
            Role::Client => socket.write_all(DONE).map_err(failed)?,
            Role::Server => {
                socket.write_all(encode(own).as_bytes()).map_err(failed)?;
                receive(&mut socket, &mut [0; DONE.len()], timeout)?;
            }
        }
        Ok((connected, socket))
    }

    fn meet(self, timeout: Duration) -> Result<TcpStream> {
        let addresses = match self {
            Self::Server(listener) => {
                remark(format!(
                    "Waiting for a client on TCP port {}",
                    listener.local_addr()?.port()
                ));
                interrupt::wait_ready(&listener, PollFlags::IN, Duration::MAX)?;
                return Ok(listener.accept().map_err(failed)?.0);
            }
            Self::Client(addresses) => addresses,
        };
        // The server may still be opening its card.
        let start = Instant::now();
        loop {
            let mut last_error = "the host has no address".into();
            for address in &addresses {
                match dial(address, timeout.min(CONNECT_TIME)) {
                    Ok(socket) => return Ok(socket),
                    Err(error) => last_error = error,
                }
                interrupt::check()?;
            }
            if start.elapsed() >= timeout {
                return Err(failed(last_error).into());
            }
            thread::sleep(CONNECT_INTERVAL);
        }
    }
}

/// As [`TcpStream::connect_timeout`], but Ctrl-C ends it.
fn dial(address: &SocketAddr, timeout: Duration) -> Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = TcpStream::from(net::socket_with(family, SocketType::STREAM, flags, None)?);
    match net::connect(&socket, address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error.into()),
    }
    if !interrupt::wait_ready(&socket, PollFlags::OUT, timeout)? {
        return Err(format!("{address} does not answer").into());
    }
    socket.take_error()?.map_or(Ok(()), Err)?;
    socket.set_nonblocking(false)?;
    Ok(socket)
}

fn receive(socket: &mut TcpStream, bytes: &mut [u8], timeout: Duration) -> Result<()> {
    // One at a time, as the rest may never come.
    for byte in bytes.chunks_mut(1) {
        if !interrupt::wait_ready(socket, PollFlags::IN, timeout)? {
            return Err(failed(format!("it was silent for {timeout:?}")).into());
        }
        socket.read_exact(byte).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => failed("it has hung up"),
            _ => failed(error),
        })?;
    }
    Ok(())
}

fn failed(cause: impl std::fmt::Display) -> String {
    format!("cannot swap addresses with the peer: {cause}")
}

/// Closing the card takes the link down, which the peer's last acknowledgement may still need.
pub fn wait_for_peer_to_finish(socket: &TcpStream, timeout: Duration) {
    // Any outcome will do. The stock tool hung up long ago.
    let _ = socket.shutdown(Shutdown::Write);
    let _ = interrupt::wait_ready(socket, PollFlags::IN, timeout);
}

fn encode(Endpoint { lid, gid, queue_pair, psn, .. }: Endpoint) -> String {
    format!("{lid:04x}:{queue_pair:06x}:{psn:06x}:{:032x}\0", gid.to_bits())
}

fn decode(bytes: &[u8; ADDRESS_LEN]) -> Option<Endpoint> {
    let mut fields = str::from_utf8(bytes).ok()?.strip_suffix('\0')?.splitn(4, ':');
    let lid = u16::from_str_radix(fields.next()?, 16).ok()?;
    let queue_pair = u32::from_str_radix(fields.next()?, 16).ok()?;
    let psn = u32::from_str_radix(fields.next()?, 16).ok()?;
    let gid = u128::from_str_radix(fields.next()?, 16).ok()?.into();
    Some(Endpoint::new(lid, queue_pair, psn).with_gid(gid))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    fn endpoint(lid: u16) -> Endpoint {
        Endpoint::new(lid, 0x405, 0xabcdef).with_gid("fe80::2:c902:0:1".parse().unwrap())
    }

    fn on_loopback() -> (Rendezvous, SocketAddr) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        (Rendezvous::Server(listener), address)
    }

    #[test]
    fn an_address_has_the_stock_tools_form() {
        let text = "0012:000405:abcdef:fe800000000000000002c90200000001\0";
        assert_eq!(encode(endpoint(0x12)), text);
        assert_eq!(decode(text.as_bytes().try_into().unwrap()), Some(endpoint(0x12)));
    }

    #[test]
    fn each_end_learns_the_others_address() {
        let (server, address) = on_loopback();
        let server = thread::spawn(|| server.swap(endpoint(1), TIMEOUT, Ok).unwrap().0);
        let client = Rendezvous::Client(vec![address]).swap(endpoint(2), TIMEOUT, Ok).unwrap().0;
        assert_eq!((server.join().unwrap(), client), (endpoint(2), endpoint(1)));
    }

    #[test]
    fn a_stranger_or_a_hang_up_is_an_error() {
        for (sent, message) in [(&[b'x'; 52][..], "not a pingpong"), (b"0001:", "cannot swap")] {
            let (server, address) = on_loopback();
            TcpStream::connect(address).unwrap().write_all(sent).unwrap();
            let error = server.swap(endpoint(1), TIMEOUT, Ok).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
