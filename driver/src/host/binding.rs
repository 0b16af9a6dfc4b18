//! Binding one card to vfio-pci, and back to the kernel's own driver, through sysfs.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use super::rewrite::Rewrite;
use super::{CONTAINER, Card, Finding, Host, KERNEL_DRIVER, PciAddress, Subject, TYPE1, VFIO_PCI};
use crate::error::{Error, Result};

/// The mode that the kernel itself gives `/dev/vfio/vfio`. It is safe, as a container alone gives
/// access to no device.
const CONTAINER_MODE: u32 = 0o666;

/// One change to the host. Its `Display` says what it will do.
#[derive(Clone, Debug)]
pub struct Step {
    change: Change,
    /// The plan's change to the files of a persistent binding, which is undone if this step fails.
    files: Option<Rewrite>,
}

#[derive(Clone, Debug)]
enum Change {
    Files(Rewrite),
    Card(Card, Action),
}

#[derive(Clone, Debug)]
enum Action {
    Load(&'static str),
    /// Sets the card's `driver_override` to vfio-pci. Writing vfio-pci's `new_id` instead would
    /// also capture every other card of the same model.
    Reserve,
    Release,
    Detach {
        driver: String,
        interfaces: Vec<String>,
    },
    AttachToVfio,
    AttachToKernel,
    ShareContainer,
    Give {
        node: String,
        user: String,
        id: u32,
    },
}

impl Card {
    /// The steps that bind the card to vfio-pci and let `user`, an account's name or number, open
    /// it. There are none if both are so already. Their effect lasts until the next boot.
    ///
    /// # Errors
    /// [`Error::Setup`] without a usable IOMMU, [`Error::RecoveryMode`] or [`Error::NoSuchUser`].
    pub fn steps_to_bind(&self, user: Option<&str>) -> Result<Vec<Step>> {
        Ok(self.steps(None, self.actions_to_bind(user)?))
    }

    /// The steps of [`steps_to_bind`](Self::steps_to_bind), after one that has udev repeat them at
    /// each boot and lifts `user`'s limit on locked memory from the next login on. Without a
    /// `user`, a card that is already bound persistently keeps its owner.
    ///
    /// # Errors
    /// Those of `steps_to_bind`. Also [`Error::Setup`] if udev's or PAM's directory is missing, if
    /// somebody else's file is in the way, or if another user has a persistent binding in the
    /// card's IOMMU group.
    pub fn steps_to_bind_persistently(&self, user: Option<&str>) -> Result<Vec<Step>> {
        let actions = self.actions_to_bind(user)?;
        let owner = user.map(|user| self.host.user_id(user)).transpose()?;
        Ok(self.steps(self.writing_of_files(owner)?, actions))
    }

    fn actions_to_bind(&self, user: Option<&str>) -> Result<Vec<Action>> {
        self.model()?;
        self.check_iommu().into_result()?;
        let mut actions: Vec<_> =
            self.host.missing_modules().into_iter().map(Action::Load).collect();
        if !self.is_bound() {
            actions.push(Action::Reserve);
            actions.extend(self.detachment());
            actions.push(Action::AttachToVfio);
        }
        if let Some((user, node)) = user.zip(self.group_node()) {
            let id = self.host.user_id(user)?;
            let file = |node: &str| fs::metadata(self.host.path(node));
            if file(CONTAINER).is_ok_and(|file| file.mode() & CONTAINER_MODE != CONTAINER_MODE) {
                actions.push(Action::ShareContainer);
            }
            if !file(&node).is_ok_and(|file| file.uid() == id) {
                actions.push(Action::Give { node, user: user.to_owned(), id });
            }
        }
        Ok(actions)
    }

    /// The steps that give the card back to the kernel's own driver, and end any persistent
    /// binding. There are none if both are so already.
    ///
    /// # Errors
    /// [`Error::Setup`] if a process has the card open, as the kernel's unbind would wait for that
    /// process for ever.
    pub fn steps_to_unbind(&self) -> Result<Vec<Step>> {
        let mut actions = Vec::new();
        if self.attribute("driver_override").as_deref() == Some(VFIO_PCI) {
            actions.push(Action::Release);
        }
        if self.is_bound() {
            self.check_use().map(Finding::into_result).transpose()?;
            actions.extend(self.detachment());
        }
        // ib_mthca does not take a card in flash-recovery mode.
        if self.model.is_ok() && (self.is_bound() || self.driver().is_none()) {
            actions.push(Action::AttachToKernel);
        }
        Ok(self.steps(self.host.removal_of_files(self.address)?, actions))
    }

    /// The files come first, because changing them can be undone and detaching a driver cannot.
    fn steps(&self, files: Option<Rewrite>, actions: Vec<Action>) -> Vec<Step> {
        let on_card = actions.into_iter().map(|action| Change::Card(self.clone(), action));
        let changes = files.clone().map(Change::Files).into_iter().chain(on_card);
        changes.map(|change| Step { change, files: files.clone() }).collect()
    }

    fn detachment(&self) -> Option<Action> {
        Some(Action::Detach { driver: self.driver()?, interfaces: self.interfaces() })
    }

    fn set_override(&self, driver: &str) -> io::Result<()> {
        write_line(&self.path().join("driver_override"), driver)
    }

    fn probe(&self) -> io::Result<()> {
        write_line(&self.host.path("sys/bus/pci/drivers_probe"), &self.address.to_string())
    }

    /// Asks the kernel to probe the card. If vfio-pci refuses it, the card is offered to its old
    /// driver again.
    fn attach_to_vfio(&self) -> io::Result<()> {
        let probed = self.probe();
        if self.is_bound() {
            return Ok(());
        }
        self.set_override("").and_then(|()| self.probe()).and(probed)?;
        Err(io::Error::other("vfio-pci refused it, so it has been offered to its own driver again"))
    }

    fn attach_to_kernel(&self) -> io::Result<()> {
        if !self.host.has_driver(KERNEL_DRIVER)
            && let Err(error) = self.host.load(KERNEL_DRIVER)
        {
            // Many kernels are built without ib_mthca, so this is no failure.
            log!(WARN, %error, "cannot load {KERNEL_DRIVER}");
        }
        self.probe()
    }
}

impl Host {
    /// The steps of [`Card::steps_to_unbind`] for the card at `address`. If that card has gone, they
    /// only end its persistent binding, and touch no device that has taken its place.
    ///
    /// # Errors
    /// Those of `Card::steps_to_unbind`, or those of [`card`](Self::card) if the address has neither
    /// a card nor a persistent binding.
    pub fn steps_to_unbind(&self, address: PciAddress) -> Result<Vec<Step>> {
        match self.card(address) {
            Err(gone @ (Error::NoSuchDevice { .. } | Error::NotInfiniHost { .. })) => {
                let files = self.removal_of_files(address)?.ok_or(gone)?;
                Ok(vec![Step { change: Change::Files(files.clone()), files: Some(files) }])
            }
            card => card?.steps_to_unbind(),
        }
    }

    pub(super) fn user_id(&self, user: &str) -> Result<u32> {
        let accounts = self.read("etc/passwd").unwrap_or_default();
        let account = accounts.lines().find(|line| line.split(':').next() == Some(user));
        let id = account.and_then(|line| line.split(':').nth(2)).unwrap_or(user);
        let id = id.parse().ok().or_else(|| self.directory_user_id(user));
        // A user ID of all ones would tell `chown` to change nothing.
        id.filter(|&id| id != u32::MAX).ok_or_else(|| Error::NoSuchUser(user.into()))
    }

    /// Looks up an account that LDAP or another name service keeps. The program `id` can ask those
    /// services even if this one is linked statically and cannot.
    fn directory_user_id(&self, user: &str) -> Option<u32> {
        // Some versions of `id` take an empty name for the caller's.
        let name = Some(user).filter(|name| !name.is_empty())?;
        let answer =
            Command::new(self.path("usr/bin/id")).args(["-u", "--", name]).output().ok()?;
        str::from_utf8(&answer.stdout).ok()?.trim().parse().ok()
    }

    /// Loads a module with the modprobe that the kernel itself would run.
    fn load(&self, module: &str) -> io::Result<()> {
        let named = self.read("proc/sys/kernel/modprobe").filter(|path| !path.is_empty());
        let program = self.path(named.as_deref().unwrap_or("sbin/modprobe"));
        let output = Command::new(&program).arg(module).output().map_err(|cause| {
            io::Error::new(cause.kind(), format!("{}: {cause}", program.display()))
        })?;
        if output.status.success() {
            return Ok(());
        }
        Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()))
    }
}

impl Step {
    /// Makes the change, which needs root. Apply steps in order, and stop at the first that fails.
    /// A step that fails puts the files of a persistent binding back as they were before the first.
    ///
    /// # Errors
    /// [`Error::Setup`], with the step and the kernel's answer.
    pub fn apply(&self) -> Result<()> {
        let outcome = match &self.change {
            Change::Files(files) => files.apply(),
            Change::Card(card, action) => action.apply(card),
        };
        outcome.map_err(|cause| {
            let is_root = rustix::process::geteuid().is_root();
            let remedy = match (&self.change, cause.kind()) {
                (Change::Card(..), ErrorKind::ReadOnlyFilesystem) => "run it outside the container",
                _ if !is_root => "run it with sudo",
                (Change::Files(_), _) => "see that the file can be written, and run it again",
                _ => "see the kernel's reason in dmesg",
            };
            let undone = match self.files.as_ref().map(Rewrite::undo) {
                None => String::new(),
                Some(Ok(())) => "; the files in /etc are as they were".into(),
                Some(Err(cause)) => format!("; nor can it restore {cause}"),
            };
            Subject::Driver.failed(format!("cannot {self}: {cause}{undone}"), remedy).into_error()
        })
    }
}

impl Action {
    fn apply(&self, card: &Card) -> io::Result<()> {
        let host = &card.host;
        match self {
            // Loading vfio-pci has already brought in a module for the container. On some kernels
            // that is iommufd, and the type-1 module does not exist.
            Action::Load(TYPE1) if host.container_module().is_some() => Ok(()),
            Action::Load(module) => host.load(module),
            Action::Reserve => card.set_override(VFIO_PCI),
            Action::Release => card.set_override(""),
            Action::Detach { .. } => {
                write_line(&card.path().join("driver/unbind"), &card.address.to_string())
            }
            Action::AttachToVfio => card.attach_to_vfio(),
            Action::AttachToKernel => card.attach_to_kernel(),
            Action::ShareContainer => {
                fs::set_permissions(host.path(CONTAINER), Permissions::from_mode(CONTAINER_MODE))
            }
            Action::Give { node, id, .. } => chown(host.path(node), Some(*id), None),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (card, action) = match &self.change {
            Change::Files(files) => return files.fmt(f),
            Change::Card(card, action) => (card.address, action),
        };
        match action {
            Action::Load(module) => write!(f, "load the module {module}"),
            Action::Reserve => write!(f, "reserve {card} for {VFIO_PCI}"),
            Action::Release => write!(f, "end the reservation of {card} for {VFIO_PCI}"),
            Action::Detach { driver, interfaces } if interfaces.is_empty() => {
                write!(f, "detach {card} from {driver}")
            }
            Action::Detach { driver, interfaces } => {
                write!(f, "detach {card} from {driver}, which removes {}", interfaces.join(", "))
            }
            Action::AttachToVfio => write!(f, "attach {card} to {VFIO_PCI}"),
            Action::AttachToKernel => write!(f, "load {KERNEL_DRIVER} and offer it {card}"),
            Action::ShareContainer => write!(f, "let every user open {CONTAINER}"),
            Action::Give { node, user, .. } => write!(f, "give {node} to {user}"),
        }
    }
}

/// Writes a line to a sysfs attribute, which must get it in a single `write`.
fn write_line(file: &Path, text: &str) -> io::Result<()> {
    File::options().write(true).truncate(true).open(file)?.write_all(format!("{text}\n").as_bytes())
}
