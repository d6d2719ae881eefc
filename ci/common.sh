# Sourced by the scripts beside it. Moves to the workspace's root.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH:/usr/sbin:/sbin
cache=${XDG_CACHE_HOME:-$HOME/.cache}
# Named in full, because tests that run under sudo have another home.
export RXE_VM_CACHE=${RXE_VM_CACHE:-$cache/rxe-vm}
# shellcheck disable=SC2034 # For the scripts that source this one.
linters_home=$cache/xroce/linters

say() { printf '== %s\n' "$*" >&2; }
die() { printf '%s: %s\n' "$0" "$*" >&2; exit 1; }

# Whether as_root will work. It may ask for a password.
can_be_root() { ((EUID == 0)) || { command -v sudo >/dev/null && sudo true; }; }
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }
