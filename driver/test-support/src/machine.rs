//! A mock of the files in /sys, /proc, /dev and /etc that show a machine's PCI devices and VFIO.
//! The tests of `mthca::host` and of the `mthca` command run on it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

/// The PCI address of the mock's card.
pub const CARD: &str = "0000:03:00.0";

pub struct MockMachine(tempfile::TempDir);

impl MockMachine {
    /// A machine that passes every check. Its MT25204 is alone in IOMMU group 7, and is bound to
    /// `driver`.
    pub fn with_card_on(driver: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        for (file, text) in [
            ("dev/vfio/vfio", ""),
            ("dev/vfio/7", ""),
            ("etc/passwd", "root:x:0:0::/root:/bin/sh\nann:x:54321:100::/home/ann:/bin/sh"),
            ("proc/interrupts", "     CPU0\n 24:    9  IR-PCI-MSI 512000-edge  ahci"),
            ("proc/self/limits", "Max locked memory   unlimited   unlimited   bytes"),
            ("proc/self/status", "Name:\tmthca\nCapEff:\t0000000000000000"),
            ("sys/bus/pci/drivers_probe", ""),
            ("sys/bus/pci/drivers/ib_mthca/unbind", ""),
            ("sys/bus/pci/drivers/vfio-pci/unbind", ""),
            ("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "64"),
            ("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts", "N"),
        ] {
            machine.write(file, text);
        }
        for folder in ["etc/udev/rules.d", "etc/security/limits.d"] {
            fs::create_dir_all(machine.path(folder)).unwrap();
        }
        machine.plug(CARD, ["0x15b3", "0x6274", "0x0c0600"], driver);
        machine
    }

    /// Adds a PCI device that is bound to `driver` to IOMMU group 7.
    pub fn plug(&self, address: &str, [vendor, device, class]: [&str; 3], driver: &str) {
        let folder = format!("sys/bus/pci/devices/{address}");
        let ids = [("vendor", vendor), ("device", device), ("class", class)];
        for (name, text) in [("numa_node", "-1"), ("driver_override", "(null)")].iter().chain(&ids)
        {
            self.write(&format!("{folder}/{name}"), text);
        }
        self.link(&format!("sys/kernel/iommu_groups/7/devices/{address}"), self.path(&folder));
        self.link(&format!("{folder}/iommu_group"), self.path("sys/kernel/iommu_groups/7"));
        self.link(&format!("{folder}/driver"), self.path("sys/bus/pci/drivers").join(driver));
    }

    /// Where the mock keeps `file`. In `file`, `CARD/` stands for the card's directory in sysfs.
    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file.replace("CARD/", &format!("sys/bus/pci/devices/{CARD}/")))
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap().trim().to_owned()
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.clear_path(file), format!("{text}\n")).unwrap();
    }

    pub fn link(&self, file: &str, target: PathBuf) {
        symlink(target, self.clear_path(file)).unwrap();
    }

    pub fn remove(&self, file: &str) {
        let path = self.path(file);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }

    /// Makes the directory for `file`, and removes any file that is there.
    fn clear_path(&self, file: &str) -> PathBuf {
        let path = self.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        path
    }
}
