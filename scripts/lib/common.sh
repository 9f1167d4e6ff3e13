# shellcheck shell=bash
# Sourced by every script. Leaves the working folder alone: variables may hold relative paths.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export root

say() { printf '%s\n' "$*" >&2; }

fail() {
    say "$*"
    exit 1
}

has() { command -v "$1" >/dev/null; }

# need PROGRAM DEBIAN_PACKAGE FEDORA_PACKAGE
need() {
    has "$1" || fail "$1 is missing. Install it with 'sudo apt install $2' (Debian, Ubuntu)" \
        "or 'sudo dnf install $3' (Fedora), then run this again."
}

# Prints the comment at the top of the calling script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }
