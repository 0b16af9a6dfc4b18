//! Finding a card in sysfs, and saying what keeps it from being opened.

use std::fmt;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::error::{Error, Result};

pub const PCI_DEVICES: &str = "/sys/bus/pci/devices";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

/// A device's folder in sysfs.
pub struct SysfsDevice {
    address: PciAddress,
    pub path: PathBuf,
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let hex = |digits: &str, max: u32| {
            let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|&value| plain && value <= max)
        };
        let parse = || {
            let (slot, function) = text.trim().split_once('.')?;
            let mut parts = slot.rsplitn(3, ':');
            Some(Self {
                function: hex(function, 7)?,
                device: hex(parts.next()?, 0x1f)?,
                bus: hex(parts.next()?, 0xff)?,
                domain: hex(parts.next().unwrap_or("0"), u32::MAX)?,
            })
        };
        parse().ok_or_else(|| Error::BadPciAddress(text.to_owned()))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

impl SysfsDevice {
    pub fn find(devices: &Path, address: PciAddress) -> Result<Self> {
        let path = devices.join(address.to_string());
        if !path.is_dir() {
            return Err(Error::NoSuchDevice(address.to_string()));
        }
        Ok(Self { address, path })
    }

    /// The vendor and device IDs. They are read from here because opening a device resets it.
    pub fn ids(&self) -> Result<(u16, u16)> {
        read_id(&self.path, "vendor")
            .and_then(|vendor| Ok((vendor, read_id(&self.path, "device")?)))
            .map_err(Error::system("read the device's IDs from sysfs"))
    }

    pub fn check_usable(&self) -> Result<()> {
        let address = self.address.to_string();
        if self.link_name("iommu_group").is_none() {
            return Err(Error::NoIommu(address));
        }
        match self.link_name("driver") {
            Some(driver) if driver == "vfio-pci" => Ok(()),
            driver => Err(Error::NotBoundToVfio { address, driver }),
        }
    }

    fn link_name(&self, link: &str) -> Option<String> {
        let target = fs::read_link(self.path.join(link)).ok()?;
        Some(target.file_name()?.to_string_lossy().into_owned())
    }
}

pub(super) fn read_id(device: &Path, name: &str) -> io::Result<u16> {
    let text = fs::read_to_string(device.join(name))?;
    u16::from_str_radix(text.trim().trim_start_matches("0x"), 16).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn addresses_are_read_with_or_without_a_domain() {
        for (text, canonical) in [
            ("03:00.0", "0000:03:00.0"),
            ("3:0.0", "0000:03:00.0"),
            (" 0001:AF:1f.7\n", "0001:af:1f.7"),
            ("10000:01:00.0", "10000:01:00.0"),
        ] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), canonical);
        }
        for text in ["", "03:00", "00.0", "03:20.0", "100:00.0", "03:00.8", "+3:0.0", "0:0:3:0.0"] {
            assert!(matches!(text.parse::<PciAddress>(), Err(Error::BadPciAddress(_))), "{text}");
        }
    }

    #[test]
    fn each_obstacle_is_named() {
        let devices = tempfile::tempdir().unwrap();
        let find = || SysfsDevice::find(devices.path(), "03:00.0".parse().unwrap());
        let obstacle = || find().and_then(|device| device.check_usable()).unwrap_err().to_string();
        assert_eq!(obstacle(), "there is no PCI device at 0000:03:00.0");

        let path = devices.path().join("0000:03:00.0");
        fs::create_dir(&path).unwrap();
        fs::write(path.join("vendor"), "0x15b3\n").unwrap();
        fs::write(path.join("device"), "0x6274\n").unwrap();
        assert_eq!(find().unwrap().ids().unwrap(), (0x15b3, 0x6274));
        assert!(obstacle().contains("in no IOMMU group"));

        symlink("../../iommu_groups/7", path.join("iommu_group")).unwrap();
        assert!(obstacle().ends_with("but has no driver"));
        symlink("../../drivers/ib_mthca", path.join("driver")).unwrap();
        assert!(obstacle().ends_with("but has ib_mthca"));

        fs::remove_file(path.join("driver")).unwrap();
        symlink("../../drivers/vfio-pci", path.join("driver")).unwrap();
        find().unwrap().check_usable().unwrap();
    }
}
