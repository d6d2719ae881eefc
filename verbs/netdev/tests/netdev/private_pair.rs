use std::net::UdpSocket;
use std::thread;

use xroce_lab::{LIMIT, Namespace, require};
use xroce_netdev::veth::{ADDRESSES, INTERFACE, private_pair};
use xroce_netdev::{Interface, NetdevError};

use crate::{assert_says, unprivileged};

#[test]
fn the_pair_carries_traffic_at_once() {
    require!("ethtool");
    let [near, far] = private_pair(4200, 3).unwrap().map(|namespace| {
        let inside = move || {
            namespace.enter().unwrap();
            let channels = std::process::Command::new("ethtool").args(["-l", INTERFACE]).output().unwrap();
            let channels = String::from_utf8(channels.stdout).unwrap();
            assert!(channels.split("Current").nth(1).unwrap().contains("RX:\t\t3"), "{channels}");
            assert!(Interface::open("lo").unwrap().state().up);
            (Interface::open(INTERFACE).unwrap().state(), UdpSocket::bind("0.0.0.0:7000").unwrap())
        };
        thread::spawn(inside).join().unwrap()
    });
    for ((state, _), address) in [&near, &far].into_iter().zip(ADDRESSES) {
        assert_eq!((state.up, state.mtu, state.addresses[0].ip), (true, 4200, address.into()));
    }
    near.1.send_to(&[1; 4000], (ADDRESSES[1], 7000)).unwrap();
    far.1.set_read_timeout(Some(LIMIT)).unwrap();
    assert_eq!(far.1.recv(&mut [0; 4200]).unwrap(), 4000);
}

#[test]
fn missing_privileges_are_told_from_other_failures() {
    assert_says(private_pair(20, 1), "use an MTU of 68 to 65535");
    require!();
    let result = unprivileged(&Namespace::new("unprivileged"), || private_pair(1500, 1));
    assert!(matches!(result, Err(NetdevError::NotPermitted { .. })), "{result:?}");
}
