//! The switch alone, given packets as a manager on its port 1 would send them.

mod agent;
mod relay;

use std::time::Duration;

use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::{
    Attribute, Class, Method, PhysicalState, PortInfo, PortState, Smp, status,
};
use mthca_abi::wire::switch::{NO_PORT, SwitchInfo};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::Switch;
use crate::management::{Answer, smp_headers};
use crate::packet::{Headers, Outbox, Packet};

const GUID: u64 = 0x1234;
const OWN_LID: u16 = 40;
/// These have links, and the LID behind each is its number.
const CABLED: [u8; 4] = [1, 2, 3, 20];

/// A packet that left, and by which port.
struct Left {
    exit: u8,
    headers: Headers,
    payload: Vec<u8>,
}

impl Left {
    fn smp(&self) -> Smp {
        Smp::read_from_bytes(&self.payload).unwrap()
    }

    fn lids(&self) -> (u16, u16) {
        (self.headers.lrh.source.lid(), self.headers.lrh.route.destination_lid())
    }
}

fn parse(out: &Outbox) -> Vec<Left> {
    let parsed = out.iter().map(|(route, bytes)| (route.port, Packet::parse(bytes).unwrap()));
    parsed
        .map(|(exit, it)| Left { exit, headers: it.headers, payload: it.payload.into() })
        .collect()
}

fn one(left: Vec<Left>) -> Left {
    left.try_into().map(|[only]: [Left; 1]| only).ok().expect("exactly one packet")
}

/// As it reaches the switch, its first hop.
fn directed(method: Method, attribute: Attribute, modifier: u32, path: &[u8]) -> Smp {
    let mut smp = Smp::request(Class::DirectedRoute, method, attribute, modifier);
    (smp.header.hop_pointer, smp.header.hop_count) = (1, path.len() as u8);
    smp.initial_path[1..=path.len()].copy_from_slice(path);
    smp.directed_source_lid.set(PERMISSIVE_LID);
    smp.directed_destination_lid.set(PERMISSIVE_LID);
    smp
}

impl Switch {
    fn cabled() -> Self {
        let mut switch = Self::new(GUID);
        CABLED.into_iter().for_each(|port| switch.set_link(port, true));
        switch
    }

    /// With routes, and with its ports still in the Init state.
    fn routed() -> Self {
        let mut switch = Self::cabled();
        switch.change_port(0, |info| (info.lid, info.sm_lid) = (OWN_LID.into(), 1.into())).unwrap();
        let mut table = [NO_PORT; 64];
        CABLED.into_iter().for_each(|port| table[usize::from(port)] = port);
        table[usize::from(OWN_LID)] = 0;
        switch.set(Attribute::LinearForwardingTable, 0, table).unwrap();
        switch.set_top(OWN_LID).unwrap();
        switch
    }

    fn active() -> Self {
        let mut switch = Self::routed();
        for port in CABLED {
            switch.set_state(port, PortState::Armed).unwrap();
            switch.set_state(port, PortState::Active).unwrap();
        }
        switch
    }

    /// What its agent sends at that time.
    fn turn(&mut self, now: Duration) -> Vec<Left> {
        let mut out = Outbox::default();
        self.take_turn(now, &mut out);
        parse(&out)
    }

    /// What is passed on or answered.
    fn feed(&mut self, entry: u8, headers: Headers, payload: &[u8]) -> Vec<Left> {
        let (mut bytes, mut out) = (Vec::new(), Outbox::default());
        Packet { headers, payload }.emit(&mut bytes);
        self.receive(entry, &bytes, &mut out);
        parse(&out).into_iter().chain(parse(&std::mem::take(&mut self.outbox))).collect()
    }

    fn feed_directed(&mut self, entry: u8, smp: &Smp) -> Vec<Left> {
        self.feed(entry, smp_headers(PERMISSIVE_LID, PERMISSIVE_LID, 0), smp.as_bytes())
    }

    fn ask(&mut self, request: &Smp) -> Answer {
        let response = one(self.feed_directed(1, request)).smp();
        match response.header.status_code() {
            status::OK => Ok(response.data),
            code => Err(code),
        }
    }

    fn get(&mut self, attribute: Attribute, modifier: u32) -> Answer {
        self.ask(&directed(Method::Get, attribute, modifier, &[1]))
    }

    fn set(&mut self, attribute: Attribute, modifier: u32, data: [u8; 64]) -> Answer {
        self.ask(&Smp { data, ..directed(Method::Set, attribute, modifier, &[1]) })
    }

    fn change_port(&mut self, port: u8, change: impl FnOnce(&mut PortInfo)) -> Answer {
        let mut info: PortInfo = transmute!(self.get(Attribute::PortInfo, port.into())?);
        info.link.set_state(PortState::NoChange);
        info.link.set_physical_state(PhysicalState::NoChange);
        change(&mut info);
        self.set(Attribute::PortInfo, port.into(), transmute!(info))
    }

    fn set_state(&mut self, port: u8, state: PortState) -> Answer {
        self.change_port(port, |info| info.link.set_state(state))
    }

    fn set_top(&mut self, lid: u16) -> Answer {
        let info = SwitchInfo { linear_top: lid.into(), ..SwitchInfo::default() };
        self.set(Attribute::SwitchInfo, 0, transmute!(info))
    }
}
