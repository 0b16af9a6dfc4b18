//! How the two ends of `rping` and `perf` find each other by IP address, and connect and
//! disconnect.

use std::net::{AddrParseError, Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use clap::value_parser;
use mthca::{
    ConnectOptions, Connecting, Connection, Device, Listener, OpenOptions, Port, ProtectionDomain,
    Rc, ReceiveQueue, SendQueue, Service,
};

use crate::cards::{DeviceArgs, OpenCards};
use crate::role::Role;
use crate::{Result, signal};

/// The default port number of librdmacm's rping.
const DEFAULT_PORT: u16 = 7174;
/// The first card's address when both ends are in this process, so that nobody else needs to know
/// it.
const DEFAULT_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// The flags that `rping` and `perf` share.
#[derive(clap::Args)]
pub struct RendezvousArgs {
    /// The IPv4 address to give the port [default with two cards: 192.0.2.1]
    #[arg(long, value_name = "LOCAL")]
    ip: Option<Ipv4Addr>,
    /// Be the server, for one client
    #[arg(long)]
    listen: bool,
    /// Be the client of the server at this IP address, or IP:PORT
    #[arg(long, value_name = "ADDR", value_parser = parse_address, conflicts_with = "listen")]
    connect: Option<SocketAddrV4>,
    /// The port number on which the server listens
    #[arg(long, default_value_t = DEFAULT_PORT, conflicts_with = "connect")]
    port: u16,
    /// The InfiniBand port to use on each card
    #[arg(long, default_value_t = 1)]
    ib_port: u8,
    /// The P_Key of the partition to use, such as 0x8001 [default: the default partition, or the
    /// port's first partition if it is not a full member of the default one]
    #[arg(long, value_parser = parse_pkey)]
    pkey: Option<u16>,
    /// Seconds to wait for the link, a client and each message
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Leave it to another subnet manager to activate the port
    #[arg(long)]
    no_subnet_manager: bool,
}

/// An active InfiniBand port that has been given an IP address, with a protection domain on its
/// card.
pub struct IpPort {
    pub device: Device,
    pub port: Port,
    pub pd: ProtectionDomain,
    pub timeout: Duration,
    ip: Ipv4Addr,
}

/// The ends of the connection that are in this process.
pub enum LocalEnds {
    /// Only the client, with the address of its server.
    Client(IpPort, SocketAddrV4),
    Server(IpPort, Listener<Rc>),
    Both {
        client: IpPort,
        server: IpPort,
        listener: Listener<Rc>,
    },
}

pub type ConnectResult = Result<(SendQueue<Rc>, ReceiveQueue<Rc>, Connection)>;

impl RendezvousArgs {
    /// The role of the first card.
    pub fn role(&self) -> Role {
        if self.listen { Role::Server } else { Role::Client }
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    pub fn open(&self, cards: &DeviceArgs) -> Result<OpenCards> {
        let has_role = self.listen || self.connect.is_some();
        if cards.is_one_external_card() && !(has_role && self.ip.is_some()) {
            return Err("one card needs --ip LOCAL, and either --listen or --connect ADDR".into());
        }
        cards.open(OpenOptions::new().subnet_manager(!self.no_subnet_manager))
    }

    /// Activates the ports and gives them their addresses. The flags describe the first card, and a
    /// second card takes the other role.
    pub fn local_ends(&self, devices: &[Device]) -> Result<LocalEnds> {
        let own_ip = self.ip.unwrap_or(DEFAULT_IP);
        // By default the peer has the other host address of the same /30.
        let neighbour = SocketAddrV4::new(Ipv4Addr::from_bits(own_ip.to_bits() ^ 3), self.port);
        let peer = self.connect.unwrap_or(neighbour);
        if let ([device], None) = (devices, self.connect) {
            // Listen first, as a client may connect as soon as the port has its address.
            let listener = self.port_of(device)?.listen(self.port)?;
            return Ok(LocalEnds::Server(self.set_up_port(device, own_ip)?, listener));
        }
        let own = self.set_up_port(&devices[0], own_ip)?;
        let Some(second) = devices.get(1) else {
            return Ok(LocalEnds::Client(own, peer));
        };
        if *peer.ip() == own_ip {
            return Err("the two cards need different addresses".into());
        }
        let other = self.set_up_port(second, *peer.ip())?;
        let (client, server) = if self.listen { (other, own) } else { (own, other) };
        Ok(LocalEnds::Both { listener: server.port.listen(peer.port())?, client, server })
    }

    fn port_of(&self, device: &Device) -> Result<Port> {
        let port = device.port(self.ib_port)?;
        self.pkey.map_or(Ok(()), |pkey| port.set_partition(pkey))?;
        Ok(port)
    }

    fn set_up_port(&self, device: &Device, ip: Ipv4Addr) -> Result<IpPort> {
        let (port, timeout) = (self.port_of(device)?, self.timeout());
        signal::wait_active(&port, timeout)?;
        signal::cancelling(|| port.set_ip_address(ip, timeout), || port.clear_ip_address())??;
        Ok(IpPort { device: device.clone(), port, pd: device.protection_domain()?, timeout, ip })
    }
}

impl IpPort {
    /// Waits for the connection as [`Connecting::wait`] does, but Ctrl-C ends the wait.
    pub fn wait_connected(&self, mut connecting: Connecting<Rc>) -> ConnectResult {
        let wait = |slice| self.device.block_on(&mut connecting, slice);
        // The connection attempt times out by itself, so this wait needs no limit.
        Ok(signal::wait(Duration::MAX, wait)?.ok_or("the peer did not answer")??)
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

/// Waits as [`Connection::wait_closed`] does, but Ctrl-C ends the wait.
pub fn wait_closed(connection: &mut Connection, timeout: Duration) -> Result<bool> {
    let slice = |slice| connection.wait_closed(slice).map(|is_closed| is_closed.then_some(()));
    Ok(signal::wait(timeout, slice)?.is_some())
}

/// Disconnects as [`Connection::disconnect`] does, but Ctrl-C ends the wait for the peer's
/// answer.
pub fn disconnect(
    queues: (SendQueue<Rc>, ReceiveQueue<Rc>),
    mut connection: Connection,
) -> Result<()> {
    // Dropping the queues sends the DREQ. The wait for the DREP times out by itself.
    drop(queues);
    wait_closed(&mut connection, Duration::MAX).map(drop)
}

fn parse_address(text: &str) -> std::result::Result<SocketAddrV4, &'static str> {
    let with_default_port = |_: AddrParseError| Ok(SocketAddrV4::new(text.parse()?, DEFAULT_PORT));
    text.parse()
        .or_else(with_default_port)
        .map_err(|_: AddrParseError| "the forms are 192.0.2.1 and 192.0.2.1:7174")
}

/// Parses a P_Key. The `0x` is required, as other tools differ on whether a bare number is
/// hexadecimal.
fn parse_pkey(text: &str) -> std::result::Result<u16, &'static str> {
    let pkey = text.strip_prefix("0x").and_then(|digits| u16::from_str_radix(digits, 16).ok());
    pkey.ok_or("the form is 0x8001")
}
