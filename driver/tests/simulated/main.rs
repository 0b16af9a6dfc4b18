//! What only a simulated card can show: its side of the bus, the wire, and faults.

mod bring_up;
mod cards;
mod channel_faults;
mod channel_model;
mod events;
mod fabric;
mod handles;
mod libmthca_bytes;
mod lying_card;
mod readings;
mod snapshots;
mod socket_switch;
mod stream_faults;
mod stream_model;
mod subnet;
mod switch;
mod transactions;
mod transport;
mod tshark;
