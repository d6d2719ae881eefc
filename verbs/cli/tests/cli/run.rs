//! `xroce run` itself: finding the library, the environment, and getting out of the program's way.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use xroce_lab::{INTERFACE, LIMIT, Process, Signal, Wire, require, veth_pair};

use crate::support::{XROCE, assert_explains, compile, finish, library};

fn run_script(xroce: impl AsRef<Path>, script: &str) -> Command {
    let mut command = Command::new(xroce.as_ref());
    command.args(["run", "-d", "lo", "--", "sh", "-c", script]);
    command
}

/// Prints the file that each name of the library leads to.
const SHOW_LINKS: &str =
    r#"cd "${LD_LIBRARY_PATH%%:*}" && realpath -e libibverbs.so libibverbs.so.1 librdmacm.so librdmacm.so.1"#;

fn four_times(library: &Path) -> String {
    format!("{}\n", library.canonicalize().unwrap().display()).repeat(4)
}

/// Copies by way of another process: a file that this one had open for writing could not be executed.
fn install(file: impl AsRef<Path>, root: &TempDir, place: &str) -> PathBuf {
    let target = root.path().join(place);
    finish(Command::new("install").arg("-D").arg(file.as_ref()).arg(&target)).succeeded();
    target
}

#[test]
fn the_exit_status_is_the_programs() {
    assert_eq!(finish(&mut run_script(XROCE, "exit 42")).status.code(), Some(42));
}

#[test]
fn the_process_and_its_signals_are_the_programs() {
    let mut process = Process::spawn(&mut run_script(XROCE, "echo pid $$; exec sleep 60"));
    assert_eq!(process.wait_for_line("pid", LIMIT), format!("pid {}", process.id()));
    process.signal(Signal::PIPE);
    assert_eq!(process.wait(LIMIT).status.signal(), Some(Signal::PIPE.as_raw()));
}

#[test]
fn a_missing_program_has_the_shells_status() {
    let output = finish(Command::new(XROCE).args(["run", "-d", "lo", "no-such-program"]));
    assert_eq!(output.status.code(), Some(127));
    assert_explains(&output, &["cannot run", "no-such-program"]);
}

#[test]
fn the_users_own_search_path_is_kept() {
    let output = finish(run_script(XROCE, "echo $LD_LIBRARY_PATH").env("LD_LIBRARY_PATH", "/opt/mine"));
    assert!(output.stdout.ends_with(":/opt/mine\n"), "{output}");
    let output = finish(run_script(XROCE, "echo $LD_LIBRARY_PATH").env("LD_LIBRARY_PATH", ""));
    assert!(!output.stdout.contains(':'), "an empty item is the working directory: {output}");
}

#[test]
fn a_build_directory_needs_no_installation() {
    assert_eq!(finish(&mut run_script(XROCE, SHOW_LINKS)).succeeded().stdout, four_times(&library()));
}

#[test]
fn an_ordinary_user_runs_a_read_only_installation() {
    require!();
    let root = tempfile::Builder::new().prefix("with space").tempdir().unwrap();
    let scratch = TempDir::new().unwrap();
    fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(&scratch, Permissions::from_mode(0o1777)).unwrap();
    let xroce = install(XROCE, &root, "bin/xroce");
    let installed = install(library(), &root, "lib/xroce/libxroce_dropin.so");
    let output = finish(run_script(xroce, SHOW_LINKS).uid(65534).env("TMPDIR", scratch.path())).succeeded();
    assert_eq!((output.stdout, output.stderr), (four_times(&installed), String::new()));
}

#[test]
fn a_package_that_ships_the_links_needs_no_scratch_directory() {
    let root = TempDir::new().unwrap();
    let installed = install(library(), &root, "libxroce_dropin.so");
    for name in ["libibverbs.so", "libibverbs.so.1", "librdmacm.so", "librdmacm.so.1"] {
        symlink("libxroce_dropin.so", root.path().join(name)).unwrap();
    }
    let mut command = run_script(XROCE, SHOW_LINKS);
    let output = finish(command.env("XROCE_LIBRARY", &installed).env("TMPDIR", "/proc")).succeeded();
    assert_eq!(output.stdout, four_times(&installed));
}

#[test]
fn a_rank_is_found_in_the_working_directory_whatever_that_is_called() {
    let root = tempfile::Builder::new().prefix("xroce-sysfs-").tempdir().unwrap();
    let directory = install("/bin/pwd", &root, "build/where").with_file_name("");
    let mut rank = Command::new(XROCE);
    rank.args(["rank", "--", "where", "-P"]).env("OMPI_XROCE_DEVICES", "lo").current_dir(&directory);
    assert_eq!(Path::new(finish(&mut rank).succeeded().stdout.trim()), directory.canonicalize().unwrap());
}

#[test]
fn a_missing_library_comes_with_the_way_to_get_it() {
    let root = TempDir::new().unwrap();
    let xroce = install(XROCE, &root, "bin/xroce");
    let output = finish(&mut run_script(&xroce, "true"));
    assert_eq!(output.status.code(), Some(125));
    assert_explains(&output, &["cargo build", "--features bundled", "XROCE_LIBRARY"]);
}

#[test]
fn a_link_directory_that_others_can_write_to_is_refused() {
    require!();
    let [root, scratch, home] = [(); 3].map(|()| TempDir::new().unwrap());
    fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
    let xroce = install(XROCE, &root, "xroce");
    install(library(), &root, "libxroce_dropin.so");
    for directory in [&scratch, &home] {
        std::os::unix::fs::chown(directory, Some(65534), None).unwrap();
    }
    let attempt_from = |home: &Path| {
        finish(
            run_script(&xroce, "echo $LD_PRELOAD").uid(65534).env("TMPDIR", scratch.path()).env("HOME", home),
        )
    };
    // On no host can another user make this one first.
    let cache = home.path().join(".cache/xroce");
    assert!(attempt_from(home.path()).succeeded().stdout.starts_with(cache.to_str().unwrap()));

    let attempt = || attempt_from("/nonexistent".as_ref());
    attempt().succeeded();
    let made = fs::read_dir(&scratch).unwrap().next().unwrap().unwrap().path();
    fs::set_permissions(made, Permissions::from_mode(0o777)).unwrap();
    assert_explains(&attempt(), &["only you can write to", "TMPDIR"]);
}

#[test]
fn a_wrong_interface_or_setting_stops_the_run_before_the_program() {
    let refusal = |flags: &str, (variable, value): (&str, &str)| {
        let mut command = Command::new(XROCE);
        command.arg("run").args(flags.split(' ')).args(["echo", "ran"]).env(variable, value);
        let output = finish(&mut command);
        assert_eq!((output.status.code(), &*output.stdout), (Some(125), ""), "{output}");
        output
    };
    assert_explains(&refusal("-d nonesuch0", ("XROCE_CPUS", "")), &["nonesuch0"]);
    assert_explains(&refusal("-d lo -d lo", ("XROCE_CPUS", "")), &["give it once"]);
    assert_explains(&refusal("-d lo", ("XROCE_CPUS", "5-2")), &["XROCE_CPUS", "backwards"]);
    assert_explains(&refusal("-d lo", ("XROCE_WORKERS", "65")), &["XROCE_WORKERS", "1 to 64"]);
    assert_explains(&refusal("-d lo", ("XROCE_FRAME_POOL", "5G")), &["4G or less"]);
    assert_explains(&refusal("-d lo", ("XROCE_QUIET", "maybe")), &["XROCE_QUIET"]);
    assert_explains(&refusal("--", ("XROCE_DEVICES", "")), &["-d IFACE"]);
}

#[test]
fn a_wrong_interface_among_others_is_reported_and_the_program_runs() {
    let output = finish(Command::new(XROCE).args(["run", "-d", "lo", "-d", "nonesuch0", "echo", "ran"]));
    assert_explains(&output, &["nonesuch0"]);
    assert_eq!(output.succeeded().stdout, "ran\n");
}

#[test]
fn one_process_opens_the_interfaces_on_either_side_of_one_that_fails() {
    require!();
    let [host, _peer] = &veth_pair(Wire::default());
    host.ip("link add br0 type bridge");
    let mut command = host.command(XROCE);
    command.args(["run", "-d", INTERFACE, "-d", "br0", "-d", "lo"]).arg(compile("interfaces"));
    let output = finish(&mut command).succeeded();
    assert_explains(&output, &["br0"]);
    assert_eq!(output.stdout, "xroce0 active\nxroce1 failed\nxroce2 active\n", "{output}");
}

#[test]
fn flags_override_variables() {
    let mut command = Command::new(XROCE);
    command.args(["run", "--cpus", "2-3", "--udp-port", "5000", "--memory-budget", "8M"]);
    command.args(["--dcqcn", "min_mbps=100", "sh", "-c"]);
    command.arg(
        "echo $XROCE_DEVICES $XROCE_CPUS $XROCE_UDP_PORT $XROCE_MEMORY_BUDGET $XROCE_QUEUES $XROCE_DCQCN",
    );
    command.envs([("XROCE_DEVICES", "lo"), ("XROCE_CPUS", "7"), ("XROCE_QUEUES", "1")]);
    assert_eq!(finish(&mut command).succeeded().stdout, "lo 2-3 5000 8M 1 min_mbps=100\n");
}

#[test]
fn a_variable_that_a_flag_overrides_may_be_wrong_or_at_odds_with_it() {
    for (flags, variable, value, expected) in [
        ("--cpus=0", "XROCE_CPUS", "x", "0/"),
        ("--cpus=0", "XROCE_WORKERS", "2", "0/"),
        ("--workers=2", "XROCE_CPUS", "0", "/2"),
        ("--queues=all", "XROCE_QUEUES", "x", "/"),
        ("--busy-poll=50us", "XROCE_BUSY_POLL", "x", "/"),
    ] {
        let mut command = Command::new(XROCE);
        command.args(["run", "-d", "lo", flags, "sh", "-c", "printf $XROCE_CPUS/$XROCE_WORKERS"]);
        assert_eq!(finish(command.env(variable, value)).succeeded().stdout, expected);
    }
    let output = finish(
        Command::new(XROCE).args(["serve", "nonesuch0", "--cpus=0", "--group=0"]).env("XROCE_CPUS", "x"),
    );
    assert!(!output.status.success() && !output.stderr.contains("XROCE_CPUS"), "{output}");
}

#[test]
fn variables_may_be_untidy_and_a_misspelt_one_is_mentioned() {
    let mut command = Command::new(XROCE);
    command.args(["run", "printenv", "XROCE_DEVICES"]);
    command.envs([
        ("XROCE_DEVICES", " lo,\r"),
        ("XROCE_LIBRARY", ""),
        ("XROCE_QUEUES", " "),
        ("XROCE_CPU", "1"),
        ("XROCE_BAKCEND", "udp"),
        ("xroce_quiet", "1"),
    ]);
    let output = finish(&mut command).succeeded();
    assert_eq!(output.stdout, "lo\n");
    for (given, meant) in
        [("XROCE_CPU", "XROCE_CPUS"), ("XROCE_BAKCEND", "XROCE_BACKEND"), ("xroce_quiet", "XROCE_QUIET")]
    {
        assert_explains(&output, &[&format!("{given} has no effect"), meant]);
    }
    assert_eq!(output.stderr.matches("has no effect").count(), 3, "{output}");
}

#[test]
fn the_tools_take_units_and_say_what_is_wrong_with_a_host() {
    let complaint = |line: &str| finish(Command::new(XROCE).args(line.split(' '))).stderr;
    // No process has the number 0, so each of these gets no further than looking for it.
    for line in
        ["capture -p 0 -w - -s 0 -c 10k", "capture -p 0 -w - -i lo -s 64K", "stats -p 0 -w 100ms -c 1"]
    {
        assert!(!complaint(line).contains("--help"), "{line}");
    }
    assert!(complaint("capture -w - -s 13").contains("14 or more"));
    assert!(complaint("doctor lo 127.0.0.1/8").contains("prefix length"));
}
