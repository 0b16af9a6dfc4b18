//! The MT23108's own PCI-X bridge, which its soft reset clears too.
//!
//! vfio-pci binds no bridge, so this goes through sysfs, and takes root.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use mthca_abi::card::pci::{DEVICE_TAVOR_BRIDGE, capability, config};

use super::sysfs;
use crate::platform::config::walk_capabilities;

const HEADER_LEN: u16 = 0x40;
/// From the bridge's PCI-X capability: the upstream and the downstream split-transaction control.
const SPLIT_CONTROLS: [u16; 2] = [0x08, 0x0c];

pub struct Bridge {
    config: File,
    /// Offsets and dwords, in the order in which to restore them.
    saved: Vec<(u16, [u8; 4])>,
}

impl Bridge {
    /// Saves the bridge above `device`, if that is an MT23108's own.
    pub fn save(device: &Path) -> io::Result<Option<Self>> {
        let parent = device.canonicalize()?.parent().map(Path::to_owned).unwrap_or_default();
        if !sysfs::read_id(&parent, "device").is_ok_and(|id| id == DEVICE_TAVOR_BRIDGE) {
            return Ok(None);
        }
        let config = OpenOptions::new().read(true).write(true).open(parent.join("config"))?;
        let read = |offset: u16, bytes: &mut [u8]| config.read_exact_at(bytes, offset.into());
        let pcix = walk_capabilities(capability::PCIX, read)?
            .ok_or_else(|| io::Error::other("the bridge has no PCI-X capability"))?;
        // The bridge control register is the header's last, and COMMAND comes after everything.
        let header = (0..HEADER_LEN).step_by(4).filter(|&offset| offset != config::COMMAND);
        let offsets = SPLIT_CONTROLS
            .map(|offset| pcix + offset)
            .into_iter()
            .chain(header)
            .chain([config::COMMAND]);
        let save = |offset: u16| {
            let mut dword = [0; 4];
            read(offset, &mut dword).map(|()| (offset, dword))
        };
        let saved = offsets.map(save).collect::<io::Result<_>>()?;
        Ok(Some(Self { config, saved }))
    }

    pub fn answers(&self) -> bool {
        let mut ids = [0; 4];
        self.config.read_exact_at(&mut ids, 0).is_ok() && ids != [0xff; 4]
    }

    pub fn restore(&self) -> io::Result<()> {
        self.saved
            .iter()
            .try_for_each(|(offset, dword)| self.config.write_all_at(dword, (*offset).into()))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::path::PathBuf;

    use super::*;

    /// A card under a bridge, as sysfs shows them. Returns the card and the bridge's config file.
    fn mock_sysfs(root: &Path, bridge_id: &str, config: &[u8]) -> (PathBuf, PathBuf) {
        let (bridge, link) = (root.join("0000:02:01.0"), root.join("0000:03:00.0"));
        fs::create_dir_all(bridge.join("0000:03:00.0")).unwrap();
        symlink(bridge.join("0000:03:00.0"), &link).unwrap();
        fs::write(bridge.join("device"), bridge_id).unwrap();
        fs::write(bridge.join("config"), config).unwrap();
        (link, bridge.join("config"))
    }

    fn configured() -> Vec<u8> {
        let mut config: Vec<u8> = (0..=255).collect();
        config[0x34] = 0x70;
        config[0x70..0x72].copy_from_slice(&[capability::PCIX, 0]);
        config
    }

    #[test]
    fn the_header_and_split_controls_come_back_and_nothing_else_is_written() {
        let root = tempfile::tempdir().unwrap();
        let (card, config) = mock_sysfs(root.path(), "0x5a46\n", &configured());
        let bridge = Bridge::save(&card).unwrap().unwrap();
        let order: Vec<u16> = bridge.saved.iter().map(|&(offset, _)| offset).collect();
        assert_eq!(
            (&order[..3], &order[order.len() - 2..]),
            (&[0x78, 0x7c, 0][..], &[0x3c, 4][..])
        );

        fs::write(&config, [0xff; 256]).unwrap();
        assert!(!bridge.answers());
        fs::write(&config, [0; 256]).unwrap();
        assert!(bridge.answers());
        bridge.restore().unwrap();
        let mut expected = configured();
        expected[0x40..0x78].fill(0);
        expected[0x80..].fill(0);
        assert_eq!(fs::read(config).unwrap(), expected);
    }

    #[test]
    fn another_makers_bridge_is_left_alone() {
        let root = tempfile::tempdir().unwrap();
        let (card, _) = mock_sysfs(root.path(), "0x7450\n", &configured());
        assert!(Bridge::save(&card).unwrap().is_none());
    }

    /// sysfs shows an unprivileged user only the header.
    #[test]
    fn a_bridge_that_cannot_be_saved_whole_is_an_error() {
        let root = tempfile::tempdir().unwrap();
        let (card, _) = mock_sysfs(root.path(), "0x5a46\n", &configured()[..0x40]);
        assert!(Bridge::save(&card).is_err());
    }
}
