//! Usage: driver SELF PEER. Sends the file SELF.in with sideway, and leaves what the peer sent in SELF.out.

use std::error::Error;
use std::net::Ipv6Addr;
use std::time::Duration;
use std::{env, fs, thread};

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{GenericCompletionQueue, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::Mtu;
use sideway::ibverbs::queue_pair::{
    PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetScatterGatherEntry, WorkRequestFlags,
};

/// Trades a line with the peer, through files.
fn trade(names: [&str; 2], topic: &str, line: &str) -> Result<String, Box<dyn Error>> {
    let [ours, theirs] = names.map(|name| format!("{name}.{topic}"));
    fs::write(ours, format!("{line}\n"))?;
    for _ in 0..2400 {
        if let Some(line) = fs::read_to_string(&theirs).unwrap_or_default().strip_suffix('\n') {
            return Ok(line.to_owned());
        }
        thread::sleep(Duration::from_millis(100));
    }
    Err("the peer did not come".into())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().collect();
    let names = [arguments[1].as_str(), arguments[2].as_str()];
    let mut memory = fs::read(format!("{}.in", names[0]))?;
    let size = memory.len();
    memory.resize(2 * size, 0);
    let start = memory.as_mut_ptr() as usize;

    let devices = DeviceList::new()?;
    let context = devices.iter().next().ok_or("there is no device")?.open()?;
    let pd = context.alloc_pd()?;
    // SAFETY: the memory outlives the region, and is left alone until both requests are complete.
    let region = unsafe { pd.reg_mr(start, 2 * size, AccessFlags::LocalWrite) }?;
    let cq = context.create_cq_builder().setup_cqe(2).build_ex()?;
    let handle = GenericCompletionQueue::from(cq.clone());
    let mut qp = pd.create_qp_builder().setup_send_cq(handle.clone()).setup_recv_cq(handle).build_ex()?;

    let mut init = QueuePairAttribute::new();
    init.setup_state(QueuePairState::Init).setup_pkey_index(0).setup_port(1);
    qp.modify(init.setup_access_flags(AccessFlags::LocalWrite))?;
    let mut receive = qp.start_post_recv();
    // SAFETY: that is the region's second half.
    unsafe { receive.construct_wr(0).setup_sge(region.lkey(), (start + size) as u64, size as u32) };
    receive.post()?;

    let gid = Ipv6Addr::from(context.query_gid(1, 0)?);
    let peer = trade(names, "address", &format!("{gid} {}", qp.qp_number()))?;
    let (gid, number) = peer.split_once(' ').ok_or("the peer's address is not one")?;
    let mut path = AddressHandleAttribute::new();
    path.setup_port(1).setup_grh_dest_gid(&gid.parse::<Ipv6Addr>()?.into()).setup_grh_hop_limit(1);
    let mut rtr = QueuePairAttribute::new();
    rtr.setup_state(QueuePairState::ReadyToReceive).setup_path_mtu(Mtu::Mtu4096).setup_address_vector(&path);
    rtr.setup_dest_qp_num(number.parse()?).setup_rq_psn(0).setup_max_dest_read_atomic(0);
    qp.modify(rtr.setup_min_rnr_timer(12))?;
    let mut rts = QueuePairAttribute::new();
    rts.setup_state(QueuePairState::ReadyToSend).setup_sq_psn(0).setup_timeout(16).setup_retry_cnt(7);
    qp.modify(rts.setup_rnr_retry(7).setup_max_read_atomic(0))?;
    trade(names, "ready", "")?;

    let mut send = qp.start_post_send();
    let request = send.construct_wr(1, WorkRequestFlags::Signaled).setup_send();
    // SAFETY: that is the region's first half.
    unsafe { request.setup_sge(region.lkey(), start as u64, size as u32) };
    send.post()?;
    let mut outstanding = 2;
    while outstanding > 0 {
        for completion in cq.start_poll().into_iter().flatten() {
            assert_eq!(completion.status(), WorkCompletionStatus::Success as u32);
            outstanding -= 1;
        }
    }
    trade(names, "over", "")?;
    Ok(fs::write(format!("{}.out", names[0]), &memory[size..])?)
}
