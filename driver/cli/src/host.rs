//! How the two ends of `rping` and `perf` find each other by IP address.

use std::net::{AddrParseError, Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::time::Duration;

use clap::value_parser;
use mthca::{
    ConnectOptions, Connecting, Connection, Device, Listener, OpenOptions, Port, ProtectionDomain,
    Rc, ReceiveQueue, SendQueue, Service,
};

use crate::cards::{Cards, Selection};
use crate::{Result, interrupt};

/// That of the stock rping.
const DEFAULT_PORT: u16 = 7174;
/// For two cards, whose addresses nobody else needs to know.
const DEFAULT_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

#[derive(clap::Args)]
pub struct Meeting {
    /// The IPv4 address to give the port [default with two cards: 192.0.2.1]
    #[arg(long, value_name = "LOCAL")]
    ip: Option<Ipv4Addr>,
    /// Serve one client
    #[arg(long)]
    listen: bool,
    /// Be the client of the server at this IP address, or IP:PORT
    #[arg(long, value_name = "ADDR", value_parser = parse_address, conflicts_with = "listen")]
    connect: Option<SocketAddrV4>,
    /// The port number to listen at
    #[arg(long, default_value_t = DEFAULT_PORT, conflicts_with = "connect")]
    port: u16,
    /// The InfiniBand port to use on each card
    #[arg(long, default_value_t = 1)]
    ib_port: u8,
    /// Seconds to wait for the link, a client and each message
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Leave it to another subnet manager to activate the port
    #[arg(long)]
    no_subnet_manager: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

/// An active port with an IP address.
pub struct Host {
    pub device: Device,
    pub port: Port,
    pub pd: ProtectionDomain,
    pub timeout: Duration,
    ip: Ipv4Addr,
}

/// The ends that are in this process.
pub enum Ends {
    /// With the server's address.
    Client(Host, SocketAddrV4),
    Server(Host, Listener<Rc>),
    Both {
        client: Host,
        server: Host,
        listener: Listener<Rc>,
    },
}

pub type Connected = Result<(SendQueue<Rc>, ReceiveQueue<Rc>, Connection)>;

impl Role {
    pub fn name(self) -> &'static str {
        if self == Self::Client { "client" } else { "server" }
    }
}

impl Meeting {
    /// That of the first card.
    pub fn role(&self) -> Role {
        if self.listen { Role::Server } else { Role::Client }
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    pub fn open(&self, cards: &Selection, pcap: Option<&Path>) -> Result<Cards> {
        let has_role = self.listen || self.connect.is_some();
        if cards.is_one_real_card() && !(has_role && self.ip.is_some()) {
            return Err("one card needs --ip LOCAL, and either --listen or --connect ADDR".into());
        }
        cards.open(OpenOptions::new().subnet_manager(!self.no_subnet_manager), pcap)
    }

    /// The flags speak of the first card. A second one is the other end.
    pub fn ends(&self, devices: &[Device]) -> Result<Ends> {
        let own_ip = self.ip.unwrap_or(DEFAULT_IP);
        // The other address of its /30.
        let neighbour = SocketAddrV4::new(Ipv4Addr::from_bits(own_ip.to_bits() ^ 3), self.port);
        let peer = self.connect.unwrap_or(neighbour);
        if let ([device], None) = (devices, self.connect) {
            // A client may come as soon as the port has its address.
            let listener = device.port(self.ib_port)?.listen(self.port)?;
            return Ok(Ends::Server(self.host(device, own_ip)?, listener));
        }
        let own = self.host(&devices[0], own_ip)?;
        let Some(second) = devices.get(1) else {
            return Ok(Ends::Client(own, peer));
        };
        if *peer.ip() == own_ip {
            return Err("the two cards need different addresses".into());
        }
        let other = self.host(second, *peer.ip())?;
        let (client, server) = if self.listen { (other, own) } else { (own, other) };
        Ok(Ends::Both { listener: server.port.listen(peer.port())?, client, server })
    }

    fn host(&self, device: &Device, ip: Ipv4Addr) -> Result<Host> {
        let (port, timeout) = (device.port(self.ib_port)?, self.timeout());
        interrupt::wait_active(&port, timeout)?;
        interrupt::cancelling(|| port.set_ip_address(ip, timeout), || port.clear_ip_address())??;
        Ok(Host { device: device.clone(), port, pd: device.protection_domain()?, timeout, ip })
    }
}

impl Host {
    /// As [`Connecting::wait`], but Ctrl-C ends it.
    pub fn finish(&self, mut connecting: Connecting<Rc>) -> Connected {
        let wait = |nap| self.device.block_on(&mut connecting, nap);
        // It has a deadline of its own.
        Ok(interrupt::wait(Duration::MAX, wait)?.ok_or("the peer did not answer")??)
    }

    pub fn connect_options(&self) -> ConnectOptions {
        ConnectOptions::new().timeout(self.timeout)
    }

    pub fn address_of(&self, listener: &Listener<Rc>) -> SocketAddrV4 {
        SocketAddrV4::new(
            self.ip,
            if let Service::Port(port) = listener.service() { port } else { 0 },
        )
    }
}

/// As [`Connection::wait_closed`], but Ctrl-C ends it.
pub fn wait_closed(connection: &mut Connection, timeout: Duration) -> Result<bool> {
    let nap = |nap| connection.wait_closed(nap).map(|is_closed| is_closed.then_some(()));
    Ok(interrupt::wait(timeout, nap)?.is_some())
}

/// As [`Connection::disconnect`], but Ctrl-C ends it.
pub fn disconnect(
    queues: (SendQueue<Rc>, ReceiveQueue<Rc>),
    mut connection: Connection,
) -> Result<()> {
    // This tells the peer. The wait for its answer has a deadline of its own.
    drop(queues);
    wait_closed(&mut connection, Duration::MAX).map(drop)
}

fn parse_address(text: &str) -> std::result::Result<SocketAddrV4, &'static str> {
    let with_default_port = |_: AddrParseError| Ok(SocketAddrV4::new(text.parse()?, DEFAULT_PORT));
    text.parse()
        .or_else(with_default_port)
        .map_err(|_: AddrParseError| "the forms are 192.0.2.1 and 192.0.2.1:7174")
}
