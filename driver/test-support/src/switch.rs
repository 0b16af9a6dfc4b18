//! A switch for many processes, with its subnet manager, in the test's own process.

use mthca::Device;
use mthca::sim::{Model, SwitchOptions, SwitchServer};
use tempfile::TempDir;

use crate::{Cards, TIMEOUT, port, with_manager};

/// What `mthca sim --switch SOCKET` runs. Dropping it fails the test if a card has reported a
/// violation that the test has not taken from [`server`](Self::server).
pub struct Switch {
    /// `switch:SOCKET`, for `Device::open`, `--device` or MTHCA_DEVICE.
    pub device: String,
    pub server: SwitchServer,
    pub manager: Device,
    _directory: TempDir,
}

impl Switch {
    /// Starts a switch that gives out cards of this model.
    pub fn start(model: Model) -> Self {
        Self::with(&SwitchOptions { model, ..SwitchOptions::default() })
    }

    pub fn with(options: &SwitchOptions) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("switch");
        let server = SwitchServer::start(&socket, options).unwrap();
        let manager = with_manager().open_simulated(&server.manager_card()).unwrap();
        port(&manager).wait_active(TIMEOUT).unwrap();
        let device = format!("switch:{}", socket.display());
        Self { device, server, manager, _directory: directory }
    }

    /// The path of the switch's socket.
    pub fn socket(&self) -> &std::path::Path {
        self.device["switch:".len()..].as_ref()
    }

    /// Opens a card in this process, and waits until its port is active.
    pub fn open(&self) -> Device {
        let device = Device::open(&self.device).unwrap();
        port(&device).wait_active(TIMEOUT).unwrap();
        device
    }

    pub fn open_two(&self) -> Cards {
        Cards { a: self.open(), b: self.open() }
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        self.server.stop();
        let violations = self.server.take_violations();
        violations.iter().for_each(|violation| println!("{violation}"));
        assert!(violations.is_empty() || std::thread::panicking());
    }
}
