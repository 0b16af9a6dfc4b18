//! Channels between two cards.

use mthca::transfer::{Channel, ChannelBuilder, Descriptor, Failure};
use mthca::{Address, Buffer, BufferList, BufferPool, Device, ProtectionDomain, Service};

use super::{Cards, TIMEOUT, port};

pub const SERVICE: Service = Service::Id(0x7471);

pub struct Side {
    pub channel: Channel,
    pub pd: ProtectionDomain,
}

/// A queue pair that is 4 deep and has 2 segments, with everything else as small.
pub fn cramped(builder: ChannelBuilder) -> ChannelBuilder {
    builder.queue_depth(4).segments(2).inline_len(0).piece_len(1500).receive_window(3, 700)
}

pub fn address_of(device: &Device) -> Address {
    Address::Gid { gid: port(device).info().unwrap().gid, service_id: 0x7471 }
}

impl Cards {
    pub fn channels(&self, shape: impl Fn(ChannelBuilder) -> ChannelBuilder) -> (Side, Side) {
        let [a, b] = [&self.a, &self.b].map(|device| device.protection_domain().unwrap());
        let mut listener = shape(b.channel(&port(&self.b))).listen(SERVICE).unwrap();
        let opening =
            shape(a.channel(&port(&self.a))).start_connecting(address_of(&self.b)).unwrap();
        let served = listener.wait(TIMEOUT).unwrap().unwrap();
        (Side { channel: opening.wait().unwrap(), pd: a }, Side { channel: served, pd: b })
    }
}

impl Side {
    pub fn buffer(&self, contents: &[u8]) -> Buffer {
        let mut buffer = self.pd.buffer(contents.len()).unwrap();
        buffer.copy_from_slice(contents);
        buffer
    }

    pub fn message(&mut self) -> Vec<u8> {
        self.channel.receive().wait(TIMEOUT).unwrap().expect("the channel is open")
    }

    /// Passes a descriptor to `peer` as an application would.
    pub fn tell(&mut self, peer: &mut Self, descriptor: Descriptor) -> Descriptor {
        self.channel.send(&descriptor.to_bytes()).wait(TIMEOUT).unwrap();
        Descriptor::from_bytes(&peer.message()).unwrap()
    }

    /// Why the oldest detached transfer failed.
    pub fn failure(&mut self) -> Failure {
        self.channel.oldest().unwrap().wait(TIMEOUT).unwrap_err()
    }
}

pub fn joined(buffers: &BufferList) -> Vec<u8> {
    buffers.iter().flat_map(|buffer| buffer.iter().copied()).collect()
}

pub fn free_buffers(pool: &mut BufferPool) -> usize {
    std::iter::from_fn(|| pool.take().ok()).collect::<Vec<_>>().len()
}
