//! The `mthca` command, run as a user would.

mod ctrl_c;
mod installed;
mod manners;
mod perf;
mod process;
mod reports;
mod rping;
mod run;
mod setup;
mod sim;
mod sm;
mod socket;
mod status;
mod switch;

const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
