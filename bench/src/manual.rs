//! `xroce-bench manual`: man pages and shell completions, made from the definitions that parse the command line.

use std::path::PathBuf;
use std::{fs, io};

use clap_complete::Shell;

use crate::error::{Error, Result};

/// Write the man pages, and completions for bash, fish and zsh
#[derive(clap::Args)]
pub struct Options {
    /// Where the files go
    folder: PathBuf,
}

pub fn write(Options { folder }: &Options, command: fn() -> clap::Command) -> Result<()> {
    let write = || -> io::Result<()> {
        fs::create_dir_all(folder)?;
        clap_mangen::generate_to(command(), folder)?;
        for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
            clap_complete::generate_to(shell, &mut command(), "xroce-bench", folder)?;
        }
        // For a name with a hyphen, clap_complete 4.6 sets one label and tests for another.
        let bash = folder.join("xroce-bench.bash");
        fs::write(&bash, fs::read_to_string(&bash)?.replace("xroce__subcmd__bench", "xroce__bench"))
    };
    write().map_err(|error| Error::new(format!("cannot write in {folder:?}: {error}; name another folder")))
}
