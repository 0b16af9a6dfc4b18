//! The settings with which Open MPI 4 sends through the library, by its `openib` transport.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::Result;

const FOR_EVERY_CARD: [(&str, &str); 3] = [
    // Of Open MPI's messaging layers, only ob1 sends through `openib`.
    ("OMPI_MCA_pml", "ob1"),
    // Debian turns `openib` off, and ranks on one machine would prefer shared memory to it.
    ("OMPI_MCA_btl", "self,openib"),
    // Otherwise `openib` leaves InfiniBand ports to UCX.
    ("OMPI_MCA_btl_openib_allow_ib", "1"),
];

const FOR_SIMULATED_CARDS: [(&str, &str); 3] = [
    // The ranks stand for separate machines, so there may be more of them than cores.
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    // A simulated card works on threads of its rank's process. These two settings keep a rank that
    // polls from starving those threads.
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
];

/// Gives `command` each setting that the user has not made. `folder` must outlast the program.
pub fn set_defaults(command: &mut Command, folder: &str, is_simulated: bool) -> Result<()> {
    // Open MPI asks for no devices unless sysfs has this directory, which only the kernel's own
    // InfiniBand drivers make. It may be empty.
    let sysfs = format!("{folder}/sys");
    fs::create_dir_all(Path::new(&sysfs).join("class/infiniband"))
        .map_err(|error| format!("cannot make a directory in {folder}: {error}"))?;

    let mut settings = vec![("SYSFS_PATH", &*sysfs)];
    settings.extend(FOR_EVERY_CARD);
    if is_simulated {
        settings.extend(FOR_SIMULATED_CARDS);
    }
    command.envs(settings.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    Ok(())
}
