"""Benchmarks, test suites and bindings."""

import shlex
from functools import partial
from pathlib import Path

from lab import Lab, Program, expect, random_file
from sources import DRIVERS, MADE, compile_package, crate

SIZE = 16 << 20

# Those that can check their data, on the verbs provider's own endpoints and on rxm's above them.
FABTESTS = [
    "msg_pingpong",
    "msg_bw",
    "rdm_pingpong",
    "rdm_tagged_pingpong",
    "rdm_tagged_bw",
    # To check plain READs and WRITEs it asks for FI_DELIVERY_COMPLETE, which only rxm has.
    "rma_bw -e msg -o writedata",
    *(f"rma_bw -e rdm -o {operation}" for operation in ("write", "read", "writedata")),
]


def build_fabtests() -> None:
    """Debian's libfabric has their source, and does not build them."""
    names = " ".join(sorted({line.split()[0] for line in FABTESTS}))
    script = f"""cd fabtests; touch include/config.h; gcc="gcc -w -D_GNU_SOURCE -Iinclude"
        $gcc -c common/shared.c common/hmem*.c common/ofi_atomic.c benchmarks/benchmark_shared.c
        for name in {names}; do $gcc -o "fi_$name" "benchmarks/$name.c" ./*.o -lfabric; done"""
    compile_package("libfabric", "trixie", script)


def run_fabtests(lab: Lab) -> int:
    size, count = 100_000, 20
    for test in FABTESTS:
        folder = shlex.quote(str(MADE / "libfabric/source/fabtests"))
        line = f"stdbuf -oL {folder}/fi_{test} -p verbs -v -S {size} -I {count}"
        server = lab.server.serve_cm(f"{line} -s {lab.server.address}")
        client = lab.client.xroce(f"{line} -s {lab.client.address} {lab.server.address}")
        # An end prints its figures once all its data was right. It is not waited for beyond that: when rxm
        # sees a disconnection it destroys the queue pair before it polls, and may so lose the peer's goodbye.
        for job in client, server:
            job.until_line("MB/sec")
        for job in client, server:
            job.process.kill()
            job.process.wait()
    return len(FABTESTS) * size * count


def run_perftest(lab: Lab) -> int:
    size, count = 65536, 50
    for operation in "write", "read", "send", "atomic":
        for measure in "bw", "lat":
            line = f"ib_{operation}_{measure} -F -n {count}" + (
                "" if operation == "atomic" else f" -s {size}"
            )
            server = lab.server.serve_tcp(line, 18515)
            lab.client.xroce(f"{line} {lab.server.address}").succeed()
            server.succeed()
    return 6 * size * count


def run_qperf(lab: Lab) -> int:
    lab.server.serve_tcp("qperf", 19765)
    tests = "rc_bw rc_lat rc_rdma_read_bw rc_rdma_write_bw ver_rc_compare_swap ver_rc_fetch_add"
    lab.client.xroce(f"qperf {lab.server.address} -cm1 -t 1 {tests}").succeed()
    return 1 << 20


def run_cmtime(lab: Lab) -> int:
    count = 200
    server = lab.server.serve_cm(f"cmtime -b {lab.server.address} -c {count}")
    lab.client.xroce(f"cmtime -s {lab.server.address} -c {count}").succeed()
    server.succeed()
    # A request, a reply and a confirmation, of 256 bytes each.
    return count * 3 * 256


def run_rsocket(lab: Lab) -> int:
    size, count = 100_000, 20
    for program in "rstream", "riostream":
        line = f"{program} -T verify -S {size} -C {count} -I 1"
        server = lab.server.serve_cm(f"{line} -b {lab.server.address}")
        said = lab.client.xroce(f"{line} -s {lab.server.address}").succeed() + server.succeed()
        expect("verification failed" not in said, f"see {server.log}")
    original = random_file("original", SIZE)
    lab.server.serve_cm("rcopy")
    lab.client.xroce(f"rcopy original {lab.server.address}:copy").succeed()
    expect(Path("copy").read_bytes() == original, "the copy differs")
    return SIZE + 2 * size * count


def run_sideway(lab: Lab) -> int:
    sent = [random_file(f"{name}.in", SIZE) for name in "ab"]
    driver = shlex.quote(str(MADE / "sideway/target/debug/driver"))
    for job in lab.client.xroce(f"{driver} a b"), lab.server.xroce(f"{driver} b a"):
        job.succeed()
    expect([Path(f"{name}.out").read_bytes() for name in "ba"] == sent, "a message arrived changed")
    return 2 * SIZE


PROGRAMS = [
    Program(
        "fabtests",
        f"fabtests 2.1, {len(FABTESTS)} benchmarks on the `verbs` provider",
        "By `-v`",
        "trixie",
        "libfabric-dev",
        run_fabtests,
        build_fabtests,
    ),
    Program(
        "sideway",
        "sideway 0.4, a SEND each way",
        "Every byte",
        "trixie",
        "",
        run_sideway,
        partial(crate, "sideway", "0.4.3", DRIVERS / "sideway.rs"),
    ),
    Program(
        "rsocket",
        "`rstream`, `riostream` and `rcopy` of rdma-core 56",
        "By `-T verify`, and the copy",
        "trixie",
        "rdmacm-utils",
        run_rsocket,
    ),
    Program(
        "perftest", "perftest 25.01, all eight", "No; it has no check", "trixie", "perftest", run_perftest
    ),
    Program("qperf", "qperf 0.4 with `-cm1`", "Only the atomics", "trixie", "qperf", run_qperf),
    Program(
        "cmtime",
        "`cmtime` of rdma-core 56, 200 connections",
        "It sends none",
        "trixie",
        "rdmacm-utils",
        run_cmtime,
    ),
]
