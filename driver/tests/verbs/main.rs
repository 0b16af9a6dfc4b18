//! What holds on any two cabled cards. With MTHCA_TEST_DEVICES=PCI,PCI and `--test-threads=1` these
//! tests run through vfio-pci; otherwise the cards are simulated.

mod atomics;
mod connections;
mod datagrams;
mod failures;
mod forks_and_panics;
mod groups_and_services;
mod late_receives;
mod lifetimes;
mod limits;
mod messages;
mod own_buffers;
mod queries;
mod rdma;
mod regions_in_place;
mod shared_buffers;
mod shared_receives;
mod silent;
mod snapshots;
mod states;
mod unreliable;
mod windows;
