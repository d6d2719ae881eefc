"""Runs each program in a lab of its own, and prints the table.

A program passes if its own checks do, if at least its payload crossed the bridge as RoCE and far less as TCP,
and if xroce wrote no line.
"""

import argparse
import shutil
import subprocess
import sys

import learning
import mpi
import storage
import tools
from lab import Failure, Lab, Program, build_announcer, expect
from sources import CACHE, HERE, unpack

PROGRAMS = {it.name: it for group in (mpi, storage, learning, tools) for it in group.PROGRAMS}
BACKENDS = {"xdp": "AF_XDP", "udp": "UDP"}
FAILED = "**Failed**"


def run_inside(program: Program, backend: str) -> None:
    lab = Lab(program.suite, backend)
    payload = program.run(lab)
    roce, tcp = lab.carried()
    expect(
        roce >= payload and tcp < roce / 4, f"{roce} bytes were RoCE and {tcp} TCP, for {payload} of payload"
    )
    lab.expect_silence()
    print(f"{roce / 1e6:.1f} MB")


def run(program: Program, backend: str) -> str:
    """Returns the table's cell. The logs stay until the next run."""
    print(f"== {program.name} on {BACKENDS[backend]}", file=sys.stderr)
    folder = CACHE / "runs" / f"{program.name}-{backend}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    unshare = "unshare --net --pid --mount-proc --fork --kill-child".split()
    inside = [sys.executable, "-B", str(HERE / "main.py"), "--inside", "--backend", backend, program.name]
    outcome = subprocess.run(unshare + inside, cwd=folder, stdout=subprocess.PIPE, text=True)
    return outcome.stdout.strip() if outcome.returncode == 0 else FAILED


def row(program: Program, backends: list[str]) -> list[str]:
    try:
        unpack(program.suite, program.packages)
        program.build()
    except subprocess.CalledProcessError as error:
        print(f"cannot fetch or build {program.name}: {error}", file=sys.stderr)
        return [program.name, program.title, program.check, *(FAILED for _ in backends)]
    return [program.name, program.title, program.check, *(run(program, backend) for backend in backends)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/programs", description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, help="only this one")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"any of: {' '.join(PROGRAMS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in PROGRAMS]:
        parser.error(f"there is no program {unknown[0]!r}; choose from: {' '.join(PROGRAMS)}")
    programs = [PROGRAMS[name] for name in arguments.names or PROGRAMS]
    if arguments.inside:
        run_inside(programs[0], arguments.backend)
        return 0

    backends = [arguments.backend] if arguments.backend else list(BACKENDS)
    unpack("trixie", "")
    build_announcer()
    rows = [row(program, backends) for program in programs]
    head = ["Name", "Program", "Data checked", *(f"RoCE on {BACKENDS[backend]}" for backend in backends)]
    print("| " + " | ".join(head) + " |\n|---|---|---|" + "--:|" * len(backends))
    for name, *cells in rows:
        print("| " + " | ".join([f"`{name}`", *cells]) + " |")
    return any(FAILED in cells for cells in rows)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, subprocess.CalledProcessError) as failure:
        sys.exit(f"ci/programs: {failure}")
