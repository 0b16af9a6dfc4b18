//! The kinds of queue pair.

use mthca_abi::card::qp::Service;

/// How a queue pair's messages travel: [`Rc`], [`Uc`] or [`Ud`].
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Transport: Kind {}

/// A transport with one peer: [`Rc`] or [`Uc`].
pub trait Connected: Transport {}

/// The reliable connected transport: messages arrive once and in order, or an error says why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rc {}

/// The unreliable connected transport: sends and writes, each of which arrives whole or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Uc {}

/// The unreliable datagram transport: sends of one packet, to and from anyone, or to a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ud {}

/// That of QP0, whose packets software builds.
pub enum Mlx {}

pub(crate) trait Kind {
    const SERVICE: Service;
    const DATAGRAM: bool = Self::SERVICE.0 == Service::Ud.0;
}

macro_rules! transports {
    ($($name:ident),*) => {$(
        impl Transport for $name {}

        impl Kind for $name {
            const SERVICE: Service = Service::$name;
        }
    )*};
}

transports!(Rc, Uc, Ud, Mlx);

impl Connected for Rc {}
impl Connected for Uc {}
