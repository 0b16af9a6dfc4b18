//! What the examples start from: two cabled cards with IP addresses.

use std::error::Error;
use std::net::Ipv4Addr;
use std::time::Duration;

use mthca::transfer::ChannelBuilder;
use mthca::{Device, OpenOptions, Port, ProtectionDomain, sim};

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

pub const TIMEOUT: Duration = Duration::from_secs(60);
/// Where the server listens, and its address for the client.
pub const PORT: u16 = 7471;
pub const SERVER: &str = "192.0.2.2:7471";

pub struct Host {
    pub pd: ProtectionDomain,
    port: Port,
}

pub struct Cards {
    pub client: Host,
    pub server: Host,
    fabric: Option<sim::Fabric>,
}

impl Host {
    pub fn channel(&self) -> ChannelBuilder {
        self.pd.channel(&self.port)
    }

    fn new(device: &Device, last_octet: u8) -> Result<Self> {
        let port = device.port(1)?;
        port.wait_active(TIMEOUT)?;
        port.set_ip_address(Ipv4Addr::new(192, 0, 2, last_octet), TIMEOUT)?;
        Ok(Self { pd: device.protection_domain()?, port })
    }
}

impl Cards {
    /// The cards at two PCI addresses, or with none two simulated ones.
    pub fn open(addresses: &[String]) -> Result<Self> {
        let options = OpenOptions::new().subnet_manager(true);
        match addresses {
            [] => Self::simulate(sim::Model::Sinai),
            [client, server] => Self::new([options.open(client)?, options.open(server)?], None),
            _ => Err("give the PCI addresses of two cabled cards, or none".into()),
        }
    }

    pub fn simulate(model: sim::Model) -> Result<Self> {
        let fabric = sim::Fabric::builder().card(model).card(model).build()?;
        let open = |index: usize| -> Result<Device> {
            let card = fabric.card(index).ok_or("no such card")?;
            Ok(OpenOptions::new().subnet_manager(true).open_simulated(&card)?)
        };
        Self::new([open(0)?, open(1)?], Some(fabric))
    }

    fn new([client, server]: [Device; 2], fabric: Option<sim::Fabric>) -> Result<Self> {
        Ok(Self { client: Host::new(&client, 1)?, server: Host::new(&server, 2)?, fabric })
    }

    /// Says what they were. It fails if a simulated card saw the driver break a rule.
    pub fn close(self) -> Result<&'static str> {
        drop((self.client, self.server));
        match self.fabric.map(|fabric| fabric.violations().pop()) {
            Some(Some(violation)) => Err(violation.to_string().into()),
            Some(None) => Ok("two simulated cards"),
            None => Ok("two cards on vfio-pci"),
        }
    }
}
