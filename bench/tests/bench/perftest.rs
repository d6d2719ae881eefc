//! Meeting a peer that is not xroce-bench. Whole runs against perftest need a second RoCE stack, and
//! are among the interoperation tests.

use std::io::{Read, Write};
use std::net::TcpStream;

use xroce_lab::{LIMIT, require};

use crate::support::{Network, PORT, assert_refused};

fn swap<const N: usize>(stream: &mut TcpStream, item: &[u8; N]) -> [u8; N] {
    stream.write_all(item).unwrap();
    // perftest takes each item with a single read.
    let mut answer = [0; N];
    assert_eq!(stream.read(&mut answer).unwrap(), N);
    answer
}

fn greet(network: &Network) -> TcpStream {
    let mut stream = network.client.run(|| TcpStream::connect((network.server.ipv4, PORT)).unwrap());
    stream.set_read_timeout(Some(LIMIT)).unwrap();
    assert!(swap(&mut stream, b"6.06\0\0\0\0\0\0\0\0\0\0\0\0").starts_with(b"6.06\0"));
    stream
}

#[test]
fn a_server_answers_what_ib_write_bw_says_and_prints_its_result() {
    require!();
    const RECORD: &[u8; 108] = b"0000:0001:000017:390910:00000953:0000563b782ad000:\
        00:00:00:00:00:00:00:00:00:00:ff:ff:c6:12:00:01:00000000:\0";
    let network = Network::new();
    let server = network.start_server("write-bw");
    let mut stream = greet(&network);
    swap(&mut stream, &4096_u32.to_be_bytes());
    swap(&mut stream, &64_u32.to_be_bytes());
    assert_eq!(&swap(&mut stream, b"3\0"), b"5\0");
    for _ in 0..4 {
        assert!(swap(&mut stream, RECORD).ends_with(b":ff:ff:c6:12:00:02:00000000:\0"));
    }
    for item in [0x10000, 15, 0x4035_ba5f_7488_95ae, 0x4033_3f85_e30d_56f6, 0x3f34_2ee1_e1e0_1468_u64] {
        swap(&mut stream, &item.to_be_bytes());
    }
    swap(&mut stream, RECORD);
    assert_eq!(&swap(&mut stream, b"done\0"), b"done\0");
    drop(stream);
    let table = server.succeed(LIMIT).stdout;
    let row = ["65536", "15", "21.73", "19.25", "0.000308"];
    assert!(table.lines().any(|line| line.split_whitespace().eq(row)), "{table}");
}

#[test]
fn verify_says_that_it_needs_xroce_bench_on_both_ends() {
    require!();
    let network = Network::new();
    let server = network.start_server("write-bw --verify");
    let _stream = greet(&network);
    assert_refused(&server.wait(LIMIT), &["--verify needs xroce-bench on both ends"]);
}
