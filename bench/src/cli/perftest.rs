//! perftest's other flags. Each is accepted because it could change nothing here, or refused with its reason.

use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::error::{Error, Result};

enum Fate {
    Ignored,
    /// It may only have this value.
    Fixed(&'static str, &'static str),
    Refused(&'static str),
}

use Fate::{Fixed, Ignored, Refused};

/// A flag is its name, then `=` if it takes a value, and a slash before any letter of its own.
const FLAGS: &[(&str, Fate)] = &[
    // The clock does not depend on the processor's frequency, and finding the peak costs nothing.
    ("CPU-freq/F noPeak/N", Ignored),
    // There is no PCIe bus, interrupt or doorbell for receives, and one way to post and to poll.
    ("disable_pcie_relaxed vector=/X recv_post_list= inline_recv= use_old_post_send no_lock", Ignored),
    ("disable_dynamic_polling disable_numa no_enhanced_reorder wait_destroy=", Ignored),
    // The server's address decides the family.
    ("ipv6 ipv6-addr", Ignored),
    ("ib-port=/i", Fixed("1", "a device has one port; name another interface with -d")),
    ("pkey_index=", Fixed("0", "RoCE has one partition; leave it out")),
    ("force-link=", Fixed("Ethernet", "RoCE runs on Ethernet; leave it out")),
    ("dlid=", Refused("RoCE has no LIDs; leave it out")),
    ("dualport/O report-per-port", Refused("a device has one port; run a test on each interface")),
    ("hop_limit=/L", Refused("packets take the route's; set it with `ip route change ... hoplimit`")),
    ("source_ip=/j bind_source_ip=", Refused("the GID is the source; choose it with -x")),
    ("burst_size= typical_pkt_size=", Refused("the rate is kept evenly, with no bursts; leave it out")),
    ("report-cycles/C report-unsorted/U", Refused("only a histogram of times is kept; -H prints it")),
    ("report-counters=/W", Refused("--json has every counter; use that")),
    ("dont_xchg_versions", Refused("the ends need the versions to know each other; leave it out on both")),
    ("numa_node=", Refused("memory lies near the cores that run; choose those with --cpus")),
    (
        "use_hugepages",
        Refused("the C library allocates the buffers; set GLIBC_TUNABLES=glibc.malloc.hugetlb=2 instead"),
    ),
    (
        "mcg/g MGID=/M odp mmap= mmap-offset= payload_file_path= latency_gap= write_with_imm send_with_imm cqe_poll= \
         data_validation_debug",
        Refused("this benchmark does not have it; run perftest itself under `xroce run`"),
    ),
    (
        "use_cuda= use_cuda_bus_id= use_cuda_dmabuf use_cuda_pcie_mapping use_data_direct cuda_mem_type= use_musa= \
         use_musa_bus_id= use_musa_dmabuf use_musa_pcie_mapping use_rocm= use_rocm_dmabuf use_neuron= use_neuron_dmabuf \
         use_hl= use_mlu= use_mlu_dmabuf use_opencl= opencl_platform_id= use_ib_dm_dmabuf= gpu_touch=",
        Refused("xroce reaches only host memory; leave it out"),
    ),
    (
        "use-null-mr aes_xts encrypt_on_tx sig_before aes_block_size= kek_path= credentials_path= data_enc_keys_number= \
         data_enc_key_app_path= log_dci_streams= log_active_dci_streams= use_ooo unsolicited_write connectionless \
         tph_mem= cpu_id= ph= sig_offload",
        Refused("only a vendor's own adapters have that; leave it out"),
    ),
    ("congest_type=", Refused("the congestion control is DCQCN; set it with --dcqcn")),
    (
        "source_mac=/B dest_mac=/E dest_ip=/J dest_port=/K source_port=/k ethertype=/Y client/P mac_fwd/v \
         use_rss/G remote_mac= local_mac= remote_ip= local_ip= remote_port= local_port= tcp raw_ipv6 promiscuous sniffer \
         raw_mcast flows= flows_burst= reply_every= vlan_en vlan_pcp=",
        Refused("that is for perftest's raw Ethernet tests, which are not RoCE; leave it out"),
    ),
];

/// Each flag's name, whether it takes a value, its letter, and its fate.
fn flags() -> impl Iterator<Item = (&'static str, bool, Option<char>, &'static Fate)> {
    FLAGS.iter().flat_map(|(words, fate)| {
        words.split_whitespace().map(move |word| {
            let (name, letter) = word.split_once('/').unwrap_or((word, ""));
            (name.trim_end_matches('='), name.ends_with('='), letter.chars().next(), fate)
        })
    })
}

/// Why the first of them that cannot be honoured is refused.
pub struct OtherOptions(Option<String>);

impl OtherOptions {
    pub fn check(self) -> Result<()> {
        self.0.map_or(Ok(()), |refusal| Err(Error::new(refusal)))
    }
}

impl clap::Args for OtherOptions {
    fn augment_args(command: Command) -> Command {
        command.args(flags().map(|(name, has_value, letter, _)| {
            let flag = Arg::new(name).long(name).short(letter).hide(true).action(ArgAction::Set);
            if has_value { flag } else { flag.num_args(0).default_missing_value("") }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for OtherOptions {
    fn from_arg_matches(matches: &ArgMatches) -> std::result::Result<Self, clap::Error> {
        Ok(Self(flags().find_map(|(name, _, letter, fate)| {
            let value = matches.get_one::<String>(name)?;
            let flag = letter.map_or(format!("--{name}"), |letter| format!("-{letter} (--{name})"));
            match fate {
                Fixed(only, reason) if !value.trim().eq_ignore_ascii_case(only) => {
                    Some(format!("{flag} cannot be {value:?}: {reason}"))
                }
                Refused(reason) => Some(format!("{flag} is not supported: {reason}")),
                Ignored | Fixed(..) => None,
            }
        })))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> std::result::Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
