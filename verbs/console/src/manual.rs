//! The `manual` subcommand: man pages and shell completions, made from the definitions that parse the command line.

use std::path::PathBuf;
use std::{fs, io};

use clap::Command;
use clap_complete::Shell;

/// Write the man pages, and completions for bash, fish and zsh
#[derive(clap::Args)]
pub struct Manual {
    /// Where the files go
    folder: PathBuf,
}

impl Manual {
    /// Writes the files for `command` and all its subcommands. An error is a line with cause and remedy.
    pub fn write(&self, command: Command) -> Result<(), String> {
        self.generate(command)
            .map_err(|error| format!("cannot write in {:?}: {error}; name another folder", self.folder))
    }

    fn generate(&self, mut command: Command) -> io::Result<()> {
        let name = command.get_name().to_owned();
        fs::create_dir_all(&self.folder)?;
        clap_mangen::generate_to(command.clone(), &self.folder)?;
        for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
            clap_complete::generate_to(shell, &mut command, &name, &self.folder)?;
        }
        // For a name with a hyphen, clap_complete 4.6 sets one label and tests for another.
        let [wrong, right] = ["__subcmd__", "__"].map(|joint| name.replace('-', joint));
        let bash = self.folder.join(format!("{name}.bash"));
        fs::write(&bash, fs::read_to_string(&bash)?.replace(&wrong, &right))
    }
}
