//! The interface that a command is about, named with `-d` or as its first argument.

#[derive(clap::Args)]
pub struct InterfaceName {
    /// The network interface
    #[arg(value_name = "IFACE", conflicts_with = "flagged")]
    alone: Option<String>,

    /// The same, as a flag
    #[arg(short = 'd', short_alias = 'i', long = "device", value_name = "IFACE")]
    flagged: Option<String>,
}

impl InterfaceName {
    pub fn get(&self) -> Option<&str> {
        self.flagged.as_deref().or(self.alone.as_deref())
    }
}
