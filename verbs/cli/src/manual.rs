//! `xroce manual`: man pages and shell completions, made from the definitions that parse the command line.

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, io};

use clap_complete::Shell;

use crate::tool::{Error, Result};

/// Write the man pages, and completions for bash, fish and zsh
#[derive(clap::Args)]
pub struct Arguments {
    /// Where the files go
    folder: PathBuf,
}

pub fn execute(Arguments { folder }: &Arguments, mut command: clap::Command) -> Result<ExitCode> {
    let mut write = || -> io::Result<()> {
        fs::create_dir_all(folder)?;
        clap_mangen::generate_to(command.clone(), folder)?;
        for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
            clap_complete::generate_to(shell, &mut command, "xroce", folder)?;
        }
        Ok(())
    };
    write()
        .map_err(|error| Error::Other(format!("cannot write in {folder:?}: {error}; name another folder")))?;
    Ok(ExitCode::SUCCESS)
}
