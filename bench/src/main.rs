//! The `xroce-bench` command. All of it is in the library, where a fuzzer can reach it.

fn main() -> std::process::ExitCode {
    xroce_bench::main()
}
