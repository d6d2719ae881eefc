use super::*;

/// The ICRC as the specification words it.
fn expected(framing: Framing, packet: &[u8]) -> [u8; 4] {
    let mut masked = packet.to_vec();
    let variant: &[usize] = match framing {
        Framing::Ipv4 => &[1, 8, 10, 11, 26, 27, 32],
        Framing::Ipv6 => &[1, 2, 3, 7, 46, 47, 52],
        Framing::Grh => &[1, 2, 3, 7, 44],
    };
    variant.iter().for_each(|&at| masked[at] = 0xff);
    masked[0] |= if framing == Framing::Ipv4 { 0 } else { 0x0f };
    crc32fast::hash(&[&[0xff; 8], &masked[..]].concat()).to_le_bytes()
}

fn cut(bytes: &[u8], at: usize) -> Frame<'_> {
    let (head, tail) = bytes.split_at(at);
    Frame { head, tail }
}

#[test]
fn every_level_sums_packets_of_every_length_alignment_and_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(4400).collect();
    Level::at_each(|| {
        for framing in [Framing::Ipv4, Framing::Ipv6, Framing::Grh] {
            let outer = framing.header_bytes();
            for bytes in (outer + 12..900).chain(4096..4240).step_by(4) {
                for at in (outer + 12..bytes.min(200)).chain([random.usize(outer + 12..=bytes), bytes]) {
                    let packet = &noise[random.usize(..64)..][..bytes];
                    let whole = Icrc::of(framing, cut(packet, at));
                    assert_eq!(whole.to_bytes(), expected(framing, packet), "{framing:?}, {at} of {bytes}");
                    let envelope = Icrc::of_envelope(framing, &packet[..outer]);
                    assert_eq!(envelope.add_transport(cut(&packet[outer..], at - outer)), whole);
                    let mut sealed = whole;
                    sealed.update(whole.to_bytes()[..].into());
                    assert!(sealed.checks_out() && !whole.checks_out());
                }
            }
        }
    });
}

#[test]
fn every_level_takes_in_any_bytes() {
    let mut random = fastrand::Rng::with_seed(2);
    let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(700).collect();
    Level::at_each(|| {
        for (start, length) in (0..32).flat_map(|start| (0..600).map(move |length| (start, length))) {
            let (bytes, mut icrc) = (&noise[start..][..length], Icrc(!0));
            icrc.update(cut(bytes, random.usize(..=length)));
            assert_eq!(icrc.to_bytes(), crc32fast::hash(bytes).to_le_bytes(), "{length} bytes at {start}");
        }
    });
}
