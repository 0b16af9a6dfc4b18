//! Connections by address, made from one thread.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};

use mthca::{
    Address, CompletionQueue, ConnectOptions, Connected, Connecting, Connection, ConnectionRequest,
    Device, Error, Inline, Listener, MulticastGroup, Port, ProtectionDomain, Rc, Service,
    ToAddress, Uc, Ud,
};

use super::{Cards, End, Parts, TIMEOUT, bytes, port};

pub const IP_A: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const IP_B: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
pub const SERVICE_ID: u64 = 0x1122_3344_5566_7788;
pub const GROUP: Ipv6Addr = Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0, 0x1234);

/// An end whose connection is being made.
pub struct Pending<T = Rc> {
    pub connecting: Connecting<T>,
    pub number: u32,
    cq: CompletionQueue,
    pd: ProtectionDomain,
    port: Port,
}

pub type Opened<T = Rc> = (End<T>, Connection);

pub fn rc(device: &Device) -> Parts<Rc> {
    Parts::new(device, |pd, port, cq| pd.rc_queue_pair(port, cq))
}

pub fn rc_with_psn(device: &Device, psn: u32) -> Parts<Rc> {
    Parts::new(device, |pd, port, cq| pd.rc_queue_pair(port, cq).starting_psn(psn))
}

pub fn uc(device: &Device) -> Parts<Uc> {
    Parts::new(device, |pd, port, cq| pd.uc_queue_pair(port, cq))
}

pub fn gid(device: &Device) -> Ipv6Addr {
    port(device).info().unwrap().gid
}

pub fn address_of(device: &Device, service: Service) -> Address {
    match service {
        Service::Port(number) => {
            Address::Ip(SocketAddrV4::new(port(device).ip_address().unwrap(), number))
        }
        Service::Id(service_id) => Address::Gid { gid: gid(device), service_id },
        other => panic!("{other} is new"),
    }
}

/// At `SERVICE_ID`.
pub fn listen<T: Connected>(device: &Device) -> (Listener<T>, Address) {
    let service = Service::Id(SERVICE_ID);
    (port(device).listen(service).unwrap(), address_of(device, service))
}

#[track_caller]
pub fn next_request<T: Connected>(listener: &mut Listener<T>) -> ConnectionRequest<T> {
    listener.wait(TIMEOUT).unwrap().expect("a request")
}

/// `data`, as a field of `len` bytes carries it.
pub fn padded(data: &[u8], len: usize) -> Vec<u8> {
    [data, &vec![0; len - data.len()]].concat()
}

/// Sends one datagram to the group, and expects it at its sender and at each of `others`.
#[track_caller]
pub fn reach_group(from: &mut End<Ud>, group: &mut MulticastGroup, others: &mut [&mut End<Ud>]) {
    others.iter_mut().for_each(|other| other.post_receive(8, 1));
    from.post_receive(8, 1);
    from.tx.send_to(Inline(b"all"), group.recipient().unwrap(), 2).unwrap();
    let mut own = [from.next(), from.next()].map(|done| (done.tag, done.result, bytes(&done)));
    own.sort_by_key(|done| done.0);
    assert_eq!(own, [(1, Ok(()), b"all".to_vec()), (2, Ok(()), Vec::new())]);
    others.iter_mut().for_each(|other| assert_eq!(bytes(&other.succeeds(1)), b"all"));
}

impl Cards {
    pub fn set_ip_addresses(&self) {
        port(&self.a).set_ip_address(IP_A, TIMEOUT).unwrap();
        port(&self.b).set_ip_address(IP_B, TIMEOUT).unwrap();
    }

    /// From `a` to a listener of `b`'s that has gone afterwards.
    pub fn dial(&self) -> (Opened, Opened) {
        let (mut listener, address) = listen(&self.b);
        let client = rc(&self.a).dial(address);
        let server = rc(&self.b).answer(next_request(&mut listener));
        (client.opens(), server.opens())
    }
}

impl<T: Connected> Parts<T> {
    pub fn dial(self, address: impl ToAddress) -> Pending<T> {
        self.dial_with(address, &ConnectOptions::new())
    }

    pub fn dial_with(self, address: impl ToAddress, options: &ConnectOptions) -> Pending<T> {
        let (Parts { qp, cq, pd, port }, number) = self.numbered();
        Pending { connecting: qp.start_connecting(address, options).unwrap(), number, cq, pd, port }
    }

    pub fn answer(self, request: ConnectionRequest<T>) -> Pending<T> {
        self.answer_with(request, &ConnectOptions::new())
    }

    pub fn answer_with(
        self,
        request: ConnectionRequest<T>,
        options: &ConnectOptions,
    ) -> Pending<T> {
        let (Parts { qp, cq, pd, port }, number) = self.numbered();
        Pending { connecting: request.start_accepting(qp, options).unwrap(), number, cq, pd, port }
    }

    fn numbered(self) -> (Self, u32) {
        let number = self.qp.number();
        (self, number)
    }
}

impl<T: Connected> Pending<T> {
    #[track_caller]
    pub fn opens(self) -> Opened<T> {
        let Self { connecting, cq, pd, port, .. } = self;
        let (tx, rx, connection) = connecting.wait().unwrap();
        (End { tx, rx, cq, pd, port }, connection)
    }

    #[track_caller]
    pub fn fails(self) -> Error {
        self.connecting.wait().map(drop).unwrap_err()
    }
}

impl<T: Connected> End<T> {
    /// The same queue pair, to be connected again.
    pub fn reset(self) -> Parts<T> {
        let Self { tx, rx, cq, pd, port } = self;
        Parts { qp: tx.reset(rx).unwrap(), cq, pd, port }
    }
}
