//! Tests of the checks behind `mthca doctor`, and of the errors that opening a card takes from
//! them.

use std::io;

use super::*;

/// The findings of the checks that did not pass.
fn troubles(machine: &MockMachine) -> Vec<Finding> {
    card(machine).check().into_iter().filter(|found| found.verdict != Verdict::Passed).collect()
}

/// Checks that only one check did not pass, with this subject and verdict, and returns its text.
fn trouble(machine: &MockMachine, subject: Subject, verdict: Verdict) -> String {
    let [found] = &troubles(machine)[..] else { panic!("{:#?}", troubles(machine)) };
    assert_eq!((found.subject, found.verdict), (subject, verdict));
    found.to_string()
}

/// The message of a failed open. It comes from `require_bound` if that fails, and otherwise from
/// explaining VFIO's `error`.
fn opening(machine: &MockMachine, error: Error) -> String {
    let card = card(machine);
    card.require_bound().err().unwrap_or_else(|| card.explain(error)).to_string()
}

fn refusal() -> Error {
    Error::System { action: "open the group", cause: io::Error::other("no") }
}

/// Checks that only one check failed, and that opening the card reports it in the same words.
/// Returns those words.
fn failure(machine: &MockMachine, subject: Subject) -> String {
    let text = trouble(machine, subject, Verdict::Failed);
    assert_eq!(opening(machine, refusal()), text);
    text
}

#[test]
fn on_a_sound_machine_all_passes_and_an_error_is_left_as_it_is() {
    let machine = MockMachine::with_card_on("vfio-pci");
    assert_eq!((card(&machine).check().len(), troubles(&machine)), (10, vec![]));
    assert_eq!(opening(&machine, refusal()), "cannot open the group: no");
}

#[test]
fn a_group_names_the_nic_and_its_driver_and_not_the_bridge() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.plug("0000:02:01.0", ["0x15b3", "0x5a46", "0x060400"], "pcieport");
    machine.plug("0000:02:02.0", NIC, "pci-stub");
    assert_eq!(troubles(&machine), []);
    machine.plug("0000:02:03.0", NIC, "e1000e");
    assert_eq!(
        failure(&machine, Subject::Group),
        "a kernel driver holds 0000:02:03.0 (e1000e) in the card's IOMMU group; to mend it: move \
         the card to another slot, or take each from its driver: echo 0000:02:03.0 | sudo tee \
         /sys/bus/pci/drivers/e1000e/unbind"
    );
}

#[test]
fn a_bridges_hot_plug_driver_is_in_the_way_only_of_newer_kernels() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.plug("0000:02:01.0", ["0x8086", "0x0329", "0x060400"], "shpchp");
    machine.write("proc/sys/kernel/osrelease", "5.4.0-216-generic");
    assert_eq!(troubles(&machine), []);
    for release in ["5.19-rc1", "6.1.0-18-amd64"] {
        machine.write("proc/sys/kernel/osrelease", release);
        assert!(failure(&machine, Subject::Group).contains("holds 0000:02:01.0 (shpchp)"));
    }
}

#[test]
fn a_second_card_in_the_group_is_named_as_why_the_first_is_busy() {
    let machine = MockMachine::with_card_on("vfio-pci");
    open_in_a_process(&machine);
    let alone = card(&machine).explain(Error::Busy { owner: None });
    assert!(matches!(alone, Error::Busy { .. }) && alone.to_string().contains("process 812 (kv)"));
    machine.plug("0000:04:00.0", ["0x15b3", "0x5a44", "0x0c0600"], "vfio-pci");
    let text = opening(&machine, Error::Busy { owner: None });
    assert!(text.contains("with 0000:04:00.0") && text.contains("812 (kv) has one"), "{text}");
    machine.write("proc/812/comm", "\x1b[2J");
    assert!(opening(&machine, Error::Busy { owner: None }).contains(r"812 (\u{1b}[2J)"));
    machine.remove("proc/812");
    assert!(trouble(&machine, Subject::Group, Verdict::Warning).contains("one process at a"));
}

#[test]
fn an_iommu_that_is_off_points_to_the_bios_and_the_kernels_options() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.remove("CARD/iommu_group");
    let text = failure(&machine, Subject::Iommu);
    assert!(text.contains("BIOS") && text.contains("intel_iommu=on"), "{text}");
}

#[test]
fn no_iommu_mode_is_recognised_and_never_used() {
    for (file, text) in [("dev/vfio/noiommu-7", ""), ("CARD/iommu_group/name", "vfio-noiommu")] {
        let machine = MockMachine::with_card_on("vfio-pci");
        machine.remove("dev/vfio/7");
        machine.write(file, text);
        assert!(failure(&machine, Subject::Iommu).contains("no-IOMMU mode (/dev/vfio/noiommu-7)"));
        assert!(card(&machine).require_bound().is_err());
        assert_eq!(card(&machine).iommu_group(), None);
        machine.link("proc/812/fd/5", "/dev/vfio/noiommu-7".into());
        assert!(card(&machine).steps_to_unbind().unwrap_err().to_string().contains("process 812"));
    }
}

#[test]
fn interrupts_must_be_remapped_unless_that_is_waived() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.write("proc/interrupts", " 24:    9  PCI-MSI 512000-edge  ahci");
    assert!(failure(&machine, Subject::InterruptRemapping).contains("allow_unsafe_interrupts"));
    machine.write("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts", "Y");
    assert!(trouble(&machine, Subject::InterruptRemapping, Verdict::Warning).starts_with("off"));
}

#[test]
fn a_wrong_driver_a_missing_module_and_a_missing_node_are_named() {
    let machine = MockMachine::with_card_on("ib_mthca");
    let text = failure(&machine, Subject::Driver);
    let (_, user) =
        text.split_once("has ib_mthca; to mend it: sudo mthca bind 0000:03:00.0 --user ").unwrap();
    // The remedy works even if the account has no name.
    machine.remove("etc/passwd");
    assert!(card(&machine).steps_to_bind(Some(user)).is_ok(), "{user}");
    machine.remove("CARD/driver");
    assert!(failure(&machine, Subject::Driver).contains("but has no driver"));

    let machine = MockMachine::with_card_on("vfio-pci");
    machine.remove("dev/vfio/7");
    assert!(failure(&machine, Subject::Permissions).starts_with("cannot open /dev/vfio/7"));
    machine.write("dev/vfio/7", "");
    machine.remove("sys/module/vfio_iommu_type1");
    assert!(failure(&machine, Subject::Modules).ends_with("sudo modprobe -a vfio_iommu_type1"));
}

#[test]
fn the_locked_memory_limit_is_blamed_only_when_pinning_fails() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.write("proc/self/limits", "Max locked memory   8388608   unlimited   bytes");
    let text = trouble(&machine, Subject::LockedMemory, Verdict::Failed);
    assert!(text.contains("is 8192 KiB") && text.contains("prlimit"), "{text}");
    let cause = io::ErrorKind::OutOfMemory.into();
    assert_eq!(opening(&machine, Error::Pin { bytes: 1, memlock_limit: None, cause }), text);
    assert_eq!(opening(&machine, refusal()), "cannot open the group: no");
    machine.write("proc/self/status", "CapEff:\t0000000000004000");
    assert_eq!(troubles(&machine), []);
}

#[test]
fn having_no_huge_pages_is_only_a_warning() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.write("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "0");
    assert!(trouble(&machine, Subject::HugePages, Verdict::Warning).contains("ordinary pages"));
}

#[test]
fn a_cards_owner_and_recovery_mode_are_named() {
    let machine = MockMachine::with_card_on("vfio-pci");
    open_in_a_process(&machine);
    assert!(trouble(&machine, Subject::InUse, Verdict::Failed).starts_with("process 812 (kv)"));

    let machine = MockMachine::with_card_on("vfio-pci");
    machine.write("CARD/device", &format!("{:#x}", mthca_abi::card::pci::DEVICES_IN_RECOVERY[0]));
    assert!(trouble(&machine, Subject::Card, Verdict::Failed).contains("mstflint"));
    assert!(matches!(card(&machine).require_bound(), Err(Error::RecoveryMode { .. })));
    machine.remove("CARD/driver");
    assert!(card(&machine).steps_to_unbind().unwrap().is_empty());
}

#[test]
fn a_direct_region_fails_the_iommu_and_keeps_the_card_from_being_bound() {
    const HARMLESS: &str = "0x0000000000000000 0x0000000000ffffff direct-relaxable\n\
                            0x00000000fee00000 0x00000000feefffff msi";
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.write("CARD/iommu_group/reserved_regions", HARMLESS);
    assert_eq!(troubles(&machine), []);
    let regions = format!("0x00000000bdf83000 0x00000000bdf84fff direct\n{HARMLESS}");
    machine.write("CARD/iommu_group/reserved_regions", &regions);
    let text = failure(&machine, Subject::Iommu);
    assert!(text.contains("0x00000000bdf83000 to 0x00000000bdf84fff") && text.contains("slot"));
    assert_eq!(card(&machine).steps_to_bind(None).unwrap_err().to_string(), text);

    machine.write("proc/sys/kernel/osrelease", "6.1.0-18-amd64");
    assert_eq!(failure(&machine, Subject::Iommu), text);
    machine.write("CARD/iommu/amd-iommu/cap", "190b640f");
    assert_eq!(troubles(&machine), []);
    machine.write("proc/sys/kernel/osrelease", "6.12.0");
    assert_eq!(failure(&machine, Subject::Iommu), text);
}

#[test]
fn a_capability_of_a_user_namespace_does_not_lift_the_locked_memory_limit() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.write("proc/self/limits", "Max locked memory   8388608   8388608   bytes");
    machine.write("proc/self/status", "CapEff:\t000001ffffffffff");
    machine.write("proc/self/uid_map", "         0          0 4294967295");
    assert_eq!(troubles(&machine), []);
    for map in ["         0       1000          1\n         1     100000      65536", "0 0 1", ""] {
        machine.write("proc/self/uid_map", map);
        let text = trouble(&machine, Subject::LockedMemory, Verdict::Failed);
        assert!(text.contains("is 8192 KiB") && text.contains("outside this user namespace"));
        let cause = io::ErrorKind::OutOfMemory.into();
        assert_eq!(opening(&machine, Error::Pin { bytes: 1, memlock_limit: None, cause }), text);
    }
}

#[test]
fn iommufd_can_serve_the_container_and_has_its_own_waiver() {
    const WAIVER: &str = "sys/module/iommufd/parameters/allow_unsafe_interrupts";
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.remove("sys/module/vfio_iommu_type1");
    machine.write(WAIVER, "N");
    assert_eq!(troubles(&machine), []);
    assert!(card(&machine).steps_to_bind(None).unwrap().is_empty());

    machine.write("proc/interrupts", " 24:    9  PCI-MSI 512000-edge  ahci");
    assert!(failure(&machine, Subject::InterruptRemapping).ends_with(WAIVER));
    machine.write(WAIVER, "Y");
    assert!(trouble(&machine, Subject::InterruptRemapping, Verdict::Warning).starts_with("off"));
}

#[test]
fn before_vfio_is_loaded_the_remedy_names_no_module_that_the_kernel_may_lack() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.remove("sys/module/vfio_iommu_type1");
    machine.remove("sys/bus/pci/drivers/vfio-pci");
    assert!(failure(&machine, Subject::Modules).ends_with("sudo modprobe -a vfio-pci"));
}
