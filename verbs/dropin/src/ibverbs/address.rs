//! Address vectors and handles.

use xroce::{Address, AddressHandle, Device, GRH_BYTES, Gid};
use xroce_datapath::queue::SL_UDP_OVER_IPV4;

use super::context::Context;
use super::domain::Pd;
use super::object::{Doomed, Object};
use super::query::check_port;
use super::rates;
use crate::abi::sys::*;
use crate::abi::{Code, Errno, MinusOne, Pointee, Result};

pub(crate) type Ah = Object<ibv_ah, AddressHandle>;

/// An `ibv_grh` as bytes, since it lies at the start of a receive buffer, which may have any alignment.
type Grh = [u8; GRH_BYTES];

impl Pointee for Grh {
    type C = ibv_grh;
}

pub(crate) fn gid(gid: &ibv_gid) -> Gid {
    // SAFETY: both views of the union are the same sixteen bytes.
    Gid::new(unsafe { gid.raw })
}

pub(crate) fn from_vector(vector: &ibv_ah_attr) -> Result<Address> {
    if vector.is_global == 0 {
        return Err(Errno::INVALID.because(
            "RoCE needs a GRH: set ah_attr.is_global, and the peer's GID in ah_attr.grh.dgid \
             (the pingpong programs do with `-g 0`)",
        ));
    }
    check_port(vector.port_num)?;
    let mut address = Address::new(gid(&vector.grh.dgid));
    address.source_index = Some(vector.grh.sgid_index.into());
    address.traffic_class = vector.grh.traffic_class;
    address.flow_label = vector.grh.flow_label;
    address.service_level = vector.sl;
    address.static_rate_mbps = rates::mbps_of(vector.static_rate);
    Ok(address)
}

/// C has no way to leave the source open, so an address without one gets the first that could serve.
pub(crate) fn to_vector(device: &Device, address: &Address) -> ibv_ah_attr {
    let same_family = |gid: Gid| gid.ip().is_ipv4() == address.destination.ip().is_ipv4();
    let first_suitable =
        || device.gids().iter().find(|entry| same_family(entry.gid)).map(|entry| entry.index);
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: address.destination.octets() },
        flow_label: address.flow_label,
        sgid_index: address.source_index.or_else(first_suitable).unwrap_or(0) as u8,
        // On the wire it is the route's.
        hop_limit: u8::MAX,
        traffic_class: address.traffic_class,
    };
    ibv_ah_attr {
        grh,
        sl: address.service_level,
        static_rate: rates::code_of(address.static_rate_mbps),
        is_global: 1,
        port_num: 1,
        ..Default::default()
    }
}

fn reply_address(device: &Device, port: u8, completion: &ibv_wc, grh: &Grh) -> Result<Address> {
    check_port(port)?;
    if completion.wc_flags & IBV_WC_GRH == 0 {
        return Err(
            Errno::INVALID.because("the completion has no GRH to answer; pass that of a received datagram")
        );
    }
    let mut address = device.reply_address(grh)?;
    address.service_level = if completion.sl == SL_UDP_OVER_IPV4 { 0 } else { completion.sl };
    Ok(address)
}

fn create(pd: &Pd, address: &Address) -> Result<*mut ibv_ah> {
    pd.context.create(|tag| {
        let c = ibv_ah { context: pd.context.as_c(), pd: pd.as_c(), handle: tag as u32 };
        Ok((c, pd.create_address_handle(address)?))
    })
}

export! {
    "IBVERBS_1.1":

    fn ibv_create_ah(pd: &Pd, vector: &ibv_ah_attr) -> *mut ibv_ah {
        create(pd, &from_vector(vector)?)
    }

    fn ibv_create_ah_from_wc(pd: &Pd, completion: &ibv_wc, grh: &Grh, port: u8) -> *mut ibv_ah {
        create(pd, &reply_address(pd.device(), port, completion, grh)?)
    }

    fn ibv_init_ah_from_wc(
        context: &Context,
        port: u8,
        completion: &ibv_wc,
        grh: &Grh,
        target: &mut ibv_ah_attr,
    ) -> MinusOne {
        *target = match completion.wc_flags & IBV_WC_GRH {
            0 => ibv_ah_attr { sl: completion.sl, port_num: port, ..Default::default() },
            _ => to_vector(&context.device, &reply_address(&context.device, port, completion, grh)?),
        };
        Ok(())
    }

    fn ibv_destroy_ah(ah: Doomed<Ah>) -> Code {
        ah.destroy(|_| false)
    }
}
