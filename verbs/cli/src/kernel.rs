//! What a kernel's version says, for the tools that may not open a socket to find out.

/// The first kernel whose AF_XDP takes frames of several buffers, as RoCE MTU 4096 needs.
pub const MULTI_BUFFER: [u32; 2] = [6, 6];

/// The first two numbers of a release such as `6.1.0-18-amd64`.
pub fn version(release: &str) -> [u32; 2] {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    [(); 2].map(|()| numbers.next().and_then(|number| number.parse().ok()).unwrap_or(0))
}

pub fn has_multi_buffer() -> bool {
    version(&rustix::system::uname().release().to_string_lossy()) >= MULTI_BUFFER
}
