//! What drivers need and lack, where they do not say so themselves.
//!
//! It was read in the sources of Linux 6.1, 6.12 and 7.3. igb, virtio_net and veth were also run.

/// The first two numbers of a kernel's release.
pub type Version = [u32; 2];

const ALWAYS: Version = [0, 0];
const NEVER: Version = [u32::MAX, 0];
/// The largest MTU whose frames fit a page beside XDP's headroom, and one whose frames fit 3 KiB.
const PAGE_MTU: u32 = 3498;
const INTEL_MTU: u32 = 3046;
const AGGREGATION: &[&str] = &["rx-lro", "rx-gro-hw"];

/// What native XDP asks of the channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelRule {
    /// Any counts will do.
    Any,
    /// They are combined.
    Combined,
    /// At most half are in use, with as many to receive as to transmit.
    Half,
}

/// How hardware RoCE, which takes UDP port 4791, is turned off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HardwareRoce {
    /// By devlink's `enable_roce`, and a reload.
    Reload,
    /// By unloading this module, or from this kernel on by `enable_roce` in the NIC's flash.
    Module(&'static str, Version),
    /// Nothing is known.
    Unknown,
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Driver {
    /// As `ethtool -i` gives it.
    pub name: &'static str,
    /// Why native XDP is no use, although the driver takes the program.
    pub needs_generic: Option<&'static str>,
    /// The largest MTU for native XDP, and the kernel that lifts that limit.
    pub native_mtu: Option<(u32, Version)>,
    /// A private flag that lifts it too, when it is off.
    pub native_mtu_flag: Option<&'static str>,
    /// The largest MTU for zero-copy in one buffer.
    pub zero_copy_mtu: u32,
    /// What native XDP asks of the channels.
    pub channels: ChannelRule,
    /// The features that native XDP needs off.
    pub features_off: &'static [&'static str],
    /// The first kernel in which it takes ntuple rules for a UDP port.
    pub port_rules: Version,
    /// Whether such a rule can name an RSS context.
    pub has_rss_contexts: bool,
    /// The first kernel from which on it gives a socket the NAPI id that busy polling needs.
    pub napi_id: Version,
    /// How its hardware RoCE is turned off.
    pub hardware_roce: HardwareRoce,
    /// Whether it hands on the kernel's own buffers, whose VLAN tags lie beside the frame whatever is set.
    pub hides_tags: bool,
}

const UNKNOWN: Driver = Driver {
    name: "",
    needs_generic: None,
    native_mtu: None,
    native_mtu_flag: None,
    zero_copy_mtu: INTEL_MTU,
    channels: ChannelRule::Any,
    features_off: &[],
    port_rules: ALWAYS,
    has_rss_contexts: false,
    napi_id: ALWAYS,
    hardware_roce: HardwareRoce::Unknown,
    hides_tags: false,
};
const VIRTUAL: Driver = Driver { port_rules: NEVER, napi_id: NEVER, hides_tags: true, ..UNKNOWN };

static DRIVERS: [Driver; 14] = [
    Driver {
        name: "mlx5_core",
        native_mtu: Some((PAGE_MTU, [6, 4])),
        native_mtu_flag: Some("rx_striding_rq"),
        zero_copy_mtu: PAGE_MTU,
        features_off: AGGREGATION,
        has_rss_contexts: true,
        hardware_roce: HardwareRoce::Reload,
        ..UNKNOWN
    },
    Driver {
        name: "bnxt_en",
        channels: ChannelRule::Combined,
        port_rules: [6, 8],
        napi_id: [7, 3],
        hardware_roce: HardwareRoce::Module("bnxt_re", [7, 3]),
        ..UNKNOWN
    },
    Driver {
        name: "ice",
        native_mtu: Some((INTEL_MTU, [6, 3])),
        hardware_roce: HardwareRoce::Module("irdma", NEVER),
        ..UNKNOWN
    },
    Driver { name: "i40e", native_mtu: Some((INTEL_MTU, [6, 4])), napi_id: NEVER, ..UNKNOWN },
    Driver { name: "igb", native_mtu: Some((INTEL_MTU, NEVER)), port_rules: NEVER, ..UNKNOWN },
    Driver {
        name: "ena",
        native_mtu: Some((PAGE_MTU, NEVER)),
        channels: ChannelRule::Half,
        port_rules: NEVER,
        napi_id: [7, 3],
        ..UNKNOWN
    },
    Driver {
        name: "gve",
        // About 2032 fits, by the kind of queue. This is safe for all, and gives the same RoCE MTU.
        native_mtu: Some((1500, NEVER)),
        zero_copy_mtu: 1500,
        channels: ChannelRule::Half,
        features_off: AGGREGATION,
        port_rules: [6, 11],
        ..UNKNOWN
    },
    Driver {
        name: "mana",
        native_mtu: Some((PAGE_MTU, NEVER)),
        port_rules: NEVER,
        napi_id: NEVER,
        ..UNKNOWN
    },
    Driver {
        name: "hv_netvsc",
        needs_generic: Some("netvsc hands a native program to its VF, whose frames reach no socket"),
        port_rules: NEVER,
        napi_id: NEVER,
        ..UNKNOWN
    },
    Driver { name: "ixgbevf", needs_generic: Some("ixgbevf cannot redirect"), port_rules: NEVER, ..UNKNOWN },
    Driver { name: "virtio_net", zero_copy_mtu: PAGE_MTU, port_rules: NEVER, ..UNKNOWN },
    Driver { name: "veth", ..VIRTUAL },
    Driver { name: "macvlan", ..VIRTUAL },
    Driver { name: "ipvlan", ..VIRTUAL },
];

impl Driver {
    /// The row for a driver, or one that assumes the usual.
    pub fn named(name: Option<&str>) -> &'static Self {
        DRIVERS.iter().find(|driver| Some(driver.name) == name).unwrap_or(&UNKNOWN)
    }
}
