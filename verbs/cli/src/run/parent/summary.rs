//! What is said of a run once it is over.

use xroce::LossSigns;
use xroce_console::plain;

use super::calls::{Device, Run};
use crate::tool::{cells, count, table};

const NO_DEVICE: &str = "no process of the run opened an xroce device";

/// The lines of `--summary`.
pub fn render(run: &Run) -> String {
    if run.devices.is_empty() {
        return format!("xroce: {NO_DEVICE}\n");
    }
    let head = cells(["PROCESS", "DEVICE", "INTERFACE", "SENT", "RECEIVED", "CM MESSAGES"]);
    let carried = table([head].into_iter().chain(run.devices.iter().map(Device::cells)));
    let remarks_on = |device: &Device| {
        let who = format!("{} on {}", device.process.name(), device.identity.name);
        device.remarks().into_iter().map(move |remark| format!("{}: {}", who.escape_debug(), plain(&remark)))
    };
    let mut remarks: Vec<_> = run.devices.iter().flat_map(remarks_on).collect();
    if remarks.is_empty() {
        remarks.push("nothing was lost, dropped or refused".to_owned());
    }
    carried.lines().map(str::to_owned).chain(remarks).map(|line| format!("xroce: {line}\n")).collect()
}

/// Why `--require-traffic` fails the run, if it does.
pub fn idleness(run: &Run) -> Option<String> {
    let cause = match &run.devices[..] {
        devices if devices.iter().any(Device::has_moved_data) => return None,
        [] => format!("{NO_DEVICE}; tell the program to use RDMA, and see that it keeps LD_PRELOAD"),
        devices if devices.iter().any(|device| device.of_program("sent_packets") != 0) => {
            "nothing that was sent was answered or accepted; see `xroce doctor IFACE PEER`".to_owned()
        }
        _ => "no queue pair of the run sent or received a packet; see the program's log for the reason"
            .to_owned(),
    };
    Some(format!("--require-traffic: {cause}"))
}

/// Why a process has failed the run, if one has.
pub fn failure(run: &Run) -> Option<String> {
    let (process, reason) = run.first_failure.as_ref()?;
    let others = if run.failures > 1 { format!(" (and {} more)", run.failures - 1) } else { String::new() };
    let sentence = plain(&reason.replace('\n', " "));
    Some(format!("the run has failed in {}: {sentence}{others}", process.name().escape_debug()))
}

impl Device {
    fn count(&self, name: &str) -> u64 {
        count(&self.total.counters, name)
    }

    /// Without the connection manager's part.
    fn of_program(&self, name: &str) -> u64 {
        self.count(name).saturating_sub(count(&self.reading.management, name))
    }

    /// Nothing answers UC or UD, so sending counts unless it had to be repeated or was refused.
    fn has_moved_data(&self) -> bool {
        let sum = |names: &[&str]| names.iter().map(|name| self.count(name)).fold(0, u64::saturating_add);
        let refusals = sum(&["sent_naks", "received_naks", "sent_rnr_naks", "received_rnr_naks"]);
        let was_in_vain = refusals != 0 || sum(&["timeouts", "retransmitted_packets"]) != 0;
        self.of_program("received_packets") > refusals || self.of_program("sent_packets") != 0 && !was_in_vain
    }

    fn cells(&self) -> Vec<String> {
        let carried = |way| {
            let [bytes, packets] = ["bytes", "packets"].map(|unit| self.of_program(&format!("{way}_{unit}")));
            format!("{} in {packets} packets", size(bytes))
        };
        let [sent, received] =
            ["sent_packets", "received_packets"].map(|it| count(&self.reading.management, it));
        let (process, managed) = (self.process.name(), format!("{sent} out, {received} in"));
        let (name, interface) = (&self.identity.name, &self.identity.interface);
        cells([&process, name, interface, &carried("sent"), &carried("received"), &managed])
    }

    fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        let (signs, resent) = (LossSigns::new(|name| self.count(name)), self.count("retransmitted_packets"));
        if resent != 0 || signs != (LossSigns { packets: signs.packets, ..LossSigns::default() }) {
            remarks.push(format!("about {:.3}% of packets lost; {resent} resent, {signs}", signs.percent()));
        }
        let drops = self.total.drops.iter().filter(|&(_, &frames)| frames != 0);
        let drops: Vec<_> = drops.map(|(reason, frames)| format!("{frames} {reason}")).collect();
        if !drops.is_empty() {
            remarks.push(format!("dropped {}", drops.join(", ")));
        }
        let failures = &self.reading.failures;
        remarks.extend(failures.first.iter().cloned());
        if let untold @ 1.. = failures.count.saturating_sub(failures.first.len() as u64) {
            remarks.push(format!("{untold} more failures"));
        }
        if self.running {
            remarks.push("is still running, and is not counted from here on".to_owned());
        } else if !self.reading.complete {
            remarks
                .push("was killed, crashed or called exec, so its last moments are not counted".to_owned());
        }
        remarks
    }
}

fn size(bytes: u64) -> String {
    match bytes.checked_ilog2().unwrap_or(0) / 10 {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1024_f64.powi(power as i32))
        }
    }
}
