//! What the built-in manager says of itself.

use std::fmt;

/// What a port's built-in subnet manager is doing, and what its last sweep found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SubnetManagerInfo {
    /// Its part in the subnet.
    pub state: SubnetManagerState,
    /// The channel adapter ports that have answered, its own among them.
    pub ports: usize,
    /// Those of them that are active.
    pub active_ports: usize,
    /// The switches found. It does not look beyond a second one.
    pub switches: usize,
    /// The multicast groups of a master, with IPoIB's broadcast group.
    pub groups: usize,
}

/// A built-in subnet manager's part in the subnet. `Display` gives the reason too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SubnetManagerState {
    /// The link is down, or its other end has not answered yet.
    #[default]
    Discovering,
    /// It configures the subnet and answers its queries.
    Master,
    /// Another built-in manager has a lower GUID. This one takes over if that one goes.
    Standby,
    /// The subnet has a manager of another make, such as OpenSM. This one resumes if that one goes.
    GivenWay,
    /// The subnet is more than a cable or one switch, so it configures nothing.
    NeedsOpenSm,
}

impl fmt::Display for SubnetManagerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discovering => "discovering: no neighbour has answered",
            Self::Master => "master",
            Self::Standby => "standby: another built-in manager has a lower GUID",
            Self::GivenWay => "not active: the subnet has a manager of another make",
            Self::NeedsOpenSm => {
                "not active: the fabric is more than a cable or one switch, and needs OpenSM"
            }
        })
    }
}
