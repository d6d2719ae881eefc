"""Open MPI, MPICH and HPCC. The largest job has no option for RDMA: `xroce run` must see to all of that."""

import re
import shlex
from functools import partial
from pathlib import Path

from lab import XROCE_RUN, Lab, Program, expect
from sources import DRIVERS, MADE, TRIPLET, compile_driver, root

SSH = shlex.quote(str(DRIVERS / "ssh"))
# What collectives.c sends to each rank in its largest all-to-all.
BLOCK_BYTES = 4 << 16


def launcher(flavour: str, ranks: int) -> str:
    hosts = f"host1:{ranks // 2},host2:{ranks // 2}"
    if flavour == "mpich":
        return f"mpirun.mpich -launcher ssh -launcher-exec {SSH} -hosts {hosts} -n {ranks}"
    crowded = "--bind-to none --mca mpi_yield_when_idle 1"
    return f"mpirun.openmpi --allow-run-as-root --mca plm_rsh_agent {SSH} {crowded} -H {hosts} -n {ranks}"


def build(flavour: str, suite: str) -> None:
    library = "-lmpich" if flavour == "mpich" else f"-L/usr/lib/{TRIPLET}/openmpi/lib -lmpi"
    headers = f"-I/usr/include/{TRIPLET}/{flavour} -I/usr/lib/{TRIPLET}/{flavour}/include"
    command = f"gcc -O1 -Wall {headers} -o collectives collectives.c {library}"
    compile_driver(f"{flavour}-{suite}", suite, DRIVERS / "collectives.c", command)


def run_counted(lab: Lab, line: str, ranks: int) -> int:
    """Each rank's own counters must show what the other host sent it."""
    go = Path(f"go-{len(lab.jobs)}")
    job = lab.client.start(f"{line} {go}").until_line(f"{ranks} ranks are right")
    share = ranks // 2 * BLOCK_BYTES
    for host in lab.client, lab.server:
        received = [device["counters"]["received_bytes"] for device in host.devices()]
        expect(
            len(received) == ranks // 2 and min(received) >= share, f"{host.name}'s ranks received {received}"
        )
    expect("xroce: " not in job.output(), f"xroce had something to say; see {job.log}")
    expect(not re.search("WARN|ERROR", job.output()), f"UCX or the loader complained; see {job.log}")
    if "mpich" in line:
        # MPICH 4.2 has no barrier after it disconnects, so a late rank's last flush can find its peer gone.
        job.excuse = "its process or queue pair has gone"
    go.touch()
    job.succeed()
    return ranks * share


def run_collectives(flavour: str, suite: str, lab: Lab) -> int:
    program = shlex.quote(str(MADE / f"{flavour}-{suite}/collectives"))
    outside = run_counted(lab, f"{XROCE_RUN} {launcher(flavour, 16)} {program}", 16)
    backend = f"env XROCE_BACKEND={lab.client.backend}"
    # Without shared memory, xroce also carries what the ranks of one host say to each other.
    inside = run_counted(lab, f"{launcher(flavour, 8)} {backend} UCX_TLS=rc,self {XROCE_RUN} {program}", 8)

    # The user's choice stands, and each host says what came of it.
    choice = "-genv UCX_TLS tcp,self" if flavour == "mpich" else "--mca pml ob1 -x UCX_TLS=tcp,self"
    job = lab.client.xroce(f"{launcher(flavour, 2)} {choice} {program}")
    job.excuse = "this MPI job used TCP"
    expect(job.succeed().count(job.excuse) == 2, f"not each host told of TCP; see {job.log}")
    return outside + inside


def run_hpcc(lab: Lab) -> int:
    """Debian's example is a matrix of order 1000, on a grid of two by two."""
    Path("hpccinf.txt").write_bytes(
        (root("trixie") / "usr/share/doc/hpcc/examples/_hpccinf.txt").read_bytes()
    )
    lab.client.xroce(f"{launcher('openmpi', 4)} hpcc").succeed()
    report = Path("hpccoutf.txt").read_text()
    errors = re.findall(r"^MPIRandomAccess\w*_Errors=(\d+)", report, re.MULTILINE)
    expect("\nSuccess=1" in report and "FAILED" not in report and set(errors) == {"0"}, "see hpccoutf.txt")
    return 1000 * 1000 * 8


def collectives(name: str, title: str, flavour: str, suite: str) -> Program:
    run, builder = partial(run_collectives, flavour, suite), partial(build, flavour, suite)
    check = "Every word of three collectives and a put"
    return Program(name, f"{title}, 16 ranks", check, suite, f"lib{flavour}-dev", run, builder)


PROGRAMS = [
    collectives("openmpi4", "Open MPI 4.1 on UCX 1.13", "openmpi", "bookworm"),
    collectives("openmpi5", "Open MPI 5.0 on UCX 1.18", "openmpi", "trixie"),
    collectives("mpich4.0", "MPICH 4.0 on UCX 1.13", "mpich", "bookworm"),
    collectives("mpich4.2", "MPICH 4.2 on UCX 1.18", "mpich", "trixie"),
    Program("hpcc", "HPC Challenge 1.5 on Open MPI 5.0", "By its residuals", "trixie", "hpcc", run_hpcc),
]
