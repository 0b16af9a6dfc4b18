//! Tests of the files that make a binding persistent. The lab has udev and PAM read them.

use super::*;

const RULES: &str = "etc/udev/rules.d/70-mthca-0000:03:00.0.rules";
const LIMITS: &str = "etc/security/limits.d/70-mthca-0000:03:00.0.conf";
const SECOND: &str = "0000:04:00.0";

/// Every file in the two directories, with its text.
fn files(machine: &MockMachine) -> Vec<(String, String)> {
    let paths = ["etc/udev/rules.d", "etc/security/limits.d"].into_iter().flat_map(|folder| {
        names_in(&machine.path(folder)).into_iter().map(move |name| format!("{folder}/{name}"))
    });
    paths.map(|path| (path.clone(), machine.read(&path))).collect()
}

/// Writes a card's files. That is the first step, and a later one would need root for `chown`.
fn persist(machine: &MockMachine, address: &str, user: Option<&str>) -> Result<()> {
    host(machine).card(address.parse()?)?.steps_to_bind_persistently(user)?[0].apply()
}

fn unbind(machine: &MockMachine, address: &str) -> Result<()> {
    host(machine).steps_to_unbind(address.parse()?)?.iter().try_for_each(Step::apply)
}

#[test]
fn the_files_name_the_user_by_number_and_unbinding_removes_them() {
    let machine = MockMachine::with_card_on("vfio-pci");
    let hostile = "a\", RUN+=\"evil";
    machine.write("etc/passwd", &format!("{hostile}:x:54321:100::/:/bin/sh"));
    persist(&machine, CARD, Some(hostile)).unwrap();
    assert!(machine.read(RULES).contains("RUN+=\"/bin/chown 54321 $devnode\""));
    assert!(machine.read(LIMITS).ends_with("\n54321:54321 - memlock unlimited"));
    assert!(files(&machine).iter().all(|(_, text)| !text.contains("evil")));
    assert_eq!(host(&machine).persistent_bindings(), [CARD.parse().unwrap()]);
    // Binding again without a user keeps the owner.
    assert!(card(&machine).steps_to_bind_persistently(None).unwrap().is_empty());
    persist(&machine, CARD, Some("7")).unwrap();
    assert!(files(&machine).iter().all(|(_, text)| !text.contains("54321")));
    unbind(&machine, CARD).unwrap();
    assert_eq!(files(&machine), []);
}

#[test]
fn without_a_user_only_the_binding_persists() {
    let machine = MockMachine::with_card_on("vfio-pci");
    persist(&machine, CARD, None).unwrap();
    let [(file, text)] = &files(&machine)[..] else { panic!("{:?}", files(&machine)) };
    assert!(file == RULES && text.contains("driver_override") && !text.contains("chown"));
}

#[test]
fn cards_are_unbound_one_by_one_and_a_group_has_one_owner() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.plug(SECOND, ["0x15b3", "0x5a44", "0x0c0600"], "vfio-pci");
    persist(&machine, CARD, Some("ann")).unwrap();
    let of_the_first = files(&machine);
    let refusal = persist(&machine, SECOND, Some("7")).unwrap_err().to_string();
    assert!(refusal.contains("0000:03:00.0, which user 54321 gets"), "{refusal}");
    persist(&machine, SECOND, Some("ann")).unwrap();
    assert_eq!(files(&machine).len(), 4);
    unbind(&machine, SECOND).unwrap();
    assert_eq!(files(&machine), of_the_first);
}

#[test]
fn the_files_of_a_card_that_has_gone_are_removed_and_its_successor_is_not_touched() {
    for successor in [None, Some(NIC)] {
        let machine = MockMachine::with_card_on("vfio-pci");
        persist(&machine, CARD, Some("ann")).unwrap();
        machine.remove("CARD/");
        successor.into_iter().for_each(|ids| machine.plug(CARD, ids, "vfio-pci"));
        unbind(&machine, CARD).unwrap();
        assert_eq!(files(&machine), []);
        assert_eq!(machine.read("sys/bus/pci/drivers/vfio-pci/unbind"), "");
        let again = unbind(&machine, CARD);
        assert!(matches!(again, Err(Error::NoSuchDevice { .. } | Error::NotInfiniHost { .. })));
    }
}

#[test]
fn a_card_in_use_keeps_its_files() {
    let machine = MockMachine::with_card_on("vfio-pci");
    persist(&machine, CARD, Some("ann")).unwrap();
    open_in_a_process(&machine);
    assert!(unbind(&machine, CARD).is_err());
    assert_eq!(files(&machine).len(), 2);
}

#[test]
fn files_and_links_of_others_are_never_changed() {
    for (file, is_link) in [(RULES, false), (LIMITS, false), (RULES, true)] {
        let machine = MockMachine::with_card_on("vfio-pci");
        match is_link {
            true => machine.link(file, "/dev/null".into()),
            false => machine.write(file, "# The administrator's"),
        }
        let before = files(&machine);
        let refusal = persist(&machine, CARD, Some("ann")).unwrap_err().to_string();
        assert!(refusal.contains(file) && refusal.contains("did not write it"), "{refusal}");
        assert_eq!(host(&machine).persistent_bindings(), []);
        unbind(&machine, CARD).unwrap();
        assert_eq!(files(&machine), before);
    }
}

#[test]
fn a_file_that_cannot_be_written_takes_the_other_with_it() {
    let machine = MockMachine::with_card_on("ib_mthca");
    let steps = card(&machine).steps_to_bind_persistently(Some("ann")).unwrap();
    machine.remove("etc/security");
    let error = steps.iter().try_for_each(Step::apply).unwrap_err().to_string();
    assert!(error.contains(".conf: No such file"), "{error}");
    assert_eq!((files(&machine), &*machine.read("CARD/driver_override")), (vec![], "(null)"));
    let refusal = persist(&machine, CARD, Some("ann")).unwrap_err().to_string();
    assert!(refusal.contains("needs PAM, but there is no /etc/security/limits.d"), "{refusal}");
}

#[test]
fn a_failed_binding_puts_the_files_back_as_they_were() {
    for earlier_owner in [None, Some("7")] {
        // The mock's vfio-pci never takes a card.
        let machine = MockMachine::with_card_on("ib_mthca");
        earlier_owner.into_iter().for_each(|user| persist(&machine, CARD, Some(user)).unwrap());
        let before = files(&machine);
        let steps = card(&machine).steps_to_bind_persistently(Some("ann")).unwrap();
        let error = steps.iter().try_for_each(Step::apply).unwrap_err().to_string();
        assert!(error.contains("vfio-pci refused it") && error.contains("as they were"), "{error}");
        assert_eq!(files(&machine), before);
    }
}

#[test]
fn the_remedies_keep_a_binding_persistent_and_offer_a_lasting_limit() {
    let machine = MockMachine::with_card_on("ib_mthca");
    machine.write("proc/self/limits", "Max locked memory   65536   65536   bytes");
    let remedy = |subject| {
        let finding = card(&machine).check().into_iter().find(|found| found.subject == subject);
        finding.unwrap().remedy.unwrap()
    };
    assert!(!remedy(Subject::Driver).contains("--persistent"));
    let lasting = remedy(Subject::LockedMemory);
    let user = lasting.split_once("--user ").unwrap().1.split_once(" --persistent").unwrap().0;
    persist(&machine, CARD, Some(user)).unwrap();
    assert!(remedy(Subject::Driver).ends_with("--persistent"));
    assert!(remedy(Subject::LockedMemory).starts_with("log in again"));
}
