//! Writes the manual pages and shell completions that `packaging/install` installs.

use std::path::Path;
use std::{fs, io};

use clap::Command;
use clap_complete::Shell;

use crate::Result;

/// The environment variable that names the `share` directory to write into. A hidden subcommand
/// would not do, as the completions would offer it.
pub const VARIABLE: &str = "MTHCA_WRITE_MANUALS";

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/mthca"),
    (Shell::Zsh, "zsh/site-functions/_mthca"),
    (Shell::Fish, "fish/vendor_completions.d/mthca.fish"),
];

pub fn write(mut command: Command, share: &Path) -> Result<()> {
    let mut write_all = || -> io::Result<()> {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(command.clone(), pages)?;
        for (shell, file) in COMPLETIONS {
            let (file, mut script) = (share.join(file), Vec::new());
            clap_complete::generate(shell, &mut command, "mthca", &mut script);
            fs::create_dir_all(file.parent().unwrap_or(share))?;
            fs::write(file, script)?;
        }
        Ok(())
    };
    write_all()
        .map_err(|error| format!("cannot write the manuals in {}: {error}", share.display()).into())
}
