//! MPI jobs on two hosts with one `xroce run`, and the line for a program that used TCP. `ci/programs` has larger jobs.

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use xroce_lab::{Host, INTERFACE, LIMIT, Output, Process, Wire, exclusive, require, veth_pair};

use crate::support::{MEETING_PORT, XROCE, assert_explains, finish, xroce_run};

const PYTHON: &str = "/usr/bin/python3";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --bind-to none --mca plm_rsh_agent SSH \
                        -H 198.18.0.1,198.18.0.2 -n 2";
const MPICH: &str =
    "mpirun.mpich -launcher ssh -launcher-exec SSH -iface eth0 -hosts 198.18.0.1,198.18.0.2 -n 2";

/// Meets the other ranks, and prints what its device then has sent.
const RANK: &str = r#"import ctypes, json, os, subprocess, sys
mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
world = 0x44000000 if "mpich" in sys.argv[1] else ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world"))
assert mpi.MPI_Init(None, None) == 0 and mpi.MPI_Barrier(world) == 0
stats = subprocess.check_output([sys.argv[2], "stats", "--json", "-p", str(os.getpid())])
sent = sum(device["counters"]["sent_bytes"] for device in json.loads(stats)["devices"])
os.write(1, f"{'used' if sent else 'idle'} {os.environ.get('XROCE_DCQCN')}\n".encode())
assert mpi.MPI_Barrier(world) == 0 and mpi.MPI_Finalize() == 0"#;

/// Two hosts. The second has another name and boot ID, lacks the first's temporary files, and is reached by a stand-in for ssh.
struct Cluster {
    hosts: [Host; 2],
    home: TempDir,
}

impl Cluster {
    fn new() -> Self {
        let (hosts, home) = (veth_pair(Wire::default()), TempDir::new().unwrap());
        let ssh = format!(
            r#"#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done; shift
exec env -i PATH="$PATH" HOME="$HOME" TMPDIR="$TMPDIR" ip netns exec {} unshare --uts sh -ec 'hostname second
mount -t tmpfs tmpfs "$TMPDIR"; cat /proc/sys/kernel/random/uuid >"$TMPDIR/id"
mount --bind "$TMPDIR/id" /proc/sys/kernel/random/boot_id; eval "$0"' "$*""#,
            hosts[1].name()
        );
        // Another thread's child could inherit a file that this process had open, and keep it from running.
        let write =
            r#"cd "$0"; mkdir tmp .openmpi; printf '%s\n' "$1" >ssh; chmod +x ssh; printf %s "$2" >rank.py"#;
        finish(Command::new("sh").args(["-ec", write]).arg(home.path()).args([&ssh, RANK])).succeeded();
        Self { hosts, home }
    }

    /// Runs a command `line`, in which `xroce` and `SSH` stand for paths, with a rank as its last argument.
    #[track_caller]
    fn run(&self, line: &str) -> Output {
        let library = if line.contains("mpich") { "libmpich.so.12" } else { "libmpi.so.40" };
        let mut command = self.hosts[0].command("env");
        command.args(line.split_whitespace().map(|word| match word {
            "xroce" => XROCE.into(),
            "SSH" => self.home.path().join("ssh"),
            _ => word.into(),
        }));
        command.args([PYTHON, "rank.py", library, XROCE]).current_dir(self.home.path());
        finish(command.env("HOME", self.home.path()).env("TMPDIR", self.home.path().join("tmp"))).succeeded()
    }
}

#[track_caller]
fn assert_ranks(output: &Output, said: &str, lines_from_xroce: usize) {
    assert_eq!(output.stdout.lines().filter(|line| *line == said).count(), 2, "{output}");
    assert_eq!(output.stderr.matches("xroce: ").count(), lines_from_xroce, "{output}");
    assert_eq!(output.stderr.matches("this MPI job used TCP").count(), lines_from_xroce, "{output}");
    assert!(!output.stderr.contains("ld.so") && !output.stdout.contains("WARN"), "{output}");
}

#[test]
fn one_prefix_before_mpirun_or_the_ranks_gives_them_the_device_and_its_settings() {
    require!("mpirun.openmpi", "mpirun.mpich", "unshare", PYTHON);
    let (_alone, cluster, xroce) = (exclusive(), Cluster::new(), "xroce run -d eth0 --dcqcn min_mbps=100 --");
    for mpirun in [OPEN_MPI, MPICH] {
        assert_ranks(&cluster.run(&format!("{xroce} {mpirun}")), "used min_mbps=100", 0);
        assert_ranks(&cluster.run(&format!("{mpirun} {xroce}")), "used min_mbps=100", 0);
    }
}

#[test]
fn what_the_user_tells_mpi_wins_and_a_job_on_tcp_is_told() {
    require!("mpirun.openmpi", "mpirun.mpich", "unshare", PYTHON);
    let (_alone, cluster, xroce) = (exclusive(), Cluster::new(), "xroce run -d eth0 --dcqcn on --");
    assert_ranks(
        &cluster.run(&format!("{xroce} {OPEN_MPI} -x XROCE_DCQCN=off -x UCX_TLS=rc,self")),
        "used off",
        0,
    );
    assert_ranks(&cluster.run(&format!("{xroce} {OPEN_MPI} --mca pml ob1")), "idle on", 2);
    assert_ranks(&cluster.run(&format!("OMPI_MCA_pml=ob1 {xroce} {OPEN_MPI}")), "idle on", 2);
    assert_ranks(&cluster.run(&format!("UCX_TLS=tcp,self {xroce} {MPICH}")), "idle on", 2);
    fs::write(cluster.home.path().join(".openmpi/mca-params.conf"), "pml = ob1\n").unwrap();
    assert_ranks(&cluster.run(&format!("{xroce} {OPEN_MPI}")), "idle on", 2);
}

#[test]
fn a_job_in_the_shared_memory_of_one_host_is_told_nothing() {
    require!("mpirun.openmpi", PYTHON);
    let (_alone, cluster) = (exclusive(), Cluster::new());
    let mpirun = "mpirun.openmpi --allow-run-as-root --bind-to none --oversubscribe -n 2 --mca pml ob1";
    assert_ranks(&cluster.run(&format!("xroce run -d eth0 -- {mpirun}")), "idle None", 0);
}

#[test]
fn only_a_program_that_looked_at_the_devices_and_then_used_tcp_alone_is_told() {
    require!("ibv_devinfo", "ucx_info", "ibv_rc_pingpong", PYTHON);
    let [host, peer] = &veth_pair(Wire::default());
    let _listener = peer.run(|| std::net::TcpListener::bind((peer.ipv4, 7000))).unwrap();
    let look = "ctypes.CDLL('libibverbs.so.1').ibv_get_device_list(None)";
    let connect = "socket.create_connection(('198.18.0.2', 7000), timeout=9)";
    let python = |steps: &[&str]| {
        let mut command = xroce_run(host, PYTHON);
        command.args(["-c", &format!("import ctypes, os, socket; {}", steps.join("; "))]);
        command
    };

    let told = finish(&mut python(&[look, connect])).succeeded();
    assert_explains(&told, &["used TCP", "moved nothing over xroce"]);
    assert_eq!(told.stderr.lines().count(), 1, "{told}");
    let forked = finish(&mut python(&[look, connect, "os.fork() and os.wait()"])).succeeded();
    assert_eq!(forked.stderr, told.stderr, "the child did neither");
    let mut server = Process::spawn(&mut python(&[look, "socket.create_server(('', 7001)).accept()"]));
    server.wait_for_listener(7001, LIMIT);
    let _client = peer.run(|| std::net::TcpStream::connect((host.ipv4, 7001))).unwrap();
    assert_eq!(server.succeed(LIMIT).stderr, told.stderr);

    assert_eq!(finish(python(&[look, connect]).env("XROCE_QUIET", "1")).succeeded().stderr, "");
    assert_eq!(finish(&mut python(&[look, connect, "exit(3)"])).stderr, "");
    assert_eq!(finish(&mut python(&[connect])).succeeded().stderr, "");
    for line in ["ibv_devinfo -v", "ucx_info -d", "ucx_info -e -u t -P inter"] {
        let mut run = host.command(XROCE);
        assert_eq!(
            finish(run.args(["run", "-d", INTERFACE, "--"]).args(line.split(' '))).succeeded().stderr,
            ""
        );
    }
    // It meets its peer over TCP.
    let hosts = veth_pair(Wire::default());
    for end in crate::support::converse(&hosts, "ibv_rc_pingpong", "-g 0 -e -n 1", MEETING_PORT) {
        assert_eq!(end.stderr, "");
    }
}
