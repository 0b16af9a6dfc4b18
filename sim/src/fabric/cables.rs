//! The fabric's topology: which port is cabled to which.

use crate::model::CardSpec;
use crate::switch;

/// Why a cable could not be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CableError {
    /// The card or the port does not exist, or the fabric was built with no cable there.
    #[error("port {port} of card {card} has no cable")]
    Missing {
        /// The card's index.
        card: usize,
        /// The port's number.
        port: u8,
    },
    /// The packet's headers are cut short, or disagree with its length.
    #[error("the packet's headers are cut short, or disagree with its length")]
    MalformedPacket,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NodeId {
    Card(usize),
    SimSwitch,
    /// A node in another process, behind the socket cable with this index.
    Socket(usize),
}

/// Where a cable ends. Ports are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CableEnd {
    pub node: NodeId,
    pub port: u8,
}

#[derive(Clone, Copy)]
pub(super) struct Cable {
    pub ends: [CableEnd; 2],
    pub plugged: bool,
}

pub(super) struct Cables(pub Vec<Cable>);

impl CableEnd {
    pub fn on_card(card: usize, port: u8) -> Self {
        Self { node: NodeId::Card(card), port }
    }
}

impl Cables {
    fn joining(ends: impl Iterator<Item = [CableEnd; 2]>) -> Self {
        Self(ends.map(|ends| Cable { ends, plugged: true }).collect())
    }

    /// Cables each of the first `ports` ports of one card to the same port of the other card.
    pub fn back_to_back(cards: &[CardSpec], ports: u8) -> Self {
        let on_both =
            |port: &u8| cards.iter().filter(|card| card.model_info().ports >= *port).count() == 2;
        let ends = |port| [0, 1].map(|card| CableEnd::on_card(card, port));
        Self::joining((1..=ports).filter(on_both).map(ends))
    }

    /// Cables port 1 of every card to the switch's ports from 1 up, and then, if `ports` is 2,
    /// every port 2 to the ports that follow.
    pub fn to_switch(cards: &[CardSpec], ports: u8) -> Self {
        let with = |port| {
            let indices =
                (0..cards.len()).filter(move |&card| cards[card].model_info().ports >= port);
            indices.map(move |card| CableEnd::on_card(card, port))
        };
        // The cast can wrap only with more cables than the switch has ports, and the builder
        // refuses such a fabric.
        let on_switch =
            |index: usize| CableEnd { node: NodeId::SimSwitch, port: (index + 1) as u8 };
        Self::joining(
            (1..=ports).flat_map(with).enumerate().map(|(index, end)| [end, on_switch(index)]),
        )
    }

    /// Cables port 1 of the only card to a switch in another process.
    pub fn to_socket() -> Self {
        let socket = CableEnd { node: NodeId::Socket(0), port: 1 };
        Self::joining([[CableEnd::on_card(0, 1), socket]].into_iter())
    }

    /// Cables the only card to the switch's port 1, and a socket to each of its other ports.
    pub fn from_sockets() -> Self {
        let sockets = (0..).map(|index| CableEnd { node: NodeId::Socket(index), port: 1 });
        let cards = [CableEnd::on_card(0, 1)].into_iter().chain(sockets);
        let ports = (1..=switch::PORTS).map(|port| CableEnd { node: NodeId::SimSwitch, port });
        Self::joining(cards.zip(ports).map(Into::into))
    }

    /// The cable at a port of a card.
    pub fn at(&mut self, card: usize, port: u8) -> Result<&mut Cable, CableError> {
        let socket = CableEnd::on_card(card, port);
        let cable = self.0.iter_mut().find(|cable| cable.ends.contains(&socket));
        cable.ok_or(CableError::Missing { card, port })
    }

    pub fn far_end(&self, near: CableEnd) -> Option<CableEnd> {
        self.0.iter().find_map(|cable| match cable.ends {
            [a, b] if a == near => Some(b),
            [a, b] if b == near => Some(a),
            _ => None,
        })
    }
}
