"""The libraries under machine-learning frameworks, each through a small driver. The ends meet in files."""

import shlex
from functools import partial
from pathlib import Path

from lab import Lab, Program, expect, random_file
from sources import DRIVERS, MADE, compile_driver, wheel

SIZE = 16 << 20


def run_gloo(lab: Lab) -> int:
    hosts = [lab.client, lab.server] * 2
    program = shlex.quote(str(MADE / "gloo/allreduce"))
    for job in [host.xroce(f"{program} {rank} {len(hosts)} {SIZE // 16}") for rank, host in enumerate(hosts)]:
        job.succeed()
    return SIZE


def run_transfer(name: str, lab: Lab) -> int:
    """Each driver's target holds one file. Its initiator reads that, and then writes the other over it."""
    held, written = random_file("target.in", SIZE), random_file("initiator.in", SIZE)
    python = shlex.join(["env", f"PYTHONPATH={MADE / name}", "python3", "-B", str(DRIVERS / "transfer.py")])
    target = lab.server.xroce(f"{python} {name} target {lab.server.address}").until_line("target is ready")
    lab.client.xroce(f"{python} {name} initiator {lab.client.address}").succeed()
    Path("over").touch()
    target.succeed()
    expect(Path("initiator.out").read_bytes() == held, "the READ brought other bytes")
    expect(Path("target.out").read_bytes() == written, "the WRITE left other bytes")
    return 2 * SIZE


PROGRAMS = [
    Program(
        "gloo",
        "Gloo 0.5, a ring allreduce of 4 ranks",
        "Every sum",
        "trixie",
        "g++ libgloo-dev",
        run_gloo,
        partial(
            compile_driver, "gloo", "trixie", DRIVERS / "allreduce.cc", "g++ -o allreduce allreduce.cc -lgloo"
        ),
    ),
    Program(
        "nixl",
        "NIXL 1.5, READ and WRITE",
        "Every byte",
        "trixie",
        "python3-numpy",
        partial(run_transfer, "nixl"),
        partial(wheel, "nixl", "nixl-cu12==1.5.2"),
    ),
    Program(
        "mooncake",
        "Mooncake 0.3, READ and WRITE",
        "Every byte",
        "trixie",
        "python3 libcurl4t64 libnuma1",
        partial(run_transfer, "mooncake"),
        partial(wheel, "mooncake", "mooncake-transfer-engine-non-cuda==0.3.13.post1"),
    ),
]
