"""Where the programs come from: Debian, PyPI and crates.io. All of it stays in a cache."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORKSPACE = HERE.parent.parent
DRIVERS = HERE / "drivers"
BUILD = Path(os.environ["PROGRAMS_BUILD"])
CACHE = Path(os.environ["PROGRAMS_CACHE"])
MADE = CACHE / "made"
TRIPLET = f"{os.uname().machine}-linux-gnu"

BASE = "bash dash coreutils sed grep findutils util-linux hostname libelf1 librdmacm-dev gcc libc6-dev"
# Unpacking runs no package's scripts, which would have made these.
ALTERNATIVES = {
    "usr/bin/cc": "gcc",
    f"usr/lib/{TRIPLET}/libblas.so.3": "blas/libblas.so.3",
    f"usr/lib/{TRIPLET}/liblapack.so.3": "lapack/liblapack.so.3",
}


def call(*command: str | Path, cwd: Path | None = None) -> None:
    """Standard output is kept for the table."""
    environment = {**os.environ, "DEBIAN_ROOT_CACHE": str(CACHE / "debian")}
    subprocess.run(command, cwd=cwd, env=environment, check=True, stdin=subprocess.DEVNULL, stdout=sys.stderr)


def debian(suite: str, *arguments: str | Path, cwd: Path | None = None) -> None:
    call(WORKSPACE / "ci/tools/debian-root", suite, *arguments, cwd=cwd)


def root(suite: str) -> Path:
    return CACHE / "debian" / suite / "root"


def unpack(suite: str, packages: str) -> None:
    debian(suite, *f"{BASE} {packages}".split())
    for name, target in ALTERNATIVES.items():
        if not (link := root(suite) / name).is_symlink():
            link.symlink_to(target)
    (root(suite) / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")


def make(name: str, recipe: Callable[[Path], object], driver: Path | None = None) -> None:
    """Has `recipe` fill the folder MADE/name, unless it has done so since `driver` last changed."""
    folder = MADE / name
    done = folder / "done"
    if done.exists() and (driver is None or driver.stat().st_mtime < done.stat().st_mtime):
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if driver:
        shutil.copy(driver, folder)
    recipe(folder)
    done.touch()


def compile_driver(name: str, suite: str, driver: Path, command: str) -> None:
    """`command` runs in the suite's root, beside a copy of `driver`."""
    make(name, lambda folder: debian(suite, "--", "sh", "-ec", command, cwd=folder), driver)


def compile_package(package: str, source_suite: str, command: str) -> None:
    """For what Debian has only the source of. `command` runs in trixie, in MADE/package/source."""

    def recipe(folder: Path) -> None:
        debian(source_suite, "--source", package, cwd=folder)
        tree = next(path for path in folder.iterdir() if path.is_dir()).rename(folder / "source")
        debian("trixie", "--", "sh", "-ec", command, cwd=tree)

    make(package, recipe)


def wheel(name: str, requirement: str) -> None:
    """Unpacks it in MADE/name for trixie's Python, without its dependencies, which run to gigabytes."""
    make("pip", lambda folder: call(sys.executable, "-m", "venv", folder))
    options = "--quiet --no-deps --no-compile --only-binary :all: --python-version 3.13 --target".split()
    make(name, lambda folder: call(MADE / "pip/bin/pip", "install", *options, folder, requirement))


def crate(name: str, version: str, driver: Path) -> None:
    """Builds `driver` against it, as MADE/name/target/debug/driver."""

    def recipe(folder: Path) -> None:
        (folder / driver.name).rename(folder / "main.rs")
        call("cargo", "init", "--quiet", "--name", "driver", "--vcs", "none", cwd=folder)
        call("cargo", "add", "--quiet", f"{name}@={version}", cwd=folder)
        call("cargo", "build", "--quiet", "--target-dir", "target", cwd=folder)

    make(name, recipe, driver)
