//! Queue pairs as firmware sees them. Nothing outside this directory reads or writes a QP context.
//!
//! | File | Job |
//! |---|---|
//! | `number` | Choosing a QPN |
//! | `resources` | The ICM, WQE memory and doorbell records of a QP, from its creation to its last reset |
//! | `context` | The fields of the context that every transition carries |
//! | `changes` | What a transition adds to those fields, and its optional-parameter mask |
//! | `transitions` | Running a transition |
//! | `path` | The address path of a context, the address vector of a datagram, and the static rate codes |
//! | `query` | Decoding the answer to QUERY_QP |
//! | `late_receives` | Flushing receives that are posted after the QP has entered the error state |
//!
//! The context is `queue_pair_ee_context_entry` in the PRMs. Linux's counterpart is `mthca_qp.c`.

mod changes;
mod context;
mod late_receives;
mod number;
mod path;
mod query;
mod resources;
mod transitions;

pub use self::changes::{AltPath, QpChanges, RemoteAccess};
pub(super) use self::late_receives::LateReceives;
pub use self::number::QpNumber;
pub(super) use self::number::qpn_table;
pub use self::path::AhAttrs;
pub use self::query::MigrationState;
#[cfg(feature = "raw")]
pub use self::query::{QueriedPath, QueriedQp};
pub use self::resources::{HardwareQp, QpInitAttrs};
pub use self::transitions::QpStateMachine;
