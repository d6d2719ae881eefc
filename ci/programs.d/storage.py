"""Servers that keep or move data."""

import hashlib
import json
import shlex
import socket
from pathlib import Path
from typing import Any

from lab import Failure, Job, Lab, Program, eventually, expect, random_file
from sources import MADE, compile_package

SIZE = 16 << 20


def build_valkey() -> None:
    """Debian's own build leaves RDMA out."""
    options = "BUILD_RDMA=yes MALLOC=libc OPTIMIZATION=-O0 DEBUG= CFLAGS=-I/usr/include/liblzf LDFLAGS=-llzf"
    compile_package("valkey", "sid", f'make -s -j"$(nproc)" {options} >make.log')


def run_valkey(lab: Lab) -> int:
    folder, address = shlex.quote(str(MADE / "valkey/source/src")), lab.server.address
    listen = f"--port 0 --rdma-bind {address} --rdma-port 6379 --protected-mode no"
    server = lab.server.xroce(f"{folder}/valkey-server {listen}").until_line("Ready to accept")

    def call(line: str) -> str:
        return lab.client.xroce(f"{folder}/valkey-cli --rdma -h {address} {line}").succeed()

    value = random_file("value", SIZE)
    call("-x set key <value")
    # It forks while its memory is registered.
    call("bgsave")
    server.until_line("Background saving terminated with success")
    call("--raw get key >answer")
    expect(Path("answer").read_bytes() == value + b"\n", "the value came back changed")
    lab.client.xroce(f"{folder}/valkey-benchmark --rdma -h {address} -c 50 -n 5000 -q incr count").succeed()
    expect(call("get count").strip() == "5000", "not every increment was made once")
    server.process.terminate()
    server.succeed()
    return 2 * SIZE


class Monitor:
    """QEMU's machine protocol."""

    def __init__(self, qemu: Job, path: str) -> None:
        connection = socket.socket(socket.AF_UNIX)
        qemu.until("its monitor", lambda: connection.connect_ex(path) == 0)
        connection.settimeout(60)
        self.stream = connection.makefile("rw")
        self.call("qmp_capabilities")

    def call(self, command: str, **arguments: object) -> Any:
        print(json.dumps({"execute": command, "arguments": arguments}), file=self.stream, flush=True)
        for reply in map(json.loads, self.stream):
            expect("error" not in reply, f"{command}: {reply}")
            if "return" in reply:
                return reply["return"]
        raise Failure(f"QEMU ended during {command}")

    def has_migrated(self) -> bool:
        progress = self.call("query-migrate")
        expect(progress.get("status") != "failed", f"the migration failed: {progress}")
        return bool(progress.get("status") == "completed")


def run_qemu(lab: Lab) -> int:
    memory, start, uri = random_file("memory", SIZE), 16 << 20, f"rdma:{lab.server.address}:4444"
    machine = (
        "qemu-system-x86_64 -accel tcg -m 64 -S -nodefaults -display none -qmp unix:{}.qmp,server=on,wait=off"
    )
    jobs = [
        lab.client.xroce(f"{machine.format('source')} -device loader,file=memory,addr={start},force-raw=on"),
        lab.server.xroce(f"{machine.format('target')} -incoming defer"),
    ]
    source, target = Monitor(jobs[0], "source.qmp"), Monitor(jobs[1], "target.qmp")
    target.call("migrate-incoming", uri=uri)
    source.call("migrate", uri=uri)
    for monitor in source, target:
        eventually("the migration", monitor.has_migrated)
    target.call("pmemsave", val=start, size=SIZE, filename="arrived")
    expect(Path("arrived").read_bytes() == memory, "the guest's memory arrived changed")
    for job in jobs:
        job.process.terminate()
        job.succeed()
    return SIZE


def run_iser(lab: Lab) -> int:
    target, initiator = "iqn.2026-01.test.xroce:disk", "iqn.2026-01.test.xroce:initiator"
    disk = random_file("disk", SIZE)
    lab.server.serve_cm("tgtd --foreground --iser buf_sz_kb=1024,pool_sz_mb=64").until(
        "its socket", lambda: tgtadm(lab, "--op show --mode system")
    )
    for order in (
        f"--op new --mode target --tid 1 -T {target}",
        "--op new --mode logicalunit --tid 1 --lun 1 -b disk",
        "--op bind --mode target --tid 1 -I ALL",
        f"--op bind --mode target --tid 1 -Q {initiator}",
    ):
        expect(tgtadm(lab, order), f"tgtadm failed; see {lab.jobs[-1].log}")
    url = f"iser://{lab.server.address}/{target}/1"
    digest = lab.client.xroce(f"iscsi-md5sum -i {initiator} {url}").succeed()
    expect(hashlib.md5(disk).hexdigest() in digest.lower(), "the disk reads differently")
    tests = "SCSI.CompareAndWrite.Simple,SCSI.WriteVerify10.Simple"
    lab.client.xroce(f"iscsi-test-cu --dataloss --fail -i {initiator} -t {tests} {url}").succeed()
    return SIZE


def tgtadm(lab: Lab, order: str) -> bool:
    return lab.server.start(f"tgtadm --lld iser {order}").process.wait(60) == 0


def run_fio(lab: Lab) -> int:
    pattern = "--verify pattern --verify_pattern 0x1badd00dfeed"
    job = f"fio --name job --ioengine rdma --port 8998 --bs 64k --size {SIZE} {pattern}"
    # It connects with no RNR retries, so every receive is posted at the start.
    server = lab.server.serve_cm(f"{job} --rw read --iodepth {SIZE >> 16}")
    lab.client.xroce(f"{job} --rw write --do_verify 0 --hostname {lab.server.address} --verb send").succeed()
    server.succeed()
    return SIZE


PROGRAMS = [
    Program(
        "valkey",
        "Valkey 9.1, with BGSAVE and 50 clients",
        "A value read back, and a count",
        "trixie",
        "make pkgconf debianutils liblzf-dev",
        run_valkey,
        build_valkey,
    ),
    Program(
        "qemu", "QEMU 10.0, `migrate rdma:`", "The guest's memory", "trixie", "qemu-system-x86", run_qemu
    ),
    Program(
        "iser",
        "tgt 1.0.85 and libiscsi 1.20, over iSER",
        "The disk's digest",
        "trixie",
        "tgt libiscsi-bin",
        run_iser,
    ),
    Program("fio", "fio 3.39, its `rdma` engine", "By `verify`", "trixie", "fio", run_fio),
]
