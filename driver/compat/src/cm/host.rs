//! What the process's identifiers share: one context, the card's IP address, and the port numbers.

use std::ffi::c_int;
use std::net::Ipv4Addr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{fs, io, ptr};

use mthca::{Port, PortState, raw_cm};

use super::background::Background;
use super::ports::Ports;
use crate::abi::*;
use crate::card::{lock, setting};
use crate::context::Context;
use crate::errors::{ErrnoResult, errno_of, remark};
use crate::export::{Errno, OrNull, export};
use crate::memory::Pd;
use crate::objects::{Dependency, Object};

const IP_VARIABLE: &str = "MTHCA_IP";
/// How long the subnet administrator has to admit the port to IPoIB's broadcast group.
const JOIN_TIMEOUT: Duration = Duration::from_secs(15);
/// More than a switch has cards.
const ADDRESSES_TRIED: u32 = 254;

static HOST: Mutex<Option<&'static Host>> = Mutex::new(None);

pub(super) struct Host {
    pub context: Arc<Context>,
    /// The domain of a queue pair for which the program names none.
    pub pd: Dependency<Pd>,
    pub background: Background,
    pub ports: Ports,
    interface: OnceLock<Interface>,
    /// Held while the interface is made, which takes a while and may fail.
    configuring: Mutex<()>,
}

/// The card's port that has the IP address.
pub(super) struct Interface {
    pub port: Port,
    pub ip: Ipv4Addr,
    pub gid: ibv_gid,
    pub pkey: u16,
    pub pkey_index: u16,
    _claim: Option<UnixDatagram>,
}

impl Host {
    /// The process's host, for which the first call opens the card.
    pub fn get() -> Result<&'static Self, Errno> {
        let mut host = lock(&HOST);
        if let Some(host) = host.filter(|host| host.context.card.is_ours()) {
            return Ok(host);
        }
        let context = Context::open()?;
        let new = Self {
            pd: Object::allocate(&context)?.into(),
            context,
            background: Background::default(),
            interface: OnceLock::new(),
            configuring: Mutex::default(),
            ports: Ports::default(),
        };
        Ok(host.insert(Box::leak(Box::new(new))))
    }

    /// The interface, if this process has given its card an address.
    pub fn own_interface() -> Option<&'static Interface> {
        // A child of `fork` may have inherited the lock while another thread held it.
        let host = (*HOST.try_lock().ok()?)?;
        host.interface.get().filter(|_| host.context.card.is_ours())
    }

    /// The interface, to which the first call gives its address. `wanted` is an address that the
    /// program binds to.
    pub fn interface(&self, wanted: Option<Ipv4Addr>) -> Result<&Interface, Errno> {
        let _configuring = lock(&self.configuring);
        let interface = match self.interface.get() {
            Some(interface) => interface,
            None => {
                let new = self.configure(wanted)?;
                super::id::end_connections_at_exit();
                self.interface.get_or_init(|| new)
            }
        };
        // As on Linux, a loopback address stands for the machine's own, unless cards use those.
        let is_own =
            |ip: Ipv4Addr| ip == interface.ip || ip.is_loopback() && !interface.ip.is_loopback();
        match wanted {
            Some(ip) if !is_own(ip) => {
                remark(format!("cannot bind to {ip}: the card's address is {}", interface.ip));
                Err(Errno::ADDRNOTAVAIL)
            }
            _ => Ok(interface),
        }
    }

    fn configure(&self, wanted: Option<Ipv4Addr>) -> Result<Interface, Errno> {
        let card = self.context.card;
        let (ip, claim) = match (configured_address()?, &card.switch) {
            (Some(ip), None) => (ip, None),
            (None, None) => {
                remark(format!(
                    "the card has no IP address, which librdmacm needs; give it one with \
                     `mthca run --ip ADDRESS` or {IP_VARIABLE}"
                ));
                return Err(Errno::NODEV);
            }
            (configured, Some(switch)) => {
                let first = configured.unwrap_or(Ipv4Addr::LOCALHOST);
                let candidates = (0..ADDRESSES_TRIED)
                    .map(|step| Ipv4Addr::from_bits(first.to_bits().wrapping_add(step)));
                let asked_for = wanted.filter(|ip| candidates.clone().any(|one| one == *ip));
                let (ip, claim) = claim_first(switch, asked_for.into_iter().chain(candidates))?;
                (ip, Some(claim))
            }
        };
        let is_active = |port: &Port| port.info().is_ok_and(|info| info.state == PortState::Active);
        let mut ports =
            (1..=card.device.limits().ports).filter_map(|number| card.port(number).ok());
        let port = ports.find(is_active).map_or_else(|| card.port(1), Ok)?;
        port.set_ip_address(ip, JOIN_TIMEOUT).map_err(|error| {
            remark(format!("cannot give the card the address {ip}: {error}"));
            errno_of(&error)
        })?;
        Ok(Interface {
            gid: ibv_gid { raw: port.info().errno()?.gid.octets() },
            pkey: port.partition().errno()?,
            pkey_index: raw_cm::pkey_index(&port).errno()?,
            port,
            ip,
            _claim: claim,
        })
    }
}

fn configured_address() -> Result<Option<Ipv4Addr>, Errno> {
    let Some(text) = setting(IP_VARIABLE) else { return Ok(None) };
    // `ip addr` shows an address with its prefix length, which means nothing here.
    let address = text.split_once('/').map_or(&*text, |(address, _)| address);
    address.parse().map(Some).map_err(|_| {
        remark(format!(
            "{IP_VARIABLE} is {text:?}, which is not an IPv4 address such as 192.0.2.1"
        ));
        Errno::INVAL
    })
}

/// Claims the first of `candidates` that no other card on a simulated switch has. A claim is a name
/// in the abstract socket namespace, so the kernel frees it however the process ends.
fn claim_first(
    switch: &str,
    candidates: impl Iterator<Item = Ipv4Addr>,
) -> Result<(Ipv4Addr, UnixDatagram), Errno> {
    let errno = |error: io::Error| Errno::from_io_error(&error).unwrap_or(Errno::IO);
    // Processes may name the switch by different paths.
    let socket = fs::metadata(switch).map_err(errno)?;
    for ip in candidates {
        let name = format!("mthca/{}/{}/{ip}", socket.dev(), socket.ino());
        match SocketAddr::from_abstract_name(name).and_then(|name| UnixDatagram::bind_addr(&name)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            claimed => return Ok((ip, claimed.map_err(errno)?)),
        }
    }
    Err(Errno::ADDRNOTAVAIL)
}

export! {
    /// Lists the one context that every identifier uses.
    "RDMACM_1.0" unsafe fn rdma_get_devices(count: *mut c_int) -> OrNull<*mut ibv_context> {
        let host = Host::get();
        if !count.is_null() {
            // SAFETY: the caller gives a place for the count.
            unsafe { count.write(host.is_ok().into()) };
        }
        Ok(Box::into_raw(Box::new([host?.context.as_ptr(), ptr::null_mut()])).cast())
    }

    /// Frees a list. Its context stays open.
    "RDMACM_1.0" unsafe fn rdma_free_devices(list: *mut *mut ibv_context) {
        if !list.is_null() {
            // SAFETY: the list came from `rdma_get_devices`.
            drop(unsafe { Box::from_raw(list.cast::<[*mut ibv_context; 2]>()) });
        }
    }
}
