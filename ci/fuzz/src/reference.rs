//! Frames as the specification describes them, in plain offsets and with none of the code under test.

/// Where the parts of a RoCE frame lie, by its own account.
pub struct Outline {
    /// The IP header or GRH.
    pub network: usize,
    pub bth: usize,
    /// Just past the ICRC.
    pub end: usize,
    /// Where its length is, and how much that leaves out.
    length: (usize, usize),
    /// The bits that the ICRC takes as ones, from `network` on.
    variant: &'static [(usize, u8)],
}

fn word(frame: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?).into())
}

impl Outline {
    pub fn of(frame: &[u8]) -> Option<Self> {
        let network = if word(frame, 12)? == 0x8100 { 18 } else { 14 };
        let (header_bytes, (at, uncounted), variant): (_, _, &[_]) = match word(frame, network - 2)? {
            0x0800 => (28, (2, 0), &[(1, !0), (8, !0), (10, !0), (11, !0), (26, !0), (27, !0), (32, !0)]),
            0x86dd => {
                (48, (4, 40), &[(0, 15), (1, !0), (2, !0), (3, !0), (7, !0), (46, !0), (47, !0), (52, !0)])
            }
            0x8915 => (40, (4, 40), &[(0, 15), (1, !0), (2, !0), (3, !0), (7, !0), (44, !0)]),
            _ => return None,
        };
        let end = network + uncounted + word(frame, network + at)?;
        Some(Self { network, bth: network + header_bytes, end, length: (network + at, uncounted), variant })
    }

    /// The right ICRC, if the frame holds what it says and that has room for a BTH and an ICRC.
    pub fn icrc(&self, frame: &[u8]) -> Option<[u8; 4]> {
        let covered = frame.get(..self.end).filter(|_| self.end >= self.bth + 16)?;
        let mut masked = [&[0xff; 8], &covered[self.network..self.end - 4]].concat();
        self.variant.iter().for_each(|&(at, bits)| masked[8 + at] |= bits);
        Some(crc32fast::hash(&masked).to_le_bytes())
    }
}

/// Makes a frame's stated length its real one.
pub fn mend_length(frame: &mut [u8]) {
    if let Some(Outline { network, length: (at, uncounted), .. }) = Outline::of(frame) {
        let length = frame.len().saturating_sub(network + uncounted) as u16;
        frame[at..at + 2].copy_from_slice(&length.to_be_bytes());
    }
}

/// Makes the ICRC right, which no fuzzer would by chance.
pub fn mend_icrc(frame: &mut [u8]) {
    if let Some((end, icrc)) = Outline::of(frame).and_then(|it| Some((it.end, it.icrc(frame)?))) {
        frame[end - 4..end].copy_from_slice(&icrc);
    }
}

/// The size of the headers that follow the BTH (IBA 9.2.1), for the opcodes that xroce knows.
pub fn extension_bytes(opcode: u8) -> usize {
    match opcode {
        0x03 | 0x05 | 0x09 | 0x23 | 0x25 | 0x29 | 0x16 | 0x17 | 0x0d | 0x0f..=0x11 => 4,
        0x64 => 8,
        0x12 | 0x65 => 12,
        0x06 | 0x0a | 0x0c | 0x1d | 0x26 | 0x2a | 0x81 => 16,
        0x0b | 0x2b | 0x1c => 20,
        0x13 | 0x14 => 28,
        // XRC has RC's headers, with an XRCETH in front of a request's.
        0xad..=0xb2 => extension_bytes(opcode - 0xa0),
        0xa0..=0xac | 0xb3 | 0xb4 | 0xb6 | 0xb7 | 0xbc | 0xbd => 4 + extension_bytes(opcode - 0xa0),
        _ => 0,
    }
}
