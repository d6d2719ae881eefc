//! A few seconds of the soak, with each disturbance once on each backend.
//!
//! The soak itself fails unless every service has moved something on every route.

use std::process::Command;

use xroce_lab::{LIMIT, Process, exclusive, require};

#[test]
fn traffic_stays_right_through_loss_flaps_and_kills() {
    require!("nft");
    let _processors = exclusive();
    let mut soak = Command::new(env!("CARGO_BIN_EXE_xroce-soak"));
    let output = Process::spawn(soak.args(["0.03", "--seed", "1"])).succeed(2 * LIMIT);
    assert!(output.stdout.contains("\npassed"), "{output}");
}
