//! The root of the closer, which `build.rs` compiles on its own, with nothing but the standard library.

mod closer;
#[allow(dead_code, reason = "it only reads the journal")]
mod layout;

fn main() -> std::io::Result<()> {
    closer::run()
}
