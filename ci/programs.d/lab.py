"""Two hosts on a bridge that counts what crosses it.

This runs as process 1 of new PID, mount and network namespaces, so whatever it starts and makes ends with it.
Each host has its own network, name, boot ID, /tmp and shared memory, so that UCX and MPI take them for two
machines. They share a Debian root, the build, and the working directory.
"""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sources import BUILD, DRIVERS, MADE, WORKSPACE, compile_driver, root

# Only a hang reaches it.
LIMIT_SECONDS = 600
XROCE_RUN = f"{shlex.quote(str(BUILD / 'xroce'))} run -d eth0 --"
PATH = "/usr/sbin:/usr/bin"

BOOT = """root=$1; shift
hostname "$0"
mount -t tmpfs tmpfs "$root/tmp"
for folder in /proc /dev "$@"; do mkdir -p "$root$folder"; mount --rbind "$folder" "$root$folder"; done
mkdir -p "$root/sys" "$root/run"
mount -t sysfs sysfs "$root/sys"
for folder in /run /dev/shm; do mount -t tmpfs -o mode=755 tmpfs "$root$folder"; done
cat /proc/sys/kernel/random/uuid >"$root/run/boot_id"
mount --bind "$root/run/boot_id" "$root/proc/sys/kernel/random/boot_id"
mount --bind hosts "$root/etc/hosts"
exec chroot "$root" sh -c 'echo up; exec sleep infinity'
"""

COUNT = """table bridge lab {
    counter roce {}
    counter tcp_bytes {}
    chain count {
        type filter hook forward priority 0
        udp dport 4791 counter name roce
        meta l4proto tcp counter name tcp_bytes
    }
}"""


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Program:
    """A row of the table."""

    name: str
    title: str
    # How the data is checked, if at all.
    check: str
    suite: str
    packages: str
    # Returns the least that must have crossed as RoCE, in bytes.
    run: Callable[["Lab"], int]
    build: Callable[[], None] = lambda: None


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


def eventually(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        expect(time.monotonic() < deadline, f"waited in vain for {what}")
        time.sleep(0.05)


def shell(script: str) -> str:
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def random_file(name: str, size: int) -> bytes:
    Path(name).write_bytes(data := os.urandom(size))
    return data


def build_announcer() -> None:
    """The tests' library by which a server says that it listens through the connection manager."""
    source = WORKSPACE / "verbs/cli/tests/cli/c/listening.c"
    compile_driver("listening", "trixie", source, "gcc -shared -fPIC -o listening.so listening.c")


class Job:
    def __init__(self, command: list[str], log: Path) -> None:
        self.log = log
        # Lines from xroce that have this in them are expected.
        self.excuse: str | None = None
        with log.open("w") as file:
            print("$", command[-1], file=file, flush=True)
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    def output(self) -> str:
        return self.log.read_text(errors="replace").partition("\n")[2]

    def until(self, what: str, condition: Callable[[], object]) -> "Job":
        def holds() -> bool:
            status, outcome = self.process.poll(), bool(condition())
            expect(outcome or status is None, f"ended with {status} before {what}; see {self.log}")
            return outcome

        eventually(f"{what}; see {self.log}", holds)
        return self

    def until_line(self, text: str) -> "Job":
        return self.until(repr(text), lambda: text in self.output())

    def succeed(self) -> str:
        eventually(f"the end; see {self.log}", lambda: self.process.poll() is not None)
        expect(self.process.returncode == 0, f"ended with {self.process.returncode}; see {self.log}")
        return self.output()


class Host:
    def __init__(self, number: int, suite: str, backend: str, jobs: list[Job]) -> None:
        self.name, self.address = f"host{number}", f"198.18.0.{number}"
        self.backend, self.jobs = backend, jobs
        unshare = "unshare --net --uts --ipc --mount --propagation private sh -ec".split()
        shared = [MADE, BUILD, DRIVERS, Path.cwd()]
        holder = subprocess.Popen([*unshare, BOOT, self.name, root(suite), *shared], stdout=subprocess.PIPE)
        expect(holder.stdout and holder.stdout.readline(), f"{self.name} did not start")
        self.pid = holder.pid
        Path(f"{self.name}.pid").write_text(str(self.pid))
        shell(f"""ip link add {self.name} mtu 4200 type veth peer name eth0 mtu 4200 netns {self.pid}
            ip link set {self.name} master br0 up
            nsenter -t {self.pid} -n sh -ec 'echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6
                ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up'""")
        eventually("the bridge", lambda: "forwarding" in shell(f"bridge link show dev {self.name}"))

    def start(self, line: str) -> Job:
        """Starts a shell's command line, with as little of an environment as after a login."""
        enter = f"nsenter -t {self.pid} -n -u -i -m -r env -i".split()
        environment = ["-C", str(Path.cwd()), f"PATH={PATH}", "HOME=/tmp", f"XROCE_BACKEND={self.backend}"]
        log = Path(f"{len(self.jobs):02}-{self.name}.log").resolve()
        self.jobs.append(Job([*enter, *environment, "bash", "-c", line], log))
        return self.jobs[-1]

    def xroce(self, line: str) -> Job:
        return self.start(f"{XROCE_RUN} {line}")

    def serve_cm(self, line: str) -> Job:
        """Returns once the program listens through the connection manager."""
        preload = shlex.quote(str(MADE / "listening/listening.so"))
        announcing = f"""sh -c 'LD_PRELOAD="$0:$LD_PRELOAD" exec "$@"' {preload} {line}"""
        return self.xroce(announcing).until_line("rdma_listen has returned")

    def serve_tcp(self, line: str, port: int) -> Job:
        """Returns once the program listens on the port where it meets its client."""
        listeners = f"nsenter -t {self.pid} -n ss -Hltn sport = {port}"
        return self.xroce(line).until(f"a listener on port {port}", lambda: shell(listeners))

    def devices(self) -> Any:
        """What `xroce stats` says."""
        xroce = shlex.quote(str(BUILD / "xroce"))
        return json.loads(shell(f"nsenter -t {self.pid} -n {xroce} stats --json"))["devices"]


class Lab:
    def __init__(self, suite: str, backend: str) -> None:
        Path("hosts").write_text("127.0.0.1 localhost\n198.18.0.1 host1\n198.18.0.2 host2\n")
        shell(f"ip link add br0 up type bridge; nft '{COUNT}'")
        self.jobs: list[Job] = []
        self.client, self.server = (Host(number, suite, backend, self.jobs) for number in (1, 2))

    def carried(self) -> tuple[int, int]:
        """The bytes of RoCE, and of TCP, that have crossed the bridge."""
        listing = json.loads(shell("nft --json list counters"))["nftables"]
        counts = {item["counter"]["name"]: item["counter"]["bytes"] for item in listing if "counter" in item}
        return counts["roce"], counts["tcp_bytes"]

    def expect_silence(self) -> None:
        for job in self.jobs:
            for line in job.output().splitlines():
                is_excused = job.excuse is not None and job.excuse in line
                expect("xroce: " not in line or is_excused, f"xroce had something to say; see {job.log}")
